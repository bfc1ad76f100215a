"""What one thread does with one batch: read, compute, checksum and write."""

from collections.abc import Iterator

from fp8q._errors import CheckpointError
from fp8q._executor.actions import Chunk
from fp8q._executor.devices import NO_KERNELS, Devices
from fp8q._executor.files import Files, Transfer
from fp8q._executor.job import Batch, JobGroup, Result
from fp8q._executor.packing import MatrixFault
from fp8q._executor.views import ALIGNMENT, Region, WorkerBuffer
from fp8q._kernels.interface import Bytes, ErrorStats, Kernels
from fp8q._output.checksum import EMPTY_CHECKSUM, Hasher, piece_checksum
from fp8q._schemes import WHOLE
from fp8q._weights import Weight

RowRange = tuple[int, int]  # from the first up to the last


class Worker:
    """Reads, computes and writes in its own buffer. Workers are at different stages, so the stages overlap."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self.kernels: Kernels = NO_KERNELS
        self._buffer: WorkerBuffer | None = None

    def shrink(self, most: int) -> None:
        """Drop the buffer if it has more than `most` bytes."""
        if self._buffer and self._buffer.size > most:
            self._buffer = None

    def run(self, batch: Batch, files: Files, capacity: int) -> tuple[list[list[Result]], int]:
        """Return the results, by group and then by job, and how many bytes were written."""
        buffer = self._prepare(batch, capacity)
        runs = [_GroupRun(group) for group in batch]
        if len(runs) == 1:  # only a piece that is alone in its batch can be larger than the buffer
            written = sum(self._process([(runs[0], rows)], buffer, files) for rows in runs[0].chunks(capacity))
        else:
            written = self._process([(run, run.rows) for run in runs], buffer, files)
        return [run.results() for run in runs], written

    def _prepare(self, batch: Batch, capacity: int) -> WorkerBuffer:
        if any(group.spec.needs_kernels for group in batch):
            kernels = self._devices.kernels(self.kernels)
            if kernels is not self.kernels and kernels.device != "cpu":
                self._buffer = None  # a GPU wants pinned memory
            self.kernels = kernels
        if self._buffer is None or self._buffer.size < capacity:
            self._buffer = None  # free the old one first
            self._buffer = WorkerBuffer(self.kernels.allocate(capacity + ALIGNMENT))
        return self._buffer

    def _process(self, chunks: list[tuple["_GroupRun", RowRange]], buffer: WorkerBuffer, files: Files) -> int:
        buffer.reset()
        files.read([read for run, rows in chunks for read in run.reserve(rows, buffer)])
        writes = [write for run, rows in chunks for write in run.compute(rows, buffer, self.kernels)]
        files.write(writes)
        return sum(transfer.matrices.size for transfer in writes)


class _GroupRun:
    """One group of jobs in a worker. For each chunk, `reserve` says what to read and `compute` what to write."""

    def __init__(self, group: JobGroup) -> None:
        spec, first, jobs = group
        self._group, self._spec, self._jobs = group, spec, jobs
        self._targets = [job.target for job in jobs]
        self.rows = first, spec.end_of(first)
        self._of_target = [_Checksums(len(jobs), view.offset(first)) for view in spec.stored]
        width = spec.source.width if spec.source else 0
        self._of_source = _Checksums(len(jobs), (spec.matrix * spec.rows + first) * width)
        self._errors: list[list[ErrorStats]] = []  # by chunk, then by job

    def chunks(self, capacity: int) -> Iterator[RowRange]:
        """Cut the piece into ranges that each fit a buffer of `capacity` bytes."""
        spec, (first, last) = self._spec, self.rows
        rows = last - first
        while (size := spec.footprint(rows)) > capacity and rows > spec.multiple:
            rows = max(1, rows * capacity // size // spec.multiple) * spec.multiple
        return ((start, min(start + rows, last)) for start in range(first, last, rows))

    def reserve(self, rows: RowRange, buffer: WorkerBuffer) -> list[Transfer]:
        spec, jobs = self._spec, self._jobs
        self._source, self._given, self._stored = [], [], []
        if spec.source:
            self._source = _reserve(spec.source.regions(*rows), [job.source for job in jobs], buffer)
        if spec.given:
            self._given = _reserve(spec.given.regions(*rows), [job.given or job.source for job in jobs], buffer)
        if not spec.copies:
            self._stored = _reserve([view.region(*rows) for view in spec.stored], self._targets, buffer)
        reads = self._source + self._given
        return reads if spec.action.writes or spec.action.is_trial else reads + self._stored

    def compute(self, rows: RowRange, buffer: WorkerBuffer, kernels: Kernels) -> list[Transfer]:
        try:
            return self._compute(rows, buffer, kernels)
        except MatrixFault as fault:
            raise CheckpointError(f"{self._jobs[fault.matrix].source.name} {fault.text}") from None

    def _compute(self, rows: RowRange, buffer: WorkerBuffer, kernels: Kernels) -> list[Transfer]:
        spec, stored = self._spec, self._stored
        if spec.source:
            values = spec.source.dense(_arrays(self._source), *rows, buffer, kernels)
            # A copy's source has the checksum of its target, and a job without a target records none.
            if spec.stored and not spec.keeps_bytes:
                self._of_source.add(values.data)
            if spec.smooth:
                spec.smooth([target.name for target in self._targets], rows[0], values)
            if spec.copies:
                stored = [Transfer(spec.stored[0].region(*rows), self._targets, values.data)]
            else:
                names = [target.name for target in self._targets]
                by_role = {transfer.region.locator.role: transfer.matrices for transfer in stored}
                given = spec.given.joined(_arrays(self._given), *rows, buffer) if spec.given else None
                self._errors.append(spec.action(kernels, Chunk(names, rows[0], values, by_role, given, buffer)))
        for view, checksums, transfer in zip(spec.stored, self._of_target, stored, strict=True):
            # Every piece sees a scale that is for the whole matrix, so only the first piece checksums it.
            if view.block_rows != WHOLE or rows[0] == 0:
                checksums.add(transfer.matrices)
        return stored if spec.action.writes else []

    def results(self) -> list[Result]:
        """One for each job."""
        by_view = [checksums.digests for checksums in self._of_target]
        source_checksums = by_view[0] if self._spec.keeps_bytes else self._of_source.digests
        errors = self._errors[0] if self._errors else [ErrorStats()] * len(self._jobs)
        if len(self._errors) > 1:
            errors = [ErrorStats.total(chunks) for chunks in zip(*self._errors, strict=True)]
        return self._group.results(errors, source_checksums, by_view)


class _Checksums:
    """The checksum of one tensor's piece, for each job of a group."""

    def __init__(self, jobs: int, offset: int) -> None:
        self.digests = [EMPTY_CHECKSUM] * jobs
        self._offset, self._hasher = offset, Hasher(b"", offset)

    def add(self, matrices: Bytes) -> None:
        """Add the next chunk. Jobs share a group only if their pieces fit the buffer whole."""
        if len(matrices) > 1:
            self.digests = [piece_checksum(matrix, self._offset) for matrix in matrices]
        else:
            self._hasher.update(matrices[0])
            self.digests = [self._hasher.hexdigest()]


def _reserve(regions: list[Region], weights: list[Weight], buffer: WorkerBuffer) -> list[Transfer]:
    return [Transfer(region, weights, buffer.take(len(weights), region.rows, region.width)) for region in regions]


def _arrays(transfers: list[Transfer]) -> list[Bytes]:
    return [transfer.matrices for transfer in transfers]
