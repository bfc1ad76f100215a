"""GPTQ's inner loop: round a few groups of columns with error feedback, under all candidate scales at once.

Each thread has one row under one candidate, and keeps the group in its registers as a tuple of [columns, threads]
panels. A panel has fewer columns than a warp has threads, so Triton lets every thread load its own copy of the
coefficients, and the inner loop needs no shuffle or barrier.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp8q._kernels.config import KernelConfig
from fp8q._kernels.cuda.launch import Factors, Groups, Spec
from fp8q._kernels.cuda.programs.codec import encode, is_finite, larger, nearest
from fp8q._kernels.cuda.programs.scales import (
    absmax_scale,
    candidate_scale,
    code_limit,
    effective,
    reciprocal,
    stored_scale,
)
from fp8q._kernels.cuda.programs.tiles import divide
from fp8q._kernels.interface import SEARCH_MARGIN

_MARGIN = tl.constexpr(SEARCH_MARGIN)
_DOT = tl.constexpr(16)  # the least inner dimension that `tl.dot` takes


class Matrix(NamedTuple):
    """Where one matrix starts in the arrays that `_calibration.gptq_kernels.Workspace` describes."""

    targets: tl.tensor
    errors: tl.tensor
    codes: tl.tensor
    scales: tl.tensor
    between: tl.tensor
    within: tl.tensor
    costs: tl.tensor
    global_scales: tl.tensor


@triton.jit
def _nearest_code(scaled: tl.tensor, limit: tl.tensor, config: KernelConfig) -> tl.tensor:
    return nearest(tl.minimum(tl.maximum(scaled, -limit), tl.minimum(limit, config.codes.qmax)), config.codes)


@triton.jit
def _take_errors(matrix: Matrix, first: tl.tensor, row: tl.tensor, groups: Groups, spec: Spec) -> None:
    """Add the errors of this launch's earlier groups to the targets of the group that starts at column `first`."""
    has_row = row < groups.rows
    for start in range(first, first + spec.tile.width, _DOT):
        column = start + tl.arange(0, _DOT)[:, None]
        target = tl.load(matrix.targets + column * groups.rows + row, has_row, 0.0)
        for earlier in range(groups.start, first, _DOT):
            done = earlier + tl.arange(0, _DOT)
            shares = tl.load(matrix.between + column * groups.columns + done[None, :])
            errors = tl.load(matrix.errors + done[:, None] * groups.rows + row, has_row, 0.0)
            target = tl.dot(shares, errors, target, input_precision="ieee")
        tl.store(matrix.targets + column * groups.rows + row, target, has_row)


@triton.jit
def _candidate_scales(start: tl.tensor, number: tl.tensor, config: KernelConfig) -> tl.tensor:
    """The absmax scale is number 0, so that it wins a tie. Numbers beyond the search range repeat its last step."""
    step = config.search_range.first + number - 1
    step = tl.minimum(tl.where(step >= 0, step + 1, step), config.search_range.last)
    return candidate_scale(start, tl.where(number == 0, 0, step), config)


@triton.jit
def _run_feedback(
    matrix: Matrix, first: tl.tensor, panels: tl.tuple, scale: tl.tensor, unit: tl.tensor, spec: Spec
) -> tuple[tl.tuple, tl.tensor]:
    """Round the columns in turn. Returns the panels as target minus rounded value, and each thread's loss.

    Errors are multiplied by `unit` before they are squared, so that fp32 holds the loss at any magnitude.
    """
    width: tl.constexpr = spec.tile.across
    lanes = tl.arange(0, width)[:, None]
    inverse, limit = reciprocal(scale, spec.config), code_limit(scale, spec.config)
    done: tl.tuple = ()
    loss = tl.zeros_like(scale)
    for number in tl.static_range(len(panels)):
        panel = panels[number]
        for lane in range(width):
            column = first + number * width + lane
            shares = matrix.within + column * spec.tile.width + lanes
            # A column holds its target until it is rounded, and its share of itself is one.
            terms = panel * tl.load(shares + number * width)
            for earlier in tl.static_range(number):
                terms = tl.fma(done[earlier], tl.broadcast_to(tl.load(shares + earlier * width), panel.shape), terms)
            wanted = tl.sum(terms, 0, keep_dims=True)
            rounded = _nearest_code(wanted * inverse, limit, spec.config) * scale
            panel = tl.where(lanes == lane, panel - rounded, panel)
            error = (wanted - rounded) * unit
            loss = tl.fma(error * tl.load(matrix.costs + column), error, loss)
        done += (panel,)
    return done, loss


@triton.jit
def _by_row(per_thread: tl.tensor, spec: Spec) -> tl.tensor:
    """[1, threads] as [candidates, rows]."""
    return tl.reshape(per_thread, (spec.tile.height, spec.tile.down))


