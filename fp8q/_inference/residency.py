"""Which of a model's parameters are in memory, and whether each has its source value or a replacement."""

from collections.abc import Collection
from concurrent.futures import Future
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from fp8q._errors import UsageError
from fp8q._inference.absent import Absent
from fp8q._inference.loader import Loader
from fp8q._inference.lockstep import current_pass
from fp8q._inference.memory_plan import MemoryPlan
from fp8q._inference.skeleton import bind
from fp8q._inference.weight_map import WeightMap
from fp8q._resources import release_freed_memory
from fp8q._threads import ThreadPool


class Matrices(NamedTuple):
    """Which parameter a tensor is a view of."""

    parameter: str
    first: int  # the index of the view's first matrix in the parameter
    total: int  # how many matrices the whole parameter has


class Residency:
    def __init__(
        self, model: Any, weight_map: WeightMap, loader: Loader, plan: MemoryPlan, device: torch.device
    ) -> None:
        self._model, self._map, self._loader, self._plan, self._device = model, weight_map, loader, plan, device
        self._source: dict[str, torch.Tensor] = {}
        self._replaced: dict[str, torch.Tensor] = {}
        self._ranges: dict[str, range] = {}  # of the stacks that are loaded in part
        self._use_replaced = True
        self._following = dict(pairwise(plan.layers))
        self._thread = ThreadPool(1, "fp8q-prefetch")
        self._prefetched: tuple[str, Future[dict[str, torch.Tensor]]] | None = None
        divided = {name for stacks in plan.stacks.values() for name in stacks.parameters}
        self._absent: dict[str, Absent] = {}
        for name, meta in loader.meta_tensors.items():
            load_expert = partial(self._expert, name) if name in divided else None
            self._absent[name] = Absent.like(meta, device, partial(self._whole, name), load_expert)
            self._bind(name)

    def load_layer(self, layer: str, keep: Collection[str]) -> None:
        """Free all but the layers in `keep`, load this one, and start to read the next."""
        kept = {name for other in (layer, *keep) for name in self._plan.layers[other]}
        self.free([name for name in self._source if name not in kept])
        release_freed_memory()  # or the process would grow by about a layer for each layer
        self._add(self._take_prefetched(layer))
        self._add(self._loader.load(name for name in self._plan.layers[layer] if name not in self._source))
        following = self._following.get(layer)
        if following is not None and following in self._plan.prefetched:
            stream = torch.get_device_module(self._device).current_stream(self._device)
            self._prefetched = following, self._thread.submit(self._prefetch, following, stream)

    def load_experts(self, module: str, experts: range) -> None:
        """Load one part of a module of experts, in place of the last."""
        parameters = self._plan.stacks[module].parameters
        self.free(parameters)
        release_freed_memory()
        values = self._loader.load(parameters, experts)
        self._ranges |= dict.fromkeys(parameters, experts)
        self._add(values)

    def free(self, parameters: Collection[str] | None = None) -> None:
        """Free these parameters, or all of them."""
        if parameters is None:
            self._take_prefetched(None)
        for name in list(self._source) if parameters is None else parameters:
            for table in (self._source, self._replaced, self._ranges):
                table.pop(name, None)
            self._bind(name)

    def close(self) -> None:
        self.free()
        self._thread.shutdown()

    def select(self, replaced: bool) -> None:
        """Have the model compute with the replaced values, or with the source's."""
        if replaced != self._use_replaced:
            self._use_replaced = replaced
            for name in self._replaced:
                self._bind(name)

    def value(self, parameter: str, replaced: bool | None = None) -> torch.Tensor:
        """The parameter, loaded now if need be; for a divided stack, its loaded part."""
        if parameter not in self._source:
            self._add(self._loader.load([parameter]))
        use_replaced = self._use_replaced if replaced is None else replaced
        return self._replaced[parameter] if use_replaced and parameter in self._replaced else self._source[parameter]

    def weight(self, name: str, replaced: bool) -> torch.Tensor:
        parameter = self._map.places[name].parameters[0]
        if not self._loader.is_sliced(parameter):
            [(_, tensor)] = self._loader.read([name])
            return tensor.to(self._loader.meta_tensors[parameter].dtype)
        if (where := self._loader.slice_of(name, self._ranges.get(parameter))) is None:
            raise KeyError(f"{name} is not among the experts that are loaded")
        return where.of(self.value(parameter, replaced))

    def replace(self, values: dict[str, torch.Tensor]) -> None:
        for name, value in values.items():
            parameter = self._map.places[name].parameters[0]
            source = self.value(parameter, replaced=False)
            if not self._loader.is_sliced(parameter):
                self._replaced |= self._loader.convert(parameter, values)
                continue
            if parameter not in self._replaced:
                self._replaced[parameter] = source.clone()
            self.weight(name, replaced=True).copy_(value)
        for parameter in self._replaced:
            self._bind(parameter)

    def find(self, view: torch.Tensor) -> Matrices | None:
        """Which loaded matrix, or stack of them, shares this tensor's memory."""
        if isinstance(view, Absent):
            view = view.load()
        address = view.data_ptr()
        for name, value in (*self._source.items(), *self._replaced.items()):
            if 0 <= (offset := address - value.data_ptr()) < value.nbytes and value.ndim in (2, 3):
                first = offset * value.shape[:-2].numel() // value.nbytes + self._ranges.get(name, range(0)).start
                return Matrices(name, first, self._loader.meta_tensors[name].shape[:-2].numel())
        return None

    def _whole(self, parameter: str) -> torch.Tensor:
        if parameter in self._ranges:
            raise UsageError(f"The model needs all of {parameter} at once, which does not fit. Raise --max-memory.")
        return self.value(parameter)

    def _expert(self, parameter: str, expert: int) -> torch.Tensor:
        """One matrix of a divided stack. A pass waits here until the part that holds it is loaded."""
        running = current_pass()
        while running is not None and parameter in self._ranges and expert >= self._ranges[parameter].stop:
            running.wait_for_expert(expert)
        loaded = self._ranges.get(parameter, range(len(self._source.get(parameter, ()))))
        if expert in loaded:
            return self.value(parameter)[expert - loaded.start]
        return self._loader.load([parameter], range(expert, expert + 1))[parameter][0]

    def _add(self, values: dict[str, torch.Tensor]) -> None:
        self._source |= values
        for name in values:
            self._bind(name)

    def _bind(self, name: str) -> None:
        whole = name in self._source and name not in self._ranges
        bind(self._model, name, self.value(name) if whole else self._absent[name])

    def _prefetch(self, layer: str, stream: Any) -> dict[str, torch.Tensor]:
        with torch.get_device_module(self._device).stream(stream):
            return self._loader.load(self._plan.layers[layer])

    def _take_prefetched(self, layer: str | None) -> dict[str, torch.Tensor]:
        """Wait for the thread. If it read another layer than this one, its work and its errors are dropped."""
        if self._prefetched is None:
            return {}
        (guess, future), self._prefetched = self._prefetched, None
        future.exception()
        return future.result() if guess == layer else {}
