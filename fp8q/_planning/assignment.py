"""Give each weight its scheme: the built-in rules, then the user's, then what the format and the engines can take."""

from collections import defaultdict
from collections.abc import Iterator
from math import gcd
from operator import attrgetter
from typing import NamedTuple

from fp8q._checkpoint.config import Config
from fp8q._errors import UsageError
from fp8q._formats.format import Format
from fp8q._planning.choices import Choices
from fp8q._planning.engines.builds import Build
from fp8q._planning.fallbacks import STACKED, Fallback, Fallbacks
from fp8q._planning.globs import matching
from fp8q._planning.model import selection
from fp8q._planning.model.decisions import Decision, Rank, group_sets
from fp8q._planning.model.names import listed_patterns
from fp8q._schemes import INT4_GROUP, INT4_GROUP_SIZES, find_scheme
from fp8q._text import counted, listed

SKIPPED = "--skip"
WIDENED = "--target-size"

# Linears that only a loader has trouble with.
_LOADERS_ONLY = (selection.CONV1D, selection.FRAGILE)


class Notice(NamedTuple):
    text: str
    departs: bool = False  # the plan differs from what was asked for, which `--strict` refuses
    shown: bool = True


def assign(
    decisions: list[Decision], config: Config, choices: Choices, format: Format, builds: list[Build]
) -> list[str]:
    """Set the scheme of every decision, and return the notices."""
    _apply_built_in(decisions, choices, format)
    notices = list(_apply_options(decisions, choices, format))
    sets = group_sets(decisions)
    notices += _unify(sets)
    _widen(sets, choices)
    notices += _shrink_groups(sets, format)
    notices += _fall_back(sets, Fallbacks(config, format, builds, choices.engines), bool(choices.engines))
    if choices.strict and (departures := [notice.text for notice in notices if notice.departs]):
        raise UsageError(f"{departures[0]} --strict forbids that. Change -s or --rule to suit them, or --skip them.")
    if not any(decision.scheme for decision in decisions):
        raise UsageError(_explain_nothing(decisions, format))
    return [notice.text for notice in notices if notice.shown]


def _apply_built_in(decisions: list[Decision], choices: Choices, format: Format) -> None:
    allowed = _LOADERS_ONLY if format.holds_stacks else ()
    for decision in decisions:
        if choices.kept_schemes:
            _keep_scheme(decision, choices, format)
        elif (keep := decision.keep) is None or keep in allowed:
            decision.settle(choices.scheme, None, Rank.DEFAULT)
        else:
            decision.settle(None, keep.reason, Rank.UNSAFE if keep is selection.FRAGILE else Rank.BUILT_IN)


def _keep_scheme(decision: Decision, choices: Choices, format: Format) -> None:
    """Where only the format changes, a weight stays as the source has it, if the format's loaders can take that."""
    keep = decision.keep
    if keep and (decision.scheme is None or not (keep.linear or (keep.matrix and format.holds_stacks))):
        decision.settle(None, keep.reason, Rank.BUILT_IN)
    elif decision.scheme is None:
        decision.settle(None, "not quantized in the source", Rank.BUILT_IN)
    elif scheme := choices.kept_schemes.get(decision.scheme):
        decision.settle(scheme, None, Rank.DEFAULT)
    else:
        decision.settle(None, f"{format.name} cannot hold its {decision.scheme.name}", Rank.BUILT_IN)


def _apply_options(decisions: list[Decision], choices: Choices, format: Format) -> Iterator[Notice]:
    """Apply each `--rule` in turn, and then `--skip`."""
    if not (choices.rules or choices.skip):
        return
    by_name = {decision.weight.name: decision for decision in decisions}
    for rank, (glob, scheme) in enumerate(choices.rules, Rank.FIRST_RULE):
        matched = [by_name[name] for name in matching("--rule", glob, by_name)]
        chosen, notices = _select_for_rule(glob, matched, format)
        yield from notices
        for decision in chosen:
            decision.settle(scheme, None, rank)
            decision.rule = glob
    for glob in choices.skip:
        for decision in (by_name[name] for name in matching("--skip", glob, by_name)):
            decision.settle(None, decision.reason or SKIPPED, Rank.SKIP)
            decision.rule = None


def _select_for_rule(glob: str, matched: list[Decision], format: Format) -> tuple[list[Decision], list[Notice]]:
    """The matches that a rule selects, and notices. Possible non-linears are selected only if nothing else matches."""
    barred = () if format.holds_stacks else (selection.CONV1D, selection.PARAMETER, selection.TIED)
    possible = [decision for decision in matched if decision.is_matrix and decision.keep not in barred]
    if not possible:
        first = matched[0]
        remedy = "Try --format native." if first.keep in barred else "Change the pattern."
        raise UsageError(
            f"--rule {glob!r} matches nothing that {format.name} can quantize: {first.weight.name} is "
            f"{first.keep and first.keep.reason}. {remedy}"
        )
    safe = [d for d in possible if d.keep is None or d.keep.linear or format.holds_stacks]
    if len(safe) == len(possible):
        return safe, []
    names = listed(d.weight.name for d in possible if d.keep and not d.keep.linear)
    if safe:
        text = f"--rule {glob!r} skips tensors that may not be linear layers; each needs a rule of its own: {names}."
        return safe, [Notice(text, departs=True)]
    text = (
        f"Warning: --rule {glob!r} quantizes {names}. Unless that is an nn.Linear, a loader may drop its scale and "
        "compute garbage. Check the model's answers."
    )
    return possible, [Notice(text)]


