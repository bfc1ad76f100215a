#!/bin/sh
# Make a virtual environment. Without a GPU, give it torch's CPU build, since Linux's default brings gigabytes of CUDA.
set -eu
"${PYTHON:-python3}" -m venv "$1"
if [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
    torch="torch==2.13.0+cpu"
    "$1/bin/python" -m pip install -q "$torch" 2>/dev/null ||
        "$1/bin/python" -m pip install -q "$torch" --extra-index-url https://download.pytorch.org/whl/cpu
fi
