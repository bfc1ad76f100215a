"""The public quantizers. Each takes bf16, fp16 or fp32 and returns (codes, scales), with x ≈ codes * scale.

Scales are not rounded to a model's dtype, as those of a compressed-tensors checkpoint are, so its bytes can differ.
"""

from numbers import Real
from typing import Literal

import torch
from torch import Tensor

from fp8q._dtypes import F32
from fp8q._errors import UsageError
from fp8q._ops import library
from fp8q._ops.checks import (
    check_block,
    check_buffer,
    check_dtype,
    check_global_scale,
    check_shape,
    check_size,
    check_tensor,
)
from fp8q._ops.eager import replayed
from fp8q._ops.options import CODE_TYPES, COLUMN_ALIGNMENTS, VALUE_TYPES, Options, mxfp8_options
from fp8q._schemes import WHOLE


def _quantize(x: Tensor, dimensions: int, options: Options) -> tuple[Tensor, Tensor]:
    check_tensor("x", x, VALUE_TYPES, dimensions)
    check_dtype("dtype", options.dtype, CODE_TYPES)
    return library.quantize(x, *options)


@replayed
def quantize_rows(
    x: Tensor, *, dtype: torch.dtype = torch.float8_e4m3fn, out: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """One scale for each row: x [..., K] gives codes [..., K] and fp32 scales [..., 1].

    out: contiguous (codes, scales) to fill and return. Its scales may also be [...].
    """
    if out is None:
        return _quantize(x, 1, Options(dtype, 1, WHOLE))
    check_tensor("x", x, VALUE_TYPES, 1)
    check_dtype("dtype", dtype, CODE_TYPES)
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise UsageError("out must be a pair (codes, scales).")
    codes, scales = out
    check_buffer("the codes buffer", codes, (dtype,), x)
    check_buffer("the scales buffer", scales, (torch.float32,), x)
    check_shape("the codes buffer", codes, x.shape)
    check_shape("the scales buffer", scales, (*x.shape[:-1], 1), x.shape[:-1])
    library.quantize_rows_into(x, codes, scales)
    return codes, scales


@replayed
def quantize_groups(
    x: Tensor,
    group_size: int = 128,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    pow2: bool = False,
    scale_layout: Literal["row", "column", "column_tma"] = "row",
    eps: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """One scale for each run of a row: x [..., M, K] gives fp32 scales [..., M, ceil(K / group_size)].

    pow2: round each scale up to a power of two.
    scale_layout: the scales' strides. With "column" the stride of M is 1; "column_tma" also pads M to a multiple of 4.
    eps: a floor under each group's largest magnitude.
    """
    check_size("group_size", group_size)
    if scale_layout not in ("row", *COLUMN_ALIGNMENTS):
        raise UsageError(f"scale_layout must be 'row', 'column' or 'column_tma', not {scale_layout!r}.")
    if not isinstance(eps, (float, Real, torch.SymFloat)) or not 0 <= eps <= F32.qmax:
        raise UsageError(f"eps must be zero or a positive fp32 value, not {eps!r}.")
    return _quantize(x, 1, Options(dtype, 1, group_size, scale_layout, bool(pow2), float(eps)))


@replayed
def quantize_blocks(
    x: Tensor, block: tuple[int, int] = (128, 128), *, dtype: torch.dtype = torch.float8_e4m3fn, pow2: bool = False
) -> tuple[Tensor, Tensor]:
    """One scale for each block: x [..., M, K] gives fp32 scales [..., ceil(M / block[0]), ceil(K / block[1])]."""
    check_block(block)
    return _quantize(x, 2, Options(dtype, block[0], block[1], pow2=bool(pow2)))


@replayed
def quantize_tensor(x: Tensor, *, dtype: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    """One scale for all of x, as an fp32 tensor with no dimensions."""
    return _quantize(x, 0, Options(dtype, WHOLE, WHOLE))


@replayed
def quantize_mxfp8(x: Tensor, *, swizzled: bool = True, alignment: int = 32, pdl: bool = True) -> tuple[Tensor, Tensor]:
    """E4M3 codes [..., P] and an E8M0 scale, as uint8, for each 32 of them. P is K padded with zeros to `alignment`.

    swizzled: scales are as `swizzle_scales` returns them, leading dimensions as rows; else [..., ceil(P / 32)].
        The default is the command line's `mxfp8-swizzled`, and swizzled=False is its `mxfp8`.
    pdl: use programmatic dependent launch where the GPU has it.
    """
    check_size("alignment", alignment)
    return _quantize(x, 1, mxfp8_options(swizzled, alignment, bool(pdl)))


@replayed
def quantize_mxfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """E2M1 codes, two to a uint8, and an E8M0 scale, as uint8, for each 32 of them.

    x [..., K] gives codes [..., ceil(K / 2)], the even column in the low nibble, and scales [..., ceil(K / 32)].
    """
    check_tensor("x", x, VALUE_TYPES, 1)
    return library.quantize_mxfp4(x)


@replayed
def quantize_nvfp4(
    x: Tensor, global_scale: Tensor | None = None, *, swizzled: bool = True, global_scale_divides: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """Codes as `quantize_mxfp4` packs them, an E4M3 scale for each 16, and one fp32 global scale for all of x.

    global_scale: one number on x's device, to use in place of 2688 / amax. If x holds NaN or Inf and none is given,
        or if it is not between 2**-118 and 2**118, the one that is returned is NaN.
    swizzled: scales are as `swizzle_scales` returns them, leading dimensions as rows; else [..., ceil(K / 16)].
        The command line's `nvfp4` is swizzled=False.
    global_scale_divides: x ≈ codes * scale / global_scale, as in compressed-tensors. ModelOpt's multiplies.
    """
    check_tensor("x", x, VALUE_TYPES, 1)
    if global_scale is not None:
        check_global_scale(global_scale, x)
    return library.quantize_nvfp4(x, global_scale, bool(global_scale_divides), bool(swizzled))


@replayed
def quantize_columns_transposed(x: Tensor) -> tuple[Tensor, Tensor]:
    """One scale for each column: x [..., M, N] gives int8 codes [..., N, M] and fp32 scales [..., N]."""
    check_tensor("x", x, VALUE_TYPES, 2)
    return library.quantize_columns(x)
