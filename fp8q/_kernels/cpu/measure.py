"""Maxima and error sums."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8q._elements import Element
from fp8q._kernels.cpu.codec import Grid, absolute, decode
from fp8q._kernels.cpu.jit import inline, specialised
from fp8q._kernels.cpu.lanes import LANES, Vector, as_bits, full, largest, load, maximum, multiply_add, total
from fp8q._kernels.interface import Bytes, Floats

Tally = tuple[Vector, Vector, Vector]
Sums = NDArray[np.float64]  # the fields of a Deviation


@inline
def peak_bits(row: Bytes, start: int, stop: int, grid: Grid) -> int:
    """The fp32 bits of the largest magnitude. Compared as integers, NaN and Inf come out on top."""
    sizes = full(0)
    for at in range(start, stop, LANES):
        sizes = maximum(sizes, load(row, at, stop, grid.bits) & ((1 << (grid.bits - 1)) - 1))
    return largest(as_bits(decode(full(largest(sizes)), grid)))


@inline
def from_bits(bits: int) -> Any:
    return np.int32(bits).view(np.float32)


@inline
def unit_for(peak: int) -> float:
    """A power of two that brings values up to this peak near 1, so that fp32 can sum their squares."""
    return from_bits((254 - min(max(peak >> 23, 1), 253) if peak else 127) << 23)


@inline
def start_tally() -> Tally:
    return full(0.0), full(0.0), full(0)


@inline
def tally(sums: Tally, original: Vector, restored: Vector, unit: float) -> Tally:
    signal, noise, worst = sums
    miss = absolute(original - restored)
    return (
        multiply_add(original * unit, original * unit, signal),
        multiply_add(miss * unit, miss * unit, noise),
        maximum(worst, as_bits(miss)),
    )


@inline
def add_to(deviation: Sums, sums: Tally, unit: float) -> None:
    square = np.float64(unit) * np.float64(unit)
    deviation[0] += total(sums[0]) / square
    deviation[1] += total(sums[1]) / square
    deviation[2] = max(deviation[2], np.float64(from_bits(largest(sums[2]))))


@specialised
def peak_kernel(element: Element) -> Callable[..., Any]:
    grid = Grid.of(element)

    def peak(values: Bytes, peaks: Floats) -> None:
        for number, matrix in enumerate(values):
            peaks[number] = from_bits(peak_bits(matrix, 0, matrix.size * 8 // grid.bits, grid))

    return peak
