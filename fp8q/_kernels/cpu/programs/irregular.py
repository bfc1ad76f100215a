"""The kernels that decode codes with zero points, scattered groups or a scale for each column."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fp8q._dtypes import DType
from fp8q._kernels.cpu.programs.codec import DTypeInfo, decode, narrow
from fp8q._kernels.cpu.programs.jit import inline
from fp8q._kernels.cpu.programs.lanes import Vector, as_bits, as_floats, full, load, store
from fp8q._kernels.cpu.sizes import LANES
from fp8q._kernels.interface import Bytes, Floats

_Tables = tuple[Any, ...]  # scales, zeros, g_idx, column scales, block rows, block columns; an absent array is empty


@inline
def _spread(by_group: Floats, g_idx: Any, matrix: int, block_cols: int, by_column: Floats) -> None:
    """Give each column of a row its group's value."""
    if g_idx.size:
        groups = g_idx[matrix]
        for column in range(len(by_column)):
            by_column[column] = by_group[groups[column]]
        return
    for group, value in enumerate(by_group):
        stop = min((group + 1) * block_cols, len(by_column))
        for at in range(group * block_cols, stop, LANES):
            store(by_column, at, stop, 32, as_bits(full(value)))


@inline
def _fill_row(tables: _Tables, matrix: int, row: int, row_scales: Floats, row_zeros: Floats) -> None:
    """Write the scale and the zero point of each of a row's columns."""
    scales, zeros, g_idx, column_scales, block_rows, block_cols = tables
    _spread(scales[matrix, row // block_rows], g_idx, matrix, block_cols, row_scales)
    if zeros.size:
        _spread(zeros[matrix, row // block_rows], g_idx, matrix, block_cols, row_zeros)
    if column_scales.size:
        factors = column_scales[matrix]
        for column in range(len(row_scales)):
            row_scales[column] *= factors[column]


@inline
def _floats(row: Floats, at: int) -> Vector:
    return as_floats(load(row, at, len(row), 32))


def zero_points_kernel(dtype: DType, coded_as: DType) -> Callable[..., Any]:
    """The common case, in which each block of a row has one scale and one zero point."""
    value_info, code_info = DTypeInfo.of(dtype), DTypeInfo.of(coded_as)

    def dequantize(values: Bytes, codes: Bytes, scales: Floats, zeros: Floats, block: tuple[int, int]) -> None:
        columns, (block_rows, width) = values.shape[2] * 8 // value_info.bits, block
        for matrix, row in np.ndindex(values.shape[:2]):
            restored, coded, row_zeros = values[matrix, row], codes[matrix, row], zeros[matrix, row // block_rows]
            for group, scale in enumerate(scales[matrix, row // block_rows]):
                zero, stop = row_zeros[group], min((group + 1) * width, columns)
                for at in range(group * width, stop, LANES):
                    product = (decode(load(coded, at, stop, code_info.bits), code_info) - zero) * scale
                    store(restored, at, stop, value_info.bits, narrow(product, value_info))

    return dequantize


def by_column_kernel(dtype: DType, coded_as: DType) -> Callable[..., Any]:
    value_info, code_info = DTypeInfo.of(dtype), DTypeInfo.of(coded_as)

    def dequantize(values: Bytes, codes: Bytes, tables: _Tables, scratch: Floats) -> None:
        scales, zeros, columns = scratch[0], scratch[1], scratch.shape[1]
        for matrix, row in np.ndindex(values.shape[:2]):
            restored, coded = values[matrix, row], codes[matrix, row]
            _fill_row(tables, matrix, row, scales, zeros)
            for at in range(0, columns, LANES):
                code = decode(load(coded, at, columns, code_info.bits), code_info)
                product = (code - _floats(zeros, at)) * _floats(scales, at)
                store(restored, at, columns, value_info.bits, narrow(product, value_info))

    return dequantize
