#!/bin/sh
# Makes the README's picture from the top of a report: sh scripts/picture.sh PATH/report.html
set -eu
chromium --headless --no-sandbox --hide-scrollbars --host-resolver-rules='MAP * ~NOTFOUND' \
    --window-size=1280,"${2:-1290}" --screenshot="$(dirname "$0")/../docs/report.png" "file://$(realpath "$1")"
