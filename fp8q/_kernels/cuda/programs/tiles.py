"""Where a program's blocks lie. A tile is a 2-D tensor with one block, or one step of it, in each row."""

from typing import NamedTuple

import triton
import triton.language as tl

from fp8q._kernels.cuda.launch import Shape, Spec


class Blocks(NamedTuple):
    """A program's blocks, by their places in the grid of scales."""

    batch: tl.tensor
    row: tl.tensor
    column: tl.tensor


class Elements(NamedTuple):
    """A tile's elements, by their places in the matrix."""

    batch: tl.tensor
    row: tl.tensor
    column: tl.tensor
    owned: tl.tensor  # within the block, and within the rows of the matrix


@triton.jit
def await_inputs(spec: Spec) -> None:
    """Wait for the previous kernel. Under programmatic dependent launch, no memory may be touched before this."""
    if spec.pdl and spec.arch >= 90:
        tl.extra.cuda.gdc_wait()


@triton.jit
def divide(index: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder. Program ids fit 32 bits, where division is several times cheaper."""
    quotient = index // size.to(tl.uint32)
    return quotient, index - quotient * size.to(tl.uint32)


@triton.jit
def halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and the right half of each row."""
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def find_blocks(shape: Shape, spec: Spec) -> Blocks:
    down = tl.program_id(0).to(tl.uint32)
    across, batch = tl.zeros_like(down), tl.zeros_like(down)
    if spec.config.block[1]:
        down, across = divide(down, shape.tiles_across)
    if spec.batched:
        batch, down = divide(down, shape.tiles_down)
    block = tl.arange(0, spec.tile.down * spec.tile.across)[:, None]
    row = down.to(tl.int64) * spec.tile.down + block // spec.tile.across
    return Blocks(batch.to(tl.int64), row, across.to(tl.int64) * spec.tile.across + block % spec.tile.across)


@triton.jit
def count_steps(shape: Shape, spec: Spec) -> tl.tensor:
    return tl.cast(shape.steps_down * shape.steps_across, tl.int32) if spec.tile.looped else 1


@triton.jit
def find_elements(blocks: Blocks, step: tl.tensor, shape: Shape, spec: Spec) -> Elements:
    tile: tl.constexpr = spec.tile
    block_rows: tl.constexpr = spec.config.block[0]
    block_cols: tl.constexpr = spec.config.block[1]
    element = tl.arange(0, tile.height * tile.width)[None, :]
    down, across = element // tile.width, element % tile.width
    if tile.looped:
        if block_rows > tile.height:
            down += step // shape.steps_across * tile.height
            step %= shape.steps_across
        across += tl.cast(step, tl.int64) * tile.width
    row = blocks.row * block_rows + down if block_rows > 1 else blocks.row
    owned = row < shape.rows
    if block_rows % tile.height:
        owned &= down < block_rows
    if block_cols % tile.width:
        owned &= across < block_cols
    return Elements(blocks.batch, row, blocks.column * block_cols + across, owned)


@triton.jit
def value_offsets(elements: Elements, shape: Shape, spec: Spec) -> tl.tensor:
    if spec.transposed:
        offsets = (elements.batch * shape.columns + elements.column) * shape.value_stride + elements.row
    else:
        offsets = (elements.batch * shape.rows + elements.row) * shape.value_stride + elements.column
    return offsets


@triton.jit
def code_offsets(elements: Elements, shape: Shape, spec: Spec) -> tl.tensor:
    column = elements.column >> 1 if spec.config.codes.bits == 4 else elements.column
    return (elements.batch * shape.rows + elements.row) * shape.code_stride + column


@triton.jit
def scale_offsets(blocks: Blocks, shape: Shape, spec: Spec) -> tl.tensor:
    batch, row, column = blocks
    if spec.swizzled:
        corner = (row >> 7) * 128 * shape.grid_columns + (column >> 2) * 512
        offsets = corner + (row & 31) * 16 + (row >> 5 & 3) * 4 + (column & 3)
    else:
        offsets = batch * shape.scale_batch_stride + row * shape.scale_row_stride + column * shape.scale_column_stride
    return offsets


@triton.jit
def have_scales(blocks: Blocks, shape: Shape) -> tl.tensor:
    return (blocks.row < shape.grid_rows) & (blocks.column < shape.grid_columns)


@triton.jit
def load_values(
    values: tl.tensor, elements: Elements, shape: Shape, spec: Spec, last_use: tl.constexpr = False
) -> tl.tensor:
    """The tile, with zeros beyond the edges."""
    inside = elements.owned & (elements.column < shape.columns)
    pointers = values + value_offsets(elements, shape, spec)
    return tl.load(pointers, inside, 0.0, eviction_policy="evict_first" if last_use else "")
