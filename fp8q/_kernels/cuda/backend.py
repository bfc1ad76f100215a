"""The Triton kernels behind the engine's interface."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8q._kernels.cuda import plans
from fp8q._kernels.cuda.launch import Factors, Launch
from fp8q._kernels.cuda.stream import Stream
from fp8q._kernels.interface import Bytes, Coded, Context, Dense, Deviation, Recipe
from fp8q._schemes import WHOLE

_SPACING = 256  # between the starts of buffers on the GPU


class _Buffer(NamedTuple):
    """What one of a kernel's pointers stands for."""

    array: NDArray[Any]
    written: bool = False


_UNUSED = _Buffer(np.empty(0))


class CudaKernels:
    def __init__(self, index: int) -> None:
        self.device = f"cuda:{index}"
        self._stream = Stream(index)
        self._results: Bytes = np.empty(0, np.uint8)

    def allocate(self, size: int) -> Bytes:
        return self._stream.pinned(size)

    def peak(self, values: Dense) -> float:
        if not values.data.size:
            return 0.0
        launch = plans.peaks(values.element, len(values.data) * values.columns)
        found = self._borrow_results(launch.programs, np.float32)
        self._run(launch, _Buffer(values.data), _Buffer(found, written=True))
        return float(found.max())

    def quantize(self, values: Dense, recipe: Recipe, context: Context, codes: Bytes, scales: Bytes) -> Deviation:
        if not values.data.size:
            return Deviation()
        peak = importance = _UNUSED
        if recipe.block == (WHOLE, WHOLE):
            peak = _Buffer(np.array([context.peak], np.float32))
        if recipe.ladder.first < recipe.ladder.last:
            given = context.importance
            importance = _Buffer(np.ones(values.columns, np.float32) if given is None else given)
        factors = Factors(context.eps, context.multiplier, context.divisor)
        launch = plans.quantize(_matrices(values), recipe, factors, measure=True)
        outputs = _Buffer(codes, written=True), _Buffer(scales, written=True)
        return self._measure(launch, _Buffer(values.data), *outputs, peak, importance)

    def dequantize(self, coded: Coded, values: Dense) -> None:
        if values.data.size:
            launch = plans.dequantize(_matrices(values), _recipe(coded))
            self._run(launch, _Buffer(values.data, written=True), _Buffer(coded.codes), _Buffer(coded.scales), _UNUSED)

    def compare(self, values: Dense, coded: Coded) -> Deviation:
        if not values.data.size:
            return Deviation()
        launch = plans.dequantize(_matrices(values), _recipe(coded), measure=True)
        return self._measure(launch, _Buffer(values.data), _Buffer(coded.codes), _Buffer(coded.scales))

    def _borrow_results(self, count: int, dtype: type[np.floating[Any]]) -> NDArray[Any]:
        """Pinned room for what each program reports. A copy to pageable memory would spin until the kernel ends."""
        size = count * np.dtype(dtype).itemsize
        if size > self._results.size:
            self._results = self.allocate(max(2 * size, 1 << 18))
        return self._results[:size].view(dtype)

    def _measure(self, launch: Launch, *buffers: _Buffer) -> Deviation:
        sums = self._borrow_results(len(Deviation._fields) * launch.programs, np.float64)
        self._run(launch, *buffers, _Buffer(sums, written=True))
        signal, noise, worst, strays = sums.reshape(launch.programs, -1).T
        return Deviation(float(signal.sum()), float(noise.sum()), float(worst.max()), int(strays.sum()))

    def _run(self, launch: Launch, *buffers: _Buffer) -> None:
        *offsets, size = accumulate((array.nbytes + -array.nbytes % _SPACING for array, _ in buffers), initial=0)
        with self._stream.borrow(size) as start:
            addresses = [start + offset for offset in offsets]
            for address, (array, written) in zip(addresses, buffers, strict=True):
                if array.size and not written:
                    self._stream.upload(address, array)
            self._stream.launch(launch, addresses)
            for address, (array, written) in zip(addresses, buffers, strict=True):
                if written:
                    self._stream.download(address, array)


def _matrices(values: Dense) -> plans.Matrices:
    return plans.Matrices(values.element, len(values.data), values.columns)


def _recipe(coded: Coded) -> Recipe:
    return Recipe(coded.element, coded.block, high_nibble_first=coded.high_nibble_first)
