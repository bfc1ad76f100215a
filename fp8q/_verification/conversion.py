"""A checkpoint that only changed format must have its source's values, and its input and KV cache scales."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import isclose

from fp8q._activations import ActivationScale, key_weights, stored_cache_scales
from fp8q._executor.job import Result
from fp8q._executor.specs import Pair
from fp8q._formats.format import Fault
from fp8q._formats.reading import Model
from fp8q._kernels.interface import ErrorStats
from fp8q._planning.repacking import holds
from fp8q._verification.limits import SAME_VALUES_DB
from fp8q._verification.scales import read_floats
from fp8q._weights import Quantized, Weight

_TOLERANCE = 2.0**-22  # relative. A reciprocal in fp32 is within a quarter of it.

_Multipliers = dict[tuple[str, str, float], tuple[str, float]]


def changed_weights(pairs: list[Pair], results: Mapping[str, Result]) -> list[str]:
    """The weights that a conversion changed. If half or more differ, it was no conversion, and none is named."""
    alike = [target.name for source, target in pairs if _may_be_repacked(source, target)]
    changed = [name for name in alike if not has_same_values(results[name].stats)]
    return changed if 2 * len(changed) < len(alike) else []


def has_same_values(stats: ErrorStats) -> bool:
    return stats.sqnr_db is None or stats.sqnr_db >= SAME_VALUES_DB


def compare_scales(output: Model, source: Model) -> Iterator[str]:
    """A problem for each scale that both have, with different values."""
    ours, theirs = _multipliers(output), _multipliers(source)
    for key, (name, value) in ours.items():
        if key in theirs and not isclose(value, theirs[key][1], rel_tol=_TOLERANCE):
            yield f"{name} gives a scale of {value:.7g}, but the source's is {theirs[key][1]:.7g}."


def _may_be_repacked(source: Weight, target: Weight) -> bool:
    if not (isinstance(source, Quantized) and isinstance(target, Quantized)):
        return False
    return holds(target.encoding.scheme, source.encoding.scheme)


def _multipliers(model: Model) -> _Multipliers:
    """By what each scale is for: its tensor's name, and the value that multiplies the codes."""
    scales = {scale.tensor.name: scale for scale in _scales(model)}
    found: _Multipliers = {}
    for tensor, values in read_floats(model.checkpoint.folder, (scale.tensor for scale in scales.values())):
        scale = scales[tensor.name]
        if values.size == 1 and (value := float(values[0])) > 0:  # another check reports those that are not positive
            found[scale.of, scale.module, scale.qmax] = tensor.name, 1 / value if scale.divides else value
    return found


def _scales(model: Model) -> Iterator[ActivationScale]:
    for attention in key_weights(weight.name for weight in model.weights):
        yield from stored_cache_scales(model.checkpoint.tensors, attention)
    for module in model.modules:
        assert model.reader
        with suppress(Fault):
            if (rounding := model.reader.input_rounding(module.name)) and rounding.scale:
                yield rounding.scale
