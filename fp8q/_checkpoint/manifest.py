"""`fp8q-manifest.json`: what was done to each tensor, and a checksum for every byte of the output."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fp8q._checkpoint import json_text
from fp8q._checkpoint.checkpoint import read_document
from fp8q._checkpoint.checksum import PIECE_BYTES
from fp8q._checkpoint.folder import MANIFEST, Folder, check_inside, locate
from fp8q._errors import CheckpointError
from fp8q._version import VERSION

FORMAT_VERSION = 1
MAX_PIECE_BYTES = 2**32
# Each piece costs time and memory to check, however small it is.
FREE_PIECES, BYTES_PER_PIECE = 100_000, 2**16


class Extent(NamedTuple):
    """Checksummed bytes in an output file: a stored tensor, a shard's header, or a whole other file."""

    name: str
    file: str
    offset: int
    size: int
    piece_bytes: int
    matrices: int  # pieces start afresh at each of this many equal parts
    checksum: int


class Entry(NamedTuple):
    """One tensor of the source."""

    name: str
    file: str
    shape: tuple[int, ...]
    dtype: str
    scheme: str | None
    reason: str | None
    sqnr_db: float | None
    max_abs_error: float | None
    source_checksum: int
    stored: Sequence[Extent]


@dataclass
class Manifest:
    format: str | None  # None for dequantized weights
    options: dict[str, Any]
    source: dict[str, str]
    sizes: dict[str, int]  # of every file but the manifest
    files: list[Extent]  # of each file, whatever is not a tensor
    tensors: list[Entry]

    @property
    def extents(self) -> list[Extent]:
        return self.files + [extent for entry in self.tensors for extent in entry.stored]

    def render(self) -> bytes:
        """One line for each file and tensor, which reads well and takes json's fast path."""
        head = {"format_version": FORMAT_VERSION, "fp8q_version": VERSION, "format": self.format}
        head |= {"options": self.options, "source": self.source}
        files = [
            {"name": e.name, "size": self.sizes[e.name], "checked_bytes": e.size, "checksum": f"{e.checksum:016x}"}
            for e in self.files
        ]
        encode = json.JSONEncoder(allow_nan=False).encode
        fields = [f"  {encode(key)}: {encode(value)}" for key, value in head.items()]
        for key, rows in (("files", files), ("tensors", map(_render_entry, self.tensors))):
            fields.append(f'  "{key}": [\n    ' + ",\n    ".join(map(encode, rows)) + "\n  ]")
        return ("{\n" + ",\n".join(fields) + "\n}\n").encode()


def _render_entry(entry: Entry) -> dict[str, Any]:
    stored = [extent._asdict() | {"checksum": f"{extent.checksum:016x}"} for extent in entry.stored]
    return entry._asdict() | {"source_checksum": f"{entry.source_checksum:016x}", "stored": stored}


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
    sizes, files = {}, []
    for row in _field(document, "files", list):
        name = check_inside(_field(row, "name", str), where)
        sizes[name] = _field(row, "size", int)
        files.append(Extent(name, name, 0, _field(row, "checked_bytes", int), PIECE_BYTES, 1, _digest(row, "checksum")))
    tensors = [_parse_entry(row, sizes, where) for row in _field(document, "tensors", list)]
    source = _field(document, "source", dict)
    if os.path.isabs(path := str(source.get("path"))):
        check_inside(path, where)
    if set(source) not in ({"path"}, {"hub_id", "commit"}) or not all(_field(source, k, str) for k in source):
        raise ValueError("source")
    format, options = _field(document, "format", str, type(None)), _field(document, "options", dict)
    manifest = Manifest(format, options, source, sizes, files, tensors)
    _check_coverage(manifest)
    extra = sum(e.matrices * -(-e.size // e.matrices // e.piece_bytes) - 1 for e in manifest.extents if e.size)
    if extra > FREE_PIECES + sum(sizes.values()) // BYTES_PER_PIECE:
        raise ValueError(f"piece_bytes or matrices (past the limit of {FREE_PIECES:,} small pieces)")
    return manifest


def _parse_entry(row: Any, sizes: dict[str, int], where: str) -> Entry:
    def file_of(row: Any) -> str:
        if (file := _field(row, "file", str)) not in sizes:
            raise ValueError(f"file ({check_inside(file, where)})")
        return file

    stored = []
    for item in _field(row, "stored", list):
        offset, size, piece, matrices = (_field(item, k, int) for k in ("offset", "size", "piece_bytes", "matrices"))
        if not 0 < piece <= MAX_PIECE_BYTES or not 0 < matrices <= max(size, 1) or size % matrices:
            raise ValueError("piece_bytes or matrices")
        name = _field(item, "name", str)
        stored.append(Extent(name, file_of(item), offset, size, piece, matrices, _digest(item, "checksum")))
    return Entry(
        name=_field(row, "name", str),
        file=file_of(row),
        shape=tuple(_field(row, "shape", list)),
        dtype=_field(row, "dtype", str),
        scheme=_field(row, "scheme", str, type(None)),
        reason=_field(row, "reason", str, type(None)),
        sqnr_db=_field(row, "sqnr_db", float, int, type(None)),
        max_abs_error=_field(row, "max_abs_error", float, int, type(None)),
        source_checksum=_digest(row, "source_checksum"),
        stored=stored,
    )


def _check_coverage(manifest: Manifest) -> None:
    """Every byte is under exactly one checksum, so a manifest cannot pass a file by saying less about it."""
    ends = dict.fromkeys(manifest.sizes, 0)
    for file, offset, size in sorted(extent[1:4] for extent in manifest.extents):
        ends[file] = offset + size if offset == ends[file] else -1
    if not ends or ends != manifest.sizes:
        raise ValueError("offset or size")


def _field(row: Any, key: str, *kinds: type) -> Any:
    value = row.get(key) if type(row) is dict else ...
    if type(value) not in kinds or (kinds == (int,) and value < 0):  # type: ignore[operator]
        raise ValueError(key)
    return value


def _digest(row: Any, key: str) -> int:
    if not re.fullmatch("[0-9a-f]{16}", text := _field(row, key, str)):
        raise ValueError(key)
    return int(text, 16)
