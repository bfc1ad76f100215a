"""Compiling Numba kernels, one for each set of constants."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import xxhash

from fp8q._kernels.cpu.cache import enable_caching

Kernel = Callable[..., Any]

# Nothing in a kernel allocates, so reference counting would be pure cost.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

inline = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)


def specialised(factory: Callable[..., Kernel]) -> Callable[..., Kernel]:
    """Turn a function that returns a closure over constants into one that returns the compiled, cached closure."""
    kernels: dict[tuple[Any, ...], Kernel] = {}
    lock = threading.Lock()

    @functools.wraps(factory)
    def get(*constants: Any) -> Kernel:
        with lock:
            if constants not in kernels:
                kernels[constants] = _jit(factory(*constants), constants)
            return kernels[constants]

    return get


def _jit(function: Kernel, constants: tuple[Any, ...]) -> Kernel:
    _survive_deleted_working_folder()
    # Numba names a kernel's symbols and cache files after this, so each set of constants needs its own.
    function.__qualname__ = f"{function.__name__}_{xxhash.xxh3_64_hexdigest(repr(constants).encode())}"
    kernel = numba.njit(**_OPTIONS)(function)
    enable_caching(kernel)
    return kernel


def _survive_deleted_working_folder() -> None:
    """While it compiles, Numba makes source paths relative to the current folder, and fails if there is none."""
    try:
        os.getcwd()
    except FileNotFoundError:
        numba.core.ir.Loc._get_path = lambda location: location.filename
