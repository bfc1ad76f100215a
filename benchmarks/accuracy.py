"""Size, SQNR and KL divergence for every scheme and way of choosing scales, as the table of docs/choosing-a-scheme.md.

    python benchmarks/accuracy.py [--model SOURCE] [--text FILE] [--calibration FILE] [SCHEME]...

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
import xxhash

import fp8q
from fp8q._checkpoint.checkpoint import open_folder, read_checkpoint
from fp8q._formats.reading import Model, read_model
from fp8q._inference.architecture import find_architecture
from fp8q._inference.divergence import Divergence
from fp8q._inference.placement import place
from fp8q._inference.predictions import predict
from fp8q._inference.text_file import TextFile
from fp8q._inference.transformers_extra import quiet_transformers
from fp8q._inference.windows import tokenized
from fp8q._schemes import SCHEMES
from fp8q._text import decibels, format_size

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
        self._by_weights: dict[int, Divergence] = {}

    def judge(self, output: str) -> Divergence:
        """Outputs with equal weights are run once."""
        digest = xxhash.xxh3_64()
        for _, tensor in sorted(fp8q.load(output).items()):
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        if (key := digest.intdigest()) not in self._by_weights:
            self._by_weights[key] = self._compare(_open(output))
        return self._by_weights[key]

    def judge_source(self) -> Divergence:
        divergence = Divergence()
        for logits, following in self._expected:
            divergence.add(logits, logits, following)
        return divergence

    def _compare(self, model: Model) -> Divergence:
        divergence, expected = Divergence(), iter(self._expected)
        self._predict(model, lambda logits, following: divergence.add(next(expected)[0], logits, following))
        return divergence

    def _predict(self, model: Model, consume: Callable[[torch.Tensor, torch.Tensor], object]) -> None:
        with tokenized(TextFile(self._text), self._architecture, self._tokens) as windows:
            placement = place([model], self._architecture, windows.length, self._device, None)
            predict(replace(placement, batch=1), windows, consume)  # the same batches, whatever memory is free


def _open(location: str) -> Model:
    return read_model(read_checkpoint(open_folder(location)))


def licences() -> str:
    """Python's, and the Apache licence that huggingface_hub comes with."""
    apache = [file.read_text() for file in importlib.metadata.files("huggingface_hub") or () if file.name == "LICENSE"]
    return "\n".join([Path(os.__file__).with_name("LICENSE.txt").read_text(encoding="utf-8"), *apache])


def saved(path: Path, text: str) -> Path:
    path.write_text(text, encoding="utf-8")
    return path


def accuracy_rows(source: str, scheme: str, judge: Judge, importance: Path) -> Iterator[list[str]]:
    """One row for each way of choosing scales that changes the SQNR."""
    options: dict[str, Any] = {"scheme": scheme, "output": importance.with_name("output"), "fsync": False}
    # Where a model's shapes do not fit a scheme, other formats fall back to another one.
    if any(tensor.scheme not in (scheme, None) for tensor in fp8q.quantize(source, dry_run=True, **options).tensors):
        options["format"] = "native"
    seen: dict[str, float] = {}  # KL by SQNR
    ways = {"absmax": {}, "search": {"scales": "search"}, "importance": {"importance": importance}}
    for way, choice in ways.items():
        result = fp8q.quantize(source, overwrite=True, **options, **choice)
        if (sqnr := decibels(result.sqnr_db)) in seen:
            continue
        divergence = judge.judge(result.output)
        quantized = [tensor for tensor in result.tensors if tensor.scheme]
        bits = 8 * sum(t.output_bytes for t in quantized) / sum(prod(t.shape) for t in quantized)
        size = ["", "", ""] if seen else [f"`{scheme}`", f"{bits:.2f}", format_size(result.output_bytes)]
        change = f"{divergence.kl / next(iter(seen.values())) - 1:+.0%}".replace("-", "−") if seen else ""
        seen[sqnr] = divergence.kl
        agreement, perplexity = f"{divergence.top1_agreement:.1%}", f"{divergence.perplexity:.2f}"
        yield [*size, way, sqnr, f"{divergence.kl:.4f}", change, agreement, perplexity]


def print_table(head: list[str], rows: Iterable[list[str]]) -> None:
    for row in chain([head, ["---"] * len(head)], rows):
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemes", nargs="*", default=list(SCHEMES), metavar="SCHEME", help="default: all")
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
        calibrated = fp8q.calibrate(source, importance, text=calibration, max_tokens=tokens, device=device)
        judge = Judge(source, text, tokens, device)
        print_table(
            ["Scheme", "Bits a weight", "Size", "Scales", "SQNR", "KL", "KL against absmax", "Top-1", "Perplexity"],
            (row for scheme in arguments.schemes for row in accuracy_rows(source, scheme, judge, importance)),
        )
    itself = judge.judge_source()
    print(f"Calibrated on {calibrated.tokens:,} tokens and measured on {itself.tokens:,} others,", end=" ")
    print(f"where the source's perplexity is {itself.perplexity:.2f}.")


if __name__ == "__main__":
    main()
