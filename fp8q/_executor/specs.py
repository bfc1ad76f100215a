"""Cutting weights into jobs. A spec is worked out from one weight, and serves all the weights of its kind."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from math import lcm
from typing import NamedTuple, TypeVar

from fp8q._checkpoint.folder import Paths
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import FLOATS
from fp8q._executor.actions import Action, Checksum, FindAmax, RepackRows
from fp8q._executor.casting import CastRows
from fp8q._executor.job import Job, JobSpec
from fp8q._executor.packing import part_views, row_multiple
from fp8q._executor.rows import CodedRows, MatrixSlice, matrices_of, raw_bytes, rows_of
from fp8q._executor.views import Locator, TensorView, bytes_view
from fp8q._output.checksum import PIECE_BYTES, piece_rows
from fp8q._planning.plan import Step
from fp8q._weights import Part, Quantized, Weight, kind_of


class Pair(NamedTuple):
    """Two forms of one weight, for work that is no step of a plan."""

    source: Weight
    target: Weight


T = TypeVar("T", Step, Pair)


def make_jobs(steps: Iterable[T], specs_for: Callable[[T], Iterable[JobSpec]]) -> list[Job]:
    """The jobs for these steps. `specs_for` is called once for each kind, so it must not depend on a weight's name."""
    return make_queues({"": steps}, specs_for)[""]


def make_queues(
    steps_by_file: Mapping[str, Iterable[T]],
    specs_for: Callable[[T], Iterable[JobSpec]],
    given: Mapping[str, Weight] | None = None,
) -> dict[str, list[Job]]:
    """The jobs for each file, as `make_jobs` makes them. The files share their specs.

    `given` has the codes to repack, by the target's name, where they are not the source's.
    """
    known: dict[Hashable, list[JobSpec]] = {}
    queues: dict[str, list[Job]] = {file: [] for file in steps_by_file}
    for file, steps in steps_by_file.items():
        for step in steps:
            if (specs := known.get(kind := _kind(step))) is None:
                specs = known[kind] = list(specs_for(step))
            codes = given.get(step.target.name) if given else None
            for spec in specs:
                queues[file].append(Job(spec, step.source, step.target, given=codes))
    return queues


def _kind(step: Step | Pair) -> Hashable:
    if isinstance(step, Pair):
        return kind_of(step.source), kind_of(step.target)
    if step.template is not None:  # much quicker than comparing the weights
        return step.template, step.method
    return kind_of(step.source), kind_of(step.target), step.method


def plain_specs(origin: Paths, source: Weight, paths: Paths, target: Tensor, action: Action) -> Iterator[JobSpec]:
    """Pair the source's bytes, or its dequantized values, with a plain tensor."""
    if isinstance(source, Tensor) and source.dtype != target.dtype:
        yield _cast_spec(origin, source, paths, target, action)
        return
    if isinstance(source, Tensor):
        yield JobSpec(
            action,
            source=raw_bytes(origin, source),
            stored=[bytes_view(paths, target)],
            rows=target.size,
            piece_rows=PIECE_BYTES,
            progress_bytes=source.size,
        )
        return
    matrices = matrices_of(source)
    for matrix in matrices:
        rows = rows_of(origin, source, matrix, FLOATS[target.dtype])
        start = matrix.expert * matrix.rows * rows.width
        yield JobSpec(
            action,
            source=rows,
            stored=[TensorView(paths, Locator(), start, matrix.rows, rows.width)],
            rows=matrix.rows,
            multiple=rows.multiple,
            piece_rows=piece_rows(matrix.columns, rows.multiple),
            matrix=matrix.expert,
            progress_bytes=source.size // len(matrices),
        )


def _cast_spec(origin: Paths, source: Tensor, paths: Paths, target: Tensor, action: Action) -> JobSpec:
    values = CastRows(origin, source, FLOATS[target.dtype])
    count = target.size // values.width
    return JobSpec(
        action,
        source=values,
        stored=[TensorView(paths, Locator(), 0, count, values.width)],
        rows=count,
        piece_rows=PIECE_BYTES // values.width,
        progress_bytes=source.size,
    )


def coded_specs(
    origin: Paths, source: Weight, paths: Paths, target: Quantized, action_for: Callable[[Part], Action]
) -> Iterator[JobSpec]:
    """Pair the source's rows with each stored matrix of a quantized weight."""
    parts = list(target.parts())
    progress_bytes = source.size // len(parts)
    for number, part in enumerate(parts):
        rows = rows_of(origin, source, _slice_for(part, target))
        multiple = lcm(rows.multiple, row_multiple(target.encoding))
        yield JobSpec(
            action_for(part),
            source=rows,
            stored=part_views(paths, part, target.encoding),
            rows=part.rows,
            multiple=multiple,
            piece_rows=piece_rows(part.columns, multiple),
            matrix=number,
            progress_bytes=progress_bytes,
        )


def repack_specs(
    origin: Paths, source: Weight, paths: Paths, target: Quantized, given_paths: Paths, given: Quantized
) -> Iterator[JobSpec]:
    """Fill the target with the codes and scales of `given`, which is the source itself or was made from it."""
    specs = coded_specs(origin, source, paths, target, partial(RepackRows, given.encoding, target.encoding))
    for spec, part in zip(specs, target.parts(), strict=True):
        yield replace(spec, given=CodedRows(given_paths, given, _slice_for(part, target)))


def amax_specs(origin: Paths, source: Weight) -> Iterator[JobSpec]:
    """The specs that find a weight's amax, one for each of its matrices."""
    matrices = matrices_of(source, isinstance(source, Quantized) and source.transposed)
    progress_bytes = source.size // len(matrices)
    for matrix in matrices:
        rows = rows_of(origin, source, matrix)
        yield JobSpec(
            FindAmax(),
            source=rows,
            stored=[],
            rows=matrix.rows,
            multiple=rows.multiple,
            piece_rows=piece_rows(matrix.columns, rows.multiple),
            matrix=matrix.expert,
            progress_bytes=progress_bytes,
        )


def checksum_specs(paths: Paths, size: int, matrices: int, piece_bytes: int) -> list[JobSpec]:
    """The specs that checksum the bytes of one of a manifest's extents."""
    each = size // matrices
    views = (TensorView(paths, Locator(), matrix * each, rows=each, width=1) for matrix in range(matrices))
    return [JobSpec(Checksum(), stored=[v], rows=each, piece_rows=piece_bytes, progress_bytes=each) for v in views]


def _slice_for(part: Part, weight: Quantized) -> MatrixSlice:
    return MatrixSlice(part.expert, part.first_row, part.rows, part.columns, weight.transposed)
