"""What one thread does with one batch: read, compute, write."""

from fp8q._engine.arena import ALIGNMENT, Arena
from fp8q._engine.batches import Batch
from fp8q._engine.devices import NO_KERNELS, Devices
from fp8q._engine.files import Files, Transfer
from fp8q._engine.job import Done
from fp8q._engine.piece import Piece
from fp8q._engine.tracks import Region
from fp8q._kernels.interface import Bytes, Kernels

Chunk = tuple[Piece, tuple[int, int]]  # and its rows


class Worker:
    """Owns one slot of the buffer ring. Workers are at different stages at any moment, which overlaps the stages."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self.kernels: Kernels = NO_KERNELS
        self._arena: Arena | None = None

    def shrink(self, most: int) -> None:
        if self._arena and self._arena.size > most:
            self._arena = None

    def run(self, batch: Batch, files: Files, capacity: int) -> tuple[list[Done], int]:
        """Returns each piece's result, and how many bytes were written."""
        arena = self._prepare(batch, capacity)
        pieces = [Piece(job, first) for job, first in batch]
        if len(pieces) == 1:
            written = sum(self._move([(pieces[0], rows)], arena, files) for rows in pieces[0].chunks(capacity))
        else:
            written = self._move([(piece, (piece.first, piece.last)) for piece in pieces], arena, files)
        return [piece.finish() for piece in pieces], written

    def _prepare(self, batch: Batch, capacity: int) -> Arena:
        if any(job.computes for job, _ in batch):
            kernels = self._devices.kernels(self.kernels)
            if kernels is not self.kernels and kernels.device != "cpu":
                self._arena = None  # a GPU wants pinned memory
            self.kernels = kernels
        if self._arena is None or self._arena.size < capacity:
            self._arena = None
            self._arena = Arena(self.kernels.allocate(capacity + ALIGNMENT))
        return self._arena

    def _move(self, chunks: list[Chunk], arena: Arena, files: Files) -> int:
        reads: list[Transfer] = []
        writes: list[Transfer] = []

        def reserve(regions: list[Region], transfers: list[Transfer]) -> list[Bytes]:
            arrays = [arena.take(region.rows, region.width) for region in regions]
            transfers += zip(regions, arrays, strict=True)
            return arrays

        arena.reset()
        buffers = []
        for piece, rows in chunks:
            job = piece.job
            source = reserve(job.source.regions(*rows), reads) if job.source else []
            regions = [] if job.copies else [track.region(*rows) for track in job.stored]
            buffers.append((source, reserve(regions, writes if job.writes else reads)))
        files.read(reads)
        for (piece, rows), (source, stored) in zip(chunks, buffers, strict=True):
            piece.compute(rows, source, stored, arena, self.kernels)
            if piece.job.copies:
                writes.append((piece.job.stored[0].region(*rows), stored[0]))
        files.write(writes)
        return sum(array.size for _, array in writes)
