"""Building an output out of sight, and publishing it whole.

The staging folder lies beside OUTPUT, or inside it where OUTPUT cannot be renamed. It holds:

    lock, run-*   held while a run is alive, and that run's marker
    fingerprint   of the source and options that the work was made from
    layers/       finished calibration layers, which are kept and discarded with the parts, and never published
                  its file `effects` has what --target-size measured, which decides the layout of all other work
    parts/        files being written, and their journals, under names that no loader takes
    new/          the finished files under their real names, on their way to becoming OUTPUT
    arriving/     what `new` is called while its files move into an OUTPUT that is not renamed
    arrivals      the names in it, so that exactly those can be taken back
    old/          the output being replaced
"""

import json
import os
import re
import shutil
import stat
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import xxhash

from fp8q._checkpoint.disk import check_file_system, check_space, sync, unwritable
from fp8q._checkpoint.folder import MANIFEST
from fp8q._checkpoint.inventory import CONFIG, INDEX_SUFFIX
from fp8q._errors import OutputError
from fp8q._output.lock import Lock
from fp8q._output.replacing import GIT_FILES, STAGING_SUFFIX, check_replaceable, entries


class StagedFiles(msgspec.Struct, frozen=True):
    """The output's files while they are being written. A run that has lost its lock is given no path."""

    folder: Path
    durable: bool  # whether writes are synced to the disk
    lock: Lock
    stamps: Mapping[str, str]  # of the side files' originals, so that one that has changed gets a new journal

    def path(self, name: str) -> Path:
        return self._hashed(name, ".part")

    def journal(self, name: str) -> Path:
        return self._hashed(name + self.stamps.get(name, ""), ".journal")

    def _hashed(self, text: str, suffix: str) -> Path:
        self.lock.check()
        return self.folder / (xxhash.xxh3_128_hexdigest(os.fsencode(text)) + suffix)