@triton.jit
def _round_group(matrix: Matrix, first: tl.tensor, first_row: tl.tensor, groups: Groups, spec: Spec) -> tl.tensor:
    """Store the group's best scales, and replace its targets by their rounded values. Returns the effective scales."""
    config: tl.constexpr = spec.config
    width: tl.constexpr = spec.tile.across
    searched: tl.constexpr = config.block[0] == 1 and config.block[1] == spec.tile.width
    # Neighbouring threads take neighbouring rows, which also makes Triton lay the threads along that axis.
    thread = tl.arange(0, spec.tile.height * spec.tile.down)[None, :]
    candidate, row = thread // spec.tile.down, first_row + thread % spec.tile.down
    has_row = row < groups.rows
    targets = matrix.targets + (first + tl.arange(0, width)[:, None]) * groups.rows + row
    scales = matrix.scales + first // spec.tile.width * groups.rows + row
    multiplier = tl.load(matrix.global_scales + row, has_row, 1.0)
    factors = Factors(0.0, multiplier, tl.load(matrix.global_scales + groups.rows + row, has_row, 1.0))

    panels: tl.tuple = ()
    amax = tl.zeros(row.shape, tl.float32)
    for number in tl.static_range(spec.tile.width // width):
        panel = tl.load(targets + number * width * groups.rows, has_row, 0.0)
        panels += (panel,)
        amax = larger(amax, tl.reduce(tl.abs(panel), 0, larger, keep_dims=True))
    start = absmax_scale(amax, factors, config) if searched else tl.load(scales, has_row, 1.0)
    held = _candidate_scales(start, candidate, config) if searched else start
    scale, unit = effective(held, factors, config), reciprocal(effective(start, factors, config), config)
    misses, loss = _run_feedback(matrix, first, panels, scale, unit, spec)

    best = tl.argmin(_by_row(tl.where(candidate == 0, loss * _MARGIN, loss), spec), 0, keep_dims=True)
    chosen = has_row & tl.reshape(_by_row(candidate, spec) == best, row.shape)
    if searched:
        tl.store(scales, stored_scale(held, is_finite(amax), config), chosen)
    for number in tl.static_range(len(misses)):
        tl.store(targets, tl.load(targets, chosen) - misses[number], chosen)
        targets += width * groups.rows
    return tl.sum(_by_row(tl.where(chosen, scale, 0.0), spec), 0, keep_dims=True)


@triton.jit
def _store_codes(
    matrix: Matrix, first: tl.tensor, row: tl.tensor, scale: tl.tensor, groups: Groups, spec: Spec
) -> None:
    """The rounded values came through two subtractions, so they are rounded once more to be exact."""
    config: tl.constexpr = spec.config
    has_row, inverse = row < groups.rows, reciprocal(scale, config)
    for start in range(first, first + spec.tile.width, _DOT):
        offsets = (start + tl.arange(0, _DOT)[:, None]) * groups.rows + row
        code = _nearest_code(tl.load(matrix.targets + offsets, has_row) * inverse, -config.codes.qmin, config)
        error = tl.load(matrix.errors + offsets, has_row) - code * scale
        tl.store(matrix.codes + offsets, encode(code, config.codes), has_row)
        tl.store(matrix.targets + offsets, code * scale, has_row)
        tl.store(matrix.errors + offsets, error, has_row)


@triton.jit
def feedback(
    targets: tl.tensor,
    errors: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    between: tl.tensor,
    within: tl.tensor,
    costs: tl.tensor,
    global_scales: tl.tensor,
    groups: Groups,
    spec: Spec,
) -> None:
    batch, down = divide(tl.program_id(0).to(tl.uint32), groups.tiles_down)
    origin = batch.to(tl.int64) * groups.columns  # the matrix's first column, counted through the whole batch
    matrix = Matrix(
        targets + origin * groups.rows,
        errors + origin * groups.rows,
        codes + origin * groups.rows,
        scales + origin // spec.tile.width * groups.rows,
        between + origin * groups.columns,
        within + origin * spec.tile.width,
        costs + origin,
        global_scales + batch.to(tl.int64) * 2 * groups.rows,
    )
    first_row = down.to(tl.int32) * spec.tile.down
    row = first_row + tl.arange(0, spec.tile.down)[None, :]
    # Each step reads what other threads stored in the step before.
    for first in range(groups.start, groups.stop, spec.tile.width):
        if first > groups.start:
            _take_errors(matrix, first, row, groups, spec)
            tl.debug_barrier()
        scale = _round_group(matrix, first, first_row, groups, spec)
        tl.debug_barrier()
        _store_codes(matrix, first, row, scale, groups, spec)
        tl.debug_barrier()
