"""Where a plan's files are written: on this machine, or on a cluster."""

from collections.abc import Sequence
from typing import Protocol

from fp8q._executor.executor import Executor
from fp8q._progress import Advance
from fp8q._writing.writer import Writer, Written


class Runner(Protocol):
    def prepare(self, writer: Writer) -> None:
        """Raise now for a job that cannot be run, before anything is staged."""

    def run(self, writer: Writer, names: Sequence[str], advance: Advance) -> Written:
        """Write the staged files with these names, and tell `advance` of the source bytes done."""


class LocalRunner:
    """A Runner that uses this machine's threads and GPU."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def prepare(self, writer: Writer) -> None:
        writer.prepare(self._executor)

    def run(self, writer: Writer, names: Sequence[str], advance: Advance) -> Written:
        with writer.plan.source.folder.fetching(writer.sources(names)):
            written = writer.write(names, self._executor, advance)
        written.devices.update(self._executor.used)
        written.notices += self._executor.devices.notices
        return written
