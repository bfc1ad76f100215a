"""The kernels that read codes: one restores the values, the other only measures them."""

from collections.abc import Callable
from typing import Any

from fp8q._elements import Element
from fp8q._kernels.cpu.codec import Grid, decode, narrow
from fp8q._kernels.cpu.jit import inline, specialised
from fp8q._kernels.cpu.lanes import LANES, Vector, load, store, swap_pairs
from fp8q._kernels.cpu.measure import Sums, add_to, peak_bits, start_tally, tally, unit_for
from fp8q._kernels.interface import Bytes, Floats


@inline
def _restore(codes: Bytes, at: int, stop: int, scale: float, grid: Grid, swap: bool) -> Vector:
    code = load(codes, at, stop, grid.bits)
    return decode(swap_pairs(code) if swap else code, grid) * scale


@specialised
def dequantize_kernel(element: Element, coded_as: Element, wide: int, swap: bool) -> Callable[..., Any]:
    value_grid, code_grid = Grid.of(element), Grid.of(coded_as)

    def dequantize(values: Bytes, codes: Bytes, scales: Floats, height: int) -> None:
        columns = values.shape[1] * 8 // value_grid.bits
        width = wide or columns
        for row in range(len(values)):
            for block, scale in enumerate(scales[row // height]):
                stop = min((block + 1) * width, columns)
                for at in range(block * width, stop, LANES):
                    restored = _restore(codes[row], at, stop, scale, code_grid, swap)
                    store(values[row], at, stop, value_grid.bits, narrow(restored, value_grid))

    return dequantize


@specialised
def compare_kernel(element: Element, coded_as: Element, wide: int, swap: bool) -> Callable[..., Any]:
    value_grid, code_grid = Grid.of(element), Grid.of(coded_as)

    def compare(values: Bytes, codes: Bytes, scales: Floats, height: int) -> Sums:
        columns = values.shape[1] * 8 // value_grid.bits
        width = wide or columns
        deviation = (0.0, 0.0, 0.0)
        for row in range(len(values)):
            sums, unit = start_tally(), unit_for(peak_bits(values[row], 0, columns, value_grid))
            for block, scale in enumerate(scales[row // height]):
                stop = min((block + 1) * width, columns)
                for at in range(block * width, stop, LANES):
                    original = decode(load(values[row], at, stop, value_grid.bits), value_grid)
                    sums = tally(sums, original, _restore(codes[row], at, stop, scale, code_grid, swap), unit)
            deviation = add_to(deviation, sums, unit)
        return deviation

    return compare
