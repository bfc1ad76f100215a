"""The custom ops. Each has a fake form, which only allocates the results, and a real one, which fills them."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fp8q._dtypes import E8M0
from fp8q._kernels.config import KernelConfig, swizzled_shape
from fp8q._kernels.interface import SCALE_FLOOR
from fp8q._ops.global_scale import nan_if_unusable
from fp8q._ops.options import VALUE_TYPES, CodedTensor, Nvfp4Results, Options, empty_fp4_results, empty_results
from fp8q._ops.recording import empty, mark_written, thread
from fp8q._schemes import MXFP4, NVFP4, WHOLE

# Not torch.library.custom_op, whose wrappers cost more than a small kernel and import the compiler on first use.
_LIBRARY = torch.library.Library("fp8q", "DEF")
_OPTIONS = "ScalarType dtype, int block_rows, int block_cols, str layout, bool pow2, float eps, int alignment, bool pdl"


def _define(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Replace a function by the op `torch.ops.fp8q._NAME`, which is private because it checks nothing."""

    def register(real: Callable[..., Any]) -> Any:
        name = _LIBRARY.define(f"_{real.__name__}{schema}", tags=(torch.Tag.pt2_compliant_tag,))
        for device in ("CPU", "CUDA"):
            _LIBRARY.impl(name, real, device)
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # results carry no gradient
        torch.library.register_fake(f"fp8q::{name}", fake, lib=_LIBRARY)
        op = getattr(torch.ops.fp8q, name).default

        def call(*arguments: Any) -> Any:
            # A call that is being recorded skips the dispatcher, as its replays will.
            return op(*arguments) if torch.compiler.is_compiling() or not thread.recording else real(*arguments)

        return call

    return register


@functools.cache
def _backend(is_cuda: bool) -> ModuleType:
    return importlib.import_module("fp8q._ops.cuda" if is_cuda else "fp8q._ops.cpu")


# These two serve `quantize_tensors`. They are plain functions, because an op's schema cannot carry a KernelConfig.
def find_amaxes(weight: Tensor) -> Tensor:
    return _backend(weight.is_cuda).find_amaxes(weight)


def quantize_weight(
    weight: Tensor, codes: Tensor, scales: Tensor, config: KernelConfig, contexts: Tensor | None
) -> None:
    _backend(weight.is_cuda).quantize_weight(weight, codes, scales, config, contexts)


def _fill(x: Tensor, codes: Tensor, scales: Tensor, options: Options) -> None:
    if x.numel():
        _backend(x.is_cuda).quantize(x, codes, scales, options)
    elif scales.numel():  # rows or tensors of no elements are scaled like zeros
        scales.fill_(SCALE_FLOOR)


@_define(f"(Tensor x, {_OPTIONS}) -> (Tensor, Tensor)", lambda x, *options: empty_results(x, Options(*options)))
def quantize(x: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    options = Options(*fields)
    codes, scales = empty_results(x, options)
    _fill(x, codes, scales, options)
    return codes, scales


@_define("(Tensor x, Tensor(a!) codes, Tensor(b!) scales) -> ()", lambda *_: None)
def quantize_rows_into(x: Tensor, codes: Tensor, scales: Tensor) -> None:
    _fill(x, codes, scales, Options(codes.dtype, 1, WHOLE))
    mark_written(codes, scales)


def _empty_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    *leading, rows, columns = x.shape
    codes = empty(x, (*leading, columns, rows), torch.int8)
    return codes, empty(x, (*leading, columns), torch.float32)


@_define("(Tensor x) -> (Tensor, Tensor)", _empty_columns)
def quantize_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = _empty_columns(x)
    if x.numel():
        _backend(x.is_cuda).quantize_columns(x, codes, scales)
    else:
        scales.fill_(SCALE_FLOOR)
    return codes, scales


def _empty_values(codes: Tensor, _: Tensor, dtype: torch.dtype, transposed: bool, *block: Any) -> Tensor:
    return empty(codes, codes.mT.shape if transposed else codes.shape, dtype)


@_define(
    "(Tensor codes, Tensor scales, ScalarType dtype, bool transposed, int block_rows, int block_cols, str layout)"
    " -> Tensor",
    _empty_values,
)
def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype, transposed: bool, *block: Any) -> Tensor:
    values = _empty_values(codes, scales, dtype, transposed)
    if codes.numel():
        options = Options(codes.dtype, *block)
        config = options.config._replace(scales=VALUE_TYPES.get(scales.dtype, E8M0))
        _backend(codes.is_cuda).dequantize(CodedTensor(codes, scales, config, options.swizzled, transposed), values)
    return values


