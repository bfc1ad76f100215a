"""`--target-size`: which sets move from a 4-bit scheme to FP8, given each one's effect on the model.

It is a knapsack, filled greedily by effect per byte. A mix is accepted only once the planner has laid it out, so its
size and the engines that load it are exact.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from fp8q._engines import TRANSFORMERS
from fp8q._errors import UsageError
from fp8q._formats.model_types import ends_like, loader_rules
from fp8q._formats.reading import Model
from fp8q._planning.choices import Choices
from fp8q._planning.engines.builds import find_builds, join_sets
from fp8q._planning.fallbacks import STACKED
from fp8q._planning.globs import matching
from fp8q._planning.kept_stacks import quantizing_stacks
from fp8q._planning.model.decisions import group_sets, survey_restacked
from fp8q._planning.model.names import layer_pattern
from fp8q._planning.plan import Plan, Step
from fp8q._planning.quantization import plan_quantization
from fp8q._text import format_size
from fp8q._weights import Quantized, module_name, scheme_name, stored_tensors

_UNITS = {"GB": 10**9, "MB": 10**6, "kB": 10**3, "B": 1}


class Move(NamedTuple):
    """Fused sets that go to FP8 together, or not at all. Usually there is just one."""

    sets: tuple[str, ...]
    extra_bytes: int


class Mixes:
    """The mixes that one model and one choice of options allow. It reads no weights."""

    def __init__(self, model: Model, choices: Choices) -> None:
        assert choices.target_size
        self._model, self._choices, self.target_size = model, choices, choices.target_size
        self._cached_plan = lru_cache(2)(lambda sets: plan_quantization(model, replace(choices, widened=sets)))
        self.narrowest = self.plan(())
        self._check_size()
        decisions = survey_restacked(model)
        self._builds = find_builds(model.checkpoint.config, decisions)
        if self.narrowest.format and self.narrowest.format.needs_config:
            join_sets(decisions, self._builds)
        self._members = {members[0].set_name: members for members in group_sets(decisions)}
        self.extra_bytes = self._count_extra_bytes(self._open_sets())  # by set
        self._engines = set(choices.engines or self.narrowest.engines)
        self._moves = self._find_moves()
        self.all_fit = self._works(self.extra_bytes)
        if not self.all_fit:
            self._drop_unable_engines()

    @property
    def needs_ranking(self) -> bool:
        """Whether there is a choice to make."""
        return not self.all_fit and bool(_fill(self._moves, self.target_size - self.narrowest.size))

    @property
    def ties_experts(self) -> bool:
        """Whether transformers is the reason that the routed experts of several layers are one move."""
        return TRANSFORMERS in self._engines and len(self._expert_sets()) > 1

    def plan(self, widened: Iterable[str]) -> Plan:
        return self._cached_plan(frozenset(widened))

    def narrow_steps(self) -> dict[str, list[Step]]:
        """The 4-bit steps of each set that may move."""
        steps = _by_name(self.narrowest)
        return {name: [steps[member.weight.name] for member in self._members[name]] for name in self.extra_bytes}

    def choose(self, effects: Mapping[str, float]) -> list[str]:
        """The sets to widen, by their effect for each byte, until no other fits. A missing effect counts as zero."""
        if self.all_fit:
            return list(self.extra_bytes)

        def effect_per_byte(move: Move) -> float:
            return sum(effects.get(name, 0) for name in move.sets) / max(1, move.extra_bytes)

        ranked = sorted(self._moves, key=effect_per_byte, reverse=True)
        chosen: list[str] = []
        while moves := _fill(ranked, self.target_size - self.plan(chosen).size):
            count = self._count_working(chosen, moves)
            chosen += _sets_of(moves[:count])
            done = set(moves[: count + 1])
            if count < len(moves) and not self._loads([*chosen, *moves[count].sets]):
                # What an engine refuses in one layer, it would refuse in the others.
                kind = layer_pattern(moves[count].sets[0])
                done.update(move for move in ranked if layer_pattern(move.sets[0]) == kind)
            ranked = [move for move in ranked if move not in done]
        return chosen

    def _count_working(self, chosen: list[str], moves: list[Move]) -> int:
        """How many of these moves can follow `chosen`. Their bytes are estimates, which the plan may exceed."""

        def fails(last: int) -> bool:
            return not self._works([*chosen, *_sets_of(moves[: last + 1])])

        return bisect_left(range(len(moves)), True, key=fails) if fails(len(moves) - 1) else len(moves)

    def _works(self, widened: Collection[str]) -> bool:
        return self.plan(widened).size <= self.target_size and self._loads(widened)

    def _loads(self, widened: Collection[str]) -> bool:
        return self._engines <= set(self.plan(widened).engines)

    def _check_size(self) -> None:
        least, scheme = self.narrowest.size, self._choices.scheme.name
        if least <= self.target_size:
            return
        kept = sum(step.target.size for step in self.narrowest.steps if not isinstance(step.target, Quantized))
        raise UsageError(
            f"--target-size {format_size(self.target_size)} is too small. The least with {scheme} and these options is "
            f"{least:,} bytes, of which {format_size(kept)} are tensors that stay unquantized. "
            f"Pass --target-size {_rounded_up(least)} or more.{self._about_stacks()}"
        )

    def _about_stacks(self) -> str:
        """A sentence on how to get below the least size, if that holds unquantized experts."""
        has_stacks = any(step.reason == STACKED for step in self.narrowest.steps)
        if not (has_stacks and (found := quantizing_stacks(self._model, self._choices))):
            return ""
        changes, plan = found
        flags = f"-s {changes.get('scheme', self._choices.scheme.name)} --engine {changes['engine']}"
        return f" Or quantize the stacked experts too: {flags} alone gives {format_size(plan.size)}."

    def _open_sets(self) -> list[str]:
        """The sets that have the 4-bit scheme, and that no --rule has named."""
        steps = _by_name(self.narrowest)
        ruled = {name for glob, _ in self._choices.rules for name in matching("--rule", glob, steps)}
        narrow = {name for name, step in steps.items() if scheme_name(step.target) == self._choices.scheme.name} - ruled
        return [name for name, members in self._members.items() if all(m.weight.name in narrow for m in members)]

    def _count_extra_bytes(self, sets: list[str]) -> dict[str, int]:
        """The bytes that each set adds, if it can move. The change in the headers is shared out by tensor."""
        widest = self.plan(sets)
        narrow, wide = _by_name(self.narrowest), _by_name(widest)
        data, entries = {}, {}
        for name in sets:
            weights = [member.weight.name for member in self._members[name]]
            if scheme_name(wide[weights[0]].target) == self._choices.wider.name:
                data[name] = sum(_data_bytes(wide[weight]) - _data_bytes(narrow[weight]) for weight in weights)
                entries[name] = sum(len(stored_tensors(narrow[weight].target)) for weight in weights)
        headers, total = _header_bytes(widest) - _header_bytes(self.narrowest), sum(entries.values())
        return {name: data[name] + headers * entries[name] // total for name in data}

    def _find_moves(self) -> list[Move]:
        """Some loaders give certain sets the config's first scheme, so those must all have that one.

        It is the scheme of the first routed experts, or else the commonest; see `leading_scheme`.
        """
        experts = self._expert_sets()
        following = [name for name in self.extra_bytes if name not in experts and self._takes_first_scheme(name)]
        tied = [*(experts if TRANSFORMERS in self._engines else experts[:1]), *following]
        groups: list[tuple[str, ...]] = [(name,) for name in self.extra_bytes if name not in tied]
        if experts:
            groups.append(tuple(tied))
        return [Move(sets, sum(self.extra_bytes[name] for name in sets)) for sets in groups]

    def _expert_sets(self) -> list[str]:
        return [name for name in self.extra_bytes if self._members[name][0].routed]

    def _takes_first_scheme(self, name: str) -> bool:
        converted = loader_rules(self._model.checkpoint.config).converted if TRANSFORMERS in self._engines else []
        builds = [build for build in self._builds if build.engine in self._engines]
        return any(
            ends_like(module_name(member.weight.name), converted) or any(b.builds_unnamed(member) for b in builds)
            for member in self._members[name]
        )

    def _drop_unable_engines(self) -> None:
        """Let go of the engines that load no mix at all, unless --engine names them or no other is left."""
        if not self._moves:
            return
        smallest = min(self._moves, key=lambda move: move.extra_bytes)
        able = set(self.plan(smallest.sets).engines)
        if unable := [engine for engine in self._choices.engines if engine not in able]:
            raise self._no_mix(f"--engine {unable[0].lower()}: {unable[0]} cannot load this model")
        if self._engines and not self._engines & able:
            raise self._no_mix("No engine loads this model in this format")
        self._engines &= able
        self._moves = self._find_moves()
        self.all_fit = self._works(self.extra_bytes)

    def _no_mix(self, cause: str) -> UsageError:
        narrow, wide = self._choices.scheme.name, self._choices.wider.name
        return UsageError(
            f"{cause} as a mix of {narrow} and {wide}. Leave --target-size out: -s {narrow} gives "
            f"{format_size(self.narrowest.size)}, and -s {wide} gives {format_size(self.plan(self.extra_bytes).size)}."
        )


def _fill(ranked: list[Move], room: int) -> list[Move]:
    """Take each move in turn, if it still fits."""
    taken = []
    for move in ranked:
        if move.extra_bytes <= room:
            room -= move.extra_bytes
            taken.append(move)
    return taken


def _sets_of(moves: list[Move]) -> list[str]:
    return [name for move in moves for name in move.sets]


def _by_name(plan: Plan) -> dict[str, Step]:
    return {step.source.name: step for step in plan.steps}


def _data_bytes(step: Step) -> int:
    return step.target.size + sum(scale.tensor.size for scale in step.scales)


def _header_bytes(plan: Plan) -> int:
    return sum(len(shard.header) for shard in plan.shards)


def _rounded_up(size: int) -> str:
    """A size to type, which is not below this one."""
    unit = next(unit for unit, factor in _UNITS.items() if size >= factor)
    tenths = ceil(size * 10 / _UNITS[unit])
    return f"{tenths / 10:g}{unit}"
