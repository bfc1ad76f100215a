"""The command line for a run like this one: for a notice to suggest, and for the manifest to record."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args, get_type_hints

from fp8q._checkpoint.checkpoint import Location, is_hub_id
from fp8q._commands.options import QuantizeOptions
from fp8q._schemes import ALL_SCHEMES

# They concern only this run's output folder, or what it prints.
_NOT_REPEATED = ("dry_run", "overwrite", "fsync", "progress")
# Nor do these say what is made. The manifest names the source's commit itself.
_NOT_RECORDED = (*_NOT_REPEATED, "device", "max_memory", "ray", "strict", "revision")
_RESPELLED = ("scheme", "rules", "scales")
_FLAGS = {"scheme": "-s", "rules": "--rule"}
_SCHEME_AT_END = re.compile(f"-({'|'.join(ALL_SCHEMES)})$")


def command_line(source: Location, output: Path, options: Mapping[str, Any], changes: Mapping[str, Any]) -> str:
    """`fp8q quantize` with these options and changes. It writes beside `output`, to a folder named for the changes.

    A change to None leaves that option out.
    """
    stem = _SCHEME_AT_END.sub("", str(output)) if "scheme" in changes else str(output)
    folder = "-".join([stem, *filter(None, changes.values())])
    repeated = {name: value for name, value in options.items() if name not in (*_NOT_REPEATED, *changes)}
    return quantize_command(str(source), {**repeated, **changes}, folder)


def quantize_command(source: str, options: Mapping[str, Any], output: str) -> str:
    flags = [word for name, value in options.items() for word in _words(name, value)]
    return shlex.join(["fp8q", "quantize", source, *flags, "-o", output])


def public_arguments(options: Mapping[str, Any], spellings: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, fit to publish. `spellings` has the usual spelling of some of their values.

    A new option is recorded with no change here. If it is annotated as a `Location`, a local path is left out.
    """
    arguments = {}
    for name, hint in get_type_hints(QuantizeOptions).items():
        value = options.get(name)
        if name in _NOT_RECORDED or not value or value == "auto":
            continue
        if os.PathLike[str] in get_args(hint) and not is_hub_id(value):
            value = path_placeholder(name)
        arguments[name] = spellings[name] if name in _RESPELLED else value
    return arguments


def path_placeholder(name: str) -> str:
    return f"path/to/{name}"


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
