"""The kernels that read codes: one restores the values, the other only measures them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fp8q._dtypes import DType
from fp8q._kernels.cpu.programs.codec import DTypeInfo, absolute, decode, narrow
from fp8q._kernels.cpu.programs.jit import inline
from fp8q._kernels.cpu.programs.lanes import Vector, full, load, maximum, store, total, where
from fp8q._kernels.cpu.programs.measure import Sums, add_errors, add_to, amax_bits, unit_for, zero_sums
from fp8q._kernels.cpu.sizes import LANES
from fp8q._kernels.interface import MISMATCH_BY, MISMATCH_FROM, Bytes, Floats


@inline
def mismatches(original: Vector, restored: Vector, code: Vector, scale: Vector, info: DTypeInfo) -> Vector:
    """1.0 in each lane whose code is a mismatch."""
    before, after, error = absolute(original), absolute(restored), absolute(original - restored)
    far = (error > maximum(before, after) * MISMATCH_BY) & (error > absolute(scale) * MISMATCH_FROM)
    unclipped = (absolute(code) < info.qmax) | (before < after) | (after == 0)
    return where(far & unclipped, 1.0, full(0.0))


def dequantize_kernel(dtype: DType, coded_as: DType, block_cols: int) -> Callable[..., Any]:
    value_info, code_info = DTypeInfo.of(dtype), DTypeInfo.of(coded_as)

    def dequantize(values: Bytes, codes: Bytes, scales: Floats, block_rows: int) -> None:
        columns = values.shape[2] * 8 // value_info.bits
        width = block_cols or columns
        for matrix, row in np.ndindex(values.shape[:2]):
            restored, coded = values[matrix, row], codes[matrix, row]
            for block, scale in enumerate(scales[matrix, row // block_rows]):
                stop = min((block + 1) * width, columns)
                for at in range(block * width, stop, LANES):
                    product = decode(load(coded, at, stop, code_info.bits), code_info) * scale
                    store(restored, at, stop, value_info.bits, narrow(product, value_info))

    return dequantize


def compare_kernel(dtype: DType, coded_as: DType, block_cols: int) -> Callable[..., Any]:
    value_info, code_info = DTypeInfo.of(dtype), DTypeInfo.of(coded_as)

    def compare(values: Bytes, codes: Bytes, scales: Floats, block_rows: int, error_stats: Sums) -> None:
        columns = values.shape[2] * 8 // value_info.bits
        width = block_cols or columns
        for matrix, row in np.ndindex(values.shape[:2]):
            originals, coded = values[matrix, row], codes[matrix, row]
            sums, counts, unit = zero_sums(), full(0.0), unit_for(amax_bits(originals, columns, value_info))
            for block, scale in enumerate(scales[matrix, row // block_rows]):
                stop = min((block + 1) * width, columns)
                for at in range(block * width, stop, LANES):
                    original = decode(load(originals, at, stop, value_info.bits), value_info)
                    code = decode(load(coded, at, stop, code_info.bits), code_info)
                    restored = code * scale
                    sums = add_errors(sums, original, restored, unit)
                    counts = counts + mismatches(original, restored, code, full(scale), code_info)
            add_to(error_stats[matrix], sums, unit)
            error_stats[matrix, 3] += total(counts)

    return compare
