"""The amax kernel, and the error sums that the other kernels keep."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8q._dtypes import DType
from fp8q._kernels.cpu.programs.codec import DTypeInfo, absolute, decode
from fp8q._kernels.cpu.programs.jit import inline
from fp8q._kernels.cpu.programs.lanes import (
    Vector,
    as_bits,
    full,
    largest,
    largest_short,
    load,
    maximum,
    multiply_add,
    to_shorts,
    total,
)
from fp8q._kernels.cpu.programs.loops import over_vectors
from fp8q._kernels.interface import Bytes, Floats

ErrorSums = tuple[Vector, Vector, Vector]
Sums = NDArray[np.float64]  # the fields of an ErrorStats


@over_vectors
def _largest_magnitudes(at: int, stop: int, magnitudes: tuple[Vector, Vector], given: tuple[Bytes, int]) -> Any:
    """The largest magnitudes so far, in 32-bit lanes and in faster 16-bit ones. LLVM drops the unused kind."""
    row, bits = given
    magnitude = load(row, at, stop, bits) & ((1 << (bits - 1)) - 1)
    return maximum(magnitudes[0], magnitude), maximum(magnitudes[1], to_shorts(magnitude))


@inline
def amax_code(row: Bytes, start: int, width: int, info: DTypeInfo) -> int:
    """The largest magnitude of `width` items, as their type's bits. As integers, NaN and Inf are the largest."""
    words, shorts = _largest_magnitudes(start, width, (full(0), to_shorts(full(0))), (row, info.bits))
    return largest_short(shorts) if info.bits == 16 else largest(words)


@inline
def amax_bits(row: Bytes, width: int, info: DTypeInfo) -> int:
    """The fp32 bits of the largest magnitude in a row of `width` items."""
    return largest(as_bits(decode(full(amax_code(row, 0, width, info)), info)))


@inline
def from_bits(bits: int) -> Any:
    return np.int32(bits).view(np.float32)


@inline
def unit_for(amax: int) -> float:
    """A power of two that brings values up to this amax (as fp32 bits) near 1, so that fp32 can sum squares."""
    return from_bits((254 - min(max(amax >> 23, 1), 253) if amax else 127) << 23)


@inline
def zero_sums() -> ErrorSums:
    return full(0.0), full(0.0), full(0)


@inline
def add_errors(sums: ErrorSums, original: Vector, restored: Vector, unit: float) -> ErrorSums:
    signal, noise, max_abs_error = sums
    miss = absolute(original - restored)
    return (
        multiply_add(original * unit, original * unit, signal),
        multiply_add(miss * unit, miss * unit, noise),
        maximum(max_abs_error, as_bits(miss)),
    )


@inline
def add_to(stats: Sums, sums: ErrorSums, unit: float) -> None:
    square = np.float64(unit) * np.float64(unit)
    stats[0] += total(sums[0]) / square
    stats[1] += total(sums[1]) / square
    stats[2] = max(stats[2], np.float64(from_bits(largest(sums[2]))))


def amax_kernel(dtype: DType) -> Callable[..., Any]:
    info = DTypeInfo.of(dtype)

    def amax(values: Bytes, amaxes: Floats) -> None:
        for number, matrix in enumerate(values):
            amaxes[number] = from_bits(amax_bits(matrix, matrix.size * 8 // info.bits, info))

    return amax
