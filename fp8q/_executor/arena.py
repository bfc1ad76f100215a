"""One slot of the buffer ring. A batch's arrays are cut from it, and it is reused for the next."""

from fp8q._kernels.interface import Bytes

ALIGNMENT = 256


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class WorkerBuffer:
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
