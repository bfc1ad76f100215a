"""Where a plan's files are filled: on this machine, or on a cluster of them."""

from collections.abc import Sequence
from typing import Protocol

from fp8q._executor.executor import Advance, Executor
from fp8q._writing.writer import Writer, Written


class Runner(Protocol):
    def prepare(self, writer: Writer) -> None:
        """Refuse at once what could not be done. Nothing is staged yet."""

    def run(self, writer: Writer, names: Sequence[str], advance: Advance) -> Written:
        """Fill these staged files."""


class LocalRunner:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def prepare(self, writer: Writer) -> None:
        writer.prepare(self._executor)

    def run(self, writer: Writer, names: Sequence[str], advance: Advance) -> Written:
        with writer.plan.source.folder.fetching(writer.sources(names)):
            written = writer.write(names, self._executor, advance)
        written.devices.update(self._executor.used)
        if why := self._executor.devices.unused_gpu:
            written.notices.append(f"The GPU was not used. {why}")
        return written
