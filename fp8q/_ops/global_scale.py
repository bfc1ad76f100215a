"""NVFP4's global scale, worked out on the tensor's own device so that nothing waits for a GPU."""

from math import nan

import torch
from torch import Tensor

from fp8q._dtypes import E4M3, DType
from fp8q._kernels.interface import MAX_GLOBAL_SCALE


def global_scales(amaxes: Tensor, codes: DType, divides: bool) -> Tensor:
    """For each amax, the global scale under which it takes the largest code and the largest E4M3 scale."""
    largest = E4M3.qmax * codes.qmax
    # A GPU divides exactly only by a tensor. For a Python number it multiplies by the reciprocal.
    largest_product = torch.full_like(amaxes, largest)
    floored = torch.where(amaxes == 0, largest_product, amaxes.clamp_min(largest / MAX_GLOBAL_SCALE))
    return largest_product / floored if divides else floored / largest_product


def nan_if_unusable(global_scale: Tensor) -> Tensor:
    """A copy, which is NaN if the kernels cannot work with the value. To raise an error would mean to wait."""
    within_range = global_scale.clamp(1 / MAX_GLOBAL_SCALE, MAX_GLOBAL_SCALE)
    return global_scale.masked_fill(global_scale != within_range, nan)
