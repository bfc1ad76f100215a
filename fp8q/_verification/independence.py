"""Whether a source is independent of an output. The output itself, its copies and what was made from it are not."""

from fp8q._checkpoint.folder import MANIFEST
from fp8q._executor.specs import Pair
from fp8q._formats.reading import Model
from fp8q._kernels.interface import ErrorStats
from fp8q._output.manifest import Manifest
from fp8q._weights import Quantized, scheme_name

# Rounding to 8 bits gives at most 48 dB, and rounding the result to bf16 again about 55 dB.
_TOO_GOOD_DB = 52.0
_REMEDY = "so the comparison shows nothing. Pass the model that it was made from with --source."


def judge_independence(
    source: Model, output: Model, manifest: Manifest | None, pairs: list[Pair], total: ErrorStats
) -> tuple[list[str], list[str]]:
    """Problems and notices. `total` is the error of all the output's quantized weights."""
    label = source.checkpoint.folder.label
    if not any(isinstance(weight, Quantized) for _, weight in pairs):
        return [], []
    if _files(source) == _files(output):
        return [f"The source, {label}, is this same checkpoint, {_REMEDY}"], []
    if manifest and manifest.options.get("source_format") == source.format_name:
        return [], []  # the manifest's checksums tell whether it is the source
    if source.format is output.format and all(scheme_name(a) == scheme_name(b) for a, b in pairs):
        return [f"The source, {label}, is quantized just as this checkpoint is, like a copy of it, {_REMEDY}"], []
    if not total.signal or (total.sqnr_db is not None and total.sqnr_db < _TOO_GOOD_DB):
        return [], []
    not_as_recorded = manifest and source.format
    dequantized = not source.format and MANIFEST in source.checkpoint.folder.sizes
    if not_as_recorded or dequantized:
        return [f"The source, {label}, holds this checkpoint's own values in another form, {_REMEDY}"], []
    return [], [
        f"The source, {label}, is closer to this checkpoint than rounding allows, so it was already quantized. "
        "The comparison says nothing about the error against the model before that."
    ]


def _files(model: Model) -> set[object]:
    root = model.checkpoint.folder.root
    return {(root / shard.name).resolve() for shard in model.checkpoint.shards}
