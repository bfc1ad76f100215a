"""Conversions between fp32 and any code type, from the type's bit counts alone."""

import triton
import triton.language as tl

from fp8q._dtypes import DType

SIGNLESS = tl.constexpr(0x7FFFFFFF)
EXPONENT = tl.constexpr(0x7F800000)
NAN = tl.constexpr(0x7FC00000)
# At this magnitude fp32's spacing is 1, so adding it rounds to an integer and leaves that in the low bits.
_INTEGER_MAGIC = tl.constexpr(1.5 * 2**23)
# ptxas turns this into two instructions.
_PACK_INT8 = tl.constexpr("""{
    .reg .s32 a, b, c, d, high;
    cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
    cvt.pack.sat.s8.s32.b32 high, d, c, 0;
    cvt.pack.sat.s8.s32.b32 $0, b, a, high;
}""")
_SCALE_AND_PACK_INT8 = """{
    .reg .b32 a, b, c, d, high;
    WIDEN
    mul.rn.f32 a, a, $3; mul.rn.f32 b, b, $4; mul.rn.f32 c, c, $5; mul.rn.f32 d, d, $6;
    cvt.rni.s32.f32 a, a; cvt.rni.s32.f32 b, b; cvt.rni.s32.f32 c, c; cvt.rni.s32.f32 d, d;
    cvt.pack.sat.s8.s32.b32 high, d, c, 0;
    cvt.pack.sat.s8.s32.b32 $0, b, a, high;
}"""
_WIDEN_BF16 = "shl.b32 a, $1, 16; and.b32 b, $1, 0xFFFF0000; shl.b32 c, $2, 16; and.b32 d, $2, 0xFFFF0000;"
_WIDEN_F16 = """.reg .b16 p, q, r, s; mov.b32 {p, q}, $1; mov.b32 {r, s}, $2;
    cvt.f32.f16 a, p; cvt.f32.f16 b, q; cvt.f32.f16 c, r; cvt.f32.f16 d, s;"""
_BF16_TO_INT8 = tl.constexpr(_SCALE_AND_PACK_INT8.replace("WIDEN", _WIDEN_BF16))
_F16_TO_INT8 = tl.constexpr(_SCALE_AND_PACK_INT8.replace("WIDEN", _WIDEN_F16))
# Four bytes of E2M1 pairs, as the fp16 values of their low nibbles ($0, $1) and of their high ones ($2, $3).
# `prmt` picks one of eight bytes for each nibble of its last operand; a nibble's top bit asks for that byte's sign.
# The two constants list the upper bytes of the eight magnitudes in fp16, whose lower bytes are zero.
_UNPACK_E2M1 = tl.constexpr("""{
    .reg .b32 sizes, lows, signs, a, b;
    and.b32 sizes, $4, 0x77777777;
    prmt.b32 a, 0x3E3C3800, 0x46444240, sizes;
    shr.b32 sizes, sizes, 16;
    prmt.b32 b, 0x3E3C3800, 0x46444240, sizes;
    shl.b32 lows, $4, 4;
    prmt.b32 signs, lows, $4, 0xD9C8; and.b32 signs, signs, 0x80808080; or.b32 a, a, signs;
    prmt.b32 signs, lows, $4, 0xFBEA; and.b32 signs, signs, 0x80808080; or.b32 b, b, signs;
    prmt.b32 $0, a, 0, 0x2404; prmt.b32 $1, b, 0, 0x2404;
    prmt.b32 $2, a, 0, 0x3414; prmt.b32 $3, b, 0, 0x3414;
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
def nearest_size(scaled: tl.tensor, limit: tl.tensor, dtype: DType) -> tl.tensor:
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
def scale_to_int8(x: tl.tensor, factor: tl.tensor, arch: tl.constexpr) -> tl.tensor:
    """`round_to_int8` of x times `factor`, four values at a time.

    Left to itself the compiler widens all of x before it packs any codes, which takes twice the registers.
    """
    if arch >= 90 and x.dtype != tl.float32:
        text: tl.constexpr = _BF16_TO_INT8 if x.dtype == tl.bfloat16 else _F16_TO_INT8
        codes = tl.inline_asm_elementwise(text, "=r,r,r,f,f,f,f", [x, factor], tl.uint8, is_pure=True, pack=4)
    else:
        codes = round_to_int8(x.to(tl.float32) * factor, arch)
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
        size = as_bits(rebiased) >> (23 - dtype.mantissa_bits)
        codes = size | (as_bits(x) >> 31 & (1 << (dtype.bits - 1)))
        if not dtype.negative_zero:
            codes = tl.where(size == 0, 0, codes)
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


@triton.jit
def decode_pairs(pairs: tl.tensor, dtype: DType, arch: tl.constexpr) -> tl.tensor:
    """The values of 4-bit codes, two to a byte with the first in the low nibble. The last axis doubles."""
    if arch >= 90 and dtype.exponent_bits > 0:
        halves = tl.inline_asm_elementwise(_UNPACK_E2M1, "=r,=r,=r,=r,r", [pairs], (tl.float16, tl.float16), True, 4)
        x = tl.interleave(halves[0], halves[1]).to(tl.float32)
    else:
        x = decode(tl.interleave(pairs, pairs >> 4), dtype)
    return x
