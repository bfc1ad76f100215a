"""From a problem's sizes to a launch. There is a function for each kernel, and its docstring lists the pointers."""

from functools import lru_cache
from typing import Any

from fp8q._dtypes import E8M0, F32, DType
from fp8q._kernels.config import KernelConfig, swizzled_shape
from fp8q._kernels.cuda import tiling
from fp8q._kernels.cuda.launch import (
    ALIGNMENT,
    SCRATCH_WORDS,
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
from fp8q._kernels.cuda.tiling import Matrices, ceil_div
from fp8q._schemes import WHOLE

AMAX_PROGRAMS = 512
FEEDBACK_COLUMNS = 128  # that one launch of the GPTQ solver rounds

_POINTEES = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}

_cached = lru_cache(maxsize=1024)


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
    amaxes, in_memory = 0, factors is None
    if config.block == (WHOLE, WHOLE):  # with the amax known, any cut of the contiguous values will do
        amaxes = 1 if measure or in_memory else AMAX_PROGRAMS
        count = matrices.batches * matrices.rows * matrices.columns
        matrices = Matrices(matrices.dtype, 1, count, aligned=matrices.aligned)
        config = config._replace(block=tiling.FLAT_BLOCK)
    tile = tiling.for_quantize(matrices, config, measure)
    spec, programs, shape = _cover(
        matrices, config, tile, measure=measure, amaxes=amaxes, loads_factors=in_memory, pdl=pdl
    )
    scales = "fp32" if config.scales == F32 else "u8"
    pointers = (_POINTEES[matrices.dtype.name], "u8", scales, "fp32", "fp32", "fp64")
    return _launch("quantize", pointers, spec, programs, matrices.aligned, shape, factors or Factors())


@_cached
def quantize_fp4(matrices: Matrices, config: KernelConfig, divides: bool = False, from_amaxes: bool = False) -> Launch:
    """Pointers: values, codes, scales, and, for NVFP4, the given global scale and a place for the one that is used.

    With `from_amaxes`, the results of the `amax` launch stand in for the given one.
    """
    tile = tiling.for_quantize_fp4(matrices, config)
    amaxes = AMAX_PROGRAMS if from_amaxes else 0
    spec, programs, shape = _cover(matrices, config, tile, amaxes=amaxes, divides=divides, pdl=True)
    pointers = (_POINTEES[matrices.dtype.name], "u8", "u8", "fp32", "fp32")
    return _launch("quantize_fp4", pointers, spec, programs, matrices.aligned, shape)


@_cached
def dequantize(
    matrices: Matrices, config: KernelConfig, measure: bool = False, divides: bool = False, pdl: bool = False
) -> Launch:
    """Pointers: values, codes, scales, the global scale of E4M3 scales, and, to `measure`, [programs, 4] sums."""
    tile = tiling.for_dequantize(matrices, config, measure)
    spec, _, shape = _cover(matrices, config, tile, measure=measure, divides=divides, pdl=pdl)
    down, across = ceil_div(matrices.rows, tile.down), ceil_div(matrices.columns, tile.across * tile.width)
    shape = shape._replace(tiles_down=down, tiles_across=across)  # of runs, not of blocks
    pointers = (_POINTEES[matrices.dtype.name], "u8", _POINTEES.get(config.scales.name, "u8"), "fp32", "fp64")
    return _launch("dequantize", pointers, spec, matrices.batches * down * across, matrices.aligned, shape)


@_cached
def amax(dtype: DType, count: int, aligned: bool = True, pdl: bool = False) -> Launch:
    """Pointers: values, and one fp32 for each program, of which there are AMAX_PROGRAMS."""
    spec = Spec(tiling.AMAX, dtype, pdl=pdl)
    return _launch("amax", (_POINTEES[dtype.name], "fp32"), spec, AMAX_PROGRAMS, aligned, Flat(count))


@_cached
def columns(matrices: Matrices, config: KernelConfig, multiprocessors: int, pdl: bool = False) -> tuple[Launch, int]:
    """Pointers: contiguous values, codes, scales, and as many zeroed int32 as the second result says."""
    aligned = matrices.aligned and matrices.rows % ALIGNMENT == 0 and matrices.columns % ALIGNMENT == 0
    tile = tiling.for_columns(matrices.dtype, aligned)
    tiles_down, strips_across = ceil_div(matrices.rows, tile.height), ceil_div(matrices.columns, tile.width)
    strips = matrices.batches * strips_across
    # A multiprocessor can run two programs at once, however many registers they use.
    strip_runs_at_once = tiles_down <= 2 * multiprocessors
    programs_down = tiles_down if strip_runs_at_once else 2 * tiles_down
    sizes = Strips(matrices.rows, matrices.columns, tiles_down, programs_down, strips_across)
    spec = Spec(tile, matrices.dtype, config, batched=matrices.batches > 1, pdl=pdl)
    pointers = (_POINTEES[matrices.dtype.name], "u8", "fp32", "i32")
    scratch = strips * tile.width * SCRATCH_WORDS
    return _launch("columns", pointers, spec, strips * programs_down, aligned, sizes), scratch


@_cached
def feedback(config: KernelConfig, group: int, batches: int, rows: int, columns: int, groups: range) -> Launch:
    """Pointers: the fields of the GPTQ solver's workspace."""
    tile = tiling.for_feedback(config, group)
    tiles_down = ceil_div(rows, tile.down)
    sizes = Groups(rows, columns, groups.start * group, groups.stop * group, tiles_down)
    pointers = ("fp32", "fp32", "u8", "fp32" if config.scales == F32 else "u8", "fp32", "fp32", "fp32", "fp32")
    return _launch("feedback", pointers, Spec(tile, config=config), batches * tiles_down, True, sizes)


@_cached
def page_table(batches: int, pages: Pages, index_bits: tuple[int, ...]) -> Launch:
    """Pointers: the table, the start of each row's output, and the output."""
    pointers = tuple(f"i{bits}" for bits in index_bits)
    return _launch("page_table", pointers, Spec(tiling.PAGE_TABLE), batches, False, pages)


@_cached
def swizzle(rows: int, columns: int, unswizzles: bool) -> Launch:
    """Pointers: contiguous one-byte scales, and the same in tiles."""
    matrices, config = Matrices(E8M0, rows, columns, swizzled=True), KernelConfig(E8M0, (1, 1))
    spec, programs, shape = _cover(matrices, config, tiling.SWIZZLE, unswizzles=unswizzles, pdl=True)
    return _launch("swizzle", ("u8", "u8"), spec, programs, False, shape)
