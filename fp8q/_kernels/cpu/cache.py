"""Where compiled CPU kernels are cached, and what their machine code depends on.

Importing Numba and asking its own cache takes longer than all the rest of a short run. That cache also has no
checksums, and does not watch the functions that a kernel inlines.
"""

import functools
import importlib.util
import itertools
import os
from contextlib import suppress
from pathlib import Path

import llvmlite
import numpy as np

from fp8q._kernels.cache_files import CacheFolder, toolchain_digest, user_folder

_CPU = Path(__file__).parent
_FOLDER_VARIABLE = "NUMBA_CACHE_DIR"
_SHAREABLE = 0o777  # the usual permissions, since users may share the folder
_CPU_INFO = "/proc/cpuinfo"
_X86_FIELDS = ("vendor_id", "cpu family", "model", "flags")


def cache_folder() -> CacheFolder:
    """This toolchain's folder, in the first of the places that Numba would choose."""
    name = f"fp8q-kernels-{toolchain()}"
    if chosen := os.environ.get(_FOLDER_VARIABLE):
        return CacheFolder(Path(chosen, name), _SHAREABLE)
    beside = _CPU / "__pycache__"
    if os.access(beside if os.path.isdir(beside) else _CPU, os.W_OK):
        return CacheFolder(beside / name, _SHAREABLE)
    return CacheFolder(user_folder(name, _FOLDER_VARIABLE), _SHAREABLE)


def is_empty() -> bool:
    """Whether no kernel has been stored by this toolchain."""
    return (path := cache_folder().path) is None or not os.path.isdir(path)


@functools.cache
def toolchain() -> str:
    """A digest of everything but its constants and argument types that decides what a kernel compiles to."""
    files = [*_numba_version_files(), "compiler.py", "machine_code.py", "sizes.py"]
    variables = sorted(
        item for item in os.environ.items() if item[0].startswith("NUMBA_") and item[0] != _FOLDER_VARIABLE
    )
    processor = _processor_by_linux() or _processor_by_llvm()
    return toolchain_digest("cpu", files, [llvmlite.__version__, variables, processor])


def _numba_version_files() -> list[str]:
    numba = importlib.util.find_spec("numba")
    return list(map(str, Path(numba.origin).parent.glob("_version.py"))) if numba and numba.origin else []


def _processor_by_linux() -> list[object] | None:
    """An x86 processor's model and features, found without loading LLVM. None on any other system."""
    with suppress(OSError, KeyError), open(_CPU_INFO, errors="replace") as file:
        first_core = (line.partition(":") for line in itertools.takewhile(str.strip, file))
        fields = {name.strip(): value for name, _, value in first_core}
        # Under an emulator such as Valgrind the file describes the host, but numpy asks the processor itself.
        return [*(fields[name] for name in _X86_FIELDS), np.show_config("dicts")["SIMD Extensions"]]
    return None


def _processor_by_llvm() -> list[object]:
    from llvmlite import binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on some systems, and Numba then compiles for the CPU's name alone
        features = ""
    return [llvm.get_process_triple(), llvm.get_host_cpu_name(), features]
