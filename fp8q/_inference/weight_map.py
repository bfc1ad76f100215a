"""Which of a checkpoint's weights make up each parameter of a transformers model, by transformers' own rules.

A *weight* has its name and shape on disk, and a *parameter* has them in the running model. They differ where
transformers renames, stacks, fuses, splits or transposes on load.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from fp8q._weights import Weight


class Slice(NamedTuple):
    """Where a weight's values lie in a contiguous parameter, as the arguments of `as_strided`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, parameter: torch.Tensor) -> torch.Tensor:
        """A view of the parameter that has the weight's shape and orientation."""
        return parameter.as_strided(self.shape, self.strides, parameter.storage_offset() + self.offset)


class Place(NamedTuple):
    """Where a weight goes."""

    parameters: tuple[str, ...]  # several if it is split on load, as a fused qkv can be; they share their input
    expert: int | None  # its index in the stack, if it is one expert's matrix
    slice: Slice | None  # None if its values are split or reordered on load

    @property
    def module(self) -> str:
        """The module whose input the weight is multiplied with."""
        return self.parameters[0].rpartition(".")[0]


@dataclass
class WeightGroup:
    """Some weights, and the parameters that they become."""

    name: str  # of the first parameter
    converter: Any  # None for a weight that is only renamed
    patterns: dict[str, str] = field(default_factory=dict)  # by weight: the converter's pattern that matched it
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by parameter

    def apply(self, values: Mapping[str, torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
        """The parameters, from a value for each weight."""
        if self.converter is None:
            return {self.name: values[next(iter(self.patterns))]}
        converter = deepcopy(self.converter)
        for weight, pattern in self.patterns.items():
            converter.add_tensor(self.name, weight, pattern, values[weight])
        converted = converter.convert(self.name, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


class WeightMap:
    """`places` has every weight that the model uses, and `groups` every parameter that the weights fill.

    `unfit` names the parameters for which the checkpoint has nothing, or something of another shape.
    """

    def __init__(self, model: Any, weights: Iterable[Weight]) -> None:
        needed = model.state_dict()
        meta_tensors = {weight.name: torch.empty(weight.shape, device="meta") for weight in weights}
        self.places: dict[str, Place] = {}
        self.groups: dict[str, WeightGroup] = {}
        for group in _match(model, meta_tensors, needed):
            try:
                converted = group.apply(meta_tensors, model)
            except RuntimeError:  # their shapes cannot be stacked or joined
                continue
            group.shapes = {name: tuple(value.shape) for name, value in converted.items() if name in needed}
            if group.shapes:
                self.groups |= dict.fromkeys(group.shapes, group)
                self.places |= _places(group, meta_tensors)
        self._origins = _tied_origins(model, self.groups)
        self.unfit = sorted(name for name, value in needed.items() if self._shape(name) != tuple(value.shape))

    def origin(self, parameter: str) -> str:
        """The parameter that this one is tied to, if it has no weights of its own; otherwise itself."""
        return self._origins.get(parameter, parameter)

    def group(self, parameter: str) -> WeightGroup:
        return self.groups[self.origin(parameter)]

    def _shape(self, parameter: str) -> tuple[int, ...] | None:
        origin = self.origin(parameter)
        return self.groups[origin].shapes[origin] if origin in self.groups else None


def _match(model: Any, weights: Iterable[str], needed: dict[str, torch.Tensor]) -> list[WeightGroup]:
    """Group the weights as `convert_and_load_state_dict_in_model` does."""
    rules, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, WeightGroup] = {}
    for weight in sorted(weights, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(weight, renamings, converters, prefix, needed)
        if name not in needed and weight in needed:
            name, pattern = weight, None
        if name in needed and (pattern or name not in found):
            found.setdefault(name, WeightGroup(name, by_pattern.get(pattern))).patterns[weight] = pattern
    return list(found.values())


def _tied_origins(model: Any, filled: Mapping[str, WeightGroup]) -> dict[str, str]:
    """For each tied parameter that the checkpoint lacks, the member of its set that the checkpoint holds."""
    sets: dict[str, list[str]] = {}
    for target, source in model.all_tied_weights_keys.items():
        sets.setdefault(source, [source]).append(target)
    origins: dict[str, str] = {}
    for names in sets.values():
        if stored := [name for name in names if name in filled]:
            origins |= {name: stored[0] for name in names if name not in filled}
    return origins


def _places(group: WeightGroup, meta_tensors: Mapping[str, torch.Tensor]) -> dict[str, Place]:
    parameters = tuple(group.shapes)
    operations = group.converter.operations if group.converter else []
    stacked = bool(operations) and isinstance(operations[0], loading.MergeModulelist)
    lists: dict[str, list[str]] = defaultdict(list)
    for weight, pattern in group.patterns.items():
        lists[pattern].append(weight)
    ordered = [lists[pattern] for pattern in sorted(lists, key=lambda pattern: _rank(group, pattern))]
    views = _views(group, operations, ordered, meta_tensors)
    places = {}
    for names in ordered:
        for index, name in enumerate(names):
            view = views.get(name)
            where = None if view is None else Slice(tuple(view.shape), view.stride(), int(view.storage_offset()))
            places[name] = Place(parameters, index if stacked else None, where)
    return places


def _rank(group: WeightGroup, pattern: str) -> int:
    return group.converter.source_patterns.index(pattern) if group.converter else 0


def _views(
    group: WeightGroup, operations: list[Any], lists: list[list[str]], meta_tensors: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Each weight as a view of its parameter, on the meta device. Empty if the operations leave no such views."""
    if len(group.shapes) > 1:
        return {}
    parameter = torch.empty(group.shapes[group.name], device="meta")
    names = [name for names in lists for name in names]
    match operations:
        case []:
            views = [parameter]
        case [loading.Transpose() as swap]:
            as_it_is = swap.check_dims and meta_tensors[names[0]].shape == parameter.shape
            views = [parameter if as_it_is else parameter.transpose(swap.dim0, swap.dim1)]
        case [loading.Concatenate() as join]:
            views = list(parameter.split([meta_tensors[name].shape[join.dim] for name in names], join.dim))
        case [loading.MergeModulelist(dim=0)]:
            views = list(parameter.unbind())
        case [loading.MergeModulelist(dim=0), loading.Concatenate() as join] if join.dim > 0:
            stacks = parameter.split([meta_tensors[names[0]].shape[join.dim - 1] for names in lists], join.dim)
            views = [matrix for stack in stacks for matrix in stack.unbind()]
        case _:
            return {}
    return dict(zip(names, views, strict=True))
