"""Jobs: how they are cut into pieces and grouped into batches, and how the pieces' results are summed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

import msgspec

from fp8q._executor.actions import Action, CopyRows
from fp8q._executor.rows import CodedRows, Rows
from fp8q._executor.views import TensorView
from fp8q._kernels.interface import Dense, ErrorStats
from fp8q._output.checksum import EMPTY_CHECKSUM, add_checksums
from fp8q._output.manifest import Extent
from fp8q._weights import Weight

_MAX_PIECES = 1024  # in a batch, since each also needs a little memory outside the worker's buffer


@dataclass(frozen=True, eq=False)
class JobSpec:
    """What is done to one matrix of a weight. Weights of one kind share it, which lets them share a kernel call."""

    action: Action
    _: KW_ONLY
    source: Rows | None = None
    given: CodedRows | None = None  # the codes that are to be repacked
    smooth: Callable[[list[str], int, Dense], None] | None = None  # given names and a first row, rescales the source
    stored: list[TensorView]  # the target's tensors
    rows: int
    multiple: int = 1  # the rows may be cut at the multiples of this
    piece_rows: int  # a piece is what one worker takes, and what is checksummed and resumed
    matrix: int = 0  # which of the weight's
    progress_bytes: int

    @cached_property
    def copies(self) -> bool:
        return isinstance(self.action, CopyRows)

    @cached_property
    def keeps_bytes(self) -> bool:
        """Whether the target is the source as it is read, so that the two have one checksum."""
        return self.copies and self.smooth is None

    @cached_property
    def needs_kernels(self) -> bool:
        return self.action.needs_kernels or (self.source is not None and self.source.needs_kernels)

    @cached_property
    def reads_strips(self) -> bool:
        """Whether its rows are columns on disk, in the source or in a target that it reads."""
        regions = [view.region(0, 1) for view in self.stored] + (self.source.regions(0, 1) if self.source else [])
        return any(region.width < region.stride for region in regions)

    @cached_property
    def pieces(self) -> range:
        """The first row of each piece."""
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
        """The most bytes of a worker's buffer that so many rows of one weight take."""
        rows = min(rows, self.rows)
        inputs = [each for each in (self.source, self.given) if each]
        views = [] if self.copies else self.stored
        return sum(each.footprint(rows) for each in (*inputs, *views))


class Result(msgspec.Struct, gc=False):
    """What was found in one piece of a weight. The sum of its pieces' results is the weight's."""

    stats: ErrorStats
    source_checksum: str
    extents: tuple[Extent, ...]  # the target's tensors, each with the checksum of its bytes in the piece

    @property
    def checksums(self) -> list[str]:
        return [extent.checksum for extent in self.extents]


class Job(msgspec.Struct, eq=False, gc=False):
    """A spec, and the weights that say where its rows are."""

    spec: JobSpec
    source: Weight
    target: Weight
    done: dict[int, Result] = {}  # by the piece's first row
    given: Weight | None = None  # where the codes to repack are, if not in the source


class JobGroup(NamedTuple):
    """The piece at row `first` of several jobs that share a spec. It takes one kernel call."""

    spec: JobSpec
    first: int
    jobs: list[Job]

    def results(self, stats: list[ErrorStats], source_checksums: list[str], checksums: list[list[str]]) -> list[Result]:
        """One for each job. `checksums` is by the spec's stored tensor, and then by job."""
        targets = [job.target for job in self.jobs]
        matrices = int(self.first == 0)  # so that the pieces add up to one
        by_view = []
        for view, of_view in zip(self.spec.stored, checksums, strict=True):
            piece_bytes = view.piece_bytes(self.spec.piece_rows)
            pairs = zip(view.locator.within_each(targets), of_view, strict=True)
            by_view.append([Extent(t.name, t.file, t.offset, t.size, piece_bytes, matrices, c) for t, c in pairs])
        extents = zip(*by_view, strict=True) if by_view else repeat(())
        return list(map(Result, stats, source_checksums, extents))


Batch = list[JobGroup]


def batches(jobs: Iterable[Job], capacity: int) -> Iterator[Batch]:
    """Group the unfinished pieces into batches. A large piece is a batch alone, and small neighbours share one."""
    groups: dict[tuple[JobSpec, int], list[Job]] = defaultdict(list)
    room, least = capacity, capacity // _MAX_PIECES
    for job in jobs:
        spec = job.spec
        for first in spec.pieces:
            if first in job.done:
                continue
            if spec.piece_footprint > room and groups:
                yield [JobGroup(*key, members) for key, members in groups.items()]
                groups, room = defaultdict(list), capacity
            groups[spec, first].append(job)
            room -= max(spec.piece_footprint, least)
    if groups:
        yield [JobGroup(*key, members) for key, members in groups.items()]


def take_results(queue: list[Job]) -> Iterator[tuple[str, Result]]:
    """Each target's name and result, last first. The queue is emptied on the way, which frees its memory."""
    pieces: list[Result] = []
    while queue:
        job = queue.pop()
        pieces[:0] = job.done.values() or _without_rows(job)
        if not queue or queue[-1].target is not job.target:  # or else another matrix of its stack follows
            yield job.target.name, pieces[0] if len(pieces) == 1 else _total(pieces)
            pieces = []


def _without_rows(job: Job) -> list[Result]:
    checksums = [[EMPTY_CHECKSUM]] * len(job.spec.stored)
    return JobGroup(job.spec, 0, [job]).results([ErrorStats()], [EMPTY_CHECKSUM], checksums)


def _total(pieces: list[Result]) -> Result:
    by_name: dict[str, list[Extent]] = defaultdict(list)
    for piece in pieces:
        for extent in piece.extents:
            by_name[extent.name].append(extent)
    return Result(
        ErrorStats.total(piece.stats for piece in pieces),
        add_checksums(piece.source_checksum for piece in pieces),
        tuple(map(_whole_extent, by_name.values())),
    )


def _whole_extent(parts: list[Extent]) -> Extent:
    matrices = sum(part.matrices for part in parts)
    return msgspec.structs.replace(parts[0], matrices=matrices, checksum=add_checksums(part.checksum for part in parts))
