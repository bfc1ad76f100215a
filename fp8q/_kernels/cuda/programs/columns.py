"""One scale for each column, with int8 codes written transposed, from one read of the values.

No code can be made until its column's amax is known, and a column is far taller than a tile. So the programs that
share a strip of columns wait for one another: each loads a tile, contributes its amaxes, and keeps the tile in
registers until the strip's scales are published. On an H100 the registers hold 21 MB of tiles.

A strip may have more tiles than the GPU can run at once. Then it gets two programs for each tile, of which the first
only contributes. The second reads the tile again, from the L2 cache if the strip fits.

CUDA does not promise that all of a strip's programs run at the same time. So the wait is bounded, and a program that
gives up reads the whole strip itself. That is slow, but it makes the same codes, and the kernel cannot hang.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp8q._kernels.cuda.launch import SCRATCH_WORDS, Factors, Spec, Strips
from fp8q._kernels.cuda.programs.codec import SIGNLESS, as_bits, as_floats, is_finite, larger
from fp8q._kernels.cuda.programs.int8 import scale_to_int8
from fp8q._kernels.cuda.programs.scales import absmax_scale, reciprocal, stored_scale
from fp8q._kernels.cuda.programs.tiles import await_inputs, divide

_MOST_POLLS = tl.constexpr(1024)
_SCRATCH_WORDS = tl.constexpr(SCRATCH_WORDS)
_RUN = tl.constexpr(16)  # codes in one store


class Place(NamedTuple):
    """Where a tile starts, and its strip's part of the scratch array."""

    batch: tl.tensor
    row: tl.tensor
    column: tl.tensor
    tallies: tl.tensor  # for each column two int32: a count of tiles, and their amax
    published: tl.tensor  # for each column zero, and later the inverted bits of 1 / scale, which are negative


@triton.jit
def _locate(strip: tl.tensor, down: tl.tensor, scratch: tl.tensor, strips: Strips, spec: Spec) -> Place:
    width: tl.constexpr = spec.tile.width
    batch, across = tl.zeros_like(strip), strip
    if spec.batched:
        batch, across = divide(strip, strips.strips_across)
    tallies = scratch + strip.to(tl.int64) * _SCRATCH_WORDS * width
    return Place(batch.to(tl.int64), down * spec.tile.height, across * width, tallies, tallies + 2 * width)


