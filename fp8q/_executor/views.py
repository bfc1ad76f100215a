"""Where a job's rows are: in the tensors on disk, and in a worker's buffer."""

from typing import NamedTuple

from fp8q._checkpoint.folder import Paths
from fp8q._checkpoint.header import Tensor
from fp8q._kernels.interface import Bytes
from fp8q._schemes import WHOLE
from fp8q._weights import Role, Weight

ALIGNMENT = 256


class Locator(NamedTuple):
    """Picks the same stored tensor from any weight of one kind. A plain weight is its own stored tensor."""

    module_index: int = 0
    role: Role = "codes"

    def within_each(self, weights: list[Weight]) -> list[Tensor]:
        index, role = self
        return [weight if isinstance(weight, Tensor) else weight.modules[index].tensors[role] for weight in weights]


class Region(NamedTuple):
    """`rows` runs of `width` bytes, `stride` bytes apart, from `start` bytes into a tensor."""

    paths: Paths
    locator: Locator
    start: int
    rows: int
    width: int
    stride: int


class TensorView(NamedTuple):
    """A matrix of bytes within a stored tensor. It maps a range of a job's rows to a region of that tensor."""

    paths: Paths
    locator: Locator
    start: int  # bytes into the tensor
    rows: int
    width: int  # bytes in a row
    block_rows: int = 1  # how many of the job's rows share one of its rows; WHOLE if they all share all of it
    column_bits: int = 0  # if set, the job's rows are this matrix's columns, each so many bits wide
    tile_rows: int = 1  # its rows can only be taken in multiples of this
    copies: int = 1  # of it in a worker's buffer: as it is read, and after each step that reorders it

    def region(self, first: int, last: int) -> Region:
        """The bytes for a job's rows from `first` up to `last`."""
        paths, locator, start, rows, width, block_rows, column_bits, tile_rows, _ = self
        if column_bits:
            left, right = first * column_bits // 8, (last * column_bits + 7) // 8
            return Region(paths, locator, start + left, rows, right - left, width)
        if block_rows != WHOLE:
            tiles = -(-last // (block_rows * tile_rows))
            first, last = first // block_rows, min(rows, tiles * tile_rows)
            start, rows = start + first * width, max(0, last - first)
        return Region(paths, locator, start, rows, width, width)

    def footprint(self, rows: int) -> int:
        """The bytes of a worker's buffer that so many of a job's rows take."""
        region = self.region(0, rows)
        return self.copies * aligned(region.rows * region.width)

    def piece_bytes(self, piece_rows: int) -> int:
        rows = self.rows if self.block_rows == WHOLE else piece_rows // self.block_rows
        return max(1, rows * self.width)

    def offset(self, first: int) -> int:
        """How many bytes into the tensor a job's row `first` lies."""
        return self.start if self.block_rows == WHOLE else self.start + first // self.block_rows * self.width


class WorkerBuffer:
    """A worker's memory. The arrays of one batch are cut from it, and it is reused for the next."""

    def __init__(self, memory: Bytes) -> None:
        """`memory` has ALIGNMENT bytes to spare."""
        self._memory = memory[-memory.ctypes.data % ALIGNMENT :]
        self.size = len(memory) - ALIGNMENT
        self._used = 0

    def reset(self) -> None:
        self._used = 0

    def take(self, matrices: int, rows: int, width: int) -> Bytes:
        start, size = self._used, matrices * rows * width
        self._used += aligned(size)
        return self._memory[start : start + size].reshape(matrices, rows, width)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def bytes_view(paths: Paths, tensor: Tensor) -> TensorView:
    """A whole tensor of any type, one byte to a row."""
    return TensorView(paths, Locator(), 0, tensor.size, 1)