def _unify(sets: list[list[Decision]]) -> Iterator[Notice]:
    """Give each set the scheme of its member of the highest rank."""
    changed = []
    for members in sets:
        if len(members) == 1:
            continue
        leader = max(members, key=attrgetter("rank"))
        reason = None if leader.scheme else f"fused with a kept tensor ({leader.reason})"
        for member in members:
            if member.scheme != leader.scheme:
                member.settle(leader.scheme, reason, leader.rank)
                changed.append(member)
    if changed:
        names = listed(member.weight.name for member in changed)
        text = (
            "Engines need one scheme for layers that they fuse, such as q, k and v, and for a layer's experts. "
            f"So {counted(len(changed), 'tensor')} changed to match the rest of the set: {names}."
        )
        yield Notice(text, departs=any(member.rule for member in changed))


def _widen(sets: list[list[Decision]], choices: Choices) -> None:
    """Move to FP8 the sets that --target-size has chosen."""
    if not choices.widened:
        return
    for members in sets:
        if members[0].set_name in choices.widened:
            for member in members:
                member.settle(choices.wider, WIDENED, member.rank)


def _shrink_groups(sets: list[list[Decision]], format: Format) -> Iterator[Notice]:
    """Give each int4 set the largest group, up to the one asked for, that divides its inputs."""
    shrunk: dict[int, list[str]] = defaultdict(list)
    for members in sets:
        scheme = members[0].scheme
        if scheme is None or scheme.name != INT4_GROUP.name:
            continue
        asked, inputs = scheme.block[1], gcd(*(member.sides[1] for member in members))
        candidates = (find_scheme(scheme.name, size) for size in INT4_GROUP_SIZES if size <= asked)
        fitting = next((other for other in candidates if inputs % format.multiples(other)[1] == 0), scheme)
        if fitting != scheme:
            reason = f"groups of {fitting.block[1]}, since {asked} does not divide its inputs"
            for member in members:
                member.settle(fitting, reason, member.rank)
                shrunk[fitting.block[1]].append(member.weight.name)
    for size, names in shrunk.items():
        patterns = listed_patterns(names)
        count = counted(len(names), "tensor")
        yield Notice(f"Groups of {size} are the largest that divide the inputs of {count}: {patterns}.", departs=True)


def _fall_back(sets: list[list[Decision]], fallbacks: Fallbacks, for_engines: bool) -> Iterator[Notice]:
    """Give each set whose scheme the format or an engine cannot take its fallback."""
    moved: dict[Fallback, list[Decision]] = defaultdict(list)
    for members in sets:
        if (scheme := members[0].scheme) and (fallback := fallbacks.find(members, scheme)):
            moved[fallback] += members
    if not moved:
        return
    lost = sum(len(members) for fallback, members in moved.items() if fallback.scheme is None)
    if not for_engines and lost == sum(len(members) for members in sets if members[0].scheme):
        # Nothing would be left to quantize. The output can still serve transformers, so the engines give way.
        moved = {fallback: members for fallback, members in moved.items() if not fallback.built_in}
    for fallback, members in moved.items():
        for member in members:
            member.settle(fallback.scheme, fallback.reason, member.rank)
    in_effect = {member.rule for members in sets for member in members if member.scheme}
    for fallback, members in moved.items():
        rules = list(dict.fromkeys(member.rule for member in members if member.rule))
        names = listed_patterns(member.weight.name for member in members)
        change = f"use {fallback.scheme.name} instead" if fallback.scheme else "stay unquantized"
        why = f"they are {STACKED}" if fallback.reason == STACKED else fallback.reason
        text = f"{counted(len(members), 'tensor')} {change}, since {why}: {names}."
        if void := [rule for rule in rules if rule not in in_effect]:
            raise UsageError(f"--rule {void[0]!r} would quantize nothing. {text} Drop it, or try --format native.")
        if rules:
            text += f" That overrides --rule {rules[0]!r}."
        # Stacks that stay unquantized have a warning of their own, with their share of the model.
        shown = bool(rules) or fallback.reason != STACKED
        yield Notice(text, departs=bool(rules) or not fallback.built_in, shown=shown)


def _explain_nothing(decisions: list[Decision], format: Format) -> str:
    if any(decision.reason == selection.CONV1D.reason for decision in decisions):
        return (
            f"This model's layers are Conv1D, stored [inputs, outputs], not nn.Linear. Loaders of {format.name} would "
            "drop their scales and compute garbage. Use --format native, and read the result with fp8q.load()."
        )
    examples = {decision.reason: decision.weight.name for decision in decisions if decision.is_matrix}
    kept = listed((f"{name} ({reason})" for reason, name in examples.items()), 4) or "it has no weight matrix"
    return f"Nothing is selected to quantize: {kept}. Select tensors with --rule GLOB=SCHEME, or change --skip or -s."
