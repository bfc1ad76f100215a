"""Matching the globs of `--skip` and `--rule` with tensors' names."""

import fnmatch
import re
from collections.abc import Collection

from fp8q._errors import UsageError
from fp8q._planning.model.names import layer_pattern
from fp8q._weights import module_name

_MOST_COMPARED = 2000  # difflib is slow


def matching(flag: str, glob: str, names: Collection[str]) -> list[str]:
    """The names that a glob matches, with or without `.weight`. To match none is an error."""
    match = re.compile(fnmatch.translate(glob)).match
    if found := [name for name in names if match(name) or match(module_name(name)) or name == glob]:
        return found
    raise UsageError(f"{flag} {glob!r} matches no tensor. The nearest names: {', '.join(_nearest(glob, names))}.")


def _nearest(glob: str, names: Collection[str]) -> list[str]:
    import difflib

    wanted = module_name(glob).strip("*.")
    depth = wanted.count(".") + 1

    def likeness(pattern: str) -> float:
        tail = ".".join(module_name(pattern).split(".")[-depth:])
        return max(difflib.SequenceMatcher(None, wanted, text).ratio() for text in (pattern, tail))

    examples = {layer_pattern(name): name for name in reversed(list(names))}
    ranked = sorted(list(examples)[:_MOST_COMPARED], key=likeness, reverse=True)
    return [examples[pattern] for pattern in ranked[:3]]
