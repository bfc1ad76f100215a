"""Codes and scales back to values, which are either written or only measured against the originals."""

import triton
import triton.language as tl

from fp8q._kernels.cuda.launch import Shape, Spec
from fp8q._kernels.cuda.programs.codec import decode, is_finite
from fp8q._kernels.cuda.programs.error_sums import add_errors, store_sums, zero_sums
from fp8q._kernels.cuda.programs.scales import loaded_scale
from fp8q._kernels.cuda.programs.tiles import (
    code_offsets,
    count_steps,
    find_blocks,
    find_cells,
    have_scales,
    load_values,
    scale_offsets,
    value_offsets,
)
from fp8q._kernels.interface import MISMATCH_BY, MISMATCH_FROM

_MISMATCH_FROM, _MISMATCH_BY = tl.constexpr(MISMATCH_FROM), tl.constexpr(MISMATCH_BY)


@triton.jit
def _count_mismatches(original: tl.tensor, code: tl.tensor, scale: tl.tensor, qmax: float) -> tl.tensor:
    restored = code * scale
    size, held, error = tl.abs(original), tl.abs(restored), tl.abs(original - restored)
    far = (error > tl.maximum(size, held) * _MISMATCH_BY) & (error > tl.abs(scale) * _MISMATCH_FROM)
    clipped = (tl.abs(code) >= qmax) & (size >= held) & (held != 0)
    return tl.sum((far & ~clipped).to(tl.int32))


@triton.jit
def dequantize(
    values: tl.tensor, codes: tl.tensor, scales: tl.tensor, sums: tl.tensor, shape: Shape, spec: Spec
) -> None:
    config: tl.constexpr = spec.config
    blocks = find_blocks(shape, spec)
    scale = loaded_scale(tl.load(scales + scale_offsets(blocks, shape, spec), have_scales(blocks, shape), 0), config)
    errors, mismatches = zero_sums(scale), tl.zeros((), tl.int64)
    for step in range(count_steps(shape, spec)):
        cells = find_cells(blocks, step, shape, spec)
        inside = cells.owned & (cells.column < shape.columns)
        coded = tl.load(codes + code_offsets(cells, shape, spec), inside, 0)
        if config.codes.bits == 4:
            coded = tl.where((cells.column & 1) != 0, coded >> 4, coded & 15)
        code = decode(coded, config.codes)
        restored = code * scale
        if spec.measure:
            original = load_values(values, cells, shape, spec).to(tl.float32)
            errors = add_errors(errors, original, tl.where(inside, restored, 0.0))
            mismatches += _count_mismatches(original, code, scale, config.codes.qmax)
        else:
            restored = tl.where(is_finite(restored), tl.clamp(restored, -spec.values.qmax, spec.values.qmax), restored)
            tl.store(values + value_offsets(cells, shape, spec), restored, inside)
    if spec.measure:
        store_sums(sums, errors, mismatches)
