"""The FP4 ops against the reference and the command, byte for byte."""

import math
from functools import partial

import pytest
import torch

import fp8q
from fp8q import ops
from fp8q._dtypes import BF16, E2M1, E4M3, E8M0, F16, F32
from fp8q._kernels.config import KernelConfig
from fp8q._kernels.interface import Context
from tests import reference
from tests.models import llama, raw, save, stored
from tests.ops.cases import assert_same, random

CEILINGS = {torch.bfloat16: BF16.ceiling, torch.float16: F16.ceiling, torch.float32: F32.ceiling}
NVFP4_OPTIONS = {
    "nvfp4-swizzled": {},
    "nvfp4": {"swizzled": False},
    "nvfp4-multiplies": {"swizzled": False, "global_scale_divides": False},
}
OPS = {"mxfp4": (ops.quantize_mxfp4, ops.dequantize_mxfp4)} | {
    name: (partial(ops.quantize_nvfp4, **options), partial(ops.dequantize_nvfp4, **options))
    for name, options in NVFP4_OPTIONS.items()
}
each_op = pytest.mark.parametrize("name", OPS)
each_scheme = pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])


def expected(name, x, global_scale=None):
    """What the quantizer returns, and then the dequantized values."""
    matrix, context, extra = x.cpu().reshape(-1, x.shape[-1]), None, []
    config = KernelConfig(E2M1, (1, 32), E8M0, ceiling=CEILINGS[x.dtype])
    if name != "mxfp4":
        config, multiplies = config._replace(block=(1, 16), scales=E4M3), name == "nvfp4-multiplies"
        if global_scale is None:
            amax, most = matrix.float().abs().max().clamp_min(2688 * 2.0**-118), reference.f32(2688)
            global_scale = reference.divide(amax, most) if multiplies else reference.divide(most, amax)
        context = Context(multiplier=global_scale.item()) if multiplies else Context(divisor=global_scale.item())
        extra = [global_scale]
    codes, scales = reference.quantize(matrix, config, context)
    values = reference.dequantize(codes, scales, config, 2 * codes.shape[1], context)
    codes, linear, values = (tensor.view(*x.shape[:-1], -1) for tensor in (codes, scales, values))
    scales = reference.swizzle(scales) if name == "nvfp4-swizzled" else linear
    return codes, scales if name == "mxfp4" else scales.view(torch.float8_e4m3fn), *extra, values


def round_trip(name, x, *global_scale):
    quantize, dequantize = OPS[name]
    results = quantize(x, *global_scale)
    return *results, dequantize(*results)


def check(name, x):
    results = round_trip(name, x)
    assert all(result.is_contiguous() and result.device == x.device for result in results)
    assert_same(results, expected(name, x))


@each_op
@pytest.mark.parametrize("shape", [(130, 64), (2, 1, 3, 141), (40,)], ids=str)
def test_equals_the_reference(device, name, shape):
    x = random(shape)
    x[..., 16:32] = 0
    check(name, x.to(device))


@each_scheme
@pytest.mark.parametrize(("dtype", "amax"), [(torch.float16, 65504), (torch.bfloat16, 3.38e38), (torch.float32, 1e-37)])
def test_the_ends_of_each_range(device, name, dtype, amax):
    x = random((4, 96), torch.float64)
    check(name, (x * (amax / x.abs().max())).to(device, dtype))


