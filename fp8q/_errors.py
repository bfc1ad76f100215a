"""Everything that fp8q raises. A message names the file or tensor, the cause and the remedy."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from fp8q._text import printable

_WRITE_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_REMEDIES = {
    errno.ENOSPC: "Free some space.",
    errno.EDQUOT: "Free some space.",
    errno.EMFILE: "Raise the limit on open files with `ulimit -n`.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
}


class Error(Exception):
    """The job could not be done."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class UsageError(Error, ValueError):
    """An option or argument is wrong, or cannot be honoured for this input."""


class ArgumentError(UsageError, TypeError):
    """An argument is missing, or has the wrong type."""


class CheckpointError(Error):
    """An input is missing, damaged, unreachable, or of a kind that fp8q does not read."""


class UnreachableError(CheckpointError):
    """The Hub gave no answer, which says nothing about the checkpoint."""


class LayoutError(CheckpointError):
    """A quantized checkpoint that fp8q cannot decode. `finding` lacks the remedy, which suits only a source."""

    def __init__(self, finding: str, remedy: str = "") -> None:
        super().__init__(f"{finding} {remedy}".rstrip())
        self.finding = finding


class OutputError(Error):
    """The output cannot be written: it is taken or in use, or the disk failed or is full."""


class DeviceError(Error):
    """The GPU or the cluster is unavailable, or failed."""


class LibraryError(Error, ImportError):
    """A library that fp8q needs is missing, or is installed and cannot be loaded."""


class OutOfMemoryError(Error, MemoryError):
    """The system refused an allocation."""


class InternalError(Error):
    """A bug in fp8q. The original exception is its `__cause__`."""


@contextmanager
def only_own_errors() -> Iterator[None]:
    """Raise any exception from the block as an Error. KeyboardInterrupt and SystemExit pass through."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise _explain(error) from error


def _explain(error: Exception) -> Error:
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):  # torch raises a RuntimeError
        return OutOfMemoryError("Out of memory. Free some or pass a lower --max-memory, and run the command again.")
    if "can't start new thread" in str(error):
        return Error("The system refused another thread. Raise its limits on processes and memory (see `ulimit -a`).")
    if library := _failed_import(error):
        cause = " ".join(str(error).split())[:300].rstrip(".")
        return LibraryError(f"The library {library} cannot be loaded ({cause}). Install it again with pip.")
    if isinstance(error, OSError) and error.errno:
        kind = OutputError if error.errno in _WRITE_FAILURES else Error
        place = f"{error.filename}: " if error.filename else ""
        remedy = _REMEDIES.get(error.errno, "Check the disk, the path and its permissions.")
        return kind(f"{place}{error.strerror}. {remedy}")
    return InternalError(f"A bug in fp8q ({error!r}). Please report it with the traceback.")


def _failed_import(error: Exception) -> str | None:
    """The library whose import raised `error`, if any. A broken one can raise OSError or anything else."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = [frame.f_globals.get("__name__", "") for frame in frames if frame.f_code.co_name == "<module>"]
    if isinstance(error, ImportError) and error.name:
        modules.append(error.name)
    packages = (module.partition(".")[0] for module in modules)
    return next((package for package in packages if package not in ("fp8q", "__main__")), None)
