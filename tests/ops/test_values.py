"""The ops' results against the reference, byte for byte."""

import math

import pytest
import torch

from fp8q import ops
from fp8q._errors import UsageError
from fp8q._kernels.cuda.gpu import find_gpu
from fp8q._kernels.interface import SCALE_FLOOR
from tests import reference
from tests.ops.cases import CASES, MAIN, as_bytes, assert_same, blocks, groups, random


def check(case, x):
    codes, scales = case.quantize(x)
    values = case.dequantize(codes, scales)
    assert codes.is_contiguous() and values.is_contiguous() and values.device == x.device
    assert_same((codes, scales, values), case.expected(x))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("shape", [(144, 160), (2, 1, 5, 141)], ids=str)
def test_equals_the_reference(device, name, shape):
    x = random(shape)
    x[..., 1, :], x[..., 3] = 0, 0
    check(CASES[name], x.to(device))


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize(("dtype", "magnitude"), [(torch.float16, 1e-3), (torch.float32, 1e-37)], ids=str)
def test_other_dtypes_and_tiny_values(device, name, dtype, magnitude):
    check(MAIN[name], (random((16, 144), torch.float32) * magnitude).to(device, dtype))


@pytest.mark.parametrize("name", MAIN)
def test_views(device, name):
    base = random((2, 6, 320)).to(device)
    for x in (base[..., :160], base[:, 1:4, 1:161], base[0, :, ::2], base[0, :, :20].T, base[0, :1].expand(3, 320)):
        check(MAIN[name], x)
    check(MAIN[name], base.flatten()[1:641].view(2, 320))


@pytest.mark.parametrize("case", [MAIN["rows"], MAIN["tensor"], groups(20000)], ids=["rows", "tensor", "groups"])
def test_long_rows(device, case):
    x = random((2, 40016))
    x[1, -1] = 500
    check(case, x.to(device))


@pytest.mark.parametrize("rows", [272, 528], ids=["held", "reread"])
def test_columns_of_several_tiles(device, rows):
    """The interpreter runs one program at a time, so those that hold a tile must give up waiting for the later ones."""
    x = random((rows, 80))
    x[0, 0], x[260, 1], x[-1, 2] = 500, -500, 500
    check(MAIN["columns"], x.to(device))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(2, 4096, 2064), (80000, 272), (5001, 1001)], ids=str)
def test_columns_of_more_tiles_than_a_gpu_runs_at_once(shape, dtype):
    x = random(shape, dtype)
    assert_same(ops.quantize_columns_transposed(x.cuda()), ops.quantize_columns_transposed(x))


@pytest.mark.gpu
def test_columns_whose_programs_cannot_all_run_do_not_hang(monkeypatch):
    monkeypatch.setattr(find_gpu(0), "multiprocessors", 1 << 20)
    x = random((1 << 19, 16))
    assert_same(ops.quantize_columns_transposed(x.cuda()), ops.quantize_columns_transposed(x))


def test_blocks_larger_than_a_tile(device):
    check(blocks((200, 144)), random((210, 160)).to(device))


@pytest.mark.parametrize("name", ["rows", "groups-tma", "tensor", "mxfp8-swizzled"])
def test_vectors(device, name):
    x = random((1, 160)).to(device)
    codes, scales = MAIN[name].quantize(x[0])
    for got, want in zip((codes, scales, MAIN[name].dequantize(codes, scales)), MAIN[name].expected(x), strict=True):
        assert torch.equal(as_bytes(got), as_bytes(want))


def test_scalar(device):
    x = torch.tensor(-3.5, device=device)
    assert_same([ops.dequantize_tensor(*ops.quantize_tensor(x))], [x])


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("shape", [(0, 128), (3, 0), (0, 2, 128)], ids=str)
def test_empty(device, name, shape):
    codes, scales = MAIN[name].quantize(torch.empty(shape, device=device))
    assert scales.numel() == 0 or (scales == SCALE_FLOOR).all()
    assert MAIN[name].dequantize(codes, scales).shape == shape


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("poison", [math.nan, -math.inf])
def test_a_non_finite_block_becomes_nan_and_spares_the_others(device, name, poison):
    case, x = MAIN[name], random((16, 160))
    clean = case.expected(x)[2]
    x[5, 140] = poison
    codes, scales = case.quantize(x.to(device))
    values = case.dequantize(codes, scales).cpu()
    marks = (x.mT if case.transposed else x).isfinite().logical_not()
    hit = reference.spread(reference.blocks(marks, case.config.block).amax((1, 3)), case.config.block, marks.shape)
    assert not as_bytes(codes)[hit.flatten()].any()
    assert (255 in scales) if scales.dtype == torch.uint8 else (0x7FC00000 in scales.view(torch.int32))
    hit = hit.mT if case.transposed else hit
    assert torch.equal(values.isnan(), hit) and torch.equal(values[~hit], clean[~hit])


