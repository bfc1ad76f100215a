"""Refusing LoRA and other adapters. Quantized unmerged, one gives an output that loses the fine-tune or cannot load."""

import re
from collections.abc import Iterable

from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._errors import CheckpointError

_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
# How PEFT, diffusers, kohya's scripts and LyCORIS name an adapter's tensors, and the weights that PEFT wraps.
_TENSOR = re.compile(
    r"\.(base_layer\.weight|lora[._](A|B|down|up)(\.\w+)?\.weight|lora_embedding_[AB]|ia3_l|lokr_w1|hada_w1_a)\b"
)
_BUILT_WITH_ADAPTERS = {"phi4mm"}  # model types whose own code switches between adapters
_MERGE = "merge it first: `PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(merged)`"


def refuse_adapter_files(label: str, names: Iterable[str]) -> None:
    """Raise if the folder holds an adapter. `names` are its files, less those that the user has excluded."""
    present = set(names)
    if found := next((name for name in _FILES if name in present), None):
        remedy = f"To keep the fine-tune, {_MERGE}."
        if "config.json" in present:
            remedy += " For the base model alone, pass --exclude 'adapter_*'."
        raise CheckpointError(f"{label}: it holds an adapter ({found}), and fp8q takes only whole models. {remedy}")


def refuse_adapter_tensors(checkpoint: Checkpoint) -> None:
    if checkpoint.config.model_type in _BUILT_WITH_ADAPTERS:
        return
    if found := next(filter(_TENSOR.search, checkpoint.tensors), None):
        raise CheckpointError(
            f"{checkpoint.folder.label}: it holds an unmerged adapter ({found}), and fp8q takes only whole models. "
            "Load it with its base model, merge it with `merge_and_unload()` in PEFT or `fuse_lora()` in diffusers, "
            "and save the result with `save_pretrained()`."
        )
