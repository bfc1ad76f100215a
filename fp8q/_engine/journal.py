"""A record of the chunks that are in a staged file, so that an interrupted run can carry on.

It is never trusted alone: a chunk counts only if its line is whole and the staged bytes still have its checksums.
"""

import json
import os
from contextlib import suppress
from dataclasses import replace

import xxhash

from fp8q._checkpoint.checksum import MODULUS
from fp8q._checkpoint.staging import Parts
from fp8q._engine.batches import Batch
from fp8q._engine.engine import Engine
from fp8q._engine.job import Done, Job
from fp8q._kernels.interface import Deviation


def append(parts: Parts, name: str, batch: Batch, results: list[Done]) -> None:
    text = json.dumps([(_key(chunk.job), *done) for chunk, done in zip(batch, results, strict=True)]).encode()
    with open(parts.journal(name), "ab") as file:
        file.write(b"\n%s %s\n" % (_seal(text), text))  # the first newline ends a line that a crash tore


def restore(parts: Parts, name: str, jobs: list[Job], engine: Engine) -> int:
    """Mark the chunks that are already in the staged file as done, and return their size on the progress bar."""
    if not (claims := _read(parts, name, {_key(job): job for job in jobs})):
        return 0
    _forget_cached(parts, name)
    checks = [_check(job, done) for job, done in claims]
    engine.run([[check for check in checks if check.stored]])
    restored = 0
    for (job, done), check in zip(claims, checks, strict=True):
        found = [sum(part.checksums[number] for part in check.done) % MODULUS for number in range(len(job.stored))]
        if found == done.checksums and any(first <= done.first and done.last <= last for first, last in job.gaps()):
            job.done.append(done)
            restored += job.progress(done.first, done.last)
    return restored


def _key(job: Job) -> str:
    return f"{job.name} {job.number} {'write' if job.writes else 'peak'}"


def _seal(text: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(text).encode()


def _read(parts: Parts, name: str, jobs: dict[str, Job]) -> list[tuple[Job, Done]]:
    claims = []
    with suppress(FileNotFoundError):
        for line in parts.journal(name).read_bytes().splitlines():
            seal, _, text = line.partition(b" ")
            for key, first, last, source, checksums, deviation in json.loads(text) if seal == _seal(text) else ():
                if key in jobs:
                    claims.append((jobs[key], Done(first, last, source, checksums, Deviation(*deviation))))
    return claims


def _check(job: Job, done: Done) -> Job:
    """A job that only reads back these rows."""
    others = [Done(*rows, 0, [0] * len(job.stored), Deviation()) for rows in ((0, done.first), (done.last, job.rows))]
    return replace(job, source=None, work=None, writes=False, kernels=False, size=0, done=others)


def _forget_cached(parts: Parts, name: str) -> None:
    """After a failed sync, the page cache can hold bytes that the disk does not."""
    if parts.durable and hasattr(os, "posix_fadvise"):
        with open(parts.path(name), "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
