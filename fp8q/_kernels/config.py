"""What a plan says about the kernels' work. Unlike the rest of this package, it needs no numpy."""

from typing import NamedTuple

from fp8q._dtypes import F32, DType
from fp8q._schemes import NO_SEARCH, SearchRange

TILE_ROWS, TILE_COLUMNS = 128, 4  # of swizzled scales


class KernelConfig(NamedTuple):
    """How values become codes and scales. Kernels are compiled for a config, never for a shape."""

    codes: DType
    block: tuple[int, int]
    scales: DType = F32  # as stored: F32, E8M0 (a power of two), or E4M3 (beside a global scale)
    pow2: bool = False  # F32 scales are powers of two
    held_as: DType = F32  # F32 scales are rounded up to a value of this type
    ceiling: float = float("inf")  # codes are clamped so that |code * scale| stays within this
    search_range: SearchRange = NO_SEARCH


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    return rows + -rows % TILE_ROWS, columns + -columns % TILE_COLUMNS
