"""The wrapper around every public function: it checks arguments against the annotations, and lets only Errors out.

A new parameter, or a new key in one of the classes of `options.py`, is checked with no change here.
"""

import functools
import inspect
import operator
import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from fp8q._errors import ArgumentError, only_own_errors


def public(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as users call it. Its `**options`, if it has them, must be annotated `Unpack[a TypedDict]`."""

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        with only_own_errors(), _cpu_as_default_device():
            return function(**_check_call(function, arguments, keywords))

    checked.__module__ = "fp8q"  # where pickle looks for it
    return checked


def _cpu_as_default_device() -> AbstractContextManager[object]:
    """fp8q's tensors are on the host unless it names a device, even inside the caller's `with torch.device("meta")`."""
    if not sys.modules.get("torch"):
        return nullcontext()
    import torch

    # Inside a device's context every torch call is slower, so it is entered only if needed.
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def _check_call(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, each converted to its annotated type."""
    try:
        given = dict(inspect.signature(function).bind(*arguments, **keywords).arguments)
    except TypeError as error:
        raise ArgumentError(f"fp8q.{function.__name__}(): {error}.") from None
    hints = get_type_hints(function)
    if "options" in hints:
        (option_class,) = get_args(hints["options"])
        option_hints = get_type_hints(option_class)
        for name, value in given.pop("options", {}).items():
            if name not in option_hints:
                raise ArgumentError(f"There is no option {name!r}. The options: {', '.join(sorted(option_hints))}.")
            if value is not None:  # None asks for the default
                given[name] = value
        hints |= option_hints
    return {name: _check_argument(name, value, hints[name]) for name, value in given.items()}


def _check_argument(name: str, value: Any, hint: Any) -> Any:
    try:
        return _convert(value, hint)
    except (TypeError, ValueError):
        raise ArgumentError(f"{name} must be {_describe(hint)}, not {reprlib.repr(value)}.") from None


def _convert(value: Any, hint: Any) -> Any:
    """`value` as the plain Python type that `hint` names. Raises TypeError or ValueError if it is something else."""
    origin, members = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, UnionType):
        for member in members:
            with suppress(TypeError, ValueError):
                return _convert(value, member)
        raise TypeError
    if origin in _SCALARS:
        return _SCALARS[origin].convert(value)
    if origin is Literal:
        return members[members.index(value)]
    if _is_collection(origin, members):
        return _convert_items(value, origin, members)
    if origin is not Any and not isinstance(value, origin):
        raise TypeError
    return value


def _is_collection(origin: Any, members: tuple[Any, ...]) -> bool:
    return bool(members) and issubclass(origin, Iterable)


def _convert_items(value: Any, origin: type, members: tuple[Any, ...]) -> Any:
    if get_origin(members[0]) is tuple:  # a stream of pairs, which its function checks as it reads them
        return value
    if isinstance(value, Mapping) != issubclass(origin, Mapping):
        raise TypeError
    if isinstance(value, Mapping):
        return {_convert(key, members[0]): _convert(item, members[1]) for key, item in value.items()}
    if isinstance(value, str):  # one item, and not its characters
        value = [value] if value else []
    return [_convert(item, members[0]) for item in value]


def _describe(hint: Any) -> str:
    origin, members = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, members))
    if origin in _SCALARS:
        return _SCALARS[origin].description
    if origin is Literal:
        return " or ".join(map(repr, members))
    if not _is_collection(origin, members):
        return f"a {origin.__module__}.{origin.__name__}"
    if issubclass(origin, Mapping):
        return f"a dict from {_describe(members[0])} to {_describe(members[1])}"
    return f"a list in which each item is {_describe(members[0])}"


def _to_none(value: Any) -> None:
    if value is not None and value is not False:  # as in html=False
        raise TypeError


def _to_bool(value: Any) -> bool:
    if value not in (True, False, None):  # 0 and 1 pass, but "no" would count as true
        raise TypeError
    return bool(value)


def _is_bool(value: Any) -> bool:
    """Whether it is Python's bool or numpy's."""
    return isinstance(value, bool) or getattr(value, "dtype", None) == "bool"


def _to_int(value: Any) -> int:
    if _is_bool(value):
        raise TypeError
    return operator.index(value)


def _to_float(value: Any) -> float:
    if _is_bool(value) or isinstance(value, str | bytes):
        raise TypeError
    return float(value)


def _to_str(value: Any) -> str:
    if not isinstance(value, str) or "\0" in value:  # no path or address can hold a NUL
        raise TypeError
    return value


def _to_path(value: Any) -> Any:
    _to_str(os.fspath(value))
    return value


class _Scalar(NamedTuple):
    description: str
    convert: Callable[[Any], Any]


_SCALARS = {
    NoneType: _Scalar("None", _to_none),
    bool: _Scalar("True or False", _to_bool),
    int: _Scalar("a whole number", _to_int),
    float: _Scalar("a number", _to_float),
    str: _Scalar("a string", _to_str),
    os.PathLike: _Scalar("a path", _to_path),
}
