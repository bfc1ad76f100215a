"""How a serving engine would build a checkpoint: what it fuses, what it leaves dense, and its name for each part."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

from fp8q._checkpoint.config import Config
from fp8q._formats.model_types import NUMBER, split_at_number
from fp8q._planning.engines.support import SWEPT
from fp8q._planning.engines.tables import FusedSet, ModelRules, engine_table, unwrapped
from fp8q._planning.model.decisions import Decision
from fp8q._planning.model.experts import find_split
from fp8q._planning.model.families import FUSED_SETS
from fp8q._planning.model.names import layer_pattern
from fp8q._planning.model.selection import MTP

# vLLM and SGLang ask a config about these names to learn how a layer's routed experts are stored.
_FIRST_EXPERT = ("0.gate_proj", "0.up_proj", "0.down_proj")

Siblings = dict[str, tuple[str, ...]]  # for each module with several linears, the last segments of their names
Fused = tuple[str, tuple[str, ...]]  # a fused module's name, and its members'


class Build:
    def __init__(self, engine: str, config: Config, siblings: Siblings) -> None:
        table = engine_table(engine)
        self.engine = engine
        # A multimodal model's config may name its language model's class as well.
        rows = [table.architectures[name] for name in config.architectures if name in table.architectures]
        self.rules = _merged(rows)
        if (split := find_split(config)) and split.moved_under:
            self.rules.renamed[f"{NUMBER}.experts"] = f"{NUMBER}.{split.moved_under}.experts"
        self._dense, self._unnamed = _Paths(self.rules.dense), _Paths(self.rules.unnamed)
        keys = (*config.architectures, *sorted(config.model_types))
        self._drafts = list(dict.fromkeys(layer for key in keys for layer in table.drafts.get(key, ())))
        self.sets = list(_find_sets(siblings, self.rules.sets))
        self._fused_names = defaultdict(list)
        for name, members in self.sets:
            for member in members:
                self._fused_names[member].append(name)

    @property
    def drops_cache_scales(self) -> bool:
        return "drops_cache_scales" in self.rules.traits

    def names(self, decision: Decision) -> list[str]:
        """The names under which the engine may ask the config about a weight."""
        if decision.experts:
            names = expert_names(decision.experts)
        else:
            names = [decision.module, *self._fused_names.get(decision.module, ())]
        if decision.keep is MTP:
            names += [_in_draft(name, layer) for layer in self._drafts for name in names]
        for old, new in self.rules.renamed.items():
            names += [renamed for name in names if (renamed := _renamed(name, old, new)) != name]
        return names

    def names_like(self, other: "Build") -> bool:
        """Whether the two engines have the same names for every weight."""
        return (self.sets, self.rules.renamed, self._drafts) == (other.sets, other.rules.renamed, other._drafts)

    def builds_dense(self, decision: Decision) -> bool:
        """Whether the engine has nowhere to put this weight's scales."""
        return not decision.routed and self._dense.lists_any(self.names(decision))

    def builds_unnamed(self, decision: Decision) -> bool:
        """Whether the engine gives this weight the config's first scheme, whatever the config says of it."""
        return not decision.routed and self._unnamed.lists_any(self.names(decision))


class _Paths:
    """A list of modules and towers in an engine's table."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths
        # Most names lack every path's last word, which is quick to see.
        words = {path.rstrip(f".{NUMBER}").rpartition(".")[2] for path in paths}
        self._has_word = re.compile("|".join(map(re.escape, sorted(words)))).search

    def lists_any(self, names: list[str]) -> bool:
        if not self._paths:
            return False
        for name in filter(self._has_word, names):
            pattern = unwrapped(layer_pattern(name, NUMBER))
            if pattern in self._paths or pattern.partition(".")[0] in self._paths:
                return True
        return False


def find_builds(config: Config, decisions: list[Decision]) -> list[Build]:
    """A build for each swept engine that has the architecture."""
    having = [engine for engine in SWEPT if config.architecture in engine_table(engine).architectures]
    siblings = _find_siblings(decisions) if having else {}
    return [Build(engine, config, siblings) for engine in having]


def join_sets(decisions: list[Decision], builds: list[Build]) -> None:
    """Put into one set the weights that any of the engines joins."""
    set_of = _merge_sets(dict.fromkeys(each for build in builds for each in build.sets))
    if not set_of:
        return
    for decision in decisions:
        if not decision.routed and (joined := set_of.get(decision.module)):
            decision.joined = decision.set_name = joined


def expert_names(experts: str) -> list[str]:
    """What engines call a layer's routed experts, whatever their projections are called on disk."""
    return [experts, *(f"{experts}.{projection}" for projection in _FIRST_EXPERT)]


