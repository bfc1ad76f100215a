"""One-byte scales from rows into 128×4 tiles, padded with zeros, or back."""

import triton
import triton.language as tl

from fp8q._kernels.cuda.launch import Shape, Spec
from fp8q._kernels.cuda.programs.tiles import await_inputs, find_blocks, have_scales, scale_offsets


@triton.jit
def swizzle(linear: tl.tensor, swizzled: tl.tensor, shape: Shape, spec: Spec) -> None:
    blocks = find_blocks(shape, spec)
    in_rows = linear + blocks.row * shape.columns + blocks.column
    in_tiles = swizzled + scale_offsets(blocks, shape, spec)
    not_padding = (blocks.row < shape.rows) & (blocks.column < shape.columns)
    await_inputs(spec)
    if spec.unswizzles:
        tl.store(in_rows, tl.load(in_tiles, not_padding), not_padding)
    else:
        tl.store(in_tiles, tl.load(in_rows, not_padding, 0), have_scales(blocks, shape))
