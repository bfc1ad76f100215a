#!/bin/sh
# Build the wheel, install it in a clean environment outside the checkout, and use it there.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$checkout/scripts/make_venv.sh" "$scratch/venv"
PATH="$scratch/venv/bin:$PATH"
rm -rf "$checkout/dist"
# Build from a copy, so that no stale build folder is packed and an editable install can run meanwhile.
mkdir "$scratch/source"
(cd "$checkout" && cp -R fp8q pyproject.toml README.md LICENSE "$scratch/source")
pip wheel -q --no-deps -w "$checkout/dist" "$scratch/source"
pip install -q "$checkout"/dist/fp8q-*.whl
cd "$scratch"
fp8q --version
fp8q quantize HuggingFaceTB/SmolLM2-135M-Instruct -o out --quiet
fp8q verify out --html report.html --quiet
python -c '
import importlib.resources, fp8q, fp8q.ops
assert importlib.resources.files("fp8q").joinpath("py.typed").is_file()
assert fp8q.ops.quantize_rows(fp8q.load("out")["model.embed_tokens.weight"])[0].shape == (49152, 576)
'
echo "The wheel works."
