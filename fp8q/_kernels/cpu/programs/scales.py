"""The scale rule, for sixteen blocks at a time: from a block's amax to the scale that its loader will hold."""

from typing import Any, NamedTuple

import numpy as np

from fp8q._dtypes import E4M3, E8M0
from fp8q._kernels.config import KernelConfig
from fp8q._kernels.cpu.programs.codec import EXPONENT, NAN, DTypeInfo, absolute, decode, nearest, round_up
from fp8q._kernels.cpu.programs.jit import inline
from fp8q._kernels.cpu.programs.lanes import Vector, as_bits, as_floats, full, maximum, minimum, where
from fp8q._kernels.interface import SCALE_FLOOR

_E4M3, _E8M0 = DTypeInfo.of(E4M3), DTypeInfo.of(E8M0)


class ScaleRule(NamedTuple):
    """The parts of a `KernelConfig` that decide a scale, as numbers that Numba can compile in."""

    codes: DTypeInfo
    held_as: DTypeInfo
    half_range: float
    pow2: bool
    e4m3_scales: bool
    scale_bits: int
    ceiling: float
    first_step: int
    last_step: int
    stride: int

    @staticmethod
    def of(config: KernelConfig) -> "ScaleRule":
        return ScaleRule(
            codes=DTypeInfo.of(config.codes),
            held_as=DTypeInfo.of(config.held_as),
            half_range=config.codes.half_range,
            pow2=config.pow2 or config.scales == E8M0,
            e4m3_scales=config.scales == E4M3,
            scale_bits=config.scales.bits,
            ceiling=config.ceiling,
            first_step=config.search_range.first,
            last_step=config.search_range.last,
            stride=config.search_range.stride,
        )


@inline
def round_scale(wanted: Vector, rule: ScaleRule) -> Vector:
    """The scale that a loader will hold in place of `wanted`. It is NaN where `wanted` is not finite."""
    if rule.e4m3_scales:
        held = nearest(minimum(maximum(wanted, _E4M3.least_step), _E4M3.qmax), _E4M3)[0]
    else:
        held = maximum(wanted, SCALE_FLOOR)
        if rule.pow2:
            held = where(held > _E8M0.least_step / 2, round_up(held, _E8M0), full(_E8M0.least_step / 2))
        held = round_up(held, rule.held_as)
    return as_floats(where(as_bits(absolute(wanted)) < EXPONENT, as_bits(held), full(NAN)))


@inline
def absmax_scale(amax: Vector, multiplier: Any, divisor: Any, rule: ScaleRule) -> Vector:
    wanted = amax / rule.half_range
    return round_scale(wanted * divisor / multiplier if rule.e4m3_scales else wanted, rule)


@inline
def candidate_scale(start: Vector, step: int, rule: ScaleRule) -> Vector:
    """The scale at one step of the search range, counted from the absmax scale `start`."""
    return round_scale(as_floats(maximum(as_bits(start) + step * rule.stride, 0)), rule)


@inline
def effective(held: Vector, multiplier: Any, divisor: Any, rule: ScaleRule) -> Vector:
    """The scale that multiplies the codes, with any global scale folded in."""
    return held * multiplier / divisor if rule.e4m3_scales else held


@inline
def code_limit(scale: Vector, rule: ScaleRule) -> Vector:
    """The largest magnitude of a code whose product with the scale stays within the ceiling."""
    limit = full(-rule.codes.qmin)
    if rule.ceiling < np.inf:
        limit, code = nearest(minimum(full(rule.ceiling) / scale, limit), rule.codes)
        limit = where(limit * scale > rule.ceiling, decode(code - 1, rule.codes), limit)
    return limit


@inline
def stored_scale(held: Vector, rule: ScaleRule) -> Vector:
    """The bits of a scale as a checkpoint stores it."""
    if rule.e4m3_scales:
        return where(held > 0, nearest(held, _E4M3)[1], full(0x7F))
    return as_bits(held) >> (23 if rule.scale_bits == 8 else 0)
