"""Int8 codes straight from 16-bit values, for a kernel that has few registers to spare."""

import triton
import triton.language as tl

from fp8q._kernels.cuda.programs.codec import round_to_int8

# Operands 1 and 2 hold two values each, and 3 to 6 are their factors.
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
