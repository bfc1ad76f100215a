"""The one shape of all work: rows come from a source, and meet stored tensors that are written or only read."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import NamedTuple

from fp8q._executor.rows import Rows
from fp8q._executor.views import TensorView
from fp8q._kernels.interface import Bytes, Dense, ErrorStats, Kernels
from fp8q._weights import Weight


class Chunk(NamedTuple):
    """The same rows of one or more weights. Each array has a matrix for each weight."""

    names: list[str]
    first: int
    values: Dense  # the source's
    stored: list[Bytes]  # one for each stored track


Work = Callable[[Kernels, Chunk], list[ErrorStats]]


class PieceResult(NamedTuple):
    """A finished piece of a job."""

    source_checksum: int
    checksums: tuple[int, ...]  # one for each stored track
    stats: ErrorStats


class Purpose(NamedTuple):
    name: str
    writes: bool = False  # the stored tensors; otherwise they are read
    needs_kernels: bool = False


COPY = Purpose("copy", writes=True)
QUANTIZE = Purpose("quantize", writes=True, needs_kernels=True)
AMAX = Purpose("amax", needs_kernels=True)
MEASURE = Purpose("measure", needs_kernels=True)
COMPARE_BYTES = Purpose("compare bytes")
CHECKSUM = Purpose("checksum")
LOAD = Purpose("load")


@dataclass(frozen=True, eq=False)
class JobSpec:
    """What is done to one matrix of a weight. Weights of one kind share it, which lets them share a kernel call."""

    purpose: Purpose
    _: KW_ONLY
    source: Rows | None = None
    stored: list[TensorView]
    work: Work | None = None
    rows: int
    multiple: int = 1  # where the rows may be cut
    piece_rows: int  # a piece is what one worker takes, and what is checksummed and resumed
    matrix: int = 0  # which of the weight's
    progress_bytes: int

    @property
    def copies(self) -> bool:
        """Whether the source's rows are written as they are, from the same buffer."""
        return self.purpose == COPY

    @cached_property
    def computes(self) -> bool:
        return self.purpose.needs_kernels or (self.source is not None and self.source.computed)

    @cached_property
    def pieces(self) -> range:
        """Each one's first row."""
        return range(0, self.rows, self.piece_rows)

    @cached_property
    def piece_footprint(self) -> int:
        return self.footprint(self.piece_rows)

    def end_of(self, first: int) -> int:
        return min(first + self.piece_rows, self.rows)

    def progress(self, first: int) -> int:
        """One piece's share of the progress bar."""
        return self.progress_bytes * self.end_of(first) // self.rows - self.progress_bytes * first // self.rows

    def footprint(self, rows: int) -> int:
        """The most bytes of an arena that so many rows of one weight take."""
        rows = min(rows, self.rows)
        size = self.source.footprint(rows) if self.source else 0
        return size + (0 if self.copies else sum(view.footprint(rows) for view in self.stored))


@dataclass(slots=True, eq=False)
class Job:
    spec: JobSpec
    source: Weight  # where the routine's rows are
    target: Weight  # where its stored tracks are
    done: dict[int, PieceResult] = field(default_factory=dict)  # by the piece's first row