@pytest.mark.parametrize("name", ["rows", "groups-tma", "blocks", "tensor", "columns"])
def test_scales_as_checkpoints_hold_them(device, name):
    case = MAIN[name]
    codes, scales = case.quantize(random((5, 160)).to(device))
    for held_as in (torch.bfloat16, torch.float16, torch.float8_e8m0fnu):
        held = scales.to(held_as)
        expected = case.dequantize(codes, held.float())
        assert_same([case.dequantize(codes, held)], [expected])
    assert_same([case.dequantize(codes, held.view(torch.uint8))], [expected])


def test_the_least_and_the_last_e8m0_scales(device):
    codes = torch.ones(3, 1).to(device, torch.float8_e4m3fn)
    least, most, last = ops.dequantize_rows(codes, torch.tensor([0, 254, 255], dtype=torch.uint8, device=device))
    assert (least.item(), most.item()) == (2.0**-127, 2.0**127) and last.isnan()


def test_mxfp8_keeps_the_nearest_code_where_a_checkpoint_would_not():
    codes, scales = ops.quantize_mxfp8(torch.full((1, 32), 63488, dtype=torch.float16))
    assert (ops.dequantize_mxfp8(codes, scales) == 65536).all()
    assert (ops.dequantize_mxfp8(codes, scales, dtype=torch.float16) == 65504).all()


def test_dequantize_saturates(device):
    x = torch.tensor([[1e6, -1e6, 0.0]], device=device)
    assert ops.dequantize_rows(*ops.quantize_rows(x), dtype=torch.float16).tolist() == [[65504, -65504, 0]]


@pytest.mark.parametrize(
    ("layout", "strides"), [("row", (15, 3, 1)), ("column", (15, 1, 5)), ("column_tma", (24, 1, 8))]
)
def test_scale_layouts(device, layout, strides):
    assert ops.quantize_groups(random((2, 5, 384)).to(device), scale_layout=layout)[1].stride() == strides


def test_switches_go_by_truth():
    x = random((3, 160))
    assert_same(ops.quantize_groups(x, pow2="ue8m0"), groups(128, pow2=True).expected(x)[:2])
    assert_same(ops.quantize_blocks(x, pow2=""), MAIN["blocks"].expected(x)[:2])
    assert_same(ops.quantize_mxfp8(x, swizzled="1", pdl="1"), MAIN["mxfp8-swizzled"].expected(x)[:2])


def test_own_buffers_are_filled_and_not_overrun(device):
    x = random((3, 160)).to(device)
    codes, scales = torch.full((500,), 7, dtype=torch.int8, device=device), torch.full((5,), 7.0, device=device)
    out = codes[3:483].view(3, 160), scales[1:4]
    assert all(a is b for a, b in zip(ops.quantize_rows(x, dtype=torch.int8, out=out), out, strict=True))
    assert_same((out[0], out[1][:, None]), CASES["rows-int8"].expected(x)[:2])
    assert {*codes[:3].tolist(), *codes[483:].tolist(), *scales[::4].tolist()} == {7}


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (130, 9), (0, 3)], ids=str)
def test_swizzle(device, shape):
    scales = torch.randint(1, 256, shape, dtype=torch.uint8)
    swizzled = ops.swizzle_scales(scales.to(device))
    assert_same((swizzled, ops.unswizzle_scales(swizzled.flatten(), *shape)), (reference.swizzle(scales), scales))
    views = [tensor.to(device).T.contiguous().T for tensor in (scales, swizzled)]
    assert_same((ops.swizzle_scales(views[0]), ops.unswizzle_scales(views[1], *shape)), (swizzled, scales))


