"""Tensors that hold no weight: the scales of activations and of the KV cache, and a symmetric scheme's zeros."""

import re
from collections.abc import Iterator
from math import prod

from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.folder import MANIFEST
from fp8q._formats.format import Reader

_OF_A_LINEAR = re.compile(r"(input|output|activation)_(global_)?(scale|zero_point)|weight_(zero_point|shape|g_idx)")
_OF_A_STACK = re.compile(r"(\w+)_(input|activation)_scale")
_OF_THE_CACHE = re.compile(r"(k|v|q|kv)_(global_)?(scale|zero_point)")


def find_auxiliary(checkpoint: Checkpoint, reader: Reader, quantized_modules: set[str]) -> Iterator[str]:
    """The names of those that the config declares, and of those that another tool wrote without declaring them.

    Some models give the same names to parameters of their own. So an undeclared one counts only if it is a single
    value, and never in fp8q's own output, where the config declares all that there are.
    """
    foreign = MANIFEST not in checkpoint.folder.sizes
    for name, tensor in checkpoint.tensors.items():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight":
            continue
        if reader.is_auxiliary(name):
            declared = True
        elif _OF_THE_CACHE.fullmatch(leaf):
            declared = reader.declares_cache_scales
        elif _OF_A_LINEAR.fullmatch(leaf) and module in quantized_modules:
            declared = name in reader.input_scale_names(module)
        elif (match := _OF_A_STACK.fullmatch(leaf)) and f"{module}.{match[1]}" in quantized_modules:
            declared = True
        else:
            continue
        if declared or (foreign and (prod(tensor.shape) == 1 or leaf.startswith("weight"))):
            yield name
