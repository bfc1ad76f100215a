"""Rounding activations as serving engines do, and turning the codes back into floats."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8q._activations import input_qmax
from fp8q._dtypes import E4M3, E8M0, DType
from fp8q._schemes import WHOLE, Scheme

_TINY = torch.finfo(torch.float32).tiny
_EXPONENT_BITS = 0x7F800000


def fake_quantize(inputs: Tensor, scheme: Scheme, scale: Tensor | None = None) -> Tensor:
    """The values that the scheme's codes and scales give for `inputs`, which are [..., tokens, columns].

    `scale` is the stored scale for the whole input, as a multiplier. Without it every scale is computed from the
    inputs, and each [tokens, columns] matrix counts as a tensor of its own.
    """
    values, codes, group = inputs.float(), scheme.codes, scheme.block[1]
    if scheme.needs_amax and scale is None:
        scale = _amax(values, (-2, -1) if values.ndim > 1 else -1) / input_qmax(scheme)
    if scheme.block == (WHOLE, WHOLE):
        assert scale is not None
        return _round(values, scale, codes).to(inputs.dtype)
    columns = values.shape[-1]
    groups = pad(values, (0, -columns % group)).unflatten(-1, (-1, group)) if group else values.unsqueeze(-2)
    scales = _amax(groups, -1) / codes.qmax
    if scheme.scales == E8M0:
        scales = scales.log2().ceil().exp2()
    elif scheme.scales == E4M3:
        assert scale is not None
        scales = _round(scales, scale.unsqueeze(-1), E4M3)
    return _round(groups, scales, codes).flatten(-2)[..., :columns].to(inputs.dtype)


def fake_quantize_asymmetric(
    inputs: Tensor, scheme: Scheme, scale: Tensor | None = None, zero_point: Tensor | None = None
) -> Tensor:
    """The same for integer codes with a zero point, and one scale for each token or for the whole input."""
    values, lowest, highest = inputs.float(), -scheme.codes.qmax - 1, scheme.codes.qmax
    if scale is None or zero_point is None:
        over = (-2, -1) if scheme.block == (WHOLE, WHOLE) else (-1,)
        low, high = values.amin(over, keepdim=True).clamp_max(0), values.amax(over, keepdim=True).clamp_min(0)
        scale = ((high - low) / (highest - lowest)).clamp_min(_TINY)
        zero_point = (lowest - low / scale).round()
    codes = ((values / scale).round() + zero_point).clamp(lowest, highest)
    return ((codes - zero_point) * scale).to(inputs.dtype)


def _amax(values: Tensor, over: int | tuple[int, int]) -> Tensor:
    return values.abs().amax(over, keepdim=True)


def _round(values: Tensor, scales: Tensor, codes: DType) -> Tensor:
    """The nearest code times the scale. Ties go to the even code, and values out of range are clipped."""
    scaled = (values / scales.clamp_min(_TINY)).clamp_(codes.qmin, codes.qmax)
    if not codes.exponent_bits:
        return scaled.round_().mul_(scales)
    power_of_two = (scaled.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    step = power_of_two.clamp_min_(2.0 ** (1 - codes.bias)).mul_(2.0**-codes.mantissa_bits)
    return scaled.div_(step).round_().mul_(step).mul_(scales)
