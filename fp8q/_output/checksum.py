"""Checksums that can be computed in parallel and in any order.

A tensor's or file's checksum is the sum, modulo 2**64, of XXH3-64 over each of its pieces, seeded with the piece's
offset. Pieces follow from shapes alone, so no buffer size or worker count changes a checksum. Their sizes are part of
the manifest's format.
"""

from collections.abc import Iterable

import xxhash

EMPTY_CHECKSUM = "0" * 16  # of no pieces
# Pieces are large because each costs a few hand-overs of the GIL, and with sixteen threads those set the pace.
PIECE_BYTES = 2**24  # for plain bytes
_PIECE_WEIGHTS = 2**23  # for a matrix
# A piece costs time and memory however small it is, so a manifest has only so many beyond one for each tensor.
FREE_PIECES, BYTES_PER_PIECE = 100_000, 2**16

Hasher = xxhash.xxh3_64  # for a piece that comes in chunks
piece_checksum = xxhash.xxh3_64_hexdigest  # given its bytes and its offset


def piece_rows(columns: int, multiple: int) -> int:
    """The rows in a piece of a matrix, which may be cut only every `multiple` rows."""
    return max(1, _PIECE_WEIGHTS // max(1, columns) // multiple) * multiple


def checksum(content: bytes) -> str:
    starts = range(0, len(content), PIECE_BYTES)
    return add_checksums(piece_checksum(content[at : at + PIECE_BYTES], at) for at in starts)


def add_checksums(checksums: Iterable[str]) -> str:
    """The checksum of several pieces together. Each is sixteen hexadecimal digits, as a manifest holds it."""
    return f"{sum(int(each, 16) for each in checksums) % 2**64:016x}"
