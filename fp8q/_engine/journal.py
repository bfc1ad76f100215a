"""A record of the pieces that are in a staged file, so that an interrupted run can carry on.

It is never trusted alone: a piece counts only if its line is whole and the staged bytes still have its checksums.
"""

import json
import os
from dataclasses import replace
from io import FileIO

import xxhash

from fp8q._checkpoint.disk import unwritable
from fp8q._checkpoint.staging import Parts
from fp8q._engine.batches import Batch
from fp8q._engine.engine import Engine
from fp8q._engine.job import Done, Job
from fp8q._kernels.interface import Deviation


class Journal:
    def __init__(self, parts: Parts, name: str) -> None:
        self._parts, self._name = parts, name
        self._file = FileIO(parts.journal(name), "a")

    def close(self) -> None:
        self._file.close()

    def append(self, batch: Batch, results: list[Done]) -> None:
        rows = [(_key(job), first, *done) for (job, first), done in zip(batch, results, strict=True)]
        text = json.dumps(rows).encode()
        try:
            self._file.write(b"\n%s %s\n" % (_seal(text), text))  # the first newline ends a line that was torn
        except OSError as error:
            raise unwritable(self._name, error) from None

    def restore(self, jobs: list[Job], engine: Engine) -> int:
        """Mark the pieces that are already in the staged file as done, and return their size on the progress bar."""
        claims = self._read()
        claimed = [(job, claims[key]) for job in (jobs if claims else ()) if (key := _key(job)) in claims]
        if claimed:
            self._forget_cached()
        checks = [_reading_back(job, pieces) for job, pieces in claimed]
        engine.run([checks])
        for (job, pieces), check in zip(claimed, checks, strict=True):
            job.done |= {first: done for first, done in pieces.items() if check.done[first].checksums == done.checksums}
        return sum(job.progress(first) for job, _ in claimed for first in job.done)

    def _read(self) -> dict[str, dict[int, Done]]:
        claims: dict[str, dict[int, Done]] = {}
        for line in self._parts.journal(self._name).read_bytes().splitlines():
            seal, _, text = line.partition(b" ")
            for key, first, source, checksums, deviation in json.loads(text) if seal == _seal(text) else ():
                claims.setdefault(key, {})[first] = Done(source, checksums, Deviation(*deviation))
        return claims

    def _forget_cached(self) -> None:
        """After a failed sync, the page cache can hold bytes that the disk does not."""
        if self._parts.durable and hasattr(os, "posix_fadvise"):
            with open(self._parts.path(self._name), "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _key(job: Job) -> str:
    return f"{job.name} {job.number} {'write' if job.writes else 'peak'}"


def _seal(text: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(text).encode()


def _reading_back(job: Job, pieces: dict[int, Done]) -> Job:
    """A job that only checksums these pieces."""
    others = {first: Done(0, [], Deviation()) for first in job.pieces if first not in pieces}
    return replace(job, source=None, work=None, writes=False, kernels=False, size=0, done=others)
