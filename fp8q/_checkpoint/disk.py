"""Paths, syncing, and what to say when a disk fails or is full."""

import errno
import os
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


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.EOPNOTSUPP)):  # some cannot sync folders
            raise
    finally:
        os.close(descriptor)
