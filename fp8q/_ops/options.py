"""What an op is asked to do, and the shapes that follow from it. All of it works on fake tensors too."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8q._dtypes import BYTE_CODES, E8M0, F32, FLOATS, INT8
from fp8q._kernels.config import KernelConfig, swizzled_shape
from fp8q._ops.recording import empty
from fp8q._schemes import MXFP8, WHOLE, Scheme

VALUE_TYPES = {getattr(torch, number_type.torch_name): number_type for number_type in FLOATS.values()}
CODE_TYPES = {getattr(torch, number_type.torch_name): number_type for number_type in BYTE_CODES.values()}
SCALE_BYTES = (torch.uint8, torch.float8_e8m0fnu)
SCALE_TYPES = (*VALUE_TYPES, *SCALE_BYTES)  # in which checkpoints hold the scales of 8-bit codes
FP4_PAIRS = (torch.uint8, torch.float4_e2m1fn_x2)

COLUMN_ALIGNMENTS = {"column": 1, "column_tma": 4}  # TMA wants each column of scales to start at a multiple of 16 bytes
E8M0_LAYOUTS = ("mx", "mx_swizzled")
COLUMNS = KernelConfig(INT8, (1, WHOLE))  # applied to the transpose

Nvfp4Results = tuple[Tensor, Tensor, Tensor]  # the codes, the scales and the global scale


class Options(NamedTuple):
    dtype: torch.dtype  # of the codes
    block_rows: int  # the rows and columns that share one scale
    block_cols: int
    layout: str = "row"  # of the scales: "row", or one of COLUMN_ALIGNMENTS or E8M0_LAYOUTS
    pow2: bool = False
    eps: float = 0.0
    alignment: int = 1  # rows of codes are padded to a multiple of this
    pdl: bool = True

    @property
    def config(self) -> KernelConfig:
        scales = E8M0 if self.layout in E8M0_LAYOUTS else F32
        return KernelConfig(CODE_TYPES[self.dtype], (self.block_rows, self.block_cols), scales, self.pow2)

    @property
    def swizzled(self) -> bool:
        return self.layout == "mx_swizzled"


class CodedTensor(NamedTuple):
    """What a back end dequantizes."""

    codes: Tensor
    scales: Tensor
    config: KernelConfig
    swizzled: bool = False  # the scales are in tiles
    transposed: bool = False  # the values are the transpose of codes * scales
    global_scale: Tensor | None = None  # fp32, beside E4M3 scales
    global_scale_divides: bool = False


def mxfp8_options(swizzled: bool, alignment: int = 1, pdl: bool = True) -> Options:
    return Options(torch.float8_e4m3fn, *MXFP8.block, "mx_swizzled" if swizzled else "mx", alignment=alignment, pdl=pdl)


def count_rows(shape: tuple[int, ...]) -> int:
    rows = 1
    for size in shape[:-1]:
        rows *= size
    return rows


def scale_shape(codes: tuple[int, ...], options: Options) -> tuple[int, ...]:
    if options.block_rows == WHOLE:
        return ()
    across = (codes[-1] + options.block_cols - 1) // options.block_cols if options.block_cols else 1
    if options.swizzled:
        return swizzled_shape(count_rows(codes), across)
    if options.block_rows == 1:
        return (*codes[:-1], across)
    return (*codes[:-2], (codes[-2] + options.block_rows - 1) // options.block_rows, across)


def empty_results(x: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    shape: tuple[int, ...] = x.shape
    if options.alignment > 1:
        shape = (*shape[:-1], (shape[-1] + options.alignment - 1) // options.alignment * options.alignment)
    codes, grid = empty(x, shape, options.dtype), scale_shape(shape, options)
    if options.layout not in COLUMN_ALIGNMENTS or len(grid) == 1:
        return codes, empty(x, grid, torch.uint8 if options.layout in E8M0_LAYOUTS else torch.float32)
    *leading, rows, across = grid
    step = COLUMN_ALIGNMENTS[options.layout]
    stored = empty(x, (*leading, across, (rows + step - 1) // step * step), torch.float32)
    return codes, stored.mT.narrow(-2, 0, rows)


def fp4_config(scheme: Scheme, values: torch.dtype) -> KernelConfig:
    """As in a checkpoint: FP4 is coarse enough to round a value beyond its dtype's range, so codes have a ceiling."""
    return KernelConfig(scheme.codes, scheme.block, scheme.scales, ceiling=VALUE_TYPES[values].ceiling)


def fp4_scale_shape(codes: tuple[int, ...], scheme: Scheme, swizzled: bool = False) -> tuple[int, ...]:
    pairs = scheme.block[1] // 2
    across = (codes[-1] + pairs - 1) // pairs
    return swizzled_shape(count_rows(codes), across) if swizzled else (*codes[:-1], across)


def empty_fp4_results(x: Tensor, scheme: Scheme, swizzled: bool = False) -> tuple[Tensor, Tensor]:
    codes = empty(x, (*x.shape[:-1], (x.shape[-1] + 1) // 2), torch.uint8)
    scale_type = torch.uint8 if scheme.scales == E8M0 else torch.float8_e4m3fn
    return codes, empty(x, fp4_scale_shape(codes.shape, scheme, swizzled), scale_type)
