"""What one thread does with one batch: read, compute, write."""

from fp8q._engine.arena import ALIGNMENT, Arena
from fp8q._engine.batches import Batch
from fp8q._engine.devices import NO_KERNELS, Devices
from fp8q._engine.files import Files
from fp8q._engine.job import Done
from fp8q._engine.passage import Passage
from fp8q._kernels.interface import Kernels


class Worker:
    """Owns one slot of the buffer ring. Workers are at different stages at any moment, which overlaps the stages."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self.kernels: Kernels = NO_KERNELS
        self._arena: Arena | None = None

    def shrink(self, most: int) -> None:
        if self._arena and self._arena.size > most:
            self._arena = None

    def run(self, batch: Batch, files: Files, capacity: int) -> tuple[list[list[Done]], int]:
        """Returns the results, by bundle and then by job, and how many bytes were written."""
        arena = self._prepare(batch, capacity)
        passages = [Passage(bundle) for bundle in batch]
        if len(passages) == 1:
            written = sum(self._move([(passages[0], rows)], arena, files) for rows in passages[0].chunks(capacity))
        else:
            written = self._move([(passage, passage.rows) for passage in passages], arena, files)
        return [passage.finish() for passage in passages], written

    def _prepare(self, batch: Batch, capacity: int) -> Arena:
        if any(bundle.routine.computes for bundle in batch):
            kernels = self._devices.kernels(self.kernels)
            if kernels is not self.kernels and kernels.device != "cpu":
                self._arena = None  # a GPU wants pinned memory
            self.kernels = kernels
        if self._arena is None or self._arena.size < capacity:
            self._arena = None
            self._arena = Arena(self.kernels.allocate(capacity + ALIGNMENT))
        return self._arena

    def _move(self, chunks: list[tuple[Passage, tuple[int, int]]], arena: Arena, files: Files) -> int:
        arena.reset()
        files.read([read for passage, rows in chunks for read in passage.reserve(rows, arena)])
        writes = [write for passage, _ in chunks for write in passage.compute(arena, self.kernels)]
        files.write(writes)
        return sum(transfer.matrices.size for transfer in writes)
