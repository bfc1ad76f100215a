"""The Triton kernels as an implementation of `Kernels`."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8q._kernels.config import KernelConfig
from fp8q._kernels.cuda import plans
from fp8q._kernels.cuda.launch import ALIGNMENT, Factors, Launch
from fp8q._kernels.cuda.stream import Stream
from fp8q._kernels.cuda.tiling import Matrices
from fp8q._kernels.interface import Bytes, Coded, Context, Dense, ErrorStats, error_stats, importance_table
from fp8q._schemes import NO_SEARCH, WHOLE

_SPACING = 256  # between the starts of buffers on the GPU


class _Buffer(NamedTuple):
    """The host array behind one of a kernel's pointers. Its first axis has an entry for each matrix."""

    array: NDArray[Any]
    written: bool = False


_UNUSED = _Buffer(np.empty((1, 0)))


class CudaKernels:
    """A call uploads all of its matrices, launches once for each or once for all, and waits once."""

    def __init__(self, index: int) -> None:
        self.device = f"cuda:{index}"
        self._stream = Stream(index)
        self._results: Bytes = np.empty(0, np.uint8)

    def allocate(self, size: int) -> Bytes:
        return self._stream.pinned(size)

    def amax(self, values: Dense) -> list[float]:
        count = len(values.data)
        if not values.data.size:
            return [0.0] * count
        launch = plans.amax(values.dtype, values.rows * values.columns)
        found = self._borrow_results(count, launch.programs, np.float32)
        self._run([launch] * count, _Buffer(values.data), _Buffer(found, written=True))
        return found.max(1).tolist()

    def quantize(
        self, values: Dense, config: KernelConfig, contexts: Sequence[Context], codes: Bytes, scales: Bytes
    ) -> list[ErrorStats]:
        if not values.data.size:
            return [ErrorStats()] * len(contexts)
        amaxes = _UNUSED
        if config.block == (WHOLE, WHOLE):  # repeated, to keep each one's address aligned
            amaxes = _Buffer(np.array([[context.amax] * (ALIGNMENT // 4) for context in contexts], np.float32))
        importance = _Buffer(importance_table(contexts, config, values.columns))
        outputs = _Buffer(codes, written=True), _Buffer(scales, written=True)
        launches = _quantize_launches(values, config, contexts)
        return self._measure(launches, _Buffer(values.data), *outputs, amaxes, importance)

    def dequantize(self, coded: Coded, values: Dense) -> None:
        if coded.irregular:
            from fp8q._kernels.cpu import irregular  # few runs on a GPU need the CPU's kernels

            irregular.dequantize(coded, values)
        elif values.data.size:
            launches = [plans.dequantize(_matrix(values), _kernel_config(coded))] * len(values.data)
            self._run(launches, _Buffer(values.data, written=True), *_inputs(coded), _UNUSED)

    def compare(self, values: Dense, coded: Coded) -> list[ErrorStats]:
        if coded.irregular:
            from fp8q._kernels.cpu import block_errors

            return block_errors.compare(values, coded)
        if not values.data.size:
            return [ErrorStats()] * len(values.data)
        launches = [plans.dequantize(_matrix(values), _kernel_config(coded), measure=True)] * len(values.data)
        return self._measure(launches, _Buffer(values.data), *_inputs(coded))

    def _borrow_results(self, matrices: int, each: int, dtype: type[np.floating[Any]]) -> NDArray[Any]:
        """Pinned memory for the programs' results. A copy to pageable memory would spin until the kernel ends."""
        size = matrices * each * np.dtype(dtype).itemsize
        if size > self._results.size:
            self._results = self.allocate(max(2 * size, 1 << 18))
        return self._results[:size].view(dtype).reshape(matrices, each)

    def _measure(self, launches: list[Launch], *buffers: _Buffer) -> list[ErrorStats]:
        programs = launches[0].programs
        sums = self._borrow_results(len(launches), programs * len(ErrorStats._fields), np.float64)
        self._run(launches, *buffers, _Buffer(sums, written=True))
        by_matrix = sums.reshape(len(buffers[0].array), -1, len(ErrorStats._fields))
        signal, noise, max_abs_error, mismatches = by_matrix.transpose(2, 0, 1)
        return error_stats(np.stack([signal.sum(1), noise.sum(1), max_abs_error.max(1), mismatches.sum(1)], 1))

    def _run(self, launches: list[Launch], *buffers: _Buffer) -> None:
        *offsets, size = accumulate((array.nbytes + -array.nbytes % _SPACING for array, _ in buffers), initial=0)
        with self._stream.borrow(size) as start:
            addresses = [start + offset for offset in offsets]
            for address, (array, written) in zip(addresses, buffers, strict=True):
                if array.size and not written:
                    self._stream.upload(address, array)
            pointers = addresses + np.outer(np.arange(len(launches)), [array[0].nbytes for array, _ in buffers])
            for launch, own in zip(launches, pointers.tolist(), strict=True):
                self._stream.launch(launch, own)
            for address, (array, written) in zip(addresses, buffers, strict=True):
                if written:
                    self._stream.download(address, array)


def _matrix(values: Dense) -> Matrices:
    return Matrices(values.dtype, values.rows, values.columns)


def _quantize_launches(values: Dense, config: KernelConfig, contexts: Sequence[Context]) -> list[Launch]:
    """One for each matrix, or one that takes them all as a tall matrix, if no program would then span two."""
    matrix = _matrix(values)
    launch = plans.quantize(matrix, config, Factors(), measure=True)
    shape, _ = launch.scalars
    factors = [(context.eps, context.multiplier, context.divisor) for context in contexts]
    alike = len(set(factors)) == 1 and config.search_range == NO_SEARCH  # a search reads each one's importance
    if alike and config.block[0] != WHOLE and matrix.rows % (config.block[0] * launch.variant.spec.tile.down) == 0:
        tall = matrix._replace(rows=len(contexts) * matrix.rows)
        return [plans.quantize(tall, config, Factors(*factors[0]), measure=True)]
    return [Launch(launch.variant, launch.programs, (shape, Factors(*each))) for each in factors]


def _inputs(coded: Coded) -> tuple[_Buffer, ...]:
    """The codes, the scales, and no global scale, which is folded into them."""
    return _Buffer(coded.codes), _Buffer(coded.scales), _UNUSED


def _kernel_config(coded: Coded) -> KernelConfig:
    return KernelConfig(coded.dtype, coded.block)
