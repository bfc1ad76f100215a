"""The GPTQ solver against its reference. The Triton kernel runs in the interpreter, and on a GPU if there is one."""

import math
from itertools import accumulate

import pytest
import torch

from fp8q._calibration import gptq, gptq_kernels
from fp8q._calibration.cholesky import Outcome
from fp8q._calibration.gptq import GlobalScale, damping_for, round_with_feedback, working_bytes
from fp8q._dtypes import BF16, E4M3, F16, F32
from fp8q._kernels.config import KernelConfig
from fp8q._kernels.interface import Context
from fp8q._schemes import INT4_GROUP, SCHEMES, SearchRange
from tests import reference
from tests.calibration import reference as slow

pytest.importorskip("triton")
from tests.kernels.interpreter import interpret


def config_of(scheme):
    held_as = BF16 if scheme.scales == F32 else F32
    return KernelConfig(
        scheme.codes,
        scheme.block,
        scheme.scales,
        held_as=held_as,
        ceiling=BF16.ceiling,
        search_range=scheme.feedback_search_range,
    )


NAMES = ["nvfp4", "mxfp4", "fp8-row", "fp8-block", "int8-row", "fp8-tensor"]
CONFIGS = {name: config_of(SCHEMES[name]) for name in NAMES}
CONFIGS |= {f"int4-{size}": config_of(INT4_GROUP._replace(block=(1, size))) for size in (32, 64, 128)}
CONFIGS["int4-64"] = CONFIGS["int4-64"]._replace(held_as=F16, ceiling=F16.ceiling)
CONFIGS["fp8-group-48"] = config_of(SCHEMES["fp8-group"]._replace(block=(1, 48)))


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param != "interpreter":
        return request.param
    monkeypatch.setattr(gptq, "solver_kernels", lambda _, config, group, pool: gptq_kernels.CudaSolver(config, group))
    monkeypatch.setattr(gptq_kernels, "run", lambda launch, *given: interpret(launch, [t.data_ptr() for t in given]))
    return "interpreter"


