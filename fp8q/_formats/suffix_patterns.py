"""Lists of modules for a config. Loaders test them on names in memory, whose prefixes depend on the class loaded."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable

from fp8q._formats.model_types import NUMBER, suffixes

REGEX = "re:"

_LAST_NUMBER = re.compile(r"(.*\.|)([0-9]+)(\..*|)")


class Endings:
    """`text in Endings(names)` says whether any name ends with `text`. Each name counts as starting with a dot."""

    def __init__(self, names: Iterable[str]) -> None:
        self._backwards = sorted(f"{name[::-1]}." for name in names)

    def __contains__(self, text: str) -> bool:
        place = bisect_left(self._backwards, text[::-1])
        return place < len(self._backwards) and self._backwards[place].startswith(text[::-1])


def with_suffix_patterns(names: Collection[str], others: Iterable[str]) -> list[str]:
    """The names, then patterns that still match them under any other prefix, and that match none of `others`."""
    leaves = {name.rpartition(".")[2] for name in names}
    taken = Endings(other for other in others if other.rpartition(".")[2] in leaves)  # no other shares an ending
    endings = dict.fromkeys(filter(None, (_own_ending(name, taken) for name in names)))
    exact = [name for name in names if NUMBER not in name]
    return [*exact, *(rf"{REGEX}(.*\.)?{pattern}$" for pattern in _merged(endings))]


def as_pattern(name: str) -> str:
    return r"\d+".join(map(re.escape, name.split(NUMBER)))


def _own_ending(name: str, taken: Endings) -> str | None:
    """The shortest ending that no other module has. One with any number in it is kept whole."""
    if NUMBER in name:
        return name
    free = [suffix for suffix in suffixes(name) if f".{suffix}" not in taken and not suffix.isdigit()]
    return free[-1] if free else None


def _merged(endings: Iterable[str]) -> list[str]:
    """One pattern for endings that differ in their last number. Loaders try every pattern on every module."""
    numbers = defaultdict(list)
    for ending in endings:
        before, number, after = match.groups() if (match := _LAST_NUMBER.fullmatch(ending)) else (ending, "", "")
        numbers[before, after, bool(number)].append(number)
    return [
        as_pattern(before) + (f"({'|'.join(found)})" if len(found) > 1 else found[0]) + as_pattern(after)
        for (before, after, _), found in numbers.items()
    ]
