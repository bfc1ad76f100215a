"""Damage that no checksum shows, in codes that were rounded and in codes that were chosen with error feedback."""

import pytest
import torch

import fp8q
from tests.models import CONFIG, noise, save, stored
from tests.verification.editing import MANIFEST, disown, edit_json, edit_tensors

NAME = "model.layers.0.mlp.down_proj.weight"
CODES, SCALES = f"{NAME}_codes", f"{NAME}_scale"
ROWS, COLUMNS = 1024, 256
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GRIDS = {
    "nvfp4": E2M1,
    "mxfp4": E2M1,
    "int4": torch.arange(-8.0, 8).roll(8),
    "int8-row": torch.arange(256).to(torch.uint8).view(torch.int8).float(),
    "fp8-row": torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(1e9),
}


def scale_of_each_weight(tensors):
    scales = tensors[SCALES]
    scales = 2.0 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    return scales.repeat_interleave(COLUMNS // scales.shape[1], 1) / tensors.get(f"{NAME}_global_scale", 1)


def gptq(weight, scales, grid):
    """The place in `grid` of each code, for inputs that are correlated and of unequal size."""
    inputs = noise(512, COLUMNS, seed=1) + noise(512, 8, seed=2) @ noise(8, COLUMNS, seed=3) * 30
    inputs = inputs.double() * noise(COLUMNS, seed=4).double().mul(30).exp()
    hessian = inputs.T @ inputs
    hessian += 0.01 * hessian.diag().mean() * torch.eye(COLUMNS)
    factor = torch.linalg.cholesky(hessian.inverse(), upper=True).float()
    weight, places = weight.float(), torch.empty(weight.shape, dtype=torch.uint8)
    for column in range(COLUMNS):
        nearest = (weight[:, column, None] / scales[:, column, None] - grid).abs().argmin(1)
        error = (weight[:, column] - grid[nearest] * scales[:, column]) / factor[column, column]
        weight[:, column:] -= error[:, None] * factor[column, column:]
        places[:, column] = nearest
    return places


def make(tmp_path, scheme, calibrated=False, weight=None):
    """A source, and an output with no manifest."""
    weight = noise(ROWS, COLUMNS) if weight is None else weight
    source, output = save(tmp_path / "model", {NAME: weight}), tmp_path / "out"
    fp8q.quantize(source, output, scheme=scheme, format="native", fsync=False)
    (output / MANIFEST).rename(tmp_path / MANIFEST)
    if calibrated:
        places = gptq(weight, scale_of_each_weight(stored(output)), GRIDS[scheme])
        places = places[:, ::2] | places[:, 1::2] << 4 if len(GRIDS[scheme]) == 16 else places
        edit_tensors(output, NAME + "_codes", lambda tensors: tensors[CODES].view(torch.uint8).copy_(places))
    return source, output


def multiply_scales(tensors, where, doublings):
    scales = tensors[SCALES]
    if scales.element_size() > 1:
        scales[where] *= 2.0**doublings
    else:  # E8M0 or E4M3
        exponents = scales.view(torch.uint8)
        exponents[where] = (exponents[where].int() + doublings * (1 if scales.dtype == torch.uint8 else 8)).byte()


def zero(tensors, names, where):
    for name in names:
        tensors[name].view(torch.uint8)[where] = 0


def swap_rows(tensors):
    for name in (CODES, SCALES):
        tensors[name].view(torch.uint8)[[700, 701]] = tensors[name].view(torch.uint8)[[701, 700]]


DAMAGE = {
    "1 row of zeros in place of weights, from row 700": lambda t: zero(t, [CODES], 700),
    "256 weights under a scale of zero": lambda t: zero(t, [CODES, SCALES], 700),
    "with a wrong scale, from row 700": lambda t: multiply_scales(t, (700, 0), 1),
    "with a wrong scale, from row 701": lambda t: multiply_scales(t, (701, -1), -1),
    "1 row with a wrong scale, from row 702": lambda t: multiply_scales(t, 702, -1),
    "2 rows unrelated to the source's, from row 700": swap_rows,
}


@pytest.mark.parametrize("calibrated", [False, True], ids=["rounded", "gptq"])
@pytest.mark.parametrize("scheme", GRIDS)
def test_damage_is_found_and_placed_whatever_the_method_and_the_least_sqnr(tmp_path, scheme, calibrated):
    source, output = make(tmp_path, scheme, calibrated)
    result = fp8q.verify(output, source)
    assert result.problems == []
    assert ["GPTQ" in notice for notice in result.notices] == [True] * calibrated
    sound = (output / "model.safetensors").read_bytes()
    for message, damage in DAMAGE.items():
        if scheme == "mxfp4" and "scale of zero" in message:
            message = "1 row of zeros"  # E8M0 has no zero
        edit_tensors(output, CODES, damage)
        [problem] = fp8q.verify(output, source, min_sqnr=3).problems
        assert NAME in problem and message in problem
        assert fp8q.verify(output, source, min_sqnr=3, max_memory="100kB").problems == [problem]
        (output / "model.safetensors").write_bytes(sound)


@pytest.mark.parametrize("calibrated", [False, True], ids=["rounded", "gptq"])
def test_one_zeroed_block_is_found(tmp_path, calibrated):
    source, output = make(tmp_path, "nvfp4", calibrated)
    edit_tensors(output, CODES, lambda t: zero(t, [CODES], (5, slice(16, 24))))
    assert "1 block of zeros in place of weights, from row 5, column 32" in fp8q.verify(output, source).problems[0]


@pytest.mark.parametrize("min_sqnr", [None, 19.9, 0])
def test_one_zeroed_code_is_found_in_rounded_codes(tmp_path, min_sqnr):
    source, output = make(tmp_path, "fp8-row")
    edit_tensors(output, CODES, lambda t: zero(t, [CODES], (5, 5)))
    assert "1 value further off" in fp8q.verify(output, source, min_sqnr=min_sqnr).problems[0]


@pytest.mark.parametrize("scheme", ["fp8-tensor", "fp8-block"])
def test_a_zeroed_row_is_found_beside_an_outlier_that_sets_its_scale(tmp_path, scheme):
    weight = noise(ROWS, COLUMNS)
    weight[0, ::128] = 4
    source, output = make(tmp_path, scheme, weight=weight)
    edit_tensors(output, CODES, lambda t: zero(t, [CODES], 9))
    assert "1 row of zeros" in fp8q.verify(output, source).problems[0]


def test_a_scale_may_underflow_for_negligible_weights(tmp_path):
    weight = noise(ROWS, COLUMNS)
    weight[3] *= 1e-7
    source, output = make(tmp_path, "nvfp4", weight=weight)
    edit_tensors(output, CODES, lambda t: zero(t, [CODES, SCALES], 3))
    assert fp8q.verify(output, source).problems == []


@pytest.mark.parametrize("format", ["native", "compressed-tensors"])
def test_a_zeroed_expert_is_named(tmp_path, format):
    stack = "model.layers.0.mlp.experts"
    tensors = {f"{stack}.gate_up_proj": noise(128, 128, 64), f"{stack}.down_proj": noise(128, 64, 64)}
    source = save(tmp_path / "model", tensors, CONFIG | {"model_type": "qwen3_5_moe_text"})
    fp8q.quantize(source, output := tmp_path / "out", format=format, fsync=False)
    disown(output)
    name, where = (f"{stack}.down_proj_codes", 77) if format == "native" else (f"{stack}.77.down_proj.weight", ...)
    edit_tensors(output, name, lambda t: zero(t, [name], where))
    [problem] = fp8q.verify(output, source).problems
    assert problem == f"{stack}.down_proj has 64 rows of zeros in place of weights, from expert 77, row 0."


@pytest.mark.parametrize(("method", "expected"), [("gptq", []), ("round", ["further off"]), ("repack", ["100 dB"])])
def test_a_recorded_method_is_what_the_codes_are_held_to(tmp_path, method, expected):
    _, output = make(tmp_path, "nvfp4", calibrated=True)
    (tmp_path / MANIFEST).rename(output / MANIFEST)
    edit_json(output / MANIFEST, lambda manifest: manifest["tensors"][0].update(method=method))
    result = fp8q.verify(output)
    judged = [problem for problem in result.problems if "checksum" not in problem and "bytes, not" not in problem]
    assert len(judged) == len(expected) and all(text in judged[0] for text in expected)
    assert result.notices == []
