"""Reading a plain tensor as another float type."""

import numpy as np

from fp8q._checkpoint.folder import Paths
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import BF16, FLOATS, DType
from fp8q._executor.packing import MatrixFault, as_floats
from fp8q._executor.views import Locator, Region, TensorView, WorkerBuffer, aligned
from fp8q._kernels.interface import Bytes, Dense, Floats, Kernels

_BYTES_FOR_EACH = 24  # as read, as converted, and in NumPy's temporary arrays
_BF16_NAN = 0x7FC0


class CastRows:
    """A tensor's values, one to a row, each rounded to the nearest value of `dtype`."""

    multiple, strips, needs_kernels = 1, False, False

    def __init__(self, paths: Paths, tensor: Tensor, dtype: DType) -> None:
        self._stored_as, self._dtype, self.width = tensor.dtype, dtype, dtype.row_bytes(1)
        width = FLOATS[tensor.dtype].row_bytes(1)
        self._view = TensorView(paths, Locator(), 0, tensor.size // width, width)

    def regions(self, first: int, last: int) -> list[Region]:
        return [self._view.region(first, last)]

    def footprint(self, rows: int) -> int:
        return 2 * aligned(rows * _BYTES_FOR_EACH // 2)

    def dense(self, read: list[Bytes], first: int, last: int, buffer: WorkerBuffer, kernels: Kernels) -> Dense:
        values = as_floats(read[0], self._stored_as)
        if (too_large := np.isfinite(values) & (np.abs(values) > self._dtype.ceiling)).any():
            raise MatrixFault(
                too_large, f"has values beyond the range of {self._dtype.torch_name}. Name another release."
            )
        rows = buffer.take(len(values), last - first, self.width)
        rows[:] = _rounded(values, self._dtype)
        return Dense(rows, self._dtype)


def _rounded(values: Floats, dtype: DType) -> Bytes:
    """To nearest, ties to even."""
    if dtype != BF16:
        return values.astype(dtype.torch_name).view(np.uint8)
    bits = values.view(np.uint32)
    nearest = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(values), _BF16_NAN, nearest).astype(np.uint16).view(np.uint8)
