"""Decoding and measuring codes that have zero points, scattered groups or a scale for each column.

Only other tools write these, so both back ends run them here, on the host.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fp8q._dtypes import DType
from fp8q._kernels.cpu.codec import DTypeInfo, decode, narrow
from fp8q._kernels.cpu.dequantize import mismatches
from fp8q._kernels.cpu.jit import inline, specialised
from fp8q._kernels.cpu.lanes import LANES, Vector, as_bits, as_floats, full, load, store, total
from fp8q._kernels.cpu.measure import Sums, add_errors, add_to, amax_bits, unit_for, zero_sums
from fp8q._kernels.interface import Bytes, Coded, Dense, ErrorStats, Floats, error_stats

_Tables = tuple[Any, ...]  # scales, zeros, g_idx, column scales, block rows, block columns; an absent array is empty


def dequantize(coded: Coded, values: Dense) -> None:
    """As `Kernels.dequantize`."""
    scratch = np.zeros((2, values.columns), np.float32)
    _dequantize_kernel(values.dtype, coded.dtype)(values.data, coded.codes, _tables(coded, values), scratch)


def compare(values: Dense, coded: Coded) -> list[ErrorStats]:
    """As `Kernels.compare`."""
    scratch = np.zeros((2, values.columns), np.float32)
    sums = np.zeros((len(values.data), len(ErrorStats._fields)))
    _compare_kernel(values.dtype, coded.dtype)(values.data, coded.codes, _tables(coded, values), scratch, sums)
    return error_stats(sums)


def _tables(coded: Coded, values: Dense) -> _Tables:
    zeros = np.empty((0, 0, 0), np.float32) if coded.zeros is None else coded.zeros
    g_idx = np.empty((0, 0), np.uint32) if coded.g_idx is None else coded.g_idx
    column_scales = np.empty((0, 0), np.float32) if coded.column_scales is None else coded.column_scales
    return coded.scales, zeros, g_idx, column_scales, coded.block[0] or values.rows, coded.block[1] or values.columns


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


@specialised
def _dequantize_kernel(dtype: DType, coded_as: DType) -> Callable[..., Any]:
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


@specialised
def _compare_kernel(dtype: DType, coded_as: DType) -> Callable[..., Any]:
    value_info, code_info = DTypeInfo.of(dtype), DTypeInfo.of(coded_as)

    def compare(values: Bytes, codes: Bytes, tables: _Tables, scratch: Floats, error_stats: Sums) -> None:
        scales, zeros, columns = scratch[0], scratch[1], scratch.shape[1]
        for matrix, row in np.ndindex(values.shape[:2]):
            originals, coded = values[matrix, row], codes[matrix, row]
            _fill_row(tables, matrix, row, scales, zeros)
            sums, counts, unit = zero_sums(), full(0.0), unit_for(amax_bits(originals, 0, columns, value_info))
            for at in range(0, columns, LANES):
                original = decode(load(originals, at, columns, value_info.bits), value_info)
                code, scale = decode(load(coded, at, columns, code_info.bits), code_info), _floats(scales, at)
                restored = (code - _floats(zeros, at)) * scale
                sums = add_errors(sums, original, restored, unit)
                counts = counts + mismatches(original, restored, code, scale, code_info)
            add_to(error_stats[matrix], sums, unit)
            error_stats[matrix, 3] += total(counts)

    return compare
