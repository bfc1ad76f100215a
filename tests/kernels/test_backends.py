"""Both back ends against the reference. The Triton kernels run in the interpreter, and on a GPU if there is one."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fp8q._dtypes import BF16, BYTE_CODES, E2M1, E4M3, E8M0, F16, F32, INT4
from fp8q._errors import DeviceError
from fp8q._kernels.config import KernelConfig
from fp8q._kernels.cpu.backend import CpuKernels
from fp8q._kernels.cuda import backend
from fp8q._kernels.interface import Coded, Context, Dense, ErrorStats
from fp8q._schemes import SCHEMES, WHOLE
from tests import reference

pytest.importorskip("triton")
from tests.kernels.interpreter import InterpretedStream

DTYPES = {torch.bfloat16: BF16, torch.float16: F16, torch.float32: F32}
PLAIN = {
    name: KernelConfig(scheme.codes, scheme.block, scheme.scales)
    for name, scheme in SCHEMES.items()
    if not scheme.swizzled and not scheme.transposed
}
CONFIGS = PLAIN | {
    "pow2": PLAIN["fp8-block"]._replace(pow2=True),
    "held-bf16": PLAIN["fp8-row"]._replace(held_as=BF16, ceiling=BF16.ceiling),
    "held-fp16": PLAIN["int8-row"]._replace(held_as=F16, ceiling=F16.ceiling),
    "mxfp8-ceiling": PLAIN["mxfp8"]._replace(ceiling=BF16.ceiling),
    "mxfp4-ceiling": PLAIN["mxfp4"]._replace(ceiling=BF16.ceiling),
    "int4-32": KernelConfig(INT4, (1, 32), held_as=BF16, ceiling=BF16.ceiling),
    "int4-64": KernelConfig(INT4, (1, 64), held_as=F16, ceiling=F16.ceiling),
    "group-48": KernelConfig(E4M3, (1, 48)),
    "group-2100": KernelConfig(E4M3, (1, 2100)),
    "block-3x5": KernelConfig(E4M3, (3, 5)),
    "block-70x90": KernelConfig(E4M3, (70, 90)),
    **{dtype.torch_name: KernelConfig(dtype, (1, 64)) for dtype in BYTE_CODES.values()},
}
SEARCHED = ["fp8-row", "fp8-block", "fp8-group", "int8-row", "mxfp8", "nvfp4", "mxfp4", "int4"]


@pytest.fixture(params=["cpu", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request, monkeypatch):
    if request.param == "interpreter":
        monkeypatch.setattr(backend, "Stream", InterpretedStream)
    return CpuKernels() if request.param == "cpu" else backend.CudaKernels(0)


def random(shape, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).exp()).to(dtype)


def dense(weight):
    return Dense(weight.contiguous().view(torch.uint8).numpy()[None], DTYPES[weight.dtype])


def context_for(weight, config):
    amax = weight.float().abs().max().item()
    if config.scales != E4M3:
        return Context(amax)
    if weight.shape[1] % 2:  # some formats divide by the global scale and others multiply, so test both
        return Context(amax, multiplier=float(np.float32(amax / 2688)))
    return Context(amax, divisor=float(np.float32(2688 / amax)))


def quantize(kernels, weight, config, context):
    rows, columns = weight.shape
    down, across = -(-rows // (config.block[0] or rows)), -(-columns // (config.block[1] or columns))
    codes = torch.full((rows, config.codes.row_bytes(columns)), 0x5A, dtype=torch.uint8)
    scales = torch.full((down, across * config.scales.bits // 8), 0x5A, dtype=torch.uint8)
    [stats] = kernels.quantize(dense(weight), config, [context], codes.numpy()[None], scales.numpy()[None])
    return codes, scales.view(torch.float32) if config.scales == F32 else scales, stats


def stats_of(weight, restored):
    miss = weight.double() - restored.double()
    return weight.double().square().sum().item(), miss.square().sum().item(), miss.abs().max().item(), 0


def check(kernels, weight, config):
    context = context_for(weight, config)
    codes, scales, stats = quantize(kernels, weight, config, context)
    expected_codes, expected_scales = reference.quantize(weight, config, context)
    assert torch.equal(scales, expected_scales)
    assert torch.equal(codes, expected_codes)
    restored = reference.dequantize(codes, scales, config, weight.shape[1], context)
    assert tuple(stats) == pytest.approx(stats_of(weight, restored), rel=1e-6, abs=0)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("shape", [(3, 1168), (2, 2301)], ids=str)
def test_bytes_equal_the_reference(kernels, name, shape):
    weight = random(shape)
    weight[1, :256] = 0
    check(kernels, weight, CONFIGS[name])


@pytest.mark.parametrize("name", ["fp8-row", "nvfp4", "int4-32"])
@pytest.mark.parametrize("shape", [(96, 128), (6, 48), (8, 25)], ids=str)
def test_short_rows_keep_their_own_scales_on_the_cpu(name, shape):
    weight = random(shape) * torch.logspace(-6, 6, shape[0]).bfloat16()[:, None]
    weight[1] = 0
    check(CpuKernels(), weight, CONFIGS[name])


def test_the_cpus_error_sums_do_not_depend_on_how_rows_are_chunked():
    weight, config = random((32, 128)), CONFIGS["fp8-row"]
    whole = quantize(CpuKernels(), weight, config, Context())[2]
    by_row = ErrorStats.total(quantize(CpuKernels(), row[None], config, Context())[2] for row in weight)
    assert whole == pytest.approx(by_row, rel=1e-13, abs=0)


@pytest.mark.parametrize("name", ["fp8-block", "block-70x90"])
def test_blocks_span_rows(kernels, name):
    check(kernels, random((150, 144)), CONFIGS[name])


@pytest.mark.parametrize("name", ["fp8-row", "held-fp16", "mxfp8", "nvfp4", "int4-64"])
def test_fp16_up_to_its_largest_value(kernels, name):
    weight = random((4, 64), torch.float16)
    weight[0, 0], weight[3, 0] = F16.qmax, -F16.qmax
    weight[1] *= 1e-3
    weight[2] *= 1e-6
    check(kernels, weight, CONFIGS[name]._replace(ceiling=F16.ceiling))


@pytest.mark.parametrize(
    "name", ["fp8-group", "pow2", "held-bf16", "mxfp8-ceiling", "mxfp4-ceiling", "int8", "int4-32"]
)
@pytest.mark.parametrize("amax", [1e-44, 1e-40, 2.6e-36, 1e-20, 3.38e38])
def test_fp32_of_any_magnitude(kernels, name, amax):
    weight = random((2, 128), torch.float64)
    check(kernels, (weight / weight.abs().max() * amax).float(), CONFIGS[name])


@pytest.mark.parametrize("dtype", [*BYTE_CODES.values(), E2M1], ids=lambda dtype: dtype.name)
def test_ties_round_to_even(kernels, dtype):
    grid = reference.decode(torch.arange(2 ** (dtype.bits - 1), dtype=torch.uint8), dtype)
    grid = grid[grid.isfinite()]
    ties = (grid[1:] + grid[:-1]) / 2
    sizes = torch.cat([grid, ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1])])
    check(kernels, torch.stack([sizes, -sizes]), KernelConfig(dtype, (1, WHOLE)))


def test_int4_uses_all_sixteen_codes(kernels):
    weight = torch.tensor([[-7.5, -7.4, -2.5, -1.5, -0.4, 0.5, 1.5, 6.5, 7.5]]) / 4
    codes, scales, _ = quantize(kernels, weight, PLAIN["int4"], Context())
    assert scales.tolist() == [[0.25]]
    assert bytes(codes[0].tolist()).hex(" ") == "98 ee 00 62 07"  # -8 -7, -2 -2, 0 0, 2 6, 7


@pytest.mark.parametrize("name", SEARCHED)
@pytest.mark.parametrize(("magnitude", "weighted"), [(1e-30, False), (1e30, True)])
def test_search_finds_the_least_error(kernels, name, magnitude, weighted):
    weight = random((2, 1104 if name.endswith("row") else 208)) * magnitude
    config = PLAIN[name]._replace(search_range=SCHEMES[name].search_range, held_as=BF16, ceiling=BF16.ceiling)
    importance = np.random.default_rng(0).random(weight.shape[1], np.float32) ** 4 if weighted else None
    context = context_for(weight, config)._replace(importance=importance)
    codes, scales, _ = quantize(kernels, weight, config, context)

    def errors(stored):
        held = reference.scale_values(stored, config)
        return reference.block_errors(weight.float(), held, config, context)

    torch.testing.assert_close(
        errors(scales), errors(reference.quantize(weight, config, context)[1]), rtol=1e-5, atol=0
    )
    expected = reference.make_codes(weight.float(), reference.scale_values(scales, config, context), config)
    assert torch.equal(codes, reference.pack(expected) if config.codes.bits == 4 else expected)


@pytest.mark.parametrize("name", ["fp8-row", "fp8-block", "int8-row", "mxfp8", "nvfp4", "int4"])
@pytest.mark.parametrize("poison", [math.nan, -math.inf])
def test_non_finite_blocks_match_the_cpu(kernels, name, poison):
    weight = random((2, 160))
    context = context_for(weight, PLAIN[name])
    weight[1, 37] = poison
    *results, stats = quantize(kernels, weight, PLAIN[name], context)
    assert not stats.finite
    for got, want in zip(results, quantize(CpuKernels(), weight, PLAIN[name], context), strict=False):
        assert torch.equal(got.view(torch.uint8), want.view(torch.uint8))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_amax(kernels, dtype):
    weight = random((3, 7001), dtype)
    for place in (0, 12345, -1):
        for value in (-60000.0, math.inf, math.nan):
            changed = weight.clone()
            changed.view(-1)[place] = value
            assert kernels.amax(dense(changed)) == pytest.approx([changed.abs().max().item()], rel=0, nan_ok=True)


@pytest.mark.parametrize("code_type", [*BYTE_CODES.values(), E2M1, INT4], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dequantize_decodes_every_code_and_saturates(kernels, code_type, dtype):
    codes = torch.arange(256, dtype=torch.uint8).repeat(3, 1)
    scales = torch.tensor([[0.37], [3e-41], [F32.qmax / -code_type.qmin * 0.9999]])
    columns = 256 * 8 // code_type.bits
    values = torch.empty(3, columns, dtype=dtype)
    kernels.dequantize(Coded(codes.numpy()[None], scales.numpy()[None], code_type, (1, WHOLE)), dense(values))
    exact = reference.dequantize(codes, scales, KernelConfig(code_type, (1, WHOLE)), columns)
    largest = torch.finfo(dtype).max
    expected = torch.where(exact.isfinite(), exact.clamp(-largest, largest), exact).to(dtype)
    torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-block", "group-2100", "block-3x5", "mxfp4", "nvfp4"])
def test_dequantize_and_compare_find_each_scale(kernels, name):
    weight, config = random((4, 2203), torch.float32), CONFIGS[name]
    context = context_for(weight, config)
    codes, scales = reference.quantize(weight, config, context)
    values = reference.scale_values(scales, config, context)
    coded = Coded(codes.numpy()[None], values.numpy()[None], config.codes, config.block)
    restored = torch.empty_like(weight)
    kernels.dequantize(coded, dense(restored))
    assert torch.equal(restored, reference.dequantize(codes, scales, config, weight.shape[1], context))
    assert tuple(kernels.compare(dense(weight), coded)[0]) == pytest.approx(stats_of(weight, restored), rel=1e-6)
    values[-1, -1] = math.nan
    assert not kernels.compare(dense(weight), coded)[0].finite


@pytest.mark.parametrize("name", ["fp8-group", "int8-row", "mxfp4", "int4"])
def test_compare_counts_the_mismatches_of_wrong_scales(kernels, name):
    weight, config = random((4, 300)), CONFIGS[name]
    codes, scales = reference.quantize(weight, config)
    wrong = reference.scale_values(scales, config) * torch.tensor([[1], [0.5], [2], [0]])
    coded = Coded(codes.numpy()[None], wrong.numpy()[None], config.codes, config.block)
    assert (
        kernels.compare(dense(weight), coded)[0].mismatches
        == CpuKernels().compare(dense(weight), coded)[0].mismatches
        > 0
    )


@pytest.mark.parametrize("name", ["fp8-row", "fp8-tensor", "block-3x5", "mxfp8", "nvfp4", "searched"])
@pytest.mark.parametrize("shape", [(4, 48), (5, 37)], ids=str)
def test_matrices_that_share_a_call_are_each_treated_alone(kernels, name, shape):
    config = CONFIGS.get(name) or PLAIN["mxfp4"]._replace(search_range=SCHEMES["mxfp4"].search_range)
    weights = [random(shape, seed=seed) * 10.0**seed for seed in range(3)]
    importance = [None, *np.random.default_rng(0).random((2, shape[1]), np.float32) ** 8]
    contexts = [context_for(w, config)._replace(importance=i) for w, i in zip(weights, importance, strict=True)]
    *alone, error_stats = zip(*map(quantize, [kernels] * 3, weights, [config] * 3, contexts), strict=True)
    codes, scales = (torch.stack(each).view(torch.uint8).numpy() for each in alone)

    values = Dense(torch.stack(weights).view(torch.uint8).numpy(), BF16)
    together = np.zeros_like(codes), np.zeros_like(scales)
    assert kernels.quantize(values, config, contexts, *together) == list(error_stats)
    assert np.array_equal(together[0], codes) and np.array_equal(together[1], scales)
    assert kernels.amax(values) == [context.amax for context in contexts]

    factors = torch.stack(list(map(reference.scale_values, alone[1], [config] * 3, contexts)))
    coded, restored = Coded(codes, factors.numpy(), config.codes, config.block), torch.empty(3, *shape)
    kernels.dequantize(coded, Dense(restored.view(torch.uint8).numpy(), F32))
    for number, compared in enumerate(kernels.compare(values, coded)):
        expected = reference.dequantize(alone[0][number], alone[1][number], config, shape[1], contexts[number])
        assert torch.equal(restored[number], expected)
        assert compared[:3] == pytest.approx(stats_of(weights[number], expected)[:3], rel=1e-6)


def test_empty_chunks(kernels):
    values, nothing = Dense(np.empty((1, 0, 8), np.uint8), BF16), np.empty((1, 0, 4), np.uint8)
    assert kernels.amax(values) == [0]
    assert kernels.quantize(values, PLAIN["fp8-row"], [Context()], nothing, nothing) == [ErrorStats()]


@pytest.mark.gpu
@pytest.mark.parametrize("name", PLAIN)
def test_threads_with_full_chunks_in_pinned_memory(name):
    config = PLAIN[name]._replace(held_as=F32 if PLAIN[name].scales == E8M0 else BF16, ceiling=BF16.ceiling)

    def work(seed):
        kernels = backend.CudaKernels(0)
        buffer = torch.from_numpy(kernels.allocate(2048 * 4096 * 2)).view(torch.bfloat16)
        for shape in [(130, 576), (2048 >> seed, 4096), (1, 16)]:
            weight = buffer[: math.prod(shape)].view(shape).copy_(random(shape, seed=seed))
            context = context_for(weight, config)
            got, want = (quantize(each, weight, config, context) for each in (kernels, CpuKernels()))
            assert torch.equal(got[0], want[0]) and torch.equal(got[1], want[1])
            assert tuple(got[2]) == pytest.approx(tuple(want[2]), rel=1e-4)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.gpu
def test_bad_index_and_exhausted_memory_are_explained():
    with pytest.raises(DeviceError, match="There is no GPU cuda:99"):
        backend.CudaKernels(99)
    kernels = backend.CudaKernels(0)
    with pytest.raises(DeviceError, match="out of memory"), kernels._stream.borrow(1 << 44):
        pass
    check(kernels, random((3, 1168)), PLAIN["fp8-row"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_machine_without_a_gpu_is_told_to_use_the_cpu():
    with pytest.raises(DeviceError, match="use the CPU"):
        backend.CudaKernels(0)
