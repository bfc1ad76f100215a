"""The interface between the executor and a kernel back end. The CPU and the GPU give identical bytes.

Every array is in host memory and C-contiguous. A call takes one or more matrices of one shape, so that small tensors
can share it, and treats each on its own. A matrix is a chunk of whole rows that starts at a block's edge.
"""

from collections.abc import Iterable, Sequence
from math import fsum, inf, isfinite, isnan, log10, nan
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fp8q._dtypes import DType
from fp8q._kernels.config import KernelConfig
from fp8q._schemes import NO_SEARCH

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

# The least fp32 value whose reciprocal is finite, and so the only floor under a scale.
SCALE_FLOOR = 2.0**-128 + 2.0**-149
# With a larger global scale, the least E4M3 scale would have no finite reciprocal.
MAX_GLOBAL_SCALE = 2.0**118
# A searched scale must beat the absmax one by more than the rounding of the sums that compare them.
SEARCH_MARGIN = 1 - 2.0**-12
# Rounding leaves a code close to its value, so one that is not shows a wrong scale or code, however few it touches.
# A code is a mismatch if |w − ŵ| exceeds both MISMATCH_FROM * |scale| and MISMATCH_BY * max(|w|, |ŵ|), unless it is the
# largest code and w was merely clipped (|w| > |ŵ| > 0).
MISMATCH_FROM, MISMATCH_BY = 0.75, 0.35


class Dense(NamedTuple):
    """Matrices of bf16, fp16 or fp32 values."""

    data: Bytes  # [matrices, rows, columns * dtype.bits / 8]
    dtype: DType

    @property
    def rows(self) -> int:
        return self.data.shape[1]

    @property
    def columns(self) -> int:
        return self.data.shape[2] * 8 // self.dtype.bits

    def matrix(self, number: int) -> "Dense":
        """One of the matrices, alone."""
        return Dense(self.data[number : number + 1], self.dtype)


class ChannelFactors(NamedTuple):
    """What each row and each column of a matrix is multiplied by. A vector is a matrix of one row."""

    rows: Floats
    columns: Floats


class Coded(NamedTuple):
    """Quantized matrices, whose values are code * scale, or in general (code − zero) * scale * column scale."""

    codes: Bytes  # [matrices, rows, dtype.row_bytes(columns)]; of two 4-bit codes, the first is the low nibble
    scales: Floats  # [matrices, ceil(rows / block rows), ceil(columns / block columns)], any global scale folded in
    dtype: DType
    block: tuple[int, int]
    zeros: Floats | None = None  # shaped like the scales
    g_idx: NDArray[np.uint32] | None = None  # [matrices, columns]: which of a row's scales each column takes
    column_scales: Floats | None = None  # [matrices, columns]

    @property
    def irregular(self) -> bool:
        """Whether a value is anything but its code times its block's scale."""
        return self.zeros is not None or self.g_idx is not None or self.column_scales is not None

    def matrix(self, number: int) -> "Coded":
        """One of the matrices, alone."""
        return Coded._make(each[number : number + 1] if isinstance(each, np.ndarray) else each for each in self)

    def groups(self, columns: int) -> tuple[NDArray[np.uint32] | None, NDArray[np.intp]]:
        """The first matrix's columns by group, or None if they are in that order, and the groups' edges among them."""
        count = self.scales.shape[2]
        if self.g_idx is None:
            return None, np.minimum(np.arange(count + 1) * (self.block[1] or columns), columns)
        order = np.argsort(self.g_idx[0], kind="stable").astype(np.uint32)
        return order, np.searchsorted(self.g_idx[0, order], np.arange(count + 1))


class Context(NamedTuple):
    """What the kernels need to know about a whole tensor, since they see only a chunk of it."""

    amax: float = 0.0  # the amax that a (WHOLE, WHOLE) block uses
    multiplier: float = 1.0  # an E4M3 scale stands for scale * multiplier / divisor; one of the two is 1
    divisor: float = 1.0
    importance: Floats | None = None  # [columns], at most 1: the weight of a column's squared error in a search
    eps: float = 0.0  # a floor under every block's amax


class ErrorStats(NamedTuple):
    """How far dequantized values lie from the originals. NaN or Inf on either side leaves a sum not finite."""

    signal: float = 0.0  # Σw²
    noise: float = 0.0  # Σ(w − ŵ)²
    max_abs_error: float = 0.0  # max|w − ŵ|
    mismatches: int = 0  # counted only by `compare`

    @property
    def finite(self) -> bool:
        return isfinite(self.signal) and isfinite(self.noise)

    @property
    def sqnr_db(self) -> float | None:
        """None where the error is zero, and minus infinity where there is nothing but error."""
        signal, noise = self.signal, self.noise
        if noise == 0:
            return None
        return 10 * log10(signal / noise) if 0 < signal < inf and noise < inf else -inf

    @staticmethod
    def total(parts: Iterable["ErrorStats"]) -> "ErrorStats":
        """The parts' sum, which does not depend on their order."""
        if len(parts := list(parts)) == 1:
            return parts[0]
        largest = [part.max_abs_error for part in parts]
        return ErrorStats(
            signal=fsum([part.signal for part in parts]),
            noise=fsum([part.noise for part in parts]),
            max_abs_error=nan if any(map(isnan, largest)) else max(largest, default=0.0),
            mismatches=sum(part.mismatches for part in parts),
        )


class Kernels(Protocol):
    """One worker thread's handle on a back end. A call returns when its results are in host memory."""

    device: str  # "cpu" or "cuda:N"

    def allocate(self, size: int) -> Bytes:
        """A buffer that this back end reads and writes at full speed: pinned memory, for a GPU."""

    def amax(self, values: Dense) -> list[float]:
        """Each matrix's largest magnitude. It is not finite if any value is not."""

    def quantize(
        self, values: Dense, config: KernelConfig, contexts: Sequence[Context], codes: Bytes, scales: Bytes
    ) -> list[ErrorStats]:
        """Fill `codes` [matrices, rows, row bytes] and `scales` [matrices, block rows, block columns * bytes a scale].

        A block that holds NaN or Inf gets a NaN scale and codes of zero.
        """

    def dequantize(self, coded: Coded, values: Dense) -> None:
        """Fill `values` with code * scale in fp32, rounded to nearest. A finite product never becomes Inf."""

    def compare(self, values: Dense, coded: Coded) -> list[ErrorStats]:
        """Measure code * scale in fp32 against `values`."""


def importance_table(contexts: Sequence[Context], config: KernelConfig, columns: int) -> Floats:
    """The importance of every column, 1 where none is given, as [matrices, columns]. Without a search it is empty."""
    if config.search_range == NO_SEARCH:
        return np.empty((len(contexts), 0), np.float32)
    table = np.ones((len(contexts), columns), np.float32)
    for row, context in enumerate(contexts):
        if context.importance is not None:
            table[row] = context.importance
    return table


def error_stats(sums: NDArray[np.float64]) -> list[ErrorStats]:
    """One `ErrorStats` for each row of `sums`, which is [matrices, 4]."""
    signal, noise, max_abs_error, mismatches = sums.T.tolist()
    return list(map(ErrorStats._make, zip(signal, noise, max_abs_error, map(int, mismatches), strict=True)))
