"""The kernel that measures the error of any codes, block by block."""

from collections.abc import Callable
from typing import Any

from fp8q._dtypes import DType
from fp8q._kernels.cpu.programs.codec import DTypeInfo, absolute, decode
from fp8q._kernels.cpu.programs.dequantize import mismatches
from fp8q._kernels.cpu.programs.jit import inline
from fp8q._kernels.cpu.programs.lanes import (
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
from fp8q._kernels.cpu.programs.measure import Sums, add_errors, add_to, amax_bits, unit_for, zero_sums
from fp8q._kernels.cpu.sizes import LANES
from fp8q._kernels.interface import Bytes, Floats

_TOOL_PRECISION = 2.0**-7  # some tools divide by the scale in bf16
_SAMPLED_ROW = 8  # near misses are counted in one row out of this many


@inline
def _moved(original: Vector, restored: Vector, code: Vector, scale: Vector, info: DTypeInfo) -> Vector:
    """1.0 in each lane whose weight is over half a step from its code, without having been clipped."""
    step = absolute(scale)
    if not info.integer:
        step = step * maximum(absolute(code) * 2.0 ** (info.dropped - 23), info.least_step)
    held = absolute(restored)
    far = absolute(original - restored) > step * 0.5 + held * _TOOL_PRECISION
    unclipped = (absolute(code) < info.qmax) | (absolute(original) < held)
    return where(far & unclipped & (step > 0), 1.0, full(0.0))


@inline
def _floats(row: Floats, at: int, stop: int) -> Vector:
    return as_floats(load(row, at, stop, 32))


def measure_kernel(dtype: DType, coded_as: DType) -> Callable[..., Any]:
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
        columns, near_misses = order.size or edges[-1], 0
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

            sums, mismatch_counts, near_counts = zero_sums(), full(0.0), full(0.0)
            is_sampled = row % _SAMPLED_ROW == 0
            unit = unit_for(amax_bits(originals, columns, value_info))
            row_scales, row_zeros = scales[row // block_rows], zeros[row // block_rows]
            for block in range(len(edges) - 1):
                scale, zero = row_scales[block], row_zeros[block]
                block_sums, output, stop = (full(0.0), full(0.0), sums[2]), full(0.0), edges[block + 1]
                for at in range(edges[block], stop, LANES):
                    word = load(grouped, at, stop, 32)
                    original, code = as_floats(word & ~code_mask), decode(word & code_mask, code_info)
                    factor = _floats(column_scales, at, stop) * scale  # zero in the lanes past the block's end
                    restored = (code - zero) * factor
                    block_sums = add_errors(block_sums, original, restored, unit)
                    output = multiply_add(restored * unit, restored * unit, output)
                    mismatched = mismatches(original, restored, code, factor, code_info)
                    mismatch_counts = mismatch_counts + mismatched
                    if is_sampled:
                        moved = _moved(original, restored, code, factor, code_info)
                        near_counts = near_counts + where(mismatched > 0, 0.0, moved)
                by_block[0, row, block], by_block[2, row, block] = total(block_sums[0]), total(block_sums[1])
                by_block[1, row, block] = total(output)
                sums = sums[0] + block_sums[0], sums[1] + block_sums[1], block_sums[2]
            add_to(stats, sums, unit)
            stats[3] += total(mismatch_counts)
            near_misses += int(total(near_counts)) * min(_SAMPLED_ROW, len(values) - row)
        return near_misses

    return measure
