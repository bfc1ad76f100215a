"""The safetensors header, read as strictly as the library reads it, and written for a plan."""

import json
import re
from collections import Counter
from functools import lru_cache
from math import isfinite, prod
from operator import attrgetter
from typing import Any

import msgspec

from fp8q._checkpoint import json_text
from fp8q._checkpoint.folder import Folder, locate
from fp8q._errors import CheckpointError

_DTYPES_BY_BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "I16 U16 F16 BF16",
    32: "I32 U32 F32",
    64: "I64 U64 F64 C64",
}
DTYPE_BITS = {dtype: bits for bits, dtypes in _DTYPES_BY_BITS.items() for dtype in dtypes.split()}
MAX_RANK = 32

_METADATA = "__metadata__"
_NEGATIVE = re.compile(rb"-\d")
_LFS_POINTER = b"version https://git-lfs"
_AGAIN = "Download or copy this shard again."


class Tensor(msgspec.Struct, gc=False):
    """A tensor in a file. One that is only planned gets its place from `lay_out`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str = ""
    offset: int = 0  # from the start of the file
    size: int = -1  # follows from the dtype and shape; a caller that makes many like tensors passes it, to save time

    def __post_init__(self) -> None:
        if self.size < 0:
            self.size = prod(self.shape) * DTYPE_BITS[self.dtype] // 8

    def with_dtype(self, dtype: str) -> "Tensor":
        return Tensor(self.name, dtype, self.shape, self.file, self.offset)


class Shard(msgspec.Struct):
    name: str
    tensors: list[Tensor]  # in file order
    size: int
    metadata: dict[str, str] = {}
    header: bytes = b""  # kept only for a shard that is to be written


class _Entry(msgspec.Struct, gc=False):
    """What a header says of one tensor."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_Header = tuple[dict[str, str], dict[str, _Entry]]  # the metadata, and the tensors by name


def read_shard(folder: Folder, name: str) -> Shard:
    where, size = locate(folder, name), folder.sizes[name]
    raw = _read_header(folder, name, where)
    json_text.check_density(raw, f"{where}: the header")
    metadata, entries = _parse_usual(raw) or _parse_any(raw, where)
    end = 8 + len(raw)
    tensors = [_tensor(key, entry, name, end, where) for key, entry in entries.items()]
    tensors.sort(key=attrgetter("offset", "size", "name"))
    for tensor in tensors:
        if tensor.offset != end:
            fault = "overlaps the tensor before it" if tensor.offset < end else "is out of range, or follows a gap"
            raise CheckpointError(f"{where}: tensor {tensor.name} {fault}. {_AGAIN}")
        end += tensor.size
        if end > size:
            raise CheckpointError(
                f"{where}: cut short at {size:,} of the {tensors[-1].offset + tensors[-1].size:,} bytes that its "
                f"header describes, so tensor {tensor.name} is out of range. {_AGAIN}"
            )
    if end < size:
        raise CheckpointError(f"{where}: {size - end:,} bytes follow the last tensor. {_AGAIN}")
    return Shard(name, tensors, size, metadata)


def _read_header(folder: Folder, name: str, where: str) -> bytes:
    opening = folder.read(name, 0, len(_LFS_POINTER))
    if opening == _LFS_POINTER:
        raise CheckpointError(f"{where}: a Git LFS pointer, not the weights. Run `git lfs pull` in that folder.")
    length = int.from_bytes(opening[:8], "little")
    json_text.check_size(length, json_text.MAX_HEADER_BYTES, f"{where}: the safetensors header")
    if 8 + length > folder.sizes[name]:
        raise CheckpointError(f"{where}: cut short inside its header, at {folder.sizes[name]:,} bytes. {_AGAIN}")
    return folder.read(name, 8, length)


def _parse_usual(raw: bytes) -> _Header | None:
    """Parse a header quickly. None if it is damaged, or may have a repeated key, an unknown field or a sign."""
    decode_entry = msgspec.json.Decoder(_Entry).decode
    try:
        texts = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
        keys = len(texts)
        metadata = msgspec.json.decode(texts.pop(_METADATA, b"{}"), type=dict[str, str])
        entries = {name: decode_entry(text) for name, text in texts.items()}
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    # Each key has a colon, so where the counts agree no key was dropped.
    keys += len(metadata) + len(entries) * len(_Entry.__struct_fields__)
    return (metadata, entries) if raw.count(b":") == keys and not _NEGATIVE.search(raw) else None


