"""Routed experts: recognising their stacks, and splitting stacks into modules and back."""

import re
from collections import defaultdict
from collections.abc import Container

from fp8q._checkpoint.config import Config
from fp8q._planning.families import SPLITS, STACK_PAIRS, Split
from fp8q._weights import Quantized, Weight, module_name

# Set in `quantization_config` when stacks were split. Some types are published both ways, so nothing else tells.
SPLIT_FLAG = "experts_split_from_stacks"

_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})\.(.+)\.weight", re.ASCII)


def expert_layer(name: str) -> str | None:
    """For one routed expert's 2-D weight, the name that all the experts of its layer share."""
    match = _EXPERT.fullmatch(name) if ".experts." in name else None
    return match[1] if match else None


def stack_layer(name: str) -> str:
    """For a stack, the module that loaders hold its layer's experts in."""
    parent = module_name(name).rpartition(".")[0]
    return parent if parent.endswith("experts") else f"{parent}.experts"


def find_stacks(weights: list[Weight]) -> dict[str, bool]:
    """The 3-D expert stacks, and for each whether its matrices are [inputs, outputs].

    Neither name nor model type tells, and one of a pair may be square. A pair that fits neither way is left out.
    """
    shapes = {weight.name: weight.shape for weight in weights if len(weight.shape) == 3}
    stacks = {}
    for name, (_, a, b) in shapes.items():
        for up, down in STACK_PAIRS.items():
            if name.endswith(up) and (partner := name.removesuffix(up) + down) in shapes:
                _, c, d = shapes[partner]
                if (transposed := _orientation(a, b, c, d)) is not None:
                    stacks[name] = stacks[partner] = transposed
    return stacks


def _orientation(a: int, b: int, c: int, d: int) -> bool | None:
    if b == c and a in (d, 2 * d):
        return False
    return True if a == d and b == 2 * c else None


def find_split(config: Config) -> Split | None:
    return next((split for name, split in SPLITS.items() if name in config.model_types), None)


def split_names(stack: Weight, split: Split) -> list[str]:
    """The names of the 2-D weights that a stack becomes, in the order of their data."""
    parent, _, leaf = stack.name.rpartition(".")
    return [f"{parent}.{e}.{module}.weight" for e in range(stack.shape[0]) for module in split.modules.get(leaf, ())]


def projection_rows(stack_name: str, rows: int, split: Split) -> tuple[range, ...]:
    """Which of an expert's `rows` rows each of its modules takes."""
    count = len(split.modules[stack_name.rpartition(".")[2]])
    return tuple(range(number * rows // count, (number + 1) * rows // count) for number in range(count))


def restack(weights: list[Weight], config: Config, wanted: Container[str] = ()) -> list[Weight]:
    """Undo a split, so that weights have the names and shapes of the unquantized model.

    `wanted` names the stacks that the unquantized model is known to have, for another tool's output.
    """
    if (split := find_split(config)) is None:
        return weights
    always = split.as_linears or (config.quantization or {}).get(SPLIT_FLAG) is True
    stack_of = {
        module: (stack, place) for stack, modules in split.modules.items() for place, module in enumerate(modules)
    }
    members: dict[str, dict[tuple[int, int], Quantized]] = defaultdict(dict)
    for weight in weights:
        if isinstance(weight, Quantized) and (match := _EXPERT.fullmatch(weight.name)) and match[3] in stack_of:
            stack, place = stack_of[match[3]]
            if always or f"{match[1]}.{stack}" in wanted:
                members[f"{match[1]}.{stack}"][int(match[2]), place] = weight
    replacements: dict[str, Quantized | None] = {}
    for name, found in members.items():
        parts = [found[key] for key in sorted(found)]
        first, slices = parts[0], len(split.modules[name.rpartition(".")[2]])
        sides = (first.shape[0] * slices, first.shape[1])
        shape = (len(parts) // slices, *(sides[::-1] if split.stacked_transposed else sides))
        modules, projections = [part.modules[0] for part in parts], projection_rows(name, sides[0], split)
        whole = Quantized(name, first.dtype, shape, first.encoding, modules, split.stacked_transposed, projections)
        alike = all((p.shape, p.encoding, p.transposed) == (first.shape, first.encoding, False) for p in parts)
        if alike and split_names(whole, split) == [part.name for part in parts]:
            replacements |= dict.fromkeys(part.name for part in parts) | {first.name: whole}
    return [kept for weight in weights if (kept := replacements.get(weight.name, weight))]
