"""`fp8q inspect`."""

from collections import Counter
from math import prod

from fp8q._checkpoint.checkpoint import Location, open_folder, read_checkpoint
from fp8q._commands.feedback import announce
from fp8q._formats.format import ReadOnlyFormat
from fp8q._formats.reading import read_model
from fp8q._planning.dequantization import dense_target
from fp8q._planning.engines import compatibility, tensor_parallel
from fp8q._planning.engines.builds import find_builds
from fp8q._planning.engines.compatibility import cache_obstacles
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
    tensors = [report(dense_target(d.weight), d.weight, _why_dense(d)) for d in decisions]
    schemes = Counter(decision.scheme.name for decision in decisions if decision.scheme)
    format = model.format
    weights = sum(prod(tensor.shape) for tensor in tensors)
    faults = find_faults(model, decisions) + ([] if checkpoint.folder.remote else check_activation_scales(model))
    obstacles = compatibility.obstacles(format, decisions, config) if format else {}
    if format and model.reader and model.reader.declares_cache_scales:
        obstacles |= cache_obstacles(format, find_builds(config, decisions))
    readers, notices = compatibility.readers(format, obstacles) if format else [], list(checkpoint.notices)
    if isinstance(format, ReadOnlyFormat) or any(weight.encoding.irregular for weight in model.quantized):
        readers = []
        notices.append("fp8q does not write this layout, and so does not track which engines load it.")
    return Inspection(
        source=checkpoint.folder.label,
        format=model.format_name,
        schemes=dict(schemes.most_common()),
        bytes=checkpoint.size,
        weights=weights,
        bits_per_weight=8 * sum(tensor.output_bytes for tensor in tensors) / max(1, weights),
        tensor_parallel=tensor_parallel.sizes(model.quantized, config, format),
        engines=readers,
        problems=[printable(fault) for fault in faults],
        notices=checkpoint.folder.notices + announce(notices),
        tensors=tensors,
        kv_cache="fp8" if model.reader and model.reader.declares_fp8_cache else None,
    )


def _why_dense(decision: Decision) -> str | None:
    if decision.scheme:
        return None
    return decision.keep.reason if decision.keep else "left dense"
