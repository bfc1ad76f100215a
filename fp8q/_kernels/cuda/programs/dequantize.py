"""Codes and scales back to values, which are either written or only measured against the originals."""

import triton
import triton.language as tl

from fp8q._kernels.cuda.launch import Shape, Spec
from fp8q._kernels.cuda.programs.codec import decode, is_finite
from fp8q._kernels.cuda.programs.deviation import add_to_tally, start_tally, store_tally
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
from fp8q._kernels.interface import STRAY_BY, STRAY_FROM

_STRAY_FROM, _STRAY_BY = tl.constexpr(STRAY_FROM), tl.constexpr(STRAY_BY)


@triton.jit
def _count_strays(original: tl.tensor, code_size: tl.tensor, restored: tl.tensor, top: float) -> tl.tensor:
    size, held = tl.abs(original), tl.abs(restored)
    far = tl.abs(original - restored) > tl.maximum(size, held) * _STRAY_BY
    clipped = (code_size >= top) & (size >= held) & (held != 0)
    return tl.sum((far & ~clipped & (code_size >= top * _STRAY_FROM)).to(tl.int32))


@triton.jit
def dequantize(
    values: tl.tensor, codes: tl.tensor, scales: tl.tensor, sums: tl.tensor, shape: Shape, spec: Spec
) -> None:
    recipe: tl.constexpr = spec.recipe
    blocks = find_blocks(shape, spec)
    scale = loaded_scale(tl.load(scales + scale_offsets(blocks, shape, spec), have_scales(blocks, shape), 0), recipe)
    tally, strays = start_tally(scale), tl.zeros((), tl.int64)
    for step in range(count_steps(shape, spec)):
        cells = find_cells(blocks, step, shape, spec)
        inside = cells.owned & (cells.column < shape.columns)
        coded = tl.load(codes + code_offsets(cells, shape, spec), inside, 0)
        if recipe.codes.bits == 4:
            coded = tl.where((cells.column & 1) != int(recipe.high_nibble_first), coded >> 4, coded & 15)
        code = decode(coded, recipe.codes)
        restored = code * scale
        if spec.measure:
            original = load_values(values, cells, shape, spec).to(tl.float32)
            tally = add_to_tally(tally, original, tl.where(inside, restored, 0.0))
            strays += _count_strays(original, tl.abs(code), restored, recipe.codes.top)
        else:
            restored = tl.where(is_finite(restored), tl.clamp(restored, -spec.values.top, spec.values.top), restored)
            tl.store(values + value_offsets(cells, shape, spec), restored, inside)
    if spec.measure:
        store_tally(sums, tally, strays)
