"""`verify` on releases that AWQ, SmoothQuant or GPTQ's tools made: no false alarm, and no blindness to damage."""

import pytest
import torch

import fp8q
from tests.formats.layouts import LAYOUTS, save_as
from tests.models import CONFIG, llama, noise, save
from tests.verification.editing import edit_tensors

LAYER = "model.layers.0"
UP, DOWN, QUERY = f"{LAYER}.mlp.up_proj", f"{LAYER}.mlp.down_proj", f"{LAYER}.self_attn.q_proj"
NORM = f"{LAYER}.input_layernorm.weight"
FOLDS = {  # from what is divided to the linears that read its output
    "input_layernorm": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.up_proj": ["mlp.down_proj"],
}


def rescaled(weights, norm_offset=0, folds=FOLDS):
    """The same model in fp16, with factors that span two orders of magnitude moved between its layers."""
    weights = {name: weight.float() for name, weight in weights.items()}
    for seed, (divided, multiplied) in enumerate(folds.items()):
        weight = weights[f"{LAYER}.{divided}.weight"]
        factors = (noise(len(weight), seed=seed).float() * 35).exp()
        divisors, offset = (factors[:, None], 0) if weight.ndim == 2 else (factors, norm_offset)
        weight.add_(offset).div_(divisors).sub_(offset)
        for module in multiplied:
            weights[f"{LAYER}.{module}.weight"] *= factors
    return {name: weight.half() for name, weight in weights.items()}


def verify(folder, layout, weights, name=None, change=None):
    """Verify these weights in this layout against `llama(1)`, once one stored tensor has been changed in place."""
    save_as(folder / "theirs", weights, layout, CONFIG | {"dtype": "float16"})
    if name:
        edit_tensors(folder / "theirs", name, lambda tensors: change(tensors[name]))
    return fp8q.verify(folder / "theirs", save(folder / "source", llama(1)), device="cpu")


@pytest.mark.parametrize("norm_offset", [0, 1], ids=["llama", "gemma"])
def test_awq_passes_with_a_notice(tmp_path, norm_offset):
    result = verify(tmp_path, LAYOUTS["awq"], rescaled(llama(1), norm_offset))
    assert result.problems == [] and 15 < result.sqnr_db < 20
    [notice] = [notice for notice in result.notices if "by design" in notice]
    assert notice.startswith("AWQ") and NORM in notice


@pytest.mark.parametrize("layout", ["packed-int8-row", "packed-int4-zeros"])
def test_the_norms_tell_of_rescaling_where_no_recipe_does(tmp_path, layout):
    result = verify(tmp_path, LAYOUTS[layout], rescaled(llama(1)))
    assert result.problems == [] and any("by design" in notice for notice in result.notices)
    (tmp_path / "theirs/recipe.yaml").write_text("stage:\n  modifiers:\n    SmoothQuantModifier: {}\n")
    result = fp8q.verify(tmp_path / "theirs", tmp_path / "source", device="cpu")
    assert result.problems == [] and any(notice.startswith("SmoothQuant") for notice in result.notices)


def test_fp8_keeps_a_channel_whose_factor_is_tiny(tmp_path):
    weights = rescaled(llama(1))
    weights[NORM][5] *= 500
    for module in FOLDS["input_layernorm"]:
        weights[f"{LAYER}.{module}.weight"][:, 5] /= 500
    assert verify(tmp_path, LAYOUTS["fbgemm_fp8"], weights).problems == []


def test_rescaling_that_changes_no_norm_is_recognised(tmp_path):
    result = verify(tmp_path, LAYOUTS["packed-int4"], rescaled(llama(1), folds={"mlp.up_proj": ["mlp.down_proj"]}))
    assert result.problems == [] and any("by design" in notice for notice in result.notices)


@pytest.mark.parametrize("factor", [1.1, 2])
def test_a_damaged_norm_does_not_pass_for_rescaling(tmp_path, factor):
    result = verify(tmp_path, LAYOUTS["packed-int4"], llama(1), NORM, lambda norm: norm.mul_(factor))
    assert result.problems == [f"{NORM} is not quantized, yet differs from the source's."]


@pytest.mark.parametrize(("layout", "scheme"), [("awq", "fp8-row"), ("gptq", "int4")], ids=["rounded", "repacked"])
def test_a_converted_release_passes_against_the_unquantized_model(tmp_path, layout, scheme):
    assert verify(tmp_path, LAYOUTS[layout], rescaled(llama(1))).ok
    output = fp8q.quantize(tmp_path / "theirs", tmp_path / "output", scheme=scheme, device="cpu", fsync=False).output
    result = fp8q.verify(output, tmp_path / "source", device="cpu")
    assert result.problems == [] and any("by design" in notice for notice in result.notices)
    assert not fp8q.verify(output, save(tmp_path / "other", llama(1, seed=1)), device="cpu").ok


