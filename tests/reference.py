"""The arithmetic in slow, obvious eager torch on the CPU. Both back ends must equal it byte for byte."""

import ml_dtypes
import numpy as np
import torch

from fp8q._dtypes import E2M1, E4M3, E8M0, INT4, INT8
from fp8q._kernels.config import KernelConfig
from fp8q._kernels.interface import Context
from fp8q._schemes import WHOLE

# Written out, and not imported, so that a wrong edit to the package's own values fails the tests.
SCALE_FLOOR = 2.0**-128 + 2.0**-149
SEARCH_MARGIN = 1 - 2.0**-12


def f32(number):
    return torch.tensor(number, dtype=torch.float32)


def divide(a, b):
    """IEEE division: torch multiplies by the reciprocal when the divisor is a scalar."""
    a, b = torch.broadcast_tensors(a, b)
    return a.contiguous() / b.contiguous()


def encode(values, dtype):
    """Round fp32 values within the type's range to nearest even: one uint8 for each code."""
    if dtype == INT8:
        return values.round().to(torch.int8).view(torch.uint8)
    if dtype == INT4:
        return values.round().to(torch.int8).view(torch.uint8) & 15
    if dtype == E2M1:
        return torch.from_numpy(values.numpy().astype(ml_dtypes.float4_e2m1fn).view(np.uint8))
    return values.to(getattr(torch, dtype.torch_name)).view(torch.uint8)


def decode(codes, dtype):
    if dtype == INT4:
        return torch.from_numpy(codes.numpy().view(ml_dtypes.int4).astype(np.float32))
    if dtype == E2M1:
        return torch.from_numpy(codes.numpy().view(ml_dtypes.float4_e2m1fn).astype(np.float32))
    return codes.view(getattr(torch, dtype.torch_name)).float()


def pack(codes):
    codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
    even, odd = codes[:, 0::2], codes[:, 1::2]
    return odd << 4 | even


def unpack(packed, columns):
    nibbles = packed & 15, packed >> 4
    return torch.stack(nibbles, -1).flatten(1)[:, :columns]


def swizzle(scales):
    rows, columns = scales.shape
    padded_rows, padded_cols = -(-rows // 128) * 128, -(-columns // 4) * 4
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    flat = scales.new_zeros(padded_rows * padded_cols)
    flat[((r // 128) * (padded_cols // 4) + c // 4) * 512 + (r % 32) * 16 + (r % 128 // 32) * 4 + c % 4] = scales
    return flat.view(padded_rows, padded_cols)


def blocks(matrix, block):
    """[block rows, rows in a block, block columns, columns in a block], padded with zeros."""
    rows, columns = matrix.shape
    block_rows, block_cols = block[0] or rows, block[1] or columns
    padded = torch.nn.functional.pad(matrix, (0, -columns % block_cols, 0, -rows % block_rows))
    return padded.view(-1, block_rows, padded.shape[1] // block_cols, block_cols)


def spread(per_block, block, shape):
    """One value for each block, repeated over the block's elements."""
    block_rows, block_cols = block[0] or shape[0], block[1] or shape[1]
    return per_block.repeat_interleave(block_rows, 0).repeat_interleave(block_cols, 1)[: shape[0], : shape[1]]


def round_scale(wanted, config):
    """The scale that the reader will hold, as fp32."""
    if config.scales == E4M3:
        return decode(encode(wanted.clamp(2.0**-9, E4M3.qmax), E4M3), E4M3)
    scale = wanted.clamp_min(SCALE_FLOOR)
    if config.pow2 or config.scales == E8M0:
        fraction, exponent = torch.frexp(scale.double())
        scale = (2.0 ** (exponent - (fraction == 0.5).int()).double()).float()
    held = scale.to(getattr(torch, config.held_as.torch_name))
    return torch.where(held.float() < scale, torch.nextafter(held, torch.full_like(held, torch.inf)), held).float()


def effective(scale, context):
    return divide(scale * f32(context.multiplier), f32(context.divisor))


def code_range(scale, config):
    """The least and the greatest code whose products with each scale stay within the ceiling."""
    grid = decode(torch.arange(2**config.codes.bits).to(torch.uint8), config.codes)
    grid = grid[grid.isfinite() & ((grid != -128) | (config.codes != INT8))]
    return torch.where(grid.abs() * scale[..., None] <= config.ceiling, grid, 0).aminmax(dim=-1)


def make_codes(x, scale, config):
    """One uint8 for each element of x, given each block's effective scale."""
    per_block = (*code_range(scale, config), divide(f32(1), scale))
    least, greatest, inverse = (spread(each, config.block, x.shape) for each in per_block)
    return encode((x * inverse).clamp(least, greatest).copysign(x), config.codes)


def absmax_scale(amax, config, context):
    half_range = 7.5 if config.codes == INT4 else config.codes.qmax
    return round_scale(divide(divide(amax, f32(half_range)) * f32(context.divisor), f32(context.multiplier)), config)


def candidate_scales(start, config):
    for step in range(config.search_range.first, config.search_range.last + 1):
        bits = (start.view(torch.int32) + step * config.search_range.stride).clamp_min(0)
        yield round_scale(bits.view(torch.float32), config)


def stored_scales(scale, config):
    """fp32, or uint8 for E8M0 and E4M3."""
    if config.scales == E8M0:
        return (scale.double().log2() + 127).to(torch.uint8)
    return encode(scale, E4M3) if config.scales == E4M3 else scale


def block_errors(x, scale, config, context):
    scale = effective(scale, context)
    restored = decode(make_codes(x, scale, config), config.codes) * spread(scale, config.block, x.shape)
    importance = 1 if context.importance is None else torch.from_numpy(context.importance).double()
    return blocks((x.double() - restored.double()) ** 2 * importance, config.block).sum((1, 3))


def search(x, start, config, context):
    best, least = start, block_errors(x, start, config, context) * SEARCH_MARGIN
    for scale in candidate_scales(start, config):
        error = block_errors(x, scale, config, context)
        best, least = torch.where(error < least, scale, best), torch.where(error < least, error, least)
    return best


def quantize(weight, config: KernelConfig, context: Context | None = None, eps=0.0):
    """Return uint8 codes, two to a byte if they have 4 bits, and scales as they are stored."""
    x = weight.float()
    amax = blocks(x.abs(), config.block).amax((1, 3)).clamp_min(eps)
    if context and config.block == (WHOLE, WHOLE):
        amax = torch.full_like(amax, context.amax)
    context = context or Context()
    scale = absmax_scale(amax, config, context)
    if config.search_range.first < config.search_range.last:
        scale = search(x, scale, config, context)
    codes = make_codes(x, effective(scale, context), config)
    if config.codes.bits == 4:
        codes = pack(codes)
    return codes, stored_scales(scale, config)


def scale_values(scales, config: KernelConfig, context: Context | None = None):
    """Stored scales as the fp32 values that multiply the codes."""
    if config.scales == E8M0:
        return (2.0 ** (scales.double() - 127)).float()
    return effective(decode(scales, E4M3), context or Context()) if config.scales == E4M3 else scales


def dequantize(codes, scales, config: KernelConfig, columns, context: Context | None = None):
    if config.codes.bits == 4:
        codes = unpack(codes, columns)
    return decode(codes, config.codes) * spread(scale_values(scales, config, context), config.block, codes.shape)


def sqnr_db(original, restored):
    original, restored = original.double(), restored.double()
    return (10 * torch.log10(original.square().sum() / (original - restored).square().sum())).item()
