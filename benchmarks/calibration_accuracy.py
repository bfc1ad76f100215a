"""KL divergence with and without `--calibrate`, and with llm-compressor, as the tables of docs/calibration.md.

    python benchmarks/calibration_accuracy.py --calibration wikitext-2-valid.txt --text wikitext-2-test.txt [SCHEME]...

KL is measured on `--text`, and on Python's help topics, where it shows how much a method overfits its calibration.
Every figure is one of `fp8q eval`: with only the weights rounded, and as served.

A way that is not fp8q's is a recipe for llm_compressor.py, which gets the same tokens as fp8q's way "text":

    ... int8-row --ways text gptq smoothquant+gptq awq --llm-compressor FOLDER
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from accuracy import print_table, saved
from llm_compressor import split_recipe

import fp8q
from fp8q._checkpoint.checkpoint import open_folder, read_checkpoint
from fp8q._inference.architecture import find_architecture
from fp8q._inference.text.text_file import TextFile
from fp8q._inference.text.windows import calibration_windows
from fp8q._inference.transformers_extra import quiet_transformers
from fp8q._schemes import STATIC_SCHEMES

UNCALIBRATED = ("absmax", "search")
WAYS = (*UNCALIBRATED, "text", "own-text")
HEAD = ["Scheme", "Rounding", "Tokens", "KL", "KL, other text", "Served KL", "Served KL, other text", "Time"]


def options_for(way: str, arguments: argparse.Namespace) -> dict[str, Any]:
    if way == "text":
        return {"text": arguments.calibration, "max_tokens": arguments.calibration_tokens}
    if way == "own-text":
        return {"calibrate": True, "max_tokens": arguments.own_tokens}
    return {"scales": way}


def run_fp8q(scheme: str, way: str, output: Path, arguments: argparse.Namespace) -> int:
    """Returns the number of calibration tokens."""
    result = fp8q.quantize(
        arguments.model,
        output,
        scheme=scheme,
        group_size=arguments.group_size if scheme == "int4" else None,
        format=arguments.format,
        device=arguments.device,
        **options_for(way, arguments),
    )
    return result.calibration.tokens if result.calibration else 0


def run_llm_compressor(scheme: str, recipe: str, output: Path, arguments: argparse.Namespace) -> int:
    """Returns the number of calibration tokens."""
    architecture = find_architecture(read_checkpoint(open_folder(arguments.model)))
    tokens = calibration_windows(TextFile(arguments.calibration), architecture, arguments.calibration_tokens, None)
    torch.save(tokens, saved_tokens := output.with_name("tokens.pt"))
    command = [sys.executable, Path(__file__).with_name("llm_compressor.py"), arguments.model, saved_tokens, output]
    command += [scheme, recipe, f"--group-size={arguments.group_size}"]
    own_path = {"PYTHONPATH": arguments.llm_compressor} if arguments.llm_compressor else {}
    finished = subprocess.run(command, env=os.environ | own_path, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise SystemExit(f"llm-compressor failed on {scheme} with {recipe}:\n{finished.stderr[-4000:]}")
    return tokens.numel()


def row(scheme: str, way: str, arguments: argparse.Namespace) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        output, started = Path(scratch, "output"), time.monotonic()
        tokens = (run_fp8q if way in WAYS else run_llm_compressor)(scheme, way, output, arguments)
        seconds = time.monotonic() - started
        other = saved(Path(scratch, "topics.txt"), " ".join(" ".join(topics.values()).split()))
        results = [
            fp8q.evaluate(output, arguments.model, text=text, max_tokens=arguments.tokens, device=arguments.device)
            for text in (arguments.text, other)
        ]
    return [
        f"`{scheme}`",
        way if way in WAYS else f"llm-compressor {way}",
        f"{tokens:,}" if tokens else "",
        *(f"{result.kl:.4f}" for result in results),
        *(f"{result.served_kl:.4f} ± {result.served_kl_standard_error or 0:.4f}" for result in results),
        f"{seconds:.0f} s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemes", nargs="*", default=["nvfp4", "int4", "mxfp4", "fp8-row", "int8-row", "nvfp4-w4a4"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a Hub id")
    parser.add_argument("--calibration", type=Path, required=True, help="the text to calibrate on")
    parser.add_argument("--text", type=Path, required=True, help="the text to measure KL on")
    parser.add_argument("--ways", nargs="+", default=WAYS, help=f"{', '.join(WAYS)}, or recipes for llm-compressor")
    parser.add_argument("--llm-compressor", metavar="FOLDER", help="where `pip install --target` put it and its pins")
    parser.add_argument("--calibration-tokens", type=int, default=32768)
    parser.add_argument("--own-tokens", type=int, help="how many the model writes; default: fp8q's")
    parser.add_argument("--tokens", type=int, default=16384, help="how many of each text to measure KL on")
    parser.add_argument("--group-size", type=int, default=64, help="of int4")
    parser.add_argument("--format", default="auto")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    for recipe in set(arguments.ways) - set(WAYS):
        split_recipe(recipe)  # so that a misspelt one stops the run before it starts
    runs = [
        (scheme, way)
        for scheme in arguments.schemes
        for way in arguments.ways
        if not (scheme in STATIC_SCHEMES and way in UNCALIBRATED)  # their input scales take calibration
    ]
    with quiet_transformers("eval"):
        print_table(HEAD, (row(scheme, way, arguments) for scheme, way in runs))


if __name__ == "__main__":
    main()
