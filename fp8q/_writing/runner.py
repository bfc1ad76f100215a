"""Where a plan's files are filled: on this machine, or on a cluster of them."""

from collections.abc import Sequence
from typing import Protocol

from fp8q._engine.engine import Advance, Engine
from fp8q._writing.writer import Writer, Written


class Runner(Protocol):
    def prepare(self, writer: Writer) -> None:
        """Refuse at once what could not be done. Nothing is staged yet."""

    def run(self, writer: Writer, names: Sequence[str], advance: Advance) -> Written:
        """Fill these staged files."""


class LocalRunner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def prepare(self, writer: Writer) -> None:
        writer.prepare(self._engine)

    def run(self, writer: Writer, names: Sequence[str], advance: Advance) -> Written:
        with writer.plan.source.folder.fetching(writer.sources(names)):
            written = writer.write(names, self._engine, advance)
        written.devices.update(self._engine.used)
        if why := self._engine.devices.unused_gpu:
            written.notices.append(f"The GPU was not used. {why}")
        return written
