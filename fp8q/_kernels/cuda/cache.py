"""Compiled kernels on disk.

Importing Triton and asking its own cache costs a second, most of it spent hashing the compiler. This cache is keyed by
Triton's version instead, so a run that has its kernels never imports it.
"""

import functools
import importlib.util
import os
import struct
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from fp8q._errors import DeviceError
from fp8q._kernels.cuda.launch import Variant

_HEADER = struct.Struct("<QQ")  # the cubin's checksum, and the shared memory that it needs


class Binary(NamedTuple):
    cubin: bytes
    shared_bytes: int


@functools.cache
def toolchain() -> bytes:
    """A digest of everything but the variant that decides what a kernel compiles to."""
    triton = importlib.util.find_spec("triton")
    if triton is None or triton.origin is None:
        raise DeviceError("The GPU kernels need Triton, which is not installed. Install triton, or use the CPU.")
    here = Path(__file__).parent
    sources = [Path(triton.origin), here.parents[1] / "_dtypes.py", here.parents[1] / "_schemes.py"]
    sources += [here.parent / "interface.py", here / "compiler.py", here / "launch.py"]
    return xxhash.xxh3_128_digest(b"".join(map(Path.read_bytes, sources + sorted(here.glob("programs/*.py")))))


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.access(folder, os.W_OK | os.X_OK)


def _is_usable(folder: Path) -> bool:
    """Its files are code, so it must not be another user's."""
    return folder.is_absolute() and _is_writable(folder) and folder.lstat().st_uid == os.getuid()


@functools.cache
def _folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fp8q", "cuda")
    if _is_usable(home):
        return home
    try:
        temporary = Path(tempfile.gettempdir(), f"fp8q-cuda-{os.getuid()}")
        return temporary if _is_usable(temporary) else Path(tempfile.mkdtemp(prefix="fp8q-cuda-"))
    except OSError as error:
        raise DeviceError(
            f"Cannot keep GPU kernels in {home} or a temporary folder ({error}). Set XDG_CACHE_HOME, or use the CPU."
        ) from error


def _compile(variant: Variant, arch: int) -> Binary:
    try:
        from triton import TritonError, knobs

        from fp8q._kernels.cuda.compiler import compile_variant
    except ImportError as error:
        raise DeviceError(f"Triton cannot be imported ({error}). Install it again, or use the CPU.") from error
    if knobs.runtime.interpret:
        raise DeviceError("Triton compiles no GPU kernels while TRITON_INTERPRET is set. Unset it, or use the CPU.")
    if not _is_writable(Path(knobs.cache.dir)):
        knobs.cache.dir = str(_folder() / "triton")
    try:
        compiled = compile_variant(variant, arch)
    except OSError as error:
        raise DeviceError(f"Cannot compile a GPU kernel: {error}. Free some disk space, or use the CPU.") from error
    except TritonError as error:
        raise DeviceError(f"Triton cannot compile for sm_{arch} ({error}). Update it, or use the CPU.") from error
    return Binary(compiled.asm["cubin"], compiled.metadata.shared)


def find_binary(variant: Variant, arch: int) -> Binary:
    """Read the variant from the cache, or compile it and leave it there."""
    path = _folder() / f"{variant.kernel}-sm{arch}-{xxhash.xxh3_128_hexdigest(toolchain() + repr(variant).encode())}"
    with suppress(OSError, struct.error):
        stored = path.read_bytes()
        checksum, shared_bytes = _HEADER.unpack_from(stored)
        if checksum == xxhash.xxh3_64_intdigest(stored[_HEADER.size :]):  # it fails while another process writes
            return Binary(stored[_HEADER.size :], shared_bytes)
    binary = _compile(variant, arch)
    with suppress(OSError):
        path.write_bytes(_HEADER.pack(xxhash.xxh3_64_intdigest(binary.cubin), binary.shared_bytes) + binary.cubin)
    return binary
