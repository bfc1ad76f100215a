"""Dealing jobs' pieces into batches: a large piece alone, and small ones together."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fp8q._executor.job import Job, JobSpec


class Bundle(NamedTuple):
    """The piece at row `first`, of jobs that share a routine."""

    spec: JobSpec
    first: int
    jobs: list[Job]


Batch = list[Bundle]

_MOST_PIECES = 1024  # in a batch: each also needs a little memory outside the arena


def batches(jobs: Iterable[Job], capacity: int) -> Iterator[Batch]:
    """A batch takes neighbours, whatever their routines, so that it is one stretch of the file."""
    bundled: dict[tuple[JobSpec, int], list[Job]] = defaultdict(list)
    room, least = capacity, capacity // _MOST_PIECES
    for job in jobs:
        spec = job.spec
        for first in spec.pieces:
            if first in job.done:
                continue
            if spec.piece_footprint > room and bundled:
                yield [Bundle(*key, members) for key, members in bundled.items()]
                bundled, room = defaultdict(list), capacity
            bundled[spec, first].append(job)
            room -= max(spec.piece_footprint, least)
    if bundled:
        yield [Bundle(*key, members) for key, members in bundled.items()]


def interleave(queues: Iterable[Iterator[Batch]]) -> Iterator[tuple[int, Batch]]:
    """Take turns between files, each in its own order, since most file systems let one thread write to a file."""
    turns = deque(enumerate(queues))
    while turns:
        number, queue = turns.popleft()
        if batch := next(queue, None):
            yield number, batch
            turns.append((number, queue))
