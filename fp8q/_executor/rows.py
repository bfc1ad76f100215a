"""Any weight as rows of floats, in either orientation: what a routine starts from."""

from typing import NamedTuple, Protocol

import numpy as np

from fp8q._checkpoint.folder import Paths
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import F32, FLOATS, DType
from fp8q._errors import CheckpointError
from fp8q._executor.arena import ALIGNMENT, WorkerBuffer, aligned
from fp8q._executor.packing import part_views, row_multiple, to_coded
from fp8q._executor.views import Region, TensorView, bytes_view, itself
from fp8q._kernels.interface import Bytes, Coded, Dense, Kernels
from fp8q._schemes import WHOLE
from fp8q._weights import Quantized, Weight


class MatrixSlice(NamedTuple):
    """Rows of one of a weight's matrices, or of its transpose."""

    expert: int
    first_row: int
    rows: int
    columns: int
    transposed: bool


class Rows(Protocol):
    multiple: int  # where they may be cut
    width: int  # bytes in a row as `dense` returns it
    strips: bool  # they are columns on disk
    computed: bool  # `dense` needs kernels

    def regions(self, first: int, last: int) -> list[Region]: ...

    def footprint(self, rows: int) -> int:
        """The most bytes of an arena that so many rows take, as read and in `dense`."""

    def dense(self, read: list[Bytes], first: int, last: int, buffer: WorkerBuffer, kernels: Kernels) -> Dense: ...


class StoredRows:
    """Rows that need no decoding."""

    multiple, computed = 1, False

    def __init__(self, view: TensorView, dtype: DType, width: int) -> None:
        self._view, self._dtype, self.width, self.strips = view, dtype, width, bool(view.column_bits)

    def regions(self, first: int, last: int) -> list[Region]:
        return [self._view.region(first, last)]

    def footprint(self, rows: int) -> int:
        return aligned(rows * self.width) * (2 if self.strips else 1)

    def dense(self, read: list[Bytes], first: int, last: int, buffer: WorkerBuffer, kernels: Kernels) -> Dense:
        values = Dense(read[0], self._dtype)
        return _transposed(values, buffer) if self.strips else values


class DecodedRows:
    """Rows of a quantized weight. A matrix that was split into modules is joined again."""

    computed = True

    def __init__(self, paths: Paths, weight: Quantized, section: MatrixSlice, dtype: DType) -> None:
        self._encoding, self._dtype, self._shift = weight.encoding, dtype, section.first_row
        self._parts = list(weight.parts(section.expert))
        self._views = [part_views(paths, part, weight.encoding) for part in self._parts]
        self.width, self.strips = dtype.row_bytes(section.columns), section.transposed != weight.transposed
        self.multiple = row_multiple(weight.encoding)
        if self.strips:  # a strip of the codes, and all the scales
            scheme = weight.encoding.scheme
            self.multiple = scheme.block[1] or 8 // scheme.codes.bits
            self._views = [
                [codes._replace(column_bits=scheme.codes.bits), *(view._replace(share=WHOLE) for view in scales)]
                for codes, *scales in self._views
            ]
        if any(
            edge % self.multiple for edge in (self._shift, *(0 if self.strips else p.first_row for p in self._parts))
        ):
            raise CheckpointError(f"{weight.name}: its blocks straddle its projections. Run `fp8q dequantize` first.")

    def _spans(self, first: int, last: int) -> list[tuple[int, int]]:
        """Each part's own share of these rows."""
        first, last = first + self._shift, last + self._shift
        if self.strips:
            return [(first, last)] * len(self._parts)
        return [tuple(min(max(edge - p.first_row, 0), p.rows) for edge in (first, last)) for p in self._parts]  # type: ignore[misc]

    def regions(self, first: int, last: int) -> list[Region]:
        spans = zip(self._views, self._spans(first, last), strict=True)
        return [view.region(*span) for views, span in spans for view in views]

    def footprint(self, rows: int) -> int:
        read = sum(view.footprint(rows) for views in self._views for view in views)
        copies = 1 + self.strips + (len(self._parts) > 1)
        return read + copies * aligned(rows * self.width) + ALIGNMENT * (len(self._parts) - 1)

    def dense(self, read: list[Bytes], first: int, last: int, buffer: WorkerBuffer, kernels: Kernels) -> Dense:
        count, each = len(read[0]), len(self._views[0])
        width = self._dtype.row_bytes(last - first) if self.strips else self.width
        decoded = []
        for number, (part, (start, stop)) in enumerate(zip(self._parts, self._spans(first, last), strict=True)):
            if rows := part.rows if self.strips else stop - start:
                coded = to_coded(read[number * each :], part, self._encoding, rows)
                coded = _strip_of(coded, start, stop) if self.strips else coded
                decoded.append(buffer.take(count, rows, width))
                kernels.dequantize(coded, Dense(decoded[-1], self._dtype))
        values = Dense(_joined(decoded, buffer), self._dtype)
        return _transposed(values, buffer) if self.strips else values


def rows_of(paths: Paths, weight: Weight, section: MatrixSlice, dtype: DType = F32) -> Rows:
    """`element` is what a quantized weight is decoded to. A plain one keeps its own."""
    if isinstance(weight, Quantized):
        return DecodedRows(paths, weight, section, dtype)
    dtype = FLOATS[weight.dtype]
    high, wide = weight.shape[-2], dtype.row_bytes(weight.shape[-1])
    start = section.expert * high * wide + section.first_row * (dtype.bits // 8 if section.transposed else wide)
    view = TensorView(paths, itself, start, high, wide, column_bits=dtype.bits if section.transposed else 0)
    return StoredRows(view, dtype, dtype.row_bytes(section.columns))


def raw_bytes(paths: Paths, tensor: Tensor) -> Rows:
    """A tensor of any type, one byte to a row."""
    return StoredRows(bytes_view(paths, tensor), F32, 1)


def matrices_of(weight: Weight, transposed: bool = False) -> list[MatrixSlice]:
    """Each of a weight's matrices, whole."""
    rows, columns = weight.shape[:-3:-1] if transposed else weight.shape[-2:]
    return [
        MatrixSlice(e, 0, rows, columns, transposed) for e in range(weight.shape[0] if len(weight.shape) == 3 else 1)
    ]


def _strip_of(coded: Coded, first: int, last: int) -> Coded:
    wide = coded.block[1]
    return (
        coded._replace(scales=np.ascontiguousarray(coded.scales[..., first // wide : -(-last // wide)]))
        if wide
        else coded
    )


def _joined(parts: list[Bytes], buffer: WorkerBuffer) -> Bytes:
    if len(parts) == 1:
        return parts[0]
    count, _, width = parts[0].shape
    return np.concatenate(parts, axis=1, out=buffer.take(count, sum(part.shape[1] for part in parts), width))


def _transposed(values: Dense, buffer: WorkerBuffer) -> Dense:
    from fp8q._kernels.cpu.strips import transpose

    item = values.dtype.bits // 8
    target = buffer.take(len(values.data), values.columns, values.rows * item)
    transpose(values.data, target, item)
    return Dense(target, values.dtype)
