"""A checkpoint as its headers, index and config describe it. No tensor's data is read here."""

import os
import re
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from fp8q._checkpoint import inventory, json_text, side_files
from fp8q._checkpoint.background import map_requests
from fp8q._checkpoint.config import Config
from fp8q._checkpoint.folder import LINKED, MANIFEST, UNREADABLE, Folder, LocalFolder, check_inside, locate
from fp8q._checkpoint.header import Shard, Tensor, read_shard
from fp8q._errors import CheckpointError, UsageError
from fp8q._text import counted, listed

Location = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)  # what follows ORG/NAME is a subfolder

# What is left behind for these reasons gets a notice, since the model may need it.
_NOTICES = {
    side_files.OTHER_WEIGHTS: "Not copied, because they are other forms of the weights: {}.",
    side_files.UNSAFE_NAME: "Not copied, because their names lead out of the folder on Windows: {}. Rename them.",
    LINKED: "Not copied, because they link to folders with no model files: {}. Copy any that the model needs.",
    UNREADABLE: "Not copied, because these folders cannot be read: {}. Copy any that the model needs.",
}


@dataclass
class Checkpoint:
    folder: Folder
    shards: list[Shard]
    tensors: dict[str, Tensor]  # in file order
    config: Config
    index: str | None
    extras: list[str]  # the side files, which an output gets copies of
    left_behind: dict[str, str]  # the other files and folders, each with the reason
    notices: list[str]
    headers_only: bool = False  # a reader need not check what small tensors hold, since no value will be used

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    @property
    def files(self) -> list[str]:
        return [shard.name for shard in self.shards] + self.extras

    @cached_property
    def leaves(self) -> dict[str, str]:
        """The last segments of the tensors' names, each with a name that ends in it."""
        return {name.rpartition(".")[2]: name for name in reversed(self.tensors)}

    def side_document(self, name: str) -> dict[str, Any]:
        """What a JSON file beside the weights holds, or nothing if there is no such file."""
        return read_document(self.folder, name, json_text.MAX_CONFIG_BYTES) if name in self.folder.sizes else {}

    def leave_behind(self, reasons: dict[str, str]) -> None:
        """Take these side files off the list of those to copy."""
        self.extras = [name for name in self.extras if name not in reasons]
        self.left_behind |= reasons


def open_folder(location: Location, revision: str | None = None) -> Folder:
    """A path that exists wins over a Hub id."""
    name = os.fspath(location)
    if os.path.exists(path := os.path.expanduser(name)):
        if revision:
            raise UsageError(f"--revision is for a Hub id, but {name} is a path on this machine. Leave it out.")
        return LocalFolder(Path(path))
    if not is_hub_id(location):
        raise CheckpointError(f"{name}: no such file or folder. Pass a model folder, a .safetensors file or a Hub id.")
    return _open_hub(name, revision)


def is_hub_id(location: Location) -> bool:
    if not isinstance(location, str) or os.path.exists(location):
        return False
    return bool(_HUB_ID.fullmatch(location)) and not location.endswith(".safetensors")


def open_origin(output: Folder, origin: dict[str, str]) -> Folder:
    """The source that a manifest in `output` names."""
    if "hub_id" in origin and _HUB_ID.fullmatch(origin["hub_id"]):
        return _open_hub(origin["hub_id"], origin.get("commit"))
    if "path" not in origin or output.remote:
        raise CheckpointError(f"{locate(output, MANIFEST)} names no source that can be reached from here.")
    return open_folder(Path(os.path.normpath(output.path("").resolve() / origin["path"])))


def _open_hub(hub_id: str, revision: str | None) -> Folder:
    from fp8q._checkpoint.hub import HubFolder  # huggingface_hub is slow to import

    return HubFolder(hub_id, revision)


def read_document(folder: Folder, name: str, limit: int) -> dict[str, Any]:
    json_text.check_size(folder.sizes[name], limit, locate(folder, name))
    return json_text.parse_document(folder.read(name, 0, folder.sizes[name]), locate(folder, name))


