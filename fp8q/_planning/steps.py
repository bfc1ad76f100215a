"""From a weight's decision to its step: the tensors that it becomes, and how their values are made."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fp8q._checkpoint.config import Config
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import F32, FLOATS, DType
from fp8q._formats.format import Format
from fp8q._formats.model_types import loader_rules
from fp8q._kernels.interface import KernelConfig
from fp8q._planning.choices import Choices
from fp8q._planning.decisions import Decision
from fp8q._planning.dequantization import dense_target
from fp8q._planning.experts import find_split, split_names
from fp8q._planning.plan import Step
from fp8q._schemes import Scheme, SearchRange
from fp8q._weights import Encoding, Module, Quantized, Weight, module_name


class ScaleTypes(NamedTuple):
    """The types of float scales."""

    held_as: DType  # by loaders
    stored_as: DType


def make_steps(decisions: list[Decision], format: Format, config: Config, choices: Choices) -> Iterator[Step]:
    """A large model has a hundred thousand weights of a few kinds, so each kind is worked out once."""
    types = _scale_types(decisions, config) if format.scales_in_model_dtype else ScaleTypes(F32, F32)
    examples: dict[tuple[object, ...], Step] = {}
    for decision in decisions:
        weight, scheme = decision.weight, decision.scheme
        if scheme is None:
            yield Step(weight, dense_target(weight), decision.reason)
        elif decision.stack or decision.inputs_first or not weight.name.endswith(".weight"):
            yield _step(decision, format, config, choices, types)
        elif example := examples.get(kind := (scheme, weight.dtype, weight.shape, decision.reason)):
            yield _like(example, weight)
        else:
            yield examples.setdefault(kind, _step(decision, format, config, choices, types))


def _scale_types(decisions: list[Decision], config: Config) -> ScaleTypes:
    """transformers casts scales to the model's dtype, but 5.17 forgets to for a module that it renames."""
    chosen = [decision for decision in decisions if decision.scheme]
    held_as = config.dtype or FLOATS[Counter(d.weight.dtype for d in chosen).most_common(1)[0][0]]
    names = loader_rules(config).names
    renamed = any(len(names(module_name(d.weight.name))) > 1 for d in chosen if not d.routed)
    return ScaleTypes(held_as, held_as if renamed else F32)


def _like(example: Step, weight: Weight) -> Step:
    """The same step under another module's name."""
    model, name = example.target, module_name(weight.name)
    assert isinstance(model, Quantized)
    old, codes, scales, outer, marker = model.modules[0]
    cut = len(old)
    module = Module(
        name,
        # From the weight's name, so that codes with no suffix share its string.
        Tensor(weight.name + codes.name[len(model.name) :], codes.dtype, codes.shape),
        Tensor(name + scales.name[cut:], scales.dtype, scales.shape),
        outer and Tensor(name + outer.name[cut:], outer.dtype, outer.shape),
        marker and Tensor(name + marker.name[cut:], marker.dtype, marker.shape),
    )
    target = Quantized(weight.name, weight.dtype, weight.shape, model.encoding, [module], model.transposed)
    return Step(weight, target, *example[2:])


def _step(decision: Decision, format: Format, config: Config, choices: Choices, types: ScaleTypes) -> Step:
    weight, scheme = decision.weight, decision.scheme
    assert scheme
    encoding = format.encoding(scheme)
    transposed = decision.inputs_first != scheme.transposed
    *stack, rows, columns = weight.shape
    rows, columns = (columns, rows) if transposed else (rows, columns)
    if decision.stack and not format.holds_stacks and (split := find_split(config)):
        names = split_names(weight, split)
        modules = [format.module(name, encoding, (rows * stack[0] // len(names), columns)) for name in names]
    else:
        modules = [format.module(weight.name, encoding, (*stack, rows, columns))]
    if scheme.scales == F32 and types.stored_as != F32:
        modules = [module._replace(scales=replace(module.scales, dtype=types.stored_as.name)) for module in modules]
    target = Quantized(weight.name, weight.dtype, weight.shape, encoding, modules, transposed)
    kernel_config = _kernel_config(encoding, choices.scales, choices.search_range(scheme), types.held_as, weight.dtype)
    return Step(weight, target, decision.reason, kernel_config, not scheme.transposed, format.marker(scheme))


def _kernel_config(
    encoding: Encoding, scales: str, search_range: SearchRange, held_as: DType, dtype: str
) -> KernelConfig:
    scheme: Scheme = encoding.scheme
    floats = scheme.scales == F32
    return KernelConfig(
        codes=scheme.codes,
        block=scheme.block,
        scales=scheme.scales,
        pow2=floats and scales == "pow2",
        held_as=held_as if floats else F32,
        ceiling=min(held_as.ceiling, FLOATS[dtype].ceiling),
        search_range=search_range,
        high_nibble_first=encoding.high_nibble_first,
    )
