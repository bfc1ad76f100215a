"""From a problem's sizes to a launch. The tiles come from a sweep on an H100; nothing is tuned at run time."""

from functools import lru_cache
from typing import Any, NamedTuple

from fp8q._elements import F32, Element
from fp8q._kernels.cuda.launch import (
    ALIGNMENT,
    Extent,
    Factors,
    Launch,
    Pages,
    Shape,
    Spans,
    Spec,
    Strips,
    Tile,
    Variant,
)
from fp8q._kernels.interface import Recipe
from fp8q._kernels.swizzle import swizzled_shape
from fp8q._schemes import WHOLE

_POINTEES = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}


class _Budget(NamedTuple):
    """How many elements a thread, a program and a step take."""

    thread: int
    least: int  # a program takes several small blocks to reach this
    resident: int  # a larger block is read in steps, once for each pass
    step: int


_FAST = _Budget(thread=32, least=4096, resident=16384, step=16384)
# Error sums, a search or unaligned addresses need several registers for each element.
_LEAN = _Budget(thread=8, least=2048, resident=2048, step=2048)
_RUN = 1024  # columns that a tile covers before it takes another row
# Serves every width with one variant, for callers who wait on the bus and the compiler, not on the kernel.
_ANY_ROW = Tile(1, 1, 1, 1024, 4, resident=False)
_TRANSPOSING = Tile(64, 1, 1, 64, 4)
_PEAK = Tile(1, 1, 1, 8192, 8)
MOST_PEAKS = 8192
_STRIP = Tile(1, 1, 128, 64, 4)
_STRIP_LEAD = 512
_PAGES = Tile(1, 1, 1, 2048, 8)

_cached = lru_cache(maxsize=1024)


