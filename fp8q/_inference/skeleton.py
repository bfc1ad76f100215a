"""A transformers model with no weights, and its division into the layers that are loaded one at a time."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from transformers import GenerationMixin, initialization
from transformers.core_model_loading import build_glob_alternation

from fp8q._inference.architecture import Architecture
from fp8q._inference.transformers_extra import TRANSFORMERS_LOCK


def build_skeleton(architecture: Architecture, dtype: torch.dtype) -> Any:
    """What a checkpoint holds is on the meta device. What is computed, such as rotary frequencies, is on the CPU."""
    with TRANSFORMERS_LOCK, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        with torch.device("meta"), initialization.meta_device_safe_creation_ops():
            model = architecture.model_class._from_config(
                deepcopy(architecture.config), dtype=dtype, experts_implementation="eager"
            )
        stored = model.state_dict(keep_vars=True)
        for tensor in stored.values():
            tensor._is_hf_initialized = True
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            if name not in stored:
                bind(model, name, torch.empty_like(buffer, device="cpu"))
        with torch.device("cpu"):
            model.initialize_weights()
    if kept_in_fp32 := model._get_dtype_plan(dtype):
        pattern, _, _ = build_glob_alternation(list(kept_in_fp32))
        for name in filter(pattern.search, stored):
            bind(model, name, stored[name].float())
    return model.eval().requires_grad_(False)


def find_text_model(model: Any) -> Any:
    """The model that predicts text: this one, or its first such part if it only wraps others, as speech models do."""
    runnable = (module for module in model.modules() if type(module).forward is not torch.nn.Module.forward)
    return next((module for module in runnable if isinstance(module, GenerationMixin) or module is model), model)


def bind(model: Any, name: str, value: torch.Tensor) -> None:
    """Set a parameter or a buffer, without a copy."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    if leaf in module._parameters:
        module._parameters[leaf] = torch.nn.Parameter(value, requires_grad=False)
    else:
        module._buffers[leaf] = value


def find_layers(model: Any) -> dict[str, list[str]]:
    """By module name, in the model's order: the parameters that are loaded together.

    A layer is an item of an outermost ModuleList, or a module outside those with parameters of its own, such as the
    embedding or the head.
    """
    stored = model.state_dict()
    layers = {path: [name for name in names if name in stored] for path, names in _walk(model, "")}
    return {path: names for path, names in layers.items() if names}


def _walk(module: torch.nn.Module, path: str) -> Iterator[tuple[str, list[str]]]:
    yield path, _tensor_names(module, path, recurse=False)
    for leaf, child in module.named_children():
        child_path = f"{path}.{leaf}" if path else leaf
        if isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList):
            yield child_path, _tensor_names(child, child_path, recurse=True)
        else:
            yield from _walk(child, child_path)


def _tensor_names(module: torch.nn.Module, path: str, recurse: bool) -> list[str]:
    parameters = module.named_parameters(path, recurse, remove_duplicate=False)
    buffers = module.named_buffers(path, recurse, remove_duplicate=False)
    return [name for name, _ in chain(parameters, buffers)]
