"""Codes and scales back to values, which are either written or only measured against the originals.

A run is the neighbouring values that a thread stores at once: 16 bytes of them, or fewer if fewer share a scale. A tile
is a 2-D tensor with one run in each row. Each thread loads its runs' codes and scales itself, so threads exchange
nothing unless the values are transposed.
"""

import triton
import triton.language as tl

from fp8q._dtypes import DType
from fp8q._kernels.cuda.launch import Shape, Spec
from fp8q._kernels.cuda.programs.codec import decode
from fp8q._kernels.cuda.programs.error_sums import add_errors, store_sums, zero_sums
from fp8q._kernels.cuda.programs.nibbles import decode_pairs
from fp8q._kernels.cuda.programs.scales import loaded_scale
from fp8q._kernels.cuda.programs.tiles import (
    Blocks,
    Elements,
    await_inputs,
    divide,
    load_values,
    scale_offsets,
    value_offsets,
)
from fp8q._kernels.interface import MISMATCH_BY, MISMATCH_FROM

_MISMATCH_FROM, _MISMATCH_BY = tl.constexpr(MISMATCH_FROM), tl.constexpr(MISMATCH_BY)


@triton.jit
def _count_mismatches(
    original: tl.tensor, restored: tl.tensor, code: tl.tensor, scale: tl.tensor, qmax: float
) -> tl.tensor:
    before, after, error = tl.abs(original), tl.abs(restored), tl.abs(original - restored)
    far = (error > tl.maximum(before, after) * _MISMATCH_BY) & (error > tl.abs(scale) * _MISMATCH_FROM)
    clipped = (tl.abs(code) >= qmax) & (before >= after) & (after != 0)
    return tl.sum((far & ~clipped).to(tl.int32))


@triton.jit
def _saturate(x: tl.tensor, dtype: DType) -> tl.tensor:
    """Finite values are clamped to the type's range. The added term brings back Inf and NaN, and moves nothing else."""
    return x if dtype.bits == 32 else tl.fma(x, 2.0**-126, tl.clamp(x, -dtype.qmax, dtype.qmax))


@triton.jit
def _find_runs(shape: Shape, spec: Spec) -> Elements:
    """The first element of each of this program's runs."""
    tile: tl.constexpr = spec.tile
    index = tl.program_id(0).to(tl.uint32)
    batch = tl.zeros_like(index)
    if spec.batched:
        batch, index = divide(index, shape.tiles_down * shape.tiles_across)
    # Programs follow the order of the values in memory, because scattered writes cost more than scattered reads.
    if spec.transposed:
        across, down = divide(index, shape.tiles_down)
    else:
        down, across = divide(index, shape.tiles_across)
    run = tl.arange(0, tile.down * tile.across)[:, None]
    row = down.to(tl.int64) * tile.down + run // tile.across
    column = (across.to(tl.int64) * tile.across + run % tile.across) * tile.width
    # For transposed values the stride equals the count of rows, but only the stride is known to be aligned.
    return Elements(batch.to(tl.int64), row, column, row < (shape.value_stride if spec.transposed else shape.rows))


@triton.jit
def _load_codes(codes: tl.tensor, runs: Elements, shape: Shape, spec: Spec) -> tl.tensor:
    """The value of each code."""
    dtype: tl.constexpr = spec.config.codes
    in_a_byte: tl.constexpr = 8 // dtype.bits
    byte = runs.column // in_a_byte + tl.arange(0, spec.tile.width // in_a_byte)[None, :]
    inside = runs.owned & (byte < shape.code_stride)
    pointers = codes + (runs.batch * shape.rows + runs.row) * shape.code_stride + byte
    # The codes are read only once, yet an H200 is 1 to 2% faster when its cache evicts the written values first.
    coded = tl.load(pointers, inside, 0, eviction_policy="evict_last")
    return decode(coded, dtype, spec.arch) if in_a_byte == 1 else decode_pairs(coded, dtype, spec.arch)


@triton.jit
def _load_scales(scales: tl.tensor, global_scale: tl.tensor, runs: Elements, shape: Shape, spec: Spec) -> tl.tensor:
    """The fp32 number that multiplies each run's codes."""
    config: tl.constexpr = spec.config
    row = runs.row // config.block[0] if config.block[0] else tl.zeros_like(runs.row)
    column = runs.column // config.block[1] if config.block[1] else 0
    offsets = scale_offsets(Blocks(runs.batch, row, column), shape, spec)
    scale = tl.load(scales + offsets, runs.owned & (runs.column < shape.columns), 0)
    if config.scales.name == "F8_E4M3":
        scale = decode(scale, config.scales, spec.arch)
        scale = tl.div_rn(scale, tl.load(global_scale)) if spec.divides else scale * tl.load(global_scale)
    return loaded_scale(scale, config).to(tl.float32)


@triton.jit
def dequantize(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    global_scale: tl.tensor,
    sums: tl.tensor,
    shape: Shape,
    spec: Spec,
) -> None:
    runs = _find_runs(shape, spec)
    await_inputs(spec)
    code = _load_codes(codes, runs, shape, spec)
    scale = _load_scales(scales, global_scale, runs, shape, spec)
    restored = code * scale

    elements = Elements(runs.batch, runs.row, runs.column + tl.arange(0, spec.tile.width)[None, :], runs.owned)
    inside = elements.owned & (elements.column < shape.columns)
    if spec.measure:
        original = load_values(values, elements, shape, spec).to(tl.float32)
        restored = tl.where(inside, restored, 0.0)
        mismatches = _count_mismatches(original, restored, code, scale, spec.config.codes.qmax)
        store_sums(sums, add_errors(zero_sums(scale), original, restored), mismatches)
    else:
        tl.store(values + value_offsets(elements, shape, spec), _saturate(restored, spec.values), inside)
