"""A checkpoint's weights as torch tensors, through the engine."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import torch

from fp8q._checkpoint.header import DTYPE_BITS, Tensor
from fp8q._elements import BYTE_CODES, E2M1, E8M0, FLOATS, Element
from fp8q._engine.engine import Engine
from fp8q._engine.jobs import copy_jobs
from fp8q._errors import CheckpointError
from fp8q._formats.reading import Model
from fp8q._kernels.interface import Bytes, Dense, Deviation, Kernels
from fp8q._planning.dequantization import dense_target
from fp8q._planning.experts import restack

_TORCH_NAMES = (
    {element.name: element.torch_name for element in (*FLOATS.values(), *BYTE_CODES.values(), E2M1, E8M0)}
    | {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
    | {"BOOL": "bool", "F64": "float64", "C64": "complex64"}
)


def dequantized_tensors(model: Model, dtype: Element | None, engine: Engine) -> Iterator[tuple[str, torch.Tensor]]:
    """One shard's worth at a time, on the CPU. With `dtype`, every float tensor is given as that."""
    model.require_sound()
    folder = model.checkpoint.folder
    by_file = defaultdict(list)
    for weight in restack(model.weights, model.checkpoint.config):
        by_file[weight.file].append(weight)
    with folder.fetching(list(by_file)):
        for weights in by_file.values():
            targets = [dense_target(weight, dtype) for weight in weights]
            buffers = [torch.empty(target.size, dtype=torch.uint8) for target in targets]
            jobs = []
            for weight, target, buffer in zip(weights, targets, buffers, strict=True):
                for job in copy_jobs(folder, weight, folder, target):
                    job.work = partial(_keep, buffer.numpy()[job.stored[0].start :])
                    job.stored, job.writes = [], False
                    jobs.append(job)
            engine.run([jobs])
            for target, buffer in zip(targets, buffers, strict=True):
                tensor = _typed(buffer, target)
                yield (
                    target.name,
                    tensor.to(getattr(torch, dtype.torch_name)) if dtype and target.dtype in FLOATS else tensor,
                )


def _keep(buffer: Bytes, kernels: Kernels, first: int, values: Dense, stored: list[Bytes]) -> Deviation:
    start = first * values.data.shape[1]
    buffer[start : start + values.data.size] = values.data.ravel()
    return Deviation()


def _typed(buffer: torch.Tensor, tensor: Tensor) -> torch.Tensor:
    if tensor.dtype not in _TORCH_NAMES:
        raise CheckpointError(f"{tensor.name} is {tensor.dtype}, which torch has no type for.")
    kind = getattr(torch, _TORCH_NAMES[tensor.dtype])
    shape = (*tensor.shape[:-1], tensor.shape[-1] // 2) if DTYPE_BITS[tensor.dtype] == 4 else tensor.shape
    return buffer.view(kind).reshape(shape) if tensor.size else torch.empty(shape, dtype=kind)
