"""GPTQ's inner loop: round one group of columns with error feedback, under each candidate scale.

A vector holds one column of sixteen rows. `_calibration.gptq_kernels.Workspace` describes the arrays.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from fp8q._kernels.config import KernelConfig
from fp8q._kernels.cpu.programs.codec import absolute, nearest_code, with_sign
from fp8q._kernels.cpu.programs.jit import inline
from fp8q._kernels.cpu.programs.lanes import Vector, as_bits, as_floats, full, load, maximum, multiply_add, store, where
from fp8q._kernels.cpu.programs.scales import (
    ScaleRule,
    absmax_scale,
    candidate_scale,
    code_limit,
    effective,
    stored_scale,
)
from fp8q._kernels.cpu.sizes import FEEDBACK_SCRATCH_ROWS, LANES
from fp8q._kernels.interface import SEARCH_MARGIN, Floats

# The scratch array holds a vector for each column of the group in each of these.
_TARGETS, _MISSES, _CODES = range(FEEDBACK_SCRATCH_ROWS)

_SIGN = -(2**31)


class _Group(NamedTuple):
    """One group of columns in sixteen rows."""

    scratch: Floats
    within: Floats
    costs: Floats
    multiplier: Vector
    divisor: Vector


@inline
def _load(row: Floats, at: int, stop: int) -> Vector:
    return as_floats(load(row, at, stop, 32))


@inline
def _get(group: _Group, row: int, column: int) -> Vector:
    return _load(group.scratch[row, column], 0, LANES)


@inline
def _put(group: _Group, row: int, column: int, floats: Vector) -> None:
    store(group.scratch[row, column], 0, LANES, 32, as_bits(floats))


@inline
def _run_feedback(group: _Group, held: Vector, unit: Vector, size: int, rule: ScaleRule) -> Vector:
    """Round the columns in turn, leave their codes' values in the scratch array, and return the loss.

    Errors are multiplied by `unit` before they are squared, so that fp32 holds the loss at any magnitude.
    """
    scale = effective(held, group.multiplier, group.divisor, rule)
    inverse, limit = full(1.0) / scale, code_limit(scale, rule)
    loss = full(0.0)
    for column in range(size):
        shares = group.within[column]
        # Two sums hide the latency of an addition.
        wanted, second = _get(group, _TARGETS, column), full(0.0)
        for earlier in range(0, column - 1, 2):
            wanted = multiply_add(_get(group, _MISSES, earlier), full(shares[earlier]), wanted)
            second = multiply_add(_get(group, _MISSES, earlier + 1), full(shares[earlier + 1]), second)
        if column % 2:
            second = multiply_add(_get(group, _MISSES, column - 1), full(shares[column - 1]), second)
        wanted = wanted + second
        code = as_floats(as_bits(nearest_code(wanted, inverse, limit, rule.codes)[0]) | as_bits(wanted) & _SIGN)
        _put(group, _CODES, column, code)
        _put(group, _MISSES, column, _get(group, _TARGETS, column) - code * scale)
        error = (wanted - code * scale) * unit
        loss = multiply_add(error * group.costs[column], error, loss)
    return loss


@inline
def _search(group: _Group, size: int, rule: ScaleRule) -> Vector:
    """The candidate scale with the least loss."""
    amax = full(0)
    for column in range(size):
        amax = maximum(amax, as_bits(absolute(_get(group, _TARGETS, column))))
    start = absmax_scale(as_floats(amax), group.multiplier, group.divisor, rule)
    unit = full(1.0) / effective(start, group.multiplier, group.divisor, rule)
    best, least = start, _run_feedback(group, start, unit, size, rule) * SEARCH_MARGIN
    for step in range(rule.first_step, rule.last_step + 1):
        if step != 0:
            held = candidate_scale(start, step, rule)
            loss = _run_feedback(group, held, unit, size, rule)
            better = loss < least
            best, least = where(better, held, best), where(better, loss, least)
    return best


def feedback_kernel(config: KernelConfig, size: int) -> Callable[..., Any]:
    """For groups of `size` columns. Scales are searched if each covers one group of a row, and are given otherwise."""
    rule, searched = ScaleRule.of(config), config.block == (1, size)

    def feedback(workspace: Any, scratch: Floats, number: int, first_strip: int, stop_strip: int) -> None:
        """Round group `number` in a range of the batch's strips of sixteen rows."""
        rows, first = workspace.targets.shape[2], number * size
        for strip in range(first_strip, stop_strip):
            matrix, at = divmod(strip, -(-rows // LANES))
            at *= LANES
            targets, errors = workspace.targets[matrix, first:], workspace.errors[matrix, first:]
            multiplier = _load(workspace.global_scales[matrix, 0], at, rows)
            divisor = _load(workspace.global_scales[matrix, 1], at, rows)
            group = _Group(
                scratch, workspace.within[matrix, first:], workspace.costs[matrix, first:], multiplier, divisor
            )
            for column in range(size):
                _put(group, _TARGETS, column, _load(targets[column], at, rows))

            if searched:
                held = _search(group, size, rule)
                store(workspace.scales[matrix, number], at, rows, rule.scale_bits, stored_scale(held, rule))
            else:
                held = _load(workspace.scales[matrix, number], at, rows)
            _run_feedback(group, held, full(0.0), size, rule)

            scale = effective(held, multiplier, divisor, rule)
            for column in range(size):
                code = _get(group, _CODES, column) + 0.0  # so that zero has one code
                bits = with_sign(nearest_code(code, 1.0, -rule.codes.qmin, rule.codes)[1], code, rule.codes)
                store(workspace.codes[matrix, first + column], at, rows, 8, bits & ((1 << rule.codes.bits) - 1))
                store(targets[column], at, rows, 32, as_bits(code * scale))
                store(errors[column], at, rows, 32, as_bits(_load(errors[column], at, rows) - code * scale))

    return feedback
