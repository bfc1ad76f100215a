"""The input and KV cache scales of a checkpoint that only changed format, against those of its source."""

from collections.abc import Iterator
from contextlib import suppress
from math import isclose

from fp8q._activations import ActivationScale, key_weights, stored_cache_scales
from fp8q._formats.format import Fault
from fp8q._formats.reading import Model
from fp8q._verification.scales import read_floats

_TOLERANCE = 2.0**-22  # relative. A reciprocal in fp32 is within a quarter of it.

_Multipliers = dict[tuple[str, str, float], tuple[str, float]]


def compare_scales(output: Model, source: Model) -> Iterator[str]:
    """A problem for each scale that both have, with different values."""
    ours, theirs = _multipliers(output), _multipliers(source)
    for key, (name, value) in ours.items():
        if key in theirs and not isclose(value, theirs[key][1], rel_tol=_TOLERANCE):
            yield f"{name} gives a scale of {value:.7g}, but the source's is {theirs[key][1]:.7g}."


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
    for module in (module for weight in model.quantized for module in weight.modules):
        assert model.reader
        with suppress(Fault):
            if (rounding := model.reader.input_rounding(module.name)) and rounding.scale:
                yield rounding.scale
