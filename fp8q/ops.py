"""Quantization kernels for torch tensors, on the CPU or a CUDA GPU, with identical bytes on both.

Each `quantize_*` returns (codes, scales) such that x is about codes * scale, and has a `dequantize_*` inverse.
`quantize_nvfp4` also returns a global scale.
All of them work under torch.compile and in CUDA graphs, use the current stream, and never wait for the GPU.
A block that holds NaN or Inf gets a NaN scale and codes of zero. A wrong argument raises `fp8q.UsageError`.

The bytes can differ from a compressed-tensors checkpoint's, whose float scales are rounded to the model's dtype.
"""

from fp8q._ops.dequantize import (
    dequantize_blocks,
    dequantize_columns_transposed,
    dequantize_groups,
    dequantize_mxfp4,
    dequantize_mxfp8,
    dequantize_nvfp4,
    dequantize_rows,
    dequantize_tensor,
)
from fp8q._ops.quantize import (
    quantize_blocks,
    quantize_columns_transposed,
    quantize_groups,
    quantize_mxfp4,
    quantize_mxfp8,
    quantize_nvfp4,
    quantize_rows,
    quantize_tensor,
)
from fp8q._ops.swizzle import swizzle_scales, unswizzle_scales

__all__ = [
    "dequantize_blocks",
    "dequantize_columns_transposed",
    "dequantize_groups",
    "dequantize_mxfp4",
    "dequantize_mxfp8",
    "dequantize_nvfp4",
    "dequantize_rows",
    "dequantize_tensor",
    "quantize_blocks",
    "quantize_columns_transposed",
    "quantize_groups",
    "quantize_mxfp4",
    "quantize_mxfp8",
    "quantize_nvfp4",
    "quantize_rows",
    "quantize_tensor",
    "swizzle_scales",
    "unswizzle_scales",
]
