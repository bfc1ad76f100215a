"""From the card that an output has, which is at first its source's, to the one that it should have."""

import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from fp8q._card import blocks
from fp8q._card.document import Document, decode, parse
from fp8q._card.privacy import without_paths, without_secrets
from fp8q._card.sections import source_heading
from fp8q._output.manifest import Manifest

README = "README.md"

_IN_HUB_CACHE = re.compile(r"(?:^|/)models--(?P<repo>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})(?P<inside>/.+)?$")


def is_repo_id(name: Any) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return isinstance(name, str)


def recorded_source(manifest: Manifest) -> tuple[str | None, str | None]:
    """The source's Hub id and commit, if it came from the Hub or lay in the Hub's cache."""
    if cached := _IN_HUB_CACHE.search(manifest.source.get("path", "")):
        return cached["repo"].replace("--", "/") + (cached["inside"] or ""), cached["commit"]
    return manifest.source.get("hub_id"), manifest.source.get("commit")


class Draft:
    """Construct it, call `set_base_model`, and then `finish`."""

    def __init__(self, content: bytes, output: Path, manifest: Manifest, from_source: bool) -> None:
        """`from_source` is False for a card that the user began in the output."""
        self._manifest = manifest
        text, self.notices = decode(content)
        self._line_end = "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"
        self._document = parse(self._without_secrets(text))
        described = blocks.described_weights(self._document.text)
        self._has_blocks = bool(described)
        # Until fp8q has written it for these weights, the card speaks of the source.
        self._inherited = from_source and manifest.weights_digest not in described
        self.notices += self._document.notices
        if self._inherited and not recorded_source(manifest)[0]:  # a card from the Hub is published already
            self._remove_paths(text, os.path.normpath(output / manifest.source["path"]))
        self._parents = list(filter(is_repo_id, _names(self._document, "base_model")))

    @property
    def license(self) -> str | None:
        named = self._document.metadata.get("license")
        return ", ".join(map(str, named if isinstance(named, list) else [named])) if named else None

    def set_base_model(self, given: str | None) -> str | None:
        """Returns the one that the card now names. A source's own `base_model` is not this model's, but its parent."""
        metadata = self._document.metadata
        hub_id = recorded_source(self._manifest)[0]
        recorded = hub_id and "/".join(hub_id.split("/")[:2])
        chosen = [] if self._inherited else _names(self._document, "base_model")
        if given or not chosen:
            chosen = [name for name in (given, recorded) if is_repo_id(name)][:1]
            if chosen:
                metadata["base_model"] = chosen[0]
            else:
                metadata.pop("base_model", None)
        if self._inherited or "base_model_relation" not in metadata:
            metadata["base_model_relation"] = "quantized"
        if not chosen:
            self.notices.append(
                "The source is a local folder or file, so the card has no base_model. If the source is on the Hub, "
                "name it with --base-model ORG/NAME."
            )
        return next(filter(is_repo_id, chosen), None)

    def finish(self, sections: dict[str, str]) -> bytes:
        document, weights = self._document, self._manifest.weights_digest
        sections = {name: without_secrets(text) for name, text in sections.items()}
        if self._has_blocks:
            document.text, notices = blocks.refresh(document.text, sections, weights)
            self.notices += notices
        else:
            text = document.text.lstrip("\n") if document.text.strip() else ""
            if self._inherited and (text or self._parents):
                text = "\n".join(filter(None, [source_heading(self._parents), text]))
            document.text = blocks.insert(text, sections, weights)
        if not self.license:
            self.notices.append("The card names no licence. Add the source's to its front matter, as `license:`.")
        if self._inherited and document.metadata.get("model-index"):
            self.notices.append(
                "The card's model-index holds the source's scores, which the Hub will show as this model's. "
                "Remove it, or measure them again."
            )
        return document.render().replace("\n", self._line_end).encode(errors="backslashreplace")

    def _without_secrets(self, text: str) -> str:
        if (cleaned := without_secrets(text)) != text:
            self.notices.append("Warning: an access token, a password or a private key was removed from the card.")
        return cleaned

    def _remove_paths(self, text: str, source: str) -> None:
        named = [*_names(self._document, "base_model"), *_names(self._document, "datasets")]
        known = [*named, source, os.path.dirname(source)]
        text = without_secrets(text)
        if (cleaned := without_paths(text, known)) != text:
            self._document = parse(cleaned)
            self.notices.append("Local paths in the source's card were shortened to path/to/NAME.")


def _names(document: Document, key: str) -> list[Any]:
    value = document.metadata.get(key)
    return [name for name in (value if isinstance(value, list) else [value]) if name and isinstance(name, str)]
