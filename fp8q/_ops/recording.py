"""Recording what a call allocates and launches, so that it can be repeated on other tensors of the same layout.

The ops allocate with `empty` and `zeros` below, and launch with `cuda.run`. If a kernel or the caller gets any other
tensor, such as a copy that torch made, the call cannot be replayed, and it runs in full each time.
"""

import threading
from collections.abc import Callable, Sequence
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fp8q._kernels.cuda.launch import Start
from fp8q._ops import internals

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # a shape, strides and a dtype
Preparation = Callable[[Tensor], Any]  # changes a tensor in place, before any kernel runs


class Replay(NamedTuple):
    """A recorded call. A tensor is named by its index in one list: the arguments, and then the allocations."""

    device: torch.device
    allocations: list[Layout]
    preparations: list[tuple[Preparation, int]]
    launches: list[tuple[Start, list[int]]]
    results: Callable[[list[Tensor]], Any]

    def run(self, tensors: list[Tensor]) -> Any:
        device, allocations, preparations, launches, results = self
        allocate = internals.allocator(device)
        for layout in allocations:
            tensors.append(allocate(*layout))
        for prepare, place in preparations:
            prepare(tensors[place])
        stream = internals.current_stream(device.index)
        for start, places in launches:
            start(stream, [tensors[place].data_ptr() for place in places])
        return results(tensors)


class Recording:
    """A call in progress. It tells tensors apart by address, and keeps them alive so that no address is reused."""

    def __init__(self, arguments: list[Tensor]) -> None:
        self._arguments = arguments
        self.allocations: list[Tensor] = []
        self.preparations: list[tuple[Preparation, Tensor]] = []
        self.launches: list[tuple[Start, Sequence[Tensor]]] = []

    def finish(self, returned: Tensor | tuple[Tensor, ...] | None) -> Replay | None:
        """The replay of the call that returned this, if it can be repeated."""
        if not self.launches:
            return None
        tensors = self._arguments + self.allocations
        place_at = {tensor.data_ptr(): place for place, tensor in enumerate(tensors)}
        if len(place_at) < len(tensors):  # two arguments share an address, which they may not do next time
            return None
        results = (returned,) if isinstance(returned, Tensor) else returned or ()
        try:
            preparations = [(prepare, place_at[tensor.data_ptr()]) for prepare, tensor in self.preparations]
            launches = [(start, [place_at[tensor.data_ptr()] for tensor in used]) for start, used in self.launches]
            places = [place_at[result.data_ptr()] for result in results]
        except KeyError:  # torch made one of the tensors
            return None

        first_allocation = len(self._arguments)
        layouts = [_layout(tensor) for tensor in self.allocations]
        for place, result in zip(places, results, strict=True):
            if result is tensors[place]:
                continue
            if place < first_allocation or places.count(place) > 1:
                return None
            # The result is a view. A replay allocates it directly, with any padding that it leaves out.
            stored = tensors[place].nbytes
            if result.nbytes == stored:
                layouts[place - first_allocation] = _layout(result)
            else:
                layouts[place - first_allocation] = (stored // result.itemsize,), (1,), result.dtype
                preparations.append((methodcaller("as_strided_", result.shape, result.stride()), place))
        return Replay(tensors[0].device, layouts, preparations, launches, itemgetter(*places) if places else _nothing)


def _layout(tensor: Tensor) -> Layout:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _nothing(_: list[Tensor]) -> None:
    return None


class _Thread(threading.local):
    recording: Recording | None = None


thread = _Thread()


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor for kernels to fill. A replay would miss what torch wrote into it, so use `new_empty` for that."""
    tensor = like.new_empty(shape, dtype=dtype)
    if thread.recording:
        thread.recording.allocations.append(tensor)
    return tensor


def zeros(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """As `empty`. Each replay zeroes it again."""
    tensor = empty(like, shape, dtype)
    _prepare(tensor, Tensor.zero_)
    return tensor


def mark_written(*arguments: Tensor) -> None:
    """Tell autograd that kernels overwrite these."""
    for tensor in arguments:
        _prepare(tensor, increment_version)


def _prepare(tensor: Tensor, prepare: Preparation) -> None:
    prepare(tensor)
    if thread.recording:
        thread.recording.preparations.append((prepare, tensor))
