"""fp8q's kernels under the names, arguments and conventions of SGLang, FlashInfer, AngelSlim and bitsandbytes."""

from fp8q._ops.compat import (
    act_quant,
    fp8_per_token_group_quant_triton,
    get_valid_kv_indices,
    mxfp8_dequantize_host,
    mxfp8_quantize,
    quantize_columnwise_and_transpose,
    sgl_per_token_quant_fp8,
)

__all__ = [
    "act_quant",
    "fp8_per_token_group_quant_triton",
    "get_valid_kv_indices",
    "mxfp8_dequantize_host",
    "mxfp8_quantize",
    "quantize_columnwise_and_transpose",
    "sgl_per_token_quant_fp8",
]
