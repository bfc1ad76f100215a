"""From a problem's sizes to a launch. Tiles come from sweeps on an H100 and an H200, never from run-time tuning."""

from functools import lru_cache
from math import gcd
from typing import Any, NamedTuple

from fp8q._dtypes import E4M3, E8M0, F32, DType
from fp8q._kernels.config import KernelConfig, swizzled_shape
from fp8q._kernels.cuda.launch import (
    ALIGNMENT,
    Factors,
    Flat,
    Groups,
    Launch,
    Pages,
    Shape,
    Spec,
    Strips,
    Tile,
    Variant,
    aligned_fields,
)
from fp8q._schemes import WHOLE

_POINTEES = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}

# Warps for each size of tile. A program takes several blocks that are smaller, and loops over one that is larger.
_FAST = {4096: 4, 8192: 4, 16384: 8, 32768: 16}
_SMALL = {1024: 2}  # spreads a few rows over more of the GPU
_LEAN = {2048: 8}  # error sums, a search or unaligned addresses need several registers for each element
_MOST_SMALL = 1 << 21  # elements in the whole input
_MOST_IN_REGISTERS = 16384
_RUN = 1024  # columns that a tile covers before it takes another row

# One variant for rows of any width. A checkpoint run is limited by the bus and the compiler, not by the kernel.
_ANY_ROW = Tile(1, 1, 1, 1024, 4, looped=True)
_TRANSPOSING = Tile(32, 1, 1, 256, 8)
_AMAX = Tile(1, 1, 1, 8192, 8)
AMAX_PROGRAMS = 512
_STRIP = Tile(1, 1, 256, 64, 4, registers=96)  # five programs to a multiprocessor
_LEAN_STRIP = Tile(1, 1, 128, 64, 4)
_PAGES = Tile(1, 1, 1, 2048, 8)
_FP4_WARPS = 4
_FP4_BLOCKS_EACH = {16: 4, 32: 1}  # for a thread, by the block's width; with a small or unaligned input, always one
_FP4_ACROSS, _FP4_SWIZZLED_ACROSS = 32, 8
_SWIZZLE = Tile(128, 8, 1, 1, 4)
_FEEDBACK_WARPS = 4
# The width of a panel, by the size of the group. With 8, groups of 128 are 6% faster but compile three times as long.
_PANELS = {16: 16, 32: 16, 64: 8, 128: 16}
FEEDBACK_COLUMNS = 128  # that one launch of the GPTQ solver rounds

_cached = lru_cache(maxsize=1024)


class Matrices(NamedTuple):
    """A batch of matrices in device memory, beside their codes and scales."""

    dtype: DType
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


def _warps_for(matrices: Matrices, block_rows: int, block_cols: int) -> dict[int, int]:
    """The table of tile sizes and warp counts that suits these matrices."""
    extents = (matrices.columns, matrices.row_stride or 0, matrices.padding, block_cols)
    if not matrices.aligned or any(size % ALIGNMENT for size in extents):
        return _LEAN
    few = matrices.rows == 1 or matrices.batches * matrices.rows * matrices.columns <= _MOST_SMALL
    return _SMALL if few and block_rows * block_cols <= max(_SMALL) else _FAST


def _fit_across(across: int, in_a_row: int) -> int:
    """Halve a tile's count of blocks until little of the last tile hangs over the row's end."""
    while -in_a_row % across > in_a_row // 8:
        across //= 2
    return across


