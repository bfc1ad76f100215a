"""Building an output out of sight, and publishing it whole.

The staging folder lies beside OUTPUT, or inside it where OUTPUT cannot be renamed. It holds:

    lock          held while a run is alive
    fingerprint   of the source and options that the parts were made from
    parts/        files being written, and their journals, under names that no loader takes
    new/          the finished files under their real names, on their way to becoming OUTPUT
    arriving/     what `new` is called while its files move into an OUTPUT that cannot be renamed
    arrivals      the names in it, so that exactly those can be taken back
    old/          the output being replaced
"""

import errno
import fcntl
import json
import os
import re
import shutil
import stat
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from fp8q._checkpoint.disk import check_space, sync, unwritable
from fp8q._checkpoint.folder import MANIFEST
from fp8q._checkpoint.inventory import CONFIG, INDEX_SUFFIX
from fp8q._errors import OutputError

_SUFFIX = ".fp8q-staging"


@dataclass(frozen=True)
class StagedFiles:
    """The output's files while they are being written."""

    folder: Path
    durable: bool  # whether writes are synced to the disk

    def path(self, name: str) -> Path:
        return self.folder / f"{xxhash.xxh3_128_hexdigest(os.fsencode(name))}.part"

    def journal(self, name: str) -> Path:
        return self.path(name).with_suffix(".journal")


def check_apart(output: Path, sources: Iterable[Path]) -> None:
    """Refuse an output whose replacement would take any of the source with it, by whatever link or mount."""
    if not output.exists():
        return
    paths = [path for source in sources for path in (source, Path(os.path.realpath(source)))]
    places = {place for path in paths for place in (path, *path.parents)}
    if any(place.exists() and place.samefile(output) for place in places):
        raise OutputError(f"{output} is the source, or contains it: writing there would destroy it. Choose another -o.")


def check_replaceable(output: Path, overwrite: bool) -> None:
    if os.path.lexists(output) and not output.is_dir():
        raise OutputError(f"{output} exists and is not a folder. Choose another -o; --overwrite replaces no file.")
    if not _entries(output):
        return
    if not _has_manifest(output):
        raise OutputError(
            f"{output} is not empty, and is not an fp8q output, the only kind of folder that --overwrite replaces. "
            "Choose another -o, or empty it yourself."
        )
    if not overwrite:
        raise OutputError(
            f"{output} already holds an fp8q output. Pass --overwrite to replace it, or choose another -o."
        )


