"""A model card as people and training tools save it: in any encoding, with front matter, without it, or with a typo."""

import re
from dataclasses import dataclass, field
from typing import Any

import yaml
from huggingface_hub import ModelCard
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from fp8q._card.markdown import fenced
from fp8q._encoding import detect_encoding

# A block that the Hub does not see: its dashes are not exactly right, or it ends only at a heading or a blank line.
_LOOSE_BLOCK = re.compile(
    r"\s*-{3,}[ \t]*\n(?=[\w-]+:)(.*?)(?:\n-{3,}[ \t]*$|\n(?=\n|# )|\Z)", re.DOTALL | re.MULTILINE
)
_EMPTY_BLOCK = re.compile(r"\s*---\n---[ \t]*(\n|\Z)")
_BEFORE_KEY = re.compile(r"^(?=[\w\"'])", re.MULTILINE)


class _Loader(yaml.SafeLoader):
    """The Hub reads YAML 1.2, in which `language: no` is Norwegian. PyYAML would take it for false."""


_Loader.add_constructor(
    "tag:yaml.org,2002:bool", lambda _, node: {"true": True, "false": False}.get(node.value.lower(), node.value)
)


@dataclass
class Document:
    """Lines end in "\\n" here, whatever the file has."""

    metadata: dict[Any, Any]
    text: str
    front_matter: str = ""  # as it was written, if it is sound
    notices: list[str] = field(default_factory=list)

    def render(self) -> str:
        """Front matter whose values are unchanged keeps its comments and layout."""
        if self.front_matter and _parse_front_matter(self.front_matter) == self.metadata:
            return self.front_matter + self.text
        card = ModelCard(f"---\n\n---\n{self.text}")
        for key, value in self.metadata.items():  # the constructor would reshape some values, and drop others
            card.data[key] = value
        return str(card)


def decode(content: bytes) -> tuple[str, list[str]]:
    """A card's text without a byte order mark, and a notice if its encoding was a guess."""
    encoding = detect_encoding(content) or "utf-8"
    text = content.decode(encoding, "replace").removeprefix("\ufeff")
    if encoding.lower().startswith("utf"):
        return text, []
    return text, [f"The card was not UTF-8, and was read as {encoding}. Check its accents and quotation marks."]


def parse(content: str) -> Document:
    content = re.sub(r"\r\n?", "\n", content)
    if empty := _EMPTY_BLOCK.match(content):
        return Document({}, content[empty.end() :])
    block, loose = REGEX_YAML_BLOCK.match(content), _LOOSE_BLOCK.match(content)
    metadata = _load(block[2]) if block else None
    if block and metadata is not None:
        return Document(metadata, content[block.end() :], block[0])
    # A block with no closing dashes seems to run past the title, to the first rule in the text.
    if loose and (not block or "\n# " in block[2]):
        return _salvage(loose[1], content[loose.end() :])
    if block and (document := _salvage(block[2], content[block.end() :])).metadata:
        return document
    return Document({}, content)


def _salvage(block: str, text: str) -> Document:
    """Take each field that can be read alone. The others are kept in the text, for their author to mend."""
    metadata: dict[Any, Any] = {}
    broken = ""
    for entry in _BEFORE_KEY.split(block):
        if (fields := _load(entry)) is None:
            broken += entry
        else:
            metadata |= fields
    if not broken:
        return Document(metadata, text, notices=["The card's front matter was malformed, and has been mended."])
    shown = fenced(broken.expandtabs().splitlines(), "yaml")
    notice = "Part of the card's front matter is not valid YAML, and was moved into the text. Mend it and move it back."
    return Document(metadata, f"\n{shown}\n\n{text}", notices=[notice])


def _parse_front_matter(front_matter: str) -> dict[Any, Any] | None:
    block = REGEX_YAML_BLOCK.match(front_matter)
    return _load(block[2]) if block else None


def _load(text: str) -> dict[Any, Any] | None:
    """The fields in some YAML, or None if it is not a valid mapping."""
    try:
        fields = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError):  # a date such as 2024-13-01 gives a ValueError
        return None
    if fields is None:
        return {}
    return fields if isinstance(fields, dict) else None
