"""From a weight in memory to the tensors that a checkpoint stores. On a GPU, nothing here waits for a result."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from fp8q._dtypes import F32
from fp8q._formats.format import Format
from fp8q._inference.state_dict import torch_dtype
from fp8q._kernels.config import KernelConfig
from fp8q._ops import library
from fp8q._ops.global_scale import global_scales
from fp8q._weights import CUTS, Cut, Encoding, Quantized, Role

Pair = tuple[str, Tensor]

_MULTIPLIER, _DIVISOR = 1, 2  # columns of the contexts


class _Stored(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


class WeightQuantizer:
    """Quantizes one weight. What does not depend on the values is worked out once, here."""

    def __init__(self, weight: Quantized, config: KernelConfig, format: Format) -> None:
        [module], scheme = weight.modules, weight.encoding.scheme
        self.encoding, self._config, self._transposed = weight.encoding, config, weight.transposed
        self._stored = {role: _Stored(t.name, torch_dtype(t), t.shape) for role, t in module.tensors.items()}
        constants = (role for role in module.tensors if CUTS[role] is Cut.CONSTANT)
        self._constants: dict[Role, bytes] = {role: format.constant(role, weight) for role in constants}
        self._grid = (*weight.shape[:-2], *scheme.grid(*weight.stored_sides))

    def matrices(self, weight: Tensor) -> Tensor:
        """The weight as the kernels read it: contiguous, in the orientation of its codes, and on a device of theirs."""
        weight = weight.mT if self._transposed else weight
        return (weight if weight.is_cuda else weight.cpu()).contiguous()

    def quantize(self, matrices: Tensor, amaxes: Tensor | None) -> list[Pair]:
        """`amaxes` has the fused set's largest magnitude for each matrix, if the scheme needs that."""
        stored, scheme = self._stored, self.encoding.scheme
        contexts = None if amaxes is None else shared_contexts(self.encoding, amaxes.to(matrices.device))
        codes = matrices.new_empty(stored["codes"].shape, dtype=stored["codes"].dtype)
        grid = self._grid if scheme.swizzled else stored["scales"].shape
        scales = matrices.new_empty(grid, dtype=torch.float32 if scheme.scales == F32 else stored["scales"].dtype)
        library.quantize_weight(matrices, codes, scales, self._config, contexts)

        pairs = [(stored["codes"].name, self._pack_codes(codes)), (stored["scales"].name, self._pack_scales(scales))]
        if contexts is not None and scheme.has_global_scale:
            name, _, shape = stored["global_scale"]
            column = contexts[:, _DIVISOR if self.encoding.global_scale_divides else _MULTIPLIER]
            pairs.append((name, column.clone(memory_format=torch.contiguous_format).view(shape)))
        for role, content in self._constants.items():
            name, dtype, shape = stored[role]
            constant = _host_bytes(content, matrices.is_cuda).to(matrices.device, non_blocking=True, copy=True)
            pairs.append((name, constant.view(dtype).view(shape)))
        return pairs

    def _pack_codes(self, codes: Tensor) -> Tensor:
        packing = self.encoding.packing
        if packing.high_nibble_first:
            codes = codes << 4 | codes >> 4
        if packing.offset:  # adding half the range flips the sign bit
            codes.view(torch.uint8).bitwise_xor_(0x88 if self._config.codes.bits == 4 else 0x80)
        return codes

    def _pack_scales(self, scales: Tensor) -> Tensor:
        _, dtype, shape = self._stored["scales"]
        if self.encoding.scheme.swizzled:
            grids = scales.view(torch.uint8).view(-1, *self._grid[-2:])
            return torch.stack([library.swizzle(grid) for grid in grids]).view(dtype).view(shape)
        return scales if scales.dtype == dtype else scales.to(dtype)  # the kernel has rounded them to that type


def shared_contexts(encoding: Encoding, amaxes: Tensor) -> Tensor:
    """[matrices, 4]: amax, multiplier, divisor and padding, as `packing.shared_contexts` finds them on the host."""
    multiplier = divisor = ones = torch.ones_like(amaxes)
    if encoding.scheme.has_global_scale:
        divides = encoding.global_scale_divides
        found = global_scales(amaxes, encoding.scheme.codes, divides)
        multiplier, divisor = (ones, found) if divides else (found, ones)
    return torch.stack([amaxes, multiplier, divisor, ones], dim=1)


@lru_cache(maxsize=256)
def _host_bytes(content: bytes, pinned: bool) -> Tensor:
    """A copy to a GPU waits for its stream, unless the memory is pinned."""
    tensor = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    return tensor.pin_memory() if pinned else tensor