@each_scheme
def test_ties_go_to_even_and_their_neighbours_do_not(device, name):
    ties = torch.tensor([0.0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    near = torch.stack([ties.nextafter(ties - 1), ties, ties.nextafter(ties + 1)])
    near = torch.cat([near, -near])
    x = torch.cat([near, torch.full_like(near, 6.0)], 1).view(3, 32)  # so that every block's scale is 1
    check(name, x.to(device))


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4-multiplies"])
def test_no_code_passes_the_ceiling_under_any_global_scale(device, name):
    x = torch.linspace(-65504, 65504, 64).half().view(2, 32)
    for given in 2.0 ** -torch.arange(22.5, 27, 0.5):  # even the least E4M3 scale is near fp16's largest value
        given = given if name == "nvfp4" else 1 / given
        results = round_trip(name, x.to(device), given.to(device))
        assert_same(results, expected(name, x, given))
        assert results[-1].half().isfinite().all()


@each_scheme
def test_views(device, name):
    base = random((2, 3, 128)).to(device)
    for x in (base[..., :64], base[0, :, :20].T, base.flatten()[1:129].view(2, 64)):
        check(name, x)
    quantize, dequantize = OPS[name]
    codes, scales, *rest = quantize(base)
    corner = dequantize(codes[:, 1:, :32], scales[:, 1:, : scales.shape[-1] // 2], *rest)
    assert_same([corner], [dequantize(codes, scales, *rest)[:, 1:, :64]])


@each_op
def test_flat_scales_and_torchs_own_types(device, name):
    codes, scales, *rest, values = round_trip(name, random((3, 64)).to(device))
    scales = scales.flatten().view(torch.float8_e8m0fnu if name == "mxfp4" else torch.uint8)
    restored = OPS[name][1](codes.view(torch.float4_e2m1fn_x2), scales, *rest, dtype=torch.bfloat16)
    assert_same([restored], [values.bfloat16()])


@each_op
@pytest.mark.parametrize("shape", [(0, 128), (3, 0), (2, 16)], ids=str)
def test_empty_and_zero(device, name, shape):
    _, _, *global_scale, values = round_trip(name, torch.zeros(shape, device=device))
    assert values.shape == shape and not values.any()
    assert global_scale == ([] if name == "mxfp4" else [1])


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4-multiplies"])
@pytest.mark.parametrize("number", [2.0**-118, 0.37, 5e4, 2.0**118])
def test_a_given_global_scale(device, name, number):
    x, table = random((3, 128)), torch.tensor([1.0, number])
    results = round_trip(name, x.to(device)[:, :64], table.to(device)[1:])  # views, and one is not aligned
    assert_same(results, expected(name, x[:, :64], table[1]))


def test_a_given_global_scale_is_returned_for_no_elements(device):
    given = torch.tensor([3.0], dtype=torch.bfloat16, device=device)
    assert ops.quantize_nvfp4(torch.zeros((0, 32), device=device), given)[2].tolist() == 3


@pytest.mark.parametrize("number", [0.0, -1.0, 2.0**119, math.inf, math.nan])
def test_an_unusable_global_scale_gives_nan(device, number):
    x, given = random((3, 64)), torch.tensor(number, device=device)
    codes, scales, global_scale, values = round_trip("nvfp4", x.to(device), given)
    assert global_scale.isnan() and values.isnan().all()
    assert_same((codes, scales), expected("nvfp4", x, torch.ones(()))[:2])
    assert_same([given], [torch.tensor(number)])


@pytest.mark.parametrize(("name", "width", "nan_byte"), [("mxfp4", 32, 255), ("nvfp4", 16, 127)])
@pytest.mark.parametrize("poison", [math.nan, -math.inf])
def test_a_non_finite_block_becomes_nan_and_spares_the_others(device, name, width, nan_byte, poison):
    x, given = random((3, 64)), [] if name == "mxfp4" else [torch.tensor(50.0)]
    clean = expected(name, x, *given)[-1]
    x[1, 5] = poison
    codes, scales, *_, values = round_trip(name, *(tensor.to(device) for tensor in (x, *given)))
    assert not codes[1, : width // 2].any() and scales.view(torch.uint8)[1, 0] == nan_byte
    clean[1, :width] = math.nan
    torch.testing.assert_close(values.cpu(), clean, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4-multiplies"])
@pytest.mark.parametrize("poison", [math.nan, -math.inf])
def test_a_non_finite_value_leaves_no_global_scale(device, name, poison):
    x = random((3, 64))
    x[1, 5] = poison
    *_, global_scale, values = round_trip(name, x.to(device))
    assert global_scale.isnan() and values.isnan().all()


@pytest.mark.parametrize(
    ("name", "format", "suffixes"),
    [
        ("mxfp4", "compressed-tensors", ["_packed", "_scale"]),
        ("nvfp4", "compressed-tensors", ["_packed", "_scale", "_global_scale"]),
        ("nvfp4-multiplies", "modelopt", ["", "_scale", "_scale_2"]),
    ],
)
def test_equals_the_command(tmp_path, name, format, suffixes):
    weights, (quantize, dequantize) = llama(), OPS[name]
    fp8q.quantize(save(tmp_path / "model", weights), tmp_path / "out", scheme=name[:5], format=format, device="cpu")
    written, restored = stored(tmp_path / "out"), fp8q.load(tmp_path / "out")
    for module, fused in [("mlp.down_proj", False), ("self_attn.k_proj", True)]:
        key = f"model.layers.0.{module}.weight"
        tensors = [written[key + suffix] for suffix in suffixes]
        results = quantize(weights[key], *tensors[2:] if fused else ())
        assert_same(results[:2], tensors[:2])
        assert list(map(raw, results[2:])) == list(map(raw, tensors[2:]))
        assert_same([dequantize(*tensors, dtype=torch.bfloat16)], [restored[key]])


@pytest.mark.gpu
@each_op
@pytest.mark.parametrize("shape", [(3000, 7168), (1001, 2049), (70000, 48)], ids=str)
def test_large_inputs_equal_the_cpu(name, shape):
    x = random(shape)
    assert_same(round_trip(name, x.cuda()), round_trip(name, x))


@pytest.mark.gpu
@each_scheme
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_large_inputs_of_other_types(name, dtype):
    x = random((1030, 2080), dtype)
    assert_same(round_trip(name, x.cuda()), round_trip(name, x))


@pytest.mark.gpu
@each_op
def test_every_finite_bf16_value_under_several_maxima(name):
    everything = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    for amax in torch.tensor([1e-38, 3e-20, 0.0371, 1.0, 6.0, 7e19, 3.38e38]).bfloat16():
        x = everything.where(everything.abs() <= amax, 0).view(-1, 8)
        check(name, torch.cat([x, amax.expand_as(x)], 1).view(-1, 512).cuda())


@pytest.mark.gpu
@each_op
def test_more_than_two_to_the_31_elements(name):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    (quantize, dequantize), part, copies = OPS[name], random((128, 4096)).cuda(), 4100
    values = dequantize(*quantize(part.repeat(copies, 1)), dtype=torch.bfloat16).view(copies, *part.shape)
    assert (values == dequantize(*quantize(part), dtype=torch.bfloat16)).all()