def _parse_any(raw: bytes, where: str) -> _Header:
    """Parse any header that the safetensors library reads, and say what is wrong with any other."""
    document = _parse_json(raw, where)
    try:
        metadata = msgspec.convert(document.pop(_METADATA, None), dict[str, str] | None)
    except msgspec.ValidationError:
        raise CheckpointError(f"{where}: the header's metadata is not a table of strings. {_AGAIN}") from None
    entries = {}
    for name, fields in document.items():
        try:
            entries[name] = msgspec.convert(fields, _Entry)
        except msgspec.ValidationError:
            raise _invalid(name, where) from None
        if len(fields) > len(_Entry.__struct_fields__):  # unknown fields are ignored, as the library ignores them
            json_text.check_depth(fields, where)
    return metadata or {}, entries


def _parse_json(raw: bytes, where: str) -> dict[str, Any]:
    """Parse a header's JSON, refusing what Python's parser accepts and the safetensors library does not."""

    def finite(number: str) -> float:
        if not isfinite(value := float(number)):
            raise ValueError(f"{number[:24]} is not a finite number")
        return value

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(table := dict(pairs)) < len(pairs):
            twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise CheckpointError(f"{where}: {twice} appears twice in the header. {_AGAIN}")
        return table

    hooks: dict[str, Any] = {"parse_float": finite, "parse_constant": finite}
    if _NEGATIVE.search(raw):
        # As a float, a negative number or -0 fails the check on sizes, yet may stand in an unknown field.
        hooks["parse_int"] = lambda digits: finite(digits) if digits[0] == "-" else int(digits)
    try:
        entries = json_text.parse(raw.decode(), f"{where}: the header", object_pairs_hook=unique, **hooks)
        if b"\\u" in raw:
            json.dumps(entries, ensure_ascii=False).encode()  # fails on half a surrogate pair
    except (UnicodeError, RecursionError):
        raise CheckpointError(f"{where}: the header is not UTF-8 JSON. {_AGAIN}") from None
    return entries


def _tensor(name: str, entry: _Entry, file: str, start: int, where: str) -> Tensor:
    if (kind := _kind(entry.dtype, entry.shape)) is None:
        raise _invalid(name, where)
    dtype, shape, weights = kind
    first, last = entry.data_offsets
    if dtype not in DTYPE_BITS:
        raise CheckpointError(f"{where}: tensor {name} has the unknown dtype {dtype[:24]}. {_AGAIN}")
    if weights * DTYPE_BITS[dtype] != 8 * (last - first):
        raise CheckpointError(
            f"{where}: tensor {name} takes {last - first:,} bytes, which does not fit {dtype} {list(shape)}. {_AGAIN}"
        )
    return Tensor(name, dtype, shape, file, start + first, last - first)


@lru_cache(maxsize=1024)
def _kind(dtype: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...], int] | None:
    """The dtype, shape and count, if the shape is possible. Like tensors share the check, and its result's memory."""
    possible = len(shape) <= MAX_RANK and prod(filter(None, shape)) < 2**57
    return (dtype, shape, prod(shape)) if possible else None


def _invalid(name: str, where: str) -> CheckpointError:
    return CheckpointError(f"{where}: tensor {name} lacks a valid dtype, shape or offsets. {_AGAIN}")


def lay_out(name: str, tensors: list[Tensor], metadata: dict[str, str]) -> Shard:
    """Give each tensor its place in a new shard. No gaps are allowed, so larger types go first to stay aligned."""
    tensors = sorted(tensors, key=lambda tensor: -DTYPE_BITS[tensor.dtype])
    entries: dict[str, object] = {_METADATA: dict(sorted(metadata.items()))} if metadata else {}
    end = 0
    for tensor in tensors:
        tensor.file, tensor.offset = name, end
        end += tensor.size
        entries[tensor.name] = _Entry(tensor.dtype, tensor.shape, (tensor.offset, end))
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    start = len(header)
    for tensor in tensors:
        tensor.offset += start
    return Shard(name, tensors, start + end, metadata, header)
