"""The ops on CPU tensors. torch only moves data here; the arithmetic is the Numba back end's."""

import numpy as np
import torch
from torch import Tensor

from fp8q._dtypes import E8M0
from fp8q._kernels.config import KernelConfig
from fp8q._kernels.cpu.backend import CpuKernels
from fp8q._kernels.cpu.kernel import find_kernel
from fp8q._kernels.interface import Bytes, Coded, Context, Dense
from fp8q._kernels.swizzle import swizzle, unswizzle
from fp8q._ops.global_scale import folded_scales
from fp8q._ops.options import E8M0_LAYOUTS, VALUE_TYPES, Options, count_rows, scale_shape
from fp8q._schemes import WHOLE

_KERNELS = CpuKernels()
_E8M0_VALUES = np.append(2.0 ** np.arange(-E8M0.bias, E8M0.bias + 1), np.nan).astype(np.float32)


def _matrices(tensor: Tensor, options: Options | None = None) -> Bytes:
    """The tensor's bytes as [batches, rows, row bytes]. Leading dimensions count as rows unless blocks span rows."""
    shape: tuple[int, ...] = tensor.shape or (1,)
    rows = shape[-2] if options and options.block_rows > 1 else count_rows(shape)
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().reshape(-1, rows, shape[-1] * tensor.element_size())


def _unswizzled_shape(codes: Tensor, options: Options) -> tuple[int, ...]:
    return scale_shape(codes.shape, options._replace(layout="row"))


def quantize(x: Tensor, codes: Tensor, scales: Tensor, options: Options) -> None:
    if x.shape != codes.shape:
        x = torch.nn.functional.pad(x.detach(), (0, codes.shape[-1] - x.shape[-1]))
    grid = scales.new_empty(_unswizzled_shape(codes, options))
    values = Dense(_matrices(x, options), VALUE_TYPES[x.dtype])
    amaxes = _KERNELS.amax(values) if options.block_rows == WHOLE else [0.0] * len(values.data)
    contexts = [Context(amax, eps=options.eps) for amax in amaxes]
    _KERNELS.quantize(values, options.config, contexts, _matrices(codes, options), _matrices(grid, options))
    if options.swizzled:
        grid = torch.from_numpy(swizzle(_matrices(grid, options)))
    scales.detach().copy_(grid.view(scales.shape))


def _weight_bytes(tensor: Tensor, matrices: int, rows: int) -> Bytes:
    return tensor.view(-1).view(torch.uint8).numpy().reshape(matrices, rows, -1)


def _weight_values(weight: Tensor) -> Dense:
    return Dense(_weight_bytes(weight, weight.shape[:-2].numel(), weight.shape[-2]), VALUE_TYPES[weight.dtype])


def find_amaxes(weight: Tensor) -> Tensor:
    """As on a GPU, except that NaN or Inf raises FloatingPointError."""
    amaxes = _KERNELS.amax(_weight_values(weight))
    if not np.isfinite(amaxes).all():
        raise FloatingPointError
    return weight.new_tensor(amaxes, dtype=torch.float32)


def quantize_weight(
    weight: Tensor, codes: Tensor, scales: Tensor, config: KernelConfig, contexts: Tensor | None
) -> None:
    """As on a GPU, except that NaN or Inf raises FloatingPointError."""
    values = _weight_values(weight)
    count, rows, _ = values.data.shape
    given = [Context()] * count if contexts is None else [Context(*row[:3]) for row in contexts.tolist()]
    grid = _weight_bytes(scales, count, -(-rows // (config.block[0] or rows)))
    errors = _KERNELS.quantize(values, config, given, _weight_bytes(codes, count, rows), grid)
    if not all(error.finite for error in errors):
        raise FloatingPointError


def find_amax(x: Tensor) -> Tensor:
    [amax] = _KERNELS.amax(Dense(_matrices(x), VALUE_TYPES[x.dtype]))
    return x.new_tensor(amax, dtype=torch.float32)


def quantize_fp4(x: Tensor, codes: Tensor, scales: Tensor, config: KernelConfig, context: Tensor | None) -> None:
    given = Context() if context is None else Context(*context.tolist())
    _KERNELS.quantize(Dense(_matrices(x), VALUE_TYPES[x.dtype]), config, [given], _matrices(codes), _matrices(scales))


def quantize_columns(x: Tensor, codes: Tensor, scales: Tensor) -> None:
    quantize(x.mT, codes, scales, Options(codes.dtype, 1, WHOLE))


def dequantize(codes: Tensor, scales: Tensor, values: Tensor, options: Options, transposed: bool) -> None:
    if options.swizzled:
        across = _unswizzled_shape(codes, options)[-1]
        scales = torch.from_numpy(unswizzle(scales.numpy()[None], count_rows(codes.shape), across))
    elif scales.is_floating_point():
        scales = scales.detach().float()
    restored = values.new_empty(codes.shape) if transposed else values
    config = options.config
    coded, grid, out = (_matrices(tensor, options) for tensor in (codes, scales, restored))
    factors = _E8M0_VALUES[grid] if options.layout in E8M0_LAYOUTS else grid.view(np.float32)
    _KERNELS.dequantize(Coded(coded, factors, config.codes, config.block), Dense(out, VALUE_TYPES[values.dtype]))
    if transposed:
        values.copy_(restored.mT)


def dequantize_fp4(
    codes: Tensor,
    scales: Tensor,
    values: Tensor,
    config: KernelConfig,
    global_scale: Tensor | None = None,
    divides: bool = False,
    swizzled: bool = False,
) -> None:
    grid = _matrices(scales)
    if swizzled:
        grid = unswizzle(grid, count_rows(codes.shape), -(-values.shape[-1] // config.block[1]))
    if global_scale is None:
        factors = _E8M0_VALUES[grid]
    else:
        factors = folded_scales(torch.from_numpy(grid), global_scale.view(()), divides).contiguous().numpy()
    coded = Coded(_matrices(codes), factors, config.codes, config.block)
    _KERNELS.dequantize(coded, Dense(_matrices(values), VALUE_TYPES[values.dtype]))


def compact_page_table(table: Tensor, starts: Tensor, indices: Tensor) -> None:
    find_kernel("page_table.compact_kernel")(table.numpy(), starts.numpy(), indices.numpy().reshape(-1))


def swizzle_into(scales: Tensor, swizzled: Tensor) -> None:
    _matrices(swizzled)[:] = swizzle(_matrices(scales))


def unswizzle_into(swizzled: Tensor, scales: Tensor) -> None:
    _matrices(scales)[:] = unswizzle(_matrices(swizzled), *scales.shape)
