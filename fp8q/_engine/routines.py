"""Cutting weights into jobs. A routine is worked out from one weight, and serves all of its kind."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from math import lcm

from fp8q._checkpoint.checksum import PIECE_BYTES, piece_rows
from fp8q._checkpoint.folder import Paths
from fp8q._checkpoint.header import Tensor
from fp8q._checkpoint.weights import Part, Quantized, Weight, kind_of
from fp8q._elements import FLOATS
from fp8q._engine.coded import part_tracks, row_multiple
from fp8q._engine.job import CHECKSUM, COPY, PEAK, Chunk, Job, Purpose, Routine, Work
from fp8q._engine.rows import Rows, Window, raw_bytes, rows_of, windows
from fp8q._engine.tracks import Track, bytes_track, itself
from fp8q._engine.work import find_peak
from fp8q._kernels.interface import Deviation, Kernels
from fp8q._planning.plan import Step

PartWork = Callable[[Part, Kernels, Chunk], list[Deviation]]


def make_jobs(steps: Iterable[Step], routines_for: Callable[[Step], Iterable[Routine]]) -> list[Job]:
    """`routines_for` is asked once for each kind of step, so its routines must not depend on a weight's name."""
    known: dict[Hashable, list[Routine]] = {}
    jobs = []
    for step in steps:
        kind = kind_of(step.source), kind_of(step.target), step.recipe
        if (routines := known.get(kind)) is None:
            routines = known[kind] = list(routines_for(step))
        for routine in routines:
            jobs.append(Job(routine, step.source, step.target))
    return jobs


def plain_routines(
    origin: Paths, source: Weight, paths: Paths, target: Tensor, purpose: Purpose = COPY, work: Work | None = None
) -> Iterator[Routine]:
    """Pair the source's bytes, or its dequantized values, with a plain tensor."""
    for matrix, (rows, count, piece, track) in enumerate(_plain_matrices(origin, source, paths, target)):
        yield Routine(
            purpose,
            source=rows,
            stored=[track],
            work=work,
            rows=count,
            multiple=rows.multiple,
            piece_rows=piece,
            matrix=matrix,
            progress_bytes=source.size * count * rows.width // max(1, target.size),
        )


def coded_routines(
    origin: Paths, source: Weight, paths: Paths, target: Quantized, purpose: Purpose, work: PartWork
) -> Iterator[Routine]:
    """Pair the source's rows with each stored matrix of a quantized weight."""
    parts = list(target.parts())
    share = source.size // len(parts)
    for matrix, part in enumerate(parts):
        rows = rows_of(origin, source, Window(part.expert, part.first_row, part.rows, part.columns, target.transposed))
        multiple = lcm(rows.multiple, row_multiple(target.encoding))
        yield Routine(
            purpose,
            source=rows,
            stored=part_tracks(paths, part, target.encoding),
            work=partial(work, part),
            rows=part.rows,
            multiple=multiple,
            piece_rows=piece_rows(part.columns, multiple),
            matrix=matrix,
            progress_bytes=share,
        )


def peak_routines(origin: Paths, source: Weight) -> Iterator[Routine]:
    """One for each expert. The peak comes back as the deviation's worst."""
    experts = windows(source, isinstance(source, Quantized) and source.transposed)
    share = source.size // len(experts)
    for window in experts:
        rows = rows_of(origin, source, window)
        yield Routine(
            PEAK,
            source=rows,
            stored=[],
            work=find_peak,
            rows=window.rows,
            multiple=rows.multiple,
            piece_rows=piece_rows(window.columns, rows.multiple),
            matrix=window.expert,
            progress_bytes=share,
        )


def checksum_routines(paths: Paths, size: int, matrices: int, piece_bytes: int) -> list[Routine]:
    """For bytes that a manifest describes as an extent."""
    each = size // matrices
    tracks = (Track(paths, itself, matrix * each, rows=each, width=1) for matrix in range(matrices))
    return [
        Routine(CHECKSUM, stored=[track], rows=each, piece_rows=piece_bytes, progress_bytes=each) for track in tracks
    ]


def _plain_matrices(
    origin: Paths, source: Weight, paths: Paths, target: Tensor
) -> Iterator[tuple[Rows, int, int, Track]]:
    """For each: its rows, how many there are, how many make a piece, and their place in the target."""
    if isinstance(source, Tensor):
        yield raw_bytes(origin, source), target.size, PIECE_BYTES, bytes_track(paths, target)
        return
    for window in windows(source):
        rows = rows_of(origin, source, window, FLOATS[target.dtype])
        track = Track(paths, itself, window.expert * window.rows * rows.width, window.rows, rows.width)
        yield rows, window.rows, piece_rows(window.columns, rows.multiple), track
