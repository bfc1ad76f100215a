"""Weights that engines load as one, and that must therefore be quantized alike."""

from fp8q._checkpoint.weights import module_name
from fp8q._planning.experts import expert_layer, stack_layer
from fp8q._planning.families import FUSED_SETS

_FUSED_LEAF = {member: fused for fused, members in FUSED_SETS.items() for member in members}


def fused_name(weight_name: str) -> str:
    """The engine's name for the module that holds this weight. Weights that share it share a tensor-wide scale."""
    parent, dot, leaf = module_name(weight_name).rpartition(".")
    return parent + dot + _FUSED_LEAF.get(leaf, leaf)


def scheme_set(weight_name: str, stack: bool) -> str:
    """Weights that share this name share a scheme: a fused set, or all the routed experts of a layer."""
    return stack_layer(weight_name) if stack else expert_layer(weight_name) or fused_name(weight_name)
