"""Recording what a call allocates and launches, so that it can be repeated on other tensors of the same layout.

The ops allocate with `empty` and `zeros` below, and launch with `cuda.run`. If a kernel or the caller gets any other
tensor, such as a copy that torch made, the call cannot be repeated, and it takes the ordinary way each time.
"""

import threading
from collections.abc import Callable, Sequence
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fp8q._ops import internals

Start = Callable[[int, Sequence[int]], None]  # queues a kernel, given a stream and the addresses of its tensors
Layout = tuple[Sequence[int], Sequence[int], torch.dtype]  # a shape, strides and a dtype


class Replay(NamedTuple):
    """Tensors are known by their places in one list: the call's arguments, and then the ones that it allocates."""

    device: torch.device
    allocations: list[Layout]
    preparations: list[tuple[int, Callable[[Tensor], Any]]]
    launches: list[tuple[Start, list[int]]]
    results: Callable[[list[Tensor]], Any]

    def run(self, tensors: list[Tensor]) -> Any:
        device, allocations, preparations, launches, results = self
        allocate = internals.allocator(device)
        for layout in allocations:
            tensors.append(allocate(*layout))
        for place, prepare in preparations:
            prepare(tensors[place])
        stream = internals.current_stream(device.index)
        for start, places in launches:
            start(stream, [tensors[place].data_ptr() for place in places])
        return results(tensors)


class Recording:
    """Holds every tensor that it knows, so that no other can have the same address."""

    def __init__(self, arguments: list[Tensor]) -> None:
        self._tensors = list(arguments)
        self._arguments = len(arguments)
        self._preparations: list[tuple[int, Callable[[Tensor], Any]]] = []
        self._launches: list[tuple[Start, list[int]]] = []
        self._repeatable = True

    def add_allocation(self, tensor: Tensor) -> None:
        self._tensors.append(tensor)

    def add_preparation(self, tensor: Tensor, prepare: Callable[[Tensor], Any]) -> None:
        self._preparations.append((self._place(tensor), prepare))

    def add_launch(self, start: Start, tensors: Sequence[Tensor]) -> None:
        self._launches.append((start, [self._place(tensor) for tensor in tensors]))

    def finish(self, results: Tensor | tuple[Tensor, ...] | None) -> Replay | None:
        if not (self._launches and self._repeatable):
            return None
        layouts = [_layout(tensor) for tensor in self._tensors]
        places = []
        for result in (results,) if isinstance(results, Tensor) else results or ():
            place = self._place(result)
            if result is not self._tensors[place]:  # a view, which a replay allocates directly
                self._repeatable &= place >= self._arguments and place not in places
                layouts[place] = self._layout_for_view(place, result)
            places.append(place)
        if not self._repeatable:
            return None
        select = itemgetter(*places) if places else lambda _: None
        return Replay(self._tensors[0].device, layouts[self._arguments :], self._preparations, self._launches, select)

    def _place(self, tensor: Tensor) -> int:
        address = tensor.data_ptr()
        places = [place for place, known in enumerate(self._tensors) if known.data_ptr() == address]
        self._repeatable &= len(places) == 1
        return places[0] if places else 0

    def _layout_for_view(self, place: int, view: Tensor) -> Layout:
        stored = self._tensors[place].nbytes
        if view.nbytes == stored:
            return _layout(view)
        self._preparations.append((place, methodcaller("as_strided_", view.shape, view.stride())))  # it omits padding
        return (stored // view.element_size(),), (1,), view.dtype


def _layout(tensor: Tensor) -> Layout:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


class _Thread(threading.local):
    recording: Recording | None = None


thread = _Thread()


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor for kernels to fill. A replay would miss what torch wrote into it, so use `new_empty` for that."""
    tensor = like.new_empty(shape, dtype=dtype)
    if thread.recording:
        thread.recording.add_allocation(tensor)
    return tensor


def zeros(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    tensor = empty(like, shape, dtype)
    _prepare(tensor, Tensor.zero_)
    return tensor


def mark_written(*arguments: Tensor) -> None:
    """Tell autograd that kernels overwrite these."""
    for tensor in arguments:
        _prepare(tensor, increment_version)


def _prepare(tensor: Tensor, prepare: Callable[[Tensor], Any]) -> None:
    prepare(tensor)
    if thread.recording:
        thread.recording.add_preparation(tensor, prepare)
