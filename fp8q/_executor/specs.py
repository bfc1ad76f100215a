"""Cutting weights into jobs. A routine is worked out from one weight, and serves all of its kind."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from math import lcm

from fp8q._checkpoint.folder import Paths
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import FLOATS
from fp8q._executor.actions import find_amax
from fp8q._executor.job import AMAX, CHECKSUM, COPY, Chunk, Job, JobSpec, Purpose, Work
from fp8q._executor.packing import part_views, row_multiple
from fp8q._executor.rows import MatrixSlice, Rows, matrices_of, raw_bytes, rows_of
from fp8q._executor.views import TensorView, bytes_view, itself
from fp8q._kernels.interface import ErrorStats, Kernels
from fp8q._output.checksum import PIECE_BYTES, piece_rows
from fp8q._planning.plan import Step
from fp8q._weights import Part, Quantized, Weight, kind_of

PartWork = Callable[[Part, Kernels, Chunk], list[ErrorStats]]


def make_jobs(steps: Iterable[Step], specs_for: Callable[[Step], Iterable[JobSpec]]) -> list[Job]:
    """`specs_for` is asked once for each kind of step, so its routines must not depend on a weight's name."""
    known: dict[Hashable, list[JobSpec]] = {}
    jobs = []
    for step in steps:
        kind = kind_of(step.source), kind_of(step.target), step.kernel_config
        if (specs := known.get(kind)) is None:
            specs = known[kind] = list(specs_for(step))
        for spec in specs:
            jobs.append(Job(spec, step.source, step.target))
    return jobs


def plain_specs(
    origin: Paths, source: Weight, paths: Paths, target: Tensor, purpose: Purpose = COPY, work: Work | None = None
) -> Iterator[JobSpec]:
    """Pair the source's bytes, or its dequantized values, with a plain tensor."""
    for matrix, (rows, count, piece, view) in enumerate(_plain_matrices(origin, source, paths, target)):
        yield JobSpec(
            purpose,
            source=rows,
            stored=[view],
            work=work,
            rows=count,
            multiple=rows.multiple,
            piece_rows=piece,
            matrix=matrix,
            progress_bytes=source.size * count * rows.width // max(1, target.size),
        )


def coded_specs(
    origin: Paths, source: Weight, paths: Paths, target: Quantized, purpose: Purpose, work: PartWork
) -> Iterator[JobSpec]:
    """Pair the source's rows with each stored matrix of a quantized weight."""
    parts = list(target.parts())
    share = source.size // len(parts)
    for matrix, part in enumerate(parts):
        rows = rows_of(
            origin, source, MatrixSlice(part.expert, part.first_row, part.rows, part.columns, target.transposed)
        )
        multiple = lcm(rows.multiple, row_multiple(target.encoding))
        yield JobSpec(
            purpose,
            source=rows,
            stored=part_views(paths, part, target.encoding),
            work=partial(work, part),
            rows=part.rows,
            multiple=multiple,
            piece_rows=piece_rows(part.columns, multiple),
            matrix=matrix,
            progress_bytes=share,
        )


def amax_specs(origin: Paths, source: Weight) -> Iterator[JobSpec]:
    """One for each expert. The peak comes back as the deviation's worst."""
    experts = matrices_of(source, isinstance(source, Quantized) and source.transposed)
    share = source.size // len(experts)
    for section in experts:
        rows = rows_of(origin, source, section)
        yield JobSpec(
            AMAX,
            source=rows,
            stored=[],
            work=find_amax,
            rows=section.rows,
            multiple=rows.multiple,
            piece_rows=piece_rows(section.columns, rows.multiple),
            matrix=section.expert,
            progress_bytes=share,
        )


def checksum_specs(paths: Paths, size: int, matrices: int, piece_bytes: int) -> list[JobSpec]:
    """For bytes that a manifest describes as an extent."""
    each = size // matrices
    views = (TensorView(paths, itself, matrix * each, rows=each, width=1) for matrix in range(matrices))
    return [JobSpec(CHECKSUM, stored=[view], rows=each, piece_rows=piece_bytes, progress_bytes=each) for view in views]


def _plain_matrices(
    origin: Paths, source: Weight, paths: Paths, target: Tensor
) -> Iterator[tuple[Rows, int, int, TensorView]]:
    """For each: its rows, how many there are, how many make a piece, and their place in the target."""
    if isinstance(source, Tensor):
        yield raw_bytes(origin, source), target.size, PIECE_BYTES, bytes_view(paths, target)
        return
    for section in matrices_of(source):
        rows = rows_of(origin, source, section, FLOATS[target.dtype])
        view = TensorView(paths, itself, section.expert * section.rows * rows.width, section.rows, rows.width)
        yield rows, section.rows, piece_rows(section.columns, rows.multiple), view
