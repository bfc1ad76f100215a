"""Reading a strip of a matrix's columns, and turning it into rows."""

import numpy as np

from fp8q._kernels.cpu.kernel import find_kernel
from fp8q._kernels.interface import Bytes


def gather(descriptor: int, offset: int, stride: int, strip: Bytes) -> int:
    """Fill each row of `strip` from the file, and return how many were read before a short or failed read.

    A strip is thousands of small reads, which from Python would each take and drop the GIL.
    """
    return find_kernel("strips.gather_kernel")(descriptor, offset, stride, strip)


def transpose(source: Bytes, target: Bytes, item_bytes: int) -> None:
    """Write the transpose of each matrix of `source` to `target`. Both are [matrices, rows, row bytes]."""
    kind = np.dtype(f"u{item_bytes}")
    find_kernel("strips.transpose_kernel", item_bytes)(source.view(kind), target.view(kind))


def pack_along_rows(source: Bytes, target: Bytes, order: tuple[int, ...]) -> None:
    """From 32-bit words that each hold eight columns' nibbles, in this order, to words that each hold eight rows'.

    [matrices, rows, columns / 2], with a multiple of eight rows, becomes [matrices, rows / 8, columns * 4].
    """
    width = source.shape[2]
    scratch = np.empty((8, width // 4), np.uint32)
    kernel = find_kernel("strips.pack_along_rows_kernel", order)
    kernel(source.reshape(-1, 8, width), target.reshape(-1, width * 8).view(np.uint32), scratch)
