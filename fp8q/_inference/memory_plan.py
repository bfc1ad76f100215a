"""How a model's layers are taken within a budget: whole or with their experts in parts, and read ahead or not."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from fp8q._inference.skeleton import find_layers


class Stacks(NamedTuple):
    """A module's stacked parameters, and the ranges of experts in which they are loaded."""

    parameters: list[str]
    parts: list[range]


@dataclass(frozen=True)
class MemoryPlan:
    layers: dict[str, list[str]]  # by module name: the parameters that are loaded on entering it
    stacks: dict[str, Stacks]  # by module name: the modules of experts that are loaded in parts
    prefetched: set[str]  # the layers that are read while the one before them computes
    loaded: dict[str, int]  # by layer: the bytes that are in memory while it computes

    @property
    def bytes(self) -> int:
        """The most that is loaded at once. It is above the budget if nothing less will do."""
        return max(self.loaded.values())


def plan_memory(model: Any, is_divisible: Callable[[str], bool], budget: int | None) -> MemoryPlan:
    """Plan how to load the layers of a meta-device `model` within `budget` bytes of parameters."""
    meta_tensors = model.state_dict()
    layers, stacks, sizes = {}, {}, {}
    for layer, names in find_layers(model).items():
        size = sum(meta_tensors[name].nbytes for name in names)
        divisible = _stacks_by_module(model, names, is_divisible) if budget and size > budget else {}
        divided = {name for parameters in divisible.values() for name in parameters}
        layers[layer] = [name for name in names if name not in divided]
        sizes[layer] = rest = size - sum(meta_tensors[name].nbytes for name in divided)
        for module, parameters in divisible.items():
            count = len(meta_tensors[parameters[0]])
            expert_bytes = sum(meta_tensors[name].nbytes for name in parameters) // count
            step = min(max(1, ((budget or 0) - rest) // expert_bytes), count)
            stacks[module] = Stacks(parameters, [range(at, min(at + step, count)) for at in range(0, count, step)])
            sizes[layer] = max(sizes[layer], rest + step * expert_bytes)
    prefetched, loaded = set(), dict(sizes)
    for layer, following in pairwise(sizes):
        if budget is None or sizes[layer] + sizes[following] <= budget:
            prefetched.add(following)
            loaded[layer] += sizes[following]
    return MemoryPlan(layers, stacks, prefetched, loaded)


def _stacks_by_module(model: Any, names: list[str], is_divisible: Callable[[str], bool]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in filter(is_divisible, names):
        path = name.rpartition(".")[0]
        # transformers' common experts interface sets this. Its eager form takes the experts one by one, in order.
        if hasattr(model.get_submodule(path), "has_gate"):
            found.setdefault(path, []).append(name)
    return found
