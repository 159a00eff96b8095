#!/bin/sh
# Puts under .venv what the executors' slow tests run. A test skips if its program cannot be had.
set -u

if ! command -v sshd >/dev/null && [ ! -x /usr/sbin/sshd ] && [ ! -x .venv/openssh/bin/sshd ]; then
    micromamba create --quiet --yes --prefix "$PWD/.venv/openssh" -c conda-forge openssh ||
        echo "No sshd: install openssh-server, or micromamba" >&2
fi

# Each has an environment of its own, because its pins conflict with the project's.
for pair in colab:google-colab-cli==0.7.5 sky:skypilot==0.14.1; do
    place=.venv/${pair%%:*}
    if [ ! -x "$place/bin/${pair%%:*}" ]; then
        .venv/bin/uv venv --quiet --clear --python .venv/bin/python "$place" &&
            .venv/bin/uv pip install --quiet --python "$place/bin/python" "${pair#*:}"
    fi
done
exit 0
