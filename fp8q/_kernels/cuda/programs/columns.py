"""One scale for each column, with int8 codes written transposed.

A column's amax needs all of its rows before any code can be made. So each program finds the amaxes of one tile, and
makes the codes of the tile `lag` places earlier, whose strip is by now complete and still in the L2 cache.
The program with a strip's last tile turns its amaxes into scales.

A program only ever waits for programs with lower ids. That assumes that the GPU starts programs in order of id, which
CUDA does not promise; in another order the waiting programs could fill the GPU and never finish. Taking tile numbers
from an atomic counter would remove the assumption, but on an H100 it costs up to 5% on large inputs and 14% on small.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp8q._kernels.cuda.launch import Factors, Spec, Strips
from fp8q._kernels.cuda.programs.codec import SIGNLESS, as_bits, as_floats, is_finite, larger, round_to_int8
from fp8q._kernels.cuda.programs.scales import absmax_scale, reciprocal, stored_scale
from fp8q._kernels.cuda.programs.tiles import await_inputs, divide


class Place(NamedTuple):
    """Where a tile starts, and which of its elements exist."""

    batch: tl.tensor
    row: tl.tensor
    column: tl.tensor
    has_row: tl.tensor
    has_column: tl.tensor
    record: tl.tensor  # its strip's part of the scratch array: amaxes, reciprocals, and a count of signals


@triton.jit
def _locate(tile: tl.tensor, scratch: tl.tensor, strips: Strips, spec: Spec) -> Place:
    height: tl.constexpr = spec.tile.height
    width: tl.constexpr = spec.tile.width
    strip, down = divide(tile, strips.tiles_down)
    batch, across = tl.zeros_like(strip), strip
    if spec.batched:
        batch, across = divide(strip, strips.strips_across)
    rows_left = tl.where(tile < strips.tiles, strips.rows - down * height, 0).to(tl.int32)
    has_row = tl.arange(0, height)[:, None] < rows_left
    has_column = tl.arange(0, width)[None, :] < (strips.columns - across * width).to(tl.int32)
    record = scratch + strip.to(tl.int64) * 3 * width
    return Place(batch.to(tl.int64), down * height, across * width, has_row, has_column, record)


@triton.jit
def _offsets(count: tl.constexpr, stride: tl.tensor) -> tl.tensor:
    """Multiples of `stride`. The casts tell the compiler that both factors fit 32 bits, which is one instruction."""
    return tl.arange(0, count).to(tl.uint32).to(tl.int64) * stride.to(tl.uint32).to(tl.int64)


@triton.jit
def _load(values: tl.tensor, place: Place, strips: Strips, spec: Spec, eviction: tl.constexpr) -> tl.tensor:
    corner = values + (place.batch * strips.rows + place.row) * strips.columns + place.column
    pointers = corner + tl.arange(0, spec.tile.width)[None, :] + _offsets(spec.tile.height, strips.columns)[:, None]
    return tl.load(pointers, place.has_row & place.has_column, 0.0, eviction_policy=eviction)


@triton.jit
def _signal(place: Place, spec: Spec) -> None:
    tl.debug_barrier()
    tl.atomic_add(place.record + 2 * spec.tile.width, 1, sem="release")


@triton.jit
def _await_signals(place: Place, count: tl.tensor, spec: Spec) -> None:
    while tl.atomic_add(place.record + 2 * spec.tile.width, 0, sem="acquire") < count:
        pass


@triton.jit
def _add_amaxes(x: tl.tensor, place: Place, spec: Spec) -> None:
    amaxes = as_bits(tl.reduce(tl.abs(x.to(tl.float32)), 0, larger)) & SIGNLESS
    tl.atomic_max(place.record + tl.arange(0, spec.tile.width), amaxes, sem="relaxed")
    _signal(place, spec)


@triton.jit
def _make_scales(scales: tl.tensor, place: Place, strips: Strips, spec: Spec) -> None:
    lanes = tl.arange(0, spec.tile.width)[None, :]
    _await_signals(place, strips.tiles_down, spec)
    amax = as_floats(tl.load(place.record + lanes, cache_modifier=".cg"))
    finite, scale = is_finite(amax), absmax_scale(amax, Factors(0.0, 1.0, 1.0), spec.config)
    tl.store(place.record + spec.tile.width + lanes, tl.where(finite, as_bits(reciprocal(scale, spec.config)), 0))
    _signal(place, spec)
    scales += place.batch * strips.columns + place.column
    tl.store(scales + lanes, stored_scale(scale, finite, spec.config), place.has_column)


@triton.jit
def _write_codes(x: tl.tensor, codes: tl.tensor, place: Place, strips: Strips, spec: Spec) -> None:
    _await_signals(place, strips.tiles_down + 1, spec)
    bits = tl.load(place.record + spec.tile.width + tl.arange(0, spec.tile.width)[None, :], cache_modifier=".cg")
    corner = codes + (place.batch * strips.columns + place.column) * strips.rows + place.row
    pointers = corner + tl.arange(0, spec.tile.height)[:, None] + _offsets(spec.tile.width, strips.rows)[None, :]
    coded = round_to_int8(x.to(tl.float32) * as_floats(bits), spec.arch)
    tl.store(pointers, coded, place.has_row & place.has_column, eviction_policy="evict_first")


@triton.jit
def columns(
    values: tl.tensor, codes: tl.tensor, scales: tl.tensor, scratch: tl.tensor, strips: Strips, spec: Spec
) -> None:
    tile = tl.program_id(0).to(tl.uint32)
    ahead = _locate(tile, scratch, strips, spec)
    # For the first programs this wraps around to a tile beyond the end, which has no rows.
    behind = _locate(tile - tl.cast(strips.lag, tl.uint32), scratch, strips, spec)
    await_inputs(spec)
    fresh = _load(values, ahead, strips, spec, "")
    cached = _load(values, behind, strips, spec, "evict_first")
    if tile < strips.tiles:
        _add_amaxes(fresh, ahead, spec)
        if ahead.row + spec.tile.height >= strips.rows:
            _make_scales(scales, ahead, strips, spec)
    if tile >= strips.lag:
        _write_codes(cached, codes, behind, strips, spec)
