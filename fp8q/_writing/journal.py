"""A record of the pieces that are in a staged file, so that an interrupted run can carry on.

It is never trusted alone: a piece counts only if its line is whole and the staged bytes still have its checksums.
"""

import json
import os
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from io import FileIO
from typing import NamedTuple

import msgspec
import xxhash

from fp8q._checkpoint.disk import unwritable
from fp8q._executor.actions import Checksum
from fp8q._executor.executor import Executor
from fp8q._executor.job import Batch, Job, JobSpec, Result
from fp8q._kernels.interface import ErrorStats
from fp8q._output.staging import StagedFiles
from fp8q._progress import Advance
from fp8q._writing.writeback import Writeback

_LAYOUT = 2  # of a line. It seeds the seal, so a line in another layout counts as torn.


class _Claim(NamedTuple):
    """What a journal says of one piece."""

    stats: ErrorStats
    source_checksum: str
    checksums: list[str]


class Resumable(msgspec.Struct):
    """An executor's runs, each with a journal for every staged file."""

    executor: Executor
    staged: StagedFiles
    writeback: Writeback
    advance: Advance

    def run(self, queues: dict[str, list[Job]]) -> int:
        """Finish each file's jobs. Returns how much an earlier run had done."""
        names = list(queues)
        with ExitStack() as stack:
            journals = {name: stack.enter_context(closing(Journal(self.staged, name))) for name in names}
            restored = sum(journals[name].restore(jobs, self.executor) for name, jobs in queues.items())
            self.advance(restored)

            def record(queue: int, batch: Batch, results: list[list[Result]], size: int) -> None:
                journals[names[queue]].append(batch, results)
                self.writeback.wrote(names[queue], size)

            self.executor.run(list(queues.values()), self.advance, record)
        return restored


class Journal:
    def __init__(self, staged: StagedFiles, name: str) -> None:
        self._staged, self._name = staged, name
        self._file = FileIO(staged.journal(name), "a")

    def close(self) -> None:
        self._file.close()

    def append(self, batch: Batch, results: list[list[Result]]) -> None:
        rows = [
            (_label(spec), first, _names(jobs), [(each.stats, each.source_checksum, each.checksums) for each in pieces])
            for (spec, first, jobs), pieces in zip(batch, results, strict=True)
        ]
        text = msgspec.json.encode(rows)
        try:
            self._file.write(b"\n%s %s\n" % (_seal(text), text))  # the first newline ends a line that was torn
        except OSError as error:
            raise unwritable(self._name, error) from None

    def restore(self, jobs: list[Job], executor: Executor) -> int:
        """Mark the pieces that are already in the staged file as done, and return their size on the progress bar."""
        claims = self._read({job.spec.action.name for job in jobs})
        if not claims:
            return 0
        self._forget_cached()
        claimed = [(job, claims[key]) for job in jobs if (key := (job.target.name, _label(job.spec))) in claims]
        reading_back = cache(_reading_back)
        checks = [Job(reading_back(job.spec), job.source, job.target, _others(job, c)) for job, c in claimed]
        executor.run([checks])
        for (job, pieces), check in zip(claimed, checks, strict=True):
            for first, claim in pieces.items():
                if (found := check.done[first]).checksums == claim.checksums:
                    job.done[first] = Result(claim.stats, claim.source_checksum, found.extents)
        return sum(job.spec.progress(first) for job, _ in claimed for first in job.done)

    def _read(self, actions: set[str]) -> dict[tuple[str, str], dict[int, _Claim]]:
        """These actions' recorded pieces, by the weight's name and its spec's label, and then by their first row."""
        claims: dict[tuple[str, str], dict[int, _Claim]] = {}
        for line in self._staged.journal(self._name).read_bytes().splitlines():
            seal, _, text = line.partition(b" ")
            if seal != _seal(text) or not any(action.encode() in text for action in actions):
                continue  # it is torn, or it is from the first pass and not worth parsing
            for label, first, names, pieces in json.loads(text):
                for name, (stats, source, checksums) in zip(names, pieces, strict=True):
                    claims.setdefault((name, label), {})[first] = _Claim(ErrorStats(*stats), source, checksums)
        return claims

    def _forget_cached(self) -> None:
        """Drop the file from the page cache, which after a failed sync can hold bytes that the disk does not."""
        if self._staged.durable and hasattr(os, "posix_fadvise"):
            with open(self._staged.path(self._name), "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _label(spec: JobSpec) -> str:
    return f"{spec.action.name} {spec.matrix}"


def _names(jobs: list[Job]) -> msgspec.Raw:
    """The targets' names as JSON. msgspec would refuse a side file's name that is not Unicode."""
    return msgspec.Raw(json.dumps([job.target.name for job in jobs]))


def _seal(text: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(text, _LAYOUT).encode()


def _reading_back(spec: JobSpec) -> JobSpec:
    """A spec that only checksums what `spec` wrote."""
    return replace(spec, action=Checksum(), source=None, given=None)


def _others(job: Job, pieces: dict[int, _Claim]) -> dict[int, Result]:
    """The job's pieces that are not in `pieces`, marked as done so that reading back skips them."""
    return {first: Result(ErrorStats(), "", ()) for first in job.spec.pieces if first not in pieces}
