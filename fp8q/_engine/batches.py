"""Dealing jobs' pieces into batches: a large piece alone, and small ones together."""

from collections import deque
from collections.abc import Iterable, Iterator

from fp8q._engine.job import Job

Batch = list[tuple[Job, int]]  # each piece's job and first row


def batches(jobs: Iterable[Job], capacity: int) -> Iterator[Batch]:
    batch: Batch = []
    room = capacity
    for job in jobs:
        for first in job.pieces:
            if first in job.done:
                continue
            if job.piece_footprint > room and batch:
                yield batch
                batch, room = [], capacity
            batch.append((job, first))
            room -= job.piece_footprint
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
