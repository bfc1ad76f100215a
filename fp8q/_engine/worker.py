"""What one thread does with one batch: read, compute, checksum, write."""

from fp8q._checkpoint.checksum import checksum
from fp8q._engine.arena import ALIGNMENT, Arena
from fp8q._engine.batches import Batch, Chunk
from fp8q._engine.devices import NO_KERNELS, Devices
from fp8q._engine.files import Files, Transfer
from fp8q._engine.job import Done
from fp8q._engine.tracks import Region
from fp8q._kernels.interface import Bytes, Deviation, Kernels


class Worker:
    """Owns one slot of the buffer ring. Workers are at different stages at any moment, which overlaps the stages."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self.kernels: Kernels = NO_KERNELS
        self._arena: Arena | None = None

    def run(self, batch: Batch, files: Files, capacity: int) -> tuple[list[Done], list[Transfer]]:
        """Returns each chunk's result, and what is to be written."""
        arena = self._prepare(batch, capacity)
        reads: list[Transfer] = []
        writes: list[Transfer] = []

        def reserve(regions: list[Region], transfers: list[Transfer]) -> list[Bytes]:
            arrays = [arena.take(region.rows, region.width) for region in regions]
            transfers += zip(regions, arrays, strict=True)
            return arrays

        buffers = []
        for job, first, last in batch:
            source = reserve(job.source.regions(first, last), reads) if job.source else []
            regions = [] if job.copies else [track.region(first, last) for track in job.stored]
            buffers.append((source, reserve(regions, writes if job.writes else reads)))
        files.read(reads)
        results = []
        for chunk, (source, stored) in zip(batch, buffers, strict=True):
            results.append(self._compute(chunk, source, stored, arena))
            if chunk.job.copies:
                writes.append((chunk.job.stored[0].region(chunk.first, chunk.last), stored[0]))
        return results, writes

    def _prepare(self, batch: Batch, capacity: int) -> Arena:
        if any(chunk.job.computes for chunk in batch):
            kernels = self._devices.kernels(self.kernels)
            if kernels is not self.kernels and kernels.device != "cpu":
                self._arena = None  # a GPU wants pinned memory
            self.kernels = kernels
        if self._arena is None or self._arena.size != capacity:
            self._arena = None
            self._arena = Arena(self.kernels.allocate(capacity + ALIGNMENT))
        self._arena.reset()
        return self._arena

    def _compute(self, chunk: Chunk, read: list[Bytes], stored: list[Bytes], arena: Arena) -> Done:
        job, first, last = chunk
        deviation, source_checksum = Deviation(), 0
        if job.source:
            values = job.source.dense(read, first, last, arena, self.kernels)
            width = job.source.width
            if job.stored:
                source_checksum = checksum(
                    values.data.ravel(), job.piece_rows * width, (job.number * job.rows + first) * width
                )
            if job.work:
                deviation = job.work(self.kernels, first, values, stored)
            elif job.copies:
                stored.append(values.data)
                return Done(first, last, source_checksum, [source_checksum], deviation)
        checksums = [t.checksum(a, first, job.piece_rows) for t, a in zip(job.stored, stored, strict=True)]
        return Done(first, last, source_checksum, checksums, deviation)
