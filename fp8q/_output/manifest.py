"""`fp8q-manifest.json`: what was done to each tensor, and a checksum for every byte of the output."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Annotated, Any

import msgspec
import xxhash

from fp8q._folds import Fold
from fp8q._version import VERSION

FORMAT_VERSION = 1
MAX_PIECE_BYTES = 2**32
# msgspec checks these as it reads a manifest.
Count = Annotated[int, msgspec.Meta(ge=0)]
Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]

_ENTRIES_AT_ONCE = 256
_NEXT_ROW = b",\n    "

_encode = json.JSONEncoder(allow_nan=False).encode
_encode_lines = msgspec.json.Encoder().encode_lines
_quote = json.encoder.encode_basestring_ascii


class Extent(msgspec.Struct, frozen=True, gc=False):
    """Checksummed bytes in an output file: a stored tensor, a shard's header, or a whole other file."""

    name: str
    file: str
    offset: Count
    size: Count
    piece_bytes: Annotated[int, msgspec.Meta(gt=0, le=MAX_PIECE_BYTES)]
    matrices: Annotated[int, msgspec.Meta(gt=0)]  # pieces start afresh at each of this many equal parts
    checksum: Digest

    @property
    def layout(self) -> "Extent":
        """Where the pieces are, whatever they hold."""
        return msgspec.structs.replace(self, checksum="")


class Entry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One tensor of the source. Its line in the manifest has these fields, except those left at their default."""

    name: str
    file: str
    shape: tuple[int, ...]
    dtype: str
    scheme: str | None
    reason: str | None
    method: str | None = None  # how it was made, if the manifest says
    sqnr_db: float | None
    max_abs_error: float | None
    output_error: float | None = None
    source_checksum: str  # in hexadecimal
    stored: Sequence[Extent]


class Manifest(msgspec.Struct):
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
    smoothing: list[Fold] = []  # the tensors were made from the source with these applied
    source_smoothing: list[Fold] = []  # what earlier runs had applied to the source
    version: str = VERSION  # of the fp8q that wrote it

    @property
    def extents(self) -> list[Extent]:
        return self.files + [extent for entry in self.tensors for extent in entry.stored]

    @property
    def source_digest(self) -> str:
        """A checksum of the record of the source, so that damage to it is not taken for a change of the source."""
        digest = xxhash.xxh3_64(_encode(self.options.get("source_format")).encode())
        kind = cache(lambda dtype, shape: f"{_quote(dtype)} {list(shape)}")
        for entries in self._chunks():
            rows = [f"{_quote(e.name)} {kind(e.dtype, e.shape)} {int(e.source_checksum, 16)}\n" for e in entries]
            digest.update("".join(rows).encode())
        return digest.hexdigest()

    @property
    def weights_digest(self) -> str:
        """A checksum of every stored tensor's checksum."""
        rows = [(extent.name, int(extent.checksum, 16)) for entry in self.tensors for extent in entry.stored]
        return xxhash.xxh3_64_hexdigest(json.dumps(rows).encode())

    def render(self) -> Iterator[bytes]:
        """The text, a part at a time. It has a line for each file and tensor."""
        head = {"format_version": FORMAT_VERSION, "fp8q_version": self.version, "format": self.format}
        head |= {"options": self.options, "source": self.source, "source_digest": self.source_digest}
        for_card = {"arguments": self.arguments, "source_bytes": self.source_bytes, "sqnr_db": self.sqnr_db}
        head |= {key: value for key, value in for_card.items() if value is not None}
        if self.calibration:
            head["calibration"] = self.calibration
        if self.mix:
            head["mix"] = self.mix
        yield b"{\n" + "".join(f'  "{key}": {_encode(value)},\n' for key, value in head.items()).encode()
        files = (
            {"name": e.name, "size": self.sizes[e.name], "checked_bytes": e.size, "checksum": e.checksum}
            for e in self.files
        )
        for key, folds in ((b"smoothing", self.smoothing), (b"source_smoothing", self.source_smoothing)):
            if folds:
                yield from _render_list(key, (_encode(vars(fold)).encode() for fold in folds), b",")
        yield from _render_list(b"files", (_encode(file).encode() for file in files), b",")
        yield from _render_list(b"tensors", map(_render_entries, self._chunks()), b"\n}")

    def _chunks(self) -> Iterator[list[Entry]]:
        """The tensors, a few at a time, so that their text is never held whole."""
        return (self.tensors[at : at + _ENTRIES_AT_ONCE] for at in range(0, len(self.tensors), _ENTRIES_AT_ONCE))


def _render_list(key: bytes, rows: Iterable[bytes], ending: bytes) -> Iterator[bytes]:
    yield b'  "%s": [' % key
    for number, row in enumerate(rows):
        yield _NEXT_ROW if number else b"\n    "
        yield row
    yield b"\n  ]%s\n" % ending


def _render_entries(entries: list[Entry]) -> bytes:
    """Their lines, in ASCII. msgspec is several times faster than json, but only json escapes other characters."""
    with suppress(UnicodeEncodeError):  # a file's name need not be Unicode
        if (lines := _encode_lines(entries)).isascii():
            return lines.rstrip().replace(b"\n", _NEXT_ROW)
    return _NEXT_ROW.join(json.dumps(row, separators=(",", ":")).encode() for row in msgspec.to_builtins(entries))
