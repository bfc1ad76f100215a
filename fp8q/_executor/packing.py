"""Quantized matrices between their stored form and the form that kernels take."""

from functools import cache
from operator import attrgetter

import numpy as np

from fp8q._checkpoint.folder import Paths
from fp8q._dtypes import E4M3, E8M0, DType
from fp8q._executor.views import TensorView
from fp8q._kernels.interface import Bytes, Coded, Context, Floats
from fp8q._kernels.swizzle import TILE_ROWS, swizzled_shape, unswizzle
from fp8q._schemes import WHOLE
from fp8q._weights import Encoding, Part

# With a larger global scale, the least E4M3 scale would have no finite reciprocal.
_MOST_GLOBAL = np.float32(2.0**118)


def row_multiple(encoding: Encoding) -> int:
    """Where the matrix may be cut."""
    return TILE_ROWS if encoding.scheme.swizzled else encoding.scheme.block[0] or 1


def part_views(paths: Paths, part: Part, encoding: Encoding) -> list[TensorView]:
    """The codes, the scales, and the global scale if there is one."""
    module, scheme = part.module, encoding.scheme
    grid = scheme.grid(part.rows, part.columns)
    scale_rows, tile = (swizzled_shape(*grid)[0], TILE_ROWS) if scheme.swizzled else (grid[0], 1)

    def view(field: str, rows: int, share: int, tile: int = 1) -> TensorView:
        size, pick = getattr(module, field).size // part.slots, attrgetter(field)
        start, width = part.slot * size, size // rows
        return TensorView(paths, lambda weight: pick(weight.modules[part.place]), start, rows, width, share, tile=tile)

    views = [view("codes", module.codes.shape[-2], 1), view("scales", scale_rows, scheme.block[0], tile)]
    return [*views, view("global_scale", 1, WHOLE)] if module.global_scale else views


def to_coded(stored: list[Bytes], part: Part, encoding: Encoding, rows: int) -> Coded:
    """The kernels' view of `rows` rows, read along `part_views`."""
    scheme, module = encoding.scheme, part.module
    codes, raw = stored[:2]
    if scheme.swizzled:
        raw = unswizzle(raw, *scheme.grid(rows, part.columns))
    with np.errstate(all="ignore"):  # a damaged scale shows up as error, not as a warning
        scales = _byte_values(scheme.scales)[raw] if scheme.scales.bits == 8 else _floats(raw, module.scales.dtype)
        if module.global_scale:
            outer = _floats(stored[2], module.global_scale.dtype)
            scales = scales / outer if encoding.global_scale_divides else scales * outer
    if codes.shape[2] > scheme.codes.row_bytes(part.columns):  # ComfyUI pads
        codes = np.ascontiguousarray(codes[..., : scheme.codes.row_bytes(part.columns)])
    return Coded(codes, scales, scheme.codes, scheme.block, encoding.high_nibble_first)


def shared_context(encoding: Encoding, amax: float) -> Context:
    """What follows from the largest magnitude in a fused set."""
    if not encoding.scheme.has_global_scale:
        return Context(amax)
    reach = np.float32(E4M3.qmax * encoding.scheme.codes.qmax)
    floored = max(np.float32(amax), reach / _MOST_GLOBAL) if amax else reach
    if encoding.global_scale_divides:
        return Context(amax, divisor=float(reach / floored))
    return Context(amax, multiplier=float(floored / reach))


def narrowed(scales: Bytes, dtype: str) -> Bytes:
    """fp32 scales as BF16 or F16, which a recipe has already rounded them to."""
    if dtype == "BF16":
        return (scales.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    return scales.view(np.float32).astype(np.float16).view(np.uint8)


def _floats(raw: Bytes, dtype: str) -> Floats:
    if dtype == "BF16":
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return raw.view(np.float16).astype(np.float32) if dtype == "F16" else raw.view(np.float32)


@cache
def _byte_values(dtype: DType) -> Floats:
    """What each byte of an E8M0 or E4M3 scale stands for."""
    byte = np.arange(256)
    if dtype == E8M0:
        return np.where(byte == 255, np.nan, 2.0 ** (byte - dtype.bias)).astype(np.float32)
    exponent, mantissa = np.divmod(byte & 127, 2**dtype.mantissa_bits)
    size = (mantissa / 2**dtype.mantissa_bits + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - dtype.bias)
    return (np.where(size > dtype.qmax, np.nan, size) * np.where(byte > 127, -1, 1)).astype(np.float32)
