"""One scale for each column, with the codes written transposed.

A column's amax needs all of its rows before any code can be made. So each program finds the maxima of one tile, and
then makes the codes of the tile `lag` places earlier, whose strip is by now complete and still in the L2 cache.
A program only ever waits for programs with lower ids, which the GPU starts first.
"""

import triton
import triton.language as tl

from fp8q._kernels.cuda.launch import Factors, Spec, Strips
from fp8q._kernels.cuda.programs.codec import SIGNLESS, as_bits, as_floats, encode, is_finite, larger
from fp8q._kernels.cuda.programs.scales import absmax_scale, reciprocal, stored_scale
from fp8q._kernels.cuda.programs.tiles import await_inputs


@triton.jit
def _locate(tile: tl.tensor, strips: Strips, spec: Spec) -> tuple[tl.tensor, ...]:
    """A tile's strip, batch, rows and columns."""
    strip, down = tile // strips.tiles_down.to(tl.int32), tile % strips.tiles_down.to(tl.int32)
    batch, across = strip // strips.strips_across.to(tl.int32), strip % strips.strips_across.to(tl.int32)
    row = down.to(tl.int64) * spec.tile.high + tl.arange(0, spec.tile.high)
    column = across.to(tl.int64) * spec.tile.wide + tl.arange(0, spec.tile.wide)
    return strip.to(tl.int64), batch.to(tl.int64), row[:, None], column[None, :]


@triton.jit
def _record(board: tl.tensor, strip: tl.tensor, spec: Spec) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a strip's maxima, as bits, and to the count of tiles that have added to them."""
    start = board + strip * 2 * spec.tile.wide
    return start + tl.arange(0, spec.tile.wide)[None, :], start + spec.tile.wide


@triton.jit
def columns(
    values: tl.tensor, codes: tl.tensor, scales: tl.tensor, board: tl.tensor, strips: Strips, spec: Spec
) -> None:
    await_inputs(spec)
    if tl.program_id(0) < strips.tiles:
        strip, batch, row, column = _locate(tl.program_id(0), strips, spec)
        maxima, arrivals = _record(board, strip, spec)
        inside = (row < strips.rows) & (column < strips.columns)
        x = tl.load(values + (batch * strips.rows + row) * strips.columns + column, inside, 0.0).to(tl.float32)
        tl.atomic_max(maxima, as_bits(tl.reduce(tl.abs(x), 0, larger, keep_dims=True)) & SIGNLESS, sem="relaxed")
        tl.debug_barrier()
        tl.atomic_add(arrivals, 1, sem="release")

    if tl.program_id(0) >= strips.lag:
        strip, batch, row, column = _locate(tl.program_id(0) - strips.lag.to(tl.int32), strips, spec)
        maxima, arrivals = _record(board, strip, spec)
        inside = (row < strips.rows) & (column < strips.columns)
        offsets = (batch * strips.rows + row) * strips.columns + column
        x = tl.load(values + offsets, inside, 0.0, eviction_policy="evict_first")
        while tl.atomic_add(arrivals, 0, sem="acquire") < strips.tiles_down:
            pass
        amax = as_floats(tl.load(maxima, cache_modifier=".cg"))
        finite, scale = is_finite(amax), absmax_scale(amax, Factors(0.0), spec.recipe)
        coded = encode(
            tl.where(finite, x.to(tl.float32) * reciprocal(scale, spec.recipe), 0.0), spec.recipe.codes, spec.arch
        )
        line = batch * strips.columns + column
        tl.store(codes + line * strips.rows + row, coded, inside)
        tl.store(scales + line, stored_scale(scale, finite, spec), (column < strips.columns) & (tl.min(row) == 0))
