"""`fp8q inspect`."""

from collections import Counter
from math import prod

from fp8q._checkpoint.checkpoint import Location, open_folder, read_checkpoint
from fp8q._commands.feedback import announce
from fp8q._formats.format import ReadOnlyFormat
from fp8q._formats.reading import Model, read_model
from fp8q._planning.dequantization import dense_target
from fp8q._planning.engines import compatibility, tensor_parallel
from fp8q._planning.engines.builds import find_builds
from fp8q._planning.faults import find_faults
from fp8q._planning.model.decisions import Decision, survey
from fp8q._results import Inspection
from fp8q._text import printable
from fp8q._verification.figures import report
from fp8q._verification.scales import check_activation_scales


def inspect(source: Location, *, revision: str | None = None) -> Inspection:
    """Describe anyone's checkpoint, and the faults that show, from its headers and config.

    Of a checkpoint on disk it also reads the activation scales, which are a few bytes each.
    """
    model = read_model(read_checkpoint(open_folder(source, revision)))
    checkpoint, config = model.checkpoint, model.checkpoint.config
    decisions = survey(model.weights, config)
    tensors = [report(dense_target(each.weight), each.weight, _why_dense(each)) for each in decisions]
    schemes = Counter(decision.scheme.name for decision in decisions if decision.scheme)
    weights = sum(prod(tensor.shape) for tensor in tensors)
    faults = find_faults(model, decisions)
    if not checkpoint.folder.remote:
        faults += check_activation_scales(model)
    notices = list(checkpoint.notices)
    if isinstance(model.format, ReadOnlyFormat) or any(weight.encoding.irregular for weight in model.quantized):
        engines = []
        notices.append("fp8q does not write this layout, and so does not track which engines load it.")
    else:
        engines = _engines(model, decisions)
    return Inspection(
        source=checkpoint.folder.label,
        format=model.format_name,
        schemes=dict(schemes.most_common()),
        bytes=checkpoint.size,
        weights=weights,
        bits_per_weight=8 * sum(tensor.output_bytes for tensor in tensors) / max(1, weights),
        tensor_parallel=tensor_parallel.sizes(model.quantized, config, model.format),
        engines=engines,
        problems=[printable(fault) for fault in faults],
        notices=checkpoint.folder.notices + announce(notices),
        tensors=tensors,
        kv_cache="fp8" if model.reader and model.reader.declares_fp8_cache else None,
    )


def _engines(model: Model, decisions: list[Decision]) -> list[str]:
    """The engines that load the model. None is named for one that is not quantized."""
    format, config = model.format, model.checkpoint.config
    if format is None:
        return []
    obstacles = compatibility.obstacles(format, decisions, config)
    if model.reader and model.reader.declares_cache_scales:
        obstacles |= compatibility.cache_obstacles(format, find_builds(config, decisions))
    return compatibility.readers(format, obstacles)


def _why_dense(decision: Decision) -> str | None:
    if decision.scheme:
        return None
    return decision.keep.reason if decision.keep else "left dense"
