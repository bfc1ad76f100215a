"""Reading any of a model's weights on request, or a range of a stack's experts, with any smoothing applied."""

import threading
from collections.abc import Iterator, Mapping
from math import prod

import torch
from msgspec import structs

from fp8q._checkpoint.header import Tensor
from fp8q._executor.executor import Executor
from fp8q._executor.smoothing import Smoothing
from fp8q._formats.reading import Model
from fp8q._inference.state_dict import read_weights
from fp8q._kernels.interface import ChannelFactors
from fp8q._planning.dequantization import dense_target
from fp8q._planning.model.experts import restack
from fp8q._weights import Module, Weight

_GROUP_BYTES = 2**26  # small weights are read together, up to about this much


class WeightReader:
    def __init__(self, model: Model, source: Model | None = None) -> None:
        """`source` is the unquantized model. Weights that a format has padded are cut to its shapes."""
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
