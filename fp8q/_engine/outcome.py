"""Adding a weight's finished pieces up."""

from collections.abc import Iterator
from typing import NamedTuple

from fp8q._checkpoint.checksum import MODULUS
from fp8q._checkpoint.manifest import Extent
from fp8q._engine.job import Done, Job
from fp8q._kernels.interface import Deviation


class Outcome(NamedTuple):
    deviation: Deviation
    source_checksum: int
    extents: tuple[Extent, ...]


def take_outcomes(queue: list[Job]) -> Iterator[tuple[str, Outcome]]:
    """Each target's name and outcome, last first. The queue is emptied on the way, which frees the outcomes' memory."""
    while queue:
        jobs = [queue.pop()]
        while queue and queue[-1].target is jobs[0].target:
            jobs.append(queue.pop())
        yield jobs[0].target.name, _outcome(jobs[::-1])


def _outcome(jobs: list[Job]) -> Outcome:
    extents: dict[str, Extent] = {}
    totals = []
    for job in jobs:
        totals.append(done := _total(list(job.done.values()), len(job.routine.stored)))
        for track, checksum in zip(job.routine.stored, done.checksums, strict=True):
            tensor, matrices = track.locate(job.target), 1
            if earlier := extents.get(tensor.name):
                checksum, matrices = (checksum + earlier.checksum) % MODULUS, earlier.matrices + 1
            piece = track.piece_bytes(job.routine.piece_rows)
            extents[tensor.name] = Extent(
                tensor.name, tensor.file, tensor.offset, tensor.size, piece, matrices, checksum
            )
    source_checksum, _, deviation = _total(totals, 0)
    return Outcome(deviation, source_checksum, tuple(extents.values()))


def _total(pieces: list[Done], tracks: int) -> Done:
    if len(pieces) == 1:
        return pieces[0]
    return Done(
        sum(done.source_checksum for done in pieces) % MODULUS,
        tuple(sum(done.checksums[track] for done in pieces) % MODULUS for track in range(tracks)),
        Deviation.total(done.deviation for done in pieces),
    )
