"""One-byte scales to and from the 128×4 tiles that Blackwell's block-scaled matmuls read."""

import torch
from torch import Tensor

from fp8q._kernels.config import swizzled_shape
from fp8q._ops import library
from fp8q._ops.checks import check_shape, check_size, check_tensor
from fp8q._ops.eager import replayed
from fp8q._ops.options import SCALE_BYTES, count_rows

_DTYPES = (*SCALE_BYTES, torch.float8_e4m3fn)  # NVFP4's scales use the same tiles


@replayed
def swizzle_scales(scales: Tensor) -> Tensor:
    """Scales [..., C], with R rows in all, as [R rounded up to 128, C rounded up to 4], padded with zeros."""
    check_tensor("scales", scales, _DTYPES, 1)
    rows = scales.view(torch.uint8).reshape(count_rows(scales.shape), scales.shape[-1])
    return library.swizzle(rows).view(scales.dtype)


@replayed
def unswizzle_scales(swizzled: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `swizzle_scales`, as [rows, columns]. `swizzled` may be flat."""
    check_tensor("swizzled", swizzled, _DTYPES)
    check_size("rows", rows, least=0)
    check_size("columns", columns, least=0)
    padded_rows, padded_cols = swizzled_shape(rows, columns)
    check_shape("swizzled", swizzled, (padded_rows, padded_cols), (padded_rows * padded_cols,))
    return library.unswizzle(swizzled.view(torch.uint8), rows, columns).view(swizzled.dtype)
