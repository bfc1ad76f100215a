"""Importance files: for each linear, the mean square of every input column, as safetensors."""

import os
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from fp8q._checkpoint.checkpoint import Checkpoint, Location
from fp8q._checkpoint.folder import LocalFolder
from fp8q._checkpoint.header import Tensor, lay_out, read_shard
from fp8q._errors import CheckpointError
from fp8q._kernels.interface import Floats

VERSION_KEY, MODEL_KEY = "fp8q_importance", "model"
FORMAT_VERSION = "1"

_SAMPLED_TENSORS, _SAMPLED_BYTES = 16, 4096


def model_identity(checkpoint: Checkpoint) -> str:
    """A digest of every name and shape and a sample of the values, whatever the files are called or hold."""
    tensors = sorted(checkpoint.tensors.values(), key=lambda tensor: tensor.name)
    digest = xxhash.xxh3_64(repr([(tensor.name, tensor.shape) for tensor in tensors]).encode())
    matrices = [tensor for tensor in tensors if len(tensor.shape) > 1]
    for tensor in matrices[:: len(matrices) // _SAMPLED_TENSORS | 1]:
        digest.update(checkpoint.folder.read(tensor.file, tensor.offset, min(tensor.size, _SAMPLED_BYTES)))
    return digest.hexdigest()


def render_importance(means: dict[str, Floats], identity: str) -> bytes:
    tensors = [Tensor(name, "F32", mean.shape) for name, mean in means.items()]
    shard = lay_out("", tensors, {VERSION_KEY: FORMAT_VERSION, MODEL_KEY: identity})
    return shard.header + b"".join(means[tensor.name].tobytes() for tensor in shard.tensors)


def is_importance_file(path: Path) -> bool:
    try:
        return VERSION_KEY in read_shard(LocalFolder(path), path.name).metadata
    except CheckpointError:
        return False


class Importance(msgspec.Struct):
    folder: LocalFolder
    tensors: dict[str, Tensor]  # by weight name: [inputs], or [experts, inputs] for a stack
    digest: str
    unvisited: set[str]  # those with a matrix that no token reached

    def columns(self, name: str, expert: int) -> Floats | None:
        """One matrix's importance, scaled to at most 1. None if the file does not cover it."""
        if (tensor := self.tensors.get(name)) is None:
            return None
        size = tensor.shape[-1] * 4
        values = np.frombuffer(self.folder.read(tensor.file, tensor.offset + expert * size, size), np.float32)
        return values / values.max() if values.any() else None


def read_importance(location: Location, source: Checkpoint, shapes: dict[str, tuple[int, ...]]) -> Importance:
    """Read and check an importance file. `shapes` gives the expected shape for each weight to be quantized."""
    again = "Make one for this model with `fp8q calibrate`."
    if not os.path.isfile(path := os.path.expanduser(location)):
        raise CheckpointError(f"{location}: no such importance file. {again}")
    folder = LocalFolder(Path(path))
    shard = read_shard(folder, folder.location.name)
    if shard.metadata.get(VERSION_KEY) != FORMAT_VERSION:
        raise CheckpointError(f"{location}: not an importance file that this fp8q reads. {again}")
    if shard.metadata.get(MODEL_KEY) != model_identity(source):
        raise CheckpointError(f"{location}: it was measured on another model, not on {source.folder.label}. {again}")
    tensors = {tensor.name: tensor for tensor in shard.tensors if tensor.name in shapes}
    digest, unvisited = xxhash.xxh3_64(), set()
    for name, tensor in tensors.items():
        if (tensor.dtype, tensor.shape) != ("F32", shapes[name]):
            raise CheckpointError(f"{location}: {name} is not F32 {list(shapes[name])}, as this model needs. {again}")
        values = np.frombuffer(folder.read(shard.name, tensor.offset, tensor.size), np.float32).reshape(tensor.shape)
        if not (np.isfinite(values) & (values >= 0)).all():
            raise CheckpointError(f"{location}: {name} holds a negative, NaN or infinite value. {again}")
        if not values.any(axis=-1).all():
            unvisited.add(name)
        digest.update(name.encode() + values.tobytes())
    return Importance(folder, tensors, digest.hexdigest(), unvisited)