@triton.jit
def _offsets(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """The casts tell the compiler that both factors fit 32 bits, which makes the product one instruction."""
    return index.to(tl.uint32).to(tl.int64) * stride.to(tl.uint32).to(tl.int64)


@triton.jit
def _exists(row: tl.tensor, column: tl.tensor, place: Place, strips: Strips) -> tl.tensor:
    return (row < (strips.rows - place.row).to(tl.int32)) & (column < (strips.columns - place.column).to(tl.int32))


@triton.jit
def _load(values: tl.tensor, place: Place, height: tl.constexpr, strips: Strips, spec: Spec) -> tl.tensor:
    """Rows in the order 0, 16, 32, … 1, 17, 33, … Triton deals them to the threads in turn, so each gets a run of 16.

    Most of the transposition then happens within a thread, and shared memory moves whole runs instead of bytes.
    """
    runs: tl.constexpr = height // _RUN
    index, column = tl.arange(0, height)[:, None], tl.arange(0, spec.tile.width)[None, :]
    row = index % runs * _RUN + index // runs
    corner = values + (place.batch * strips.rows + place.row) * strips.columns + place.column
    return tl.load(corner + column + _offsets(row, strips.columns), _exists(row, column, place, strips), 0.0)


@triton.jit
def _store(codes: tl.tensor, coded: tl.tensor, place: Place, strips: Strips, spec: Spec) -> None:
    """Store the transpose of a tile whose rows are in the order of `_load`."""
    height: tl.constexpr = spec.tile.height
    width: tl.constexpr = spec.tile.width
    row, column = tl.arange(0, height)[None, :], tl.arange(0, width)[:, None]
    corner = codes + (place.batch * strips.columns + place.column) * strips.rows + place.row
    transposed = coded.reshape(_RUN, height // _RUN, width).permute(2, 1, 0).reshape(width, height)
    tl.store(corner + row + _offsets(column, strips.rows), transposed, _exists(row, column, place, strips))


@triton.jit
def _amax_bits(x: tl.tensor) -> tl.tensor:
    """As integers these have the order of the magnitudes, with NaN on top."""
    return as_bits(tl.reduce(tl.abs(x.to(tl.float32)), 0, larger)) & SIGNLESS


@triton.jit
def _make_scales(amax_bits: tl.tensor, spec: Spec) -> tuple[tl.tensor, tl.tensor]:
    """The scales to store, and their reciprocals."""
    amax = as_floats(amax_bits)
    finite, scale = is_finite(amax), absmax_scale(amax, Factors(0.0, 1.0, 1.0), spec.config)
    return stored_scale(scale, finite, spec.config), tl.where(finite, reciprocal(scale, spec.config), 0.0)


@triton.jit
def _contribute(x: tl.tensor, scales: tl.tensor, place: Place, strips: Strips, spec: Spec) -> None:
    """Add a tile to its columns' tallies. Whoever completes a tally publishes that column's scale.

    A count and its amax share 64 bits, so the addition that counts a tile also returns the amax of those counted.
    That needs no fence, and PTX keeps overlapping atomics atomic even when their sizes differ.
    """
    column = tl.arange(0, spec.tile.width)
    tl.atomic_max(place.tallies + 2 * column + 1, _amax_bits(x), sem="relaxed")
    tl.debug_barrier()  # in case Triton gives a column's two atomics to different threads
    tally = tl.atomic_add(place.tallies.to(tl.pointer_type(tl.int64)) + column, 1, sem="relaxed") + 1
    complete = tally.to(tl.int32) == strips.tiles_down
    stored, reciprocals = _make_scales((tally >> 32).to(tl.int32), spec)
    tl.atomic_or(place.published + column, ~as_bits(reciprocals), complete, sem="relaxed")
    scales += place.batch * strips.columns + place.column
    tl.store(scales + column, stored, complete & (place.column + column < strips.columns))


@triton.jit
def _scan_strip(values: tl.tensor, place: Place, strips: Strips, spec: Spec) -> tl.tensor:
    """The strip's reciprocals, from all of its rows. The steps are small because a tile fills most registers."""
    amax_bits = tl.zeros([spec.tile.width], tl.int32)
    for row in range(0, strips.rows, _RUN):
        step = Place(place.batch, row, place.column, place.tallies, place.published)
        amax_bits = tl.maximum(amax_bits, _amax_bits(_load(values, step, _RUN, strips, spec)))
    return _make_scales(amax_bits, spec)[1]


@triton.jit
def _await_reciprocals(values: tl.tensor, place: Place, strips: Strips, spec: Spec) -> tl.tensor:
    """Poll until all of the strip's reciprocals are published, or else give up and compute them."""
    # One element for each thread. Given fewer, Triton has several warps load the same one and assumes that they agree.
    threads: tl.constexpr = 32 * spec.tile.warps
    pointers = place.published + tl.arange(0, threads) % spec.tile.width
    seen, missing, polls = tl.zeros([threads], tl.int32), True, 0
    while missing & (polls < _MOST_POLLS):
        seen = tl.load(pointers, volatile=True)
        missing = tl.max(seen) == 0
        polls += 1
    reciprocals = as_floats(~tl.max(seen.reshape(threads // spec.tile.width, spec.tile.width), 0))
    if missing:
        reciprocals = _scan_strip(values, place, strips, spec)
    return reciprocals


@triton.jit
def columns(
    values: tl.tensor, codes: tl.tensor, scales: tl.tensor, scratch: tl.tensor, strips: Strips, spec: Spec
) -> None:
    strip, turn = divide(tl.program_id(0).to(tl.uint32), strips.programs_down)
    contributes = turn < strips.tiles_down
    down = tl.where(contributes, turn, turn - tl.cast(strips.tiles_down, tl.uint32))
    place = _locate(strip, down, scratch, strips, spec)
    await_inputs(spec)
    x = _load(values, place, spec.tile.height, strips, spec)
    if contributes:
        _contribute(x, scales, place, strips, spec)
    if turn >= strips.programs_down - strips.tiles_down:  # a tile's only program, or its second
        reciprocals = _await_reciprocals(values, place, strips, spec)
        _store(codes, scale_to_int8(x, reciprocals[None, :], spec.arch), place, strips, spec)
