"""The inverses on arbitrary bytes, which no quantizer would give, against the same product in plain torch."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

from fp8q import ops
from tests import reference

E4M3, E8M0, PAIRS = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
FP4_VALUES = torch.tensor([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
GLOBAL_SCALE = 3e-35  # takes the largest scales' products beyond fp32


def any_bits(shape, dtype):
    """Includes NaN, subnormal and huge numbers."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), generator=generator).byte().view(dtype)


def nvfp4(codes, scales, **options):
    return ops.dequantize_nvfp4(codes, scales, torch.full((), GLOBAL_SCALE, device=codes.device), **options)


def swizzled(scales):
    return reference.swizzle(scales.flatten(0, -2).view(torch.uint8)).view(scales.dtype)


def column_major(scales):
    return scales.mT.contiguous().mT


class Inverse(NamedTuple):
    function: Callable
    block: tuple[int, int]  # 0 is a whole side
    codes: torch.dtype
    scales: torch.dtype
    lay_out: Callable = lambda scales: scales
    transposed: bool = False

    def example(self, shape, dtype):
        """Codes of this shape, their scales, and the values."""
        codes = any_bits(shape, self.codes)
        numbers = codes.float()
        if self.codes == PAIRS:
            numbers = FP4_VALUES[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
        *leading, rows, columns = numbers.shape
        row, column = torch.arange(rows) // (self.block[0] or rows), torch.arange(columns) // (self.block[1] or columns)
        scales = any_bits((*leading, int(row[-1]) + 1, int(column[-1]) + 1), self.scales)
        if self.block == (0, 0):
            scales.fill_(200.3)
        factors = scales.float() / torch.tensor(GLOBAL_SCALE if self.scales == E4M3 else 1.0)
        exact = numbers * factors[..., row, :][..., column]
        values = exact.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).where(exact.isfinite(), exact).to(dtype)
        return codes, self.lay_out(scales), values.mT if self.transposed else values


def groups(size, *others):
    return Inverse(partial(ops.dequantize_groups, group_size=size), (1, size), *others)


INVERSES = {
    "groups": groups(128, E4M3, torch.float32),
    "groups-column-major": groups(32, torch.float8_e5m2, torch.bfloat16, column_major),
    "groups-6": groups(6, torch.float8_e4m3fnuz, torch.float16),
    "blocks": Inverse(partial(ops.dequantize_blocks, block=(3, 48)), (3, 48), torch.float8_e5m2fnuz, E8M0),
    "rows": Inverse(ops.dequantize_rows, (1, 0), torch.int8, torch.bfloat16),
    "tensor": Inverse(ops.dequantize_tensor, (0, 0), E4M3, torch.float32, lambda scales: scales.flatten()[0]),
    "columns": Inverse(ops.dequantize_columns_transposed, (1, 0), torch.int8, torch.float32, transposed=True),
    "mxfp8-swizzled": Inverse(ops.dequantize_mxfp8, (1, 32), E4M3, E8M0, swizzled),
    "mxfp4": Inverse(ops.dequantize_mxfp4, (1, 32), PAIRS, E8M0),
    "nvfp4": Inverse(partial(nvfp4, swizzled=False), (1, 16), PAIRS, E4M3, column_major),
    "nvfp4-swizzled": Inverse(nvfp4, (1, 16), PAIRS, E4M3, swizzled),
}


def assert_equal(got, expected):
    """Bit for bit, except that one NaN is as good as another."""
    expected = expected.to(got.device)
    assert got.is_contiguous() and (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert ((got == expected) & (got.signbit() == expected.signbit()) | got.isnan() & expected.isnan()).all()


def unaligned(tensor, device):
    """A copy with the same strides that starts one element into its memory."""
    return (
        torch.empty(tensor.numel() + 1, dtype=tensor.dtype, device=device)[1:]
        .as_strided(tensor.shape, tensor.stride())
        .copy_(tensor)
    )


@pytest.mark.parametrize("name", INVERSES)
@pytest.mark.parametrize("device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_any_codes_and_scales(device, name):
    codes, scales, values = INVERSES[name].example((2, 5, 99), torch.float16)
    assert_equal(INVERSES[name].function(codes.to(device), scales.to(device), dtype=values.dtype), values)


@pytest.mark.gpu
@pytest.mark.parametrize("name", INVERSES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_kind_of_tile(name, dtype):
    for shape in [(2, 304, 4000), (16, 1024), (1001, 2049)]:
        codes, scales, values = INVERSES[name].example(shape, dtype)
        assert_equal(INVERSES[name].function(codes.cuda(), scales.cuda(), dtype=dtype), values)


@pytest.mark.gpu
@pytest.mark.parametrize("name", INVERSES)
def test_views(name):
    function = partial(INVERSES[name].function, dtype=torch.bfloat16)
    codes, scales, values = INVERSES[name].example((48, 1024), torch.bfloat16)
    for _ in range(2):  # the second call is a replay
        assert_equal(function(codes.cuda(), unaligned(scales, "cuda")), values)
        assert_equal(function(unaligned(codes, "cuda"), scales.cuda()), values)
        assert_equal(function(column_major(codes.cuda()), scales.cuda()), values)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["groups", "mxfp4"])
def test_a_row_of_more_than_two_to_the_32_values(name):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    codes, scales, values = INVERSES[name].example((1, 3 * 2**15), torch.bfloat16)
    copies = 2**32 // values.numel() + 1
    codes, scales = (each.cuda().view(torch.uint8).repeat(1, copies).view(each.dtype) for each in (codes, scales))
    restored = INVERSES[name].function(codes, scales, dtype=torch.bfloat16).view(copies, -1)
    assert_equal(restored[:1], values)
    assert (restored.view(torch.int64) == restored[0].view(torch.int64)).all()
