"""The kernels that read a strip of a matrix's columns, and turn it into rows."""

from collections.abc import Callable
from typing import Any

from numba import types

from fp8q._kernels.cpu.programs.jit import inline
from fp8q._kernels.cpu.programs.lanes import Vector, load, store, transpose_square
from fp8q._kernels.cpu.sizes import LANES
from fp8q._kernels.interface import Bytes

_BAND = 64  # rows at a time, so that whole cache lines are written
_pread = types.ExternalFunction("pread", types.ssize_t(types.intc, types.uintp, types.size_t, types.int64))


@inline
def _swap(low: Vector, high: Vector, shift: int, mask: int) -> tuple[Vector, Vector]:
    """Exchange the fields of `high` that `mask` selects with those of `low` that lie `shift` bits higher."""
    return (low & mask) | ((high & mask) << shift), ((low >> shift) & mask) | (high & ~mask)


def pack_along_rows_kernel(order: tuple[int, ...]) -> Callable[..., Any]:
    def pack_along_rows(bands: Bytes, targets: Any, square: Any) -> None:
        words = square.shape[1]
        for number, band in enumerate(bands):
            # Three rounds of swaps transpose each 8×8 square of nibbles.
            for row in range(4):
                for at in range(0, words, LANES):
                    pair = load(band[row], at, words, 32), load(band[row + 4], at, words, 32)
                    low, high = _swap(pair[0], pair[1], 16, 0x0000FFFF)
                    store(square[row], at, words, 32, low)
                    store(square[row + 4], at, words, 32, high)
            for row in range(0, 8, 4):
                a, b, c, d = square[row], square[row + 1], square[row + 2], square[row + 3]
                for at in range(0, words, LANES):
                    first, third = _swap(load(a, at, words, 32), load(c, at, words, 32), 8, 0x00FF00FF)
                    second, fourth = _swap(load(b, at, words, 32), load(d, at, words, 32), 8, 0x00FF00FF)
                    first, second = _swap(first, second, 4, 0x0F0F0F0F)
                    third, fourth = _swap(third, fourth, 4, 0x0F0F0F0F)
                    store(a, at, words, 32, first)
                    store(b, at, words, 32, second)
                    store(c, at, words, 32, third)
                    store(d, at, words, 32, fourth)
            target = targets[number]
            for word in range(words):
                for field in range(8):
                    target[8 * word + order[field]] = square[field, word]

    return pack_along_rows


def gather_kernel() -> Callable[..., Any]:
    def gather(descriptor: int, offset: int, stride: int, strip: Bytes) -> int:
        rows, width = strip.shape
        for row in range(rows):
            if _pread(descriptor, strip[row].ctypes.data, width, offset + row * stride) != width:
                return row
        return rows

    return gather


def transpose_kernel(item_bytes: int) -> Callable[..., Any]:
    def transpose(sources: Any, targets: Any) -> None:
        count, rows, columns = sources.shape
        even_rows, even_cols = rows - rows % LANES, columns - columns % LANES
        for matrix in range(count):
            source, target = sources[matrix], targets[matrix]
            for band in range(0, even_rows, _BAND):
                for left in range(0, even_cols, LANES):
                    for row in range(band, min(band + _BAND, even_rows), LANES):
                        transpose_square(source[row:, left:], target[left:, row:])
            for row in range(rows):
                for column in range(even_cols if row < even_rows else 0, columns):
                    target[column, row] = source[row, column]

    return transpose
