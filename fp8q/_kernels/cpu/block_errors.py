"""Measuring the error of any codes, block by block, on the host. A block is the part of a row that shares a scale."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fp8q._dtypes import DType
from fp8q._kernels.cpu.codec import DTypeInfo, absolute, decode
from fp8q._kernels.cpu.dequantize import mismatches
from fp8q._kernels.cpu.jit import inline, specialised
from fp8q._kernels.cpu.lanes import (
    LANES,
    Vector,
    as_bits,
    as_floats,
    full,
    load,
    maximum,
    multiply_add,
    store,
    total,
    where,
)
from fp8q._kernels.cpu.measure import Sums, add_errors, add_to, amax_bits, unit_for, zero_sums
from fp8q._kernels.interface import Bytes, ChannelFactors, Coded, Dense, ErrorStats, Floats, error_stats

_TOOL_PRECISION = 2.0**-7  # some tools divide by the scale in bf16


class BlockErrors(NamedTuple):
    """A matrix's error, and three sums for each block: [rows, blocks]. Each row's sums have a unit of their own."""

    stats: ErrorStats
    moved: int  # weights whose code is not the nearest one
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
    kernel = _kernel(values.dtype, coded.dtype)
    moved = kernel(values.data[0], coded.codes[0], tables, *factors, scratch, by_block, sums[0])
    return BlockErrors(error_stats(sums)[0], moved, *by_block)


@inline
def _moved(original: Vector, restored: Vector, code: Vector, scale: Vector, info: DTypeInfo) -> Vector:
    """1.0 in each lane whose weight is over half a step from its code, without having been clipped."""
    step = maximum(absolute(code) * 2.0 ** (info.dropped - 23), info.least_step) * absolute(scale)
    held = absolute(restored)
    far = absolute(original - restored) > step * 0.5 + held * _TOOL_PRECISION
    unclipped = (absolute(code) < info.qmax) | (held >= absolute(original))
    return where(far & unclipped & (step > 0), 1.0, full(0.0))


@inline
def _floats(row: Floats, at: int, stop: int) -> Vector:
    return as_floats(load(row, at, stop, 32))


@specialised
def _kernel(dtype: DType, coded_as: DType) -> Callable[..., Any]:
    value_info, code_info = DTypeInfo.of(dtype), DTypeInfo.of(coded_as)
    code_mask = 2**coded_as.bits - 1

    def measure(
        values: Bytes,
        codes: Bytes,
        tables: tuple[Any, ...],
        row_factors: Floats,
        column_factors: Floats,
        scratch: Any,
        by_block: Floats,
        stats: Sums,
    ) -> int:
        scales, zeros, column_scales, block_rows, order, edges = tables
        columns, moved = order.size or edges[-1], 0
        words, grouped = scratch[0], scratch[1 if order.size else 0]
        for row in range(len(values)):
            originals, coded, row_factor = values[row], codes[row], row_factors[row]
            for at in range(0, columns, LANES):
                factor = _floats(column_factors, at, columns) * row_factor
                original = decode(load(originals, at, columns, value_info.bits), value_info) * factor
                # A value gives its lowest bits to its code, which halves the work of putting both in order.
                word = as_bits(original) & ~code_mask | load(coded, at, columns, code_info.bits)
                store(words, at, columns, 32, word)
            for place in range(order.size):
                grouped[place] = words[order[place]]

            sums, mismatch_counts, moved_counts = zero_sums(), full(0.0), full(0.0)
            unit = unit_for(amax_bits(originals, 0, columns, value_info))
            for block in range(len(edges) - 1):
                scale, zero = scales[row // block_rows, block], zeros[row // block_rows, block]
                block_sums, output, stop = (full(0.0), full(0.0), sums[2]), full(0.0), edges[block + 1]
                for at in range(edges[block], stop, LANES):
                    word = load(grouped, at, stop, 32)
                    original, code = as_floats(word & ~code_mask), decode(word & code_mask, code_info)
                    factor = _floats(column_scales, at, stop) * scale  # zero in the lanes past the block's end
                    restored = (code - zero) * factor
                    block_sums = add_errors(block_sums, original, restored, unit)
                    output = multiply_add(restored * unit, restored * unit, output)
                    mismatch_counts = mismatch_counts + mismatches(original, restored, code, factor, code_info)
                    moved_counts = moved_counts + _moved(original, restored, code, factor, code_info)
                by_block[0, row, block], by_block[2, row, block] = total(block_sums[0]), total(block_sums[1])
                by_block[1, row, block] = total(output)
                sums = sums[0] + block_sums[0], sums[1] + block_sums[1], block_sums[2]
            add_to(stats, sums, unit)
            stats[3] += total(mismatch_counts)
            moved += int(total(moved_counts))
        return moved

    return measure
