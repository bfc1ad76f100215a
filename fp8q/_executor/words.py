"""Integer codes and zero points that are packed in 32-bit words, in the orientations that other tools store."""

import numpy as np

from fp8q._checkpoint.header import DTYPE_BITS
from fp8q._executor.views import WorkerBuffer
from fp8q._kernels.interface import Bytes, Floats
from fp8q._weights import Encoding, Packing

_WORD_BYTES = 4


def transposed(matrices: Bytes, item_bytes: int, buffer: WorkerBuffer) -> Bytes:
    """The transpose of each matrix, whose items have so many bytes."""
    from fp8q._kernels.cpu.strips import transpose

    count, rows, width = matrices.shape
    result = buffer.take(count, width // item_bytes, rows * item_bytes)
    transpose(matrices, result, item_bytes)
    return result


def rows_of_codes(stored: Bytes, encoding: Encoding, buffer: WorkerBuffer) -> Bytes:
    """Codes that are stored inputs first, as one row of words for each output."""
    packing = encoding.packing
    if packing.along == "outputs":
        from fp8q._kernels.cpu.strips import pack_along_rows

        count, rows, width = stored.shape
        along_inputs = buffer.take(count, rows // 8, width * 8)
        pack_along_rows(stored, along_inputs, packing.order)
        stored = along_inputs
    return transposed(stored, DTYPE_BITS[encoding.word] // 8, buffer)


def zero_points(stored: Bytes, packing: Packing, bits: int, rows: int) -> Floats:
    """[matrices, rows of blocks, groups]: the zero points of `rows` rows, on the scale of signed codes."""
    if packing.along == "inputs":  # one in each byte
        return stored.view(np.int8).astype(np.float32)
    count, words, _ = stored.shape
    fields = stored if bits == 8 else np.stack([stored & 15, stored >> 4], axis=-1)
    fields = fields.reshape(count, words, -1, 8 * _WORD_BYTES // bits)
    if packing.order:
        fields = fields[..., np.argsort(packing.order)]
    if packing.inputs_first:
        by_row = fields.reshape(count, words, -1).transpose(0, 2, 1)
    else:
        by_row = fields.transpose(0, 1, 3, 2).reshape(count, -1, fields.shape[2])
    half = 2 ** (bits - 1)
    unsigned = (by_row[:, :rows] + np.uint8(half - packing.offset)) & np.uint8(2**bits - 1)
    return np.subtract(unsigned, half, dtype=np.float32, order="C")
