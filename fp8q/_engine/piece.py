"""One piece of a job on its way through a worker, in one chunk or, where the buffer is small, in several."""

from collections.abc import Iterator

from fp8q._checkpoint.checksum import Hasher
from fp8q._engine.arena import Arena
from fp8q._engine.job import Done, Job
from fp8q._kernels.interface import Bytes, Deviation, Kernels


class Piece:
    def __init__(self, job: Job, first: int) -> None:
        self.job, self.first, self.last = job, first, min(first + job.piece_rows, job.rows)
        self._stored = [Hasher(seed=track.seed(first)) for track in job.stored]
        self._source = None
        if job.source and job.stored and not job.copies:  # a copy's two checksums are one
            self._source = Hasher(seed=(job.number * job.rows + first) * job.source.width)
        self._deviations: list[Deviation] = []

    def chunks(self, capacity: int) -> Iterator[tuple[int, int]]:
        """Ranges of rows that each fit an arena."""
        job, rows = self.job, self.last - self.first
        while (size := job.footprint(rows)) > capacity and rows > job.multiple:
            rows = max(1, rows * capacity // size // job.multiple) * job.multiple
        return ((first, min(first + rows, self.last)) for first in range(self.first, self.last, rows))

    def compute(
        self, rows: tuple[int, int], read: list[Bytes], stored: list[Bytes], arena: Arena, kernels: Kernels
    ) -> None:
        """Do the job's work on the next chunk. For a copy, this adds the array to be written to `stored`."""
        job = self.job
        if job.source:
            values = job.source.dense(read, *rows, arena, kernels)
            if self._source:
                self._source.update(values.data.data)
            if job.work:
                self._deviations.append(job.work(kernels, rows[0], values, stored))
            elif job.copies:
                stored.append(values.data)
        for track, hasher, array in zip(job.stored, self._stored, stored, strict=True):
            if track.share or rows[0] == 0:  # every chunk sees a tensor-wide scale, and only one may count it
                hasher.update(array.data)

    def finish(self) -> Done:
        counted = (track.share or self.first == 0 for track in self.job.stored)
        checksums = [hasher.intdigest() if counts else 0 for hasher, counts in zip(self._stored, counted, strict=True)]
        source = checksums[0] if self.job.copies else self._source.intdigest() if self._source else 0
        return Done(source, checksums, Deviation.total(self._deviations))
