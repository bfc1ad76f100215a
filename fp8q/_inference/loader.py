"""Parameters' values, read from a checkpoint onto a device."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import Any

import torch

from fp8q._inference.weight_map import Slice, WeightMap
from fp8q._inference.weight_reader import WeightReader


class Loader:
    """Reads parameters onto a device. An `experts` argument limits a stacked one to that range of its first axis."""

    def __init__(self, model: Any, weight_map: WeightMap, reader: WeightReader, device: torch.device) -> None:
        self.meta_tensors: dict[str, torch.Tensor] = model.state_dict()  # each parameter's shape and dtype
        self._model, self._map, self._reader, self._device = model, weight_map, reader, device

    def load(self, parameters: Iterable[str], experts: range | None = None) -> dict[str, torch.Tensor]:
        values: dict[str, torch.Tensor] = {}
        views: dict[str, list[torch.Tensor]] = {}  # by weight: where its values go
        for name in parameters:
            if self.is_sliced(name):
                meta = self.meta_tensors[name]
                shape = (len(experts), *meta.shape[1:]) if experts else meta.shape
                values[name] = torch.empty(shape, dtype=meta.dtype, device=self._device)
                for weight in self._map.group(name).patterns:
                    if where := self.slice_of(weight, experts):
                        views.setdefault(weight, []).append(where.of(values[name]))
            elif name not in values:
                values |= self.convert(name, {})
        for weight, tensor in self.read(views, experts):
            for view in views[weight]:
                view.copy_(tensor)
        return values

    def read(self, weights: Iterable[str], experts: range | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """Weights in the shape and dtype that they have in the checkpoint, dequantized."""
        ranges = {name: experts if self._map.places[name].expert is None else None for name in weights}
        return ((name, tensor.to(self._device)) for name, tensor in self._reader.read(ranges))

    def convert(self, parameter: str, given: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Run transformers' conversion for this parameter, on the `given` weights and the checkpoint's others."""
        group = self._map.group(parameter)
        weights = dict(self.read(name for name in group.patterns if name not in given))
        converted = group.apply({**weights, **given}, self._model)
        converted[parameter] = converted[self._map.origin(parameter)]
        return {
            name: value.to(self.meta_tensors[name].dtype).contiguous()
            for name, value in converted.items()
            if name in self.meta_tensors
        }

    def is_sliced(self, parameter: str) -> bool:
        """Whether each weight that makes up this parameter is a view of the parameter."""
        first = next(iter(self._map.group(parameter).patterns))
        return self._map.places[first].slice is not None

    def is_divisible(self, parameter: str) -> bool:
        """Whether this parameter is a stack from which a range of experts can be loaded."""
        meta = self.meta_tensors[parameter]
        if meta.ndim != 3 or not self.is_sliced(parameter):
            return False
        places = (self._map.places[weight] for weight in self._map.group(parameter).patterns)
        whole_axis = len(meta), meta.stride(0)
        return all(
            place.expert is not None or (place.slice and (place.slice.shape[0], place.slice.strides[0]) == whole_axis)
            for place in places
        )

    def slice_of(self, weight: str, experts: range | None) -> Slice | None:
        """Where a weight lies in the loaded range of its parameter. None if it lies outside that."""
        place = self._map.places[weight]
        if place.slice is None or experts is None:
            return place.slice
        if place.expert is None:
            return place.slice._replace(shape=(len(experts), *place.slice.shape[1:]))
        if place.expert not in experts:
            return None
        skipped = experts.start * prod(self.meta_tensors[place.parameters[0]].shape[1:])
        return place.slice._replace(offset=place.slice.offset - skipped)
