"""The quantizing kernel: values in, codes and scales out, for any `KernelConfig`."""

import triton
import triton.language as tl

from fp8q._kernels.cuda.launch import Factors, Shape, Spec
from fp8q._kernels.cuda.programs.codec import encode, is_finite, larger, nearest_magnitude
from fp8q._kernels.cuda.programs.error_sums import add_errors, store_sums, zero_sums
from fp8q._kernels.cuda.programs.scales import absmax_scale, code_limit, effective, reciprocal, stored_scale
from fp8q._kernels.cuda.programs.search import Searched, search
from fp8q._kernels.cuda.programs.tiles import (
    Blocks,
    Elements,
    await_inputs,
    code_offsets,
    count_steps,
    find_blocks,
    find_elements,
    have_scales,
    load_values,
    scale_offsets,
)


@triton.jit
def _find_amaxes(values: tl.tensor, blocks: Blocks, shape: Shape, spec: Spec) -> tl.tensor:
    """Each block's amax. Magnitudes keep the values' own type, so that 16-bit ones stay two to a register."""
    magnitudes = tl.abs(load_values(values, find_elements(blocks, 0, shape, spec), shape, spec))
    for step in range(1, count_steps(shape, spec)):
        x = load_values(values, find_elements(blocks, step, shape, spec), shape, spec)
        magnitudes = larger(magnitudes, tl.abs(x)).to(x.dtype)
    return tl.reduce(magnitudes.to(tl.float32), 1, larger, keep_dims=True)


@triton.jit
def _pairs(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def _store_codes(codes: tl.tensor, coded: tl.tensor, elements: Elements, shape: Shape, spec: Spec) -> None:
    offsets, inside = code_offsets(elements, shape, spec), elements.owned & (elements.column < shape.padded_columns)
    if spec.config.codes.bits == 4:
        even, odd = _pairs(coded)
        coded = odd << 4 | even
        offsets, inside = _pairs(offsets)[0], _pairs(inside)[0]
    tl.store(codes + offsets, coded, inside)


@triton.jit
def quantize(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    amaxes: tl.tensor,
    importance: tl.tensor,
    sums: tl.tensor,
    shape: Shape,
    factors: Factors,
    spec: Spec,
) -> None:
    """Find each block's amax and scale, then its codes. If a tile has one step, the compiler loads it only once."""
    config: tl.constexpr = spec.config
    blocks = find_blocks(shape, spec)
    await_inputs(spec)
    if spec.loads_factors:
        factors = Factors(factors.eps, tl.load(amaxes + 1), tl.load(amaxes + 2))
    if spec.amaxes:
        amax = tl.broadcast_to(tl.reduce(tl.load(amaxes + tl.arange(0, spec.amaxes)), 0, larger), blocks.row.shape)
        keeps_scale = (blocks.row == 0) & (blocks.column == 0)
    else:
        amax = _find_amaxes(values, blocks, shape, spec)
        keeps_scale = have_scales(blocks, shape)
    finite = is_finite(amax)
    held = absmax_scale(amax, factors, config)
    if config.search_range.first < config.search_range.last:
        held = search(Searched(values, importance, blocks, shape), held, factors, spec)

    scale = effective(held, factors, config)
    inverse = reciprocal(scale, config)
    errors = zero_sums(scale)
    for step in range(count_steps(shape, spec)):
        elements = find_elements(blocks, step, shape, spec)
        x = load_values(values, elements, shape, spec, last_use=spec.tile.reread).to(tl.float32)
        scaled = tl.where(finite, x * inverse, 0.0)
        if config.ceiling < float("inf"):
            limit = code_limit(scale, config)
            scaled = tl.clamp(scaled, -limit, limit)
        _store_codes(codes, encode(scaled, config.codes, spec.arch), elements, shape, spec)
        if spec.measure:
            magnitude = nearest_magnitude(scaled, -config.codes.qmin, config.codes)
            errors = add_errors(errors, tl.abs(x), magnitude * scale)
    tl.store(scales + scale_offsets(blocks, shape, spec), stored_scale(held, finite, config), keeps_scale)
    if spec.measure:
        store_sums(sums, errors, 0)
