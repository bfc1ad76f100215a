"""Reading any weight a few rows at a time, in either orientation: as floats, or as its codes and scales."""

from collections.abc import Iterator
from math import lcm
from typing import NamedTuple, Protocol

import numpy as np

from fp8q._checkpoint.folder import Paths
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import F32, FLOATS, DType
from fp8q._errors import CheckpointError
from fp8q._executor import words
from fp8q._executor.packing import Unpacked, part_views, require_regular, row_multiple, to_coded, unpack
from fp8q._executor.views import ALIGNMENT, Locator, Region, TensorView, WorkerBuffer, aligned, bytes_view
from fp8q._kernels.interface import Bytes, Dense, Kernels
from fp8q._schemes import WHOLE, Scheme
from fp8q._weights import Encoding, Part, Quantized, Weight, as_matrices


class MatrixSlice(NamedTuple):
    """Rows of one of a weight's matrices, or of its transpose."""

    expert: int
    first_row: int
    rows: int
    columns: int
    transposed: bool


class Rows(Protocol):
    """A slice of a weight, as rows of floats."""

    multiple: int  # they may be cut at the multiples of this
    width: int  # bytes in a row as `dense` returns it
    strips: bool  # they are columns on disk
    needs_kernels: bool

    def regions(self, first: int, last: int) -> list[Region]:
        """What must be read for the rows from `first` up to `last`."""

    def footprint(self, rows: int) -> int:
        """The most bytes of a worker's buffer that so many rows take, as read and in `dense`."""

    def dense(self, read: list[Bytes], first: int, last: int, buffer: WorkerBuffer, kernels: Kernels) -> Dense:
        """The values, from one array for each of `regions`."""


class StoredRows:
    """Rows that need no decoding."""

    multiple, needs_kernels = 1, False

    def __init__(self, view: TensorView, dtype: DType, width: int) -> None:
        self._view, self._dtype = view, dtype
        self.width, self.strips = width, bool(view.column_bits)

    def regions(self, first: int, last: int) -> list[Region]:
        return [self._view.region(first, last)]

    def footprint(self, rows: int) -> int:
        return aligned(rows * self.width) * (2 if self.strips else 1)

    def dense(self, read: list[Bytes], first: int, last: int, buffer: WorkerBuffer, kernels: Kernels) -> Dense:
        values = Dense(read[0], self._dtype)
        return _transposed(values, buffer) if self.strips else values


class CodedRows:
    """The codes and scales of a slice of a quantized weight. They lie in several modules if its stack was split."""

    def __init__(self, paths: Paths, weight: Quantized, matrix: MatrixSlice) -> None:
        scheme = weight.encoding.scheme
        self.encoding, self._first_row = weight.encoding, matrix.first_row
        self.strips = matrix.transposed != weight.transposed
        self.parts = list(weight.parts(matrix.expert))
        self._views = [part_views(paths, part, weight.encoding) for part in self.parts]
        edges = [matrix.first_row]
        if self.strips:
            self.multiple = lcm(scheme.block[1] or 1, weight.encoding.codes_per_word)
            self._views = [_strip_views(views, weight.encoding) for views in self._views]
        else:
            self.multiple = row_multiple(weight.encoding)
            edges += [part.first_row for part in self.parts]
        if any(edge % self.multiple for edge in edges):
            raise CheckpointError(
                f"{weight.name}: one scale covers parts of two projections. Run `fp8q dequantize` first."
            )

    def regions(self, first: int, last: int) -> list[Region]:
        spans = (self._span(part, first, last) for part in self.parts)
        return [view.region(*span) for views, span in zip(self._views, spans, strict=True) for view in views]

    def footprint(self, rows: int) -> int:
        return sum(view.footprint(rows) for views in self._views for view in views)

    def by_part(
        self, read: list[Bytes], first: int, last: int, buffer: WorkerBuffer
    ) -> Iterator[tuple[Unpacked, range]]:
        """For each part that has any of these rows: what was read of it, and which of its rows or columns that is."""
        arrays = iter(read)
        for part, views in zip(self.parts, self._views, strict=True):
            stored = {view.locator.role: next(arrays) for view in views}
            if span := range(*self._span(part, first, last)):
                yield unpack(stored, part, self.encoding, part.rows if self.strips else len(span), buffer), span

    def joined(self, read: list[Bytes], first: int, last: int, buffer: WorkerBuffer) -> Unpacked:
        """These rows as one matrix. A slice that spans several parts must have no scale for a whole matrix."""
        parts = [unpacked for unpacked, _ in self.by_part(read, first, last, buffer)]
        if len(parts) == 1:
            return parts[0]
        for part in parts:
            require_regular(part)
        codes = np.concatenate([part.codes for part in parts], axis=1)
        scales = np.concatenate([part.scales for part in parts], axis=1)
        return Unpacked(codes, scales, None)

    def _span(self, part: Part, first: int, last: int) -> tuple[int, int]:
        """The part's own share of the slice's rows from `first` up to `last`."""
        first, last = first + self._first_row, last + self._first_row
        if self.strips:
            return first, last
        start, stop = first - part.first_row, last - part.first_row
        return min(max(start, 0), part.rows), min(max(stop, 0), part.rows)


