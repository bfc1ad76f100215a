"""The scale rule: from a block's amax to the value that its reader will hold, and on to what making codes needs."""

import triton
import triton.language as tl

from fp8q import _elements
from fp8q._kernels.cuda.compiler import constant
from fp8q._kernels.cuda.launch import Factors
from fp8q._kernels.cuda.programs.codec import EXPONENT, NAN, as_bits, as_floats, decode, encode, larger, nearest
from fp8q._kernels.interface import Recipe

_E4M3 = constant(_elements.E4M3)
_LEAST_E4M3, _MOST_E4M3 = tl.constexpr(2.0**-9), tl.constexpr(_elements.E4M3.top)
# As bits, because Triton would take these subnormals for fp64.
_FLOOR = tl.constexpr(0x00200001)  # SCALE_FLOOR
_LEAST_E8M0 = tl.constexpr(0x00400000)


@triton.jit
def _round_up(scale: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    held = scale.to(dtype)
    above = held.to(tl.int16, bitcast=True) + (held.to(tl.float32) < scale).to(tl.int16)
    return above.to(dtype, bitcast=True).to(tl.float32)


@triton.jit
def round_scale(wanted: tl.tensor, recipe: Recipe) -> tl.tensor:
    if recipe.scales.name == "F8_E4M3":
        scale = nearest(tl.clamp(wanted, _LEAST_E4M3, _MOST_E4M3), _E4M3)
    else:
        bits = tl.maximum(as_bits(wanted), _FLOOR)
        if recipe.pow2 or recipe.scales.name == "F8_E8M0":
            bits = tl.where(bits > _LEAST_E8M0, (bits + 0x7FFFFF) & EXPONENT, _LEAST_E8M0)
        scale = as_floats(bits)
        if recipe.held_as.bits == 16:
            scale = _round_up(scale, tl.bfloat16 if recipe.held_as.name == "BF16" else tl.float16)
    return scale


@triton.jit
def absmax_scale(amax: tl.tensor, factors: Factors, recipe: Recipe) -> tl.tensor:
    wanted = tl.div_rn(larger(amax, factors.eps), recipe.codes.top)
    if recipe.scales.name == "F8_E4M3":
        wanted = tl.div_rn(wanted * factors.divisor, factors.multiplier)
    return round_scale(wanted, recipe)


@triton.jit
def effective(held: tl.tensor, factors: Factors, recipe: Recipe) -> tl.tensor:
    """The scale that multiplies the codes."""
    return tl.div_rn(held * factors.multiplier, factors.divisor) if recipe.scales.name == "F8_E4M3" else held


@triton.jit
def reciprocal(scale: tl.tensor, recipe: Recipe) -> tl.tensor:
    if recipe.scales.name == "F8_E8M0":
        inverse = as_floats(tl.maximum((254 << 23) - (as_bits(scale) & EXPONENT), _LEAST_E8M0))
    else:
        inverse = tl.div_rn(1.0, scale)
    return inverse


@triton.jit
def code_limit(scale: tl.tensor, recipe: Recipe) -> tl.tensor:
    """The largest code whose product with the scale stays within the recipe's ceiling."""
    code = encode(tl.div_rn(recipe.ceiling, scale), recipe.codes)
    return decode(code - (decode(code, recipe.codes) * scale > recipe.ceiling).to(tl.uint8), recipe.codes)


@triton.jit
def stored_scale(held: tl.tensor, finite: tl.tensor, recipe: Recipe) -> tl.tensor:
    if recipe.scales.name == "F8_E4M3":
        stored = tl.where(finite, encode(held, _E4M3), 0x7F)
    elif recipe.scales.name == "F8_E8M0":
        stored = tl.where(finite, as_bits(held) >> 23, 0xFF).to(tl.uint8)
    else:
        stored = as_floats(tl.where(finite, as_bits(held), NAN))
    return stored


@triton.jit
def loaded_scale(stored: tl.tensor, recipe: Recipe) -> tl.tensor:
    """The value of a stored F32 or E8M0 scale."""
    if recipe.scales.name == "F8_E8M0":
        stored = as_floats(tl.where(stored == 0xFF, NAN, tl.maximum(stored.to(tl.int32) << 23, _LEAST_E8M0)))
    return stored
