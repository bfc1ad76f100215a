"""Choosing the tile that each program takes. The sizes come from sweeps on an H100 and an H200, not from autotuning."""

from math import gcd
from typing import NamedTuple

from fp8q._dtypes import E4M3, DType
from fp8q._kernels.config import KernelConfig
from fp8q._kernels.cuda.launch import ALIGNMENT, Tile
from fp8q._schemes import WHOLE

# Warps for each size of tile. A program takes several blocks that are smaller, and loops over one that is larger.
_FAST = {4096: 4, 8192: 4, 16384: 8, 32768: 16}
_SMALL = {1024: 2}  # spreads a few rows over more of the GPU
_LEAN = {2048: 8}  # error sums, a search or unaligned addresses need several registers for each element
_MOST_SMALL = 1 << 21  # elements in the whole input
_MOST_IN_REGISTERS = 16384
_TILE_COLUMNS = 1024  # that a tile covers before it takes another row
FLAT_BLOCK = (1, min(_FAST))  # cuts up a tensor that has only one scale

# One variant for rows of any width. A checkpoint run is limited by the bus and the compiler, not by the kernel.
_ANY_ROW = Tile(1, 1, 1, 1024, 4, looped=True)
_TRANSPOSING = Tile(32, 1, 1, 256, 8)
_STRIP = Tile(1, 1, 256, 64, 4, registers=96)  # five programs to a multiprocessor
_LEAN_STRIP = Tile(1, 1, 128, 64, 4)
AMAX = Tile(1, 1, 1, 8192, 8)
PAGE_TABLE = Tile(1, 1, 1, 2048, 8)
SWIZZLE = Tile(128, 8, 1, 1, 4)

_FP4_WARPS = 4
_FP4_BLOCKS_EACH = {16: 4, 32: 1}  # for a thread, by the block's width; with a small or unaligned input, always one
_FP4_ACROSS, _FP4_SWIZZLED_ACROSS = 32, 8

_FEEDBACK_WARPS = 4
# The width of a panel, by the size of the group. With 8, groups of 128 are 6% faster but compile three times as long.
_PANELS = {16: 16, 32: 16, 64: 8, 128: 16}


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
    """Halve a tile's count of blocks or columns until little of the last tile hangs over the row's end."""
    while -in_a_row % across > in_a_row // 8:
        across //= 2
    return across


def for_quantize(matrices: Matrices, config: KernelConfig, measure: bool) -> Tile:
    """With `measure` the tile depends on the block alone, so that a model's shapes share a variant."""
    if measure and config.block[1] == WHOLE:
        return _ANY_ROW
    block_rows, block_cols = config.block[0], config.block[1] or matrices.columns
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
    columns = _TILE_COLUMNS // 2 if taller else _TILE_COLUMNS
    across = min(max(columns // block_cols, 1), blocks)
    if not measure:
        across = _fit_across(across, in_a_row)
    return Tile(blocks // across, across, block_rows, block_cols, warps[size], reread=reread)


def for_quantize_fp4(matrices: Matrices, config: KernelConfig) -> Tile:
    width = config.block[1]
    blocks_each = _FP4_BLOCKS_EACH[width] if _warps_for(matrices, *config.block) is _FAST else 1
    blocks = 32 * _FP4_WARPS * blocks_each
    across = _fit_across(_FP4_SWIZZLED_ACROSS if matrices.swizzled else _FP4_ACROSS, ceil_div(matrices.columns, width))
    return Tile(blocks // across, across, 1, width, _FP4_WARPS)


def for_dequantize(matrices: Matrices, config: KernelConfig, measure: bool) -> Tile:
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
    columns = max(_fit_across(min(size, _TILE_COLUMNS), matrices.columns), width)
    return Tile(size // columns, columns // width, 1, width, warps)


def for_columns(dtype: DType, aligned: bool) -> Tile:
    tile = _STRIP if aligned else _LEAN_STRIP
    return tile._replace(width=tile.width * 16 // dtype.bits)  # a row is one cache line


def for_feedback(config: KernelConfig, group: int) -> Tile:
    """A program takes `down` rows under `height` candidate scales each, in groups of `width` and panels of `across`."""
    candidates = _next_power_of_two(config.search_range.size) if config.block == (1, group) else 1
    warps = 1 if candidates == 1 else max(_FEEDBACK_WARPS, candidates // 16)
    return Tile(down=32 * warps // candidates, across=_PANELS[group], height=candidates, width=group, warps=warps)