class DecodedRows:
    """Rows of a quantized weight, as floats."""

    needs_kernels = True

    def __init__(self, coded: CodedRows, columns: int, dtype: DType) -> None:
        self._coded, self._dtype = coded, dtype
        self.multiple, self.strips, self.width = coded.multiple, coded.strips, dtype.row_bytes(columns)

    def regions(self, first: int, last: int) -> list[Region]:
        return self._coded.regions(first, last)

    def footprint(self, rows: int) -> int:
        parts = len(self._coded.parts)
        copies = 1 + self.strips + (parts > 1)  # decoded, transposed, joined
        return self._coded.footprint(rows) + copies * aligned(rows * self.width) + ALIGNMENT * (parts - 1)

    def dense(self, read: list[Bytes], first: int, last: int, buffer: WorkerBuffer, kernels: Kernels) -> Dense:
        width = self._dtype.row_bytes(last - first) if self.strips else self.width
        encoding, decoded = self._coded.encoding, []
        for number, (unpacked, span) in enumerate(self._coded.by_part(read, first, last, buffer)):
            rows = len(span)
            if self.strips:
                unpacked, rows = _scales_of_columns(unpacked, encoding.scheme, span), self._coded.parts[number].rows
            coded = to_coded(unpacked, encoding)
            decoded.append(buffer.take(len(coded.codes), rows, width))
            kernels.dequantize(coded, Dense(decoded[-1], self._dtype))
        values = Dense(_joined(decoded, buffer), self._dtype)
        return _transposed(values, buffer) if self.strips else values


def rows_of(paths: Paths, weight: Weight, matrix: MatrixSlice, dtype: DType = F32) -> Rows:
    """`dtype` is what a quantized weight is decoded to. A plain one keeps its own."""
    if isinstance(weight, Quantized):
        return DecodedRows(CodedRows(paths, weight, matrix), matrix.columns, dtype)
    dtype = FLOATS[weight.dtype]
    rows, width = weight.shape[-2], dtype.row_bytes(weight.shape[-1])
    start = matrix.expert * rows * width
    if matrix.transposed:
        start += dtype.row_bytes(matrix.first_row)
        view = TensorView(paths, Locator(), start, rows, width, column_bits=dtype.bits)
    else:
        view = TensorView(paths, Locator(), start + matrix.first_row * width, rows, width)
    return StoredRows(view, dtype, dtype.row_bytes(matrix.columns))


def raw_bytes(paths: Paths, tensor: Tensor) -> Rows:
    """A tensor of any type, one byte to a row."""
    return StoredRows(bytes_view(paths, tensor), F32, 1)


def matrices_of(weight: Weight, transposed: bool = False) -> list[MatrixSlice]:
    """Each of a weight's matrices, whole."""
    count, rows, columns = as_matrices(weight.shape)
    if transposed:
        rows, columns = columns, rows
    return [MatrixSlice(expert, 0, rows, columns, transposed) for expert in range(count)]


def _strip_views(views: list[TensorView], encoding: Encoding) -> list[TensorView]:
    """For reading a part by columns: a strip of its codes, and all of its scales."""
    codes, *scales = views
    if encoding.packing.inputs_first:  # its columns are rows on disk
        per_row = encoding.codes_per_word if encoding.packing.along == "inputs" else 1
        codes = codes._replace(column_bits=0, block_rows=per_row)
    else:
        codes = codes._replace(column_bits=encoding.scheme.codes.bits)
    return [codes, *(view._replace(block_rows=WHOLE, column_bits=0) for view in scales)]


def _scales_of_columns(whole: Unpacked, scheme: Scheme, columns: range) -> Unpacked:
    """Cut a whole matrix's scales, and what goes with them, to the columns that its codes were read for."""
    block_cols = scheme.block[1]
    if whole.column_scales is not None:
        whole = whole._replace(column_scales=whole.column_scales[:, columns.start : columns.stop].copy())
    if whole.g_idx is not None:
        return whole._replace(g_idx=whole.g_idx[:, columns.start : columns.stop].copy())
    if block_cols == WHOLE:
        return whole
    first, last = columns.start // block_cols, -(-columns.stop // block_cols)
    scales = whole.scales[..., scheme.scales.row_bytes(first) : scheme.scales.row_bytes(last)].copy()
    zeros = None if whole.zeros is None else whole.zeros[..., first:last].copy()
    return whole._replace(scales=scales, zeros=zeros)


def _joined(parts: list[Bytes], buffer: WorkerBuffer) -> Bytes:
    if len(parts) == 1:
        return parts[0]
    count, _, width = parts[0].shape
    return np.concatenate(parts, axis=1, out=buffer.take(count, sum(part.shape[1] for part in parts), width))


def _transposed(values: Dense, buffer: WorkerBuffer) -> Dense:
    return Dense(words.transposed(values.data, values.dtype.bits // 8, buffer), values.dtype)
