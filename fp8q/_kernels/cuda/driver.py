"""The few calls of the CUDA driver that fp8q needs."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from fp8q._errors import DeviceError

_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
_REMEDIES = {
    _OUT_OF_MEMORY: "Free some GPU memory, lower --max-memory, or use the CPU.",
    _NO_DEVICE: "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the CPU.",
}
_P = c_void_p
_PARAMETERS = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_P,),
    "cuGetErrorString": (c_int, _P),
    "cuDeviceGetCount": (_P,),
    "cuDeviceGet": (_P, c_int),
    "cuDeviceGetAttribute": (_P, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_P, c_int),
    "cuCtxGetCurrent": (_P,),
    "cuCtxPushCurrent_v2": (_P,),
    "cuCtxPopCurrent_v2": (_P,),
    "cuModuleLoadData": (_P, c_char_p),
    "cuModuleGetFunction": (_P, _P, c_char_p),
    "cuFuncSetAttribute": (_P, c_int, c_int),
    "cuLaunchKernelEx": (_P, _P, _P, _P),
    "cuStreamCreate": (_P, c_uint),
    "cuStreamDestroy_v2": (_P,),
    "cuEventCreate": (_P, c_uint),
    "cuEventRecord": (_P, _P),
    "cuEventSynchronize": (_P,),
    "cuEventDestroy_v2": (_P,),
    "cuMemAlloc_v2": (_P, c_size_t),
    "cuMemFree_v2": (_P,),
    "cuMemHostRegister_v2": (_P, c_size_t, c_uint),
    "cuMemHostUnregister": (_P,),
    "cuMemcpyHtoDAsync_v2": (_P, _P, c_size_t, _P),
    "cuMemcpyDtoHAsync_v2": (_P, _P, c_size_t, _P),
}


@functools.cache
def _functions(prototype: Callable[..., Any]) -> dict[str, Any]:
    try:
        library = ctypes.CDLL("libcuda.so.1")
        return {name: prototype(c_int, *kinds)((name, library)) for name, kinds in _PARAMETERS.items()}
    except OSError as error:
        raise DeviceError(f"The NVIDIA driver cannot be loaded ({error}). Install it, or use the CPU.") from error
    except AttributeError as error:
        raise DeviceError("The NVIDIA driver is older than CUDA 12. Update it, or use the CPU.") from error


def find_function(name: str, brief: bool = False) -> Callable[..., int]:
    """A `brief` call keeps the GIL, because handing it to another thread and back would take longer than the call."""
    return _functions(ctypes.PYFUNCTYPE if brief else ctypes.CFUNCTYPE)[name]


def failure(name: str, status: int) -> DeviceError:
    text = c_char_p()
    find_function("cuGetErrorString")(status, ctypes.byref(text))
    cause = text.value.decode() if text.value else f"error {status}"
    remedy = _REMEDIES.get(status, "Check the GPU and its driver with nvidia-smi, or use the CPU.")
    return DeviceError(f"CUDA failed in {name}: {cause}. {remedy}")


def call(name: str, *arguments: Any, brief: bool = False) -> None:
    if status := find_function(name, brief)(*arguments):
        raise failure(name, status)


def fetch(name: str, *arguments: Any) -> int:
    """Call a function whose first parameter receives a handle, an address or a count."""
    result = ctypes.c_uint64()  # little-endian, so it also receives an int
    call(name, ctypes.byref(result), *arguments)
    return result.value
