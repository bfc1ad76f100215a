"""A model's weights, apart from how any format names them: each is a plain Tensor or a Quantized."""

from collections.abc import Hashable, Iterator
from enum import Enum, auto
from math import prod
from typing import Literal, NamedTuple

import msgspec

from fp8q._checkpoint.header import DTYPE_BITS, Tensor
from fp8q._schemes import Scheme


class Packing(NamedTuple):
    """How a format lays codes out in words. The default is the form that the kernels read and write."""

    word: str | None = None  # the safetensors dtype that holds the codes, if it is not the code type's own
    high_nibble_first: bool = False
    offset: int = 0  # is added to each integer, so that it is stored without a sign
    along: Literal["inputs", "outputs"] = "inputs"  # the side whose neighbours share a word
    inputs_first: bool = False  # the tensor is stored as its transpose, and so are the scales beside such codes
    order: tuple[int, ...] = ()  # which of those neighbours each field of a word holds, if they are not in order


class Encoding(NamedTuple):
    """A scheme, with the conventions in which formats differ."""

    scheme: Scheme
    packing: Packing = Packing()
    global_scale_divides: bool = True
    zeros: Packing | None = None  # of the zero points, if any are stored
    irregular: bool = False  # the config says that a value is not just its code times its block's scale

    @property
    def word(self) -> str:
        """The safetensors dtype of the stored codes."""
        return self.packing.word or self.scheme.codes.container

    @property
    def codes_per_word(self) -> int:
        return DTYPE_BITS[self.word] // self.scheme.codes.bits

    def words(self, columns: int) -> int:
        """The length of a stored row of so many codes."""
        return -(-columns // self.codes_per_word)


class Cut(Enum):
    """How a stored tensor is divided when its weight is processed a few rows at a time."""

    BY_ROW = auto()
    BY_BLOCK = auto()  # it has one row for each row of blocks
    BY_MATRIX = auto()  # every row of a matrix needs all of it
    CONSTANT = auto()  # the format gives its bytes, whatever the weight's values are


Role = Literal["codes", "scales", "global_scale", "zeros", "g_idx", "column_scales", "shape", "marker"]

CUTS: dict[Role, Cut] = {
    "codes": Cut.BY_ROW,
    "scales": Cut.BY_BLOCK,
    "global_scale": Cut.BY_MATRIX,
    "zeros": Cut.BY_BLOCK,
    "g_idx": Cut.BY_MATRIX,  # each column's group
    "column_scales": Cut.BY_MATRIX,
    "shape": Cut.CONSTANT,
    "marker": Cut.CONSTANT,
}


class Module(msgspec.Struct, frozen=True, gc=False):
    """The stored tensors of one quantized matrix, or of a stack of them."""

    name: str
    tensors: dict[Role, Tensor]  # the codes come first

    @property
    def codes(self) -> Tensor:
        return self.tensors["codes"]

    @property
    def scales(self) -> Tensor:
        return self.tensors["scales"]

    @property
    def scales_dtype(self) -> str:
        """Codes that were merely cast have no tensor of scales. Their scale is 1, in fp32."""
        return self.scales.dtype if "scales" in self.tensors else "F32"

    @property
    def computed_roles(self) -> list[Role]:
        """The roles whose bytes follow from the weight's values."""
        return [role for role in self.tensors if CUTS[role] is not Cut.CONSTANT]


class Part(NamedTuple):
    """One stored matrix of a quantized weight."""

    module: Module
    module_index: int  # among the weight's modules
    slot: int  # which of the module's matrices it is
    slots: int  # how many matrices the module has
    expert: int  # which of the weight's matrices it comes from
    first_row: int  # where in that matrix it starts, in the stored orientation
    rows: int
    columns: int


class Quantized(msgspec.Struct, gc=False):
    name: str
    dtype: str  # `dtype` and `shape` are the unquantized weight's
    shape: tuple[int, ...]
    encoding: Encoding
    modules: list[Module]  # one, unless a stack is split into a module for each expert and projection
    transposed: bool = False
    projections: tuple[range, ...] = ()  # in a split stack, the rows of an expert's matrix that each module takes

    @property
    def file(self) -> str:
        return self.modules[0].codes.file

    @property
    def size(self) -> int:
        size = 0
        for module in self.modules:  # plain loops, since reports ask this of every weight
            for tensor in module.tensors.values():
                size += tensor.size
        return size

    @property
    def stored_sides(self) -> tuple[int, int]:
        """The rows and columns of one matrix, in the orientation of its codes."""
        _, rows, columns = as_matrices(self.shape)
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def inputs(self) -> int:
        """How many inputs the layer has."""
        return self.stored_sides[0 if self.encoding.scheme.transposed else 1]

    def parts(self, expert: int | None = None) -> Iterator[Part]:
        """All the stored matrices, or one expert's."""
        rows, columns = self.stored_sides
        projections = self.projections or (range(rows),)
        experts = range(as_matrices(self.shape)[0])
        slots = len(experts) * len(projections) // len(self.modules)
        for number in experts if expert is None else [expert]:
            for position, span in enumerate(projections):
                index, slot = divmod(number * len(projections) + position, slots)
                yield Part(self.modules[index], index, slot, slots, number, span.start, len(span), columns)


Weight = Tensor | Quantized


def as_matrices(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """How many matrices a weight has, and their rows and columns. A bias or a convolution counts as one matrix."""
    if len(shape) == 3:
        return shape[0], shape[1], shape[2]
    return (1, shape[0], prod(shape[1:])) if len(shape) > 1 else (1, 1, prod(shape))


def kind_of(weight: Weight) -> Hashable:
    """Weights of one kind differ only in their names, their places and their values."""
    if isinstance(weight, Tensor):
        return weight.dtype, weight.shape
    stored = [(role, t.dtype, t.shape) for module in weight.modules for role, t in module.tensors.items()]
    return weight.dtype, weight.shape, weight.encoding, weight.transposed, weight.projections, *stored


def stored_tensors(weight: Weight) -> list[Tensor]:
    if isinstance(weight, Tensor):
        return [weight]
    return [tensor for module in weight.modules for tensor in module.tensors.values()]


def scheme_name(weight: Weight) -> str | None:
    return weight.encoding.scheme.name if isinstance(weight, Quantized) else None


def module_name(weight_name: str) -> str:
    return weight_name.removesuffix(".weight")