def engine_names(decisions: list[Decision], builds: list[Build]) -> list[str]:
    """All that the engines call these weights: each layer's routed experts, and then each linear."""
    builds = [build for number, build in enumerate(builds) if not any(map(build.names_like, builds[:number]))]
    layers = {decision.experts: decision for decision in decisions if decision.routed and decision.is_matrix}
    names = []
    for decision in layers.values():
        names += expert_names(decision.set_name)
        names += [name for build in builds for name in build.names(decision)]
    linears = [decision for decision in decisions if decision.is_matrix and not decision.routed]
    # A bare parameter is no module, though an engine may rename it to one.
    return names + [name for d in linears for build in builds for name in build.names(d) if name != d.weight.name]


def _find_siblings(decisions: list[Decision]) -> Siblings:
    children = defaultdict(list)
    for decision in decisions:
        if decision.is_matrix and not decision.routed:
            parent, _, leaf = decision.module.rpartition(".")
            children[parent].append(leaf)
    return {parent: tuple(leaves) for parent, leaves in children.items() if len(leaves) > 1}


def _find_sets(siblings: Siblings, declared: list[FusedSet]) -> Iterator[Fused]:
    """Each fused module that these linears form. Most layers are alike, so each kind is searched once."""
    sets_among = cache(lambda holder, leaves: list(_sets_among(holder, set(leaves), declared)))
    for parent, leaves in siblings.items():
        start = f"{parent}." if parent else ""
        for name, members in sets_among(parent.rpartition(".")[2], leaves):
            yield start + name, tuple([start + member for member in members])


def _sets_among(holder: str, leaves: set[str], declared: list[FusedSet]) -> Iterator[Fused]:
    """The usual sets, then an architecture's own, in a module whose name ends in `holder`. Names are last segments."""
    for name, members in FUSED_SETS.items():
        if len(present := tuple(leaf for leaf in members if leaf in leaves)) > 1:
            yield name, present
    for each in declared:
        # Some members depend on the config. With half or fewer, this is another kind of layer with like names.
        present = tuple(leaf for leaf in each.members if leaf in leaves)
        if (not each.parents or holder in each.parents) and len(present) > len(each.members) / 2:
            yield each.name, present


def _merge_sets(sets: Iterable[Fused]) -> dict[str, str]:
    """For each member, one name for all the sets that overlap with its own."""
    groups: dict[str, Fused] = {}
    for name, members in sets:
        if not groups.keys().isdisjoint(members):
            overlapping = [groups[member] for member in members if member in groups]
            name = overlapping[0][0]
            members = tuple(set(members).union(*(others for _, others in overlapping)))
        groups |= dict.fromkeys(members, (name, members))
    return {member: name for member, (name, _) in groups.items()}


def _merged(rows: list[ModelRules]) -> ModelRules:
    return ModelRules(
        sets=[each for row in rows for each in row.sets],
        dense=[path for row in rows for path in row.dense],
        unnamed=[path for row in rows for path in row.unnamed],
        renamed={old: new for row in rows for old, new in row.renamed.items()},
        traits=[trait for row in rows for trait in row.traits],
    )


def _in_draft(name: str, layer: str) -> str:
    """`model.layers.61.mlp` as `model.decoder.mlp`, for the layer `model.decoder`."""
    _, number, tail = split_at_number(name)
    return layer.replace(NUMBER, number) + tail if number else name


def _renamed(name: str, old: str, new: str) -> str:
    return _segments(old).sub(lambda match: new.replace(NUMBER, match[1]) if match.groups() else new, name, count=1)


@cache
def _segments(path: str) -> re.Pattern[str]:
    """Matches this run of whole segments, and captures the number that `#` stands for."""
    pattern = r"(\d+)".join(map(re.escape, path.split(NUMBER)))
    return re.compile(rf"(?<![^.]){pattern}(?![^.])")
