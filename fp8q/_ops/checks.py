"""Argument checks. They read only shapes, dtypes and devices, so they never wait for a GPU."""

from collections.abc import Collection

import torch
from torch import Tensor

from fp8q._errors import UsageError
from fp8q._ops.options import VALUE_TYPES


def check_dtype(name: str, dtype: torch.dtype, allowed: Collection[torch.dtype]) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in allowed:
        raise UsageError(f"{name} must be {' or '.join(map(str, allowed))}, not {dtype!r}.")


def check_tensor(name: str, tensor: Tensor, dtypes: Collection[torch.dtype], dimensions: int = 0) -> None:
    if not isinstance(tensor, Tensor):
        raise UsageError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.layout != torch.strided:
        raise UsageError(f"{name} must be a dense tensor, but its layout is {tensor.layout}.")
    if tensor.dtype not in dtypes:
        check_dtype(f"The dtype of {name}", tensor.dtype, dtypes)
    if tensor.dim() < dimensions:
        raise UsageError(f"{name} must have {dimensions} or more dimensions, but its shape is {list(tensor.shape)}.")
    if not (tensor.is_cuda or tensor.is_cpu or tensor.is_meta):
        raise UsageError(f"{name} is on {tensor.device}. Move it to the CPU or to a CUDA GPU.")


def check_companion(name: str, tensor: Tensor, dtypes: Collection[torch.dtype], beside: Tensor) -> None:
    check_tensor(name, tensor, dtypes)
    if tensor.device != beside.device:
        raise UsageError(f"{name} is on {tensor.device}, but the first argument is on {beside.device}.")


def check_shape(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> None:
    """Raise unless the tensor has one of these shapes. The message names the first."""
    for shape in shapes:
        if tensor.dim() == len(shape) and tuple(tensor.shape) == tuple(shape):
            return
    raise UsageError(f"{name} must have the shape {list(shapes[0])}, not {list(tensor.shape)}.")


def check_global_scale(global_scale: Tensor, beside: Tensor) -> None:
    check_companion("global_scale", global_scale, VALUE_TYPES, beside)
    check_shape("global_scale", global_scale, (), (1,), (1, 1))


def check_buffer(name: str, tensor: Tensor, dtypes: Collection[torch.dtype], beside: Tensor) -> None:
    check_companion(name, tensor, dtypes, beside)
    if not tensor.is_contiguous():
        raise UsageError(f"{name} is written in place, so it must be contiguous.")


def check_size(name: str, size: int, least: int = 1) -> None:
    if not isinstance(size, (int, torch.SymInt)) or isinstance(size, bool) or not least <= size < 2**31:
        raise UsageError(f"{name} must be an integer from {least} to 2**31 - 1, not {size!r}.")


def check_block(block: tuple[int, int]) -> None:
    if not isinstance(block, (tuple, list)) or len(block) != 2:
        raise UsageError(f"block must be a pair (rows, columns), not {block!r}.")
    for side in block:
        check_size("Each side of block", side)
