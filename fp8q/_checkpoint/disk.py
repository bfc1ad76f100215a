"""Paths, syncing, and what to say when a disk fails or is full."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fp8q._errors import OutputError, UsageError
from fp8q._text import format_size


def absolute(path: Path) -> Path:
    """The path from the root. As for the system, `link/..` is the parent of the link's target."""
    try:
        path = path.absolute()
    except FileNotFoundError:
        raise UsageError(
            f"{path}: the current folder has been deleted. Change to another, or give a full path."
        ) from None
    if path.name == "..":
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name) if ".." in path.parts else path


def unwritable(what: object, error: OSError) -> OutputError:
    remedy = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check the disk and its permissions"
    return OutputError(f"{what}: cannot be written ({error.strerror}). {remedy}, then run the same command again.")


def check_space(what: object, needed: int, free: int, alternative: str) -> None:
    if needed > free:
        raise OutputError(
            f"{what}: not enough space: it needs {needed:,} bytes ({format_size(needed)}) and "
            f"{free:,} bytes ({format_size(free)}) are free. Free some space, or {alternative}."
        )


def check_file_system(probe: Path, output: Path) -> None:
    """Try in the folder `probe` what writing an output takes. Mounted object stores often lack some of it."""
    file = probe / "a" / "file"
    shutil.rmtree(probe, ignore_errors=True)
    try:
        file.parent.mkdir(parents=True)
        with _needing("write a file out of order", output):
            with open(file, "ab") as created:
                os.ftruncate(created.fileno(), 2)
            with open(file, "r+b") as reopened:
                os.pwritev(reopened.fileno(), [b"b"], 1)
                os.pwritev(reopened.fileno(), [b"a"], 0)
        with _needing("rename a file", output):
            os.rename(file, file.with_name("renamed"))
        with _needing("rename a folder", output):
            os.rename(file.parent, probe / "b")
    finally:
        shutil.rmtree(probe, ignore_errors=True)


@contextmanager
def _needing(ability: str, output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise
        raise OutputError(
            f"{output}: its file system cannot {ability} ({error.strerror}), which fp8q needs. "
            "Choose an -o on a local disk, and copy the result there afterwards."
        ) from None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.EOPNOTSUPP)):  # some cannot sync folders
            raise
    finally:
        os.close(descriptor)
