"""The one shape of all work: rows come from a source, and meet stored tensors that are written or only read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from fp8q._checkpoint.checksum import MODULUS
from fp8q._checkpoint.manifest import Extent
from fp8q._engine.rows import Rows
from fp8q._engine.tracks import Track
from fp8q._kernels.interface import Bytes, Dense, Deviation, Kernels

# Given the kernels, the chunk's first row, the source's rows and an array for each stored track.
Work = Callable[[Kernels, int, Dense, list[Bytes]], Deviation]


class Done(NamedTuple):
    """A finished piece of a job."""

    source_checksum: int
    checksums: list[int]  # one for each stored track
    deviation: Deviation


@dataclass(slots=True, eq=False)
class Job:
    name: str  # of the weight or file
    rows: int
    multiple: int  # where the rows may be cut
    piece_rows: int  # a piece is what one worker takes, and what is checksummed and resumed
    source: Rows | None
    stored: list[Track]
    work: Work | None = None
    writes: bool = False
    kernels: bool = False  # whether `work` uses them
    number: int = 0  # among its weight's jobs
    size: int = 0  # its share of the progress bar
    done: dict[int, Done] = field(default_factory=dict)  # by the piece's first row
    piece_footprint: int = field(init=False)

    def __post_init__(self) -> None:
        self.piece_footprint = self.footprint(self.piece_rows)

    @property
    def copies(self) -> bool:
        """Whether the source's rows are written as they are, from the same buffer."""
        return self.writes and self.work is None

    @property
    def computes(self) -> bool:
        return self.kernels or (self.source is not None and self.source.computed)

    @property
    def pieces(self) -> range:
        return range(0, self.rows, self.piece_rows)

    def progress(self, first: int) -> int:
        """One piece's share of the progress bar."""
        return self.size * min(first + self.piece_rows, self.rows) // self.rows - self.size * first // self.rows

    def footprint(self, rows: int) -> int:
        """The most bytes of an arena that so many rows take."""
        rows = min(rows, self.rows)
        size = self.source.footprint(rows) if self.source else 0
        for track in () if self.copies else self.stored:
            size += track.footprint(rows)
        return size


class Outcome(NamedTuple):
    """All of one weight's jobs, added up."""

    deviation: Deviation
    source_checksum: int
    extents: list[Extent]


def outcomes(jobs: Iterable[Job]) -> dict[str, Outcome]:
    by_name: dict[str, list[Job]] = {}
    for job in jobs:
        by_name.setdefault(job.name, []).append(job)
    return {name: _outcome(members) for name, members in by_name.items()}


def _outcome(jobs: list[Job]) -> Outcome:
    extents: dict[str, Extent] = {}
    for job in jobs:
        for number, track in enumerate(job.stored):
            tensor, checksum, matrices = track.tensor, sum([done.checksums[number] for done in job.done.values()]), 1
            if earlier := extents.get(tensor.name):
                checksum, matrices = checksum + earlier.checksum, earlier.matrices + 1
            place = tensor.name, tensor.file, tensor.offset, tensor.size
            extents[tensor.name] = Extent(*place, track.piece_bytes(job.piece_rows), matrices, checksum % MODULUS)
    pieces = [done for job in jobs for done in job.done.values()]
    deviation = Deviation.total(done.deviation for done in pieces)
    return Outcome(deviation, sum([done.source_checksum for done in pieces]) % MODULUS, list(extents.values()))
