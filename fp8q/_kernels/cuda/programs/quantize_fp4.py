"""MXFP4 and NVFP4 for `ops`: the bytes of `quantize`, with no search and no error sums.

At four bits a code, instructions limit the speed before memory does, and `quantize` runs too many of them. Here
each thread has whole blocks, so that no two threads work out the same scale.
"""

import triton
import triton.language as tl

from fp8q._dtypes import E2M1, E4M3
from fp8q._kernels.config import KernelConfig
from fp8q._kernels.cuda.launch import Shape, Spec
from fp8q._kernels.cuda.programs.codec import NAN, NAN_E4M3, as_bits, as_floats, is_finite, larger
from fp8q._kernels.cuda.programs.nibbles import encode_words
from fp8q._kernels.cuda.programs.scales import code_limit, reciprocal, round_scale, stored_scale
from fp8q._kernels.cuda.programs.tiles import (
    Elements,
    await_inputs,
    find_blocks,
    halves,
    have_scales,
    load_values,
    scale_offsets,
)
from fp8q._kernels.interface import MAX_GLOBAL_SCALE

_RUN = tl.constexpr(8)  # a run is the values that make one word of codes
_LARGEST_PRODUCT = tl.constexpr(E2M1.qmax * E4M3.qmax)
_MAX_GLOBAL_SCALE = tl.constexpr(MAX_GLOBAL_SCALE)
_E4M3_REBIAS = tl.constexpr(2.0 ** (127 - E4M3.bias))  # from an E4M3 byte in fp32's fields to its value
_WIDEN_BF16 = tl.constexpr("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;")
_LARGER_BF16 = tl.constexpr("max.NaN.xorsign.abs.bf16x2 $0, $1, $2;")
_LARGER_F16 = tl.constexpr("max.NaN.xorsign.abs.f16x2 $0, $1, $2;")


@triton.jit
def _widen(x: tl.tensor, spec: Spec) -> tl.tensor:
    """As fp32. Triton's own conversion takes three instructions for a pair of bf16, and this takes two."""
    if spec.arch >= 90 and spec.values.name == "BF16":
        x = tl.inline_asm_elementwise(_WIDEN_BF16, "=r,=r,r", [x], tl.float32, is_pure=True, pack=2)
    return x.to(tl.float32)


@triton.jit
def _larger_magnitude(a: tl.tensor, b: tl.tensor, spec: Spec) -> tl.tensor:
    """The larger magnitude, with either sign. For 16-bit values one instruction does two pairs."""
    if spec.arch >= 90 and spec.values.bits == 16:
        ptx: tl.constexpr = _LARGER_BF16 if spec.values.name == "BF16" else _LARGER_F16
        magnitude = tl.inline_asm_elementwise(ptx, "=r,r,r", [a, b], a.dtype, is_pure=True, pack=2)
    else:
        magnitude = larger(tl.abs(a), tl.abs(b)).to(a.dtype)
    return magnitude


@triton.jit
def _find_amaxes(runs: tl.tuple, spec: Spec) -> tl.tensor:
    magnitudes = runs[0]
    for run in tl.static_range(1, len(runs)):
        magnitudes = _larger_magnitude(magnitudes, runs[run], spec)
    for _ in tl.static_range(2):  # down to one pair
        left, right = halves(magnitudes)
        magnitudes = _larger_magnitude(left, right, spec)
    return tl.reduce(tl.abs(_widen(magnitudes, spec)), 1, larger, keep_dims=True)


@triton.jit
def _find_global_scale(source: tl.tensor, used: tl.tensor, spec: Spec) -> tl.tensor:
    """Find the global scale, and store it in `used`. One that is out of range is stored as NaN, and acts as 1.

    `source` holds a given global scale, or the results of `amax`.
    """
    if spec.amaxes:
        amax = tl.reduce(tl.load(source + tl.arange(0, spec.amaxes)), 0, larger)
        amax = tl.where(amax == 0, _LARGEST_PRODUCT, larger(amax, _LARGEST_PRODUCT / _MAX_GLOBAL_SCALE))
        found = tl.div_rn(_LARGEST_PRODUCT, amax) if spec.divides else tl.div_rn(amax, _LARGEST_PRODUCT)
    else:
        found = tl.load(source)
    usable = (found >= 1 / _MAX_GLOBAL_SCALE) & (found <= _MAX_GLOBAL_SCALE)
    tl.store(used, as_floats(tl.where(usable, as_bits(found), NAN)), tl.program_id(0) == 0)
    return tl.where(usable, found, 1.0)


