"""Cutting jobs into batches that fit an arena: a large matrix into several, and small ones together."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fp8q._engine.job import Job


class Chunk(NamedTuple):
    job: Job
    first: int
    last: int


Batch = list[Chunk]


def batches(jobs: Iterable[Job], capacity: int) -> Iterator[Batch]:
    batch: Batch = []
    room = capacity
    for job in jobs:
        pieces = max(1, min(capacity // max(1, job.footprint), -(-job.rows // job.piece_rows)))
        rows, size = pieces * job.piece_rows, pieces * job.footprint
        for start, stop in job.gaps():
            for first in range(start, stop, rows):
                if size > room and batch:
                    yield batch
                    batch, room = [], capacity
                batch.append(Chunk(job, first, min(first + rows, stop)))
                room -= size
    if batch:
        yield batch


def interleave(queues: Iterable[Iterator[Batch]]) -> Iterator[tuple[int, Batch]]:
    """Take turns between files, each in its own order, since most file systems let one thread write to a file."""
    turns = deque(enumerate(queues))
    while turns:
        number, queue = turns.popleft()
        if batch := next(queue, None):
            yield number, batch
            turns.append((number, queue))
