"""The kinds of job."""

from collections.abc import Callable, Iterator
from functools import partial
from math import isfinite, lcm

import numpy as np

from fp8q._checkpoint.checksum import PIECE_BYTES, piece_rows
from fp8q._checkpoint.folder import Paths
from fp8q._checkpoint.header import Tensor
from fp8q._checkpoint.manifest import Extent
from fp8q._checkpoint.weights import Encoding, Part, Quantized, Weight
from fp8q._elements import FLOATS
from fp8q._engine.coded import part_tracks, row_multiple, to_coded
from fp8q._engine.job import Job
from fp8q._engine.rows import Window, raw_bytes, rows_of, windows
from fp8q._engine.tracks import Track, bytes_track
from fp8q._errors import CheckpointError
from fp8q._kernels.interface import Bytes, Context, Dense, Deviation, Kernels, Recipe
from fp8q._kernels.swizzle import swizzle


def copy_jobs(origin: Paths, source: Weight, paths: Paths, target: Tensor) -> list[Job]:
    """Write a plain tensor: the source's bytes, or its dequantized values."""
    if isinstance(source, Tensor):
        stored = [bytes_track(paths, target)]
        return [
            Job(target.name, target.size, PIECE_BYTES, raw_bytes(origin, source), stored, None, True, size=target.size)
        ]
    jobs, matrices = [], windows(source)
    for window in matrices:
        rows = rows_of(origin, source, window, FLOATS[target.dtype])
        track = Track(paths, target, window.expert * window.rows * rows.width, window.rows, rows.width)
        job = Job(target.name, window.rows, piece_rows(window.columns, rows.multiple), rows, [track], writes=True)
        job.number, job.size = window.expert, source.size // len(matrices)
        jobs.append(job)
    return jobs


def equality_jobs(origin: Paths, source: Weight, paths: Paths, target: Tensor) -> list[Job]:
    """Read what `copy_jobs` would write. A chunk that differs counts as a stray."""
    jobs = copy_jobs(origin, source, paths, target)
    for job in jobs:
        job.work, job.writes = _equal, False
    return jobs


def quantize_jobs(origin: Paths, source: Weight, paths: Paths, target: Quantized, how: "Quantizing") -> Iterator[Job]:
    for job, part in _part_jobs(origin, source, paths, target):
        job.work, job.writes = partial(_quantize, target, part, how), True
        yield job


def compare_jobs(origin: Paths, source: Weight, paths: Paths, target: Quantized) -> Iterator[Job]:
    for job, part in _part_jobs(origin, source, paths, target):
        job.work = partial(_compare, part, target.encoding)
        yield job


def peak_jobs(origin: Paths, source: Weight) -> Iterator[Job]:
    """One for each matrix. The peak comes back as the deviation's worst."""
    matrices = windows(source, isinstance(source, Quantized) and source.transposed)
    for window in matrices:
        rows = rows_of(origin, source, window)
        job = Job(source.name, window.rows, piece_rows(window.columns, rows.multiple), rows, [], kernels=True)
        job.work, job.number, job.size = partial(_peak, source.name), window.expert, source.size // len(matrices)
        yield job


def checksum_jobs(paths: Paths, extent: Extent) -> Iterator[Job]:
    tensor, each = Tensor(extent.name, "U8", (extent.size,), extent.file, extent.offset), extent.size // extent.matrices
    for number in range(extent.matrices):
        yield Job(
            extent.name, each, extent.piece_bytes, None, [Track(paths, tensor, number * each, each, 1)], size=each
        )


Quantizing = tuple[Recipe, Callable[[int], Context]]  # the context is by expert


def _part_jobs(origin: Paths, source: Weight, paths: Paths, target: Quantized) -> Iterator[tuple[Job, Part]]:
    parts = list(target.parts())
    for number, part in enumerate(parts):
        rows = rows_of(origin, source, Window(part.expert, part.first_row, part.rows, part.columns, target.transposed))
        piece = piece_rows(part.columns, lcm(rows.multiple, row_multiple(target.encoding)))
        job = Job(target.name, part.rows, piece, rows, part_tracks(paths, part, target.encoding), kernels=True)
        job.number, job.size = number, source.size // len(parts)
        yield job, part


def _quantize(
    target: Quantized, part: Part, how: Quantizing, kernels: Kernels, first: int, values: Dense, stored: list[Bytes]
) -> Deviation:
    recipe, context, scheme = how[0], how[1](part.expert), target.encoding.scheme
    codes, scales = stored[:2]
    linear = np.empty(scheme.grid(len(codes), part.columns), np.uint8) if scheme.swizzled else scales
    deviation = kernels.quantize(values, recipe, context, codes, linear)
    if not deviation.finite:
        raise _not_finite(target.name)
    if scheme.swizzled:
        scales[:] = swizzle(linear)
    if scheme.has_global_scale:
        stored[2].view(np.float32)[:] = context.divisor if target.encoding.global_scale_divides else context.multiplier
    return deviation


def _compare(
    part: Part, encoding: Encoding, kernels: Kernels, first: int, values: Dense, stored: list[Bytes]
) -> Deviation:
    return kernels.compare(values, to_coded(stored, part, encoding, len(values.data)))


def _peak(name: str, kernels: Kernels, first: int, values: Dense, stored: list[Bytes]) -> Deviation:
    if not isfinite(peak := kernels.peak(values)):
        raise _not_finite(name)
    return Deviation(worst=peak)


def _equal(kernels: Kernels, first: int, values: Dense, stored: list[Bytes]) -> Deviation:
    word = np.uint8 if values.data.size % 8 else np.uint64
    return Deviation(strays=not np.array_equal(values.data.ravel().view(word), stored[0].ravel().view(word)))


class NotFiniteError(CheckpointError):
    """The same command would only fail again, so its work is not worth keeping."""


def _not_finite(name: str) -> NotFiniteError:
    return NotFiniteError(
        f"{name} holds NaN or Inf, which cannot be quantized. Mend the source, or keep that tensor as it is with "
        f"--skip '{name}'."
    )
