"""Runs jobs on a fixed number of threads, each with one buffer, within a memory budget."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from fp8q._engine.batches import Batch, batches, interleave
from fp8q._engine.cores import usable_cores
from fp8q._engine.devices import Devices
from fp8q._engine.files import Files
from fp8q._engine.job import Done, Job
from fp8q._engine.worker import Worker
from fp8q._errors import UsageError
from fp8q._text import format_size

DEFAULT_MEMORY = 512 * 2**20
MOST_WORKERS = 16  # by then the page cache is the limit
FILES_AT_ONCE = 4

_ARENA = 12 * 2**20
_STRIP_ARENA = 64 * 2**20  # a strip is read in as many runs as its matrix has rows, so it should be wide
_STOP_SECONDS = 1.0
_WEIGHTS_PER_SECOND = 1.5e9  # on one core, for each scale tried

# Told the queue's number, the batch, its results and the bytes written. Called from the workers' threads.
Recorder = Callable[[int, Batch, list[Done], int], None]
T = TypeVar("T")


def waves(items: Sequence[T], size: int = FILES_AT_ONCE) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class Engine:
    def __init__(self, device: str, max_memory: int | None = None, cores: int | None = None) -> None:
        self.devices = Devices(device)
        self.advance: Callable[[int], object] = lambda size: None  # told of progress, in bytes
        self.used: Counter[str] = Counter()  # bytes computed on each device
        self._budget = max_memory or DEFAULT_MEMORY
        self._cores = cores or usable_cores()
        # One more than the cores, so that they stay busy while a thread waits for the disk.
        self._workers = [Worker(self.devices) for _ in range(min(self._cores + 1, MOST_WORKERS))]

    def expect(self, weights: int, searching: bool = False) -> None:
        """Announce the work to come: how many weights the kernels will see, counting each scale tried."""
        self.devices.expect(weights / _WEIGHTS_PER_SECOND / min(self._cores, MOST_WORKERS), searching)

    def require(self, jobs: Iterable[Job]) -> int:
        """The least arena that these jobs can run in."""
        least, name = max(((job.footprint, job.name) for job in jobs), default=(0, ""))
        if least > self._budget:
            raise UsageError(
                f"{name} cannot be cut into chunks of less than {format_size(least)}, and the buffers are limited to "
                f"{format_size(self._budget)}. Pass --max-memory {least // 10**6 + 1}MB or more."
            )
        return least

    def run(self, queues: Sequence[Sequence[Job]], record: Recorder | None = None) -> None:
        """Finish these jobs, one queue for each file. Their results are left in `Job.done`."""
        jobs = [job for queue in queues for job in queue]
        wanted = _STRIP_ARENA if any(job.source and job.source.strips for job in jobs) else _ARENA
        capacity = max(self.require(jobs), min(wanted, self._budget // len(self._workers)), 1)
        count = min(len(self._workers), self._budget // capacity)
        self._workers[count:] = [Worker(self.devices) for _ in self._workers[count:]]  # which frees their arenas
        if self.devices.starting:
            queues = [sorted(queue, key=lambda job: job.computes or job.size < capacity) for queue in queues]
        if jobs:
            _Run(self, interleave(batches(queue, capacity) for queue in queues), capacity, record).on(
                self._workers[:count]
            )


class _Run:
    def __init__(
        self, engine: Engine, work: Iterator[tuple[int, Batch]], capacity: int, record: Recorder | None
    ) -> None:
        self._engine, self._work, self._capacity, self._record = engine, work, capacity, record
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
        # A thread that is still compiling or downloading is left behind. It writes nothing more, and keeps its files.
        if self._wait(lambda: not self._running, time.monotonic() + _STOP_SECONDS) and not self._errors:
            self._files.close()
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
            return None if self._errors else next(self._work, None)

    def _finish(self, worker: Worker, queue: int, batch: Batch) -> None:
        results, writes = worker.run(batch, self._files, self._capacity)
        if self._errors:
            return
        self._files.write(writes)
        if self._record:
            self._record(queue, batch, results, sum(array.size for _, array in writes))
        with self._changed:
            for (job, first, last), done in zip(batch, results, strict=True):
                job.done.append(done)
                size = job.progress(first, last)
                self._engine.advance(size)
                if job.computes:
                    self._engine.used[worker.kernels.device] += size
