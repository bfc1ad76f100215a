"""Reading a stranger's manifest. Rows are checked a column at a time, which keeps a large model's quick."""

import os
import re
from itertools import chain, islice
from operator import itemgetter
from types import NoneType
from typing import Any

from fp8q._checkpoint import json_text
from fp8q._checkpoint.checkpoint import read_document
from fp8q._checkpoint.checksum import PIECE_BYTES
from fp8q._checkpoint.folder import MANIFEST, Folder, check_inside, locate
from fp8q._checkpoint.manifest import FORMAT_VERSION, Entry, Extent, Manifest
from fp8q._errors import CheckpointError

MAX_PIECE_BYTES = 2**32
# Each piece costs time and memory to check, however small it is.
FREE_PIECES, BYTES_PER_PIECE = 100_000, 2**16

_DIGEST = re.compile("[0-9a-f]{16}")


def read_manifest(folder: Folder) -> Manifest:
    document = read_document(folder, MANIFEST, json_text.MAX_MANIFEST_BYTES)
    where = locate(folder, MANIFEST)
    version = document.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise CheckpointError(f"{where}: format version {version} is newer than this fp8q reads. Upgrade fp8q.")
    try:
        if _field(document, "format_version", int) != FORMAT_VERSION:
            raise ValueError("format_version")
        return _parse(document, where)
    except ValueError as error:
        raise CheckpointError(
            f"{where}: its field {error} is missing or wrong. Fetch it again, or remove it and verify with --source."
        ) from None


def _parse(document: dict[str, Any], where: str) -> Manifest:
    rows = _field(document, "files", list)
    names = [check_inside(name, where) for name in _column(rows, "name", str)]
    sizes = dict(zip(names, _column(rows, "size", int), strict=True))
    checked = zip(names, _column(rows, "checked_bytes", int), _digests(rows, "checksum"), strict=True)
    files = [Extent(name, name, 0, size, PIECE_BYTES, 1, checksum) for name, size, checksum in checked]
    tensors = _entries(_field(document, "tensors", list), sizes, where)
    source = _field(document, "source", dict)
    if os.path.isabs(path := str(source.get("path"))):
        check_inside(path, where)
    if set(source) not in ({"path"}, {"hub_id", "commit"}) or not all(_field(source, k, str) for k in source):
        raise ValueError("source")
    format, options = _field(document, "format", str, NoneType), _field(document, "options", dict)
    manifest = Manifest(format, options, source, sizes, files, tensors)
    _check_extents(manifest.extents, sizes)
    return manifest


def _entries(rows: list[Any], sizes: dict[str, int], where: str) -> list[Entry]:
    def files_of(rows: list[Any]) -> list[str]:
        names = _column(rows, "file", str)
        if unlisted := set(names) - sizes.keys():
            raise ValueError(f"file ({check_inside(min(unlisted), where)})")
        return names

    stored = _column(rows, "stored", list)
    items = list(chain.from_iterable(stored))
    numbers = (_column(items, key, int) for key in ("offset", "size", "piece_bytes", "matrices"))
    extents = map(Extent, _column(items, "name", str), files_of(items), *numbers, _digests(items, "checksum"))
    columns = [
        _column(rows, "name", str),
        files_of(rows),
        map(tuple, _column(rows, "shape", list)),
        _column(rows, "dtype", str),
        *(_column(rows, key, str, NoneType) for key in ("scheme", "reason")),
        *(_column(rows, key, float, int, NoneType) for key in ("sqnr_db", "max_abs_error")),
        _digests(rows, "source_checksum"),
        [tuple(islice(extents, len(own))) for own in stored],
    ]
    return list(map(Entry, *columns))


def _check_extents(extents: list[Extent], sizes: dict[str, int]) -> None:
    """Every byte is under exactly one checksum, so a manifest cannot pass a file by saying less about it."""
    ends, extra = dict.fromkeys(sizes, 0), 0
    for _, file, offset, size, piece_bytes, matrices, _ in sorted(extents, key=itemgetter(2, 3)):
        if not 0 < piece_bytes <= MAX_PIECE_BYTES or not 0 < matrices <= (size or 1) or size % matrices:
            raise ValueError("piece_bytes or matrices")
        ends[file] = offset + size if offset == ends[file] else -1
        extra += size and matrices * -(-size // matrices // piece_bytes) - 1
    if not ends or ends != sizes:
        raise ValueError("offset or size")
    if extra > FREE_PIECES + sum(sizes.values()) // BYTES_PER_PIECE:
        raise ValueError(f"piece_bytes or matrices (past the limit of {FREE_PIECES:,} small pieces)")


def _column(rows: list[Any], key: str, *kinds: type) -> list[Any]:
    values: list[Any] = [row.get(key) if type(row) is dict else ... for row in rows]
    if not set(map(type, values)) <= set(kinds) or (kinds == (int,) and min(values, default=0) < 0):
        raise ValueError(key)
    return values


def _field(row: dict[str, Any], key: str, *kinds: type) -> Any:
    return _column([row], key, *kinds)[0]


def _digests(rows: list[Any], key: str) -> list[int]:
    if not all(map(_DIGEST.fullmatch, texts := _column(rows, key, str))):
        raise ValueError(key)
    return [int(text, 16) for text in texts]