def read_checkpoint(folder: Folder) -> Checkpoint:
    has_config = inventory.CONFIG in folder.sizes
    config = Config(read_document(folder, inventory.CONFIG, json_text.MAX_CONFIG_BYTES) if has_config else None)
    names, index, weight_map, notices = _find_weights(folder, config)
    if missing := [name for name in names if name not in folder.sizes]:
        raise CheckpointError(f"{folder.label}: shard {listed(missing)} is missing. Download or copy it again.")
    read = partial(read_shard, folder)
    shards = map_requests(read, names) if folder.remote else list(map(read, names))
    tensors = _by_name(folder, shards)
    if index and weight_map != {name: tensor.file for name, tensor in tensors.items()}:
        notices.append(_about_index(locate(folder, index), weight_map, tensors))

    size = sum(shard.size for shard in shards)
    extras, left_behind = side_files.sort_out(folder, {*names, str(index), inventory.CONFIG}, size)
    for reason, notice in _NOTICES.items():
        if left := [name for name in left_behind if left_behind[name] == reason and not name.endswith(".json")]:
            notices.append(notice.format(listed(left, 5)))
    return Checkpoint(folder, shards, tensors, config, index, extras, left_behind, notices)


def _about_index(where: str, weight_map: dict[str, str], tensors: dict[str, Tensor]) -> str:
    """The notice for an index that only omits tensors. One that differs from the shards in any other way is refused."""
    if absent := [name for name, file in weight_map.items() if name not in tensors or tensors[name].file != file]:
        raise CheckpointError(
            f"{where}: it names tensor {listed(absent)}, which {weight_map[absent[0]]} does not hold. "
            "Download or copy the index and that shard again, or remove the index if an earlier save left it."
        )
    unlisted = [name for name in tensors if name not in weight_map]
    return f"The index omits {counted(len(unlisted), 'tensor')}, which fp8q includes anyway: {listed(unlisted)}."


class _WeightFiles(NamedTuple):
    shards: list[str]
    index_name: str | None
    weight_map: dict[str, str]
    notices: list[str]


def _find_weights(folder: Folder, config: Config) -> _WeightFiles:
    """The files that transformers would load, or diffusers for one of its models."""
    named = _named_weights(folder, config)
    if named and named.endswith(".safetensors"):
        return _WeightFiles([named], None, {}, [])
    index = named or inventory.find_index(folder)
    if index is None:
        return _WeightFiles(inventory.find_shards(folder), None, {}, [])
    weight_map = _read_index(folder, index)
    shards = sorted(set(weight_map.values()))

    # A model that is saved again, as one file or as shards, leaves some of the earlier save's files behind.
    single = index.removesuffix(inventory.INDEX_SUFFIX)
    if not named and single in folder.sizes and single not in shards:
        if not any(name in folder.sizes for name in shards):
            return _WeightFiles([single], None, {}, [f"{index} names only files that are gone, so {single} is read."])
        if single == inventory.TRANSFORMERS_WEIGHTS:
            notice = (
                f"{folder.label} holds both {single} and the shards of {index}. fp8q reads the one file, as "
                "transformers does, but vLLM reads the shards. Remove whichever is out of date."
            )
            return _WeightFiles([single], None, {}, [notice])
    return _WeightFiles(shards, index, weight_map, [])


def _named_weights(folder: Folder, config: Config) -> str | None:
    """The file or index that the config tells transformers to load."""
    value = config.document.get("transformers_weights")
    if not isinstance(value, str):
        return None
    where = locate(folder, inventory.CONFIG)
    name = check_inside(value, where)
    if name not in folder.sizes or not name.endswith((".safetensors", ".safetensors" + inventory.INDEX_SUFFIX)):
        raise CheckpointError(
            f"{where}: its transformers_weights names {name}, which is not among the folder's safetensors files. "
            "Download or copy that file again, or remove the field."
        )
    return name


def _read_index(folder: Folder, index: str) -> dict[str, str]:
    where = locate(folder, index)
    weight_map = read_document(folder, index, json_text.MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        raise CheckpointError(f"{where}: it has no weight_map from tensors to shards. Download or copy it again.")
    files = {file: check_inside(file, where) for file in set(weight_map.values())}
    if all(file == tidied for file, tidied in files.items()):
        return weight_map
    return {name: files[file] for name, file in weight_map.items()}


def _by_name(folder: Folder, shards: list[Shard]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        for tensor in shard.tensors:
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise CheckpointError(
                    f"{folder.label}: tensor {tensor.name} is in both {first.file} and {shard.name}. "
                    "Remove the stale shard, or pass the one file that you mean."
                )
    return tensors
