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


@triton.jit
def dequantize(
    values: tl.tensor, codes: tl.tensor, scales: tl.tensor, sums: tl.tensor, shape: Shape, spec: Spec
) -> None:
    recipe: tl.constexpr = spec.recipe
    blocks = find_blocks(shape, spec)
    scale = loaded_scale(tl.load(scales + scale_offsets(blocks, shape, spec), have_scales(blocks, shape), 0), recipe)
    tally = start_tally(scale)
    for step in range(count_steps(shape, spec)):
        cells = find_cells(blocks, step, shape, spec)
        inside = cells.owned & (cells.column < shape.columns)
        coded = tl.load(codes + code_offsets(cells, shape, spec), inside, 0)
        if recipe.codes.bits == 4:
            coded = tl.where((cells.column & 1) != int(recipe.high_nibble_first), coded >> 4, coded & 15)
        restored = decode(coded, recipe.codes) * scale
        if spec.measure:
            tally = add_to_tally(tally, load_values(values, cells, shape, spec), tl.where(inside, restored, 0.0))
        else:
            restored = tl.where(is_finite(restored), tl.clamp(restored, -spec.values.top, spec.values.top), restored)
            tl.store(values + value_offsets(cells, shape, spec), restored, inside)
    if spec.measure:
        store_tally(sums, tally)
