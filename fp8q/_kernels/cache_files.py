"""The cache of compiled kernels, for both back ends. It only saves time, so no fault in it may stop a run.

Each file starts with a checksum of its name and the rest of its content. One that is damaged, that was made for another
kernel, or that another process is still writing, reads as missing, so its kernel is compiled and stored again.
"""

import functools
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import xxhash

Content = TypeVar("Content", bytes, bytes | None)

_CHECKSUM_BYTES = 8
_KERNELS = Path(__file__).parent
_SHARED_SOURCES = ("../_dtypes.py", "../_schemes.py", "config.py", "interface.py")


class CacheFolder(NamedTuple):
    path: Path | None  # with None, nothing is stored
    mode: int = 0o700

    def find(self, name: str, key: str, make: Callable[[], Content]) -> Content:
        """Read the entry for this name and key, or else make it and store it. None is not stored."""
        if self.path is None:
            return make()
        path = self.path / f"{name}-{xxhash.xxh3_128_hexdigest(key.encode())}"
        if (stored := _read_entry(path)) is not None:
            return stored
        if (content := make()) is not None:
            _write_entry(path, content, self.mode)
        return content


def user_folder(name: str, variable: str) -> Path | None:
    """A folder in this user's cache. If there is none, a warning names the environment variable that would give one."""
    import platformdirs

    try:
        return platformdirs.user_cache_path("fp8q") / name
    except RuntimeError:
        warn_uncached(f"this user has no home folder, and {variable} is not set")
        return None


def toolchain_digest(back_end: str, files: Iterable[str], settings: object) -> str:
    """A digest of a back end's programs, the sources that they share, these other files and `repr(settings)`.

    A relative path in `files` starts at the back end's folder.
    """
    folder = _KERNELS / back_end
    sources = [_KERNELS / name for name in _SHARED_SOURCES] + [folder / name for name in files]
    sources += sorted(folder.glob("programs/**/*.py"))
    return xxhash.xxh3_128_hexdigest(repr(settings).encode() + b"".join(map(Path.read_bytes, sources)))


@functools.cache
def warn_uncached(cause: str) -> None:
    """Warn once for each cause."""
    logging.getLogger("fp8q").warning("Compiled kernels are not cached, so every run compiles them again: %s.", cause)


def _checksum(path: Path, content: bytes) -> bytes:
    """The folder's name counts too, since on the CPU it names the toolchain."""
    return xxhash.xxh3_64_digest(f"{path.parent.name}/{path.name}".encode() + content)


def _read_entry(path: Path) -> bytes | None:
    """What `_write_entry` stored at `path`, or None if it is missing, unreadable or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == _checksum(path, content) else None


def _write_entry(path: Path, content: bytes, folder_mode: int) -> None:
    """Store `content` at `path`, or log a warning if the folder is full or read-only."""
    try:
        path.parent.mkdir(mode=folder_mode, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # the damage may be to its permissions
        path.write_bytes(_checksum(path, content) + content)
    except OSError as error:
        with suppress(OSError):
            path.unlink()
        warn_uncached(f"{path.parent} cannot be written ({error.strerror})")
