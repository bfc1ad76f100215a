"""Compiling and caching Numba kernels, one for each set of constants."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import xxhash

# Nothing in a kernel allocates, so reference counting would be pure cost.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

inline = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)


@functools.cache
def _sources() -> bytes:
    kernels = Path(__file__).parents[1]
    return b"".join(path.read_bytes() for path in (kernels / "interface.py", *sorted(kernels.glob("cpu/*.py"))))


def specialised(factory: Callable[..., Callable[..., Any]]) -> Callable[..., Callable[..., Any]]:
    """Turn a function that returns a closure over constants into one that returns the compiled closure.

    Each gets cache files of its own. Numba watches only the file that a kernel is in, not what it inlines, and two
    processes that share a cache index can swap entries.
    """
    kernels: dict[tuple[Any, ...], Callable[..., Any]] = {}
    lock = threading.Lock()

    @functools.wraps(factory)
    def get(*constants: Any) -> Callable[..., Any]:
        with lock:
            if constants not in kernels:
                function = factory(*constants)
                digest = xxhash.xxh3_64_hexdigest(repr(constants).encode() + _sources())
                function.__qualname__ = f"{function.__name__}_{digest}"
                try:
                    kernels[constants] = numba.njit(cache=True, **_OPTIONS)(function)
                except RuntimeError:  # neither the package's folder nor the user's cache is writable
                    kernels[constants] = numba.njit(**_OPTIONS)(function)
            return kernels[constants]

    return get
