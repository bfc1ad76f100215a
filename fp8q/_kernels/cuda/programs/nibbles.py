"""Packed 4-bit codes, with the first in the lowest nibble.

Hopper has no conversions for E2M1. Decoding looks the codes up, and encoding makes two at a time with bf16 arithmetic:

1. An fp32 magnitude is cut to bf16, with the last bit set if anything was lost. That cannot change its nearest code.
2. Codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6, so the code of x is the least of 2x, x + 2 and x / 2 + 4.
3. From 128 on, bf16's spacing is 1. Adding 128 thus rounds to an integer, ties to even, and leaves it in the low bits.
"""

import triton
import triton.language as tl

from fp8q._dtypes import DType
from fp8q._kernels.cuda.programs.codec import as_bits, decode, encode
from fp8q._kernels.cuda.programs.tiles import halves

_BF16 = {"half": 0x3F00, "one": 0x3F80, "two": 0x4000, "n128": 0x4300, "n130": 0x4302, "n132": 0x4304}
_CONSTANTS = "".join(f".reg .b32 {name}; mov.b32 {name}, {bits << 16 | bits};" for name, bits in _BF16.items())
# Operands 1 to 8 are the values, and 9 is the limit. Values i and i + 4 make a pair, one for each half of the word.
_PAIRS = "".join(
    f"""
    prmt.b32 upper{i}, ${i + 1}, ${i + 5}, 0x7632;
    prmt.b32 lost, ${i + 1}, ${i + 5}, 0x5410;
    min.u16x2 lost, lost, last_bits;
    and.b32 x, upper{i}, 0x7FFF7FFF; or.b32 x, x, lost; min.u16x2 x, x, limit;
    fma.rn.bf16x2 a, x, two, n128; fma.rn.bf16x2 b, x, one, n130; fma.rn.bf16x2 c, x, half, n132;
    min.u16x2 a, a, b; min.u16x2 a, a, c;
    mad.lo.u32 word, a, {16**i}, word;"""
    for i in range(4)
)
_START = -0x43004300 * 0x1111 % 2**32  # cancels the 128 that each code carries into the sum
_ENCODE = tl.constexpr(f"""{{
    .reg .b32 upper<4>, lost, last_bits, limit, x, a, b, c, word, even_signs, odd_signs;
    {_CONSTANTS}
    mov.b32 last_bits, 0x00010001; prmt.b32 limit, $9, $9, 0x3232; mov.b32 word, {_START};
    {_PAIRS}
    prmt.b32 even_signs, upper0, upper2, 0x7351; shr.u32 even_signs, even_signs, 4;
    prmt.b32 odd_signs, upper1, upper3, 0x7351;
    and.b32 even_signs, even_signs, 0x08080808; or.b32 word, word, even_signs;
    and.b32 odd_signs, odd_signs, 0x80808080; or.b32 $0, word, odd_signs;
}}""")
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
def _columns(x: tl.tensor) -> tl.tuple:
    """[N, C] as C tensors of [N, 1]."""
    if x.shape[1] == 1:
        columns = (x,)
    else:
        left, right = halves(x)
        columns = _columns(left) + _columns(right)
    return columns


@triton.jit
def encode_words(scaled: tl.tensor, limit: tl.tensor, e2m1: DType, arch: tl.constexpr) -> tl.tensor:
    """Values [N, 8], clamped to ±limit, as words [N, 1] that have the first code in the lowest nibble."""
    if arch >= 90:
        operands = _columns(scaled) + (limit,)  # noqa: RUF005 (Triton cannot unpack a tuple)
        words = tl.inline_asm_elementwise(_ENCODE, "=r,f,f,f,f,f,f,f,f,f", operands, tl.uint32, is_pure=True, pack=1)
    else:
        magnitudes = encode(tl.minimum(tl.abs(scaled), limit), e2m1)
        codes = (as_bits(scaled) >> 28 & 8 | magnitudes).to(tl.uint32)
        words = tl.sum(codes << 4 * tl.arange(0, 8), 1, keep_dims=True)
    return words


@triton.jit
def decode_pairs(pairs: tl.tensor, dtype: DType, arch: tl.constexpr) -> tl.tensor:
    """The values of 4-bit codes, two to a byte with the first in the low nibble. The last axis doubles."""
    if arch >= 90 and dtype.exponent_bits > 0:
        parts = tl.inline_asm_elementwise(_UNPACK_E2M1, "=r,=r,=r,=r,r", [pairs], (tl.float16, tl.float16), True, 4)
        x = tl.interleave(parts[0], parts[1]).to(tl.float32)
    else:
        x = decode(tl.interleave(pairs, pairs >> 4), dtype)
    return x
