"""The public inverses. Each returns codes * scale, computed in fp32 and rounded to `dtype` without overflow.

Scales that a quantizer gives as fp32 may also be bf16, fp16 or E8M0, as checkpoints hold them. uint8 stands for E8M0.
"""

import torch
from torch import Tensor

from fp8q._ops import library
from fp8q._ops.checks import (
    check_block,
    check_companion,
    check_dtype,
    check_global_scale,
    check_shape,
    check_size,
    check_tensor,
)
from fp8q._ops.eager import replayed
from fp8q._ops.options import (
    CODE_TYPES,
    E8M0_LAYOUTS,
    FP4_PAIRS,
    SCALE_BYTES,
    SCALE_TYPES,
    VALUE_TYPES,
    Options,
    count_rows,
    fp4_scale_shape,
    mxfp8_options,
    scale_shape,
)
from fp8q._schemes import MXFP4, NVFP4, WHOLE


def _check_flat_or_shaped(scales: Tensor, shape: tuple[int, ...]) -> None:
    """Matmul libraries pass one-byte scales flat."""
    check_shape("scales", scales, shape, (count_rows(shape) * shape[-1],))


def _dequantize(
    codes: Tensor, scales: Tensor, dtype: torch.dtype, options: Options, transposed: bool = False
) -> Tensor:
    check_dtype("dtype", dtype, VALUE_TYPES)
    shape = scale_shape(codes.shape, options)
    if options.block_rows == WHOLE:
        check_shape("scales", scales, shape, (1,), (1, 1))
    elif options.block_cols == WHOLE:
        check_shape("scales", scales, shape[:-1], shape)
    elif options.layout in E8M0_LAYOUTS:
        _check_flat_or_shaped(scales, shape)
    else:
        check_shape("scales", scales, shape)
    layout = options.layout
    if scales.dtype in SCALE_BYTES:
        scales, layout = scales.view(torch.uint8), "mx_swizzled" if options.swizzled else "mx"
    return library.dequantize(
        codes, scales.reshape(shape), dtype, transposed, options.block_rows, options.block_cols, layout
    )


def _check(codes: Tensor, scales: Tensor, dimensions: int) -> None:
    check_tensor("codes", codes, CODE_TYPES, dimensions)
    check_companion("scales", scales, SCALE_TYPES, codes)


@replayed
def dequantize_rows(codes: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.float32) -> Tensor:
    """The inverse of `quantize_rows`. Scales are [..., 1] or [...]."""
    _check(codes, scales, 1)
    return _dequantize(codes, scales, dtype, Options(codes.dtype, 1, WHOLE))


@replayed
def dequantize_groups(
    codes: Tensor, scales: Tensor, group_size: int = 128, *, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The inverse of `quantize_groups`, for scales in any layout."""
    _check(codes, scales, 1)
    check_size("group_size", group_size)
    return _dequantize(codes, scales, dtype, Options(codes.dtype, 1, group_size))


@replayed
def dequantize_blocks(
    codes: Tensor, scales: Tensor, block: tuple[int, int] = (128, 128), *, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The inverse of `quantize_blocks`."""
    _check(codes, scales, 2)
    check_block(block)
    return _dequantize(codes, scales, dtype, Options(codes.dtype, block[0], block[1]))


@replayed
def dequantize_tensor(codes: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.float32) -> Tensor:
    """The inverse of `quantize_tensor`."""
    _check(codes, scales, 0)
    return _dequantize(codes, scales, dtype, Options(codes.dtype, WHOLE, WHOLE))


@replayed
def dequantize_mxfp8(
    codes: Tensor, scales: Tensor, *, swizzled: bool = True, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The inverse of `quantize_mxfp8`. The result has the codes' shape, padding included. Scales may be flat.

    Pass swizzled=False for the scales of an `mxfp8` checkpoint; only `mxfp8-swizzled` matches the default. Both layouts
    can have the same shape, and then the wrong choice gives wrong values and no error.
    """
    check_tensor("codes", codes, (torch.float8_e4m3fn,), 1)
    check_companion("scales", scales, SCALE_BYTES, codes)
    return _dequantize(codes, scales, dtype, mxfp8_options(swizzled))


@replayed
def dequantize_mxfp4(codes: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.float32) -> Tensor:
    """The inverse of `quantize_mxfp4`: codes [..., C] give [..., 2 * C]. Scales may be flat."""
    check_tensor("codes", codes, FP4_PAIRS, 1)
    check_companion("scales", scales, SCALE_BYTES, codes)
    shape = fp4_scale_shape(codes.shape, MXFP4)
    _check_flat_or_shaped(scales, shape)
    check_dtype("dtype", dtype, VALUE_TYPES)
    return library.dequantize_mxfp4(codes.view(torch.uint8), scales.view(torch.uint8).reshape(shape), dtype)


@replayed
def dequantize_nvfp4(
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor,
    *,
    swizzled: bool = True,
    global_scale_divides: bool = True,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The inverse of `quantize_nvfp4`: codes [..., C] give [..., 2 * C]. Scales may be flat, or E4M3 as uint8.

    Pass swizzled=False for the scales of an `nvfp4` checkpoint, and global_scale_divides=False too if it is ModelOpt's.
    Both layouts can have the same shape, and then the wrong choice gives wrong values and no error.
    """
    check_tensor("codes", codes, FP4_PAIRS, 1)
    check_companion("scales", scales, (torch.float8_e4m3fn, torch.uint8), codes)
    shape = fp4_scale_shape(codes.shape, NVFP4, swizzled)
    _check_flat_or_shaped(scales, shape)
    check_global_scale(global_scale, codes)
    check_dtype("dtype", dtype, VALUE_TYPES)
    return library.dequantize_nvfp4(
        codes.view(torch.uint8), scales.reshape(shape), dtype, global_scale, bool(global_scale_divides), bool(swizzled)
    )


@replayed
def dequantize_columns_transposed(codes: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.float32) -> Tensor:
    """The inverse of `quantize_columns_transposed`: codes [..., N, M] and scales [..., N] give [..., M, N]."""
    _check(codes, scales, 2)
    return _dequantize(codes, scales, dtype, Options(codes.dtype, 1, WHOLE), transposed=True)
