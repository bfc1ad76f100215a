"""Adding a weight's finished pieces up."""

from collections.abc import Iterator
from typing import NamedTuple

from fp8q._executor.job import Job, PieceResult
from fp8q._kernels.interface import ErrorStats
from fp8q._output.checksum import MODULUS
from fp8q._output.manifest import Extent


class WeightResult(NamedTuple):
    stats: ErrorStats
    source_checksum: int
    extents: tuple[Extent, ...]


def take_results(queue: list[Job]) -> Iterator[tuple[str, WeightResult]]:
    """Each target's name and outcome, last first. The queue is emptied on the way, which frees the outcomes' memory."""
    while queue:
        jobs = [queue.pop()]
        while queue and queue[-1].target is jobs[0].target:
            jobs.append(queue.pop())
        yield jobs[0].target.name, _outcome(jobs[::-1])


def _outcome(jobs: list[Job]) -> WeightResult:
    extents: dict[str, Extent] = {}
    totals = []
    for job in jobs:
        totals.append(done := _total(list(job.done.values()), len(job.spec.stored)))
        for view, checksum in zip(job.spec.stored, done.checksums, strict=True):
            tensor, matrices = view.locate(job.target), 1
            if earlier := extents.get(tensor.name):
                checksum, matrices = (checksum + earlier.checksum) % MODULUS, earlier.matrices + 1
            piece = view.piece_bytes(job.spec.piece_rows)
            extents[tensor.name] = Extent(
                tensor.name, tensor.file, tensor.offset, tensor.size, piece, matrices, checksum
            )
    source_checksum, _, stats = _total(totals, 0)
    return WeightResult(stats, source_checksum, tuple(extents.values()))


def _total(pieces: list[PieceResult], views: int) -> PieceResult:
    if len(pieces) == 1:
        return pieces[0]
    return PieceResult(
        sum(done.source_checksum for done in pieces) % MODULUS,
        tuple(sum(done.checksums[view] for done in pieces) % MODULUS for view in range(views)),
        ErrorStats.total(done.stats for done in pieces),
    )
