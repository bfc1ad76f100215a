"""Kernels by name, so that calling one whose machine code is cached imports neither its source nor Numba."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

from fp8q._errors import only_own_errors
from fp8q._kernels.cache_files import warn_uncached
from fp8q._kernels.cpu import cache
from fp8q._kernels.cpu.machine_code import LoadedFunction, MachineCode, argument_types


@functools.cache
def find_kernel(name: str, *constants: Hashable) -> "Kernel":
    """The kernel that the function `name` in `programs`, such as "measure.amax_kernel", makes of these constants."""
    return Kernel(name, constants)


def check_compiler() -> None:
    """Import Numba now if it is sure to be needed, so that a broken one stops a run before it begins."""
    if cache.is_empty():
        from fp8q._kernels.cpu import compiler  # noqa: F401


class Kernel:
    """It is loaded or compiled at its first call with each set of argument types. A call releases the GIL."""

    def __init__(self, name: str, constants: tuple[Hashable, ...]) -> None:
        self._name, self._constants = name, constants
        self._functions: dict[Hashable, Callable[..., int]] = {}
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> int:
        types = argument_types(arguments)
        if types not in self._functions:
            # An OSError from loading LLVM would otherwise pass for a fault of the output's disk.
            with self._lock, only_own_errors():
                if types not in self._functions:
                    self._functions[types] = self._load(types, arguments)
        return self._functions[types](*arguments)

    def _load(self, types: Hashable, arguments: tuple[Any, ...]) -> Callable[..., int]:
        key = repr((self._constants, types))
        if stored := cache.cache_folder().find(self._name, key, lambda: self._compile(arguments)):
            return LoadedFunction(MachineCode.from_bytes(stored), arguments)
        from fp8q._kernels.cpu import compiler

        warn_uncached(f"fp8q cannot load what Numba {compiler.NUMBA_VERSION} compiles")
        return compiler.plain_kernel(self._name, self._constants)

    def _compile(self, arguments: tuple[Any, ...]) -> bytes | None:
        from fp8q._kernels.cpu import compiler

        code = compiler.compile_kernel(self._name, self._constants, arguments)
        return code.to_bytes() if code else None