class Staging:
    def __init__(self, output: Path, overwrite: bool, durable: bool, stamps: Mapping[str, str] | None = None) -> None:
        self.output, self._overwrite = output, overwrite
        inside, beside = output / STAGING_SUFFIX, output.with_name(f".{output.name}{STAGING_SUFFIX}")
        self._in_place = _stages_inside(output, inside, beside)
        self.root = inside if self._in_place else beside
        self.layers = self.root / "layers"
        self.effects = self.layers / "effects"
        self._lock = Lock(self.root, output)
        self.staged = StagedFiles(self.root / "parts", durable, self._lock, stamps or {})
        self._new, self._arriving, self._old = self.root / "new", self.root / "arriving", self.root / "old"
        self._fingerprint, self._arrivals = self.root / "fingerprint", self.root / "arrivals"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the output against other runs. Unfinished work stays behind afterwards, and nothing else does."""
        try:
            with self._lock.held():
                try:
                    self._recover()
                    check_replaceable(self.output, self._overwrite)
                    yield
                except (OSError, OutputError):
                    self._lock.check()  # a deleted staging folder is the better explanation
                    raise
                finally:
                    self._tidy()
        except OSError as error:
            raise unwritable(self.output, error) from None

    def begin(self, fingerprint: str, sizes: dict[str, int]) -> list[str]:
        """Get ready to write files of these sizes. Returns a notice if there was earlier work."""
        check_file_system(self.root / "probe", self.output)
        same = self._fingerprint.exists() and self._fingerprint.read_bytes() == fingerprint.encode()
        notices = []
        if entries(self.staged.folder) or entries(self.layers):
            if same:
                notices.append("Resuming an interrupted run. Its work is reused where its checksums still hold.")
            else:
                notices.append("Starting afresh: the source or the options have changed since the interrupted run.")
                self.discard()
        self.staged.folder.mkdir(exist_ok=True)
        held = sum(path.stat().st_blocks * 512 for path in self.staged.folder.iterdir())
        needed, free = sum(sizes.values()) - held, shutil.disk_usage(self.root).free
        check_space(self.output, needed, free, "choose another -o")
        if not same:
            self._write(self._fingerprint, fingerprint.encode())
        return notices

    def discard(self) -> None:
        """Delete the work. The fingerprint goes first, so that work that is half deleted is never resumed."""
        self._lock.check()
        self._fingerprint.unlink(missing_ok=True)
        for folder in (self.layers, self.staged.folder):
            if folder.exists():
                shutil.rmtree(folder)

    def discard_parts(self) -> None:
        """Delete what the writer has done, and keep the calibrated layers."""
        self._lock.check()
        shutil.rmtree(self.staged.folder)
        self.staged.folder.mkdir()

    def discard_work(self) -> None:
        """Delete the parts and the layers, and stay ready for the same run."""
        self.discard_parts()
        if self.layers.exists():
            shutil.rmtree(self.layers)

    def read_effects(self) -> bytes | None:
        """What `write_effects` was given, unless that is missing or damaged."""
        if not self.effects.exists():
            return None
        digest, _, content = self.effects.read_bytes().partition(b" ")
        return content if digest == xxhash.xxh3_64_hexdigest(content).encode() else None

    def write_effects(self, content: bytes) -> None:
        self._lock.check()
        self.layers.mkdir(exist_ok=True)
        self._write(self.effects, xxhash.xxh3_64_hexdigest(content).encode() + b" " + content)

    def write(self, name: str, content: bytes) -> None:
        self._write(self.staged.path(name), content)

    def write_lines(self, name: str, lines: Iterable[bytes]) -> None:
        with open(path := self.staged.path(name), "wb", 2**20) as file:
            file.writelines(lines)
        self._sync(path)

    def publish(self, names: Iterable[str]) -> None:
        """Turn these parts, all written and synced, into OUTPUT."""
        for name in sorted(names, key=_arrival_order):
            part = self.staged.path(name)
            (self._new / name).parent.mkdir(parents=True, exist_ok=True)
            os.rename(part, self._new / name)
        for unwanted in self.staged.folder.glob("*.part"):
            unwanted.unlink()
        self._sync(*(Path(folder) for folder, _, _ in os.walk(self._new)))
        check_replaceable(self.output, self._overwrite)  # hours may have passed
        self._lock.check()
        if self._keeps_folder:
            self._move(self.output, self._old, arriving=False)
            self._write(self._arrivals, json.dumps(entries(self._new)).encode())
            os.rename(self._new, self._arriving)
            self._sync(self.root)
            self._move(self._arriving, self.output, arriving=True)
            self._arriving.rmdir()
        else:
            if self.output.exists():
                shutil.copymode(self.output, self._new)
            if entries(self.output):
                os.rename(self.output, self._old)
            os.rename(self._new, self.output)
            self._sync(self.output.parent)
        self.discard()
        self._recover()

    @property
    def _keeps_folder(self) -> bool:
        """Whether files move into OUTPUT one by one. A Git repository is never moved, so no crash can strand it."""
        return self._in_place or any(os.path.lexists(self.output / name) for name in GIT_FILES)

    def _recover(self) -> None:
        """Bring an interrupted `publish` back to its start, or tidy up after one that got through."""
        if entries(self._arriving):
            arrivals = json.loads(self._arrivals.read_bytes())
            self._move(self.output, self._arriving, arriving=False, only=arrivals)
            os.rename(self._arriving, self._new)
        if self._new.exists():
            self._restore_old()
            self._take_back_new()
        elif self._old.exists():
            self.discard()
            shutil.rmtree(self._old)
        elif entries(self.staged.folder) and not any(self.staged.folder.glob("*.part")):
            self.discard()  # journals whose files have been published

    def _restore_old(self) -> None:
        if self._old.exists() and self._keeps_folder:
            self._move(self._old, self.output, arriving=True)
            self._old.rmdir()
        elif self._old.exists() and not entries(self.output):
            os.rename(self._old, self.output)

    def _take_back_new(self) -> None:
        for path in sorted(self._new.rglob("*"), key=lambda path: -_arrival_order(path.name)):
            if path.is_file():
                os.rename(path, self.staged.path(path.relative_to(self._new).as_posix()))
        shutil.rmtree(self._new)

    def _tidy(self) -> None:
        """Where no work is left, leave nothing but the lock, which then removes the folder."""
        folders = (self.layers, self.staged.folder, self._new, self._arriving, self._old)
        if self._lock.is_held and not any(map(entries, folders)):
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)
            for file in (self._fingerprint, self._arrivals):
                with suppress(OSError):
                    file.unlink()

    def _move(self, source: Path, target: Path, arriving: bool, only: Container[str] | None = None) -> None:
        """Move a model file by file, so that it loads only while it is whole."""
        target.mkdir(exist_ok=True)
        names = [name for name in entries(source) if only is None or name in only]
        for name in sorted(names, key=_arrival_order, reverse=not arriving):
            self._sync(source, target)
            os.rename(source / name, target / name)
        self._sync(source, target)

    def _write(self, path: Path, content: bytes) -> None:
        path.write_bytes(content)
        self._sync(path)

    def _sync(self, *paths: Path) -> None:
        if self.staged.durable:
            for path in paths:
                sync(path)


def _arrival_order(name: str) -> int:
    """The manifest comes first, to mark the folder as an output. What a loader opens first comes last."""
    if name == MANIFEST:
        return 0
    if name == CONFIG:
        return 4
    if name.endswith(INDEX_SUFFIX):
        return 3
    return 2 if name.endswith(".safetensors") else 1


def _stages_inside(output: Path, inside: Path, beside: Path) -> bool:
    try:
        if inside.is_dir():
            return True
        # Renaming the current folder would strand the user's shell, but a run that is under way comes first.
        return output.is_dir() and ((output.samefile(".") and not beside.exists()) or not _renameable(output))
    except OSError:  # another run is replacing it, and the lock will say so
        return False


def _renameable(folder: Path) -> bool:
    mounts: list[bytes] = []
    with suppress(OSError):  # ismount() misses a bind mount within one file system
        mounts = [line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    escaped = re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % match[0][0], os.fsencode(folder))
    parent = folder.parent.stat()
    guarded = parent.st_mode & stat.S_ISVTX and os.geteuid() not in (0, parent.st_uid, folder.stat().st_uid)
    return not (os.path.ismount(folder) or escaped in mounts or guarded) and os.access(folder.parent, os.W_OK)
