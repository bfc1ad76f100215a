"""Compiled Numba kernels on disk, in the folder that Numba chooses.

Numba's own files have no checksum: a damaged one stops or crashes every later run, and so does a full disk. Two
processes that share its index can also swap entries. So fp8q keeps Numba's serialization and replaces its storage.
"""

import functools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import xxhash
from numba.core import serialize
from numba.core.caching import FunctionCache

from fp8q._kernels.cache_files import read_entry, warn_uncached, write_entry


@functools.cache
def _toolchain() -> bytes:
    """A digest of Numba's version and of every kernel's source, since Numba does not watch what a kernel inlines."""
    kernels = Path(__file__).parents[1]
    sources = [kernels / "config.py", kernels / "interface.py", *sorted(kernels.glob("cpu/**/*.py"))]
    return xxhash.xxh3_128_digest(numba.__version__.encode() + b"".join(map(Path.read_bytes, sources)))


class _Storage:
    """Stands in for Numba's IndexDataCacheFile, with one file for each key and no index."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder = Path(folder)
        self._name = name

    def load(self, key: object) -> Any:
        content = read_entry(self._path(key))
        return None if content is None else pickle.loads(content)

    def save(self, key: object, kernel: object) -> None:
        write_entry(self._path(key), serialize.dumps(kernel))

    def _path(self, key: object) -> Path:
        """Numba's key holds the argument types, the CPU's features and a digest of the function's closure."""
        digest = xxhash.xxh3_128_hexdigest(_toolchain() + repr(key).encode())
        return self._folder / f"{self._name}-{digest}.nbc"


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _Storage(self.cache_path, self._impl.filename_base)

    def save_overload(self, signature: object, kernel: object) -> None:
        try:
            super().save_overload(signature, kernel)
        except OSError as error:  # from Numba's own test of the folder
            warn_uncached(f"{self.cache_path} cannot be written ({error.strerror})")


def enable_caching(kernel: Any) -> None:
    """Do for a Numba dispatcher what `cache=True` does, with the storage above."""
    try:
        kernel._cache = _Cache(kernel.py_func)
    except RuntimeError:
        warn_uncached("Numba found no folder that it can write to, and NUMBA_CACHE_DIR names none")
