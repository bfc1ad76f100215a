"""Building HTML elements. Every string that is not already `Markup` is escaped, so a name stays text."""

from collections.abc import Iterable

from markupsafe import Markup

from fp8q._text import printable


def join(children: Iterable[str]) -> Markup:
    return Markup().join(child if isinstance(child, Markup) else printable(child) for child in children)


def tag(name: str, *children: str, **attributes: str) -> Markup:
    """One element. `name` may end in classes, as in "td.number". An underscore in an attribute stands for a hyphen."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    pairs = (Markup(' {}="{}"').format(key.replace("_", "-"), printable(value)) for key, value in attributes.items())
    return Markup("<{0}{1}>{2}</{0}>").format(name, join(pairs), join(children))
