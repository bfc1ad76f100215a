"""What one thread does with one batch: read, compute, write."""

from fp8q._checkpoint.weights import Weight
from fp8q._engine.arena import ALIGNMENT, Arena
from fp8q._engine.batches import Batch
from fp8q._engine.devices import NO_KERNELS, Devices
from fp8q._engine.files import Files, Transfer
from fp8q._engine.job import Done
from fp8q._engine.passage import Passage
from fp8q._engine.tracks import Region
from fp8q._kernels.interface import Bytes, Kernels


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
        reads: list[Transfer] = []
        writes: list[Transfer] = []

        def reserve(regions: list[Region], weights: list[Weight], transfers: list[Transfer]) -> list[Bytes]:
            arrays = [arena.take(len(weights), region.rows, region.width) for region in regions]
            transfers += [Transfer(region, weights, array) for region, array in zip(regions, arrays, strict=True)]
            return arrays

        arena.reset()
        buffers = []
        for passage, rows in chunks:
            routine = passage.routine
            source = reserve(routine.source.regions(*rows), passage.sources, reads) if routine.source else []
            regions = [] if routine.copies else [track.region(*rows) for track in routine.stored]
            buffers.append((source, reserve(regions, passage.targets, writes if routine.writes else reads)))
        files.read(reads)
        for (passage, rows), (source, stored) in zip(chunks, buffers, strict=True):
            passage.compute(rows, source, stored, arena, self.kernels)
            if passage.routine.copies:
                writes.append(Transfer(passage.routine.stored[0].region(*rows), passage.targets, stored[0]))
        files.write(writes)
        return sum(transfer.matrices.size for transfer in writes)
