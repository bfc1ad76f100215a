"""Matching module names against the regular expressions in an untrusted config."""

import itertools
import json
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence

from fp8q._errors import CheckpointError

_PATIENCE_SECONDS, _SECONDS_PER_NAME = 4, 1e-4
_MOST_NESTING = 24

# An escape, a class, a group with no group inside, or a plain character; then any quantifier.
_TOKEN = re.compile(r"(?:\\[^\w]|\\[dws]|\[\w[\w-]*\]|\((?!\?)[^()\[]*(?<!\\)\)|[\w.^$-])(?:[*+?]\??)?", re.ASCII)

# `re` has no time limit and cannot be interrupted from another thread, so it runs in a process that ends itself.
_MATCHER = """
import faulthandler, json, re, sys
seconds, lists, names = json.load(sys.stdin)
faulthandler.dump_traceback_later(seconds, exit=True)
try:
    matchers = [(number, re.compile(pattern).match) for number, patterns in enumerate(lists) for pattern in patterns]
except Exception as error:
    print(json.dumps(str(error)))
else:
    print(json.dumps([next((number for number, match in matchers if match(name)), None) for name in names]))
"""


def first_matches(lists: Sequence[Sequence[str]], names: Collection[str]) -> dict[str, int]:
    """For each name whose start some pattern matches, the number of the first list that holds such a pattern."""
    if not (names and any(lists)):
        return {}
    import subprocess  # few runs need it

    seconds = _PATIENCE_SECONDS + _SECONDS_PER_NAME * len(names)
    request = json.dumps([seconds, [_combined(patterns) for patterns in lists], list(names)])
    done = subprocess.run([sys.executable, "-I", "-S", "-c", _MATCHER], input=request.encode(), capture_output=True)
    if done.returncode:
        raise CheckpointError(
            f"config.json: its module patterns did not finish matching in {seconds:.0f} s, and would stall a loader "
            "too. Simplify them, or do not trust this checkpoint."
        )
    if isinstance(numbers := json.loads(done.stdout), str):
        raise CheckpointError(f"config.json: a module pattern is not a regular expression ({numbers}). Correct it.")
    return {name: number for name, number in zip(names, numbers, strict=True) if number is not None}


def _combined(patterns: Sequence[str]) -> list[str]:
    """The simple patterns as one, so that thousands cost little more than a few; then the others as they are."""
    tokens = {pattern: _TOKEN.findall(pattern) for pattern in patterns}
    simple = [parts for pattern, parts in tokens.items() if "".join(parts) == pattern]
    others = [pattern for pattern, parts in tokens.items() if "".join(parts) != pattern]
    return [_factored(simple, _MOST_NESTING), *others] if simple else others


def _factored(patterns: list[list[str]], depth: int) -> str:
    """An alternation in which patterns that start alike share that start."""
    shared = [column[0] for column in itertools.takewhile(lambda c: len(set(c)) == 1, zip(*patterns, strict=False))]
    rests = [pattern[len(shared) :] for pattern in patterns]
    if not all(rests):  # one pattern has matched, whatever follows
        return "".join(shared)
    by_first = defaultdict(list)
    for rest in rests:
        by_first[rest[0]].append(rest)
    branches = (_factored(group, depth - 1) for group in by_first.values()) if depth else map("".join, rests)
    return f"{''.join(shared)}(?:{'|'.join(branches)})"
