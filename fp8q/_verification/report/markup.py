"""HTML in which a string is text unless it was made here, so that no name can become markup."""

import html
from collections.abc import Iterable

from fp8q._text import printable


class Markup(str):
    pass


def join(children: Iterable[str]) -> Markup:
    return Markup("".join(child if isinstance(child, Markup) else html.escape(printable(child)) for child in children))


def tag(name: str, *children: str, **attributes: str) -> Markup:
    """`name` may end in classes: "td.number". An underscore in an attribute stands for a hyphen."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    written = "".join(f' {key.replace("_", "-")}="{join([value])}"' for key, value in attributes.items())
    return Markup(f"<{name}{written}>{join(children)}</{name}>")
