"""Reading a strip of a matrix's columns, and turning it into rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from fp8q._kernels.cpu.jit import specialised
from fp8q._kernels.cpu.lanes import LANES, transpose_square
from fp8q._kernels.interface import Bytes

_BAND = 64  # rows at a time, so that whole cache lines are written
_pread = types.ExternalFunction("pread", types.ssize_t(types.intc, types.uintp, types.size_t, types.int64))


def gather(descriptor: int, offset: int, stride: int, strip: Bytes) -> int:
    """Fill each row of `strip` from the file, and return how many were read before a short or failed read.

    A strip is thousands of small reads, which from Python would each take and drop the GIL.
    """
    return _gather_kernel()(descriptor, offset, stride, strip)


def transpose(source: Bytes, target: Bytes, item_bytes: int) -> None:
    """Write the transpose of each matrix of `source` to `target`. Both are [matrices, rows, row bytes]."""
    kind = np.dtype(f"u{item_bytes}")
    _transpose_kernel(item_bytes)(source.view(kind), target.view(kind))


@specialised
def _gather_kernel() -> Callable[..., Any]:
    def gather(descriptor: int, offset: int, stride: int, strip: Bytes) -> int:
        rows, width = strip.shape
        for row in range(rows):
            if _pread(descriptor, strip[row].ctypes.data, width, offset + row * stride) != width:
                return row
        return rows

    return gather


@specialised
def _transpose_kernel(item_bytes: int) -> Callable[..., Any]:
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
