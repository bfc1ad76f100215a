"""The keys and values that a running model would cache: after any norm, and after the rotary embedding."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from fp8q._inference.lockstep import current_pass
from fp8q._inference.streaming import StreamedModel

# Is given an attention module's name on disk, and its keys and values. Returns those that the module goes on with.
OnCache = Callable[[str, Tensor, Tensor], tuple[Tensor, Tensor]]

_CACHE_ARGUMENTS = ("cache", "past_key_values")  # the first is its name in newer versions of transformers


@dataclass
class _PassingCache:
    """It stands in for a transformers Cache, and keeps nothing."""

    attention: str
    on_cache: OnCache

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        return self.on_cache(self.attention, keys, values)

    def get_seq_length(self, *args: object) -> int:
        return 0


def intercept_cache(model: StreamedModel, key_weights: dict[str, str], on_cache: OnCache) -> None:
    """From now on, call `on_cache` in the passes that run on replaced weights.

    `key_weights` has, for each attention module, the weight that makes its keys. Both go by their names on disk.
    """

    def hand_over(attention: str, module: object, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        running = current_pass()
        if running is None or not running.replaced:
            return args, kwargs
        cache = _PassingCache(attention, on_cache)
        return args, kwargs | {name: cache for name in _CACHE_ARGUMENTS if name in kwargs}

    for attention, weight in key_weights.items():
        if place := model.places.get(weight):
            module = model.module.get_submodule(place.module.rpartition(".")[0])
            module.register_forward_pre_hook(partial(hand_over, attention), with_kwargs=True)
