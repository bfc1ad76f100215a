"""The Numba kernels behind the engine's interface."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fp8q._kernels.cpu.dequantize import compare_kernel, dequantize_kernel
from fp8q._kernels.cpu.lanes import LANES
from fp8q._kernels.cpu.measure import peak_kernel
from fp8q._kernels.cpu.quantize import SCRATCH_ROWS, quantize_kernel
from fp8q._kernels.interface import Bytes, Coded, Context, Dense, Deviation, Floats, Recipe
from fp8q._schemes import NO_SEARCH


class CpuKernels:
    device = "cpu"

    def allocate(self, size: int) -> Bytes:
        return np.empty(size, np.uint8)

    def peak(self, values: Dense) -> float:
        return peak_kernel(values.element)(values.data)

    def quantize(self, values: Dense, recipe: Recipe, context: Context, codes: Bytes, scales: Bytes) -> Deviation:
        if not values.data.size:
            return Deviation()
        importance: Floats | None = context.importance
        if importance is None:
            importance = np.ones(0 if recipe.ladder == NO_SEARCH else values.columns, np.float32)
        scratch = np.empty((SCRATCH_ROWS, scales.shape[1] + LANES), np.float32)
        given = (float(context.peak), float(context.multiplier), float(context.divisor), importance, float(context.eps))
        return Deviation(*quantize_kernel(values.element, recipe)(values.data, codes, scales, given, scratch))

    def dequantize(self, coded: Coded, values: Dense) -> None:
        _read_codes(dequantize_kernel, values, coded)

    def compare(self, values: Dense, coded: Coded) -> Deviation:
        return Deviation(*_read_codes(compare_kernel, values, coded))


def _read_codes(specialise: Callable[..., Any], values: Dense, coded: Coded) -> Any:
    high, wide = coded.block
    kernel = specialise(values.element, coded.element, wide, coded.high_nibble_first)
    return kernel(values.data, coded.codes, coded.scales, high or len(values.data))
