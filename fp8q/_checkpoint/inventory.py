"""Which of a folder's files are the weights."""

import re
from collections.abc import Collection

from fp8q._checkpoint.folder import Folder
from fp8q._checkpoint.side_files import TENSOR_FILE
from fp8q._errors import CheckpointError
from fp8q._text import listed

CONFIG = "config.json"
INDEX_SUFFIX = ".index.json"
TRANSFORMERS_WEIGHTS = "model.safetensors"

_USUAL_NAMES = (TRANSFORMERS_WEIGHTS, "diffusion_pytorch_model.safetensors")
_NUMBERED = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})(.*\.safetensors)")
_INDEX = re.compile(r"[^/.][^/]*\.safetensors\.index(\.\w+)?\.json")


def find_index(folder: Folder) -> str | None:
    for name in _USUAL_NAMES:
        if name + INDEX_SUFFIX in folder.sizes:
            return name + INDEX_SUFFIX
        if name in folder.sizes:
            return None
    return next(filter(_INDEX.fullmatch, folder.sizes), None)


def find_shards(folder: Folder) -> list[str]:
    """The weight files of a folder that has no index."""
    if usual := [name for name in _USUAL_NAMES if name in folder.sizes]:
        return usual[:1]
    # macOS leaves "._name" companions on file systems that lack extended attributes.
    shards = [name for name in folder.sizes if name.endswith(".safetensors") and "/" not in name and name[:2] != "._"]
    if not shards or ("model_index.json" in folder.sizes and CONFIG not in folder.sizes):
        raise CheckpointError(f"{folder.label}: {_explain_absence(folder.sizes)}")
    numbered = [match for match in map(_NUMBERED.fullmatch, shards) if match]
    if not numbered or folder.label.endswith(shards[0]):  # one shard of a set may be asked for by name
        return shards
    stem, digits, count, tail = numbered[0].groups()
    first = 0 if int(digits) == 0 else 1
    return [f"{stem}-{n:0{len(digits)}}-of-{count}{tail}" for n in range(first, max(first + 1, int(count) + 1))]


def _explain_absence(names: Collection[str]) -> str:
    parts = sorted({name.rpartition("/")[0] for name in names if name.endswith(".safetensors")} - {""})
    if "model_index.json" in names:
        parts.sort(key=lambda part: part not in ("transformer", "unet"))
        return f"a whole diffusers pipeline. Pass one component's folder: {listed(parts, 6) or 'transformer'}."
    if foreign := [name for name in names if TENSOR_FILE.fullmatch(name) and ".safetensors" not in name]:
        return (
            f"found {listed(foreign)} but no .safetensors weights, the only kind that fp8q opens. "
            "Fetch the model's safetensors files, or save it again with save_pretrained()."
        )
    if parts:
        return f"no .safetensors file at its top level. Pass one of its folders: {listed(parts, 6)}."
    return f"{'no .safetensors file in it' if names else 'it is empty'}. Pass a model's folder of safetensors weights."


def is_one_of_several(shard: str) -> bool:
    numbered = _NUMBERED.fullmatch(shard)
    return numbered is not None and int(numbered[3]) > 1


def index_name(shard: str) -> str:
    """The name that loaders expect for the index of the set that this shard is in."""
    numbered = _NUMBERED.fullmatch(shard)
    return (f"{numbered[1]}.safetensors" if numbered else shard.rpartition("/")[2]) + INDEX_SUFFIX
