"""The private parts of torch that make an eager call cheap. Where a release lacks one, a slower way is used."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor


def _find(name: str, otherwise: Any) -> Any:
    try:
        return attrgetter(name)(torch._C)
    except AttributeError:
        return otherwise


def _always() -> bool:
    """Stands in for a test that torch lacks, so that every call goes through the dispatcher."""
    return True


_in_dispatch_mode = _find("_len_torch_dispatch_stack", _always)
_in_function_mode = _find("_is_torch_function_mode_enabled", _always)
_in_transform = _find("_are_functorch_transforms_active", _always)
_in_jit_trace = _find("_is_tracing", _always)
_in_profiler = _find("_autograd._profiler_enabled", _always)
_empty_on_current_gpu = _find("_dynamo.guards._empty_strided_cuda", None)  # what Inductor's code allocates with
current_device = _find("_cuda_getDevice", torch.cuda.current_device)
current_stream = _find("_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)


def dispatcher_is_needed() -> bool:
    """Whether anything traces, transforms or watches this thread's ops."""
    return (
        torch.compiler.is_compiling()  # first, because the compiler cannot trace the others
        or _in_dispatch_mode()
        or _in_function_mode()
        or _in_transform()
        or _in_jit_trace()
        or _in_profiler()
    )


def allocator(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    """The quickest function from a shape, strides and a dtype to an empty tensor on this device."""
    if _empty_on_current_gpu and device.index == current_device():
        return _empty_on_current_gpu
    return partial(_empty, device)


def _empty(device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
