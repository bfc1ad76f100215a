"""Where a checkpoint's files are: a folder on this machine, or anything that behaves like one."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Protocol

from fp8q._errors import CheckpointError

MANIFEST = "fp8q-manifest.json"


class Paths(Protocol):
    def path(self, name: str) -> Path:
        """Where the file is on this machine. It waits for a file that is still being fetched."""


class Folder(Paths, Protocol):
    """Files by their relative POSIX names. Nothing in a Folder is ever opened for writing."""

    label: str  # how the user named it
    remote: bool

    @property
    def root(self) -> Path:
        """Where the files are on this machine, or will be once they are fetched."""

    @property
    def sizes(self) -> dict[str, int]:
        """Every file, sorted by name."""

    @property
    def unfollowed(self) -> list[str]:
        """Links to folders, whose files are not listed."""

    def read(self, name: str, start: int, size: int) -> bytes:
        """Up to `size` bytes of a file, without fetching the rest of it."""

    def fetching(self, names: Sequence[str]) -> AbstractContextManager[object]:
        """While this is open, these files are brought to this machine in the background, in order."""

    def stamp(self, name: str) -> str:
        """Text that tells the file, as it was when `sizes` listed it, from any other version of it."""

    def has_changed(self, name: str) -> bool:
        """Since it was listed."""

    def origin(self, output: Path) -> dict[str, str]:
        """What a manifest in `output` says to find this folder again."""

    def default_output(self, suffix: str) -> Path: ...


class LocalFolder:
    """A folder, or one file seen as a folder that holds nothing else."""

    remote = False

    def __init__(self, location: Path) -> None:
        self.label = str(location)
        self.location = Path(os.path.abspath(location))
        self.single = not self.location.is_dir()
        self.root = self.location.parent if self.single else self.location

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: status.st_size for name, status in self._listing.items() if not stat.S_ISDIR(status.st_mode)}

    @property
    def unfollowed(self) -> list[str]:
        return [name for name in self._listing if name not in self.sizes]

    @cached_property
    def _listing(self) -> dict[str, os.stat_result]:
        try:
            return dict(sorted(_listed(self.location) if self.single else _walk(self.root, "")))
        except OSError as error:
            raise unreadable(error.filename, error) from None

    def path(self, name: str) -> Path:
        return self.root / name

    def read(self, name: str, start: int, size: int) -> bytes:
        try:
            with open(self.path(name), "rb") as file:
                file.seek(start)
                return file.read(size)
        except OSError as error:
            raise unreadable(self.path(name), error) from None

    def fetching(self, names: Sequence[str]) -> AbstractContextManager[object]:
        return nullcontext()

    def stamp(self, name: str) -> str:
        return _stamp(self._listing[name])

    def has_changed(self, name: str) -> bool:
        return not self.path(name).exists() or _stamp(self.path(name).stat()) != self.stamp(name)

    def origin(self, output: Path) -> dict[str, str]:
        # A file keeps its own name, since a link's target in a Hub cache has none that means anything.
        real = self.root.resolve() / self.location.name if self.single else self.root.resolve()
        return {"path": Path(os.path.relpath(real, output)).as_posix()}

    def default_output(self, suffix: str) -> Path:
        name = self.location.name.removesuffix(".safetensors") if self.single else self.location.name
        return self.location.parent / f"{name}-{suffix}"


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"  # unlike mtime, ctime cannot be set back


def _listed(path: Path, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Pipes and devices are passed over. A dangling link is listed, so that reading it fails by name."""
    status = path.stat() if path.exists() else path.lstat()
    if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
        yield prefix + path.name, status


def _walk(folder: Path, prefix: str) -> Iterator[tuple[str, os.stat_result]]:
    for path in folder.iterdir():
        if not path.is_dir():
            yield from _listed(path, prefix)
        elif is_housekeeping(path.name) or (path / MANIFEST).exists():
            continue
        elif path.is_symlink():
            yield prefix + path.name, path.stat()
        else:
            yield from _walk(path, f"{prefix}{path.name}/")


def is_housekeeping(folder_name: str) -> bool:
    return folder_name.startswith(".") or folder_name in ("__pycache__", "lost+found")


def locate(folder: Folder, name: str) -> str:
    """A file's name as a message should give it."""
    return folder.label if folder.label.endswith(name) else f"{folder.label.rstrip('/')}/{name}"


def unreadable(path: object, error: OSError) -> CheckpointError:
    remedy = "Raise the limit with `ulimit -n`" if error.errno == errno.EMFILE else "Check the file and its disk"
    return CheckpointError(f"{path}: cannot be read ({error.strerror}). {remedy}, then try again.")


def check_inside(name: object, where: str) -> str:
    """A file name taken from an index or a manifest, which must not lead out of their folder."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise CheckpointError(f"{where}: {name!r} is not a file name. Fetch the file again.")
    path = PureWindowsPath(name)  # it knows both separators, and drives
    if path.root or ".." in path.parts:
        raise CheckpointError(f"{where}: it names {name}, which leaves the folder. Do not trust this checkpoint.")
    return name.removeprefix("./")
