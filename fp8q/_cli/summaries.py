"""Results as a few lines for a terminal."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fp8q._engines import COMFYUI, TRANSFORMERS
from fp8q._load_commands import load_commands
from fp8q._planning.model.names import layer_pattern
from fp8q._results import (
    DEQUANTIZED,
    Calibration,
    CalibrationRun,
    Card,
    Conversion,
    Evaluation,
    Inspection,
    Mix,
    TensorReport,
    Verification,
)
from fp8q._text import counted, decibels, format_size, listed

_MOST_GROUPS, _MOST_WORST, _MOST_PROBLEMS = 36, 5, 30
_MOST_FILES_PLANNED, _MOST_FILES_WRITTEN = 40, 12
_MOST_WORST_WRITTEN = 3
_RANKINGS = {
    "kl": ", with FP8 where it helps the predictions most",
    "weight error": ", with FP8 chosen by weight error; --calibrate chooses better",
    None: "",
}
_OTHERS = "(others)"


def summary(result: object) -> Iterator[str]:
    return _SUMMARIES[type(result)](result)


def conversion(result: Conversion) -> Iterator[str]:
    if result.dry_run:
        yield from _groups(result.tensors)
        yield ""
    yield f"{'Would write' if result.dry_run else 'Wrote'} {result.output} ({result.format or 'unquantized'})"
    yield _field("tensors", _counts(result.tensors))
    if result.kv_cache:
        yield _field("KV cache", result.kv_cache)
    share = f"{result.output_bytes / max(1, result.input_bytes):.0%}"
    yield _field("size", f"{format_size(result.input_bytes)} -> {format_size(result.output_bytes)} ({share})")
    if mix := result.mix:
        filled = result.output_bytes * 1000 // mix.target_size / 10
        yield _field("target", f"{filled:g}% of {format_size(mix.target_size)}{_RANKINGS[mix.ranked_by]}")
    if result.format:
        yield _field("serving", _serving(result))
    if result.calibration:
        yield from _calibration_run(result.calibration)
    yield from _side_files(result)
    if not result.dry_run:
        yield from _after_writing(result)


def verification(result: Verification) -> Iterator[str]:
    yield f"{'OK' if result.ok else 'FAILED'}: {result.output} ({result.format or 'unquantized or unreadable'})"
    yield _field("checksums", f"{result.checksums:,} checked" if result.checksums else "none to check")
    if result.source:
        yield _field("source", result.source)
        yield _field("tensors", _counts(result.tensors + result.kept))
    if result.tensors:
        yield _field("error", f"{_sqnr(result.sqnr_db)}, max error {result.max_abs_error:.3g}")
        yield from _judgement(result.tensors, result.mix, _MOST_WORST, failed=not result.ok)
    yield _field("time", f"{result.seconds:.1f} s")
    yield from _problems(result.problems)


def inspection(result: Inspection) -> Iterator[str]:
    yield from _groups(result.tensors)
    yield ""
    yield f"{result.source} ({result.format or 'unquantized'})"
    yield _field("tensors", _counts(result.tensors))
    if result.kv_cache:
        yield _field("KV cache", result.kv_cache)
    yield _field(
        "size", f"{format_size(result.bytes)}, {result.weights:,} weights, {result.bits_per_weight:.2f} bits per weight"
    )
    yield _field("serving", _serving(result))
    if not result.problems:
        yield _field("problems", "none in the headers; `fp8q verify` also checks the values")
    yield from _problems(result.problems)


def calibration(result: Calibration) -> Iterator[str]:
    yield f"Wrote {result.output}"
    yield _field("tensors", f"{len(result.covered):,} measured on {counted(result.tokens, 'token')}")
    yield _field("device", result.device)
    yield _field("time", f"{result.seconds:.1f} s")
    yield _field("next", shlex.join(["fp8q", "quantize", result.source, "--importance", result.output]))


def evaluation(result: Evaluation) -> Iterator[str]:
    yield f"{result.output} ({result.format or 'unquantized'}), on {counted(result.tokens, 'token')}"
    yield _field("source", result.source)
    error = "" if result.served_kl_standard_error is None else f" +/- {result.served_kl_standard_error:.2g}"
    yield _field(
        "served KL", f"{result.served_kl:.4g}{error} nats per token from the source's predictions; lower is better"
    )
    yield _field("top-1", f"both models pick the same next token {result.served_top1_agreement:.2%} of the time")
    change = result.served_perplexity / result.source_perplexity - 1
    yield _field("perplexity", f"{result.source_perplexity:.3f} -> {result.served_perplexity:.3f} ({change:+.2%})")
    if result.rounded:
        yield _field("rounded", f"the weights, and the {' and the '.join(result.rounded)} as config.json asks")
        alone = f"KL {result.kl:.4g}, top-1 {result.top1_agreement:.2%}, perplexity {result.perplexity:.3f}"
        yield _field("", f"with only the weights rounded: {alone}")
    else:
        yield _field("rounded", "only the weights; activations are not quantized")
    yield _field("device", result.device)
    yield _field("time", f"{result.seconds:.1f} s")
    yield from _problems(result.problems)


def card(result: Card) -> Iterator[str]:
    yield f"Wrote {result.path}"
    yield _field("base model", result.base_model or "not known")
    yield _field("licence", result.license or "not named")
    measured = f"the figures of {counted(result.evaluations, 'run')}"
    yield _field("eval", measured if result.evaluations else "no figures; run fp8q eval, and then this command again")
    yield _field("made by", result.command)


_SUMMARIES: dict[type, Callable[[Any], Iterator[str]]] = {
    Calibration: calibration,
    Card: card,
    Conversion: conversion,
    Evaluation: evaluation,
    Inspection: inspection,
    Verification: verification,
}


def _calibration_run(run: CalibrationRun) -> Iterator[str]:
    text = "of the text" if run.text == "file" else "that the model writes itself"
    yield _field("text", f"{counted(run.tokens, 'token')} {text}, in windows of {run.sequence_length:,}")
    yield _field("memory", f"about {format_size(run.memory_bytes)} on {run.device}, to calibrate in {run.dtype}")
    if run.smoothed_inputs:
        yield _field("smoothed", f"{counted(run.smoothed_inputs, 'input')} of linears")


def _after_writing(result: Conversion) -> Iterator[str]:
    if result.format:
        yield from _error(result)
    if result.devices:
        yield _field("device", _devices(result.devices))
    if result.resumed_bytes:
        yield _field("resumed", f"an earlier run had done {format_size(result.resumed_bytes)} of the source")
    yield _field("time", f"{result.seconds:.1f} s, {format_size(result.input_bytes / result.seconds)}/s")
    for number, command in enumerate(_load_commands(result)):
        yield _field("" if number else "load", command)


def _error(result: Conversion) -> Iterator[str]:
    measured = [tensor for tensor in result.tensors if tensor.sqnr_db is not None]
    if not measured:
        yield _field("error", "none: every value is exactly the source's")
        return
    yield _field("error", _sqnr(result.sqnr_db))
    yield from _judgement(measured, result.mix, _MOST_WORST_WRITTEN)


def _sqnr(sqnr_db: float | None) -> str:
    return f"SQNR {decibels(sqnr_db)} (the weights' signal-to-noise ratio; higher is better)"


def _judgement(tensors: Sequence[TensorReport], mix: Mix | None, most: int, failed: bool = False) -> Iterator[str]:
    """Whether the error is usual, and where most of it is."""
    from fp8q._verification.ranking import rank  # a dry run needs neither
    from fp8q._verification.usual import explanations, verdicts

    found = verdicts(tensors)
    yield from (_field("", verdict.sentence()) for verdict in found)
    yield from (_field("", text) for text in explanations(found))
    if ranking := rank(tensors, mix, failed):
        yield _field("worst", ranking.sentence)
        yield from (_field("", f"{standout.figure:>8}  {standout.name}") for standout in ranking.standouts[:most])


def _devices(done: dict[str, int]) -> str:
    """Where the work ran. Shares are given only if several devices took part."""
    if len(done) == 1:
        return next(iter(done))
    total = max(1, sum(done.values()))
    return ", ".join(f"{device} did {size / total:.0%}" for device, size in sorted(done.items()))


def _side_files(result: Conversion) -> Iterator[str]:
    """A line for the files that are copied, and one for each reason to leave some behind."""
    most = _MOST_FILES_PLANNED if result.dry_run else _MOST_FILES_WRITTEN
    if result.copied:
        yield _field("copied", listed(sorted(result.copied, key=lambda name: name.count("/")), most))
    by_reason: dict[str, list[str]] = defaultdict(list)
    for name, reason in result.left_behind.items():
        by_reason[reason].append(name)
    for number, (reason, names) in enumerate(by_reason.items()):
        yield _field("" if number else "not copied", f"{listed(names, most)} ({reason})")


def _field(label: str, text: str) -> str:
    return f"  {label:<10} {text}"


def _counts(tensors: Sequence[TensorReport]) -> str:
    schemes = Counter(tensor.scheme for tensor in tensors)
    restored = sum(tensor.reason == DEQUANTIZED for tensor in tensors)
    kept = schemes.pop(None, 0) - restored
    done = [f"{count:,} quantized as {scheme}" for scheme, count in schemes.most_common()]
    if restored:
        done.append(f"{restored:,} dequantized")
    return ", ".join([*done, f"{kept:,} kept unquantized"])


def _serving(result: Conversion | Inspection) -> str:
    if result.format and not result.engines:
        return "no engine is known to load it"
    parts = [", ".join(result.engines)]
    if result.tensor_parallel:
        parts.append(f"tensor-parallel sizes {', '.join(map(str, result.tensor_parallel))}")
    if isinstance(result, Conversion) and result.engines == [COMFYUI] and _has_scheme(result, "fp8-tensor"):
        parts.append("fp8-tensor runs weight-only")
    return "; ".join(filter(None, parts))


def _has_scheme(result: Conversion, scheme: str) -> bool:
    return any(tensor.scheme == scheme for tensor in result.tensors)


def _problems(problems: list[str]) -> Iterator[str]:
    if problems:
        yield f"{counted(len(problems), 'problem')}:"
    yield from (f"  - {problem}" for problem in problems[:_MOST_PROBLEMS])
    if len(problems) > _MOST_PROBLEMS:
        yield f"  and {len(problems) - _MOST_PROBLEMS:,} more, which --json lists"


def _load_commands(result: Conversion) -> list[str]:
    """The first engine's command, and the one for transformers."""
    readers = [TRANSFORMERS] if result.architecture and not result.format else result.engines
    commands = load_commands(result.output, result.architecture, readers, result.tensors)
    first = next(iter(commands))
    return [command for engine, command in commands.items() if engine in (first, TRANSFORMERS)]


