"""The ops as torch sees them: schemas, fake tensors, the compiler, streams, graphs and matmuls."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fp8q import compat, ops
from tests.ops.cases import MAIN, assert_same, random

on_each_device = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def everything(x):
    results = []
    for case in MAIN.values():
        codes, scales = case.quantize(x)
        results += [codes, scales, case.dequantize(codes, scales)]
    mxfp4, nvfp4 = ops.quantize_mxfp4(x), ops.quantize_nvfp4(x)
    results += [*mxfp4, ops.dequantize_mxfp4(*mxfp4), *nvfp4, ops.dequantize_nvfp4(*nvfp4)]
    results += ops.quantize_nvfp4(x, x[0, 0].abs(), swizzled=False, global_scale_divides=False)
    codes, scales = ops.quantize_groups(x, 32)
    results += [ops.dequantize_groups(codes, held, 32) for held in (scales.bfloat16(), mxfp4[1])]
    linear = ops.quantize_mxfp8(x, swizzled=False)[1]
    results.append(ops.unswizzle_scales(ops.swizzle_scales(linear), *linear.shape))
    buffers = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(x.shape[0], dtype=torch.float32)
    compat.sgl_per_token_quant_fp8(x, *buffers)
    table, indices = torch.where(x > 0, 5, -1).int(), x.new_zeros(x.numel(), dtype=torch.int32)
    compat.get_valid_kv_indices(table, torch.arange(x.shape[0], device=x.device) * x.shape[1], indices, x.shape[0])
    return [*results, *buffers, indices, *compat.act_quant(x), *compat.mxfp8_quantize(x)]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "fp8q":
            self.calls.append((function, args))
        return function(*args, **kwargs or {})


@on_each_device
def test_opcheck(where):
    with Recorder() as recorder:
        everything(random((5, 160)).to(where))
    assert len({function for function, _ in recorder.calls}) == 11
    for function, args in recorder.calls:
        # opcheck compares its inputs with allclose, which torch lacks for FP8.
        fp8 = torch.float8_e4m3fn
        args = [arg.view(torch.int8) if getattr(arg, "dtype", None) == fp8 else arg for arg in args]
        torch.library.opcheck(function, args)


@pytest.mark.parametrize(
    ("where", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
def test_compiles_whole_with_dynamic_shapes(where, backend):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend=backend)
    for shape, stance in [((5, 160), "default"), ((7, 224), "fail_on_recompile")]:
        x = random(shape).to(where)
        with torch.compiler.set_stance(stance):
            results = compiled(x)
        assert_same(results, everything(x))


@on_each_device
def test_results_carry_no_gradient(where):
    weight = torch.nn.Parameter(random((5, 160)).to(where))
    results = everything(weight)
    assert not any(result.requires_grad for result in results)
    with torch.inference_mode():
        assert_same(results, everything(weight.detach()))


def test_the_cpu_needs_neither_triton_nor_the_compiler():
    script = (
        "import sys; sys.modules['triton'] = None; import torch; from fp8q import compat, ops;"
        "assert ops.quantize_rows(torch.ones(1, 4).bfloat16())[0].float().sum() == 4 * 448;"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_graph_replays_see_new_inputs():
    """Capture also fails if an op waits for the GPU or leaves the current stream."""
    x = torch.zeros(300, 1024, dtype=torch.bfloat16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = everything(x)
    for factor in (100, 1):
        x.copy_(random(x.shape) * factor)
        graph.replay()
        assert_same(results, everything(x))


@pytest.mark.gpu
def test_threads_on_their_own_streams_wait_for_earlier_kernels():
    base = random((2048, 1024)).cuda()
    expected = everything(base * 2)
    torch.cuda.synchronize()

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(5):
                assert_same(everything(base * 2), expected)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["tensor", "rows", "blocks"])
def test_scales_feed_scaled_mm(scaling):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("torch has all three scalings only on Hopper")
    x, weight = random((256, 1024)).cuda(), random((512, 1024)).flip(0).cuda()
    case = MAIN[scaling]
    x_case = MAIN["groups-tma"] if scaling == "blocks" else case
    (a, a_scales), (b, b_scales) = x_case.quantize(x), case.quantize(weight)
    product = torch._scaled_mm(a, b.T, a_scales, b_scales.t(), out_dtype=torch.bfloat16)
    expected = x_case.dequantize(a, a_scales).double() @ case.dequantize(b, b_scales).double().T
    assert (product - expected).norm() / expected.norm() < 0.005
