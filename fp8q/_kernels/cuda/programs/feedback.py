"""GPTQ's inner loop: round a few groups of columns with error feedback, under all candidate scales at once.

A tile is [columns of a group, rows, candidates]. Each thread has one row under one candidate, with the whole group in
its registers. `_calibration.gptq_kernels.Workspace` describes the arrays.
"""

import triton
import triton.language as tl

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
from fp8q._kernels.interface import SEARCH_MARGIN, KernelConfig

_MARGIN = tl.constexpr(SEARCH_MARGIN)


@triton.jit
def _nearest_code(scaled: tl.tensor, limit: tl.tensor, config: KernelConfig) -> tl.tensor:
    return nearest(tl.minimum(tl.maximum(scaled, -limit), tl.minimum(limit, config.codes.qmax)), config.codes)


@triton.jit
def _run_feedback(
    target: tl.tensor, scale: tl.tensor, unit: tl.tensor, within: tl.tensor, costs: tl.tensor, spec: Spec
) -> tuple[tl.tensor, tl.tensor]:
    """Round the columns in turn. Returns the tile of target minus rounded value, and each candidate's loss."""
    size: tl.constexpr = spec.tile.width
    columns = tl.arange(0, size)[:, None, None]
    inverse, limit = reciprocal(scale, spec.config), code_limit(scale, spec.config)
    # A column holds its target until it is rounded, so one dot product with `within` gives the value wanted of it.
    misses = tl.broadcast_to(target, (size, scale.shape[1], scale.shape[2]))
    loss = tl.zeros_like(scale)
    for column in range(size):
        wanted = tl.sum(misses * tl.load(within + column * size + columns), 0, keep_dims=True)
        rounded = _nearest_code(wanted * inverse, limit, spec.config) * scale
        misses = tl.where(columns == column, misses - rounded, misses)
        error = (wanted - rounded) * unit
        loss = tl.fma(error * tl.load(costs + column), error, loss)
    return misses, loss


@triton.jit
def _candidates(start: tl.tensor, spec: Spec) -> tl.tensor:
    """The absmax scale goes first, so that it wins a tie. Lanes beyond the search range repeat its last step."""
    lanes = tl.arange(0, spec.tile.height)[None, None, :]
    step = spec.config.search_range.first + lanes - 1
    step = tl.minimum(tl.where(step >= 0, step + 1, step), spec.config.search_range.last)
    return candidate_scale(start, tl.where(lanes == 0, 0, step), spec.config)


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
    config: tl.constexpr = spec.config
    size: tl.constexpr = spec.tile.width
    matrix, down = divide(tl.program_id(0).to(tl.uint32), groups.tiles_down)
    origin = matrix.to(tl.int64) * groups.columns  # the matrix's first column, counted through the whole batch
    row = down.to(tl.int64) * spec.tile.down + tl.arange(0, spec.tile.down)[None, :]
    has_row = row < groups.rows
    global_scales += matrix.to(tl.int64) * 2 * groups.rows + row
    multiplier = tl.load(global_scales, has_row, 1.0)[:, :, None]
    factors = Factors(0.0, multiplier, tl.load(global_scales + groups.rows, has_row, 1.0)[:, :, None])

    for first in range(groups.start, groups.stop, size):
        column = origin + first + tl.arange(0, size)[:, None]
        cells = column * groups.rows + row
        target = tl.load(targets + cells, has_row, 0.0)
        for earlier in range(groups.start, first, 16):
            done = earlier + tl.arange(0, 16)
            shares = tl.load(between + column * groups.columns + done[None, :])
            passed_on = tl.load(errors + (origin + done[:, None]) * groups.rows + row, has_row, 0.0)
            target = tl.dot(shares, passed_on, target, input_precision="ieee")
        target = target[:, :, None]

        scale_cells = scales + (origin + first) // size * groups.rows + row
        if config.block[0] == 1 and config.block[1] == size:
            amax = tl.reduce(tl.abs(target), 0, larger, keep_dims=True)
            start = absmax_scale(amax, factors, config)
            unit = reciprocal(effective(start, factors, config), config)  # lets fp32 hold the loss at any magnitude
            held = _candidates(start, spec)
        else:
            held = tl.load(scale_cells, has_row, 1.0)[:, :, None]
            unit = 0.0
        scale = effective(held, factors, config)
        misses, loss = _run_feedback(
            target, scale, unit, within + (origin + first) * size, costs + origin + first, spec
        )

        lanes = tl.arange(0, spec.tile.height)[None, None, :]
        chosen = lanes == tl.argmin(tl.where(lanes == 0, loss * _MARGIN, loss), 2, keep_dims=True)
        scale = tl.sum(tl.where(chosen, scale, 0.0), 2)
        rounded = tl.sum(tl.where(chosen, target - misses, 0.0), 2)  # exact but for the rounding of two subtractions
        code = _nearest_code(rounded * reciprocal(scale, config), -config.codes.qmin, config)
        tl.store(codes + cells, encode(code, config.codes), has_row)
        tl.store(targets + cells, code * scale, has_row)
        tl.store(errors + cells, tl.load(errors + cells, has_row) - code * scale, has_row)
        if config.block[0] == 1 and config.block[1] == size:
            held = tl.sum(tl.where(chosen, held, 0.0), 2)
            tl.store(scale_cells, stored_scale(held, is_finite(tl.max(amax, 2)), config), has_row)
        tl.debug_barrier()  # the next group reads these errors
