"""Where a job's rows are on disk."""

from typing import NamedTuple

from fp8q._checkpoint.folder import Paths
from fp8q._checkpoint.header import Tensor
from fp8q._engine.arena import aligned
from fp8q._schemes import WHOLE


class Region(NamedTuple):
    """`rows` runs of `width` bytes in a file, `stride` bytes apart."""

    paths: Paths
    file: str
    offset: int
    rows: int
    width: int
    stride: int


class Track(NamedTuple):
    """A matrix of bytes within a tensor, which advances with a job's rows."""

    paths: Paths
    tensor: Tensor
    start: int  # bytes into the tensor
    rows: int
    width: int  # bytes in a row
    share: int = 1  # job rows for each of its rows; WHOLE if every piece takes all of it
    column_bits: int = 0  # if set, a job's rows are this matrix's columns, each so many bits wide
    padded_to: int = 1  # its rows come in tiles of this many

    def region(self, first: int, last: int) -> Region:
        """The bytes for a job's rows from `first` up to `last`."""
        paths, tensor, start, rows, width, share, bits, tile = self
        offset = tensor.offset + start
        if bits:
            left = first * bits // 8
            return Region(paths, tensor.file, offset + left, rows, (last * bits + 7) // 8 - left, width)
        if share != WHOLE:
            first, last = first // share, min(rows, -(-last // (share * tile)) * tile)
            offset, rows = offset + first * width, max(0, last - first)
        return Region(paths, tensor.file, offset, rows, width, width)

    def footprint(self, rows: int) -> int:
        _, _, _, high, wide, _ = self.region(0, rows)
        return aligned(high * wide)

    def piece_bytes(self, piece_rows: int) -> int:
        return max(1, (piece_rows // self.share if self.share else self.rows) * self.width)

    def seed(self, first: int) -> int:
        """Where in the tensor the piece lies that starts at a job's row `first`."""
        return self.start + (first // self.share * self.width if self.share else 0)


def bytes_track(paths: Paths, tensor: Tensor) -> Track:
    return Track(paths, tensor, 0, tensor.size, 1)
