"""From a problem's sizes to a launch. Tiles come from sweeps on an H100 and an H200, never from run-time tuning."""

from functools import lru_cache
from typing import Any, NamedTuple

from fp8q._elements import F32, Element
from fp8q._kernels.cuda.launch import (
    ALIGNMENT,
    Aligned,
    Factors,
    Flat,
    Launch,
    Pages,
    Shape,
    Spec,
    Strips,
    Tile,
    Variant,
    field_types,
)
from fp8q._kernels.interface import Recipe
from fp8q._kernels.swizzle import swizzled_shape
from fp8q._schemes import WHOLE

_POINTEES = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}

# Warps for each size of tile. A program takes several blocks that are smaller, and loops over one that is larger.
_FAST = {4096: 4, 8192: 4, 16384: 8, 32768: 16}
_SMALL = {1024: 2}  # spreads a few rows over more of the GPU
_LEAN = {2048: 8}  # error sums, a search or unaligned addresses need several registers for each element
_MOST_SMALL = 1 << 21  # elements in the whole input
_MOST_IN_REGISTERS = 16384
_RUN = 1024  # columns that a tile covers before it takes another row

# Serves every width with one variant, for callers who wait on the bus and the compiler, not on the kernel.
_ANY_ROW = Tile(1, 1, 1, 1024, 4, looped=True)
_TRANSPOSING = Tile(64, 1, 1, 64, 4)
_PEAK = Tile(1, 1, 1, 8192, 8)
PEAKS = 512
_STRIP = Tile(1, 1, 128, 64, 4)
_STRIP_LEAD = 704  # more tiles than the GPU runs at once, so that none waits; few enough to stay in the cache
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
    aligned: bool = True  # the values and the codes start at multiples of ALIGNMENT bytes


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _warps_for(matrices: Matrices, high: int, wide: int) -> dict[int, int]:
    extents = (matrices.columns, matrices.row_stride or 0, matrices.padding, wide)
    if not matrices.aligned or any(size % ALIGNMENT for size in extents):
        return _LEAN
    few = matrices.rows == 1 or matrices.batches * matrices.rows * matrices.columns <= _MOST_SMALL
    return _SMALL if few and high * wide <= max(_SMALL) else _FAST


