"""Cutting weights into jobs."""

from collections.abc import Callable, Iterator
from functools import partial
from math import lcm

from fp8q._checkpoint.checksum import PIECE_BYTES, piece_rows
from fp8q._checkpoint.folder import Paths
from fp8q._checkpoint.header import Tensor
from fp8q._checkpoint.manifest import Extent
from fp8q._checkpoint.weights import Quantized, Weight
from fp8q._elements import FLOATS
from fp8q._engine.coded import part_tracks, row_multiple
from fp8q._engine.job import Job, Work
from fp8q._engine.rows import Rows, Window, raw_bytes, rows_of, windows
from fp8q._engine.tracks import Track, bytes_track
from fp8q._engine.work import find_peak
from fp8q._kernels.interface import Deviation


def plain_jobs(origin: Paths, source: Weight, paths: Paths, target: Tensor, work: Work | None = None) -> Iterator[Job]:
    """Write the source's bytes, or its dequantized values, as a plain tensor. With `work`, read that tensor instead."""
    for number, (rows, count, piece, track) in enumerate(_plain_matrices(origin, source, paths, target)):
        size = source.size * count * rows.width // max(1, target.size)
        yield Job(
            target.name, count, rows.multiple, piece, rows, [track], work, writes=work is None, number=number, size=size
        )


def coded_jobs(
    origin: Paths, source: Weight, paths: Paths, target: Quantized, work: Callable[..., Deviation], writes: bool
) -> Iterator[Job]:
    """Pair the source's rows with each stored matrix of a quantized weight. `work` is told the part first."""
    parts = list(target.parts())
    size = source.size // len(parts)
    for number, part in enumerate(parts):
        rows = rows_of(origin, source, Window(part.expert, part.first_row, part.rows, part.columns, target.transposed))
        multiple = lcm(rows.multiple, row_multiple(target.encoding))
        sizes = part.rows, multiple, piece_rows(part.columns, multiple)
        stored = part_tracks(paths, part, target.encoding)
        yield Job(target.name, *sizes, rows, stored, partial(work, part), writes, True, number, size)


def peak_jobs(origin: Paths, source: Weight) -> Iterator[Job]:
    """One for each matrix. The peak comes back as the deviation's worst."""
    matrices = windows(source, isinstance(source, Quantized) and source.transposed)
    size, work = source.size // len(matrices), partial(find_peak, source.name)
    for window in matrices:
        rows = rows_of(origin, source, window)
        sizes = window.rows, rows.multiple, piece_rows(window.columns, rows.multiple)
        yield Job(source.name, *sizes, rows, [], work, kernels=True, number=window.expert, size=size)


def checksum_jobs(paths: Paths, extent: Extent) -> Iterator[Job]:
    tensor, each = Tensor(extent.name, "U8", (extent.size,), extent.file, extent.offset), extent.size // extent.matrices
    for number in range(extent.matrices):
        track = Track(paths, tensor, number * each, each, 1)
        yield Job(extent.name, each, 1, extent.piece_bytes, None, [track], size=each)


def _plain_matrices(
    origin: Paths, source: Weight, paths: Paths, target: Tensor
) -> Iterator[tuple[Rows, int, int, Track]]:
    """For each: its rows, how many there are, how many make a piece, and their place in the target."""
    if isinstance(source, Tensor):
        yield raw_bytes(origin, source), target.size, PIECE_BYTES, bytes_track(paths, target)
        return
    for window in windows(source):
        rows = rows_of(origin, source, window, FLOATS[target.dtype])
        track = Track(paths, target, window.expert * window.rows * rows.width, window.rows, rows.width)
        yield rows, window.rows, piece_rows(window.columns, rows.multiple), track
