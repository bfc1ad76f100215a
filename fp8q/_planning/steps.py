"""From a weight's decision to its step: the tensors that it becomes, and how their values are made."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import msgspec

from fp8q._checkpoint.config import Config
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import F32, FLOATS, DType
from fp8q._formats.format import Format
from fp8q._formats.model_types import loader_rules
from fp8q._planning.choices import Choices
from fp8q._planning.dequantization import dense_step
from fp8q._planning.model.decisions import Decision, model_dtype
from fp8q._planning.model.experts import find_split, projection_rows, split_names
from fp8q._planning.plan import Repack, Round, Step
from fp8q._planning.repacking import repacked
from fp8q._schemes import Scheme
from fp8q._weights import Module, Quantized, Weight, kind_of


class ScaleTypes(NamedTuple):
    """The types of float scales."""

    held_as: DType  # by loaders
    stored_as: DType


def make_steps(
    decisions: list[Decision], format: Format, config: Config, choices: Choices, may_repack: bool
) -> Iterator[Step]:
    """Yield each decision's step. A large model has 100,000 weights of a few kinds, so each kind is worked out once."""
    # transformers casts such a format's scales to the model's dtype, but 5.17 forgets to for a module that it renames.
    cast_on_disk = format.scales_in_model_dtype and _renames_linears(decisions, config)
    maker = _StepMaker(format, config, choices, model_dtype(decisions, config), cast_on_disk, may_repack)
    templates: dict[Hashable, _Template] = {}
    for decision in decisions:
        weight, scheme = decision.weight, decision.scheme
        if scheme is None:
            yield dense_step(weight, decision.reason)
        elif decision.stack or decision.inputs_first or decision.module == weight.name:
            yield maker.step(decision, scheme)
        else:
            kind = scheme, kind_of(weight)
            if (template := templates.get(kind)) is None:
                template = templates[kind] = _Template(len(templates), maker.step(decision, scheme))
            yield template.step(decision)


def _renames_linears(decisions: list[Decision], config: Config) -> bool:
    """Whether transformers renames any of the quantized modules as it loads them."""
    loader = loader_rules(config)
    return bool(loader.renamed) and any(len(loader.names(d.module)) > 1 for d in decisions if d.scheme and not d.routed)


class _Template:
    """The step of any linear that differs from an example only in its name."""

    def __init__(self, number: int, example: Step) -> None:
        assert isinstance(example.target, Quantized)
        self._number, self._method, self._target = number, example.method, example.target
        [module] = example.target.modules
        self._tensors = [(role, t.name.removeprefix(module.name), t) for role, t in module.tensors.items()]

    def step(self, decision: Decision) -> Step:
        weight, module, like = decision.weight, decision.module, self._target
        tensors = {}
        for role, suffix, old in self._tensors:
            # Codes that have the weight's name share its string, which saves memory.
            name = weight.name if suffix == ".weight" else module + suffix
            tensors[role] = Tensor(name, old.dtype, old.shape, old.file, old.offset, old.size)
        modules = [Module(module, tensors)]
        target = Quantized(weight.name, like.dtype, like.shape, like.encoding, modules, like.transposed)
        return Step(weight, target, self._method, decision.reason, decision.joined, template=self._number)


class _StepMaker(msgspec.Struct):
    format: Format
    config: Config
    choices: Choices
    model_dtype: DType
    cast_on_disk: bool
    may_repack: bool

    def step(self, decision: Decision, scheme: Scheme) -> Step:
        weight, target = decision.weight, self._target(decision, scheme)
        if self.may_repack and (same_codes := repacked(weight, target)):
            return Step(weight, same_codes, Repack(), decision.reason, decision.joined)
        held_as = self._scale_types(scheme, weight).held_as
        config = self.choices.kernel_config(scheme, FLOATS[weight.dtype], held_as)
        return Step(weight, target, Round(config), decision.reason, decision.joined)

    def _target(self, decision: Decision, scheme: Scheme) -> Quantized:
        weight, format = decision.weight, self.format
        transposed = decision.inputs_first != scheme.transposed
        target = Quantized(weight.name, weight.dtype, weight.shape, format.encoding(scheme), [], transposed)
        rows, columns = target.stored_sides
        if decision.form and self._splits(scheme):
            target.projections = projection_rows(weight.name, rows, decision.form)
            shape = (len(target.projections[0]), columns)
            names = split_names(weight, decision.form)
            target.modules = [format.module(name, target.encoding, shape) for name in names]
        else:
            target.modules = [format.module(weight.name, target.encoding, (*weight.shape[:-2], rows, columns))]
        if scheme.scales == F32:
            stored_as = self._scale_types(scheme, weight).stored_as
            for module in target.modules:
                module.tensors["scales"] = module.scales.with_dtype(stored_as.name)
        return target

    def _splits(self, scheme: Scheme) -> bool:
        split = find_split(self.config)
        return split is not None and not self.format.holds_stacks and scheme.name not in split.whole_in

    def _scale_types(self, scheme: Scheme, weight: Weight) -> ScaleTypes:
        if self.format.scales_in_model_dtype:
            narrow = scheme.narrow_scales or self.cast_on_disk
            return ScaleTypes(held_as=self.model_dtype, stored_as=self.model_dtype if narrow else F32)
        dtype = FLOATS[weight.dtype] if scheme.narrow_scales else F32
        return ScaleTypes(held_as=dtype, stored_as=dtype)
