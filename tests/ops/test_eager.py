"""A repeated eager call is replayed, and nobody can tell except by the clock."""

import importlib.util
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from fp8q import compat, ops
from fp8q._errors import UsageError
from fp8q._ops import eager, internals, library
from tests.ops.cases import MAIN, assert_same, random
from tests.ops.conftest import pretend_gpu
from tests.ops.test_torch import Recorder, everything

on_the_gpus_code = pytest.mark.parametrize(
    "device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def buffers(x, spare=0):
    rows = len(x) + spare
    return x.new_zeros(rows, x.shape[1], dtype=torch.float8_e4m3fn), x.new_zeros(rows, dtype=torch.float32)


def per_token(x):
    compat.sgl_per_token_quant_fp8(x, *(out := buffers(x, spare=1)))
    return out


def page_table(x):
    indices = x.new_zeros(x.numel(), dtype=torch.int32)
    starts = torch.arange(len(x), device=x.device) * x.shape[1]
    compat.get_valid_kv_indices((x * 9).int().clamp_min(-1), starts, indices, len(x))
    return [indices]


def round_trip(quantize, dequantize, x):
    return [*(coded := quantize(x)), dequantize(*coded)]


def swizzle_and_back(x):
    return [swizzled := ops.swizzle_scales(x.view(torch.float8_e4m3fn)), ops.unswizzle_scales(swizzled, 3, 128)]


CALLS = {name: partial(round_trip, case.quantize, case.dequantize) for name, case in MAIN.items()} | {
    "groups-tma": MAIN["groups-tma"].quantize,
    "groups": partial(round_trip, ops.quantize_groups, ops.dequantize_groups),
    "rows of a view": lambda x: ops.quantize_rows(x[:, 1:]),
    "out": lambda x: ops.quantize_rows(x, out=buffers(x)),
    "mxfp4": partial(round_trip, ops.quantize_mxfp4, ops.dequantize_mxfp4),
    "nvfp4": lambda x: ops.quantize_nvfp4(x, x.float().abs().sum(), swizzled=False),
    "act_quant": compat.act_quant,
    "angelslim": lambda x: compat.fp8_per_token_group_quant_triton(x, 32, column_major_scales=True),
    "flashinfer": partial(round_trip, compat.mxfp8_quantize, compat.mxfp8_dequantize_host),
    "bitsandbytes": compat.quantize_columnwise_and_transpose,
    "per token": per_token,
    "page table": page_table,
    "swizzle": swizzle_and_back,
}


def layouts(tensors):
    return [(each.stride(), each.untyped_storage().nbytes(), each.device, each.requires_grad) for each in tensors]


@on_the_gpus_code
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_replay_gives_what_the_dispatcher_gives(device, call, monkeypatch):
    first, second = (each.clone().to(device) for each in random((2, 3, 64)))
    with Recorder():
        expected = call(second)
    call(first)
    monkeypatch.setattr(library, "_backend", None)  # only a replay works without it
    results = call(second)
    assert_same(results, expected)
    assert layouts(results) == layouts(expected)


@on_the_gpus_code
def test_layouts_are_told_apart_and_copies_are_made_again(device):
    base = random((17, 32)).to(device)
    flat = base.view(-1)
    views = [flat[:256].view(16, 16), flat[1:257].view(16, 16), base[:16, :16], base[:16, :16].T, base[1:, :16].T]
    for x in [*views, views[0].half(), torch._neg_view(views[0])]:
        assert_same(ops.quantize_rows(x), MAIN["rows"].expected(x.resolve_neg())[:2])


@pytest.fixture
def launches(monkeypatch):
    """The kernels that were queued. None runs."""
    pretend_gpu(monkeypatch, launch := mock.Mock())
    return launch


@pytest.fixture
def x(launches):
    """An input for which `quantize_rows` has a replay."""
    ops.quantize_rows(x := random((3, 64)))
    return x


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (partial(ops.quantize_groups, group_size=1), partial(ops.quantize_groups, group_size=True)),
        (partial(ops.quantize_blocks, block=(1, 8)), partial(ops.quantize_blocks, block=(1, 8.0))),
        (partial(ops.quantize_groups, pow2=0), partial(ops.quantize_groups, group_size=0)),
        (ops.quantize_rows, lambda x: ops.quantize_rows(x.to_sparse())),
        (ops.quantize_rows, lambda x: ops.quantize_rows(x.tolist())),
    ],
)
def test_a_mistake_is_refused_after_a_good_call_that_looks_like_it(x, good, bad):
    good(x)
    with pytest.raises(UsageError):
        bad(x)


def test_arguments_that_share_an_address_are_not_confused_later(launches):
    table, other = torch.zeros(2, 2, 4, dtype=torch.int32)
    indices = torch.zeros(8, dtype=torch.int32)
    for starts in (table[0], other[0]):
        compat.get_valid_kv_indices(table, starts, indices, 2)
        assert launches.call_args.args[1] == [table.data_ptr(), starts.data_ptr(), indices.data_ptr()]


