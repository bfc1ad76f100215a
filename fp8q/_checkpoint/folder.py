"""Where a checkpoint's files are: a folder on this machine, or anything that behaves like one."""

import errno
import os
import re
import stat
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Protocol

import msgspec
import xxhash

from fp8q._checkpoint.disk import absolute
from fp8q._errors import CheckpointError

MANIFEST = "fp8q-manifest.json"
EVALUATIONS = "fp8q-eval.json"
OWN_FILES = (MANIFEST, EVALUATIONS)  # they describe one output, and are never copied to another

# Why a subfolder's files are not listed.
HIDDEN = "hidden"
EARLIER_OUTPUT = "an fp8q output"
LINKED = "a link to a folder"
UNREADABLE = "unreadable"

# A link to a folder is followed only if it holds one of these. Others often lead to data sets or a home folder.
_MODEL_PART = re.compile(r"(\w+_)?config\.json|tokenizer\..*|.*\.(safetensors|jinja)")
_SAMPLE_BYTES = 4096


class Paths(Protocol):
    def path(self, name: str) -> Path:
        """Where the file is on this machine. It waits for a file that is still being fetched."""


class Folder(Paths, Protocol):
    """Files by their relative POSIX names. Nothing in a Folder is ever opened for writing."""

    label: str  # how the user named it
    remote: bool
    notices: list[str]  # about how it was opened. They have been logged already.

    @property
    def root(self) -> Path:
        """Where the files are on this machine, or will be once they are fetched."""

    @property
    def sizes(self) -> dict[str, int]:
        """Every file, sorted by name."""

    @property
    def unlisted(self) -> dict[str, str]:
        """The subfolders whose files are not in `sizes`, each with a closing slash and the reason."""

    def read(self, name: str, start: int, size: int) -> bytes:
        """Up to `size` bytes of a file, without fetching the rest of it."""

    def fetching(self, names: Sequence[str]) -> AbstractContextManager[object]:
        """While this is open, these files are brought to this machine in the background, in order."""

    def stamp(self, name: str) -> str:
        """A string that identifies this version of this file, as it was when `sizes` listed it."""

    def has_changed(self, name: str) -> bool:
        """Whether the file has changed since it was listed."""

    def origin(self, output: Path) -> dict[str, str]:
        """What a manifest in `output` says to find this folder again."""

    def default_output(self, suffix: str) -> Path: ...


class LocalFolder:
    """A folder, or one file seen as a folder that holds nothing else."""

    remote = False

    def __init__(self, location: Path) -> None:
        self.label = str(location)
        self.notices: list[str] = []
        self.location = absolute(location)
        self.single = not self.location.is_dir()
        self.root = self.location.parent if self.single else self.location

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: status.st_size for name, status in sorted(self._listing.files.items())}

    @property
    def unlisted(self) -> dict[str, str]:
        return self._listing.unlisted

    @cached_property
    def _listing(self) -> "_Listing":
        listing = _Listing()
        try:
            if self.single:
                listing.add_file(self.location, self.location.name)
            else:
                listing.add_folder(self.root, "", [self.root.resolve()])
        except OSError as error:
            raise unreadable(error.filename, error) from None
        return listing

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
        """It includes a sample of the bytes, because different files can have the same times and inode number."""
        status = self._listing.files[name]
        sample = xxhash.xxh3_64_hexdigest(self.read(name, status.st_size // 2, _SAMPLE_BYTES))
        return f"{_version(status)} {status.st_ino} {sample}"

    def has_changed(self, name: str) -> bool:
        path = self.path(name)
        return not path.exists() or _version(path.stat()) != _version(self._listing.files[name])

    def origin(self, output: Path) -> dict[str, str]:
        # A file keeps its own name, since a link's target in a Hub cache has none that means anything.
        real = self.root.resolve() / self.location.name if self.single else self.root.resolve()
        return {"path": Path(os.path.relpath(real, output)).as_posix()}

    def default_output(self, suffix: str) -> Path:
        name = self.location.name.removesuffix(".safetensors") if self.single else self.location.name
        return self.location.parent / f"{name}-{suffix}"


def _version(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"  # unlike mtime, ctime cannot be set back


class _Listing(msgspec.Struct):
    files: dict[str, os.stat_result] = {}
    unlisted: dict[str, str] = {}

    def add_file(self, path: Path, name: str) -> None:
        """Pipes and devices are passed over. A dangling link is listed, so that reading it fails by name."""
        with suppress(FileNotFoundError):  # another program's temporary file
            status = path.stat() if os.path.exists(path) else path.lstat()
            if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                self.files[name] = status

    def add_folder(self, folder: Path, prefix: str, entered: list[Path]) -> None:
        """List a folder's files recursively. `entered` holds the real paths of this folder and those that led to it."""
        for path in folder.iterdir():
            name = prefix + path.name
            if not os.path.isdir(path):
                self.add_file(path, name)
            elif reason := _why_unlisted(path, entered):
                self.unlisted[f"{name}/"] = reason
            else:
                self.add_folder(path, f"{name}/", [*entered, path.resolve()])


def _why_unlisted(folder: Path, entered: list[Path]) -> str | None:
    if is_housekeeping(folder.name):
        return HIDDEN
    if not os.access(folder, os.R_OK | os.X_OK):
        return UNREADABLE
    if (folder / MANIFEST).exists():
        return EARLIER_OUTPUT
    if folder.is_symlink():
        target = folder.resolve()
        loops = any(place.is_relative_to(target) for place in entered)
        unwanted = target.name.startswith((".", "checkpoint-"))
        if loops or unwanted or not any(map(_MODEL_PART.fullmatch, os.listdir(target))):
            return LINKED
    return None


def is_housekeeping(folder_name: str) -> bool:
    return folder_name.startswith(".") or folder_name in ("__pycache__", "lost+found")


def locate(folder: Folder, name: str) -> str:
    """A file's name as a message should give it."""
    return folder.label if folder.label.endswith(name) else f"{folder.label.rstrip('/')}/{name}"


def unreadable(path: object, error: OSError) -> CheckpointError:
    remedy = "Raise the limit with `ulimit -n`" if error.errno == errno.EMFILE else "Check the file and its disk"
    return CheckpointError(f"{path}: cannot be read ({error.strerror}). {remedy}, then try again.")


def leaves_folder(name: str) -> bool:
    """Whether a file name would lead out of its folder, on any system."""
    path = PureWindowsPath(name)  # it knows both separators, and drives
    return bool(path.root) or ".." in path.parts


def check_inside(name: object, where: str) -> str:
    """Raise if a file name from an index or a manifest leads out of their folder."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise CheckpointError(f"{where}: {name!r} is not a file name. Fetch the file again.")
    if leaves_folder(name):
        raise CheckpointError(f"{where}: it names {name}, which leaves the folder. Do not trust this checkpoint.")
    return str(PurePosixPath(name))