def _treatment(tensor: TensorReport) -> str:
    if tensor.reason == DEQUANTIZED:
        return DEQUANTIZED
    scheme = tensor.scheme or "kept"
    return f"{scheme}: {tensor.reason}" if tensor.reason else scheme


def _groups(tensors: Sequence[TensorReport]) -> Iterator[str]:
    """One line for all the layers and experts that are treated alike, and no more lines than fit a screen."""
    groups: dict[tuple[str, str], list[TensorReport]] = defaultdict(list)
    for tensor in tensors:
        groups[layer_pattern(tensor.name), _treatment(tensor)].append(tensor)
    largest_first = sorted(groups, key=lambda key: -sum(tensor.input_bytes for tensor in groups[key]))
    for pattern, treatment in largest_first[_MOST_GROUPS:]:
        groups[_OTHERS, treatment] += groups.pop((pattern, treatment))

    def order(key: tuple[str, str]) -> tuple[bool, bool, tuple[str, str]]:
        """Quantized tensors come before kept ones, and "(others)" ends each part."""
        return groups[key][0].scheme is None, key[0] == _OTHERS, key

    rows = [("tensors", "count", "before", "after", "scheme")]
    for pattern, treatment in sorted(groups, key=order):
        members = groups[pattern, treatment]
        sizes = sum(t.input_bytes for t in members), sum(t.output_bytes for t in members)
        name = members[0].name if len(members) == 1 else pattern
        rows.append((name, f"{len(members):,}", format_size(sizes[0]), format_size(sizes[1]), treatment))
    width = min(72, max(len(row[0]) for row in rows))
    for name, count, before, after, treatment in rows:
        yield f"{name:<{width}} {count:>6} {before:>9} {after:>9}  {treatment}"
