"""What a card says of an output, in Markdown."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from fp8q._card.markdown import code, escaped, fenced, table
from fp8q._checkpoint.header import DTYPE_BITS
from fp8q._load_commands import load_commands
from fp8q._output.evaluations import Measurement
from fp8q._output.manifest import Manifest
from fp8q._planning.model.names import layer_pattern
from fp8q._results import Inspection, TensorReport
from fp8q._text import counted, decibels, format_size, listed
from fp8q._verification.limits import recorded_method
from fp8q._verification.usual import explanations, verdicts

_MOST_KEPT = 8
_PYTHON_MODULES = ("transformers", "fp8q")  # their load commands are Python


@dataclass(frozen=True)
class Facts:
    name: str  # of the output's folder
    base_model: str | None
    architecture: str | None
    command: str
    manifest: Manifest
    inspection: Inspection
    measurements: list[Measurement]


def sections(facts: Facts) -> dict[str, str]:
    """Each block's text, by its name."""
    parts = {"summary": _summary, "accuracy": _accuracy, "usage": _usage, "recipe": _recipe}
    return {name: "\n\n".join(part(facts)) for name, part in parts.items()}


def source_heading(parents: Sequence[str]) -> str:
    """What goes before the source's own text. `parents` are the base models that it named."""
    text = "What follows is the source's own card, so its figures and commands are for the source."
    if parents:
        text += f" The source is based on {', '.join(map(code, parents))}."
    return f"## The source model\n\n{text}\n"


def _summary(facts: Facts) -> Iterator[str]:
    inspection = facts.inspection
    base, schemes = facts.base_model, ", ".join(map(code, inspection.schemes))
    source = f"[{code(base)}](https://huggingface.co/{base})" if base else "a model"
    yield f"# {escaped(facts.name)}"
    yield f"This is {source} quantized to {schemes} with fp8q."
    counts = (f"{counted(count, 'tensor')} as {code(scheme)}" for scheme, count in inspection.schemes.items())
    rows = [
        ("Format", code(str(inspection.format))),
        ("Size", _size(inspection.bytes, facts.manifest)),
        ("Bits a weight", _bits(inspection)),
        ("Quantized", ", ".join(counts)),
        ("Not quantized", _kept([tensor for tensor in inspection.tensors if not tensor.scheme])),
    ]
    if kv_cache := (facts.manifest.arguments or {}).get("kv_cache"):
        rows.append(("KV cache", f"{code(str(kv_cache))}, with calibrated scales"))
    elif inspection.kv_cache:  # from a conversion or --like
        rows.append(("KV cache", code(inspection.kv_cache)))
    yield table(("Property", "Value"), rows)