class Matrices(NamedTuple):
    """A batch of matrices in device memory, beside their codes and scales."""

    element: Element
    rows: int
    columns: int
    batches: int = 1
    row_stride: int | None = None  # None: contiguous
    padding: int = 0  # columns of zero codes after each row
    scale_strides: tuple[int, int, int] | None = None  # of a batch, a row and a column; None: contiguous
    swizzled: bool = False
    transposed: bool = False  # the values are stored as [columns, rows]
    aligned: bool = True  # every buffer starts at a multiple of ALIGNMENT bytes


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _tile_for(matrices: Matrices, high: int, wide: int, measure: bool) -> Tile:
    extents = (matrices.columns, matrices.row_stride or 0, matrices.padding, wide)
    budget = _LEAN if measure or not matrices.aligned or any(size % ALIGNMENT for size in extents) else _FAST
    high, wide = _next_power_of_two(high), _next_power_of_two(wide)
    if high * wide > budget.resident:
        wide = min(wide, budget.step)
        return Tile(1, 1, budget.step // wide, wide, budget.step // (32 * budget.thread), resident=False)
    blocks = max(budget.least // (high * wide), 1)
    across = min(max(_RUN // wide, 1), blocks)
    return Tile(blocks // across, across, high, wide, blocks * high * wide // (32 * budget.thread))


def _launch(kernel: str, pointers: tuple[str, ...], spec: Spec, programs: int, aligned: bool, *scalars: Any) -> Launch:
    extents = (
        size
        for group in scalars
        for size, kind in zip(group, type(group).__annotations__.values(), strict=True)
        if kind == Extent
    )
    aligned = aligned and not any(size % ALIGNMENT for size in extents)
    return Launch(Variant(kernel, pointers, tuple(map(type, scalars)), spec, aligned), programs, scalars)


def _cover(matrices: Matrices, recipe: Recipe, tile: Tile, **options: bool) -> tuple[Spec, int, Shape]:
    """Lay tiles over every block that has a scale, padding included."""
    rows, padded = matrices.rows, matrices.columns + matrices.padding
    high, wide = recipe.block[0], recipe.block[1] or padded
    grid = ceil_div(rows, high), ceil_div(padded, wide)
    if matrices.swizzled:
        grid = swizzled_shape(*grid)
    shape = Shape(
        rows,
        matrices.columns,
        matrices.columns if matrices.row_stride is None else matrices.row_stride,
        padded,
        recipe.codes.row_bytes(padded),
        *grid,
        *(matrices.scale_strides or (grid[0] * grid[1], grid[1], 1)),
        tiles_down=ceil_div(grid[0], tile.down),
        tiles_across=ceil_div(grid[1], tile.across),
        steps_down=ceil_div(min(high, rows), tile.high),
        steps_across=ceil_div(min(wide, padded), tile.wide),
    )
    layout = {"swizzled": matrices.swizzled, "transposed": matrices.transposed, "batched": matrices.batches > 1}
    spec = Spec(tile, matrices.element, recipe, **layout, **options)  # type: ignore[arg-type]
    return spec, matrices.batches * shape.tiles_down * shape.tiles_across, shape


@_cached
def quantize(matrices: Matrices, recipe: Recipe, factors: Factors, measure: bool = False, pdl: bool = False) -> Launch:
    """Pointers: values, codes, scales, then, where they apply, the peak, the importance and [programs, 4] sums."""
    shared_peak = recipe.block == (WHOLE, WHOLE)
    if shared_peak:  # with the amax known, any cut of the contiguous values will do
        count = matrices.batches * matrices.rows * matrices.columns
        matrices = Matrices(matrices.element, 1, count, aligned=matrices.aligned)
        recipe = recipe._replace(block=(1, _FAST.least))
    high, wide = recipe.block
    if wide == WHOLE:
        tile = _ANY_ROW if measure else _tile_for(matrices, high, max(matrices.columns, 128), measure)
        tile = tile._replace(down=tile.down * tile.across, across=1)
    else:
        tile = _tile_for(matrices, high, wide, measure)
    spec, programs, shape = _cover(matrices, recipe, tile, measure=measure, shared_peak=shared_peak, pdl=pdl)
    scales = "fp32" if recipe.scales == F32 else "u8"
    pointers = (_POINTEES[matrices.element.name], "u8", scales, "fp32", "fp32", "fp64")
    return _launch("quantize", pointers, spec, programs, matrices.aligned, shape, factors)


@_cached
def dequantize(matrices: Matrices, recipe: Recipe, measure: bool = False) -> Launch:
    """Pointers: values, codes, scales and, with `measure`, which only reads the values, [programs, 4] sums."""
    high, wide = recipe.block
    across = ceil_div(matrices.columns, wide) if wide else 1
    down = ceil_div(matrices.rows, high) if high else 1
    # A whole side becomes many short blocks that read the same scale.
    strides = matrices.scale_strides or (down * across, across, 1)
    matrices = matrices._replace(scale_strides=(strides[0], strides[1] if high else 0, strides[2] if wide else 0))
    block = high or 1, wide or (_TRANSPOSING.wide if matrices.transposed else _RUN)
    tile = _TRANSPOSING if matrices.transposed else _tile_for(matrices, *block, measure)
    spec, programs, shape = _cover(matrices, recipe._replace(block=block), tile, measure=measure)
    pointers = (_POINTEES[matrices.element.name], "u8", "fp32" if recipe.scales == F32 else "u8", "fp64")
    return _launch("dequantize", pointers, spec, programs, matrices.aligned, shape)


@_cached
def peaks(element: Element, count: int, aligned: bool = True, pdl: bool = False) -> Launch:
    """Pointers: values, and one fp32 for each program, of which there are at most MOST_PEAKS."""
    span = ceil_div(count, MOST_PEAKS * _PEAK.wide) * _PEAK.wide
    spec = Spec(_PEAK, element, pdl=pdl)
    return _launch("peaks", (_POINTEES[element.name], "fp32"), spec, ceil_div(count, span), aligned, Spans(count, span))


@_cached
def columns(matrices: Matrices, recipe: Recipe, pdl: bool = False) -> tuple[Launch, int]:
    """Pointers: contiguous values, codes, scales, and as many zeroed int32 as the second result says."""
    tiles_down, strips_across = ceil_div(matrices.rows, _STRIP.high), ceil_div(matrices.columns, _STRIP.wide)
    strips = matrices.batches * strips_across
    tiles = strips * tiles_down
    lag = min(tiles_down + _STRIP_LEAD, tiles)
    sizes = Strips(matrices.rows, matrices.columns, tiles_down, strips_across, tiles, lag)
    spec = Spec(_STRIP, matrices.element, recipe, pdl=pdl)
    pointers = (_POINTEES[matrices.element.name], "u8", "fp32", "i32")
    return _launch("columns", pointers, spec, tiles + lag, matrices.aligned, sizes), strips * 2 * _STRIP.wide


@_cached
def page_table(batches: int, pages: Pages, index_bits: tuple[int, ...]) -> Launch:
    """Pointers: the table, the start of each row's output, and the output."""
    return _launch("page_table", tuple(f"i{bits}" for bits in index_bits), Spec(_PAGES), batches, False, pages)
