"""The machine code of compiled CPU kernels on disk.

Importing Numba and asking its own cache takes longer than all the rest of a short run. That cache also has no
checksums, and does not watch the functions that a kernel inlines.
"""

import functools
import importlib.util
import os
from contextlib import suppress
from pathlib import Path

import llvmlite
import xxhash
from llvmlite import binding as llvm

from fp8q._kernels.cache_files import read_entry, warn_uncached, write_entry
from fp8q._kernels.cpu.machine_code import MachineCode

_CPU = Path(__file__).parent
_FOLDER_VARIABLE = "NUMBA_CACHE_DIR"


def read(name: str, key: str) -> MachineCode | None:
    if (path := _path(name, key)) is None or (content := read_entry(path)) is None:
        return None
    symbol, _, object_file = content.partition(b"\n")
    return MachineCode(symbol.decode(), object_file)


def write(name: str, key: str, code: MachineCode) -> None:
    if (path := _path(name, key)) is None:
        warn_uncached(f"this user has no home folder, and {_FOLDER_VARIABLE} is not set")
        return
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)  # with the usual permissions, since users may share it
    write_entry(path, code.symbol.encode() + b"\n" + code.object_file)


def is_empty() -> bool:
    """Whether no kernel has been stored by this toolchain."""
    return (folder := _folder()) is None or not os.path.isdir(folder)


def _path(name: str, key: str) -> Path | None:
    return (folder := _folder()) and folder / f"{name}-{xxhash.xxh3_128_hexdigest(key.encode())}"


def _folder() -> Path | None:
    """This toolchain's folder, in the first of the places that Numba would choose."""
    name = f"fp8q-kernels-{toolchain()}"
    if chosen := os.environ.get(_FOLDER_VARIABLE):
        return Path(chosen, name)
    beside = _CPU / "__pycache__"
    if os.access(beside if os.path.isdir(beside) else _CPU, os.W_OK):
        return beside / name
    import platformdirs

    try:
        return platformdirs.user_cache_path("fp8q") / name
    except RuntimeError:
        return None


@functools.cache
def toolchain() -> str:
    """A digest of everything but its constants and argument types that decides what a kernel compiles to."""
    kernels, package = _CPU.parents[:2]
    sources = [
        *_numba_version_files(),
        package / "_dtypes.py",
        package / "_schemes.py",
        kernels / "config.py",
        kernels / "interface.py",
        _CPU / "compiler.py",
        _CPU / "machine_code.py",
        _CPU / "sizes.py",
        *sorted(_CPU.glob("programs/*.py")),
    ]
    settings = sorted(
        item for item in os.environ.items() if item[0].startswith("NUMBA_") and item[0] != _FOLDER_VARIABLE
    )
    target = repr([llvmlite.__version__, settings, _processor()])
    return xxhash.xxh3_128_hexdigest(target.encode() + b"".join(map(Path.read_bytes, sources)))


def _numba_version_files() -> list[Path]:
    numba = importlib.util.find_spec("numba")
    return list(Path(numba.origin).parent.glob("_version.py")) if numba and numba.origin else []


def _processor() -> tuple[str, str, str]:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on some systems, and Numba then compiles for the CPU's name alone
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features
