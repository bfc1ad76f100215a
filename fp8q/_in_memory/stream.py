"""One pass over a model's tensors: checking each against the release, and giving out fused sets as they complete."""

import difflib
from collections import defaultdict
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from fp8q._errors import ArgumentError, DeviceError, UsageError
from fp8q._in_memory.layout import Expected, Layout
from fp8q._in_memory.stacks import Unstacker
from fp8q._in_memory.weights import Pair, WeightQuantizer
from fp8q._ops.library import find_amaxes
from fp8q._ops.options import VALUE_TYPES
from fp8q._planning.like.matching import is_rebuilt, is_redundant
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


class Pass:
    """No tensor that is passed in is needed after `add` returns, so its memory may be used again."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._label = layout, layout.release.label
        self._unstacker = Unstacker(layout.expected, layout.release.config)
        self._seen: set[str] = set()
        self._sets: dict[str, _FusedSet] = defaultdict(_FusedSet)
        self._embedding: Tensor | None = None  # stands for a tied head that never comes

    def add(self, pair: object) -> list[Pair]:
        """Take one pair, and return those that are complete with it."""
        name, tensor = check_pair(pair)
        try:
            if name in self._layout.expected or not self._unstacker.takes(name):
                return self._add_weight(name, tensor)
            return [each for expert in self._unstacker.split(name, tensor) for each in self._add_weight(*expert)]
        except FloatingPointError:
            raise UsageError(f"{name} holds NaN or Inf, which cannot be quantized.") from None
        except torch.OutOfMemoryError:
            raise DeviceError(f"{tensor.device} ran out of memory for {name}. Keep fewer of the results.") from None

    def finish(self) -> list[Pair]:
        head, pairs = self._layout.tied_head, []
        if head and head not in self._seen and self._embedding is not None:
            pairs = self.add((head, self._embedding))
        missing = (name for name in self._layout.expected if name not in self._seen)
        if needed := [name for name in missing if not is_rebuilt(name)]:
            raise UsageError(
                f"{self._label} has {counted(len(needed), 'tensor')} that the pairs lack: {listed(needed)}. "
                "Pass all of the model's tensors, as its state_dict() gives them."
            )
        return pairs

    def _add_weight(self, name: str, tensor: Tensor) -> list[Pair]:
        if name in self._seen:
            raise UsageError(f"{name} was passed twice. Pass each of the model's tensors once.")
        self._seen.add(name)
        if (expected := self._layout.expected.get(name)) is None:
            if is_redundant(name, self._layout.release.config):
                return []
            raise UsageError(f"{self._label} has no tensor {name}. {self._suggest(name)}")
        self._check(name, tensor, expected)
        if name == self._layout.embedding and self._layout.tied_head not in self._seen:
            self._embedding = tensor.clone()
        if expected.quantizer is None:
            return [(name, tensor.to(expected.dtype).contiguous())]

        members = self._sets[expected.fused_set]
        members.arrived += 1
        is_last = members.arrived == self._layout.set_sizes[expected.fused_set]
        quantizer, matrices = expected.quantizer, expected.quantizer.matrices(tensor)
        if quantizer.encoding.scheme.needs_amax:
            held = matrices.clone() if not is_last and matrices.data_ptr() == tensor.data_ptr() else matrices
            members.waiting.append(_Waiting(quantizer, held, find_amaxes(held), tensor.device))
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

    def _suggest(self, name: str) -> str:
        """A wrapper such as torch.compile or DDP adds a prefix to every name, so that is tried first."""
        names = self._layout.expected
        endings = [known for known in names if name.endswith(f".{known}") or known.endswith(f".{name}")]
        nearest = endings or difflib.get_close_matches(name, list(names)[:2000], n=1)
        return "Pass the names that a saved checkpoint has" + (f", such as {nearest[0]}." if nearest else ".")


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
