"""A bundle on its way through a worker, in one chunk or, where the buffer is small, in several."""

from collections.abc import Iterator
from itertools import repeat

from fp8q._executor.arena import WorkerBuffer
from fp8q._executor.batches import Bundle
from fp8q._executor.files import Transfer
from fp8q._executor.job import Chunk, PieceResult
from fp8q._executor.views import Region
from fp8q._kernels.interface import Bytes, ErrorStats, Kernels
from fp8q._output.checksum import Hasher
from fp8q._weights import Weight


class Passage:
    """For each chunk: `reserve` says what to read, and then `compute` what to write."""

    def __init__(self, bundle: Bundle) -> None:
        spec, first, jobs = bundle
        self._spec, self.rows = spec, (first, spec.end_of(first))
        self._sources, self._targets = [job.source for job in jobs], [job.target for job in jobs]
        # Every piece sees a tensor-wide scale, and only the first may count it.
        self._stored_sums = [_Checksums(len(jobs), t.seed(first), bool(t.share) or first == 0) for t in spec.stored]
        width = spec.source.width if spec.source and spec.stored and not spec.copies else 0
        self._source_sums = _Checksums(len(jobs), (spec.matrix * spec.rows + first) * width, counted=width > 0)
        self._deviations: list[list[ErrorStats]] = []  # by chunk, then by job

    def chunks(self, capacity: int) -> Iterator[tuple[int, int]]:
        """Ranges of rows that each fit an arena."""
        spec, (first, last) = self._spec, self.rows
        rows = last - first
        while (size := spec.footprint(rows)) > capacity and rows > spec.multiple:
            rows = max(1, rows * capacity // size // spec.multiple) * spec.multiple
        return ((start, min(start + rows, last)) for start in range(first, last, rows))

    def reserve(self, rows: tuple[int, int], buffer: WorkerBuffer) -> list[Transfer]:
        spec, self._chunk_rows = self._spec, rows
        regions = [] if spec.copies else [view.region(*rows) for view in spec.stored]
        self._source = _in_buffer(spec.source.regions(*rows), self._sources, buffer) if spec.source else []
        self._stored = _in_buffer(regions, self._targets, buffer)
        return self._source if spec.purpose.writes else self._source + self._stored

    def compute(self, buffer: WorkerBuffer, kernels: Kernels) -> list[Transfer]:
        spec, rows, stored = self._spec, self._chunk_rows, self._stored
        if spec.source:
            values = spec.source.dense([transfer.matrices for transfer in self._source], *rows, buffer, kernels)
            self._source_sums.update(values.data)
            if spec.work:
                names, arrays = [target.name for target in self._targets], [transfer.matrices for transfer in stored]
                self._deviations.append(spec.work(kernels, Chunk(names, rows[0], values, arrays)))
            elif spec.copies:
                stored = [Transfer(spec.stored[0].region(*rows), self._targets, values.data)]
        for view, checksums, transfer in zip(spec.stored, self._stored_sums, stored, strict=True):
            if view.share or rows[0] == 0:
                checksums.update(transfer.matrices)
        return stored if spec.purpose.writes else []

    def finish(self) -> list[PieceResult]:
        """One for each job."""
        stored = [checksums.digests() for checksums in self._stored_sums]
        source = stored[0] if self._spec.copies else self._source_sums.digests()
        chunks = self._deviations or [[ErrorStats()] * len(source)]
        error_stats = chunks[0] if len(chunks) == 1 else map(ErrorStats.total, zip(*chunks, strict=True))
        return list(map(PieceResult, source, zip(*stored, strict=True) if stored else repeat(()), error_stats))


def _in_buffer(regions: list[Region], weights: list[Weight], buffer: WorkerBuffer) -> list[Transfer]:
    return [Transfer(region, weights, buffer.take(len(weights), region.rows, region.width)) for region in regions]


class _Checksums:
    """A running checksum for each job. One that is not `counted` is zero."""

    def __init__(self, count: int, seed: int, counted: bool) -> None:
        self._count, self._hashers = count, [Hasher(b"", seed) for _ in range(count if counted else 0)]

    def update(self, matrices: Bytes) -> None:
        for hasher, matrix in zip(self._hashers, matrices, strict=False):
            hasher.update(matrix)

    def digests(self) -> list[int]:
        return [hasher.intdigest() for hasher in self._hashers] or [0] * self._count
