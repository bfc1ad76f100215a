"""A checkpoint's weights as torch tensors, through the executor."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fp8q._checkpoint.folder import Paths
from fp8q._checkpoint.header import DTYPE_BITS, Tensor
from fp8q._dtypes import BYTE_CODES, E2M1, E8M0, FLOATS, DType
from fp8q._errors import CheckpointError
from fp8q._executor.actions import Action, Chunk, CopyRows
from fp8q._executor.executor import Executor
from fp8q._executor.job import JobSpec
from fp8q._executor.specs import Pair, make_jobs, plain_specs
from fp8q._formats.reading import Model
from fp8q._kernels.interface import ErrorStats, Kernels
from fp8q._planning.dequantization import dense_target
from fp8q._planning.model.experts import restack
from fp8q._weights import Weight

_TORCH_NAMES = (
    {dtype.name: dtype.torch_name for dtype in (*FLOATS.values(), *BYTE_CODES.values(), E2M1, E8M0)}
    | {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
    | {"BOOL": "bool", "F64": "float64", "C64": "complex64"}
)


def dequantized_tensors(model: Model, dtype: DType | None, executor: Executor) -> Iterator[tuple[str, torch.Tensor]]:
    """One shard's worth at a time, on the CPU. With `dtype`, every float tensor is given as that."""
    model.require_sound()
    folder = model.checkpoint.folder
    by_file = defaultdict(list)
    for weight in restack(model.weights, model.checkpoint.config):
        by_file[weight.file].append(weight)
    with folder.fetching(list(by_file)):
        for weights in by_file.values():
            yield from read_weights(folder, weights, dtype, executor)


def read_weights(
    folder: Paths, weights: list[Weight], dtype: DType | None, executor: Executor
) -> Iterator[tuple[str, torch.Tensor]]:
    """The weights as tensors on the CPU. With `dtype`, every float tensor is given as that."""
    pairs = [Pair(weight, dense_target(weight, dtype)) for weight in weights]
    buffers = {pair.target.name: torch.empty(pair.target.size, dtype=torch.uint8) for pair in pairs}

    def specs(pair: Pair) -> Iterator[JobSpec]:
        for spec in plain_specs(folder, pair.source, folder, dense_target(pair.source, dtype), CopyRows()):
            yield replace(spec, action=_Load(buffers, spec.stored[0].start), stored=[])

    executor.run([make_jobs(pairs, specs)])
    for weight in weights:
        target = dense_target(weight, dtype)
        tensor = _typed(buffers.pop(target.name), target)
        if dtype and target.dtype in FLOATS:
            tensor = tensor.to(getattr(torch, dtype.torch_name))
        yield target.name, tensor


@dataclass(frozen=True)
class _Load(Action):
    """Keep the source's rows in memory."""

    name = "load"

    buffers: dict[str, torch.Tensor]
    start: int  # where in each buffer this matrix begins

    def __call__(self, kernels: Kernels, chunk: Chunk) -> list[ErrorStats]:
        for name, matrix in zip(chunk.names, chunk.values.data, strict=True):
            at = self.start + chunk.first * matrix.shape[1]
            self.buffers[name].numpy()[at : at + matrix.size] = matrix.ravel()
        return [ErrorStats()] * len(chunk.names)


def torch_dtype(tensor: Tensor) -> torch.dtype:
    if tensor.dtype not in _TORCH_NAMES:
        raise CheckpointError(f"{tensor.name} is {tensor.dtype}, which torch has no type for.")
    return getattr(torch, _TORCH_NAMES[tensor.dtype])


def _typed(buffer: torch.Tensor, tensor: Tensor) -> torch.Tensor:
    kind = torch_dtype(tensor)
    shape = (*tensor.shape[:-1], tensor.shape[-1] // 2) if DTYPE_BITS[tensor.dtype] == 4 else tensor.shape
    return buffer.view(kind).reshape(shape) if tensor.size else torch.empty(shape, dtype=kind)