COMPILED = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def layer(batch, rows, columns, tokens=512):
    """Weights, and inputs whose columns are correlated and differ in size, as a model's do."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(batch, *shape, generator=generator)

    inputs = (random(tokens, columns) + random(tokens, 8) @ random(8, columns)) * (random(1, columns) / 2).exp()
    return (random(rows, columns) * (random(rows, columns) / 2).exp() / 50).bfloat16(), inputs


def contexts_for(weight, config):
    if config.scales != E4M3:
        return [Context()] * len(weight)
    return [Context(divisor=(2688 / matrix.float().abs().max()).item()) for matrix in weight]


def solve(device, weight, hessian, config, drift=None, **options):
    device = "cuda" if device == "cuda" else "cpu"
    divisors = torch.tensor([[context.divisor] for context in contexts_for(weight, config)], device=device)
    options.setdefault("global_scale", GlobalScale(divisor=divisors))
    drift = None if drift is None else drift.to(device)
    *tensors, outcomes = round_with_feedback(weight.to(device), hessian.to(device), config, drift=drift, **options)
    return gptq.Rounded(*(tensor.cpu() for tensor in tensors), outcomes)


def restored(codes, scales, config, context):
    packed = reference.pack(codes) if config.codes.bits == 4 else codes
    return reference.dequantize(packed, scales, config, codes.shape[1], context)


def plain(weight, config, context):
    return reference.dequantize(*reference.quantize(weight, config, context), config, weight.shape[1], context)


def output_error(values, weight, inputs):
    return (inputs @ (values - weight.float()).mT).square().sum().item()


@pytest.mark.parametrize("name", CONFIGS)
def test_equals_the_reference(device, name):
    config = CONFIGS[name]
    if device == "interpreter":
        shape = (2 if name == "nvfp4" else 1, 3, 139)
        if config.block[1] not in (16, 32):  # the interpreter takes a second for a long search of a whole row
            config = config._replace(
                search_range=min(config.search_range, SearchRange(-3, 2, 32), key=lambda r: r.size)
            )
    else:
        shape = (2, 133 if name == "fp8-block" else 37, 299)
    weight, inputs = layer(*shape)
    hessian = inputs.mT @ inputs
    drift = (inputs.roll(1, 2) @ weight.float().mT).mT @ inputs / 20
    result = solve(device, weight, hessian, config, drift)
    assert result.outcomes == [Outcome.SOLVED] * len(weight)

    same_rows = []
    for index, context in enumerate(contexts_for(weight, config)):
        stored = result.codes[index], result.scales[index]
        assert torch.equal(result.values[index], reference.dequantize(*stored, config, shape[2], context))
        codes, scales = slow.round_with_feedback(weight[index], hessian[index], config, context, drift[index])
        assert result.scales[index].shape == scales.shape and result.scales.dtype == scales.dtype
        same_rows += (result.values[index] == restored(codes, scales, config, context)).all(1).tolist()
    # fp32 and fp64 can round a near tie differently, and the rest of that row then differs.
    assert same_rows.count(False) <= len(same_rows) // 12


@COMPILED
@pytest.mark.parametrize("name", CONFIGS)
def test_beats_the_plain_search_on_unseen_inputs(device, name):
    weight, inputs = layer(1, 64, 256, tokens=4096)
    seen, unseen = inputs.chunk(2, 1)
    config = CONFIGS[name]
    result = solve(device, weight, seen.mT @ seen, config)
    context = contexts_for(weight, config)[0]._replace(amax=weight.abs().max().item())
    searched = plain(weight[0], config, context)
    assert output_error(result.values, weight, unseen) < 0.5 * output_error(searched, weight, unseen)


def test_few_tokens_get_more_damping_which_does_better_on_unseen_inputs():
    weight, _ = layer(1, 64, 256)
    inputs = torch.randn(1, 2048, 256, generator=torch.Generator().manual_seed(0))  # any correlation is chance
    seen, unseen = inputs[:, :128], inputs[:, 128:]
    errors = [
        output_error(solve("cpu", weight, seen.mT @ seen, CONFIGS["nvfp4"], damping=damping).values, weight, unseen)
        for damping in (damping_for(128, 256), gptq.DAMPING)
    ]
    assert errors[0] < 0.8 * errors[1]
    assert damping_for(torch.tensor([0, 256, 10**9]), 256).tolist() == pytest.approx([4.5, 1.5, 0.5], rel=1e-5)


def test_a_huge_drift_moves_each_row_only_as_far_as_is_allowed():
    weight, inputs = layer(1, 32, 128)
    weight[0, 0] = 0
    drift = 1e6 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    values = solve("cpu", weight, inputs.mT @ inputs, CONFIGS["int8-row"], drift, max_shift=0.1).values
    moved = (values - weight).norm(dim=2) / weight.float().norm(dim=2)
    assert not values[0, 0].any() and moved[0, 1:].tolist() == pytest.approx([0.1] * 31, abs=0.01)


@COMPILED
def test_drift_moves_the_outputs_towards_those_wanted(device):
    weight, inputs = layer(1, 32, 128)
    damaged = 0.8 * inputs
    wanted = inputs @ weight.float().mT
    drift = (wanted - damaged @ weight.float().mT).mT @ damaged
    errors = []
    for share in (0, 0.5, 1):
        values = solve(device, weight, damaged.mT @ damaged, CONFIGS["fp8-row"], share * drift).values
        errors.append((wanted - damaged @ values.mT).square().sum().item())
    assert errors[1] == pytest.approx(errors[0] / 4, rel=0.2)
    assert errors[2] < errors[0] / 20


@COMPILED
@pytest.mark.parametrize("name", ["nvfp4", "int4-32", "fp8-row"])
def test_no_hessian_stops_it_or_harms_its_neighbours(device, name):
    weight, inputs = layer(8, 20, 72)
    hessian, drift, config = inputs.mT @ inputs, torch.zeros(weight.shape), CONFIGS[name]
    healthy = solve(device, weight, hessian, config, drift)
    hessian[1] = 0
    hessian[2, 3, 5] = math.nan
    hessian[3, 7, 7] = math.inf
    drift[4, 0, 0] = math.inf
    hessian[5].diagonal().div_(1000)  # no damping that is tried makes this positive
    hessian[6].diagonal().div_(2)
    hessian[7] = inputs[7, :1].T @ inputs[7, :1]  # one token
    given = hessian.clone()

    result = solve(device, weight, hessian, config, drift)
    assert result.outcomes == [Outcome.SOLVED, *[Outcome.PLAIN] * 5, Outcome.DAMPED, Outcome.SOLVED]
    assert torch.equal(result.values[0], healthy.values[0])
    for index in range(1, 6):
        assert torch.equal(result.values[index], plain(weight[index], config, contexts_for(weight, config)[index]))
    assert reference.sqnr_db(weight[6:], result.values[6:]) > 14
    torch.testing.assert_close(hessian, given, rtol=0, atol=0, equal_nan=True)


@COMPILED
@pytest.mark.parametrize("name", ["nvfp4", "int4-32", "fp8-row"])
def test_dead_columns_keep_their_weights_and_zero_rows_stay_zero(device, name):
    weight, inputs = layer(1, 32, 128)
    dead = torch.arange(128) % 3 > 0
    inputs[..., dead], weight[:, 5] = 0, 0
    result = solve(device, weight, inputs.mT @ inputs, CONFIGS[name])
    assert result.outcomes == [Outcome.SOLVED]
    assert reference.sqnr_db(weight[..., dead], result.values[..., dead]) > 13
    assert not result.codes[:, 5].any() and not result.values[:, 5].any()


@COMPILED
def test_concatenated_weights_keep_their_own_global_scales(device):
    weight, inputs = layer(1, 40, 64)
    weight[:, 24:] *= 1000
    hessian, config = inputs.mT @ inputs, CONFIGS["nvfp4"]
    multipliers = torch.tensor([1e-4] * 24 + [0.1] * 16, device=device)
    together = solve(device, weight, hessian, config, global_scale=GlobalScale(multipliers))
    for rows, multiplier in ((slice(24), 1e-4), (slice(24, 40), 0.1)):
        alone = solve(device, weight[:, rows], hessian, config, global_scale=GlobalScale(multiplier))
        assert torch.equal(together.codes[:, rows], alone.codes) and torch.equal(together.scales[:, rows], alone.scales)
        context = Context(multiplier=multiplier)
        assert torch.equal(alone.values[0], reference.dequantize(alone.codes[0], alone.scales[0], config, 64, context))


@COMPILED
@pytest.mark.parametrize("factor", [2.0**-80, 2.0**80])
def test_the_magnitudes_of_weight_and_hessian_do_not_matter(device, factor):
    weight, inputs = layer(1, 16, 96)
    hessian, config = inputs.mT @ inputs, CONFIGS["int4-32"]
    scaled = solve(device, weight * factor, hessian * factor, config)
    assert torch.equal(scaled.codes, solve(device, weight, hessian, config).codes)


@COMPILED
def test_values_stay_finite_in_fp16(device):
    weight, inputs = layer(1, 16, 96)
    weight = (weight.float() * 1e6).clamp(-F16.qmax, F16.qmax)
    config = CONFIGS["int4-64"]
    result = solve(device, weight, inputs.mT @ inputs, config)
    assert result.values.half().isfinite().all() and torch.equal(result.scales.half().float(), result.scales)


@COMPILED
@pytest.mark.parametrize("name", ["nvfp4", "fp8-row"])
@pytest.mark.parametrize(("rows", "columns"), [(2048, 256), (32, 1024)])
def test_working_bytes_bounds_the_memory(device, name, rows, columns):
    weight, inputs = (tensor.to(device) for tensor in layer(2, rows, columns))
    hessian, drift = inputs.mT @ inputs, torch.zeros(weight.shape, device=device)
    round_with_feedback(weight, hessian, CONFIGS[name], drift=drift)  # the libraries allocate on their first call
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        round_with_feedback(weight, hessian, CONFIGS[name], drift=drift)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    most = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    assert 0.6 < most / (2 * working_bytes(rows, columns)) <= 1


@COMPILED
def test_the_callers_autocast_changes_nothing(device):
    weight, inputs = layer(1, 16, 96)
    hessian = inputs.mT @ inputs
    with torch.autocast(device, torch.bfloat16):
        inside = solve(device, weight, hessian, CONFIGS["nvfp4"])
    assert torch.equal(inside.codes, solve(device, weight, hessian, CONFIGS["nvfp4"]).codes)


def test_threads_give_the_same_result(monkeypatch):
    weight, inputs = layer(2, 50, 64)
    alone = solve("cpu", weight, inputs.mT @ inputs, CONFIGS["nvfp4"])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(gptq_kernels, "_LEAST_PER_THREAD", 1)
    assert torch.equal(solve("cpu", weight, inputs.mT @ inputs, CONFIGS["nvfp4"]).values, alone.values)
