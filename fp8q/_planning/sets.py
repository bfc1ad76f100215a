"""Weights that engines load as one, and that must therefore be quantized alike."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from fp8q._planning.engine_tables import FusedSet
from fp8q._planning.families import FUSED_SETS
from fp8q._weights import module_name

_FUSED_LEAF = {member: fused for fused, members in FUSED_SETS.items() for member in members}


def fused_name(weight_name: str) -> str:
    """The usual name for the module that holds this weight in an engine, whatever the architecture."""
    parent, dot, leaf = module_name(weight_name).rpartition(".")
    return parent + dot + _FUSED_LEAF.get(leaf, leaf)


def find_sets(modules: Collection[str], declared: Iterable[FusedSet]) -> Iterator[tuple[str, list[str]]]:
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


def merge_sets(sets: Iterable[tuple[str, list[str]]]) -> dict[str, str]:
    """For each member, one name for all the sets that overlap with its own."""
    groups: dict[str, tuple[str, set[str]]] = {}
    for name, members in sets:
        overlapping = [groups[member] for member in members if member in groups]
        merged = set(members).union(*(others for _, others in overlapping))
        groups |= dict.fromkeys(merged, (overlapping[0][0] if overlapping else name, merged))
    return {member: name for member, (name, _) in groups.items()}
