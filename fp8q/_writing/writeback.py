"""Syncing staged files as they are written, so that the last sync is short and a power cut costs little."""

import threading
from collections import Counter, deque
from concurrent.futures import Future
from pathlib import Path

from fp8q._checkpoint.disk import sync, unwritable
from fp8q._output.staging import StagedFiles
from fp8q._threads import ThreadPool

_EVERY_BYTES = 64 * 2**20
_MOST_PENDING = 6  # beyond this the writers wait, which bounds what is not yet on the disk


class Writeback:
    def __init__(self, staged: StagedFiles) -> None:
        self._staged = staged
        self._pool = ThreadPool(_MOST_PENDING, "fp8q-writeback")
        self._lock = threading.Lock()
        self._unsynced: Counter[str] = Counter()  # bytes, by file
        self._pending: deque[Future[None]] = deque()

    def wrote(self, name: str, size: int) -> None:
        """Count bytes written to a file. Once there are enough, start to sync the file and then its journal."""
        with self._lock:
            self._unsynced[name] += size
            if self._unsynced[name] >= _EVERY_BYTES:
                self._start(name, self._staged.path(name), self._staged.journal(name))

    def finished(self, name: str) -> None:
        """Start the last sync of a file."""
        with self._lock:
            self._start(name, self._staged.path(name))

    def wait(self, most: int = 0) -> None:
        """Return when at most `most` syncs are pending. Raises an OutputError for one that failed."""
        while len(self._pending) > most:
            self._pending.popleft().result()

    def close(self) -> None:
        """Cancel the syncs that have not started, and do not wait for the others."""
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _start(self, name: str, *paths: Path) -> None:
        del self._unsynced[name]
        if self._staged.durable:
            self.wait(_MOST_PENDING - 1)
            self._pending.append(self._pool.submit(_sync, name, paths))


def _sync(name: str, paths: tuple[Path, ...]) -> None:
    try:
        for path in paths:
            sync(path)
    except OSError as error:
        raise unwritable(name, error) from None
