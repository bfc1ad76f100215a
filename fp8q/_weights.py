"""A model's weights, apart from how any format names them: each is a plain Tensor or a Quantized."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from fp8q._checkpoint.header import Tensor
from fp8q._schemes import Scheme


class Encoding(NamedTuple):
    """A scheme, with the conventions in which formats differ."""

    scheme: Scheme
    high_nibble_first: bool = False
    global_scale_divides: bool = True


class Module(NamedTuple):
    """The stored tensors of one quantized matrix, or of a stack of them."""

    name: str
    codes: Tensor
    scales: Tensor
    global_scale: Tensor | None = None
    marker: Tensor | None = None

    @property
    def companions(self) -> list[Tensor]:
        return [self.scales, *filter(None, (self.global_scale, self.marker))]

    @property
    def tensors(self) -> list[Tensor]:
        return [self.codes, *self.companions]


class Part(NamedTuple):
    """One stored matrix of a quantized weight."""

    module: Module
    place: int  # the module's, among the weight's
    slot: int  # which of the module's matrices
    slots: int  # how many the module has
    expert: int  # which of the weight's matrices it comes from
    first_row: int  # where in that one it starts, in the stored orientation
    rows: int
    columns: int


@dataclass(slots=True)
class Quantized:
    name: str
    dtype: str  # `dtype` and `shape` are the unquantized weight's
    shape: tuple[int, ...]
    encoding: Encoding
    modules: list[Module]  # one, unless a stack is split into a module for each expert and projection
    transposed: bool = False

    @property
    def file(self) -> str:
        return self.modules[0].codes.file

    @property
    def size(self) -> int:
        size = 0
        for _, codes, scales, outer, marker in self.modules:  # plain, since reports ask it of every weight
            size += codes.size + scales.size + (outer.size if outer else 0) + (marker.size if marker else 0)
        return size

    def parts(self, expert: int | None = None) -> Iterator[Part]:
        """All the stored matrices, or one expert's."""
        experts = prod(self.shape[:-2])
        rows, columns = self.shape[:-3:-1] if self.transposed else self.shape[-2:]
        count, slices = max(1, experts // len(self.modules)), max(1, len(self.modules) // experts)
        for number in range(experts * slices) if expert is None else range(expert * slices, (expert + 1) * slices):
            first_row = number % slices * rows // slices
            place, slot = divmod(number, count)
            yield Part(self.modules[place], place, slot, count, number // slices, first_row, rows // slices, columns)


Weight = Tensor | Quantized


def kind_of(weight: Weight) -> Hashable:
    """Weights of one kind differ only in their names, their places and their values."""
    if isinstance(weight, Tensor):
        return weight.dtype, weight.shape
    stored = [(m.codes.shape, m.scales.dtype, m.global_scale and m.global_scale.dtype) for m in weight.modules]
    return weight.dtype, weight.shape, weight.encoding, weight.transposed, *stored


def stored_tensors(weight: Weight) -> list[Tensor]:
    return [weight] if isinstance(weight, Tensor) else [t for module in weight.modules for t in module.tensors]


def scheme_name(weight: Weight) -> str | None:
    return weight.encoding.scheme.name if isinstance(weight, Quantized) else None


def module_name(weight_name: str) -> str:
    return weight_name.removesuffix(".weight")
