"""Finding the card to start from: the one in the output, or else the source's."""

from contextlib import suppress

from fp8q._card.composition import README
from fp8q._checkpoint.folder import Folder
from fp8q._checkpoint.source import SECRET_TEXT
from fp8q._errors import CheckpointError
from fp8q._output.manifest import Manifest
from fp8q._verification.integrity import MODEL_CARDS
from fp8q._verification.source import read_source

_MOST_CARD_BYTES = 2**24


def earlier_card(folder: Folder, manifest: Manifest) -> tuple[bytes, bool]:
    """Its content, which is empty if there is none, and whether it came from the source."""
    if name := _find_card(folder.sizes):
        return _read_card(folder, name), _find_card(manifest.sizes) is not None
    with suppress(CheckpointError):  # a card needs no source
        return _card_at_source(folder, manifest), True
    return b"", True


def _card_at_source(folder: Folder, manifest: Manifest) -> bytes:
    """A local source's card, if it was deleted from the output or left behind for a secret. Otherwise nothing."""
    if "path" not in manifest.source:
        return b""
    source = read_source(folder, manifest, None)
    is_same = {weight.name for weight in source.weights} == {entry.name for entry in manifest.tensors}
    if not (is_same and (name := _find_card(source.checkpoint.folder.sizes))):
        return b""
    content = _read_card(source.checkpoint.folder, name)
    was_excluded = name not in manifest.sizes and not SECRET_TEXT.search(content)
    return b"" if was_excluded else content


def _find_card(files: dict[str, int]) -> str | None:
    cards = (name for wanted in MODEL_CARDS for name in files if name.lower() == wanted)
    return README if README in files else next(cards, None)


def _read_card(folder: Folder, name: str) -> bytes:
    if folder.sizes[name] > _MOST_CARD_BYTES:
        raise CheckpointError(f"{folder.label}: its {name} is too large to be a model card. Shorten or remove it.")
    return folder.read(name, 0, folder.sizes[name])