@pytest.mark.parametrize(
    ("name", "change", "found"),
    [
        (f"{DOWN}.scales", lambda scales: scales[1, 200].mul_(2), "wrong scale, from row 200, column 128"),
        (f"{UP}.scales", lambda scales: scales[1, 200].mul_(2), "wrong scale, from row 200"),
        (f"{DOWN}.scales", lambda scales: scales[1].zero_(), "under a scale of zero"),
        (f"{QUERY}.scales", lambda scales: scales.mul_(2), "no norm undoes"),
        (f"{DOWN}.scales", lambda scales: scales.mul_(2), "does not undo"),
        (f"{DOWN}.scales", lambda scales: scales[1].div_(2), "does not undo"),
        (f"{UP}.scales", lambda scales: scales.mul_(2), "does not undo"),
        (f"{LAYER}.self_attn.o_proj.scales", lambda scales: scales[0].mul_(2), "does not undo"),
        (f"{UP}.qweight", lambda words: words.copy_(words.roll(1, 1)), "SQNR"),
        (f"{UP}.qweight", lambda words: words[:, 3].copy_(words[:, 4]), "rows unrelated to the source's, from row 24"),
        (f"{DOWN}.qzeros", lambda words: words[0].zero_(), "SQNR"),
        (NORM, lambda norm: norm.copy_(llama(1)[NORM]), "no norm undoes"),
        (NORM, lambda norm: norm[3].fill_(torch.nan), "NaN"),
        ("lm_head.weight", lambda head: head[3, 3].add_(1), "differs from the source's"),
    ],
)
def test_damage_to_awq_is_found(tmp_path, name, change, found):
    assert found in verify(tmp_path, LAYOUTS["awq"], rescaled(llama(1)), name, change).problems[0]


def test_a_changed_norm_needs_rescaled_weights(tmp_path):
    [problem] = verify(tmp_path, LAYOUTS["awq"], llama(1), NORM, lambda norm: norm[::4].add_(2)).problems
    assert problem.startswith(f"{NORM} differs")


def test_another_model_is_not_taken_for_a_rescaled_one(tmp_path):
    other = llama(1) | {name: weight for name, weight in llama(1, seed=1).items() if "proj" in name}
    assert sum("SQNR" in problem for problem in verify(tmp_path, LAYOUTS["awq"], other).problems) == 7


@pytest.mark.parametrize(
    ("name", "change", "found"),
    [
        (f"{DOWN}.scales", lambda scales: scales[2, 77].mul_(2), "1 block with a wrong scale, from row 77"),
        (f"{DOWN}.qweight", lambda words: words[5, 9].bitwise_not_(), "further off than rounding"),
    ],
)
def test_damage_among_scattered_groups_is_found(tmp_path, name, change, found):
    [problem] = verify(tmp_path, LAYOUTS["gptq-v2-zeros-desc_act"], llama(1), name, change).problems
    assert found in problem


def calibrated(weights):
    """Noise moves many codes off the nearest one, as GPTQ does."""
    return {name: w + noise(*w.shape, seed=99) / 8 if "proj" in name else w for name, w in weights.items()}


@pytest.mark.parametrize(
    "change",
    [lambda g_idx: g_idx.copy_(g_idx.roll(1)), lambda g_idx: g_idx.copy_(g_idx.sort()[0]), lambda g_idx: g_idx.add_(1)],
    ids=["shifted", "in order", "out of range"],
)
def test_a_wrong_g_idx_does_not_pass_for_calibration(tmp_path, change):
    [problem] = verify(tmp_path, LAYOUTS["gptq-desc_act"], calibrated(llama(1)), f"{DOWN}.g_idx", change).problems
    assert problem.startswith(DOWN) and "g_idx" in problem


def test_calibration_may_move_only_a_few_columns_of_one_weight(tmp_path):
    """As in SmolLM2's layers whose inputs have massive outliers."""
    weights, down = calibrated(llama(1)), llama(1)[f"{DOWN}.weight"]
    down[:, :3] += noise(len(down), 3, seed=5)
    assert verify(tmp_path, LAYOUTS["packed-int4"], weights | {f"{DOWN}.weight": down}).problems == []


@pytest.mark.parametrize("bias", [0, 1])
def test_autogptqs_fp16_and_its_biases_of_zero_are_harmless(tmp_path, bias):
    weights = {name: weight.half() for name, weight in llama(1).items()}
    result = verify(tmp_path, LAYOUTS["gptq"], weights | {f"{UP}.bias": torch.full([384], bias).half()})
    assert result.problems == ([f"{UP}.bias is in the output, but not in the source."] if bias else [])
    assert any("BF16 to F16" in notice for notice in result.notices)