@_define("(Tensor x) -> (Tensor, Tensor)", lambda x: empty_fp4_results(x, MXFP4))
def quantize_mxfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = empty_fp4_results(x, MXFP4)
    if x.numel():
        _backend(x.is_cuda).quantize_mxfp4(x, codes, scales)
    return codes, scales


def _empty_nvfp4(x: Tensor, _: Tensor | None, divides: bool, swizzled: bool) -> Nvfp4Results:
    return *empty_fp4_results(x, NVFP4, swizzled), empty(x, (), torch.float32)


@_define("(Tensor x, Tensor? global_scale, bool divides, bool swizzled) -> (Tensor, Tensor, Tensor)", _empty_nvfp4)
def quantize_nvfp4(x: Tensor, global_scale: Tensor | None, divides: bool, swizzled: bool) -> Nvfp4Results:
    results = _empty_nvfp4(x, global_scale, divides, swizzled)
    given = None if global_scale is None else global_scale.detach().float()
    if x.numel():
        _backend(x.is_cuda).quantize_nvfp4(x, given, results, divides=divides, swizzled=swizzled)
    else:
        *_, returned = results
        returned.copy_(returned.new_ones(()) if given is None else nan_if_unusable(given.view(())))
    return results


def _empty_fp4_values(codes: Tensor, _: Tensor, dtype: torch.dtype, *options: Any) -> Tensor:
    return empty(codes, (*codes.shape[:-1], 2 * codes.shape[-1]), dtype)


@_define("(Tensor codes, Tensor scales, ScalarType dtype) -> Tensor", _empty_fp4_values)
def dequantize_mxfp4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    values = _empty_fp4_values(codes, scales, dtype)
    if codes.numel():
        config = KernelConfig(MXFP4.codes, MXFP4.block, MXFP4.scales)
        _backend(codes.is_cuda).dequantize(CodedTensor(codes, scales, config), values)
    return values


@_define(
    "(Tensor codes, Tensor scales, ScalarType dtype, Tensor global_scale, bool divides, bool swizzled) -> Tensor",
    _empty_fp4_values,
)
def dequantize_nvfp4(
    codes: Tensor, scales: Tensor, dtype: torch.dtype, global_scale: Tensor, divides: bool, swizzled: bool
) -> Tensor:
    values = _empty_fp4_values(codes, scales, dtype)
    if codes.numel():
        config, global_scale = KernelConfig(NVFP4.codes, NVFP4.block, NVFP4.scales), global_scale.detach().float()
        coded = CodedTensor(codes, scales, config, swizzled, global_scale=global_scale, global_scale_divides=divides)
        _backend(codes.is_cuda).dequantize(coded, values)
    return values


@_define("(Tensor table, Tensor starts, Tensor(a!) indices) -> ()", lambda *_: None)
def compact_page_table(table: Tensor, starts: Tensor, indices: Tensor) -> None:
    if table.numel():
        _backend(table.is_cuda).compact_page_table(table.contiguous(), starts.contiguous(), indices)
    mark_written(indices)


def _empty_tiles(scales: Tensor) -> Tensor:
    return empty(scales, swizzled_shape(*scales.shape), scales.dtype)


@_define("(Tensor scales) -> Tensor", _empty_tiles)
def swizzle(scales: Tensor) -> Tensor:
    swizzled = _empty_tiles(scales)
    if scales.numel():
        _backend(scales.is_cuda).swizzle_into(scales, swizzled)
    return swizzled


def _empty_rows(swizzled: Tensor, rows: int, columns: int) -> Tensor:
    return empty(swizzled, (rows, columns), swizzled.dtype)


@_define("(Tensor swizzled, SymInt rows, SymInt columns) -> Tensor", _empty_rows)
def unswizzle(swizzled: Tensor, rows: int, columns: int) -> Tensor:
    scales = _empty_rows(swizzled, rows, columns)
    if scales.numel():
        _backend(scales.is_cuda).unswizzle_into(swizzled, scales)
    return scales
