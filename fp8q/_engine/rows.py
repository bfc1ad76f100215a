"""Any weight as rows of floats, in either orientation: what a routine starts from."""

from typing import NamedTuple, Protocol

import numpy as np

from fp8q._checkpoint.folder import Paths
from fp8q._checkpoint.header import Tensor
from fp8q._checkpoint.weights import Quantized, Weight
from fp8q._elements import F32, FLOATS, Element
from fp8q._engine.arena import ALIGNMENT, Arena, aligned
from fp8q._engine.coded import part_tracks, row_multiple, to_coded
from fp8q._engine.tracks import Region, Track, bytes_track, itself
from fp8q._errors import CheckpointError
from fp8q._kernels.interface import Bytes, Coded, Dense, Kernels
from fp8q._schemes import WHOLE


class Window(NamedTuple):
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

    def dense(self, read: list[Bytes], first: int, last: int, arena: Arena, kernels: Kernels) -> Dense: ...


class StoredRows:
    """Rows that need no decoding."""

    multiple, computed = 1, False

    def __init__(self, track: Track, element: Element, width: int) -> None:
        self._track, self._element, self.width, self.strips = track, element, width, bool(track.column_bits)

    def regions(self, first: int, last: int) -> list[Region]:
        return [self._track.region(first, last)]

    def footprint(self, rows: int) -> int:
        return aligned(rows * self.width) * (2 if self.strips else 1)

    def dense(self, read: list[Bytes], first: int, last: int, arena: Arena, kernels: Kernels) -> Dense:
        values = Dense(read[0], self._element)
        return _transposed(values, arena) if self.strips else values


class DecodedRows:
    """Rows of a quantized weight. A matrix that was split into modules is joined again."""

    computed = True

    def __init__(self, paths: Paths, weight: Quantized, window: Window, element: Element) -> None:
        self._encoding, self._element, self._shift = weight.encoding, element, window.first_row
        self._parts = list(weight.parts(window.expert))
        self._tracks = [part_tracks(paths, part, weight.encoding) for part in self._parts]
        self.width, self.strips = element.row_bytes(window.columns), window.transposed != weight.transposed
        self.multiple = row_multiple(weight.encoding)
        if self.strips:  # a strip of the codes, and all the scales
            scheme = weight.encoding.scheme
            self.multiple = scheme.block[1] or 8 // scheme.codes.bits
            self._tracks = [
                [codes._replace(column_bits=scheme.codes.bits), *(track._replace(share=WHOLE) for track in scales)]
                for codes, *scales in self._tracks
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
        spans = zip(self._tracks, self._spans(first, last), strict=True)
        return [track.region(*span) for tracks, span in spans for track in tracks]

    def footprint(self, rows: int) -> int:
        read = sum(track.footprint(rows) for tracks in self._tracks for track in tracks)
        copies = 1 + self.strips + (len(self._parts) > 1)
        return read + copies * aligned(rows * self.width) + ALIGNMENT * (len(self._parts) - 1)

    def dense(self, read: list[Bytes], first: int, last: int, arena: Arena, kernels: Kernels) -> Dense:
        count, each = len(read[0]), len(self._tracks[0])
        width = self._element.row_bytes(last - first) if self.strips else self.width
        decoded = []
        for number, (part, (start, stop)) in enumerate(zip(self._parts, self._spans(first, last), strict=True)):
            if rows := part.rows if self.strips else stop - start:
                coded = to_coded(read[number * each :], part, self._encoding, rows)
                coded = _strip_of(coded, start, stop) if self.strips else coded
                decoded.append(arena.take(count, rows, width))
                kernels.dequantize(coded, Dense(decoded[-1], self._element))
        values = Dense(_joined(decoded, arena), self._element)
        return _transposed(values, arena) if self.strips else values


def rows_of(paths: Paths, weight: Weight, window: Window, element: Element = F32) -> Rows:
    """`element` is what a quantized weight is decoded to. A plain one keeps its own."""
    if isinstance(weight, Quantized):
        return DecodedRows(paths, weight, window, element)
    element = FLOATS[weight.dtype]
    high, wide = weight.shape[-2], element.row_bytes(weight.shape[-1])
    start = window.expert * high * wide + window.first_row * (element.bits // 8 if window.transposed else wide)
    track = Track(paths, itself, start, high, wide, column_bits=element.bits if window.transposed else 0)
    return StoredRows(track, element, element.row_bytes(window.columns))


def raw_bytes(paths: Paths, tensor: Tensor) -> Rows:
    """A tensor of any type, one byte to a row."""
    return StoredRows(bytes_track(paths, tensor), F32, 1)


def windows(weight: Weight, transposed: bool = False) -> list[Window]:
    """Each of a weight's matrices, whole."""
    rows, columns = weight.shape[:-3:-1] if transposed else weight.shape[-2:]
    return [Window(e, 0, rows, columns, transposed) for e in range(weight.shape[0] if len(weight.shape) == 3 else 1)]


def _strip_of(coded: Coded, first: int, last: int) -> Coded:
    wide = coded.block[1]
    return (
        coded._replace(scales=np.ascontiguousarray(coded.scales[..., first // wide : -(-last // wide)]))
        if wide
        else coded
    )


def _joined(parts: list[Bytes], arena: Arena) -> Bytes:
    if len(parts) == 1:
        return parts[0]
    count, _, width = parts[0].shape
    return np.concatenate(parts, axis=1, out=arena.take(count, sum(part.shape[1] for part in parts), width))


def _transposed(values: Dense, arena: Arena) -> Dense:
    from fp8q._kernels.cpu.strips import transpose

    item = values.element.bits // 8
    target = arena.take(len(values.data), values.columns, values.rows * item)
    transpose(values.data, target, item)
    return Dense(target, values.element)
