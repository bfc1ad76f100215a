"""The functions of `fp8q.compat`: each translates another project's conventions, and calls an op."""

from typing import Literal

import torch
from torch import Tensor

from fp8q._dtypes import INT8
from fp8q._errors import UsageError
from fp8q._ops import library
from fp8q._ops.checks import check_buffer, check_companion, check_size, check_tensor
from fp8q._ops.dequantize import dequantize_mxfp8
from fp8q._ops.eager import replayed
from fp8q._ops.options import CODE_TYPES, VALUE_TYPES
from fp8q._ops.quantize import quantize_columns_transposed, quantize_groups, quantize_mxfp8, quantize_rows

_ACT_QUANT_FLOOR = 1e-4
_INDEX_TYPES = (torch.int32, torch.int64)


def _as_codes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.float8_e4m3fn) if tensor.dtype == torch.uint8 else tensor


@replayed
def act_quant(x: Tensor, block_size: int = 128, scale_fmt: str | None = None) -> tuple[Tensor, Tensor]:
    """SGLang: E4M3 groups, whose amax is at least 1e-4. Any `scale_fmt` makes the scales powers of two."""
    check_size("block_size", block_size)
    return quantize_groups(x, block_size, pow2=scale_fmt is not None, eps=_ACT_QUANT_FLOOR)


@replayed
def get_valid_kv_indices(page_table_1: Tensor, kv_indptr: Tensor, kv_indices: Tensor, bs: int) -> None:
    """SGLang: for each row b < bs, copy its entries other than -1 to `kv_indices`, from `kv_indptr[b]` on.

    Entries that would fall outside `kv_indices` are dropped.
    """
    check_tensor("page_table_1", page_table_1, _INDEX_TYPES)
    check_companion("kv_indptr", kv_indptr, _INDEX_TYPES, page_table_1)
    check_buffer("kv_indices", kv_indices, _INDEX_TYPES, page_table_1)
    check_size("bs", bs, least=0)
    if page_table_1.dim() != 2 or kv_indptr.dim() != 1 or page_table_1.shape[0] < bs or kv_indptr.shape[0] < bs:
        raise UsageError(
            f"With bs={bs}, page_table_1 must be [bs, topk] and kv_indptr [bs + 1], "
            f"not {list(page_table_1.shape)} and {list(kv_indptr.shape)}."
        )
    library.compact_page_table(page_table_1[:bs], kv_indptr, kv_indices)


@replayed
def mxfp8_quantize(
    input: Tensor, is_sf_swizzled_layout: bool = True, alignment: int = 32, enable_pdl: bool | None = None
) -> tuple[Tensor, Tensor]:
    """FlashInfer: MXFP8 with flat scales. On the CPU the codes are uint8 and `alignment` is ignored."""
    check_tensor("input", input, (*VALUE_TYPES, torch.float8_e4m3fn), 1)
    if input.shape[-1] % 32:
        raise UsageError(f"The last dimension of input must be a multiple of 32, not {input.shape[-1]}.")
    codes, scales = quantize_mxfp8(
        input if input.dtype in VALUE_TYPES else input.bfloat16(),
        swizzled=is_sf_swizzled_layout,
        alignment=32 if input.is_cpu else alignment,
        pdl=enable_pdl is None or enable_pdl,
    )
    return codes.view(torch.uint8) if input.is_cpu else codes, scales.flatten()


@replayed
def mxfp8_dequantize_host(input: Tensor, scale_tensor: Tensor, is_sf_swizzled_layout: bool = True) -> Tensor:
    """FlashInfer: the inverse of `mxfp8_quantize`, in fp32. It also takes CUDA tensors."""
    check_tensor("input", input, (torch.float8_e4m3fn, torch.uint8), 1)
    return dequantize_mxfp8(_as_codes(input), scale_tensor, swizzled=is_sf_swizzled_layout)


@replayed
def fp8_per_token_group_quant_triton(
    x: Tensor,
    group_size: int,
    eps: float = 1e-10,
    dtype: torch.dtype = torch.float8_e4m3fn,
    column_major_scales: bool = False,
    scale_tma_aligned: bool = False,
) -> tuple[Tensor, Tensor]:
    """AngelSlim: FP8 groups, whose amax is at least `eps`. Only column-major scales can be TMA-aligned."""
    columns: Literal["column", "column_tma"] = "column_tma" if scale_tma_aligned else "column"
    return quantize_groups(x, group_size, dtype=dtype, scale_layout=columns if column_major_scales else "row", eps=eps)


@replayed
def sgl_per_token_quant_fp8(input: Tensor, output_q: Tensor, output_s: Tensor) -> None:
    """SGLang: one scale for each row, into the caller's buffers, which may have rows to spare.

    The codes take the dtype of `output_q`; uint8 stands for E4M3.
    """
    check_tensor("input", input, VALUE_TYPES, 2)
    check_buffer("output_q", output_q, (*CODE_TYPES, torch.uint8), input)
    check_buffer("output_s", output_s, (torch.float32,), input)
    if output_q.shape[1:] != input.shape[1:]:
        raise UsageError(f"output_q must have the shape {list(input.shape)}, or more rows, not {list(output_q.shape)}.")
    codes, scales = (torch.atleast_1d(buffer)[: input.shape[0]] for buffer in (_as_codes(output_q), output_s))
    quantize_rows(input, dtype=codes.dtype, out=(codes, scales))


def quantize_columnwise_and_transpose(x: Tensor) -> tuple[Tensor, Tensor]:
    """bitsandbytes: int8 codes [N, M], and each column's largest magnitude, not its scale, in fp16."""
    codes, scales = quantize_columns_transposed(x)
    return codes, (scales * INT8.qmax).half()
