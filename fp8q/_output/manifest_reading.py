"""Reading a stranger's manifest. Rows are checked a column at a time, which keeps a large model's quick."""

import os
import re
from collections.abc import Iterable
from itertools import chain, islice
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple, NoReturn

from fp8q._checkpoint import json_text
from fp8q._checkpoint.checkpoint import read_document
from fp8q._checkpoint.folder import MANIFEST, Folder, check_inside, locate
from fp8q._errors import CheckpointError
from fp8q._output.checksum import BYTES_PER_PIECE, FREE_PIECES, PIECE_BYTES
from fp8q._output.manifest import FORMAT_VERSION, Entry, Extent, Manifest

MAX_PIECE_BYTES = 2**32

_DIGEST = re.compile("[0-9a-f]{16}")
_WAY_ON = "Fetch it again, or remove it and verify with --source."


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
        raise CheckpointError(f"{where}: its field {error} is missing or wrong. {_WAY_ON}") from None


class _Table(NamedTuple):
    """Raises ValueError with the field that is missing or wrong."""

    name: str  # of a row, for errors. The manifest's own fields need none.
    rows: list[Any]

    def column(self, key: str, *kinds: type) -> list[Any]:
        values: list[Any] = [row.get(key) if type(row) is dict else ... for row in self.rows]
        if not set(map(type, values)) <= set(kinds):
            self._blame(key, (type(value) in kinds for value in values))
        if kinds == (int,) and min(values, default=0) < 0:
            self._blame(key, (value >= 0 for value in values))
        return values

    def digests(self, key: str) -> list[int]:
        if not all(map(_DIGEST.fullmatch, texts := self.column(key, str))):
            self._blame(key, map(_DIGEST.fullmatch, texts))
        return [int(text, 16) for text in texts]

    def _blame(self, key: str, verdicts: Iterable[object]) -> NoReturn:
        number = next(number for number, sound in enumerate(verdicts, 1) if not sound)
        raise ValueError(f"{key} of {self.name} number {number}" if self.name else key)


def _field(row: dict[str, Any], key: str, *kinds: type) -> Any:
    return _Table("", [row]).column(key, *kinds)[0]


def _parse(document: dict[str, Any], where: str) -> Manifest:
    table = _Table("file", _field(document, "files", list))
    names = [check_inside(name, where) for name in table.column("name", str)]
    sizes = dict(zip(names, table.column("size", int), strict=True))
    checked = zip(names, table.column("checked_bytes", int), table.digests("checksum"), strict=True)
    files = [Extent(name, name, 0, size, PIECE_BYTES, 1, checksum) for name, size, checksum in checked]
    tensors = _entries(_Table("tensor", _field(document, "tensors", list)), sizes, where)
    source = _field(document, "source", dict)
    if os.path.isabs(path := str(source.get("path"))):
        check_inside(path, where)
    if set(source) not in ({"path"}, {"hub_id", "commit"}) or not all(_field(source, k, str) for k in source):
        raise ValueError("source")
    format, options = _field(document, "format", str, NoneType), _field(document, "options", dict)
    manifest = Manifest(format, options, source, sizes, files, tensors)
    _check_extents(manifest.extents, sizes, where)
    return manifest


def _entries(tensors: _Table, sizes: dict[str, int], where: str) -> list[Entry]:
    def files_of(table: _Table) -> list[str]:
        names = table.column("file", str)
        if unlisted := set(names) - sizes.keys():
            raise ValueError(f"file ({check_inside(min(unlisted), where)})")
        return names

    lists = tensors.column("stored", list)
    stored = _Table("stored tensor", list(chain.from_iterable(lists)))
    numbers = (stored.column(key, int) for key in ("offset", "size", "piece_bytes", "matrices"))
    extents = map(Extent, stored.column("name", str), files_of(stored), *numbers, stored.digests("checksum"))
    columns = [
        tensors.column("name", str),
        files_of(tensors),
        map(tuple, tensors.column("shape", list)),
        tensors.column("dtype", str),
        *(tensors.column(key, str, NoneType) for key in ("scheme", "reason")),
        *(tensors.column(key, float, int, NoneType) for key in ("sqnr_db", "max_abs_error")),
        tensors.digests("source_checksum"),
        [tuple(islice(extents, len(own))) for own in lists],
    ]
    return list(map(Entry, *columns))


def _check_extents(extents: list[Extent], sizes: dict[str, int], where: str) -> None:
    """Every byte is under exactly one checksum, so a manifest cannot pass a file by saying less about it."""
    ends, extra = dict.fromkeys(sizes, 0), 0
    for name, file, offset, size, piece_bytes, matrices, _ in sorted(extents, key=attrgetter("offset", "size")):
        if not 0 < piece_bytes <= MAX_PIECE_BYTES or not 0 < matrices <= (size or 1) or size % matrices:
            raise ValueError(f"piece_bytes or matrices of {name}")
        ends[file] = offset + size if offset == ends[file] else -1
        extra += size and matrices * -(-size // matrices // piece_bytes) - 1
    if not ends or ends != sizes:
        raise ValueError("offset or size")
    if extra > FREE_PIECES + sum(sizes.values()) // BYTES_PER_PIECE:
        raise CheckpointError(
            f"{where}: its checksums are cut into pieces past the limit of {FREE_PIECES:,} small ones. {_WAY_ON}"
        )
