"""What a weight's name tells: its layer, and the fused set that it belongs to."""

import re
from collections.abc import Iterable

from fp8q._planning.model.families import FUSED_SETS
from fp8q._text import listed
from fp8q._weights import module_name

_LAYER = re.compile(r"\.layers\.(\d{1,9})\.", re.ASCII)
_FUSED_LEAF = {member: fused for fused, members in FUSED_SETS.items() for member in members}


def fused_name(weight_name: str) -> str:
    """The usual name for the module that holds this weight in an engine, whatever the architecture."""
    parent, dot, leaf = module_name(weight_name).rpartition(".")
    return f"{parent}{dot}{_FUSED_LEAF.get(leaf, leaf)}"


def layer_number(name: str) -> int:
    return int(layer[1]) if (layer := _LAYER.search(f".{name}")) else -1


def layer_pattern(name: str, placeholder: str = "*") -> str:
    """A name without its layer and expert numbers."""
    return ".".join([placeholder if segment.isdigit() else segment for segment in name.split(".")])


def listed_patterns(names: Iterable[str]) -> str:
    """A few of the names for a message, with one pattern for all that differ only in their numbers."""
    return listed(dict.fromkeys(map(layer_pattern, names)))
