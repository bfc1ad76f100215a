"""Fitting the factors by which a method such as AWQ multiplied a matrix's rows and columns before rounding it."""

from typing import NamedTuple

import numpy as np

from fp8q._kernels.interface import ChannelFactors, Coded, Dense, Floats, Kernels
from fp8q._verification.decoding import Rows, decode

_SAMPLED_ROWS = 64
_SAMPLED_BLOCKS = 3
_WIDE = 4096  # with more columns, half as many rows are sampled, since the sample is outside the worker's buffer
_ROUNDS = 3
_FOR_ZEROS = 2.0**-5  # of the median factor. A column of zeros gets this, so that it still shows as an error.
_STANDARD_ERRORS = 5.0


class ColumnFit(NamedTuple):
    factors: Floats
    uncertainty: Floats  # how far rounding noise may have moved each factor
    resolution: Floats  # a column with a lesser factor rounds mostly to zero, so its factor cannot be told


@np.errstate(all="ignore")  # NaN and Inf are reported by what measures the error
def fit_columns(kernels: Kernels, values: Dense, coded: Coded, rows_kept: bool) -> ColumnFit:
    """The c that minimises Σ aᵢ (ŵᵢⱼ − rᵢ wᵢⱼ cⱼ)² over a sample of rows, by alternating least squares.

    a gives each row the same influence. `rows_kept` holds r at 1. Otherwise only the products rᵢcⱼ are known, and
    c is given a mean of 1.
    """
    count = min(values.rows, _SAMPLED_ROWS if values.columns <= _WIDE else _SAMPLED_ROWS // 2)
    sample = np.linspace(0, values.rows - 1, count).astype(np.intp)
    source, output = decode(kernels, values, coded, sample)
    row_energy = np.einsum("ij,ij->i", output, output)
    influence = np.nan_to_num(1 / row_energy, posinf=0)
    output_energy = np.einsum("i,ij,ij->j", influence, output, output)
    cross = np.multiply(source, output, out=output)
    squares = np.square(source, out=source)

    rows = np.ones(count, np.float32) if rows_kept else _usable(np.sqrt(row_energy / squares.sum(axis=1)))
    for _ in range(0 if rows_kept else _ROUNDS - 1):
        columns = _usable(_sum_rows(influence * rows, cross) / _sum_rows(influence * rows**2, squares))
        rows = _usable(_sum_columns(cross, columns) / _sum_columns(squares, columns**2))
    energy = _sum_rows(influence * rows**2, squares)
    columns = _sum_rows(influence * rows, cross) / energy

    residual = np.maximum(output_energy - columns**2 * energy, 0)
    uncertainty = _STANDARD_ERRORS * np.sqrt(residual / count / energy)
    resolution = _step_norms(coded, values, sample, influence) / np.sqrt(energy)
    columns = _usable(columns)
    mean = 1 if rows_kept else columns.mean()
    return ColumnFit(columns / mean, uncertainty / mean, resolution / mean)


@np.errstate(all="ignore")
def fit_rows(values: Dense, coded: Coded, columns: Floats) -> Floats:
    """Each row's factor, or NaN for a row of zeros. It is a median block's, so a wrong scale still stands out."""
    from fp8q._kernels.cpu.block_errors import measure  # loading LLVM takes time and memory

    found = measure(values, coded, ChannelFactors(np.ones(values.rows, np.float32), columns), _SAMPLED_BLOCKS)
    gains = np.sort(np.sqrt(found.output / found.source), axis=1)
    medians = gains[:, gains.shape[1] // 2]
    return np.where(np.isfinite(medians) & (medians > 0), medians, np.float32(np.nan))


def _sum_rows(weights: Floats, matrix: Floats) -> Floats:
    return np.einsum("i,ij->j", weights, matrix)  # unlike `@`, it starts no threads


def _sum_columns(matrix: Floats, weights: Floats) -> Floats:
    return np.einsum("ij,j->i", matrix, weights)


def _step_norms(coded: Coded, values: Dense, sample: Rows, influence: Floats) -> Floats:
    """For each column, the weighted norm over the sampled rows of the distance between its least codes."""
    scales = coded.scales[0, sample // (coded.block[0] or values.rows)]
    least_code = 2.0 ** (1 - coded.dtype.bias - coded.dtype.mantissa_bits) if coded.dtype.exponent_bits else 1
    by_group: Floats = np.sqrt(_sum_rows(influence, scales**2)) * np.float32(least_code)
    group_size = coded.block[1] or values.columns
    norms = by_group[np.arange(values.columns) // group_size if coded.g_idx is None else coded.g_idx[0]]
    return norms if coded.column_scales is None else norms * np.abs(coded.column_scales[0])


def _usable(factors: Floats) -> Floats:
    """The factors, all finite and positive."""
    finite = np.isfinite(factors)
    median = np.median(factors[finite]) if finite.any() else 0
    if not median > 0:
        return np.ones_like(factors)
    positive = np.where(factors > 0, factors, median * np.float32(_FOR_ZEROS))
    return np.where(finite, positive, median)
