"""Each weight's scheme, or why it is kept: the built-in rules, then the user's, then what the format can hold."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from math import gcd

from fp8q._checkpoint.config import Config
from fp8q._errors import UsageError
from fp8q._formats.format import Format
from fp8q._formats.model_types import loader_rules
from fp8q._planning import selection
from fp8q._planning.choices import Choices, matching
from fp8q._planning.experts import expert_layer, find_split, find_stacks, stack_layer
from fp8q._planning.selection import Keep, Selector, layer_pattern
from fp8q._planning.sets import fused_name
from fp8q._schemes import INT4_GROUP, INT4_GROUP_SIZES, Scheme, find_scheme
from fp8q._text import counted, listed
from fp8q._weights import Quantized, Weight

SKIPPED = "--skip"
STACKED = "stacked experts, which this format's loaders do not read"

# Linears that only a loader has trouble with.
_LOADERS_ONLY = (selection.CONV1D, selection.FRAGILE)

# Within a set the highest rank decides: --skip, a member that loaders would misread, the last --rule, a reason to keep.
_DEFAULT, _BUILT_IN, _FIRST_RULE, _UNSAFE, _SKIP = 0, 1, 2, 2**30, 2**31


@dataclass(slots=True)
class Decision:
    weight: Weight
    keep: Keep | None  # what the built-in rules say
    stack: bool
    inputs_first: bool  # its matrices are [inputs, outputs]
    experts: str | None  # for routed experts, stacked or not, the module that holds all of their layer's
    scheme: Scheme | None = None
    reason: str | None = None
    rank: int = _DEFAULT

    @property
    def sides(self) -> tuple[int, int]:
        """Outputs and inputs."""
        rows, columns = self.weight.shape[-2:]
        return (columns, rows) if self.inputs_first else (rows, columns)

    @property
    def routed(self) -> bool:
        return self.experts is not None

    @property
    def set_name(self) -> str:
        """Weights that share this name share a scheme: a fused set, or all the routed experts of a layer."""
        return self.experts or fused_name(self.weight.name)

    def settle(self, scheme: Scheme | None, reason: str | None, rank: int) -> None:
        self.scheme, self.reason, self.rank = scheme, reason, rank


def survey(weights: list[Weight], config: Config) -> list[Decision]:
    """What the built-in rules make of each weight, with the scheme that it has now."""
    stacks = find_stacks(weights)
    layers = [stack_layer(weight.name) if weight.name in stacks else expert_layer(weight.name) for weight in weights]
    keeps: list[Keep | None] = []
    for towers in (False, True):
        keeps = list(_keeps(Selector(config, loader_rules(config), towers), weights, layers, stacks))
        if None in keeps or selection.CONV1D in keeps:
            break
    return [
        Decision(
            weight,
            keep,
            weight.name in stacks,
            stacks.get(weight.name, keep is selection.CONV1D),
            layer,
            weight.encoding.scheme if isinstance(weight, Quantized) else None,
        )
        for weight, keep, layer in zip(weights, keeps, layers, strict=True)
    ]


def _keeps(
    selector: Selector, weights: list[Weight], layers: list[str | None], stacks: Container[str]
) -> Iterator[Keep | None]:
    """The experts of a layer differ only in their numbers, so one is judged for all."""
    judged: dict[tuple[object, ...], Keep | None] = {}
    for weight, layer in zip(weights, layers, strict=True):
        if layer is None or weight.name in stacks:
            yield selector.keep(weight, weight.name in stacks)
            continue
        kind = layer, weight.name[len(layer) + 1 :].partition(".")[2], weight.dtype, weight.shape
        if kind not in judged:
            judged[kind] = selector.keep(weight)
        yield judged[kind]


def decide(decisions: list[Decision], config: Config, choices: Choices, format: Format) -> list[str]:
    """Settle every decision, and return the notices."""
    for decision in decisions:
        if choices.kept_schemes:
            _keep_scheme(decision, choices, format)
        elif decision.keep is None or (decision.keep in _LOADERS_ONLY and format.holds_stacks):
            decision.settle(choices.scheme, None, _DEFAULT)
        else:
            decision.settle(None, decision.keep.reason, _UNSAFE if decision.keep is selection.FRAGILE else _BUILT_IN)
    by_name = {decision.weight.name: decision for decision in decisions}
    notices = []
    for rank, (glob, scheme) in enumerate(choices.rules, _FIRST_RULE):
        chosen, warnings = _reach(glob, [by_name[name] for name in matching("--rule", glob, by_name)], format)
        notices += warnings
        for decision in chosen:
            decision.settle(scheme, None, rank)
    for glob in choices.skip:
        for name in matching("--skip", glob, by_name):
            by_name[name].settle(None, by_name[name].reason or SKIPPED, _SKIP)
    sets = defaultdict(list)
    for decision in decisions:
        if decision.keep is None or decision.keep.matrix:
            sets[decision.set_name].append(decision)
    drawn = [member for members in sets.values() for member in _unify(members)]
    if drawn:
        notices.append(
            f"Engines load each fused set, and each layer's experts, as one. So {counted(len(drawn), 'tensor')} "
            f"followed a sibling: {listed(member.weight.name for member in drawn)}."
        )
    notices += _shrink_groups(sets.values(), format)
    misfits = [member for members in sets.values() for member in _fit(members, config, format)]
    for reason, count in Counter(f"{member.reason}" for member in misfits if member.reason != STACKED).items():
        names = dict.fromkeys(layer_pattern(member.weight.name) for member in misfits if member.reason == reason)
        outcome = f"use {format.fallback.name} instead" if format.fallback else "stay unquantized"
        notices.append(f"{counted(count, 'tensor')} {outcome}, since {reason}: {listed(names)}.")
    if not any(decision.scheme for decision in decisions):
        raise UsageError(_explain_nothing(decisions, format))
    return notices


def leading_scheme(decisions: list[Decision]) -> Scheme | None:
    """The routed experts' scheme, or else the commonest. transformers decodes what it merges with a config's first."""
    if routed := next((decision.scheme for decision in decisions if decision.scheme and decision.routed), None):
        return routed
    counts = Counter(decision.scheme for decision in decisions if decision.scheme)
    return max(counts, key=counts.__getitem__, default=None)


def _keep_scheme(decision: Decision, choices: Choices, format: Format) -> None:
    """Where only the format changes, a weight stays as the source has it, if the format's loaders can take that."""
    keep = decision.keep
    if keep and (decision.scheme is None or not (keep.linear or format.holds_stacks)):
        decision.settle(None, keep.reason, _BUILT_IN)
    elif decision.scheme is None:
        decision.settle(None, "not quantized in the source", _BUILT_IN)
    elif scheme := choices.kept_schemes.get(decision.scheme):
        decision.settle(scheme, None, _DEFAULT)
    else:
        decision.settle(None, f"{format.name} cannot hold its {decision.scheme.name}", _BUILT_IN)


