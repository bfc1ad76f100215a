"""The ops on CPU tensors. torch lays out the data and widens the scales, and the Numba kernels do the rest."""

import numpy as np
import torch
from torch import Tensor

from fp8q._kernels.config import KernelConfig
from fp8q._kernels.cpu.backend import CpuKernels
from fp8q._kernels.cpu.kernel import find_kernel
from fp8q._kernels.interface import Bytes, Coded, Context, Dense
from fp8q._kernels.swizzle import swizzle, unswizzle
from fp8q._ops.global_scale import global_scales, nan_if_unusable
from fp8q._ops.options import (
    VALUE_TYPES,
    CodedTensor,
    Nvfp4Results,
    Options,
    count_rows,
    fp4_config,
    fp4_scale_shape,
    scale_shape,
)
from fp8q._schemes import MXFP4, NVFP4, WHOLE

_KERNELS = CpuKernels()


def _matrices(tensor: Tensor, batched: bool = False) -> Bytes:
    """The tensor's bytes as [batches, rows, row bytes]. Unless `batched`, leading dimensions count as rows."""
    shape: tuple[int, ...] = tensor.shape or (1,)
    rows = shape[-2] if batched else count_rows(shape)
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().reshape(-1, rows, shape[-1] * tensor.element_size())


def _unswizzled_shape(codes: Tensor, options: Options) -> tuple[int, ...]:
    return scale_shape(codes.shape, options._replace(layout="row"))


def quantize(x: Tensor, codes: Tensor, scales: Tensor, options: Options) -> None:
    if x.shape != codes.shape:
        x = torch.nn.functional.pad(x.detach(), (0, codes.shape[-1] - x.shape[-1]))
    grid = scales.new_empty(_unswizzled_shape(codes, options))
    batched = options.block_rows > 1
    values = Dense(_matrices(x, batched), VALUE_TYPES[x.dtype])
    amaxes = _KERNELS.amax(values) if options.block_rows == WHOLE else [0.0] * len(values.data)
    contexts = [Context(amax, eps=options.eps) for amax in amaxes]
    _KERNELS.quantize(values, options.config, contexts, _matrices(codes, batched), _matrices(grid, batched))
    if options.swizzled:
        grid = torch.from_numpy(swizzle(_matrices(grid, batched)))
    scales.detach().copy_(grid.view(scales.shape))


def _weight_bytes(tensor: Tensor, matrices: int, rows: int) -> Bytes:
    return tensor.view(-1).view(torch.uint8).numpy().reshape(matrices, rows, -1)


def _weight_values(weight: Tensor) -> Dense:
    return Dense(_weight_bytes(weight, weight.shape[:-2].numel(), weight.shape[-2]), VALUE_TYPES[weight.dtype])


def find_amaxes(weight: Tensor) -> Tensor:
    """As `cuda.find_amaxes`, except that NaN or Inf raises FloatingPointError."""
    amaxes = _KERNELS.amax(_weight_values(weight))
    if not np.isfinite(amaxes).all():
        raise FloatingPointError
    return weight.new_tensor(amaxes, dtype=torch.float32)


def quantize_weight(
    weight: Tensor, codes: Tensor, scales: Tensor, config: KernelConfig, contexts: Tensor | None
) -> None:
    """As `cuda.quantize_weight`, except that NaN or Inf raises FloatingPointError."""
    values = _weight_values(weight)
    count, rows, _ = values.data.shape
    given = [Context()] * count if contexts is None else [Context(*row[:3]) for row in contexts.tolist()]
    grid = _weight_bytes(scales, count, -(-rows // (config.block[0] or rows)))
    errors = _KERNELS.quantize(values, config, given, _weight_bytes(codes, count, rows), grid)
    if not all(error.finite for error in errors):
        raise FloatingPointError


def quantize_mxfp4(x: Tensor, codes: Tensor, scales: Tensor) -> None:
    values = Dense(_matrices(x), VALUE_TYPES[x.dtype])
    _KERNELS.quantize(values, fp4_config(MXFP4, x.dtype), [Context()], _matrices(codes), _matrices(scales))


def quantize_nvfp4(x: Tensor, given: Tensor | None, results: Nvfp4Results, *, divides: bool, swizzled: bool) -> None:
    codes, scales, global_scale = results
    values = Dense(_matrices(x), VALUE_TYPES[x.dtype])
    if given is None:
        given = global_scales(global_scale.new_tensor(_KERNELS.amax(values)), NVFP4.codes, divides)
    global_scale.copy_(nan_if_unusable(given.view(())))
    factor = global_scale.nan_to_num(1.0).item()  # an unusable one acts as 1, as on a GPU
    context = Context(divisor=factor) if divides else Context(multiplier=factor)
    grid = np.empty((1, values.rows, fp4_scale_shape(codes.shape, NVFP4)[-1]), np.uint8)
    _KERNELS.quantize(values, fp4_config(NVFP4, x.dtype), [context], _matrices(codes), grid)
    _matrices(scales)[:] = swizzle(grid) if swizzled else grid


def quantize_columns(x: Tensor, codes: Tensor, scales: Tensor) -> None:
    quantize(x.mT, codes, scales, Options(codes.dtype, 1, WHOLE))


def dequantize(coded: CodedTensor, values: Tensor) -> None:
    codes, config = coded.codes, coded.config
    restored = values.new_empty(codes.shape) if coded.transposed else values
    scales = _float_scales(coded)
    code_bytes, grid, out = (_matrices(tensor, batched=config.block[0] > 1) for tensor in (codes, scales, restored))
    _KERNELS.dequantize(
        Coded(code_bytes, grid.view(np.float32), config.codes, config.block), Dense(out, VALUE_TYPES[values.dtype])
    )
    if coded.transposed:
        values.copy_(restored.mT)


def _float_scales(coded: CodedTensor) -> Tensor:
    """The fp32 numbers that multiply the codes."""
    scales = coded.scales.detach()
    if coded.swizzled:
        columns = coded.codes.shape[-1] * 8 // coded.config.codes.bits
        across = -(-columns // coded.config.block[1])
        scales = torch.from_numpy(unswizzle(_matrices(scales), count_rows(coded.codes.shape), across))
    floats = scales.view(getattr(torch, coded.config.scales.torch_name)).float()
    if coded.global_scale is None:
        return floats
    global_scale = coded.global_scale.view(())
    return floats.div_(global_scale) if coded.global_scale_divides else floats.mul_(global_scale)


def compact_page_table(table: Tensor, starts: Tensor, indices: Tensor) -> None:
    find_kernel("page_table.compact_kernel")(table.numpy(), starts.numpy(), indices.numpy().reshape(-1))


def swizzle_into(scales: Tensor, swizzled: Tensor) -> None:
    _matrices(swizzled)[:] = swizzle(_matrices(scales))


def unswizzle_into(swizzled: Tensor, scales: Tensor) -> None:
    _matrices(scales)[:] = unswizzle(_matrices(swizzled), *scales.shape)
