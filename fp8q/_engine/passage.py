"""A bundle on its way through a worker, in one chunk or, where the buffer is small, in several."""

from collections.abc import Iterator
from itertools import repeat

from fp8q._checkpoint.checksum import Hasher
from fp8q._checkpoint.weights import Weight
from fp8q._engine.arena import Arena
from fp8q._engine.batches import Bundle
from fp8q._engine.files import Transfer
from fp8q._engine.job import Chunk, Done
from fp8q._engine.tracks import Region
from fp8q._kernels.interface import Bytes, Deviation, Kernels


class Passage:
    """For each chunk: `reserve` says what to read, and then `compute` what to write."""

    def __init__(self, bundle: Bundle) -> None:
        routine, first, jobs = bundle
        self._routine, self.rows = routine, (first, routine.end_of(first))
        self._sources, self._targets = [job.source for job in jobs], [job.target for job in jobs]
        # Every piece sees a tensor-wide scale, and only the first may count it.
        self._stored_sums = [_Checksums(len(jobs), t.seed(first), bool(t.share) or first == 0) for t in routine.stored]
        width = routine.source.width if routine.source and routine.stored and not routine.copies else 0
        self._source_sums = _Checksums(len(jobs), (routine.matrix * routine.rows + first) * width, counted=width > 0)
        self._deviations: list[list[Deviation]] = []  # by chunk, then by job

    def chunks(self, capacity: int) -> Iterator[tuple[int, int]]:
        """Ranges of rows that each fit an arena."""
        routine, (first, last) = self._routine, self.rows
        rows = last - first
        while (size := routine.footprint(rows)) > capacity and rows > routine.multiple:
            rows = max(1, rows * capacity // size // routine.multiple) * routine.multiple
        return ((start, min(start + rows, last)) for start in range(first, last, rows))

    def reserve(self, rows: tuple[int, int], arena: Arena) -> list[Transfer]:
        routine, self._chunk_rows = self._routine, rows
        regions = [] if routine.copies else [track.region(*rows) for track in routine.stored]
        self._source = _in_arena(routine.source.regions(*rows), self._sources, arena) if routine.source else []
        self._stored = _in_arena(regions, self._targets, arena)
        return self._source if routine.purpose.writes else self._source + self._stored

    def compute(self, arena: Arena, kernels: Kernels) -> list[Transfer]:
        routine, rows, stored = self._routine, self._chunk_rows, self._stored
        if routine.source:
            values = routine.source.dense([transfer.matrices for transfer in self._source], *rows, arena, kernels)
            self._source_sums.update(values.data)
            if routine.work:
                names, arrays = [target.name for target in self._targets], [transfer.matrices for transfer in stored]
                self._deviations.append(routine.work(kernels, Chunk(names, rows[0], values, arrays)))
            elif routine.copies:
                stored = [Transfer(routine.stored[0].region(*rows), self._targets, values.data)]
        for track, checksums, transfer in zip(routine.stored, self._stored_sums, stored, strict=True):
            if track.share or rows[0] == 0:
                checksums.update(transfer.matrices)
        return stored if routine.purpose.writes else []

    def finish(self) -> list[Done]:
        """One for each job."""
        stored = [checksums.digests() for checksums in self._stored_sums]
        source = stored[0] if self._routine.copies else self._source_sums.digests()
        chunks = self._deviations or [[Deviation()] * len(source)]
        deviations = chunks[0] if len(chunks) == 1 else map(Deviation.total, zip(*chunks, strict=True))
        return list(map(Done, source, zip(*stored, strict=True) if stored else repeat(()), deviations))


def _in_arena(regions: list[Region], weights: list[Weight], arena: Arena) -> list[Transfer]:
    return [Transfer(region, weights, arena.take(len(weights), region.rows, region.width)) for region in regions]


class _Checksums:
    """A running checksum for each job. One that is not `counted` is zero."""

    def __init__(self, count: int, seed: int, counted: bool) -> None:
        self._count, self._hashers = count, [Hasher(b"", seed) for _ in range(count if counted else 0)]

    def update(self, matrices: Bytes) -> None:
        for hasher, matrix in zip(self._hashers, matrices, strict=False):
            hasher.update(matrix)

    def digests(self) -> list[int]:
        return [hasher.intdigest() for hasher in self._hashers] or [0] * self._count
