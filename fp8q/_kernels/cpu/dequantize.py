"""The kernels that read codes: one restores the values, the other only measures them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fp8q._elements import Element
from fp8q._kernels.cpu.codec import Grid, absolute, decode, narrow
from fp8q._kernels.cpu.jit import inline, specialised
from fp8q._kernels.cpu.lanes import LANES, Vector, full, load, maximum, store, swap_pairs, total, where
from fp8q._kernels.cpu.measure import Sums, add_to, peak_bits, start_tally, tally, unit_for
from fp8q._kernels.interface import STRAY_BY, STRAY_FROM, Bytes, Floats


@inline
def _codes(codes: Bytes, at: int, stop: int, grid: Grid, swap: bool) -> Vector:
    code = load(codes, at, stop, grid.bits)
    return decode(swap_pairs(code) if swap else code, grid)


@inline
def _strays(original: Vector, code: Vector, restored: Vector, grid: Grid) -> Vector:
    """1.0 in each lane that holds a stray."""
    size, held = absolute(original), absolute(restored)
    far = absolute(original - restored) > maximum(size, held) * STRAY_BY
    kept = (absolute(code) < grid.top) | (size < held) | (held == 0)
    return where(far & kept & (absolute(code) >= grid.top * STRAY_FROM), 1.0, full(0.0))


@specialised
def dequantize_kernel(element: Element, coded_as: Element, wide: int, swap: bool) -> Callable[..., Any]:
    value_grid, code_grid = Grid.of(element), Grid.of(coded_as)

    def dequantize(values: Bytes, codes: Bytes, scales: Floats, height: int) -> None:
        columns = values.shape[2] * 8 // value_grid.bits
        width = wide or columns
        for matrix, row in np.ndindex(values.shape[:2]):
            restored, coded = values[matrix, row], codes[matrix, row]
            for block, scale in enumerate(scales[matrix, row // height]):
                stop = min((block + 1) * width, columns)
                for at in range(block * width, stop, LANES):
                    product = _codes(coded, at, stop, code_grid, swap) * scale
                    store(restored, at, stop, value_grid.bits, narrow(product, value_grid))

    return dequantize


@specialised
def compare_kernel(element: Element, coded_as: Element, wide: int, swap: bool) -> Callable[..., Any]:
    value_grid, code_grid = Grid.of(element), Grid.of(coded_as)

    def compare(values: Bytes, codes: Bytes, scales: Floats, height: int, deviations: Sums) -> None:
        columns = values.shape[2] * 8 // value_grid.bits
        width = wide or columns
        for matrix, row in np.ndindex(values.shape[:2]):
            originals, coded = values[matrix, row], codes[matrix, row]
            sums, counts, unit = start_tally(), full(0.0), unit_for(peak_bits(originals, 0, columns, value_grid))
            for block, scale in enumerate(scales[matrix, row // height]):
                stop = min((block + 1) * width, columns)
                for at in range(block * width, stop, LANES):
                    original = decode(load(originals, at, stop, value_grid.bits), value_grid)
                    code = _codes(coded, at, stop, code_grid, swap)
                    sums = tally(sums, original, code * scale, unit)
                    counts = counts + _strays(original, code, code * scale, code_grid)
            add_to(deviations[matrix], sums, unit)
            deviations[matrix, 3] += total(counts)

    return compare