def _tile_for(matrices: Matrices, high: int, wide: int, measure: bool) -> Tile:
    """With `measure` the tile depends on the block alone, so that a model's many shapes share a variant."""
    warps = _LEAN if measure else _warps_for(matrices, high, wide)
    in_a_row = ceil_div(matrices.columns, wide)
    high, wide = _next_power_of_two(high), _next_power_of_two(wide)
    size = min(max(high * wide, min(warps)), max(warps))
    reread = size > _MOST_IN_REGISTERS
    if high * wide > size:
        return Tile(1, 1, max(size // wide, 1), min(wide, size), warps[size], looped=True, reread=reread)
    blocks = size // (high * wide)
    # Scales that are stored down the rows fill their memory sectors better from a taller tile.
    downward = matrices.swizzled or (matrices.scale_strides is not None and matrices.scale_strides[2] > 1)
    across = min(max((_RUN // 2 if downward and warps is _FAST else _RUN) // wide, 1), blocks)
    while not measure and -in_a_row % across > in_a_row // 8:  # too much would hang over the row's end
        across //= 2
    return Tile(blocks // across, across, high, wide, warps[size], reread=reread)


def _launch(kernel: str, pointers: tuple[str, ...], spec: Spec, programs: int, aligned: bool, *scalars: Any) -> Launch:
    extents = (
        size for group in scalars for size, kind in zip(group, field_types(type(group)), strict=True) if kind == Aligned
    )
    aligned = aligned and not any(size % ALIGNMENT for size in extents)
    return Launch(Variant(kernel, pointers, tuple(map(type, scalars)), spec, aligned), programs, scalars)


def _cover(matrices: Matrices, recipe: Recipe, tile: Tile, **options: Any) -> tuple[Spec, int, Shape]:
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
    options |= {"swizzled": matrices.swizzled, "transposed": matrices.transposed, "batched": matrices.batches > 1}
    spec = Spec(tile, matrices.element, recipe, **options)
    return spec, matrices.batches * shape.tiles_down * shape.tiles_across, shape


@_cached
def quantize(matrices: Matrices, recipe: Recipe, factors: Factors, measure: bool = False, pdl: bool = False) -> Launch:
    """Pointers: values, codes, scales, then, where they apply, the peaks, the importance and [programs, 4] sums.

    With `measure`, a whole tensor's amax is one number; otherwise it is what `peaks` finds.
    """
    given = 0
    if recipe.block == (WHOLE, WHOLE):  # with the amax known, any cut of the contiguous values will do
        given = 1 if measure else PEAKS
        count = matrices.batches * matrices.rows * matrices.columns
        matrices = Matrices(matrices.element, 1, count, aligned=matrices.aligned)
        recipe = recipe._replace(block=(1, min(_FAST)))
    high, wide = recipe.block
    if wide == WHOLE:
        tile = _ANY_ROW if measure else _tile_for(matrices, high, matrices.columns, measure)
    else:
        tile = _tile_for(matrices, high, wide, measure)
    spec, programs, shape = _cover(matrices, recipe, tile, measure=measure, peaks=given, pdl=pdl)
    scales = "fp32" if recipe.scales == F32 else "u8"
    pointers = (_POINTEES[matrices.element.name], "u8", scales, "fp32", "fp32", "fp64")
    return _launch("quantize", pointers, spec, programs, matrices.aligned, shape, factors)


@_cached
def dequantize(matrices: Matrices, recipe: Recipe, measure: bool = False) -> Launch:
    """Pointers: values, codes, contiguous scales and, if it is only to `measure`, [programs, 4] sums."""
    high, wide = recipe.block
    across = ceil_div(matrices.columns, wide) if wide else 1
    down = ceil_div(matrices.rows, high) if high else 1
    # A whole side becomes many short blocks that read the same scale.
    matrices = matrices._replace(scale_strides=(down * across, across if high else 0, 1 if wide else 0))
    block = high or 1, wide or (_TRANSPOSING.wide if matrices.transposed else _RUN)
    tile = _TRANSPOSING if matrices.transposed else _tile_for(matrices, *block, measure)
    spec, programs, shape = _cover(matrices, recipe._replace(block=block), tile, measure=measure)
    pointers = (_POINTEES[matrices.element.name], "u8", "fp32" if recipe.scales == F32 else "u8", "fp64")
    return _launch("dequantize", pointers, spec, programs, matrices.aligned, shape)


@_cached
def peaks(element: Element, count: int, aligned: bool = True, pdl: bool = False) -> Launch:
    """Pointers: values, and one fp32 for each program, of which there are PEAKS."""
    spec = Spec(_PEAK, element, pdl=pdl)
    return _launch("peaks", (_POINTEES[element.name], "fp32"), spec, PEAKS, aligned, Flat(count))


@_cached
def columns(matrices: Matrices, recipe: Recipe, pdl: bool = False) -> tuple[Launch, int]:
    """Pointers: contiguous values, codes, scales, and as many zeroed int32 as the second result says."""
    tiles_down, strips_across = ceil_div(matrices.rows, _STRIP.high), ceil_div(matrices.columns, _STRIP.wide)
    strips = matrices.batches * strips_across
    tiles = strips * tiles_down
    lag = min(tiles_down + _STRIP_LEAD, tiles)
    sizes = Strips(matrices.rows, matrices.columns, tiles_down, strips_across, tiles, lag)
    spec = Spec(_STRIP, matrices.element, recipe, batched=matrices.batches > 1, pdl=pdl)
    pointers = (_POINTEES[matrices.element.name], "u8", "fp32", "i32")
    return _launch("columns", pointers, spec, tiles + lag, matrices.aligned, sizes), strips * 3 * _STRIP.wide


@_cached
def page_table(batches: int, pages: Pages, index_bits: tuple[int, ...]) -> Launch:
    """Pointers: the table, the start of each row's output, and the output."""
    return _launch("page_table", tuple(f"i{bits}" for bits in index_bits), Spec(_PAGES), batches, False, pages)
