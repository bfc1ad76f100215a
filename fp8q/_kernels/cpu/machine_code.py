"""Calling a kernel's machine code without Numba.

Numba compiles a kernel to `int32 status(result*, exception**, arguments...)`, with each array and tuple spread over
several arguments. That convention is not public, so `compiler.py` checks that a kernel follows it.
"""

import ctypes
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from fp8q._kernels.cpu.linker import link

_RETURNED = (0, -2)  # the status after returning a value, and after returning None


class MachineCode(NamedTuple):
    symbol: str
    object_file: bytes

    def to_bytes(self) -> bytes:
        return self.symbol.encode() + b"\n" + self.object_file

    @staticmethod
    def from_bytes(content: bytes) -> "MachineCode":
        symbol, _, object_file = content.partition(b"\n")
        return MachineCode(symbol.decode(), object_file)


def argument_types(value: Any) -> Hashable:
    """All that Numba's type for an array, an integer or a tuple of those depends on."""
    if isinstance(value, np.ndarray):
        flags = value.flags
        layout = "C" if flags.c_contiguous else "F" if flags.f_contiguous else "A"  # a single row is both C and F
        return value.dtype.str, value.ndim, layout, flags.writeable, flags.aligned
    if isinstance(value, tuple):
        return getattr(value, "_fields", None), *map(argument_types, value)
    return type(value).__name__


def _spread(values: tuple[Any, ...]) -> list[int]:
    """The values as 64-bit words."""
    words: list[int] = []
    for value in values:
        if isinstance(value, np.ndarray):
            # The first two would point to the array's owners, which only reference counting looks at.
            words += (0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides)
        elif isinstance(value, tuple):
            words += _spread(value)
        else:
            words.append(value)
    return words


class LoadedFunction:
    def __init__(self, code: MachineCode, examples: tuple[Any, ...]) -> None:
        """`examples` are arguments of the types that `code` was compiled for."""
        address = link(code.object_file, code.symbol)
        words = [ctypes.c_int64] * len(_spread(examples))
        self._function = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, *words)(address)
        self._symbol = code.symbol

    def __call__(self, *arguments: Any) -> int:
        result, exception = ctypes.c_int64(), ctypes.c_void_p()
        if self._function(ctypes.byref(result), ctypes.byref(exception), *_spread(arguments)) not in _RETURNED:
            raise RuntimeError(f"The kernel {self._symbol} raised an exception.")
        return result.value