def _tile_for(matrices: Matrices, block_rows: int, block_cols: int, measure: bool) -> Tile:
    """Choose a tile. With `measure` it depends on the block alone, so that a model's shapes share a variant."""
    warps = _LEAN if measure else _warps_for(matrices, block_rows, block_cols)
    in_a_row = ceil_div(matrices.columns, block_cols)
    block_rows, block_cols = _next_power_of_two(block_rows), _next_power_of_two(block_cols)
    size = min(max(block_rows * block_cols, min(warps)), max(warps))
    reread = size > _MOST_IN_REGISTERS
    if block_rows * block_cols > size:
        height, width = max(size // block_cols, 1), min(block_cols, size)
        return Tile(1, 1, height, width, warps[size], looped=True, reread=reread)
    blocks = size // (block_rows * block_cols)
    # Scales that are stored down the rows fill their memory sectors better from a taller tile.
    column_major = matrices.scale_strides is not None and matrices.scale_strides[2] > 1
    taller = warps is _FAST and (matrices.swizzled or column_major)
    run = _RUN // 2 if taller else _RUN
    across = min(max(run // block_cols, 1), blocks)
    if not measure:
        across = _fit_across(across, in_a_row)
    return Tile(blocks // across, across, block_rows, block_cols, warps[size], reread=reread)


def _launch(kernel: str, pointers: tuple[str, ...], spec: Spec, programs: int, aligned: bool, *scalars: Any) -> Launch:
    """`aligned` describes the pointers. The variant is aligned only if the `Aligned` scalars are too."""
    kinds: tuple[type, ...] = tuple(map(type, scalars))
    for group, kind in zip(scalars, kinds, strict=True):
        for place in aligned_fields(kind):
            if group[place] % ALIGNMENT:
                aligned = False
    variant = Variant(kernel, pointers, kinds, spec, aligned)
    return Launch(variant, programs, scalars)


def _cover(matrices: Matrices, config: KernelConfig, tile: Tile, **options: Any) -> tuple[Spec, int, Shape]:
    """Lay tiles over every block, padding included. Returns the spec, the number of programs and the shape."""
    rows, padded = matrices.rows, matrices.columns + matrices.padding
    block_rows, block_cols = config.block[0] or rows, config.block[1] or padded
    grid = ceil_div(rows, block_rows), ceil_div(padded, block_cols)
    if matrices.swizzled:
        grid = swizzled_shape(*grid)
    shape = Shape(
        rows,
        matrices.columns,
        matrices.columns if matrices.row_stride is None else matrices.row_stride,
        padded,
        config.codes.row_bytes(padded),
        *grid,
        *(matrices.scale_strides or (grid[0] * grid[1], grid[1], 1)),
        tiles_down=ceil_div(grid[0], tile.down),
        tiles_across=ceil_div(grid[1], tile.across),
        steps_down=ceil_div(min(block_rows, rows), tile.height),
        steps_across=ceil_div(min(block_cols, padded), tile.width),
    )
    options |= {"swizzled": matrices.swizzled, "transposed": matrices.transposed, "batched": matrices.batches > 1}
    spec = Spec(tile, matrices.dtype, config, **options)
    return spec, matrices.batches * shape.tiles_down * shape.tiles_across, shape


@_cached
def quantize(
    matrices: Matrices, config: KernelConfig, factors: Factors | None, measure: bool = False, pdl: bool = False
) -> Launch:
    """Pointers: values, codes, scales, then, where they apply, the amaxes, the importance and [programs, 4] sums.

    With `measure`, a whole tensor's amax is one number; otherwise it is the results of the `amax` launch.
    With no `factors`, the pointer to the amaxes gives one amax, the multiplier and the divisor.
    """
    given, in_memory = 0, factors is None
    if config.block == (WHOLE, WHOLE):  # with the amax known, any cut of the contiguous values will do
        given = 1 if measure or in_memory else AMAX_PROGRAMS
        count = matrices.batches * matrices.rows * matrices.columns
        matrices = Matrices(matrices.dtype, 1, count, aligned=matrices.aligned)
        config = config._replace(block=(1, min(_FAST)))
    block_rows, block_cols = config.block
    if block_cols == WHOLE:
        tile = _ANY_ROW if measure else _tile_for(matrices, block_rows, matrices.columns, measure)
    else:
        tile = _tile_for(matrices, block_rows, block_cols, measure)
    spec, programs, shape = _cover(
        matrices, config, tile, measure=measure, amaxes=given, loads_factors=in_memory, pdl=pdl
    )
    scales = "fp32" if config.scales == F32 else "u8"
    pointers = (_POINTEES[matrices.dtype.name], "u8", scales, "fp32", "fp32", "fp64")
    return _launch("quantize", pointers, spec, programs, matrices.aligned, shape, factors or Factors())


@_cached
def quantize_fp4(matrices: Matrices, config: KernelConfig, divides: bool = False, from_amaxes: bool = False) -> Launch:
    """Pointers: values, codes, scales, and, for NVFP4, the given global scale and a place for the one that is used.

    With `from_amaxes`, the results of the `amax` launch stand in for the given one.
    """
    width = config.block[1]
    blocks_each = _FP4_BLOCKS_EACH[width] if _warps_for(matrices, *config.block) is _FAST else 1
    blocks = 32 * _FP4_WARPS * blocks_each
    across = _fit_across(_FP4_SWIZZLED_ACROSS if matrices.swizzled else _FP4_ACROSS, ceil_div(matrices.columns, width))
    tile = Tile(blocks // across, across, 1, width, _FP4_WARPS)
    amaxes = AMAX_PROGRAMS if from_amaxes else 0
    spec, programs, shape = _cover(matrices, config, tile, amaxes=amaxes, divides=divides, pdl=True)
    pointers = (_POINTEES[matrices.dtype.name], "u8", "u8", "fp32", "fp32")
    return _launch("quantize_fp4", pointers, spec, programs, matrices.aligned, shape)


def _runs_for(matrices: Matrices, config: KernelConfig, measure: bool) -> Tile:
    """A tile of runs: neighbours in a row that share a scale, and are at most what a thread stores at once."""
    if matrices.transposed:
        return _TRANSPOSING
    widest = ALIGNMENT * 8 // matrices.dtype.bits
    width = gcd(config.block[1], widest)
    if measure:  # one variant for all of a model's shapes
        return Tile(8, 256 // width, 1, width, 8)
    table = _warps_for(matrices, 1, ALIGNMENT) if width == widest else _LEAN
    # Small tiles write fastest. NVFP4 does more work on each scale, and gains from rows that share their offsets.
    if table is _FAST and config.scales != E4M3:
        table = _SMALL
    size, warps = min(table.items())
    columns = min(size, _RUN)
    while columns > width and -matrices.columns % columns > matrices.columns // 8:  # too much would hang over
        columns //= 2
    return Tile(size // columns, columns // width, 1, width, warps)


@_cached
def dequantize(
    matrices: Matrices, config: KernelConfig, measure: bool = False, divides: bool = False, pdl: bool = False
) -> Launch:
    """Pointers: values, codes, scales, the global scale of E4M3 scales, and, to `measure`, [programs, 4] sums."""
    tile = _runs_for(matrices, config, measure)
    spec, _, shape = _cover(matrices, config, tile, measure=measure, divides=divides, pdl=pdl)
    down, across = ceil_div(matrices.rows, tile.down), ceil_div(matrices.columns, tile.across * tile.width)
    shape = shape._replace(tiles_down=down, tiles_across=across)  # of runs, not of blocks
    pointers = (_POINTEES[matrices.dtype.name], "u8", _POINTEES.get(config.scales.name, "u8"), "fp32", "fp64")
    return _launch("dequantize", pointers, spec, matrices.batches * down * across, matrices.aligned, shape)


@_cached
def amax(dtype: DType, count: int, aligned: bool = True, pdl: bool = False) -> Launch:
    """Pointers: values, and one fp32 for each program, of which there are AMAX_PROGRAMS."""
    spec = Spec(_AMAX, dtype, pdl=pdl)
    return _launch("amax", (_POINTEES[dtype.name], "fp32"), spec, AMAX_PROGRAMS, aligned, Flat(count))


@_cached
def columns(matrices: Matrices, config: KernelConfig, multiprocessors: int, pdl: bool = False) -> tuple[Launch, int]:
    """Pointers: contiguous values, codes, scales, and as many zeroed int32 as the second result says."""
    aligned = matrices.aligned and matrices.rows % ALIGNMENT == 0 and matrices.columns % ALIGNMENT == 0
    tile = _STRIP if aligned else _LEAN_STRIP
    tile = tile._replace(width=tile.width * 16 // matrices.dtype.bits)  # a row is one cache line
    tiles_down, strips_across = ceil_div(matrices.rows, tile.height), ceil_div(matrices.columns, tile.width)
    strips = matrices.batches * strips_across
    held = tiles_down <= 2 * multiprocessors  # each can run two programs, however many registers they use
    programs_down = tiles_down if held else 2 * tiles_down
    sizes = Strips(matrices.rows, matrices.columns, tiles_down, programs_down, strips_across)
    spec = Spec(tile, matrices.dtype, config, batched=matrices.batches > 1, pdl=pdl)
    pointers = (_POINTEES[matrices.dtype.name], "u8", "fp32", "i32")
    return _launch("columns", pointers, spec, strips * programs_down, aligned, sizes), strips * 3 * tile.width


@_cached
def feedback(config: KernelConfig, group: int, batches: int, rows: int, columns: int, groups: range) -> Launch:
    """Pointers: the fields of the GPTQ solver's workspace.

    A program takes `down` rows under `height` candidate scales each, in groups of `width` and panels of `across`.
    """
    candidates = _next_power_of_two(config.search_range.size) if config.block == (1, group) else 1
    warps = 1 if candidates == 1 else max(_FEEDBACK_WARPS, candidates // 16)
    tile = Tile(down=32 * warps // candidates, across=_PANELS[group], height=candidates, width=group, warps=warps)
    tiles_down = ceil_div(rows, tile.down)
    sizes = Groups(rows, columns, groups.start * group, groups.stop * group, tiles_down)
    pointers = ("fp32", "fp32", "u8", "fp32" if config.scales == F32 else "u8", "fp32", "fp32", "fp32", "fp32")
    return _launch("feedback", pointers, Spec(tile, config=config), batches * tiles_down, True, sizes)


@_cached
def page_table(batches: int, pages: Pages, index_bits: tuple[int, ...]) -> Launch:
    """Pointers: the table, the start of each row's output, and the output."""
    return _launch("page_table", tuple(f"i{bits}" for bits in index_bits), Spec(_PAGES), batches, False, pages)


@_cached
def swizzle(rows: int, columns: int, unswizzles: bool) -> Launch:
    """Pointers: contiguous one-byte scales, and the same in tiles."""
    matrices, config = Matrices(E8M0, rows, columns, swizzled=True), KernelConfig(E8M0, (1, 1))
    spec, programs, shape = _cover(matrices, config, _SWIZZLE, unswizzles=unswizzles, pdl=True)
    return _launch("swizzle", ("u8", "u8"), spec, programs, False, shape)
