"""Routed experts: recognising their stacks, and splitting stacks into modules and back."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from fp8q._checkpoint.config import Config
from fp8q._planning.model.families import SPLITS, STACK_PAIRS, Split, StackForm
from fp8q._weights import Quantized, Weight, module_name

# Set in `quantization_config` when stacks were split. Some types are published both ways, so nothing else tells.
SPLIT_FLAG = "experts_split_from_stacks"
# Set beside it when the stacks were not in the form that their family is published in.
FORM_KEY = "source_stacks"

_GATE_UP, _DOWN = ("gate_proj", "up_proj"), ("down_proj",)
_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})\.(.+)\.weight", re.ASCII)


def expert_layer(name: str) -> str | None:
    """For one routed expert's 2-D weight, the name that all the experts of its layer share."""
    place = expert_place(name)
    return place[0] if place else None


def expert_place(name: str) -> tuple[str, ...] | None:
    """For one routed expert's 2-D weight, the parts of its module's name before and after the expert's number."""
    match = _EXPERT.fullmatch(name) if ".experts." in name else None
    return match.group(1, 3) if match else None


def stack_layer(name: str) -> str:
    """For a stack, the module that loaders hold its layer's experts in."""
    parent = module_name(name).rpartition(".")[0]
    return parent if parent.endswith("experts") else f"{parent}.experts"


def find_stacks(weights: Iterable[Weight]) -> dict[str, bool]:
    """The 3-D expert stacks, and for each whether its matrices are [inputs, outputs].

    Neither name nor model type tells, and one of a pair may be square. A pair that fits neither way is left out.
    """
    shapes = {weight.name: weight.shape for weight in weights if len(weight.shape) == 3}
    stacks = {}
    for name, shape in shapes.items():
        for up, down in STACK_PAIRS.items():
            if name.endswith(up) and (partner := name.removesuffix(up) + down) in shapes:
                inputs_first = _is_inputs_first(shape, shapes[partner])
                if inputs_first is not None:
                    stacks[name] = stacks[partner] = inputs_first
    return stacks


def _is_inputs_first(up: tuple[int, ...], down: tuple[int, ...]) -> bool | None:
    """The orientation in which these shapes are an up projection, alone or with its gate, and a down projection."""
    _, hidden, inner = down
    if up[1:] in ((inner, hidden), (2 * inner, hidden)):
        return False
    _, inner, hidden = down
    return True if up[1:] == (hidden, 2 * inner) else None


def find_split(config: Config) -> Split | None:
    return next((split for split in SPLITS if not config.model_types.isdisjoint(split.model_types)), None)


def find_forms(stacks: Mapping[str, bool], split: Split | None) -> dict[str, StackForm]:
    """The form of each stack that can be split. A config records one form, so only the first that is found counts."""
    if split is None:
        return {}
    for form in split.forms:
        oriented = (name for name, inputs_first in stacks.items() if inputs_first == form.inputs_first)
        if names := [name for name in oriented if projection_names(name, form)]:
            return dict.fromkeys(names, form)
    return {}


def projection_names(stack_name: str, form: StackForm) -> tuple[str, ...]:
    """The modules that one expert's outputs divide into. Empty if the stack is not one of this form's."""
    if stack_name.endswith(f".{form.gate_up}"):
        return _GATE_UP
    return _DOWN if stack_name.endswith(f".{form.down}") else ()


def split_names(stack: Weight, form: StackForm) -> list[str]:
    """The names of the 2-D weights that a stack becomes, in the order of their data."""
    layer, modules = stack_layer(stack.name), projection_names(stack.name, form)
    return [f"{layer}.{expert}.{module}.weight" for expert in range(stack.shape[0]) for module in modules]


def projection_rows(stack_name: str, rows: int, form: StackForm) -> tuple[range, ...]:
    """Which of an expert's `rows` rows each of its modules takes."""
    count = len(projection_names(stack_name, form))
    return tuple(range(number * rows // count, (number + 1) * rows // count) for number in range(count))


def split_record(targets: list[Weight], config: Config) -> dict[str, Any]:
    """What `quantization_config` must say for `restack` to undo the split of these weights."""
    if (split := find_split(config)) is None:
        return {}
    stacks = [target for target in targets if isinstance(target, Quantized) and target.projections]
    if not stacks:
        return {}
    form = next(iter(find_forms(find_stacks(stacks), split).values()))
    return {SPLIT_FLAG: True} | ({} if form == split.forms[0] else {FORM_KEY: form._asdict()})


def restack(weights: list[Weight], config: Config, originals: Iterable[Weight] = ()) -> list[Weight]:
    """Undo a split, so that weights have the names and shapes of the unquantized model.

    `originals` are that model's weights, if they are at hand. Nothing else tells that another tool split its stacks.
    """
    if (split := find_split(config)) is None:
        return weights
    declared = config.quantization or {}
    always = split.as_linears or declared.get(SPLIT_FLAG) is True
    recorded = next((form for form in split.forms if form._asdict() == declared.get(FORM_KEY)), split.forms[0])
    wanted = find_forms(find_stacks(originals), split)
    form = next(iter(wanted.values()), recorded)
    replacements: dict[str, Quantized | None] = {}
    for name, parts in _parts_by_stack(weights, form).items():
        if (always or name in wanted) and (whole := _joined(name, parts, form)):
            replacements |= dict.fromkeys(part.name for part in parts)
            replacements[parts[0].name] = whole
    return [kept for weight in weights if (kept := replacements.get(weight.name, weight))]


def _parts_by_stack(weights: list[Weight], form: StackForm) -> dict[str, list[Quantized]]:
    """The quantized routed experts under the names of the stacks that would hold them, in the order of their data."""
    modules = _GATE_UP + _DOWN
    found: dict[str, dict[tuple[int, int], Quantized]] = defaultdict(dict)
    for weight in weights:
        if isinstance(weight, Quantized) and (match := _EXPERT.fullmatch(weight.name)) and match[3] in modules:
            layer, expert, module = match.groups()
            stack = layer.removesuffix("experts") + (form.down if module in _DOWN else form.gate_up)
            found[stack][int(expert), modules.index(module)] = weight
    return {stack: [parts[place] for place in sorted(parts)] for stack, parts in found.items()}


def _joined(name: str, parts: list[Quantized], form: StackForm) -> Quantized | None:
    """The stack that these weights make up, or None if some are missing or unlike the rest."""
    first, slices = parts[0], len(projection_names(name, form))
    if any((part.shape, part.encoding, part.transposed) != (first.shape, first.encoding, False) for part in parts):
        return None
    outputs, inputs = first.shape[0] * slices, first.shape[1]
    sides = (inputs, outputs) if form.inputs_first else (outputs, inputs)
    whole = Quantized(
        name=name,
        dtype=first.dtype,
        shape=(len(parts) // slices, *sides),
        encoding=first.encoding,
        modules=[part.modules[0] for part in parts],
        transposed=form.inputs_first,
        projections=projection_rows(name, outputs, form),
    )
    return whole if split_names(whole, form) == [part.name for part in parts] else None
