"""Choosing the precision and the amount of text with which calibration fits in a device's memory."""

from typing import NamedTuple

import torch

from fp8q._calibration.candidates import Candidates
from fp8q._calibration.memory import Budget, share_memory
from fp8q._errors import UsageError
from fp8q._inference.placement import token_bytes
from fp8q._inference.streaming import StreamedModel
from fp8q._text import counted, format_size

_FEWEST_DEFAULT_TOKENS = 2**12  # to fit the memory, the default is halved down to this
_LEAST_CACHE_BYTES = 2**26  # for the keys and values of a model that writes its own text
_MOST_CACHE_BYTES = {"cpu": 2**31, "cuda": 2**34}


class Room(NamedTuple):
    """The memory to plan with."""

    bytes: int
    device: str
    is_flag: bool  # whether --max-memory set it, and not what is free

    def __str__(self) -> str:
        limit = "--max-memory allows" if self.is_flag else f"{self.device} can spare"
        return f"{limit} {format_size(self.bytes)}"

    def remedy(self, needed: int) -> str:
        if self.is_flag:
            return f"Pass --max-memory {needed // 10**6 + 1}MB or more"
        return "Free some memory or use another --device"


class RoundingFit(NamedTuple):
    """How the text goes through the model, layer by layer."""

    model: StreamedModel
    windows: int
    budget: Budget


class GenerationFit(NamedTuple):
    """How the whole model writes its own text."""

    dtype: torch.dtype
    cache_bytes: int
    bytes: int  # the weights and the cache


def fit_rounding(
    models: list[StreamedModel], candidates: Candidates, windows: int, length: int, room: Room, may_shorten: bool
) -> RoundingFit:
    """Take the first of `models`, which differ in dtype, that fits. With `may_shorten`, halve the text if none does."""
    fewest = min(windows, max(1, _FEWEST_DEFAULT_TOKENS // length)) if may_shorten else windows
    while True:
        for model in models:
            budget = share_memory(model, candidates, windows, length, room.bytes)
            if budget.least <= room.bytes:
                return RoundingFit(model, windows, budget)
        if windows == fewest:
            break
        windows = max(fewest, windows // 2)
    fewer_would_fit = share_memory(models[-1], candidates, 1, length, room.bytes).least <= room.bytes
    raise UsageError(
        f"Calibrating on {counted(windows * length, 'token')} takes at least {format_size(budget.least)}, for one "
        f"layer, its statistics and the activations, but {room}. "
        f"{room.remedy(budget.least)}{', or lower --max-tokens' if fewer_would_fit else ''}."
    )


def fit_generation(models: list[StreamedModel], windows: int, length: int, room: Room) -> GenerationFit:
    """Take the first of `models` that leaves half of the room free, or else the last.

    A small cache holds few windows at once, which slows the writing far more than a narrower dtype does.
    """
    model = next((model for model in models if 2 * _whole_bytes(model) <= room.bytes), models[-1])
    size = _whole_bytes(model)
    if size + _LEAST_CACHE_BYTES > room.bytes:
        raise UsageError(
            f"With no --text the model writes its own calibration text, for which all of it must be in memory. That "
            f"takes at least {format_size(size + _LEAST_CACHE_BYTES)}, but {room}. Pass --text FILE, with 100,000 "
            "words or so like those that the model will read."
        )
    # A layer caches less of a token than it hands on, so a small model or a short text has no use for more than this.
    handed_on = token_bytes(model.module.config, length, model.dtype).waiting
    useful = windows * length * len(model.plan.layers) * handed_on
    cache_bytes = min((room.bytes - size) // 2, _MOST_CACHE_BYTES[model.device.type], useful)
    return GenerationFit(model.dtype, cache_bytes, size + cache_bytes)


def _whole_bytes(model: StreamedModel) -> int:
    return sum(tensor.nbytes for tensor in model.module.state_dict().values())
