"""Replaying eager calls. A small kernel takes less time to run than to check, dispatch and plan.

No op reads a value on the host, so all of that work follows from the tensors' layouts and the other arguments.
It is done once for each such signature, and later calls repeat only the allocations and the launches.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from fp8q._kernels.cuda.launch import ALIGNMENT
from fp8q._ops.internals import dispatcher_is_needed
from fp8q._ops.recording import Recording, Replay, thread

_Arguments = ParamSpec("_Arguments")
_Results = TypeVar("_Results")

_PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_CONSTANTS = frozenset({int, bool, float, str, type(None), torch.dtype})
_MOST_SIGNATURES = 4096  # each takes about 3 KB


@dataclass(slots=True)
class _Entry:
    replay: Replay | None = None  # None until a call has been recorded that can be repeated


@lru_cache(maxsize=_MOST_SIGNATURES)
def _entry(*signature: Hashable) -> _Entry:
    """The entry for a signature, which is empty at first. `lru_cache` serves as a bounded, thread-safe dict."""
    return _Entry()


def _describe(values: Iterable[Any], signature: list[Any], tensors: list[Tensor]) -> bool:
    """Add the values to the signature, and collect the tensors among them. False if one rules out a replay."""
    for value in values:
        kind = type(value)
        if kind in _PLAIN_TENSORS:
            try:
                address = value.data_ptr()
                signature += value.shape, value.stride(), value.dtype, value.device, address % ALIGNMENT
            except RuntimeError:  # sparse or nested
                return False
            if not address or value.is_neg():  # it has no memory, or its values are negated lazily
                return False
            tensors.append(value)
        elif kind in _CONSTANTS:
            signature += kind, value  # 1, 1.0 and True are equal, but do not pass the same checks
        elif (kind is tuple or kind is list) and len(value) == 2:  # a block, or `out`
            signature.append(kind)
            if not _describe(value, signature, tensors):
                return False
        else:
            return False
    return True


def replayed(function: Callable[_Arguments, _Results]) -> Callable[_Arguments, _Results]:
    """Record a call that has a new signature, and replay it for the calls that follow."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if dispatcher_is_needed() or thread.recording:
            return function(*args, **kwargs)
        signature: list[Any] = [function, *kwargs]
        tensors: list[Tensor] = []
        if not _describe((*args, *kwargs.values()) if kwargs else args, signature, tensors):
            return function(*args, **kwargs)
        entry = _entry(*signature)
        if entry.replay:
            return entry.replay.run(tensors)
        try:
            thread.recording = recording = Recording(tensors)
            results: Any = function(*args, **kwargs)
        finally:
            thread.recording = None
        entry.replay = recording.finish(results)
        return results

    # torch.compile limits recompilations for each code object, so the functions must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return wraps(function)(call)
