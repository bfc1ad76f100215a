"""The Numba kernels as an implementation of `Kernels`."""

from collections.abc import Sequence
from math import gcd

import numpy as np

from fp8q._kernels.config import KernelConfig
from fp8q._kernels.cpu import block_errors, irregular
from fp8q._kernels.cpu.kernel import find_kernel
from fp8q._kernels.cpu.sizes import LANES, QUANTIZE_SCRATCH_ROWS
from fp8q._kernels.interface import Bytes, Coded, Context, Dense, ErrorStats, error_stats, importance_table
from fp8q._schemes import NO_SEARCH

_JOINED_COLUMNS = 4096


class CpuKernels:
    device = "cpu"

    def allocate(self, size: int) -> Bytes:
        return np.empty(size, np.uint8)

    def amax(self, values: Dense) -> list[float]:
        amaxes = np.empty(len(values.data), np.float32)
        find_kernel("measure.amax_kernel", values.dtype)(values.data, amaxes)
        return amaxes.tolist()

    def quantize(
        self, values: Dense, config: KernelConfig, contexts: Sequence[Context], codes: Bytes, scales: Bytes
    ) -> list[ErrorStats]:
        sums = np.zeros((len(contexts), len(ErrorStats._fields)))
        if values.data.size:
            factors = np.array([(c.amax, c.multiplier, c.divisor, c.eps) for c in contexts], np.float64)
            given = factors, importance_table(contexts, config, values.columns), values.columns
            joined = _rows_to_join(values, config)
            data, codes, scales = (_join_rows(array, joined) for array in (values.data, codes, scales))
            scratch = np.empty((QUANTIZE_SCRATCH_ROWS, scales.shape[2] + LANES), np.float32)
            kernel = find_kernel("quantize.quantize_kernel", values.dtype, config)
            kernel(data, codes, scales, given, scratch, sums)
        return error_stats(sums)

    def dequantize(self, coded: Coded, values: Dense) -> None:
        if coded.irregular:
            irregular.dequantize(coded, values)
            return
        kernel = find_kernel("dequantize.dequantize_kernel", values.dtype, coded.dtype, coded.block[1])
        kernel(values.data, coded.codes, coded.scales, coded.block[0] or values.rows)

    def compare(self, values: Dense, coded: Coded) -> list[ErrorStats]:
        if coded.irregular:
            return block_errors.compare(values, coded)
        sums = np.zeros((len(values.data), len(ErrorStats._fields)))
        kernel = find_kernel("dequantize.compare_kernel", values.dtype, coded.dtype, coded.block[1])
        kernel(values.data, coded.codes, coded.scales, coded.block[0] or values.rows, sums)
        return error_stats(sums)


def _rows_to_join(values: Dense, config: KernelConfig) -> int:
    """How many short rows the kernel can take as one. Starting a row costs it as much as quantizing 300 values."""
    block_rows, block_cols = config.block
    if block_rows != 1 or values.columns % (block_cols or LANES) or config.search_range != NO_SEARCH:
        return 1
    return gcd(values.rows, 1 << (_JOINED_COLUMNS // values.columns // 2).bit_length())


def _join_rows(matrices: Bytes, count: int) -> Bytes:
    return matrices.reshape(len(matrices), matrices.shape[1] // count, -1)
