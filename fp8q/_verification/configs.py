"""An output's config against its source's. The tensors have the source's shapes, so the config must describe those."""

import json
import re
from collections.abc import Iterator
from typing import Any

from fp8q._checkpoint.config import Config
from fp8q._formats.reading import Model
from fp8q._text import listed

# Fields from which a loader builds the model's modules and their shapes.
_STRUCTURAL = re.compile(
    r"(^|_)(layers?|heads?|experts|dim|rank|depth|bias|act|activation)$"
    r"|(hidden|intermediate|vocab|head|patch|state)_size$"
    r"|^(d_model|d_ff|d_kv|n_embd|n_inner|layer_types|first_k_dense_replace|mlp_only_layers|decoder_sparse_step)$"
)
# Fields that any tool rewrites as it saves.
_BOOKKEEPING = re.compile(r"^(_.*|(quantization|compression)_config|(torch_)?dtype|.*_version|use_cache|auto_map)$")
_TIED = "tie_word_embeddings"


def compare_configs(output: Model, source: Model) -> tuple[list[str], list[str]]:
    """Problems for the fields that decide the model's structure, and one notice for any others that differ."""
    if not (output.checkpoint.config.present and source.checkpoint.config.present):
        return [], []
    ours, theirs = _fields(output.checkpoint.config), _fields(source.checkpoint.config)
    leaves = {path[-1] for path in ours}
    problems, others = [], []
    for path, original in theirs.items():
        name = ".".join(path)
        if path not in ours:
            # transformers moves fields between sections, and leaves out those that have their default value.
            if _STRUCTURAL.search(path[-1]) and path[-1] not in leaves:
                others.append(f"{name} is missing")
        elif ours[path] != original:
            change = f"{name} is {_show(ours[path])}, not {_show(original)}"
            if _changes_structure(path, ours[path], output):
                problems.append(f"config.json does not describe the source's tensors: {change}.")
            else:
                others.append(change)
    return problems, [f"config.json differs from the source's: {listed(others, 5)}."] if others else []


def _changes_structure(path: tuple[str, ...], value: Any, output: Model) -> bool:
    if path[-1] == _TIED:  # a tool may untie the head, if it then stores one
        return bool(value) or not any("lm_head" in name for name in output.checkpoint.tensors)
    return path == ("model_type",) or bool(_STRUCTURAL.search(path[-1]))


def _fields(config: Config) -> dict[tuple[str, ...], Any]:
    """The values that are set, at any depth, by their keys."""

    def walk(section: dict[str, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
        for key, value in section.items():
            if value is None or _BOOKKEEPING.match(key):
                continue
            if isinstance(value, dict):
                yield from walk(value, (*path, key))
            else:
                yield (*path, key), value

    return dict(walk(config.document, ()))


def _show(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
