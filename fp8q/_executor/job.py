"""Jobs: how they are cut into pieces and grouped into batches, and how the pieces' results are summed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec

from fp8q._executor.actions import Action, CopyRows
from fp8q._executor.rows import CodedRows, Rows
from fp8q._executor.views import Locator, TensorView
from fp8q._kernels.interface import Dense, ErrorStats
from fp8q._output.checksum import in_hex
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

    @cached_property
    def piece_bytes(self) -> list[tuple[Locator, int]]:
        """Each of the target's tensors, with the bytes that one piece has of it."""
        return [(view.locator, view.piece_bytes(self.piece_rows)) for view in self.stored]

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


class PieceResult(msgspec.Struct, frozen=True, array_like=True, gc=False):
    source_checksum: int
    checksums: tuple[int, ...]  # one for each of the target's tensors
    stats: ErrorStats


class WeightResult(msgspec.Struct, gc=False):
    stats: ErrorStats
    source_checksum: str  # in hexadecimal
    extents: tuple[Extent, ...]


class Job(msgspec.Struct, eq=False, gc=False):
    """A spec, and the weights that say where its rows are."""

    spec: JobSpec
    source: Weight
    target: Weight
    done: dict[int, PieceResult] = {}  # by the piece's first row
    given: Weight | None = None  # where the codes to repack are, if not in the source


class JobGroup(NamedTuple):
    """The piece at row `first` of several jobs that share a spec. It takes one kernel call."""

    spec: JobSpec
    first: int
    jobs: list[Job]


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


def take_results(queue: list[Job]) -> Iterator[tuple[str, WeightResult]]:
    """Each target's name and result, last first. The queue is emptied on the way, which frees its memory."""
    while queue:
        job = queue.pop()
        results = [_job_result(job)]
        while queue and queue[-1].target is job.target:
            results.append(_job_result(queue.pop()))
        yield job.target.name, results[0] if len(results) == 1 else _stack_result(results[::-1])


def _job_result(job: Job) -> WeightResult:
    total = job.done[0] if len(job.done) == 1 else _total(list(job.done.values()), len(job.spec.stored))
    extents = []
    for number, (locator, piece_bytes) in enumerate(job.spec.piece_bytes):
        tensor, checksum = locator.within(job.target), in_hex(total.checksums[number])
        extents.append(Extent(tensor.name, tensor.file, tensor.offset, tensor.size, piece_bytes, 1, checksum))
    return WeightResult(total.stats, in_hex(total.source_checksum), tuple(extents))


def _total(pieces: list[PieceResult], views: int) -> PieceResult:
    return PieceResult(
        sum(piece.source_checksum for piece in pieces),
        tuple(sum(piece.checksums[view] for piece in pieces) for view in range(views)),
        ErrorStats.total(piece.stats for piece in pieces),
    )


def _stack_result(matrices: list[WeightResult]) -> WeightResult:
    """The sum of the results of a stack's matrices, which may share their stored tensors."""
    extents: dict[str, Extent] = {}
    for extent in (extent for matrix in matrices for extent in matrix.extents):
        if earlier := extents.get(extent.name):
            checksum = _sum_in_hex([earlier.checksum, extent.checksum])
            extent = msgspec.structs.replace(extent, matrices=earlier.matrices + 1, checksum=checksum)
        extents[extent.name] = extent
    stats = ErrorStats.total(matrix.stats for matrix in matrices)
    return WeightResult(stats, _sum_in_hex(matrix.source_checksum for matrix in matrices), tuple(extents.values()))


def _sum_in_hex(checksums: Iterable[str]) -> str:
    return in_hex(sum(int(checksum, 16) for checksum in checksums))
