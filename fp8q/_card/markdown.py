"""Building Markdown in which text from a checkpoint stays text."""

import re
from collections.abc import Iterable, Sequence

from fp8q._text import printable

_PLAIN_NAME = re.compile(r"[\w.*/-]+")
_SIGN = re.compile(r"[^\w .-]|\b_|_\b|(?<=www)\.")  # an underscore within a word is harmless


def escaped(text: str) -> str:
    """Signs become character references, which mean nothing in Markdown or HTML."""
    return _SIGN.sub(lambda sign: f"&#{ord(sign[0])};", printable(text))


def code(name: str) -> str:
    """A name, in a sentence or a table."""
    return f"`{name}`" if _PLAIN_NAME.fullmatch(name) else f"<code>{escaped(name)}</code>"


def fenced(lines: Iterable[str], language: str) -> str:
    """A code block, whose fence is longer than any run of backticks inside it."""
    text = "\n".join(map(printable, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
