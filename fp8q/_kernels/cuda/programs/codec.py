"""Conversions between fp32 and any code type, from the type's bit counts alone."""

import triton
import triton.language as tl

from fp8q._dtypes import DType

SIGNLESS = tl.constexpr(0x7FFFFFFF)
EXPONENT = tl.constexpr(0x7F800000)
NAN = tl.constexpr(0x7FC00000)
NAN_E4M3 = tl.constexpr(0x7F)
# At this magnitude fp32's spacing is 1, so adding it rounds to an integer and leaves that in the low bits.
_INTEGER_MAGIC = tl.constexpr(1.5 * 2**23)
# Rounds four fp32 values to int8, in one word. ptxas turns this into two instructions.
_PACK_INT8 = tl.constexpr("""{
    .reg .s32 a, b, c, d, high;
    cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
    cvt.pack.sat.s8.s32.b32 high, d, c, 0;
    cvt.pack.sat.s8.s32.b32 $0, b, a, high;
}""")


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def as_floats(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return (as_bits(x) & SIGNLESS) < EXPONENT


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The larger of two values. Unlike `tl.max`, a reduction by this keeps NaN."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def nearest(x: tl.tensor, dtype: DType) -> tl.tensor:
    """The value of `dtype` nearest to each x, ties to even. x must lie within the type's range."""
    if dtype.exponent_bits == 0:
        magic = _INTEGER_MAGIC
    else:  # the middle of the binade in which fp32's spacing is the type's spacing around x
        binade = tl.maximum(as_bits(x) & EXPONENT, (128 - dtype.bias) << 23)
        magic = as_floats(binade + (((23 - dtype.mantissa_bits) << 23) + (1 << 22)))
    return (x + magic) - magic


@triton.jit
def nearest_magnitude(scaled: tl.tensor, limit: tl.tensor, dtype: DType) -> tl.tensor:
    """The magnitude of the code nearest to each scaled value, at most `limit`."""
    if dtype.full_range:
        scaled = tl.minimum(scaled, dtype.qmax)
    return nearest(tl.minimum(tl.abs(scaled), limit), dtype)


@triton.jit
def round_to_int8(x: tl.tensor, arch: tl.constexpr) -> tl.tensor:
    """The nearest integer to each value within ±127, and zero for NaN, as uint8."""
    if arch >= 90:
        codes = tl.inline_asm_elementwise(_PACK_INT8, "=r,f,f,f,f", [x], tl.uint8, is_pure=True, pack=4)
    else:
        codes = as_bits(tl.where(x == x, x, 0.0) + _INTEGER_MAGIC).to(tl.uint8)
    return codes


@triton.jit
def encode(x: tl.tensor, dtype: DType, arch: tl.constexpr = 0) -> tl.tensor:
    """The nearest code to each value, as uint8. Values beyond the type's range saturate.

    Pass `arch` only for codes that are stored and not otherwise used: ptxas 12.8 merges the hardware's conversions
    into the stored word, and then hands any other use a stale register.
    """
    # Before sm_90 Triton's cast is missing, or goes through fp16 and so rounds twice.
    if arch >= 90 and dtype.name == "F8_E4M3":
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    elif arch >= 90 and dtype.name == "F8_E5M2":
        codes = x.to(tl.float8e5).to(tl.uint8, bitcast=True)
    elif dtype.exponent_bits == 0:
        codes = round_to_int8(tl.clamp(x, dtype.qmin, dtype.qmax), arch) & ((1 << dtype.bits) - 1)
    else:
        # Rebiased, the type's fields line up with fp32's, subnormals included.
        rebiased = nearest(tl.minimum(tl.abs(x), dtype.qmax), dtype) * 2.0 ** (dtype.bias - 127)
        magnitude = as_bits(rebiased) >> (23 - dtype.mantissa_bits)
        codes = magnitude | (as_bits(x) >> 31 & (1 << (dtype.bits - 1)))
        if not dtype.negative_zero:
            codes = tl.where(magnitude == 0, 0, codes)
    return codes.to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, dtype: DType, arch: tl.constexpr = 0) -> tl.tensor:
    """The value of each code, which lies in the low bits of a uint8."""
    word = codes.to(tl.int32) << (32 - dtype.bits)  # the sign is where fp32 has it
    if arch >= 89 and dtype.name == "F8_E4M3":
        x = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    elif dtype.name == "F8_E5M2":  # the upper half of an fp16
        x = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif dtype.name == "I8":  # by way of int32, Triton 3.6 would transpose the codes, one byte at a time
        x = codes.to(tl.int8, bitcast=True).to(tl.float32)
    elif dtype.exponent_bits == 0:
        x = (word >> (32 - dtype.bits)).to(tl.float32)
    else:
        # Widened to fp32's fields, a code is its value but for the bias, subnormals included.
        sign_copies: tl.constexpr = (1 << 31) - (1 << (23 + dtype.exponent_bits))
        x = as_floats(word >> (8 - dtype.exponent_bits) & ~sign_copies) * 2.0 ** (127 - dtype.bias)
        if dtype.bits == 8:  # FP4 has no NaN
            is_nan = tl.abs(x) > dtype.qmax if dtype.negative_zero else codes == 0x80
            x = as_floats(tl.where(is_nan, NAN, as_bits(x)))
    return x
