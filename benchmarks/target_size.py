"""KL divergence of `--target-size` with and without `--calibrate`, as the table of docs/target-size.md.

    python benchmarks/target_size.py --calibration wikitext-2-valid.txt --text wikitext-2-test.txt [SIZE]...

KL is of the weights alone, and is measured on `--text`.
"""

import argparse
import tempfile
from pathlib import Path

from accuracy import Judge, print_table

import fp8q
from fp8q._inference.transformers_extra import quiet_transformers
from fp8q._text import format_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", default=["137MB"])
    parser.add_argument("--scheme", default="nvfp4")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a Hub id")
    parser.add_argument("--calibration", type=Path, required=True, help="the text to calibrate on")
    parser.add_argument("--text", type=Path, required=True, help="the text to measure KL on")
    parser.add_argument("--calibration-tokens", type=int, default=32768)
    parser.add_argument("--tokens", type=int, default=16384, help="how many to measure KL on")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, quiet_transformers("eval"):
        judge = Judge(arguments.model, arguments.text, arguments.tokens, arguments.device)

        def row(size: str | None, calibrated: bool) -> list[str]:
            result = fp8q.quantize(
                arguments.model,
                Path(scratch, "output"),
                scheme=arguments.scheme,
                target_size=size,
                text=arguments.calibration if calibrated else None,
                max_tokens=arguments.calibration_tokens if calibrated else None,
                device=arguments.device,
                overwrite=True,
            )
            figures = [format_size(result.output_bytes), f"{judge.judge(result.output).kl:.4f}"]
            return [size or "none", "yes" if calibrated else "no", *figures, f"{result.seconds:.0f} s"]

        rows = (row(size, calibrated) for calibrated in (False, True) for size in (None, *arguments.sizes))
        print_table(["`--target-size`", "`--calibrate`", "Size", "KL", "Time"], rows)


if __name__ == "__main__":
    main()
