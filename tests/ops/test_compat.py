"""The conventions that `compat` keeps."""

import pytest
import torch

from fp8q import compat
from fp8q._dtypes import E4M3FNUZ, E5M2
from fp8q._errors import UsageError
from tests.ops.cases import MAIN, assert_same, groups, mxfp8, random, rows


@pytest.mark.parametrize("scale_fmt", [None, "ue8m0"])
def test_act_quant_has_a_floor(device, scale_fmt):
    x = random((2, 3, 256))
    x[0] *= 1e-7
    expected = groups(128, pow2=bool(scale_fmt), eps=1e-4).expected(x)
    assert_same(compat.act_quant(x.to(device), scale_fmt=scale_fmt), expected[:2])


@pytest.mark.parametrize(
    ("column_major", "tma", "strides"), [(False, True, (2, 1)), (True, False, (1, 5)), (True, True, (1, 8))]
)
def test_group_quant_strides_and_floor(device, column_major, tma, strides):
    x = random((5, 192))
    x[0] = 0
    results = compat.fp8_per_token_group_quant_triton(x.to(device), 96, 1e-10, torch.float8_e5m2, column_major, tma)
    assert_same(results, groups(96, E5M2, eps=1e-10).expected(x)[:2])
    assert results[1].stride() == strides


@pytest.mark.parametrize("swizzled", [True, False])
@pytest.mark.parametrize("enable_pdl", [None, False])
def test_mxfp8_has_flat_scales_and_a_host_path(device, swizzled, enable_pdl):
    x, on_host = random((3, 96)), device == "cpu"
    codes, scales, values = mxfp8(swizzled, 32 if on_host else 128).expected(x)
    results = compat.mxfp8_quantize(x.to(device), swizzled, 128, enable_pdl)
    assert_same(results, (codes.view(torch.uint8) if on_host else codes, scales.flatten()))
    assert_same([compat.mxfp8_dequantize_host(*results, swizzled)], [values])


def test_per_token_fills_the_start_of_longer_buffers(device):
    x = random((3, 100))
    x[1] = 0
    codes = torch.ones(4, 100, device=device).to(torch.float8_e4m3fnuz)
    scales = torch.ones(4, 1, device=device)
    compat.sgl_per_token_quant_fp8(x.to(device), codes, scales)
    assert_same((codes[:3], scales[:3]), rows(E4M3FNUZ).expected(x)[:2])
    assert (codes[3].float() == 1).all() and scales[3] == 1


def test_columnwise_returns_maxima(device):
    x = random((37, 70), torch.float16)
    x[:, 2] = 0
    results = compat.quantize_columnwise_and_transpose(x.to(device))
    assert_same(results, (MAIN["columns"].expected(x)[0], x.abs().amax(0)))


@pytest.mark.parametrize(("topk", "dtype"), [(5, torch.int64), (2048, torch.int32), (4500, torch.int32)])
@pytest.mark.parametrize("room", [3, -2])
def test_page_table_is_compacted_within_its_buffer(device, topk, dtype, room):
    table = torch.randint(-500, 1000, (5, topk), dtype=dtype, generator=torch.Generator().manual_seed(0)).clamp_min(-1)
    table[1] = -1
    valid = table[:4][table[:4] != -1]
    starts = torch.nn.functional.pad((table != -1).sum(1).cumsum(0), (1, 0)).int()
    buffer = torch.full((len(valid) + 3,), -7, dtype=dtype, device=device)
    compat.get_valid_kv_indices(table.to(device), starts.to(device), buffer[: len(valid) + room], 4)
    kept = valid[: len(valid) + room].tolist()
    assert buffer.tolist() == kept + [-7] * (len(buffer) - len(kept))


def test_mistakes_are_explained():
    table = torch.zeros(2, 4, dtype=torch.int32)
    with pytest.raises(UsageError, match="With bs=3"):
        compat.get_valid_kv_indices(table, table[0], table, 3)
    with pytest.raises(UsageError, match="multiple of 32"):
        compat.mxfp8_quantize(torch.zeros(2, 40))
    with pytest.raises(UsageError, match="scales buffer"):
        compat.sgl_per_token_quant_fp8(torch.zeros(2, 4), torch.zeros(2, 4, dtype=torch.uint8), torch.zeros(1))
    with pytest.raises(UsageError, match=r"output_q must have the shape \[2, 4\], or more rows, not \[8\]"):
        compat.sgl_per_token_quant_fp8(torch.zeros(2, 4), torch.zeros(8, dtype=torch.uint8), torch.zeros(2))
    with pytest.raises(UsageError, match="block_size must be"):
        compat.act_quant(torch.zeros(2, 4), 0)
