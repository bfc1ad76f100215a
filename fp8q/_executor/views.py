"""Where a routine's rows are on disk."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fp8q._checkpoint.folder import Paths
from fp8q._checkpoint.header import Tensor
from fp8q._executor.arena import aligned
from fp8q._schemes import WHOLE

Locate = Callable[[Any], Tensor]  # picks one of a weight's stored tensors


class Region(NamedTuple):
    """`rows` runs of `width` bytes, `stride` bytes apart, from `start` bytes into a tensor."""

    paths: Paths
    locate: Locate
    start: int
    rows: int
    width: int
    stride: int


class TensorView(NamedTuple):
    """A matrix of bytes within a tensor, which advances with a routine's rows."""

    paths: Paths
    locate: Locate
    start: int  # bytes into the tensor
    rows: int
    width: int  # bytes in a row
    share: int = 1  # the routine's rows for each of its rows; WHOLE if every piece takes all of it
    column_bits: int = 0  # if set, the routine's rows are this matrix's columns, each so many bits wide
    tile: int = 1  # its rows come in tiles of this many

    def region(self, first: int, last: int) -> Region:
        """The bytes for a routine's rows from `first` up to `last`."""
        paths, locate, start, rows, width, share, bits, tile = self
        if bits:
            left = first * bits // 8
            return Region(paths, locate, start + left, rows, (last * bits + 7) // 8 - left, width)
        if share != WHOLE:
            first, last = first // share, min(rows, -(-last // (share * tile)) * tile)
            start, rows = start + first * width, max(0, last - first)
        return Region(paths, locate, start, rows, width, width)

    def footprint(self, rows: int) -> int:
        region = self.region(0, rows)
        return aligned(region.rows * region.width)

    def piece_bytes(self, piece_rows: int) -> int:
        return max(1, (piece_rows // self.share if self.share else self.rows) * self.width)

    def seed(self, first: int) -> int:
        """Where in the tensor the piece lies that starts at a routine's row `first`."""
        return self.start + (first // self.share * self.width if self.share else 0)


def itself(tensor: Tensor) -> Tensor:
    """A plain weight is its own one stored tensor."""
    return tensor


def bytes_view(paths: Paths, tensor: Tensor) -> TensorView:
    return TensorView(paths, itself, 0, tensor.size, 1)
