"""Whether a folder may be replaced by an output, and what would be lost with it."""

import os
from collections.abc import Iterable
from pathlib import Path

from fp8q._checkpoint.folder import MANIFEST, OWN_FILES, LocalFolder
from fp8q._errors import CheckpointError, OutputError
from fp8q._output.checksum import PIECE_BYTES, checksum
from fp8q._text import listed

STAGING_SUFFIX = ".fp8q-staging"
GIT_FILES = (".git", ".gitattributes", ".gitignore", ".gitmodules", ".github")

_SPARED = (*GIT_FILES, STAGING_SUFFIX, "lost+found")
_MANIFEST_OPENING = b'{\n  "format_version": 1,\n  "fp8q_version"'


def entries(folder: Path) -> list[str]:
    """The names in a folder that replacing it would remove."""
    try:
        return [name for name in os.listdir(folder) if name not in _SPARED]
    except (FileNotFoundError, NotADirectoryError):
        return []


def check_apart(output: Path, sources: Iterable[Path]) -> None:
    """Refuse an output whose replacement would take any of the source with it, by whatever link or mount."""
    target = _identity(output)
    if target is None:
        return
    paths = [path for source in sources for path in (source, Path(os.path.realpath(source)))]
    places = {place for path in paths for place in (path, *path.parents)}
    if target in map(_identity, places):
        raise OutputError(f"{output} is the source, or contains it: writing there would destroy it. Choose another -o.")


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def check_replaceable(output: Path, overwrite: bool) -> None:
    if os.path.lexists(output) and not output.is_dir():
        raise OutputError(f"{output} exists and is not a folder. Choose another -o; --overwrite replaces no file.")
    if not entries(output):
        return
    if not _is_output(output):
        raise OutputError(
            f"{output} is not empty, and is not an fp8q output, the only kind of folder that --overwrite replaces. "
            "Choose another -o, or empty it yourself."
        )
    if not overwrite:
        raise OutputError(
            f"{output} already holds an fp8q output. Pass --overwrite to replace it, or choose another -o."
        )


def _is_output(folder: Path) -> bool:
    if not (folder / MANIFEST).is_file():
        return False
    with open(folder / MANIFEST, "rb") as file:
        opening = file.read(2**24)
    # A power cut or a failed copy leaves a manifest empty, zeroed or cut short.
    cut_short = _MANIFEST_OPENING.startswith(opening.strip(b"\0\n")) and any(folder.glob("*.safetensors"))
    return b'"fp8q_version"' in opening or cut_short


def about_losses(output: Path) -> list[str]:
    """A notice of the files that someone has added to an earlier output or edited in it, if there are any."""
    if not entries(output):
        return []
    from fp8q._output.manifest_reading import read_manifest  # only --overwrite reads a manifest

    folder = LocalFolder(output)
    try:
        manifest = read_manifest(folder)
        small = (file for file in manifest.files if folder.sizes.get(file.name) == file.size <= PIECE_BYTES)
        edited = [file.name for file in small if checksum(folder.read(file.name, 0, file.size)) != file.checksum]
    except CheckpointError:
        return []
    sizes = {name: size for name, size in folder.sizes.items() if name not in OWN_FILES}
    edited += [name for name, size in sizes.items() if manifest.sizes.get(name) != size]
    lost = sorted(name for name in (*edited, *folder.unlisted) if name.partition("/")[0] not in _SPARED)
    return [f"--overwrite also removes what was added to {output} or edited in it: {listed(lost, 5)}."] if lost else []
