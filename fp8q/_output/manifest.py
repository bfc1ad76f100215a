"""`fp8q-manifest.json`: what was done to each tensor, and a checksum for every byte of the output."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import xxhash

from fp8q._folds import Fold
from fp8q._version import VERSION

FORMAT_VERSION = 1

_encode = json.JSONEncoder(allow_nan=False).encode
_quote = json.encoder.encode_basestring_ascii


class Extent(NamedTuple):
    """Checksummed bytes in an output file: a stored tensor, a shard's header, or a whole other file."""

    name: str
    file: str
    offset: int
    size: int
    piece_bytes: int
    matrices: int  # pieces start afresh at each of this many equal parts
    checksum: int

    @property
    def layout(self) -> "Extent":
        """Where the pieces are, whatever they hold."""
        return self._replace(checksum=0)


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
    method: str | None = None  # how it was made, if the manifest says
    output_error: float | None = None


@dataclass
class Manifest:
    format: str | None  # None for dequantized weights
    options: dict[str, Any]
    source: dict[str, str]
    sizes: dict[str, int]  # of every file but the manifest
    files: list[Extent]  # of each file, whatever is not a tensor
    tensors: list[Entry]
    calibration: dict[str, Any] | None = None
    mix: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = None  # the options as `quantize` was given them, without local paths
    sqnr_db: float | None = None  # of all the quantized weights
    source_bytes: int | None = None  # of its safetensors files
    smoothing: list[Fold] = field(default_factory=list)  # the tensors were made from the source with these applied
    source_smoothing: list[Fold] = field(default_factory=list)  # what earlier runs had applied to the source
    version: str = VERSION  # of the fp8q that wrote it

    @property
    def extents(self) -> list[Extent]:
        return self.files + [extent for entry in self.tensors for extent in entry.stored]

    @property
    def source_digest(self) -> str:
        """A checksum of the record of the source, so that damage to it is not taken for a change of the source."""
        digest = xxhash.xxh3_64(_encode(self.options.get("source_format")).encode())
        for entry in self.tensors:
            row = f"{_quote(entry.name)} {_quote(entry.dtype)} {list(entry.shape)} {entry.source_checksum}\n"
            digest.update(row.encode())
        return digest.hexdigest()

    @property
    def weights_digest(self) -> str:
        """A checksum of every stored tensor's checksum."""
        rows = [(extent.name, extent.checksum) for entry in self.tensors for extent in entry.stored]
        return xxhash.xxh3_64_hexdigest(json.dumps(rows).encode())

    def render(self) -> Iterator[str]:
        """The text, a line at a time: one for each file and tensor."""
        head = {"format_version": FORMAT_VERSION, "fp8q_version": self.version, "format": self.format}
        head |= {"options": self.options, "source": self.source, "source_digest": self.source_digest}
        for_card = {"arguments": self.arguments, "source_bytes": self.source_bytes, "sqnr_db": self.sqnr_db}
        head |= {key: value for key, value in for_card.items() if value is not None}
        if self.calibration:
            head["calibration"] = self.calibration
        if self.mix:
            head["mix"] = self.mix
        yield "{\n" + "".join(f'  "{key}": {_encode(value)},\n' for key, value in head.items())
        files = (
            {"name": e.name, "size": self.sizes[e.name], "checked_bytes": e.size, "checksum": f"{e.checksum:016x}"}
            for e in self.files
        )
        for key, folds in (("smoothing", self.smoothing), ("source_smoothing", self.source_smoothing)):
            if folds:
                yield from _render_list(key, (_encode(vars(fold)) for fold in folds), ",")
        yield from _render_list("files", map(_encode, files), ",")
        yield from _render_list("tensors", map(_render_entry, self.tensors), "\n}")


def _render_list(key: str, rows: Iterable[str], ending: str) -> Iterator[str]:
    yield f'  "{key}": ['
    yield from (f"{',' if number else ''}\n    {row}" for number, row in enumerate(rows))
    yield f"\n  ]{ending}\n"


def _render_entry(entry: Entry) -> str:
    """One tensor's line. It is built by hand, since encoding a dict takes longer than quantizing a small tensor."""
    extents = [
        f'{{"name": {_quote(name)}, "file": {_quote(file)}, "offset": {offset}, "size": {size}, '
        f'"piece_bytes": {piece_bytes}, "matrices": {matrices}, "checksum": "{checksum:016x}"}}'
        for name, file, offset, size, piece_bytes, matrices, checksum in entry.stored
    ]
    kind = _render_kind(entry.file, entry.shape, entry.dtype, entry.scheme, entry.reason, entry.method)
    sqnr_db = "null" if entry.sqnr_db is None else entry.sqnr_db
    max_abs_error = "null" if entry.max_abs_error is None else entry.max_abs_error
    effect = "" if entry.output_error is None else f'"output_error": {entry.output_error}, '
    return (
        f'{{"name": {_quote(entry.name)}, {kind}, "sqnr_db": {sqnr_db}, "max_abs_error": {max_abs_error}, {effect}'
        f'"source_checksum": "{entry.source_checksum:016x}", "stored": [{", ".join(extents)}]}}'
    )


@lru_cache(maxsize=1024)
def _render_kind(
    file: str, shape: tuple[int, ...], dtype: str, scheme: str | None, reason: str | None, method: str | None
) -> str:
    """The fields that many tensors have in common."""
    fields = {"file": file, "shape": shape, "dtype": dtype, "scheme": scheme, "reason": reason}
    if method:
        fields["method"] = method
    return _encode(fields)[1:-1]