def _reach(glob: str, matched: list[Decision], format: Format) -> tuple[list[Decision], list[str]]:
    """Which of its matches a rule selects. It takes a weight that loaders would misread only if it names no other."""
    barred = () if format.holds_stacks else (selection.CONV1D, selection.PARAMETER, selection.TIED)
    possible = [d for d in matched if d.keep is None or (d.keep.matrix and d.keep not in barred)]
    if not possible:
        first = matched[0]
        way_on = "Try --format native." if first.keep in barred else "Change the pattern."
        raise UsageError(
            f"--rule {glob!r} matches nothing that {format.name} can quantize: {first.weight.name} is "
            f"{first.keep and first.keep.reason}. {way_on}"
        )
    safe = [d for d in possible if d.keep is None or d.keep.linear or format.holds_stacks]
    if len(safe) == len(possible):
        return safe, []
    names = listed(d.weight.name for d in possible if d.keep and not d.keep.linear)
    if safe:
        return safe, [f"--rule {glob!r} passes over what may not be a linear; name it in a rule of its own: {names}."]
    return possible, [
        f"Warning: --rule {glob!r} quantizes {names}. Unless that is an nn.Linear, a loader may drop its scale and "
        "compute garbage. Check the model's answers."
    ]


def _unify(members: list[Decision]) -> list[Decision]:
    """Give a set one scheme, and return the members that this changed."""
    if len(members) == 1:
        return []
    leader = max(members, key=lambda member: member.rank)
    drawn = [member for member in members if member.scheme != leader.scheme]
    for member in drawn:
        member.settle(
            leader.scheme, None if leader.scheme else f"fused with a kept tensor ({leader.reason})", leader.rank
        )
    return drawn


def _shrink_groups(sets: Iterable[list[Decision]], format: Format) -> Iterator[str]:
    """Give each int4 set the largest group, up to the one asked for, that divides its inputs. Yields the notices."""
    shrunk: dict[int, list[str]] = defaultdict(list)
    for members in sets:
        scheme = members[0].scheme
        if scheme is None or scheme.name != INT4_GROUP.name:
            continue
        asked, inputs = scheme.block[1], gcd(*(member.sides[1] for member in members))
        candidates = (find_scheme(scheme.name, size) for size in INT4_GROUP_SIZES if size <= asked)
        fitting = next((other for other in candidates if inputs % format.multiples(other)[1] == 0), scheme)
        if fitting != scheme:
            _settle_all(members, fitting, f"groups of {fitting.block[1]}, since {asked} does not divide its inputs")
            shrunk[fitting.block[1]] += [member.weight.name for member in members]
    for size, names in shrunk.items():
        patterns = listed(dict.fromkeys(map(layer_pattern, names)))
        yield f"Groups of {size} are the largest that divide the inputs of {counted(len(names), 'tensor')}: {patterns}."


def _fit(members: list[Decision], config: Config, format: Format) -> list[Decision]:
    """Move a set that the format cannot hold to its fallback, and return the members that this changed."""
    if (scheme := members[0].scheme) is None:
        return []
    block_rows, block_cols = format.multiples(scheme)
    for member in members:
        outputs, inputs = member.sides
        if member.stack and not format.holds_stacks:
            split = find_split(config)
            slices = len(split.modules.get(member.weight.name.rpartition(".")[2], ())) if split else 0
            if not (split and slices and format.name in split.formats) or (
                member.inputs_first != split.stacked_transposed
            ):
                return _settle_all(members, None, STACKED)
            outputs //= slices
        if outputs % block_rows or inputs % block_cols:
            reason = f"{scheme.name} in {format.name} needs whole {block_rows}×{block_cols} blocks"
            return _settle_all(members, format.fallback, reason)
    return []


def _settle_all(members: list[Decision], scheme: Scheme | None, reason: str) -> list[Decision]:
    for member in members:
        member.settle(scheme, reason, member.rank)
    return members


def _explain_nothing(decisions: list[Decision], format: Format) -> str:
    if any(decision.reason == selection.CONV1D.reason for decision in decisions):
        return (
            f"This model's layers are Conv1D, stored [inputs, outputs], not nn.Linear. Loaders of {format.name} would "
            "drop their scales and compute garbage. Use --format native, and read the result with fp8q.load()."
        )
    examples = {d.reason: d.weight.name for d in decisions if d.keep is None or d.keep.matrix}
    kept = listed((f"{name} ({reason})" for reason, name in examples.items()), 4) or "it has no weight matrix"
    return f"Nothing is selected to quantize: {kept}. Select tensors with --rule GLOB=SCHEME, or change --skip or -s."