@triton.jit
def _e8m0_scales(amax: tl.tensor, config: KernelConfig) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each block's stored scale, the number that multiplies its values, and its largest code."""
    scale = round_scale(tl.div_rn(amax, config.codes.qmax), config)
    return stored_scale(scale, is_finite(amax), config), reciprocal(scale, config), code_limit(scale, config)


@triton.jit
def _e4m3_scales(amax: tl.tensor, global_scale: tl.tensor, spec: Spec) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `_e8m0_scales`. A tile has more blocks than E4M3 has values, so the divisions are done once for each value."""
    config: tl.constexpr = spec.config
    # No scale is zero. That entry repeats the next one, because a division by zero is slow.
    table = as_floats(tl.maximum(tl.arange(0, 128), 1) << 20) * _E4M3_REBIAS
    table = tl.div_rn(table, global_scale) if spec.divides else table * global_scale
    inverses, limits = reciprocal(table, config), code_limit(table, config)

    wanted = tl.div_rn(amax, config.codes.qmax)
    held = round_scale(wanted * global_scale if spec.divides else tl.div_rn(wanted, global_scale), config)
    stored = tl.where(is_finite(amax), as_bits(held * (1 / _E4M3_REBIAS)) >> 20, NAN_E4M3)
    index = stored.reshape(stored.shape[0])
    return stored.to(tl.uint8), tl.gather(inverses, index, 0)[:, None], tl.gather(limits, index, 0)[:, None]


@triton.jit
def _encode_runs(runs: tl.tuple, inverse: tl.tensor, limit: tl.tensor, spec: Spec) -> tl.tensor:
    """[blocks, runs]: a word of codes for each run."""
    if len(runs) == 1:
        words = encode_words(_widen(runs[0], spec) * inverse, limit, spec.config.codes, spec.arch)
    else:
        even, odd = _encode_runs(runs[::2], inverse, limit, spec), _encode_runs(runs[1::2], inverse, limit, spec)
        words = tl.interleave(even, odd)
    return words


@triton.jit
def quantize_fp4(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    global_scale: tl.tensor,
    used: tl.tensor,
    shape: Shape,
    spec: Spec,
) -> None:
    """A block is loaded as separate runs, because Triton would spread one wider load over several threads."""
    width: tl.constexpr = spec.tile.width
    blocks = find_blocks(shape, spec)
    owned = blocks.row < shape.rows
    await_inputs(spec)
    runs: tl.tuple = ()
    for start in tl.static_range(0, width, _RUN):
        elements = Elements(blocks.batch, blocks.row, blocks.column * width + start + tl.arange(0, _RUN), owned)
        runs += (load_values(values, elements, shape, spec),)
    amax = _find_amaxes(runs, spec)
    if spec.config.scales.name == "F8_E4M3":
        stored, inverse, limit = _e4m3_scales(amax, _find_global_scale(global_scale, used, spec), spec)
    else:
        stored, inverse, limit = _e8m0_scales(amax, spec.config)

    words = tl.where(is_finite(amax), _encode_runs(runs, inverse, limit, spec), 0)
    coded = (words[:, :, None] >> 8 * tl.arange(0, 4)).to(tl.uint8).reshape(words.shape[0], width // 2)
    pair = blocks.column * (width // 2) + tl.arange(0, width // 2)
    tl.store(codes + blocks.row * shape.code_stride + pair, coded, owned & (pair < shape.code_stride))
    if spec.swizzled:  # matmuls want zeros in the padding
        stored = tl.where(owned & (blocks.column * width < shape.columns), stored, 0)
    tl.store(scales + scale_offsets(blocks, shape, spec), stored, have_scales(blocks, shape))
