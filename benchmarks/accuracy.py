"""Size, served KL and SQNR for each scheme and way of choosing scales, as the table of docs/choosing-a-scheme.md.

    python benchmarks/accuracy.py [--model SOURCE] [--text FILE] [--calibration FILE] [SCHEME]... [--scales WAY...]

By default it calibrates on software licences and measures on Python's language reference, which every installation has.
It gives the figures of `fp8q eval`, but runs the source only once, and keeps its logits: 1.6 GB for the default model.
"""

import argparse
import importlib.metadata
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from math import prod
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

import fp8q
from fp8q._checkpoint.checkpoint import open_folder, read_checkpoint
from fp8q._formats.reading import Model, read_model
from fp8q._inference.architecture import find_architecture
from fp8q._inference.divergence import Divergence
from fp8q._inference.placement import place
from fp8q._inference.predictions import predict
from fp8q._inference.served import Serving
from fp8q._inference.text.text_file import TextFile
from fp8q._inference.text.windows import tokenized
from fp8q._inference.transformers_extra import quiet_transformers
from fp8q._text import decibels, format_size

SERVED = ("fp8-row", "fp8-tensor", "mxfp8", "int8-row", "nvfp4", "int4", "mxfp4")
WAYS = ("absmax", "search", "importance")
BATCH_WINDOWS = {"cpu": 1, "cuda": 16}  # fixed, so that every model gets the same batches whatever memory is free

# The chapters that are mostly prose.
CHAPTERS = ("objects", "execmodel", "exceptions", "import", "function", "class", "calls", "comparisons", "types")


class Judge:
    """Holds the source's predictions, to compare any number of outputs with."""

    def __init__(self, source: str, text: Path, tokens: int, device: str) -> None:
        self._source = _open(source)
        self._architecture = find_architecture(self._source.checkpoint)
        self._text, self._tokens, self._device = text, tokens, device
        self._expected: list[tuple[torch.Tensor, torch.Tensor]] = []  # each batch's logits, and the following tokens
        self._predict(self._source, lambda *batch: self._expected.append(batch))

    def judge(self, output: str) -> Divergence:
        """With only the weights rounded."""
        return self._compare(_open(output))

    def judge_served(self, output: str) -> Divergence | None:
        """With activations rounded too. None if the output's config asks for no such thing."""
        serving = Serving(model := _open(output))
        return self._compare(model, serving) if serving.rounds_anything else None

    def judge_source(self) -> Divergence:
        divergence = Divergence()
        for logits, following in self._expected:
            divergence.add(logits, logits, following)
        return divergence

    def _compare(self, model: Model, serving: Serving | None = None) -> Divergence:
        divergence, expected = Divergence(), iter(self._expected)
        self._predict(model, lambda logits, following: divergence.add(next(expected)[0], logits, following), serving)
        return divergence

    def _predict(
        self, model: Model, consume: Callable[[torch.Tensor, torch.Tensor], object], serving: Serving | None = None
    ) -> None:
        with tokenized(TextFile(self._text), self._architecture, self._tokens) as windows:
            placement = place([model], self._architecture, windows.length, self._device, None)
            if serving:
                serving.attach(placement.models[0])
            placement = replace(placement, batch=BATCH_WINDOWS[placement.device.type])
            predict(placement, windows, lambda logits, following: consume(logits[0], following))


def _open(location: str) -> Model:
    return read_model(read_checkpoint(open_folder(location)))


def licences() -> str:
    """Python's, and the Apache licence that huggingface_hub comes with."""
    apache = [file.read_text() for file in importlib.metadata.files("huggingface_hub") or () if file.name == "LICENSE"]
    return "\n".join([Path(os.__file__).with_name("LICENSE.txt").read_text(encoding="utf-8"), *apache])


def saved(path: Path, text: str) -> Path:
    path.write_text(text, encoding="utf-8")
    return path


def accuracy_rows(
    source: str, scheme: str, ways: dict[str, dict[str, Any]], judge: Judge, output: Path, device: str
) -> Iterator[list[str]]:
    """One row for each way of choosing scales that changes the SQNR."""
    options: dict[str, Any] = {"scheme": scheme, "output": output, "device": device, "fsync": False}
    planned = fp8q.quantize(source, dry_run=True, **options)
    # Where a model's shapes do not fit a scheme, other formats fall back to another one.
    if any(tensor.scheme not in (scheme, None) for tensor in planned.tensors):
        options["format"] = "native"
    seen = set()
    for way, choice in ways.items():
        result = fp8q.quantize(source, overwrite=True, **options, **choice)
        if (sqnr := decibels(result.sqnr_db)) in seen:
            continue
        quantized = [tensor for tensor in result.tensors if tensor.scheme]
        bits = 8 * sum(t.output_bytes for t in quantized) / sum(prod(t.shape) for t in quantized)
        size = ["", "", ""] if seen else [f"`{scheme}`", f"{bits:.2f}", format_size(result.output_bytes)]
        seen.add(sqnr)
        weights_only = judge.judge(result.output)
        served = judge.judge_served(result.output) or weights_only
        as_served = ["", ""] if result.format == "native" else [f"{served.kl:.4f}", f"{served.top1_agreement:.1%}"]
        yield [*size, way, *as_served, f"{weights_only.kl:.4f}", sqnr]


def print_table(head: list[str], rows: Iterable[list[str]]) -> None:
    for row in chain([head, ["---"] * len(head)], rows):
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemes", nargs="*", default=SERVED, metavar="SCHEME", help=f"default: {' '.join(SERVED)}")
    parser.add_argument("--scales", nargs="+", choices=WAYS, default=WAYS, help="the ways of choosing scales")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a Hub id")
    parser.add_argument("--text", type=Path, help="the text to measure KL on")
    parser.add_argument("--calibration", type=Path, help="the text to measure importance on")
    parser.add_argument("--tokens", type=int, default=8192, help="the most to take of each text")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    source, tokens, device = arguments.model, arguments.tokens, arguments.device
    with tempfile.TemporaryDirectory() as temporary, quiet_transformers("eval"):
        folder = Path(temporary)
        calibration = arguments.calibration or saved(folder / "licences.txt", licences())
        text = arguments.text or saved(folder / "reference.txt", "\n".join(topics[name] for name in CHAPTERS))
        importance = folder / "importance.safetensors"
        ways = {way: {way: importance} if way == "importance" else {"scales": way} for way in arguments.scales}
        if "importance" in ways:
            calibrated = fp8q.calibrate(source, importance, text=calibration, max_tokens=tokens, device=device)
            print(f"The importance file is from {calibrated.tokens:,} tokens.\n")
        judge, output = Judge(source, text, tokens, device), folder / "output"
        print_table(
            ["Scheme", "Bits a weight", "Size", "Scales", "Served KL", "Served top-1", "KL, weights only", "SQNR"],
            (row for scheme in arguments.schemes for row in accuracy_rows(source, scheme, ways, judge, output, device)),
        )
    itself = judge.judge_source()
    print(f"KL was measured on {itself.tokens:,} tokens, where the source's perplexity is {itself.perplexity:.2f}.")


if __name__ == "__main__":
    main()
