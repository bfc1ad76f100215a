"""One scale for each column, with the codes written transposed.

A column's amax needs all of its rows before any code can be made. So each program finds the maxima of one tile, and
then makes the codes of the tile `lag` places earlier, whose strip is by now complete and still in the L2 cache.
A program only ever waits for programs with lower ids, which the GPU starts first.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp8q._kernels.cuda.launch import Factors, Spec, Strips
from fp8q._kernels.cuda.programs.codec import SIGNLESS, as_bits, as_floats, encode, is_finite, larger
from fp8q._kernels.cuda.programs.scales import absmax_scale, reciprocal, stored_scale
from fp8q._kernels.cuda.programs.tiles import await_inputs


class Place(NamedTuple):
    """Where a tile lies."""

    value_offsets: tl.tensor
    code_offsets: tl.tensor
    inside: tl.tensor
    scale_offsets: tl.tensor
    keeps_scale: tl.tensor
    maxima: tl.tensor  # pointers to the bits of its strip's maxima
    arrivals: tl.tensor  # a pointer to the count of tiles that have added to them


@triton.jit
def _locate(tile: tl.tensor, board: tl.tensor, strips: Strips, spec: Spec) -> Place:
    strip, down = tile // strips.tiles_down.to(tl.uint32), tile % strips.tiles_down.to(tl.uint32)
    batch, across = strip // strips.strips_across.to(tl.uint32), strip % strips.strips_across.to(tl.uint32)
    lane = tl.arange(0, spec.tile.wide)[None, :]
    row = down.to(tl.int64) * spec.tile.high + tl.arange(0, spec.tile.high)[:, None]
    column = across.to(tl.int64) * spec.tile.wide + lane
    line = batch.to(tl.int64) * strips.columns + column
    record = board + strip.to(tl.int64) * 2 * spec.tile.wide
    return Place(
        (batch.to(tl.int64) * strips.rows + row) * strips.columns + column,
        line * strips.rows + row,
        (row < strips.rows) & (column < strips.columns),
        line,
        (down == 0) & (column < strips.columns),
        record + lane,
        record + spec.tile.wide,
    )


@triton.jit
def _add_maxima(values: tl.tensor, place: Place) -> None:
    sizes = tl.abs(tl.load(values + place.value_offsets, place.inside, 0.0).to(tl.float32))
    tl.atomic_max(place.maxima, as_bits(tl.reduce(sizes, 0, larger, keep_dims=True)) & SIGNLESS, sem="relaxed")
    tl.debug_barrier()
    tl.atomic_add(place.arrivals, 1, sem="release")


@triton.jit
def columns(
    values: tl.tensor, codes: tl.tensor, scales: tl.tensor, board: tl.tensor, strips: Strips, spec: Spec
) -> None:
    tile = tl.program_id(0).to(tl.uint32)
    await_inputs(spec)
    if tile < strips.tiles:
        _add_maxima(values, _locate(tile, board, strips, spec))
    if tile >= strips.lag:
        place = _locate(tile - strips.lag.to(tl.uint32), board, strips, spec)
        x = tl.load(values + place.value_offsets, place.inside, 0.0, eviction_policy="evict_first")
        while tl.atomic_add(place.arrivals, 0, sem="acquire") < strips.tiles_down:
            pass
        amax = as_floats(tl.load(place.maxima, cache_modifier=".cg"))
        finite, scale = is_finite(amax), absmax_scale(amax, Factors(0.0, 1.0, 1.0), spec.recipe)
        scaled = tl.where(finite, x.to(tl.float32) * reciprocal(scale, spec.recipe), 0.0)
        tl.store(codes + place.code_offsets, encode(scaled, spec.recipe.codes, spec.arch), place.inside)
        tl.store(scales + place.scale_offsets, stored_scale(scale, finite, spec.recipe), place.keeps_scale)
