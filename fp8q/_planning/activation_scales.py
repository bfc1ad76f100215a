"""The activation scales that a plan stores. Each is an extra tensor of the step that it belongs with."""

from collections.abc import Iterator
from itertools import cycle

from msgspec import structs

from fp8q._activations import ActivationScale
from fp8q._dtypes import DType
from fp8q._formats.format import Format
from fp8q._formats.reading import Model
from fp8q._planning.choices import Choices
from fp8q._planning.plan import Plan, Repack, Step
from fp8q._weights import Quantized


def needs_calibration(plan: Plan, choices: Choices) -> bool:
    """Whether the model has to be run. A change of format may find all the scales that it needs in its source."""
    is_wanted = choices.calibration_given if choices.kept_schemes else choices.calibrated
    return is_wanted or bool(plan.scales_to_measure)


def add_input_scales(steps: list[Step], model: Model, format: Format, dtype: DType) -> list[Step]:
    """Give a scale to every module whose scheme has static inputs. `dtype` is the model's."""
    steps = list(steps)
    for index, step in enumerate(steps):
        if isinstance(step.target, Quantized) and step.target.encoding.scheme.static_inputs:
            steps[index] = structs.replace(step, scales=tuple(_input_scales(step, step.target, model, format, dtype)))
    return steps


def _input_scales(
    step: Step, target: Quantized, model: Model, format: Format, dtype: DType
) -> Iterator[ActivationScale]:
    """A repacked weight keeps the scales that the source has for it."""
    stored = _source_scales(step, target, model)
    for module, origin in zip(target.modules, cycle(stored or [None]), strict=False):
        yield format.input_scale(module.name, target.encoding.scheme, dtype).taken_from(origin)


def _source_scales(step: Step, target: Quantized, model: Model) -> list[ActivationScale | None]:
    """One for each of the source's modules. A stack that is stored whole has one for all of the target's."""
    if not (isinstance(step.method, Repack) and isinstance(step.source, Quantized) and model.reader):
        return []
    roundings = (model.reader.input_rounding(module.name) for module in step.source.modules)
    codes = target.encoding.scheme.codes
    return [rounding.scale if rounding and rounding.scheme.codes == codes else None for rounding in roundings]
