"""Compiled GPU kernels on disk.

Importing Triton and asking its own cache costs a second, most of it spent hashing the compiler. This cache is keyed by
Triton's version instead, so a run that has its kernels never imports it.
"""

import functools
import importlib.util
import os
import struct
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fp8q._errors import DeviceError
from fp8q._kernels.cache_files import CacheFolder, toolchain_digest, user_folder
from fp8q._kernels.cuda.launch import Variant

_SHARED_BYTES = struct.Struct("<Q")  # stored in front of the cubin
_PTXAS_VARIABLES = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")  # they replace the assemblers that Triton ships


class Binary(NamedTuple):
    cubin: bytes
    shared_bytes: int


@functools.cache
def toolchain() -> str:
    """A digest of everything but the variant that decides what a kernel compiles to."""
    triton = importlib.util.find_spec("triton")
    if triton is None or triton.origin is None:
        raise DeviceError("The GPU kernels need Triton, which is not installed. Install triton, or use the CPU.")
    files = [triton.origin, "compiler.py", "launch.py"]  # the first holds Triton's version
    return toolchain_digest("cuda", files, [os.environ.get(name) for name in _PTXAS_VARIABLES])


def find_binary(variant: Variant, arch: int) -> Binary:
    """The variant compiled for sm_`arch`."""
    stored = _cached(f"{variant.kernel}-sm{arch}", repr(variant), lambda: _compile(variant, arch))
    (shared_bytes,) = _SHARED_BYTES.unpack_from(stored)
    return Binary(stored[_SHARED_BYTES.size :], shared_bytes)


def compiler_version(arch: int) -> str:
    """The CUDA release, such as "13.4", of the assembler that Triton uses for sm_`arch`."""
    return _cached(f"ptxas-sm{arch}", "", lambda: _ask_version(arch)).decode()


def _cached(name: str, key: str, make: Callable[[], bytes]) -> bytes:
    """Read an entry from the cache, or make it and store it there."""
    return CacheFolder(user_folder("cuda", "XDG_CACHE_HOME")).find(name, toolchain() + key, make)


def _compile(variant: Variant, arch: int) -> bytes:
    with _explaining_triton(arch):
        from triton import knobs

        from fp8q._kernels.cuda.compiler import compile_variant

        # Triton's own cache has no checksums, and may be full or read-only, so it is given an empty one.
        with tempfile.TemporaryDirectory(prefix="fp8q-triton-") as scratch, knobs.cache.scope():
            knobs.cache.dir = scratch
            compiled = compile_variant(variant, arch)
    return _SHARED_BYTES.pack(compiled.metadata.shared) + compiled.asm["cubin"]


def _ask_version(arch: int) -> bytes:
    with _explaining_triton(arch):
        from triton.backends.nvidia.compiler import get_ptxas

        return get_ptxas(arch).version.encode()


@contextmanager
def _explaining_triton(arch: int) -> Iterator[None]:
    """Check that Triton can compile, and raise any failure inside the block as a DeviceError."""
    try:
        from triton import knobs
    except Exception as error:  # a broken library can raise anything
        raise DeviceError(f"Triton cannot be loaded ({error}). Install it again, or use the CPU.") from error
    if knobs.runtime.interpret:
        raise DeviceError("Triton compiles no GPU kernels while TRITON_INTERPRET is set. Unset it, or use the CPU.")
    try:
        yield
    except OSError as error:
        raise DeviceError(
            f"Triton cannot compile a GPU kernel ({error}). Check the space and permissions of the temporary folder, "
            "set TMPDIR to another, or use the CPU."
        ) from error
    except Exception as error:  # its compiler's errors have no common base
        message = getattr(error, "error_message", None) or str(error)  # the former leaves out the quoted source
        cause = textwrap.shorten(message, 200)
        raise DeviceError(f"Triton cannot compile for sm_{arch} ({cause}). Update it, or use the CPU.") from error
