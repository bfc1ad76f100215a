"""The files of both kernel caches. A cache only saves time, so no fault in it may stop a run.

Each file starts with a checksum of the rest. One that is damaged, or that another process is still writing, reads as
missing, so its kernel is compiled and stored again.
"""

import functools
import logging
from contextlib import suppress
from pathlib import Path

import xxhash

_CHECKSUM_BYTES = 8


def read_entry(path: Path) -> bytes | None:
    """What `write_entry` stored at `path`, or None if it is missing, unreadable or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == xxhash.xxh3_64_digest(content) else None


def write_entry(path: Path, content: bytes) -> None:
    """Store `content` at `path`, or log a warning if the folder is full or read-only."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # the damage may be to its permissions
        path.write_bytes(xxhash.xxh3_64_digest(content) + content)
    except OSError as error:
        with suppress(OSError):
            path.unlink()
        warn_uncached(f"{path.parent} cannot be written ({error.strerror})")


@functools.cache
def warn_uncached(cause: str) -> None:
    """Warn once for each cause."""
    logging.getLogger("fp8q").warning("Compiled kernels are not cached, so every run compiles them again: %s.", cause)