class Staging:
    def __init__(self, output: Path, overwrite: bool, durable: bool) -> None:
        self.output, self._overwrite = output, overwrite
        inside, beside = output / _SUFFIX, output.with_name(f".{output.name}{_SUFFIX}")
        # Renaming the current folder would strand the user's shell, but a run that is under way comes first.
        current = output.is_dir() and output.samefile(".") and not beside.exists()
        self._in_place = inside.is_dir() or (output.is_dir() and (current or not _renameable(output)))
        self.root = inside if self._in_place else beside
        self.staged = StagedFiles(self.root / "parts", durable)
        self._new, self._arriving, self._old = self.root / "new", self.root / "arriving", self.root / "old"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the output against other runs. Unfinished work stays behind afterwards, and nothing else does."""
        try:
            with self._lock():
                self._recover()
                try:
                    check_replaceable(self.output, self._overwrite)
                    yield
                finally:
                    if not any(map(_entries, (self.staged.folder, self._new, self._arriving, self._old))):
                        shutil.rmtree(self.root, ignore_errors=True)
        except OSError as error:
            raise unwritable(self.output, error) from None

    def begin(self, fingerprint: str, sizes: dict[str, int]) -> str | None:
        """Get ready to write files of these sizes. Returns a notice if there was earlier work."""
        record, notice = self.root / "fingerprint", None
        same = record.exists() and record.read_bytes() == fingerprint.encode()
        if _entries(self.staged.folder) and same:
            notice = "Resuming an interrupted run. Its work is reused where its checksums still hold."
        elif _entries(self.staged.folder):
            notice = "Starting afresh: the source or the options have changed since the interrupted run."
            self.discard()
        self.staged.folder.mkdir(exist_ok=True)
        held = sum(path.stat().st_blocks * 512 for path in self.staged.folder.iterdir())
        needed, free = sum(sizes.values()) - held, shutil.disk_usage(self.root).free
        check_space(self.output, needed, free, "choose another -o")
        if not same:
            self._write(record, fingerprint.encode())
        return notice

    def discard(self) -> None:
        if self.staged.folder.exists():
            shutil.rmtree(self.staged.folder)

    def write(self, name: str, content: bytes) -> None:
        self._write(self.staged.path(name), content)

    def write_lines(self, name: str, lines: Iterable[str]) -> None:
        with open(path := self.staged.path(name), "w", 2**20, encoding="utf-8", newline="") as file:
            file.writelines(lines)
        self._sync(path)

    def publish(self, names: Iterable[str]) -> None:
        """Turn the parts, all written and synced, into OUTPUT."""
        for name in sorted(names, key=_loadability):
            (self._new / name).parent.mkdir(parents=True, exist_ok=True)
            os.rename(self.staged.path(name), self._new / name)
        self._sync(*(Path(folder) for folder, _, _ in os.walk(self._new)))
        check_replaceable(self.output, self._overwrite)  # hours may have passed
        if self._in_place:
            self._move(self.output, self._old, arriving=False)
            self._write(self.root / "arrivals", json.dumps(_entries(self._new)).encode())
            os.rename(self._new, self._arriving)
            self._sync(self.root)
            self._move(self._arriving, self.output, arriving=True)
            self._arriving.rmdir()
        else:
            if self.output.exists():
                shutil.copymode(self.output, self._new)
            if _entries(self.output):
                os.rename(self.output, self._old)
            os.rename(self._new, self.output)
            self._sync(self.output.parent)
        self._recover()

    def _recover(self) -> None:
        """Bring an interrupted `publish` back to its start, or tidy up after one that got through."""
        if _entries(self._arriving):
            arrivals = json.loads((self.root / "arrivals").read_bytes())
            self._move(self.output, self._arriving, arriving=False, only=arrivals)
            os.rename(self._arriving, self._new)
        if self._old.exists() and not self._new.exists():
            self.discard()
            shutil.rmtree(self._old)
        elif self._old.exists() and self._in_place:
            self._move(self._old, self.output, arriving=True)
            self._old.rmdir()
        elif self._old.exists() and not _entries(self.output):
            os.rename(self._old, self.output)
        if self._new.exists():
            for path in sorted(self._new.rglob("*"), key=lambda path: -_loadability(path.name)):
                if path.is_file():
                    os.rename(path, self.staged.path(path.relative_to(self._new).as_posix()))
            shutil.rmtree(self._new)
        if not any(self.staged.folder.glob("*.part")):
            self.discard()

    def _move(self, source: Path, target: Path, arriving: bool, only: Container[str] | None = None) -> None:
        """Move a model file by file, so that it loads only while it is whole."""
        target.mkdir(exist_ok=True)
        names = [name for name in _entries(source) if only is None or name in only]
        for name in sorted(names, key=_loadability, reverse=not arriving):
            self._sync(source, target)
            os.rename(source / name, target / name)
        self._sync(source, target)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        self.root.mkdir(parents=True, exist_ok=True)
        path = self.root / "lock"
        with open(path, "ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held = os.path.samestat(os.fstat(file.fileno()), path.stat())  # a finishing run removes it
            except OSError as error:
                held = error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # a file system without locks
            if not held:
                raise OutputError(f"{self.output}: another fp8q is already running on it. Wait, or choose another -o.")
            yield

    def _write(self, path: Path, content: bytes) -> None:
        path.write_bytes(content)
        self._sync(path)

    def _sync(self, *paths: Path) -> None:
        for path in paths if self.staged.durable else ():
            sync(path)


def _has_manifest(folder: Path) -> bool:
    if not (folder / MANIFEST).is_file():
        return False
    with open(folder / MANIFEST, "rb") as file:
        return b'"fp8q_version"' in file.read(2**24)


def _entries(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if name not in (_SUFFIX, "lost+found")] if folder.is_dir() else []


def _loadability(name: str) -> int:
    """The order in which files arrive: the manifest claims the folder, and what a loader opens first comes last."""
    return (name != MANIFEST) + name.endswith(".safetensors") + 2 * name.endswith(INDEX_SUFFIX) + 3 * (name == CONFIG)


def _renameable(folder: Path) -> bool:
    mounts: list[bytes] = []
    with suppress(OSError):  # ismount() misses a bind mount within one file system
        mounts = [line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    escaped = re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % match[0][0], os.fsencode(folder))
    parent = folder.parent.stat()
    guarded = parent.st_mode & stat.S_ISVTX and os.geteuid() not in (0, parent.st_uid, folder.stat().st_uid)
    return not (os.path.ismount(folder) or escaped in mounts or guarded) and os.access(folder.parent, os.W_OK)