def test_autograd_sees_that_a_replay_overwrites_its_buffers(x):
    out = buffers(x)
    for _ in range(2):
        before = [buffer._version for buffer in out]
        assert all(a is b for a, b in zip(ops.quantize_rows(x, out=out), out, strict=True))
        assert all(buffer._version > version for buffer, version in zip(out, before, strict=True))


def test_a_replay_follows_the_mode_of_its_own_call(x):
    with torch.inference_mode():
        assert all(result.is_inference() for result in ops.quantize_rows(x))
    assert not any(result.is_inference() or result.requires_grad for result in ops.quantize_rows(x.requires_grad_()))


def test_a_replay_keeps_no_tensor_alive(launches):
    x = random((5, 64))
    references = [weakref.ref(tensor) for tensor in (x, *ops.quantize_tensor(x))]
    del x
    assert not any(reference() is not None for reference in references)


def test_a_thread_does_not_record_anothers_call(launches):
    def call_on_another_thread(*_):
        launches.side_effect = None
        with ThreadPoolExecutor(1) as pool:
            pool.submit(ops.quantize_tensor, x).result()

    x, launches.side_effect = random((3, 64)), call_on_another_thread
    ops.quantize_rows(x)
    launches.reset_mock()
    ops.quantize_rows(x)
    assert launches.call_count == 1


def test_modes_and_subclasses_see_the_op(x):
    seen = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    class Subclass(torch.Tensor):
        pass

    with Mode():
        ops.quantize_rows(x)
    with Recorder() as recorder:
        ops.quantize_rows(x)
    assert torch.ops.fp8q._quantize.default in seen and len(recorder.calls) == 1
    assert type(ops.quantize_rows(x.as_subclass(Subclass))[0]) is Subclass


def test_tracers_and_the_profiler_see_the_op(x):
    def scales(x):
        return ops.quantize_rows(x)[1]

    assert "fp8q._quantize" in make_fx(scales)(x).code
    with warnings.catch_warnings(), torch.autograd.profiler.profile() as profile:
        warnings.simplefilter("ignore")
        scales(x)
    assert "fp8q::_quantize" in [event.name for event in profile.function_events]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is deprecated
        assert "fp8q::_quantize" in str(torch.jit.trace(scales, x, check_trace=False).graph)


def test_fake_tensors_launch_nothing_and_vmap_launches_for_each_member(x, launches):
    launches.reset_mock()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert ops.quantize_rows(x)[1].shape == (3, 1)
    assert not launches.called
    assert torch.vmap(ops.quantize_rows)(torch.stack([x, x]))[1].shape == (2, 3, 1)
    assert launches.call_count == 2


def test_each_function_has_its_own_allowance_of_compilations(x):
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        for function in (ops.quantize_rows, ops.quantize_tensor):
            assert torch.compile(function, fullgraph=True, backend="eager")(x)[0].shape == x.shape


def test_this_torch_has_the_private_names():
    assert internals._always not in [value for name, value in vars(internals).items() if name.startswith("_in_")]
    assert internals._empty_on_current_gpu
    assert not torch.cuda.is_available() or internals.current_stream is torch._C._cuda_getCurrentRawStream


def test_without_the_private_names_calls_go_through_the_dispatcher(x, monkeypatch):
    bare = importlib.util.module_from_spec(internals.__spec__)
    with mock.patch.object(torch, "_C", object()):
        internals.__spec__.loader.exec_module(bare)
    monkeypatch.setattr(eager, "dispatcher_is_needed", bare.dispatcher_is_needed)
    monkeypatch.setattr(eager, "_entry", None)
    assert ops.quantize_rows(x)[1].shape == (3, 1)
    assert bare.allocator(x.device)((2, 3), (1, 2), torch.int8).stride() == (1, 2)


@pytest.mark.gpu
def test_a_new_thread_has_no_context_yet():
    x = random((16, 256)).cuda()
    expected = ops.quantize_rows(x)
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(ops.quantize_rows, x).result(), expected)


@pytest.mark.gpu
def test_a_replay_is_captured_in_a_graph():
    x, graph = torch.zeros(48, 512, dtype=torch.bfloat16, device="cuda"), torch.cuda.CUDAGraph()
    everything(x)
    with torch.cuda.graph(graph):
        results = everything(x)
    x.copy_(random(x.shape))
    graph.replay()
    with Recorder():
        expected = everything(x)
    assert_same(results, expected)


@pytest.mark.gpu
def test_results_are_on_the_inputs_gpu_whichever_is_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = random((16, 256)).to("cuda:1")
    for current in (1, 0, 1):
        with torch.cuda.device(current):
            results = ops.quantize_rows(x)
            assert torch.cuda.current_device() == current
        assert {result.device for result in results} == {x.device}
        assert_same(results, MAIN["rows"].expected(x)[:2])
