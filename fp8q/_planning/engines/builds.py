"""How a serving engine would build a checkpoint: what it fuses, what it leaves dense, and its name for each part."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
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
from fp8q._weights import module_name

# vLLM and SGLang ask a config about these names to learn how a layer's routed experts are stored.
_FIRST_EXPERT = ("0.gate_proj", "0.up_proj", "0.down_proj")


class Build:
    def __init__(self, engine: str, config: Config, decisions: list[Decision]) -> None:
        table = engine_table(engine)
        self.engine = engine
        # A multimodal model's config may name its language model's class as well.
        rows = [table.architectures[name] for name in config.architectures if name in table.architectures]
        self.rules = _merged(rows)
        if (split := find_split(config)) and split.moved_under:
            self.rules.renamed[f"{NUMBER}.experts"] = f"{NUMBER}.{split.moved_under}.experts"
        keys = (*config.architectures, *sorted(config.model_types))
        self._drafts = list(dict.fromkeys(layer for key in keys for layer in table.drafts.get(key, ())))
        linears = [module_name(d.weight.name) for d in decisions if d.is_matrix and not d.routed]
        self.sets = list(_find_sets(linears, self.rules.sets))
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
            module = module_name(decision.weight.name)
            names = [module, *self._fused_names.get(module, ())]
        if decision.keep is MTP:
            names += [_in_draft(name, layer) for layer in self._drafts for name in names]
        for old, new in self.rules.renamed.items():
            names += [renamed for name in names if (renamed := _renamed(name, old, new)) != name]
        return names

    def builds_dense(self, decision: Decision) -> bool:
        """Whether the engine has nowhere to put this weight's scales."""
        return self._is_listed(decision, self.rules.dense)

    def builds_unnamed(self, decision: Decision) -> bool:
        """Whether the engine gives this weight the config's first scheme, whatever the config says of it."""
        return self._is_listed(decision, self.rules.unnamed)

    def _is_listed(self, decision: Decision, paths: list[str]) -> bool:
        if decision.routed or not paths:
            return False
        patterns = (unwrapped(layer_pattern(name, NUMBER)) for name in self.names(decision))
        return any(pattern in paths or pattern.partition(".")[0] in paths for pattern in patterns)


def find_builds(config: Config, decisions: list[Decision]) -> list[Build]:
    """A build for each swept engine that has the architecture."""
    having = (engine for engine in SWEPT if config.architecture in engine_table(engine).architectures)
    return [Build(engine, config, decisions) for engine in having]


def join_sets(decisions: list[Decision], builds: list[Build]) -> None:
    """Put into one set the weights that any of the engines joins."""
    set_of = _merge_sets(each for build in builds for each in build.sets)
    for decision in decisions:
        if not decision.routed:
            decision.joined = set_of.get(module_name(decision.weight.name))


def expert_names(experts: str) -> list[str]:
    """What engines call a layer's routed experts, whatever their projections are called on disk."""
    return [experts, *(f"{experts}.{projection}" for projection in _FIRST_EXPERT)]


def engine_names(decisions: list[Decision], builds: list[Build]) -> Iterator[tuple[Decision, list[str]]]:
    """Each linear, and one weight for each layer's routed experts, with all that the engines call it."""
    layers = {decision.experts: decision for decision in decisions if decision.routed and decision.is_matrix}
    for decision in layers.values():
        yield decision, [*expert_names(decision.set_name), *_names(decision, builds)]
    for decision in decisions:
        if decision.is_matrix and not decision.routed:
            # A bare parameter is no module, though an engine may rename it to one.
            yield decision, [name for name in _names(decision, builds) if name != decision.weight.name]


def _find_sets(modules: Collection[str], declared: Iterable[FusedSet]) -> Iterator[tuple[str, list[str]]]:
    """Each fused module that these modules form, with its members: the usual sets, then an architecture's own."""
    children = defaultdict(set)
    for module in modules:
        parent, _, leaf = module.rpartition(".")
        children[parent].add(leaf)
    declared = list(declared)
    for parent, leaves in children.items():
        start = f"{parent}." if parent else ""
        for name, members in FUSED_SETS.items():
            if len(present := [start + leaf for leaf in members if leaf in leaves]) > 1:
                yield start + name, present
        for each in declared:
            # Some members depend on the config. With half or fewer, this is another kind of layer with like names.
            present = [start + leaf for leaf in each.members if leaf in leaves]
            in_place = not each.parents or parent.rpartition(".")[2] in each.parents
            if in_place and len(present) > len(each.members) / 2:
                yield start + each.name, present


def _merge_sets(sets: Iterable[tuple[str, list[str]]]) -> dict[str, str]:
    """For each member, one name for all the sets that overlap with its own."""
    groups: dict[str, tuple[str, set[str]]] = {}
    for name, members in sets:
        overlapping = [groups[member] for member in members if member in groups]
        merged = set(members).union(*(others for _, others in overlapping))
        groups |= dict.fromkeys(merged, (overlapping[0][0] if overlapping else name, merged))
    return {member: name for member, (name, _) in groups.items()}


def _names(decision: Decision, builds: list[Build]) -> list[str]:
    return [name for build in builds for name in build.names(decision)]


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
