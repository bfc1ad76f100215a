"""The activation scales that a plan stores. Each is an extra tensor of the step that it belongs with."""

from collections.abc import Iterator

from fp8q._activations import ActivationScale
from fp8q._dtypes import DType
from fp8q._formats.format import Format
from fp8q._formats.reading import Model
from fp8q._planning.plan import Repack, Step
from fp8q._weights import Quantized


def add_input_scales(steps: list[Step], model: Model, format: Format, dtype: DType) -> list[Step]:
    """Give a scale to every module whose scheme has static inputs. `dtype` is the model's."""
    return [
        step._replace(scales=tuple(_input_scales(step, step.target, model, format, dtype)))
        if isinstance(step.target, Quantized) and step.target.encoding.scheme.static_inputs
        else step
        for step in steps
    ]


def _input_scales(
    step: Step, target: Quantized, model: Model, format: Format, dtype: DType
) -> Iterator[ActivationScale]:
    """A repacked weight keeps the scales that the source has for it."""
    stored = {}
    if isinstance(step.method, Repack) and isinstance(step.source, Quantized) and model.reader:
        roundings = (model.reader.input_rounding(module.name) for module in step.source.modules)
        stored = {rounding.scale.module: rounding.scale for rounding in roundings if rounding and rounding.scale}
    for module in target.modules:
        scale = format.input_scale(module.name, target.encoding.scheme, dtype)
        yield scale._replace(origin=stored.get(module.name))
