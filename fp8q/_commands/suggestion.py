"""The command line for a run like this one, for a notice to suggest."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fp8q._checkpoint.checkpoint import Location

# They concern only this run's output folder, or what it prints.
_NOT_REPEATED = ("dry_run", "overwrite", "fsync", "progress")
_FLAGS = {"scheme": "-s", "rules": "--rule"}


def command_line(source: Location, output: Path, options: Mapping[str, Any], changes: Mapping[str, str]) -> str:
    """`fp8q quantize` with these options and changes. It writes beside `output`, to a folder named for the changes."""
    folder = "-".join([str(output), *changes.values()])
    repeated = {name: value for name, value in options.items() if name not in (*_NOT_REPEATED, *changes)}
    flags = [word for name, value in {**repeated, **changes}.items() for word in _words(name, value)]
    return shlex.join(["fp8q", "quantize", str(source), *flags, "-o", folder])


def _words(name: str, value: Any) -> Iterator[str]:
    flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
    if value is True:
        yield flag
    elif isinstance(value, Mapping):
        yield from _words(name, [f"{key}={each}" for key, each in value.items()])
    elif isinstance(value, list | tuple | set | frozenset):
        for each in value:
            yield from (flag, str(each))
    elif value and value != "auto":
        yield from (flag, str(value))
