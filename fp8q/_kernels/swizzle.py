"""The 128×4 tiling in which Blackwell's block-scaled matmuls read one-byte scales."""

import numpy as np

from fp8q._kernels.config import TILE_ROWS, swizzled_shape
from fp8q._kernels.interface import Bytes

# A tile row's four scales move as one word. This order takes (band, row // 32, row % 32, word) to storage and back.
_AXES = (0, 3, 2, 1)


def swizzle(scales: Bytes) -> Bytes:
    """[matrices, rows, columns], each matrix padded to whole tiles."""
    count, rows, columns = scales.shape
    padded_rows, padded_cols = swizzled_shape(rows, columns)
    padded = np.zeros((count, padded_rows, padded_cols), np.uint8)
    padded[:, :rows, :columns] = scales
    words = padded.reshape(-1).view(np.uint32).reshape(count * padded_rows // TILE_ROWS, 4, 32, padded_cols // 4)
    return words.transpose(_AXES).ravel().view(np.uint8).reshape(padded.shape)


def unswizzle(swizzled: Bytes, rows: int, columns: int) -> Bytes:
    count, (padded_rows, padded_cols) = len(swizzled), swizzled_shape(rows, columns)
    words = swizzled.ravel().view(np.uint32).reshape(count * padded_rows // TILE_ROWS, padded_cols // 4, 32, 4)
    padded = words.transpose(_AXES).ravel().view(np.uint8).reshape(count, padded_rows, padded_cols)
    return np.ascontiguousarray(padded[:, :rows, :columns])
