"""E2M1 codes, eight to a word. Hopper has no conversion to them, so this makes two at a time with bf16 arithmetic.

1. An fp32 magnitude is cut to bf16, with the last bit set if anything was lost. That cannot change its nearest code.
2. Codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6, so the code of x is the least of 2x, x + 2 and x / 2 + 4.
3. From 128 on, bf16's spacing is 1. Adding 128 thus rounds to an integer, ties to even, and leaves it in the low bits.
"""

import triton
import triton.language as tl

from fp8q._dtypes import DType
from fp8q._kernels.cuda.programs.codec import as_bits, encode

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


@triton.jit
def _columns(x: tl.tensor) -> tl.tuple:
    """[N, C] as C tensors of [N, 1]."""
    if x.shape[1] == 1:
        columns = (x,)
    else:
        left, right = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
        columns = _columns(left) + _columns(right)
    return columns


@triton.jit
def encode_words(scaled: tl.tensor, limit: tl.tensor, e2m1: DType, arch: tl.constexpr) -> tl.tensor:
    """Values [N, 8], clamped to ±limit, as words [N, 1] that have the first code in the lowest nibble."""
    if arch >= 90:
        operands = _columns(scaled) + (limit,)  # noqa: RUF005 (Triton cannot unpack a tuple)
        words = tl.inline_asm_elementwise(_ENCODE, "=r,f,f,f,f,f,f,f,f,f", operands, tl.uint32, is_pure=True, pack=1)
    else:
        sizes = encode(tl.minimum(tl.abs(scaled), limit), e2m1)
        codes = (as_bits(scaled) >> 28 & 8 | sizes).to(tl.uint32)
        words = tl.sum(codes << 4 * tl.arange(0, 8), 1, keep_dims=True)
    return words
