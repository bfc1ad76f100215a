"""One run at a time in a staging folder."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fp8q._errors import OutputError

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

# POSIX locks are used because a forked child does not inherit them. They do not keep threads apart, so this does.
_held_here: dict[tuple[int, Path], "Lock"] = {}


class Lock:
    """A file lock keeps other runs out. A marker with a random name tells this run that the folder is still its own.

    The marker goes if someone deletes the folder, or if another run takes it over on a file system without locks.
    """

    def __init__(self, folder: Path, output: Path) -> None:
        self._folder, self._output = folder, output
        self._file = folder / "lock"
        self._marker = folder / f"run-{os.urandom(8).hex()}"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Create and hold the folder. It is removed afterwards if nothing else is left in it."""
        key = os.getpid(), self._folder
        if _held_here.setdefault(key, self) is not self:
            raise self._taken()
        with ExitStack() as stack:
            stack.callback(_held_here.pop, key)
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(open(self._file, "ab"))
                self._acquire(file.fileno())
            except (FileNotFoundError, FileExistsError):
                if self._folder.parent.is_dir() and not self._folder.is_file():
                    raise self._taken() from None  # a run that was finishing has just removed the folder
                raise
            for marker in self._folder.glob("run-*"):
                marker.unlink()
            open(self._marker, "xb").close()
            stack.callback(self._tidy)
            yield

    @property
    def is_held(self) -> bool:
        return self._marker.exists()

    def check(self) -> None:
        if not self.is_held:
            raise OutputError(
                f"{self._output}: its staging folder was deleted, or taken by another fp8q, during the run. "
                "This run published nothing. Run the same command again."
            )

    def _acquire(self, descriptor: int) -> None:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise self._taken() from None
        if not os.path.samestat(os.fstat(descriptor), self._file.stat()):
            raise self._taken()

    def _tidy(self) -> None:
        """Remove the folder if no work is left. The lock goes last, since another run may start once it is gone."""
        with suppress(OSError):
            self._marker.unlink()
            if os.listdir(self._folder) == [self._file.name]:
                self._file.unlink()
                self._folder.rmdir()

    def _taken(self) -> OutputError:
        return OutputError(f"{self._output}: another fp8q is already running on it. Wait, or choose another -o.")
