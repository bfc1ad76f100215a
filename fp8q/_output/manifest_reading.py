"""Reading a manifest that anyone may have written. msgspec checks its types, and this module what they mean.

A field is added with a default, so that older manifests still open. Fields that are not named here are ignored.
"""

import os
from functools import cache
from operator import attrgetter
from typing import Annotated, Any

import msgspec

from fp8q._checkpoint import json_text
from fp8q._checkpoint.folder import MANIFEST, Folder, check_inside, locate
from fp8q._errors import CheckpointError
from fp8q._folds import Fold
from fp8q._output.checksum import BYTES_PER_PIECE, FREE_PIECES, PIECE_BYTES
from fp8q._output.manifest import FORMAT_VERSION, Count, Digest, Entry, Extent, Manifest

_REMEDY = "Fetch it again, or remove it and verify with --source."

_Text = Annotated[str, msgspec.Meta(min_length=1)]


class _File(msgspec.Struct, gc=False):
    name: str
    size: Count
    checked_bytes: Count
    checksum: Digest


class _Tensor(msgspec.Struct, gc=False):
    name: str
    file: str
    shape: tuple[Count, ...]
    dtype: str
    source_checksum: Digest
    stored: tuple[Extent, ...]
    scheme: str | None = None
    reason: str | None = None
    sqnr_db: float | None = None
    max_abs_error: float | None = None
    method: str | None = None
    output_error: float | None = None


class _Document(msgspec.Struct):
    format_version: Annotated[int, msgspec.Meta(ge=1)]
    options: dict[str, Any]
    source: dict[str, _Text]
    files: list[_File]
    tensors: list[_Tensor]
    format: str | None = None
    source_digest: Digest | None = None
    calibration: dict[str, Any] | None = None
    mix: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = None
    sqnr_db: float | None = None
    source_bytes: Count | None = None
    smoothing: list[Fold] = []
    source_smoothing: list[Fold] = []
    fp8q_version: str = ""


def read_manifest(folder: Folder) -> Manifest:
    where = locate(folder, MANIFEST)
    size = folder.sizes[MANIFEST]
    if not size:
        raise _damaged(where, "it is empty")
    json_text.check_size(size, json_text.MAX_MANIFEST_BYTES, where)
    fields = json_text.parse(folder.read(MANIFEST, 0, size), where)
    version = fields.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise CheckpointError(f"{where}: format version {version} is newer than this fp8q reads. Upgrade fp8q.")
    try:
        document = msgspec.convert(fields, _Document)
        _respell_paths(document, folder)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _damaged(where, str(error)) from None
    of_any_shape = [document.options, document.calibration, document.arguments, document.mix]
    json_text.check_depth(of_any_shape, where)
    manifest = Manifest(
        format=document.format,
        options=document.options,
        source=document.source,
        sizes={file.name: file.size for file in document.files},
        files=list(map(_file_extent, document.files)),
        tensors=list(map(_entry, document.tensors)),
        calibration=document.calibration,
        mix=document.mix,
        arguments=document.arguments,
        sqnr_db=document.sqnr_db,
        source_bytes=document.source_bytes,
        smoothing=document.smoothing,
        source_smoothing=document.source_smoothing,
        version=document.fp8q_version,
    )
    extents = manifest.extents
    _check_paths(manifest, extents, where)
    _check_extents(extents, manifest.sizes, where)
    _check_folds(manifest, where)
    if document.source_digest and document.source_digest != manifest.source_digest:
        raise _damaged(where, "its record of the source's tensors does not match its source_digest")
    return manifest


def recorded_smoothing(folder: Folder) -> list[Fold]:
    """Every fold that a checkpoint's manifest says it has been through. There are none without a sound manifest."""
    if MANIFEST not in folder.sizes:
        return []
    try:
        manifest = read_manifest(folder)
    except CheckpointError:
        return []
    return manifest.source_smoothing + manifest.smoothing


def _respell_paths(document: _Document, folder: Folder) -> None:
    """Python spells a name that is not ASCII by the locale, which may differ from the one that wrote the manifest."""

    @cache
    def respell(path: str) -> str:
        raw = path.encode(errors="surrogateescape")
        return raw.decode(errors="surrogateescape") if folder.remote else os.fsdecode(raw)

    document.source = {key: respell(value) for key, value in document.source.items()}
    for file in document.files:
        file.name = respell(file.name)
    for tensor in document.tensors:
        tensor.file = respell(tensor.file)
        tensor.stored = tuple(msgspec.structs.replace(each, file=respell(each.file)) for each in tensor.stored)


def _damaged(where: str, cause: str) -> CheckpointError:
    return CheckpointError(f"{where}: the manifest is damaged: {cause}. {_REMEDY}")


def _file_extent(file: _File) -> Extent:
    return Extent(file.name, file.name, 0, file.checked_bytes, PIECE_BYTES, 1, file.checksum)


def _entry(row: _Tensor) -> Entry:
    return Entry(
        name=row.name,
        file=row.file,
        shape=row.shape,
        dtype=row.dtype,
        scheme=row.scheme,
        reason=row.reason,
        sqnr_db=row.sqnr_db,
        max_abs_error=row.max_abs_error,
        source_checksum=row.source_checksum,
        stored=row.stored,
        method=row.method,
        output_error=row.output_error,
    )


def _check_paths(manifest: Manifest, extents: list[Extent], where: str) -> None:
    """Raise unless every file is inside the folder, and the source's path is relative."""
    named = {extent.file for extent in extents} | {entry.file for entry in manifest.tensors}
    for name in sorted(named):
        check_inside(name, where)
    if unlisted := named - manifest.sizes.keys():
        raise _damaged(where, f"it puts a tensor in {min(unlisted)}, which is not among its files")
    if os.path.isabs(path := manifest.source.get("path", "")):
        check_inside(path, where)
    if set(manifest.source) not in ({"path"}, {"hub_id", "commit"}):
        raise _damaged(where, "its source is neither a path nor a Hub id with a commit")


def _check_folds(manifest: Manifest, where: str) -> None:
    shapes = {entry.name: entry.shape for entry in manifest.tensors} if manifest.smoothing else {}
    if not all(fold.fits(shapes) for fold in manifest.smoothing):
        raise _damaged(where, "its record of smoothing does not fit its tensors")


def _check_extents(extents: list[Extent], sizes: dict[str, int], where: str) -> None:
    """Raise unless exactly one checksum covers each byte, so that a manifest cannot leave bytes unchecked."""
    ends = dict.fromkeys(sizes, 0)
    extra_pieces = 0  # beyond one for each extent
    for extent in sorted(extents, key=attrgetter("offset", "size")):
        name, file, offset, size, piece_bytes, matrices, _ = msgspec.structs.astuple(extent)
        if matrices > max(size, 1) or size % matrices:
            raise _damaged(where, f"{name} cannot be cut into {matrices:,} equal matrices")
        if offset != ends[file]:
            raise _damaged(where, f"the offset or size of {name} leaves a gap or an overlap in {file}")
        ends[file] += size
        if size:
            pieces_each = -(-size // matrices // piece_bytes)
            extra_pieces += matrices * pieces_each - 1
    if not ends or ends != sizes:
        raise _damaged(where, "an offset or size leaves bytes without a checksum")
    if extra_pieces > FREE_PIECES + sum(sizes.values()) // BYTES_PER_PIECE:
        raise CheckpointError(
            f"{where}: its checksums are cut into pieces past the limit of {FREE_PIECES:,} small ones. {_REMEDY}"
        )