X = torch.zeros(4, 256)
CODES = X.to(torch.float8_e4m3fn)
PAIRS, ONE = torch.zeros(4, 128, dtype=torch.uint8), torch.ones(())
MISTAKES = {
    "must be a torch.Tensor": lambda: ops.quantize_rows(X.numpy()),
    "must be a dense tensor": lambda: ops.quantize_rows(X.to_sparse()),
    "dtype of x must be": lambda: ops.quantize_rows(X.double()),
    "dtype must be torch.float8": lambda: ops.quantize_tensor(X, dtype=torch.float16),
    "2 or more dimensions": lambda: ops.quantize_blocks(X[0]),
    "block must be a pair": lambda: ops.quantize_blocks(X, 128),
    "side of block": lambda: ops.quantize_blocks(X, (0, 128)),
    "group_size must be": lambda: ops.quantize_groups(X, 64.0),
    "scale_layout must be": lambda: ops.quantize_groups(X, scale_layout="mx"),
    "eps must be": lambda: ops.quantize_groups(X, eps=math.nan),
    "eps must be .*not None": lambda: ops.quantize_groups(X, eps=None),
    "eps must be .*not tensor": lambda: ops.quantize_groups(X, eps=torch.tensor(1.0)),
    r"scale_layout must be .*not \['row'\]": lambda: ops.quantize_groups(X, scale_layout=["row"]),
    "alignment must be": lambda: ops.quantize_mxfp8(X, alignment=0),
    "out must be a pair": lambda: ops.quantize_rows(X, out=CODES),
    "codes buffer must have the shape": lambda: ops.quantize_rows(X, out=(CODES[1:], torch.empty(4))),
    "scales buffer must have the shape": lambda: ops.quantize_rows(X, out=(CODES, torch.empty(3))),
    "must be contiguous": lambda: ops.quantize_rows(X, out=(CODES, torch.empty(8)[::2])),
    "is on meta": lambda: ops.dequantize_rows(CODES, torch.empty(4, device="meta")),
    r"shape \[4, 2\], not \[4, 4\]": lambda: ops.dequantize_groups(CODES, torch.empty(4, 4)),
    r"shape \[128, 8\]": lambda: ops.dequantize_mxfp8(CODES, torch.empty(4, 8, dtype=torch.uint8)),
    "dtype of scales must be": lambda: ops.dequantize_rows(CODES, torch.empty(4).double()),
    r"shape \[4, 2\], not \[8\]": lambda: ops.dequantize_groups(CODES, torch.empty(8, dtype=torch.uint8)),
    "1 or more dimensions": lambda: ops.quantize_mxfp4(X[0, 0]),
    "global_scale must be a torch.Tensor": lambda: ops.quantize_nvfp4(X, 1.0),
    "global_scale is on meta": lambda: ops.quantize_nvfp4(X, ONE.to("meta")),
    "global_scale must have the shape": lambda: ops.dequantize_nvfp4(PAIRS, CODES[:, :16], X[0], swizzled=False),
    "dtype of codes must be torch.uint8": lambda: ops.dequantize_mxfp4(CODES, PAIRS[:, :8]),
    r"shape \[4, 8\], not \[4, 16\]": lambda: ops.dequantize_mxfp4(PAIRS, PAIRS[:, :16]),
    r"shape \[128, 16\], not \[4, 16\]": lambda: ops.dequantize_nvfp4(PAIRS, CODES[:, :16], ONE),
    "dtype must be torch.bfloat16": lambda: ops.dequantize_mxfp4(PAIRS, PAIRS[:, :8], dtype=torch.int8),
    "swizzled must have the shape": lambda: ops.unswizzle_scales(torch.empty(128, 4, dtype=torch.uint8), 129, 4),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    with pytest.raises(UsageError, match=message):
        MISTAKES[message]()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_every_finite_bf16_value_under_several_maxima(name):
    everything = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    for amax in torch.tensor([1e-38, 3e-20, 0.0371, 1.0, 448.0, 450.0, 7e19, 3.38e38]).bfloat16():
        x = everything.where(everything.abs() <= amax, 0).view(-1, 16)
        x = torch.cat([x, amax.expand_as(x)], 1).view(-1, 512)
        check(CASES[name], (x.T.contiguous() if CASES[name].transposed else x).cuda())


@pytest.mark.gpu
@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("shape", [(3000, 7168), (1001, 2049), (70000, 48)], ids=str)
def test_large_inputs_equal_the_cpu(name, shape):
    case, x = MAIN[name], random(shape)
    results = case.quantize(x.cuda())
    expected = case.quantize(x)
    assert_same((*results, case.dequantize(*results)), (*expected, case.dequantize(*expected)))


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():
    """Copies of one matrix give copies of its results, wherever they lie."""
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    part, copies = random((128, 4096)).cuda(), 4100
    x = part.repeat(copies, 1)
    for case in MAIN.values():
        codes, scales = case.quantize(x)
        values = case.dequantize(codes, scales, dtype=torch.bfloat16).view(copies, *part.shape)
        assert (values == case.dequantize(*case.quantize(part), dtype=torch.bfloat16)).all()
        del codes, scales, values
    codes, scales = ops.quantize_groups(x.view(-1))
    assert_same((codes[-4096:], scales[-32:]), ops.quantize_groups(part[-1]))
