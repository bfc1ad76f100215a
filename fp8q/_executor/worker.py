"""What one thread does with one batch: read, compute, write."""

from fp8q._executor.arena import ALIGNMENT, WorkerBuffer
from fp8q._executor.batches import Batch
from fp8q._executor.devices import NO_KERNELS, Devices
from fp8q._executor.files import Files
from fp8q._executor.job import PieceResult
from fp8q._executor.passage import Passage
from fp8q._kernels.interface import Kernels


class Worker:
    """Owns one slot of the buffer ring. Workers are at different stages at any moment, which overlaps the stages."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self.kernels: Kernels = NO_KERNELS
        self._buffer: WorkerBuffer | None = None

    def shrink(self, most: int) -> None:
        if self._buffer and self._buffer.size > most:
            self._buffer = None

    def run(self, batch: Batch, files: Files, capacity: int) -> tuple[list[list[PieceResult]], int]:
        """Returns the results, by bundle and then by job, and how many bytes were written."""
        buffer = self._prepare(batch, capacity)
        passages = [Passage(bundle) for bundle in batch]
        if len(passages) == 1:
            written = sum(self._move([(passages[0], rows)], buffer, files) for rows in passages[0].chunks(capacity))
        else:
            written = self._move([(passage, passage.rows) for passage in passages], buffer, files)
        return [passage.finish() for passage in passages], written

    def _prepare(self, batch: Batch, capacity: int) -> WorkerBuffer:
        if any(bundle.spec.computes for bundle in batch):
            kernels = self._devices.kernels(self.kernels)
            if kernels is not self.kernels and kernels.device != "cpu":
                self._buffer = None  # a GPU wants pinned memory
            self.kernels = kernels
        if self._buffer is None or self._buffer.size < capacity:
            self._buffer = None
            self._buffer = WorkerBuffer(self.kernels.allocate(capacity + ALIGNMENT))
        return self._buffer

    def _move(self, chunks: list[tuple[Passage, tuple[int, int]]], buffer: WorkerBuffer, files: Files) -> int:
        buffer.reset()
        files.read([read for passage, rows in chunks for read in passage.reserve(rows, buffer)])
        writes = [write for passage, _ in chunks for write in passage.compute(buffer, self.kernels)]
        files.write(writes)
        return sum(transfer.matrices.size for transfer in writes)
