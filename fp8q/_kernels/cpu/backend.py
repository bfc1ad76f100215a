"""The Numba kernels behind the engine's interface."""

from collections.abc import Sequence

import numpy as np

from fp8q._kernels.cpu.dequantize import compare_kernel, dequantize_kernel
from fp8q._kernels.cpu.lanes import LANES
from fp8q._kernels.cpu.measure import peak_kernel
from fp8q._kernels.cpu.quantize import SCRATCH_ROWS, quantize_kernel
from fp8q._kernels.interface import Bytes, Coded, Context, Dense, Deviation, Recipe, deviations, importance_table


class CpuKernels:
    device = "cpu"

    def allocate(self, size: int) -> Bytes:
        return np.empty(size, np.uint8)

    def peak(self, values: Dense) -> list[float]:
        peaks = np.empty(len(values.data), np.float32)
        peak_kernel(values.element)(values.data, peaks)
        return peaks.tolist()

    def quantize(
        self, values: Dense, recipe: Recipe, contexts: Sequence[Context], codes: Bytes, scales: Bytes
    ) -> list[Deviation]:
        sums = np.zeros((len(contexts), len(Deviation._fields)))
        if values.data.size:
            factors = np.array([(c.peak, c.multiplier, c.divisor, c.eps) for c in contexts], np.float64)
            given = factors, importance_table(contexts, recipe, values.columns)
            scratch = np.empty((SCRATCH_ROWS, scales.shape[2] + LANES), np.float32)
            quantize_kernel(values.element, recipe)(values.data, codes, scales, given, scratch, sums)
        return deviations(sums)

    def dequantize(self, coded: Coded, values: Dense) -> None:
        kernel = dequantize_kernel(values.element, coded.element, coded.block[1], coded.high_nibble_first)
        kernel(values.data, coded.codes, coded.scales, coded.block[0] or values.rows)

    def compare(self, values: Dense, coded: Coded) -> list[Deviation]:
        sums = np.zeros((len(values.data), len(Deviation._fields)))
        kernel = compare_kernel(values.element, coded.element, coded.block[1], coded.high_nibble_first)
        kernel(values.data, coded.codes, coded.scales, coded.block[0] or values.rows, sums)
        return deviations(sums)
