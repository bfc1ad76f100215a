"""KL divergence with and without `--calibrate`, as the table of docs/calibration.md.

    python benchmarks/calibration_accuracy.py --calibration wikitext-2-valid.txt --text wikitext-2-test.txt [SCHEME]...

KL is measured on `--text`, and on Python's help topics, where it shows how much a method overfits its calibration.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from accuracy import Judge, print_table, saved

import fp8q
from fp8q._inference.transformers_extra import quiet_transformers

WAYS = ("absmax", "search", "text", "own-text")


def options_for(way: str, arguments: argparse.Namespace) -> dict[str, Any]:
    if way == "text":
        return {"text": arguments.calibration, "max_tokens": arguments.calibration_tokens}
    if way == "own-text":
        return {"calibrate": True, "max_tokens": arguments.own_tokens}
    return {"scales": way}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemes", nargs="*", default=["nvfp4", "int4", "mxfp4", "fp8-row", "int8-row"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a Hub id")
    parser.add_argument("--calibration", type=Path, required=True, help="the text to calibrate on")
    parser.add_argument("--text", type=Path, required=True, help="the text to measure KL on")
    parser.add_argument("--ways", nargs="+", default=WAYS, choices=WAYS)
    parser.add_argument("--calibration-tokens", type=int, default=32768)
    parser.add_argument("--own-tokens", type=int, help="how many the model writes; default: fp8q's")
    parser.add_argument("--tokens", type=int, default=16384, help="how many of each text to measure KL on")
    parser.add_argument("--group-size", type=int, default=64, help="of int4")
    parser.add_argument("--format", default="auto")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, quiet_transformers("eval"):
        other = saved(Path(scratch, "topics.txt"), " ".join(" ".join(topics.values()).split()))
        judges = [Judge(arguments.model, text, arguments.tokens, arguments.device) for text in (arguments.text, other)]

        def row(scheme: str, way: str) -> list[str]:
            result = fp8q.quantize(
                arguments.model,
                Path(scratch, "output"),
                scheme=scheme,
                group_size=arguments.group_size if scheme == "int4" else None,
                format=arguments.format,
                device=arguments.device,
                overwrite=True,
                **options_for(way, arguments),
            )
            tokens = f"{result.calibration.tokens:,}" if result.calibration else ""
            kls = [f"{judge.judge(result.output).kl:.4f}" for judge in judges]
            return [f"`{scheme}`", way, tokens, *kls, f"{result.sqnr_db:.1f} dB", f"{result.seconds:.0f} s"]

        rows = (row(scheme, way) for scheme in arguments.schemes for way in arguments.ways)
        print_table(["Scheme", "Rounding", "Tokens", "KL", "KL on the other text", "SQNR", "Time"], rows)


if __name__ == "__main__":
    main()
