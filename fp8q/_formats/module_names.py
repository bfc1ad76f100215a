"""Lists of modules in a config: writing ones that survive a loader's renaming, and matching anyone's."""

import re
from collections.abc import Collection, Iterable

from fp8q._errors import CheckpointError

_REGEX = "re:"


def _suffixes(name: str) -> list[str]:
    """Shortest first."""
    segments = name.split(".")
    return [".".join(segments[start:]) for start in reversed(range(len(segments)))]


def with_twins(names: Collection[str], others: Iterable[str]) -> list[str]:
    """The names, then patterns that still match them once a loader has changed their prefixes, and none of `others`."""
    taken = {suffix for name in others for suffix in _suffixes(name)}
    twins = dict.fromkeys(next((s for s in _suffixes(name) if s not in taken), None) for name in names)
    return [*names, *(rf"{_REGEX}(.*\.)?{re.escape(twin)}$" for twin in twins if twin)]


class Patterns:
    """Exact names, and `re:` patterns that are anchored at the start."""

    def __init__(self, entries: list[str]) -> None:
        self._exact = {entry for entry in entries if not entry.startswith(_REGEX)}
        try:
            self._regexes = [re.compile(entry.removeprefix(_REGEX)) for entry in entries if entry.startswith(_REGEX)]
        except (re.error, RecursionError, OverflowError) as error:
            raise CheckpointError(f"config.json: a module pattern is not valid ({error}). Mend it.") from None

    def match(self, module: str) -> bool:
        return module in self._exact or any(regex.match(module) for regex in self._regexes)
