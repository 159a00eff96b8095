#!/bin/sh
# Installs the newest release of every library: sh scripts/setup_newest.sh FOLDER [NAME ...]
# The libraries that are named may pass the limits that pyproject.toml sets for them.
set -eu
place=$1
shift

.venv/bin/uv venv --quiet --allow-existing --python .venv/bin/python "$place"
# An override replaces a requirement whole, so JAX's has to ask for libtpu again.
printf '%s\n' "$@" | sed 's/^jax$/jax[tpu]/' >"$place/unlimited.txt"
.venv/bin/uv pip install --quiet --upgrade --python "$place/bin/python" \
    --override "$place/unlimited.txt" -e '.[anthropic,gemini,tpu]' hypothesis
.venv/bin/uv pip freeze --quiet --python "$place/bin/python" | grep -E '^(jax|libtpu|torch|triton)='
