"""Reading a strip of a matrix's columns, and turning it into rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from fp8q._kernels.cpu.jit import inline, specialised
from fp8q._kernels.interface import Bytes

_TILE = 32
_pread = types.ExternalFunction("pread", types.ssize_t(types.intc, types.uintp, types.size_t, types.int64))


def gather(descriptor: int, offset: int, stride: int, strip: Bytes) -> int:
    """Fill each row of `strip` from the file, and return how many were read before a short or failed read.

    A strip is thousands of small reads, which from Python would each take and drop the GIL.
    """
    return _gather_kernel()(descriptor, offset, stride, strip)


def transpose(source: Bytes, target: Bytes, item_bytes: int) -> None:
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


@inline
def _transpose_tile(source: Any, target: Any, top: int, left: int, rows: int, columns: int) -> None:
    for column in range(np.uint64(left), np.uint64(left + columns)):  # unsigned, or each index is tested for wrapping
        for row in range(np.uint64(top), np.uint64(top + rows)):
            target[column, row] = source[row, column]


@specialised
def _transpose_kernel(item_bytes: int) -> Callable[..., Any]:
    def transpose(source: Any, target: Any) -> None:
        rows, columns = source.shape
        for top in range(0, rows, _TILE):
            for left in range(0, columns, _TILE):
                _transpose_tile(source, target, top, left, min(_TILE, rows - top), min(_TILE, columns - left))

    return transpose
