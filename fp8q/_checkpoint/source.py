"""Opening a checkpoint that an output will be made from: what is refused, and what must not be published."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from fp8q._checkpoint import side_files
from fp8q._checkpoint.adapters import refuse_adapter_files, refuse_adapter_tensors
from fp8q._checkpoint.checkpoint import Checkpoint, Location, open_folder, read_checkpoint
from fp8q._checkpoint.folder import Folder, locate
from fp8q._checkpoint.inventory import CONFIG
from fp8q._errors import CheckpointError
from fp8q._text import listed

EXCLUDED = "excluded"
HOLDS_SECRET = "holds an access token or a private key"

# Tokens of Hugging Face, GitHub, OpenAI, Anthropic and AWS. A placeholder such as hf_xxxx has only one case.
SECRET_TEXT = re.compile(
    rb"(?:hf_|gh[pos]_|github_pat_|sk-)(?<![\w-]sk-)(?=[\w-]{0,32}[a-z])(?=[\w-]{0,32}[A-Z])"
    rb"(?:(?:proj|ant)-[\w-]{40}|\w{22}_\w{59}|[A-Za-z0-9]{30})"
    rb"|AKIA(?!\w{9}EXAMPLE)[A-Z2-7]{16}\b"
    rb"|PRIVATE KEY-----(?:\s|\\n)+[A-Za-z0-9+/]{20}"
)
_MOST_SCANNED_BYTES = 2**17  # scripts and settings are smaller than this, and vocabularies larger
_SECRET_FOLDERS = {".ssh", ".aws", ".gnupg", ".docker", ".kube"}
_STDOUT_AND_STDERR = (1, 2)


def open_source(location: Location, revision: str | None = None, exclude: Iterable[str] = ()) -> Checkpoint:
    """Read a checkpoint's headers, and settle which side files its output gets. `exclude` holds globs."""
    folder = open_folder(location, revision)
    matches = {glob: {name for name in folder.sizes if _matches(name, glob)} for glob in exclude}
    excluded = set().union(*matches.values())
    refuse_adapter_files(folder.label, folder.sizes.keys() - excluded)
    checkpoint = read_checkpoint(folder)
    refuse_adapter_tensors(checkpoint)
    _refuse_second_config(checkpoint)

    checkpoint.leave_behind({name: EXCLUDED for name in checkpoint.extras if name in excluded})
    checkpoint.leave_behind({name: reason for name in checkpoint.extras if (reason := _reason_on_disk(folder, name))})

    for glob, names in matches.items():
        if names.isdisjoint(checkpoint.left_behind) and not any(_matches(name, glob) for name in folder.unlisted):
            checkpoint.notices.append(f"--exclude {glob} matches no side file.")
    if secret := [name for name, reason in checkpoint.left_behind.items() if reason == HOLDS_SECRET]:
        checkpoint.notices.append(
            f"Not copied, because of an access token or a private key inside: {listed(secret, 5)}. "
            "If the model needs such a file, remove the secret from it and run again."
        )
    return checkpoint


def _matches(name: str, glob: str) -> bool:
    """A glob matches a file or any folder that it is in, by its own name or by its path in the source."""
    path = PurePosixPath(name)
    pattern = glob.removeprefix("./").rstrip("/")
    candidates = (*path.parts, path, *path.parents[:-1])
    return any(fnmatchcase(str(candidate), pattern) for candidate in candidates)


def _refuse_second_config(checkpoint: Checkpoint) -> None:
    """Raise if transformers would read another config file, whose copy would not describe the quantization."""
    others = checkpoint.config.document.get("configuration_files")
    if isinstance(others, list) and (found := [name for name in checkpoint.extras if name in others]):
        raise CheckpointError(
            f"{locate(checkpoint.folder, CONFIG)}: its configuration_files has transformers read {found[-1]} in its "
            f"place. Save that file as {CONFIG}, without that field."
        )


def _reason_on_disk(folder: Folder, name: str) -> str | None:
    """The reason to leave a local file behind despite its name, if any. Hub files are already published."""
    if folder.remote:
        return None
    path = folder.path(name)
    for descriptor in _STDOUT_AND_STDERR:
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return side_files.LOG
    if path.is_symlink():
        target = PurePosixPath(os.path.realpath(path))
        if side_files.reason_by_name(target.name) == side_files.SECRET or _SECRET_FOLDERS.intersection(target.parts):
            return side_files.SECRET
    if folder.sizes[name] <= _MOST_SCANNED_BYTES and SECRET_TEXT.search(folder.read(name, 0, _MOST_SCANNED_BYTES)):
        return HOLDS_SECRET
    return None
