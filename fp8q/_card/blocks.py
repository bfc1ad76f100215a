"""The parts of a card that fp8q writes. Each lies between two comments, and all else is the user's.

The opening comment has a checksum of the text, which tells whether someone has edited it since.
"""

import re
from collections.abc import Mapping

import xxhash

_BLOCK = re.compile(
    r"^<!-- fp8q:(?P<name>\w+) weights=(?P<weights>\w+) text=(?P<checksum>\w+) -->[ \t]*\n"
    r"(?P<text>.*?)^<!-- /fp8q:(?P=name) -->",
    re.DOTALL | re.MULTILINE,
)


def described_weights(text: str) -> set[str]:
    """The digests of the weights that a card's blocks were written for."""
    return {block["weights"] for block in _BLOCK.finditer(text)}


def insert(text: str, blocks: Mapping[str, str], weights: str) -> str:
    """Put the blocks before the text."""
    ours = "\n\n".join(_render(name, content, weights) for name, content in blocks.items())
    return f"\n{ours}\n\n{text}" if text else f"\n{ours}\n"


def refresh(text: str, blocks: Mapping[str, str], weights: str) -> tuple[str, list[str]]:
    """Rewrite the blocks in place, except those that were edited. Returns notices of those."""
    notices = []

    def rewrite(block: re.Match[str]) -> str:
        name, written = block["name"], block["text"]
        if name not in blocks:  # a later release wrote it
            return block[0]
        if not written.strip() or _checksum(written) == block["checksum"]:
            return _render(name, blocks[name], weights)
        if block["weights"] != weights or _checksum(blocks[name]) != block["checksum"]:
            notices.append(
                f"Warning: the card's {name} is out of date, but was edited by hand, so it is left as it is. To have "
                f"it written anew, delete the text between its two fp8q:{name} comments."
            )
        return block[0]

    return _BLOCK.sub(rewrite, text), notices


def _render(name: str, text: str, weights: str) -> str:
    opening = f"<!-- fp8q:{name} weights={weights} text={_checksum(text)} -->"
    return "\n\n".join(filter(None, [opening, text, f"<!-- /fp8q:{name} -->"]))


def _checksum(text: str) -> str:
    """It ignores the white space, which editors change."""
    return xxhash.xxh32_hexdigest("".join(text.split()).encode())
