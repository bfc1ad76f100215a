"""A bundle on its way through a worker, in one chunk or, where the buffer is small, in several."""

from collections.abc import Iterator
from itertools import repeat

from fp8q._checkpoint.checksum import Hasher
from fp8q._engine.arena import Arena
from fp8q._engine.batches import Bundle
from fp8q._engine.job import Chunk, Done
from fp8q._kernels.interface import Bytes, Deviation, Kernels


class Passage:
    def __init__(self, bundle: Bundle) -> None:
        routine, first, jobs = bundle
        self.routine, self.rows = routine, (first, routine.end_of(first))
        self.sources, self.targets = [job.source for job in jobs], [job.target for job in jobs]
        # Every piece sees a tensor-wide scale, and only the first may count it.
        self._stored = [_Checksums(len(jobs), t.seed(first), bool(t.share) or first == 0) for t in routine.stored]
        width = routine.source.width if routine.source and routine.stored and not routine.copies else 0
        self._source = _Checksums(len(jobs), (routine.number * routine.rows + first) * width, counted=width > 0)
        self._deviations: list[list[Deviation]] = []  # by chunk, then by job

    def chunks(self, capacity: int) -> Iterator[tuple[int, int]]:
        """Ranges of rows that each fit an arena."""
        routine, (first, last) = self.routine, self.rows
        rows = last - first
        while (size := routine.footprint(rows)) > capacity and rows > routine.multiple:
            rows = max(1, rows * capacity // size // routine.multiple) * routine.multiple
        return ((start, min(start + rows, last)) for start in range(first, last, rows))

    def compute(
        self, rows: tuple[int, int], read: list[Bytes], stored: list[Bytes], arena: Arena, kernels: Kernels
    ) -> None:
        """Do the routine's work on the next chunk. For a copy, this adds the array to be written to `stored`."""
        routine = self.routine
        if routine.source:
            values = routine.source.dense(read, *rows, arena, kernels)
            self._source.update(values.data)
            if routine.work:
                names = [target.name for target in self.targets]
                self._deviations.append(routine.work(kernels, Chunk(names, rows[0], values, stored)))
            elif routine.copies:
                stored.append(values.data)
        for track, checksums, array in zip(routine.stored, self._stored, stored, strict=True):
            if track.share or rows[0] == 0:
                checksums.update(array)

    def finish(self) -> list[Done]:
        """One for each job."""
        stored = [checksums.digests() for checksums in self._stored]
        source = stored[0] if self.routine.copies else self._source.digests()
        chunks = self._deviations or [[Deviation()] * len(source)]
        deviations = chunks[0] if len(chunks) == 1 else map(Deviation.total, zip(*chunks, strict=True))
        return list(map(Done, source, zip(*stored, strict=True) if stored else repeat(()), deviations))


class _Checksums:
    """A running checksum for each job. One that is not `counted` is zero."""

    def __init__(self, count: int, seed: int, counted: bool) -> None:
        self._count, self._hashers = count, [Hasher(b"", seed) for _ in range(count if counted else 0)]

    def update(self, matrices: Bytes) -> None:
        for hasher, matrix in zip(self._hashers, matrices, strict=False):
            hasher.update(matrix)

    def digests(self) -> list[int]:
        return [hasher.intdigest() for hasher in self._hashers] or [0] * self._count
