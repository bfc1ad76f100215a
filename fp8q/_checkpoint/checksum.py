"""Checksums that can be computed in parallel and in any order.

A tensor's or file's checksum is the sum, modulo 2**64, of XXH3-64 over each of its pieces, seeded with the piece's
offset. Piece sizes follow from shapes alone, so no chunk size or worker count changes a checksum.
"""

from typing import Any

import xxhash

MODULUS = 2**64
PIECE_BYTES = 2**20  # for plain bytes
_PIECE_WEIGHTS = 2**19  # for a matrix


def piece_rows(columns: int, multiple: int) -> int:
    """The rows in a piece of a matrix, which may be cut only every `multiple` rows."""
    return max(1, _PIECE_WEIGHTS // max(1, columns) // multiple) * multiple


def checksum(data: Any, piece_bytes: int = PIECE_BYTES, offset: int = 0) -> int:
    """The share of a checksum that comes from `data`, flat bytes that start at a piece's edge, `offset` bytes in."""
    # Older releases of xxhash hold the GIL in the one-shot functions, but not in the constructor.
    if 0 < len(data) <= piece_bytes:
        return xxhash.xxh3_64(data, offset).intdigest()
    starts = range(0, len(data), piece_bytes)
    return sum(xxhash.xxh3_64(data[at : at + piece_bytes], offset + at).intdigest() for at in starts) % MODULUS
