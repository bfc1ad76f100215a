"""One pass over a model's tensors: checking each against the release, and giving out fused sets as they complete."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from fp8q._errors import ArgumentError, DeviceError, UsageError
from fp8q._in_memory.layout import Expected, ReleaseLayout
from fp8q._in_memory.names import Renamer
from fp8q._in_memory.weights import Pair, WeightQuantizer
from fp8q._ops.library import find_amaxes
from fp8q._ops.options import VALUE_TYPES
from fp8q._planning.like.matching import dropped_mtp, is_rebuilt
from fp8q._text import counted, listed


class _Waiting(NamedTuple):
    """A weight whose scales depend on the rest of its fused set."""

    quantizer: WeightQuantizer
    matrices: Tensor
    amaxes: Tensor
    device: torch.device  # of the tensor that was passed


@dataclass(slots=True)
class _FusedSet:
    arrived: int = 0
    done: list[Pair] = field(default_factory=list)
    waiting: list[_Waiting] = field(default_factory=list)


class StreamQuantizer:
    """Quantizes tensors as they come. None is needed after `add` returns, so the caller may reuse its memory."""

    def __init__(self, layout: ReleaseLayout, allow_missing_mtp: bool) -> None:
        self._layout, self._label = layout, layout.release.label
        self._allow_missing_mtp = allow_missing_mtp
        self._renamer = Renamer(layout)
        self._seen: set[str] = set()
        self._sets: dict[str, _FusedSet] = defaultdict(_FusedSet)
        self._embedding: Tensor | None = None  # stands for a tied head that never comes

    def add(self, pair: object) -> list[Pair]:
        """Take one pair, and return those that are complete with it."""
        name, tensor = check_pair(pair)
        try:
            weights = self._renamer.as_released(name, tensor)
            return [result for weight in weights for result in self._add_weight(*weight)]
        except FloatingPointError:
            raise UsageError(f"{name} holds NaN or Inf, which cannot be quantized.") from None
        except torch.OutOfMemoryError:
            raise DeviceError(f"{tensor.device} ran out of memory for {name}. Keep fewer of the results.") from None

    def finish(self) -> list[Pair]:
        head, pairs = self._layout.head, []
        if head and head not in self._seen and self._embedding is not None:
            pairs = self.add((head, self._embedding))
        self._check_complete()
        return pairs

    def _check_complete(self) -> None:
        missing = [name for name in self._layout.expected if name not in self._seen and not is_rebuilt(name)]
        if not missing:
            return
        remedy = "Pass all of the model's tensors, as its state_dict() gives them."
        if set(missing) == dropped_mtp(self._layout.expected, self._seen, self._layout.release.config):
            if self._allow_missing_mtp:
                return
            remedy = "They are for multi-token prediction, which transformers drops. Pass allow_missing_mtp=True."
        count = counted(len(missing), "tensor")
        raise UsageError(f"{self._label} has {count} that the pairs lack: {listed(missing)}. {remedy}")

    def _add_weight(self, name: str, tensor: Tensor) -> list[Pair]:
        if name in self._seen:
            raise UsageError(f"{name} was passed twice. Pass each of the model's tensors once.")
        self._seen.add(name)
        expected = self._layout.expected[name]
        self._check(name, tensor, expected)
        if name == self._layout.tied_embedding and self._layout.head not in self._seen:
            self._embedding = tensor.clone()
        if expected.quantizer is None:
            return [(name, tensor.to(expected.dtype).contiguous())]

        members = self._sets[expected.fused_set]
        members.arrived += 1
        is_last = members.arrived == self._layout.set_sizes[expected.fused_set]
        quantizer, matrices = expected.quantizer, expected.quantizer.matrices(tensor)
        if quantizer.encoding.scheme.needs_amax:
            if not is_last and matrices.data_ptr() == tensor.data_ptr():  # the caller may overwrite it meanwhile
                matrices = matrices.clone()
            members.waiting.append(_Waiting(quantizer, matrices, find_amaxes(matrices), tensor.device))
        else:
            members.done += _moved(quantizer.quantize(matrices, None), tensor.device)
        return _completed(self._sets.pop(expected.fused_set)) if is_last else []

    def _check(self, name: str, tensor: Tensor, expected: Expected) -> None:
        if tensor.shape != expected.weight.shape:
            raise UsageError(
                f"{name} has the shape {list(tensor.shape)}, but {list(expected.weight.shape)} in {self._label}. "
                "Pass whole tensors, of a model with the release's architecture."
            )
        if tensor.dtype != expected.dtype and not (tensor.dtype in VALUE_TYPES and expected.dtype in VALUE_TYPES):
            raise UsageError(f"{name} is {tensor.dtype}, but {self._label} needs it as {expected.dtype}.")


def _completed(members: _FusedSet) -> list[Pair]:
    if members.waiting:
        device = members.waiting[-1].amaxes.device
        amaxes = reduce(torch.maximum, (member.amaxes.to(device) for member in members.waiting))
        for member in members.waiting:
            members.done += _moved(member.quantizer.quantize(member.matrices, amaxes), member.device)
    return members.done


def _moved(pairs: list[Pair], device: torch.device) -> list[Pair]:
    """The pairs on the device that their weight came from. The CPU does the work for one that has no kernels."""
    return pairs if pairs[0][1].device == device else [(name, tensor.to(device)) for name, tensor in pairs]


def check_pair(pair: object) -> Pair:
    match pair:
        case (str(name), Tensor() as tensor):
            pass
        case (first, second):
            kinds = f"({type(first).__name__}, {type(second).__name__})"
            raise ArgumentError(f"Each item of named_tensors must be a (str, torch.Tensor) pair, not {kinds}.")
        case _:
            raise ArgumentError(
                f"Each item of named_tensors must be a (name, tensor) pair, not a {type(pair).__name__}."
            )
    # A subclass that dispatches by itself, as a sharded DTensor does, has no memory for a kernel to read.
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise UsageError(f"{name} is a {type(tensor).__name__}. Pass a plain tensor, as DTensor.full_tensor() gives.")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise UsageError(f"{name} is a sparse or meta tensor. Pass a dense one that holds its values.")
    return name, tensor.detach()
