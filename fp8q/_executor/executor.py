"""Runs jobs on a fixed number of threads, each with one buffer, within a memory budget."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from fp8q._errors import UsageError
from fp8q._executor.devices import Devices
from fp8q._executor.files import Files
from fp8q._executor.job import Batch, Job, Result, batches
from fp8q._executor.worker import Worker
from fp8q._progress import Advance
from fp8q._resources import usable_cores
from fp8q._text import format_size

DEFAULT_MEMORY = 512 * 2**20
MOST_WORKERS = 16  # by then the page cache is the limit
FILES_AT_ONCE = 4

_MIN_BUFFER = 2**20  # a small budget goes to fewer workers rather than to smaller buffers
_MAX_BUFFER = 48 * 2**20
_BUFFER_PER_WORKER = 2 * 2**20  # few workers do best within the cache; many, with few hand-overs of the GIL
_STOP_SECONDS = 1.0

# Told the queue's number, the batch, its results and the bytes written. Called from the workers' threads.
Recorder = Callable[[int, Batch, list[list[Result]], int], None]
T = TypeVar("T")


def waves(items: Sequence[T], size: int = FILES_AT_ONCE) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class Executor:
    def __init__(self, device: str, max_memory: int | None = None, cores: int | None = None) -> None:
        self.devices = Devices(device)
        self.used: Counter[str] = Counter()  # bytes computed on each device
        self._budget = max_memory or DEFAULT_MEMORY
        # One more than the cores, so that they stay busy while a thread waits for the disk.
        self._workers = [Worker(self.devices) for _ in range(min((cores or usable_cores()) + 1, MOST_WORKERS))]

    def require(self, jobs: Iterable[Job]) -> int:
        """Return the least buffer that these jobs can run in, or refuse them if it is over the budget."""
        examples = {job.spec: job.target.name for job in jobs}
        needs = ((spec.footprint(spec.multiple), name) for spec, name in examples.items())
        least, name = max(needs, default=(0, ""))
        if least > self._budget:
            raise UsageError(
                f"{name} cannot be cut into chunks of less than {format_size(least)}, and the buffers are limited to "
                f"{format_size(self._budget)}. Pass --max-memory {least // 10**6 + 1}MB or more."
            )
        return max(least, min(_MIN_BUFFER, self._budget))

    def run(
        self, queues: Sequence[Sequence[Job]], advance: Advance | None = None, record: Recorder | None = None
    ) -> None:
        """Finish these jobs, one queue for each file. Their results are left in `Job.done`."""
        if not (jobs := [job for queue in queues for job in queue]):
            return
        count, capacity = self._size_buffers(jobs)
        for number, worker in enumerate(self._workers):
            worker.shrink(self._budget // count if number < count else 0)
        if self.devices.starting:  # large copies need no kernels, so they can go meanwhile
            queues = [sorted(queue, key=lambda job: not _is_large_copy(job, capacity)) for queue in queues]
        work = _Queues(batches(queue, capacity) for queue in queues)
        _Run(self.used, work, capacity, advance, record).on(self._workers[:count])

    def _size_buffers(self, jobs: list[Job]) -> tuple[int, int]:
        """How many workers to use, and the size of each one's buffer."""
        least = self.require(jobs)
        uses = Counter(job.spec for job in jobs)
        total = sum(count * spec.piece_footprint * len(spec.pieces) for spec, count in uses.items())
        count = min(len(self._workers), self._budget // least)
        wanted = max(total // count, *(spec.piece_footprint for spec in uses))
        strips = any(spec.reads_strips for spec in uses)  # a narrow strip is read in tiny runs
        most = _MAX_BUFFER if strips else min(_MAX_BUFFER, _BUFFER_PER_WORKER * count)
        return count, max(least, min(wanted, most, self._budget // count))


def _is_large_copy(job: Job, capacity: int) -> bool:
    return not job.spec.needs_kernels and job.spec.progress_bytes >= capacity


class _Queues:
    """The batches that are left for each file.

    Most file systems let one thread write to a file at a time, so a free worker goes to the file that has the fewest.
    """

    def __init__(self, queues: Iterable[Iterator[Batch]]) -> None:
        self._left = dict(enumerate(queues))
        self._workers: Counter[int] = Counter()

    def take(self) -> tuple[int, Batch] | None:
        """A queue's number and its next batch, or None if all are empty."""
        while self._left:
            number = min(self._left, key=self._workers.__getitem__)
            queue = self._left.pop(number)
            if batch := next(queue, None):
                self._left[number] = queue  # now the last, so that files with equally many workers take turns
                self._workers[number] += 1
                return number, batch
        return None

    def finished(self, number: int) -> None:
        self._workers[number] -= 1


class _Run:
    """One call of `Executor.run`: its threads, its open files and its first error."""

    def __init__(
        self,
        used: Counter[str],
        work: _Queues,
        capacity: int,
        advance: Advance | None,
        record: Recorder | None,
    ) -> None:
        self._used, self._work, self._capacity, self._advance, self._record = used, work, capacity, advance, record
        self._files = Files()
        self._changed = threading.Condition()
        self._errors: list[BaseException] = []
        self._running = 0

    def on(self, workers: list[Worker]) -> None:
        self._running = len(workers)
        try:
            for worker in workers:
                threading.Thread(target=self._serve, args=(worker,), daemon=True).start()
            self._wait(lambda: bool(self._errors) or not self._running, float("inf"))
        except BaseException as error:
            self._errors.insert(0, error)
        self._files.abandoned = bool(self._errors)
        # A thread that is still compiling or downloading is left behind, and keeps its files open.
        if self._wait(lambda: not self._running, time.monotonic() + _STOP_SECONDS):
            self._errors += self._files.close()
        if self._errors:
            raise self._errors[0]

    def _wait(self, until: Callable[[], bool], deadline: float) -> bool:
        with self._changed:
            while not until() and time.monotonic() < deadline:
                self._changed.wait(0.1)  # a signal may reach another thread, and is only seen here on waking
            return until()

    def _serve(self, worker: Worker) -> None:
        try:
            while turn := self._next():
                self._finish(worker, *turn)
        except BaseException as error:
            self._errors.append(error)
        with self._changed:
            self._running -= 1
            self._changed.notify()

    def _next(self) -> tuple[int, Batch] | None:
        with self._changed:
            return None if self._errors else self._work.take()

    def _finish(self, worker: Worker, queue: int, batch: Batch) -> None:
        results, written = worker.run(batch, self._files, self._capacity)
        if self._record and not self._files.abandoned:
            self._record(queue, batch, results, written)
        with self._changed:
            self._work.finished(queue)
            for (spec, first, jobs), pieces in zip(batch, results, strict=True):
                for job, piece in zip(jobs, pieces, strict=True):
                    job.done[first] = piece
                size = spec.progress(first) * len(jobs)
                if self._advance:
                    self._advance(size)
                if spec.needs_kernels and spec.stored:  # a first pass would count a tensor twice
                    self._used[worker.kernels.device] += size
