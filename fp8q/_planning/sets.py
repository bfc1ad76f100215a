"""Weights that engines load as one, and that must therefore be quantized alike."""

from fp8q._planning.families import FUSED_SETS
from fp8q._weights import module_name

_FUSED_LEAF = {member: fused for fused, members in FUSED_SETS.items() for member in members}


def fused_name(weight_name: str) -> str:
    """The engine's name for the module that holds this weight. Weights that share it share a tensor-wide scale."""
    parent, dot, leaf = module_name(weight_name).rpartition(".")
    return parent + dot + _FUSED_LEAF.get(leaf, leaf)
