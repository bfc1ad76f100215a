"""`fp8q inspect`."""

from collections import Counter
from math import prod

from fp8q._checkpoint.checkpoint import Location, open_folder, read_checkpoint
from fp8q._checkpoint.weights import Quantized, scheme_name
from fp8q._commands.feedback import announce
from fp8q._formats.reading import read_model
from fp8q._planning import serving
from fp8q._planning.decisions import survey
from fp8q._planning.dequantization import dense_target
from fp8q._planning.experts import expert_layer
from fp8q._planning.faults import find_faults
from fp8q._quality.figures import report
from fp8q._results import Inspection
from fp8q._text import printable


def inspect(source: Location, *, revision: str | None = None) -> Inspection:
    """Describe anyone's checkpoint, and the faults that show, from its headers and config alone."""
    model = read_model(read_checkpoint(open_folder(source, revision)))
    checkpoint, config = model.checkpoint, model.checkpoint.config
    tensors = []
    for decision in survey(model.weights, config):
        reason = decision.keep.reason if decision.keep else "left dense"
        weight = decision.weight
        tensors.append(report(dense_target(weight), weight, None if isinstance(weight, Quantized) else reason))
    schemes = Counter(weight.encoding.scheme.name for weight in model.quantized)
    experts = {str(scheme_name(w)) for w in model.quantized if len(w.shape) == 3 or expert_layer(w.name)}
    weights = sum(prod(tensor.shape) for tensor in tensors)
    return Inspection(
        source=checkpoint.folder.label,
        format=model.format_name,
        schemes=dict(schemes.most_common()),
        bytes=checkpoint.size,
        weights=weights,
        bits_per_weight=8 * sum(tensor.output_bytes for tensor in tensors) / max(1, weights),
        tensor_parallel=serving.tensor_parallel(model.quantized, config),
        engines=serving.engines(model.format.name, set(schemes), experts, config) if model.format else [],
        problems=[printable(fault) for fault in find_faults(model)],
        notices=announce(checkpoint.notices),
        tensors=tensors,
    )
