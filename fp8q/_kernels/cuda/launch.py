"""A kernel launch as plain data: what is compiled in, and what is passed at run time."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple

from fp8q._dtypes import F32, DType
from fp8q._kernels.config import KernelConfig
from fp8q._schemes import WHOLE

ALIGNMENT = 16
Aligned = Annotated[int, ALIGNMENT]  # an aligned variant may assume that this is a multiple of ALIGNMENT
UNALIGNED_POINTERS = ("scales", "global_scale")
SCRATCH_WORDS = 3  # the int32 that the `columns` kernel needs for each column


class Tile(NamedTuple):
    """One program's share: `down` × `across` blocks, and `height` × `width` elements of each at a step."""

    down: int
    across: int
    height: int
    width: int
    warps: int
    looped: bool = False  # a block takes several steps
    reread: bool = False  # between the passes the values wait in the cache, not in registers
    registers: int | None = None  # the most that a thread may use, from sm_90 on


class Spec(NamedTuple):
    """The constants that a kernel is compiled for."""

    tile: Tile
    values: DType = F32
    config: KernelConfig = KernelConfig(F32, (WHOLE, WHOLE))  # the default is for kernels that have no codes
    measure: bool = False  # sum the error
    amaxes: int = 0  # every block's amax is the largest of this many numbers in memory
    loads_factors: bool = False  # the multiplier and the divisor are in memory, after one amax, and are not scalars
    divides: bool = False  # the global scale divides the E4M3 scales, and does not multiply them
    swizzled: bool = False
    unswizzles: bool = False  # `swizzle` copies from the tiles, and not to them
    transposed: bool = False  # of the values, against the codes
    batched: bool = False
    pdl: bool = False  # programmatic dependent launch
    arch: int = 0  # set by the compiler


class Shape(NamedTuple):
    """A batch of matrices, its grid of scales, and the tiles that cover them."""

    rows: int
    columns: Aligned
    value_stride: Aligned
    padded_columns: Aligned  # of the codes
    code_stride: Aligned
    grid_rows: int
    grid_columns: int
    scale_batch_stride: int
    scale_row_stride: int
    scale_column_stride: int
    tiles_down: int
    tiles_across: int
    steps_down: int
    steps_across: int


class Factors(NamedTuple):
    """The numbers of a `Context` that shape a scale."""

    eps: float = 0.0
    multiplier: float = 1.0
    divisor: float = 1.0


class Flat(NamedTuple):
    """An array taken as one long row."""

    size: Aligned


class Strips(NamedTuple):
    """A batch of matrices, cut into strips of whole columns, and those into tiles."""

    rows: Aligned
    columns: Aligned
    tiles_down: int
    programs_down: int  # one for each tile, or two
    strips_across: int


class Groups(NamedTuple):
    """A batch of transposed matrices, and the range of their columns that the GPTQ solver rounds next."""

    rows: int
    columns: Aligned
    start: Aligned
    stop: Aligned
    tiles_down: int


class Pages(NamedTuple):
    """A page table's width, and how many entries its output holds."""

    width: int
    capacity: int


class Variant(NamedTuple):
    """One compiled form of a kernel."""

    kernel: str  # a module of `programs`, and the function of the same name in it
    pointers: tuple[str, ...]  # what each points to, as Triton spells it
    scalars: tuple[type, ...]
    spec: Spec
    aligned: bool  # every `Aligned` field, and every pointer but UNALIGNED_POINTERS, is a multiple of ALIGNMENT


class Launch(NamedTuple):
    variant: Variant
    programs: int
    scalars: tuple[Any, ...]


Start = Callable[[int, Sequence[int]], None]  # queues a launch, given a stream and the addresses of its tensors


def field_types(group: type) -> list[Any]:
    """For each of a group of scalars: `float`, `int` or `Aligned`."""
    return list(group.__annotations__.values())


@cache
def aligned_fields(group: type) -> tuple[int, ...]:
    """The places of the `Aligned` fields in a group of scalars."""
    return tuple(place for place, kind in enumerate(field_types(group)) if kind == Aligned)
