"""The scale rule: from a block's amax to the scale that its loader will hold."""

import triton
import triton.language as tl

from fp8q import _dtypes
from fp8q._kernels.config import KernelConfig
from fp8q._kernels.cuda.compiler import constant
from fp8q._kernels.cuda.launch import Factors
from fp8q._kernels.cuda.programs.codec import (
    EXPONENT,
    NAN,
    NAN_E4M3,
    as_bits,
    as_floats,
    decode,
    encode,
    larger,
    nearest,
)

_E4M3 = constant(_dtypes.E4M3)
_LEAST_E4M3, _MOST_E4M3 = tl.constexpr(2.0**-9), tl.constexpr(_dtypes.E4M3.qmax)
# As bits, because Triton would take these subnormals for fp64.
_FLOOR = tl.constexpr(0x00200001)  # SCALE_FLOOR
_LEAST_E8M0 = tl.constexpr(0x00400000)


@triton.jit
def _round_up(scale: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    held = scale.to(dtype)
    above = held.to(tl.int16, bitcast=True) + (held.to(tl.float32) < scale).to(tl.int16)
    return above.to(dtype, bitcast=True).to(tl.float32)


@triton.jit
def round_scale(wanted: tl.tensor, config: KernelConfig) -> tl.tensor:
    if config.scales.name == "F8_E4M3":
        scale = nearest(tl.clamp(wanted, _LEAST_E4M3, _MOST_E4M3), _E4M3)
    else:
        bits = tl.maximum(as_bits(wanted), _FLOOR)
        if config.pow2 or config.scales.name == "F8_E8M0":
            bits = tl.where(bits > _LEAST_E8M0, (bits + 0x7FFFFF) & EXPONENT, _LEAST_E8M0)
        scale = as_floats(bits)
        if config.held_as.bits == 16:
            scale = _round_up(scale, tl.bfloat16 if config.held_as.name == "BF16" else tl.float16)
    return scale


@triton.jit
def absmax_scale(amax: tl.tensor, factors: Factors, config: KernelConfig) -> tl.tensor:
    wanted = tl.div_rn(larger(amax, factors.eps), config.codes.half_range)
    if config.scales.name == "F8_E4M3":
        wanted = tl.div_rn(wanted * factors.divisor, factors.multiplier)
    return round_scale(wanted, config)


@triton.jit
def candidate_scale(start: tl.tensor, step: tl.tensor, config: KernelConfig) -> tl.tensor:
    """The scale at one step of the search range, counted from the absmax scale `start`."""
    return round_scale(as_floats(tl.maximum(as_bits(start) + step * config.search_range.stride, 0)), config)


@triton.jit
def effective(held: tl.tensor, factors: Factors, config: KernelConfig) -> tl.tensor:
    """The scale that multiplies the codes."""
    return tl.div_rn(held * factors.multiplier, factors.divisor) if config.scales.name == "F8_E4M3" else held


@triton.jit
def reciprocal(scale: tl.tensor, config: KernelConfig) -> tl.tensor:
    if config.scales.name == "F8_E8M0":
        inverse = as_floats(tl.maximum((254 << 23) - (as_bits(scale) & EXPONENT), _LEAST_E8M0))
    else:
        inverse = tl.div_rn(1.0, scale)
    return inverse


@triton.jit
def code_limit(scale: tl.tensor, config: KernelConfig) -> tl.tensor:
    """The largest magnitude of a code whose product with the scale stays within the ceiling."""
    if config.ceiling == float("inf"):
        limit = -config.codes.qmin
    elif config.codes.exponent_bits == 0:
        limit = nearest(tl.minimum(tl.div_rn(config.ceiling, scale), -config.codes.qmin), config.codes)
        limit = tl.where(limit * scale > config.ceiling, limit - 1, limit)
    else:
        code = encode(config.ceiling * reciprocal(scale, config), config.codes)
        too_large = decode(code, config.codes) * scale > config.ceiling
        limit = decode(code - too_large.to(tl.uint8), config.codes)
    return limit


@triton.jit
def stored_scale(held: tl.tensor, finite: tl.tensor, config: KernelConfig) -> tl.tensor:
    if config.scales.name == "F8_E4M3":
        stored = tl.where(finite, encode(held, _E4M3), NAN_E4M3)
    elif config.scales.name == "F8_E8M0":
        stored = tl.where(finite, as_bits(held) >> 23, 0xFF).to(tl.uint8)
    else:
        stored = as_floats(tl.where(finite, as_bits(held), NAN))
    return stored


@triton.jit
def loaded_scale(stored: tl.tensor, config: KernelConfig) -> tl.tensor:
    """The value of an E8M0 scale. Any other scale must already be a float, and is returned as it is."""
    if config.scales.name == "F8_E8M0":
        stored = as_floats(tl.where(stored == 0xFF, NAN, tl.maximum(stored.to(tl.int32) << 23, _LEAST_E8M0)))
    return stored
