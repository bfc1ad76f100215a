"""Measuring the error of any codes, block by block, on the host. A block is the part of a row that shares a scale."""

from typing import NamedTuple

import numpy as np

from fp8q._kernels.cpu.kernel import find_kernel
from fp8q._kernels.interface import ChannelFactors, Coded, Dense, ErrorStats, Floats, error_stats


class BlockErrors(NamedTuple):
    """A matrix's error, and three sums for each block: [rows, blocks]. Each row's sums have a unit of their own."""

    stats: ErrorStats
    near_misses: int  # about how many weights have neither their nearest code nor a mismatch
    source: Floats  # Σw²
    output: Floats  # Σŵ²
    error: Floats  # Σ(w − ŵ)²


def compare(values: Dense, coded: Coded) -> list[ErrorStats]:
    """As `Kernels.compare`."""
    return [measure(values.matrix(number), coded.matrix(number)).stats for number in range(len(values.data))]


def measure(
    values: Dense, coded: Coded, factors: ChannelFactors | None = None, most_blocks: int | None = None
) -> BlockErrors:
    """Measure one matrix against `values` times `factors`. `most_blocks` leaves out the rest of each row.

    Values count with 16 significant bits or more, which is exact for bf16 and fp16.
    """
    order, edges = coded.groups(values.columns)
    edges = edges[: most_blocks + 1] if most_blocks else edges
    zeros = np.zeros_like(coded.scales) if coded.zeros is None else coded.zeros
    ones = np.ones(values.columns, np.float32)
    column_scales = ones if coded.column_scales is None else coded.column_scales[0]
    factors = factors or ChannelFactors(np.ones(values.rows, np.float32), ones)
    if order is None:
        order = np.empty(0, np.uint32)
    else:
        column_scales = column_scales[order]
    tables = coded.scales[0], zeros[0], column_scales, coded.block[0] or values.rows, order, edges
    scratch = np.empty((2, values.columns), np.uint32)
    by_block = np.empty((3, values.rows, len(edges) - 1), np.float32)
    sums = np.zeros((1, len(ErrorStats._fields)))
    kernel = find_kernel("block_errors.measure_kernel", values.dtype, coded.dtype)
    near_misses = kernel(values.data[0], coded.codes[0], tables, *factors, scratch, by_block, sums[0])
    return BlockErrors(error_stats(sums)[0], near_misses, *by_block)
