"""Words and numbers for people."""

import re
from collections.abc import Iterable

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a checkpoint cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listed(names: Iterable[str], most: int = 3) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size(size: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.{2 if size < 10 * factor else 1}f} {unit}"
    return f"{size:.0f} B"


def significant(number: float) -> float:
    """An estimate, cut to the three digits that are worth recording."""
    return float(f"{number:.3g}")


def decibels(sqnr_db: float | None) -> str:
    return "exact" if sqnr_db is None else f"{sqnr_db:.2f} dB"


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.01 else f"{share:.2%}"


def parse_size(text: str) -> int | None:
    """Bytes from `512M`, `1.5 GB` or `64MiB`; None if it is not a size."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?|\.\d+)\s*([kmgt]i?)?b?", text.strip().lower())
    return int(float(match[1]) * _UNITS[match[2] or ""]) if match else None
