"""A checkpoint's weights as torch tensors, through the executor."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

import torch
from msgspec import structs

from fp8q._checkpoint.folder import Paths
from fp8q._checkpoint.header import DTYPE_BITS, Tensor
from fp8q._dtypes import BYTE_CODES, E2M1, E8M0, FLOATS, DType
from fp8q._errors import CheckpointError
from fp8q._executor.actions import Action, Chunk, CopyRows
from fp8q._executor.executor import Executor
from fp8q._executor.job import JobSpec
from fp8q._executor.smoothing import Smoothing
from fp8q._executor.specs import Pair, make_jobs, plain_specs
from fp8q._formats.reading import Model
from fp8q._kernels.interface import ChannelFactors, ErrorStats, Kernels
from fp8q._planning.dequantization import dense_target
from fp8q._planning.model.experts import restack
from fp8q._weights import Module, Weight

_GROUP_BYTES = 2**26  # small weights are read together, up to about this much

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


class WeightReader:
    """Reads any of a model's weights on request, so that the model never has to be in memory whole.

    `source` tells the shapes from which a format has padded its weights.
    """

    def __init__(self, model: Model, source: Model | None = None) -> None:
        weights = restack(model.weights, model.checkpoint.config, source.weights if source else ())
        if source and model.format:
            originals = {weight.name: weight for weight in source.weights}
            weights = [model.format.unpadded(weight, originals.get(weight.name, weight)) for weight in weights]
        self.weights = {weight.name: weight for weight in weights}
        self._folder, self._executor = model.checkpoint.folder, Executor("cpu")
        self.smoothing = Smoothing()  # is applied to what is read
        self._lock = threading.Lock()  # an executor serves one caller at a time

    def read(self, wanted: Mapping[str, range | None]) -> Iterator[tuple[str, torch.Tensor]]:
        """Each weight, dequantized and on the CPU. A range selects matrices from a stack."""
        group: list[Weight] = []
        size = 0
        for name, experts in wanted.items():
            group.append(select_experts(self.weights[name], experts) if experts else self.weights[name])
            size += dense_target(group[-1]).size
            if size >= _GROUP_BYTES:
                yield from self._read_group(group)
                group, size = [], 0
        yield from self._read_group(group)

    def _read_group(self, weights: list[Weight]) -> list[tuple[str, torch.Tensor]]:
        with self._lock:
            tensors = list(read_weights(self._folder, weights, None, self._executor))
        return [(name, self._smoothed(name, tensor)) for name, tensor in tensors]

    def _smoothed(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in self.smoothing:
            return tensor
        wide = tensor.float() if tensor.dtype == torch.float16 else tensor  # fp16 would round its smallest values
        return rescale(wide, self.smoothing.factors(name, tensor.shape))


def rescale(weight: torch.Tensor, factors: ChannelFactors) -> torch.Tensor:
    """Multiply a weight's rows and columns, in place."""
    for vector in (factors.rows[:, None], factors.columns):
        if (vector != 1).any():
            weight.mul_(torch.from_numpy(vector).to(weight))
    return weight


def select_experts(stack: Weight, experts: range) -> Weight:
    """Some of a stack's matrices, as a weight of their own."""
    count = stack.shape[0]
    if isinstance(stack, Tensor):
        return _select_in_tensor(stack, experts)
    if len(stack.modules) >= count:
        each = len(stack.modules) // count
        modules = stack.modules[experts.start * each : experts.stop * each]
    else:
        modules = [_select_in_module(stack.modules[0], experts)]
    return structs.replace(stack, shape=(len(experts), *stack.shape[1:]), modules=modules)


def _select_in_tensor(stack: Tensor, experts: range) -> Tensor:
    offset = stack.offset + stack.size // stack.shape[0] * experts.start
    return Tensor(stack.name, stack.dtype, (len(experts), *stack.shape[1:]), stack.file, offset)


def _select_in_module(module: Module, experts: range) -> Module:
    roles = (role for role in module.computed_roles if prod(module.tensors[role].shape) > 1)  # a lone scale is shared
    stacked = {role: _select_in_tensor(module.tensors[role], experts) for role in roles}
    return Module(module.name, module.tensors | stacked)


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