def _size(size: int, manifest: Manifest) -> str:
    if manifest.source_bytes:
        whose, before = "source's", manifest.source_bytes
    else:  # an older manifest
        bits = sum(prod(entry.shape) * DTYPE_BITS.get(entry.dtype, 0) for entry in manifest.tensors)
        whose, before = "unquantized", max(1, bits // 8)
    return f"{format_size(size)}, {size / before:.0%} of the {whose} {format_size(before)}"


def _bits(inspection: Inspection) -> str:
    quantized = [tensor for tensor in inspection.tensors if tensor.scheme]
    bits = 8 * sum(tensor.output_bytes for tensor in quantized)
    weights = max(1, sum(prod(tensor.shape) for tensor in quantized))
    return f"{bits / weights:.2f} in the quantized tensors, with their scales; {inspection.bits_per_weight:.2f} in all"


def _kept(tensors: list[TensorReport]) -> str:
    """The kinds of tensor, largest first."""
    if not tensors:
        return "nothing"
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[layer_pattern(tensor.name)] += tensor.output_bytes
    names = listed((code(pattern) for pattern, _ in sizes.most_common()), _MOST_KEPT)
    return f"{counted(len(tensors), 'tensor')}, {format_size(sizes.total())}: {names}"


def _accuracy(facts: Facts) -> Iterator[str]:
    yield "## Accuracy"
    yield from _weight_error(facts.manifest)
    if not facts.measurements:
        return
    yield (
        "`fp8q eval` compared its predictions with the source's. KL is the divergence between the two, in nats a "
        "token, and lower is better. Top-1 is how often both pick the same next token."
    )
    rows = [row for measurement in facts.measurements for row in _measured_rows(measurement)]
    yield table(("Text", "Rounded", "KL", "Top-1", "Perplexity", "Source's perplexity"), rows)


def _weight_error(manifest: Manifest) -> Iterator[str]:
    tensors = [
        TensorReport(entry.name, entry.shape, entry.scheme, None, 0, 0, entry.sqnr_db, method=recorded_method(entry))
        for entry in manifest.tensors
        if entry.sqnr_db is not None
    ]
    if not tensors:
        yield "Every value is exactly the source's."
        return
    lowest = min(tensors, key=lambda tensor: tensor.sqnr_db or 0)
    overall = "" if manifest.sqnr_db is None else f"{decibels(manifest.sqnr_db)} overall, and "
    yield (
        f"The weights' signal-to-quantization-noise ratio (SQNR, higher is better) is {overall}"
        f"{decibels(lowest.sqnr_db)} at its lowest, in {code(lowest.name)}."
    )
    found = verdicts(tensors)
    yield " ".join([*(verdict.sentence(code) for verdict in found), *explanations(found)])
    if source_format := manifest.options.get("source_format"):
        yield f"The source was itself quantized, as {code(str(source_format))}. Its own error comes on top of this."


def _measured_rows(run: Measurement) -> Iterator[tuple[str, ...]]:
    """The model as it is served and then, if that differs, with only its weights rounded."""
    text = f"{counted(run.tokens, 'token')} in windows of {run.sequence_length:,}, digest {code(run.text_digest[:8])}"
    if not run.against_source:
        text += "; compared with another form of the source"

    def row(rounded: str, kl: float, top1: float, perplexity: float) -> tuple[str, ...]:
        return text, rounded, f"{kl:.4g}", f"{top1:.2%}", f"{perplexity:.3f}", f"{run.source_perplexity:.3f}"

    if run.rounded:
        rounded = ", ".join(map(escaped, run.rounded))
        yield row(f"weights, {rounded} (as served)", run.served_kl, run.served_top1_agreement, run.served_perplexity)
    yield row("weights only", run.kl, run.top1_agreement, run.perplexity)


def _usage(facts: Facts) -> Iterator[str]:
    inspection = facts.inspection
    yield "## Use"
    if not inspection.engines:
        yield "No serving engine is known to load it, but fp8q reads it."
    else:
        sizes = ", ".join(map(str, inspection.tensor_parallel))
        splits = f" It splits for tensor parallelism of {sizes}." if len(inspection.tensor_parallel) > 1 else ""
        yield f"These engines read its layout: {', '.join(inspection.engines)}.{splits}"
    yield f"The commands take the downloaded folder, here {code(facts.name)}."
    commands = load_commands(f"./{facts.name}", facts.architecture, inspection.engines, inspection.tensors)
    if shell := [command for engine, command in commands.items() if engine not in _PYTHON_MODULES]:
        yield fenced(shell, "sh")
    for module in _PYTHON_MODULES:
        if module in commands:
            yield fenced([f"import {module}", "", f"model = {commands[module]}"], "python")
    if "transformers" in commands and inspection.format == "compressed-tensors":
        yield "transformers also needs `pip install compressed-tensors`."


def _recipe(facts: Facts) -> Iterator[str]:
    yield "## How it was made"
    release = f"fp8q {escaped(facts.manifest.version)}".strip()
    stand_ins = (
        " A path that begins with `path/to/` stands for a local file or folder." if " path/to/" in facts.command else ""
    )
    yield f"It was made by {release}, with this command.{stand_ins}"
    yield fenced([facts.command], "sh")
    if calibration := facts.manifest.calibration:
        text = "a separate text" if calibration.get("text") == "file" else "text that the model wrote itself"
        yield f"It was calibrated with GPTQ on {text}. Another device may choose slightly different codes."
    if facts.manifest.smoothing or facts.manifest.source_smoothing:
        yield "Its weights were rescaled by smoothing, so LoRA adapters for the original model do not fit it."
    yield "`fp8q verify --checksums-only`, run in the folder, checks a download for damage."
