"""Other tools' checkpoints change format with their codes and all their scales."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers

import fp8q
from tests.commands.test_repack import CT, assert_same_values, methods
from tests.formats import modelopt
from tests.formats.tiny import outputs, sqnr
from tests.models import CONFIG, llama, noise, raw, save, stored
from tests.verification.editing import disown, edit_tensors

ATTENTION, UP = "model.layers.1.self_attn", "model.layers.1.mlp.up_proj"


@pytest.fixture
def release(tmp_path):
    return modelopt.release(tmp_path / "release", llama(), lambda module: "FP8" if "attn" in module else "NVFP4")


def gptq(folder, group_size, **declared):
    """Random symmetric codes, with fp16 scales in a bf16 model. Returns the values."""
    torch.manual_seed(0)
    tensors, values = llama(1), {}
    for name in [name for name in tensors if "_proj" in name]:
        outputs, inputs = tensors.pop(name).shape
        g_idx = torch.arange(inputs, dtype=torch.int32) // (group_size if group_size > 0 else inputs)
        codes = torch.randint(16, (inputs, outputs), dtype=torch.int32)
        scales = (torch.rand(int(g_idx[-1]) + 1, outputs) / 200 + 0.001).half()
        words = sum(codes[field::8] << 4 * field for field in range(8))
        zeros = torch.full((len(scales), outputs // 8), 0x77777777, dtype=torch.int32)
        parts = {"qweight": words, "qzeros": zeros, "scales": scales, "g_idx": g_idx}
        tensors |= {name.removesuffix("weight") + leaf: part for leaf, part in parts.items()}
        values[name] = ((codes - 8) * scales.float()[g_idx]).T
    declared = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": True} | declared
    save(folder, tensors, CONFIG | {"num_hidden_layers": 1, "quantization_config": declared})
    return values


def fp8(folder, weights, block=None, **declared):
    """A release in the fp8 format, with fp32 scales. Without a block it has static inputs and a cache, as AutoFP8's."""
    tensors = dict(weights)
    for name in [name for name in weights if "_proj" in name]:
        module = name.removesuffix(".weight")
        tensors[name] = (weights[name] * 2000).to(torch.float8_e4m3fn)
        if block:
            grid = [-(-side // block) for side in weights[name].shape]
            tensors[f"{name}_scale_inv"] = (1 + noise(*grid, dtype=torch.float32)) / 2000
        else:
            tensors |= {f"{name}_scale": torch.tensor(1 / 2000), f"{module}.input_scale": torch.tensor(0.0123)}
        if module.endswith(".k_proj"):
            tensors[module.replace("k_proj", "kv_scale")] = torch.tensor(0.0456)
    declared |= {"weight_block_size": [block, block]} if block else {"activation_scheme": "static"}
    return save(folder, tensors, CONFIG | {"quantization_config": {"quant_method": "fp8"} | declared})


@pytest.mark.parametrize("activations", ["static", "dynamic"])
def test_per_tensor_fp8_goes_to_compressed_tensors_and_back(tmp_path, activations):
    source = fp8(tmp_path / "release", llama(1), ignored_layers=["lm_head"])
    if activations == "dynamic":
        tensors = {name: tensor for name, tensor in stored(source).items() if "input_scale" not in name}
        declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ["lm_head"]}
        save(source, tensors, CONFIG | {"quantization_config": declared})
    fp8q.quantize(source, tmp_path / "ct", format=CT)
    result = fp8q.quantize(tmp_path / "ct", tmp_path / "back", format="fp8")
    before, after = stored(source), stored(tmp_path / "back")
    cache_scale = before.pop("model.layers.0.self_attn.kv_scale")
    assert all((raw(after[name]), after[name].shape) == (raw(t), t.shape) for name, t in before.items())
    assert after["model.layers.0.self_attn.v_scale"] == cache_scale
    declared = json.loads((tmp_path / "back/config.json").read_text())["quantization_config"]
    assert declared["activation_scheme"] == activations and "weight_block_size" not in declared
    assert "vLLM" in result.engines and "transformers" not in result.engines
    assert fp8q.verify(tmp_path / "back").problems == []


@pytest.mark.parametrize(
    ("scheme", "options", "name"),
    [
        ("nvfp4", {}, "model-nvfp4-native"),
        ("nvfp4", {"scheme": "nvfp4"}, "model-nvfp4-nvfp4"),
        ("fp8-row", {}, "model-fp8-row-fp8-row"),
    ],
)
def test_a_conversion_is_named_for_its_format_unless_the_scheme_is_given_or_the_default(source, scheme, options, name):
    first = fp8q.quantize(source, scheme=scheme)
    assert fp8q.quantize(first.output, format="native", dry_run=True, **options).output == str(source.with_name(name))


def test_modelopt_goes_to_compressed_tensors_and_back_with_every_scale(release, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fp8q._calibration.stage", None)  # importing it, and so torch, would raise
    results = [fp8q.quantize(release, tmp_path / "ct", format=CT)]
    results.append(fp8q.quantize(tmp_path / "ct", tmp_path / "back", format="modelopt"))
    before, between, after = (stored(folder) for folder in (release, tmp_path / "ct", tmp_path / "back"))
    assert between[f"{UP}.input_global_scale"] == 1 / before[f"{UP}.input_scale"]
    assert between[f"{ATTENTION}.q_proj.input_scale"] == before[f"{ATTENTION}.q_proj.input_scale"]
    assert between[f"{ATTENTION}.v_scale"] == before[f"{ATTENTION}.v_proj.v_scale"]
    assert not (tmp_path / "ct" / modelopt.SIDE_FILE).exists()
    assert before.keys() == after.keys()
    for name, tensor in before.items():
        if ".mlp." in name and tensor.ndim == 0:  # inverted twice
            torch.testing.assert_close(after[name], tensor, rtol=2**-23, atol=0)
        else:
            assert (raw(after[name]), after[name].shape) == (raw(tensor), tensor.shape)
    assert "| KV cache | `fp8` |" in Path(fp8q.card(tmp_path / "ct").path).read_text()
    for result in results:
        assert "The output takes 14 input scales and 4 KV cache scales from the source." in result.notices
        assert not any("Left out" in notice for notice in result.notices)
        assert fp8q.verify(result.output).ok


@pytest.mark.parametrize(
    "name", [f"{UP}.weight_global_scale", f"{UP}.input_global_scale", f"{ATTENTION}.k_scale", f"{UP}.weight_packed"]
)
def test_verify_finds_damage_in_a_conversion_without_its_checksums(release, tmp_path, name):
    def damage(tensors):
        first = tensors[name].view(-1)[:1]
        first.copy_(first ^ 0x44 if first.dtype == torch.uint8 else first * 1.5)

    fp8q.quantize(release, tmp_path / "ct", format=CT)
    disown(tmp_path / "ct")
    assert fp8q.verify(tmp_path / "ct", release).ok
    edit_tensors(tmp_path / "ct", name, damage)
    module = name.rpartition(".")[0]
    assert any(problem.startswith(module) for problem in fp8q.verify(tmp_path / "ct", release).problems)


@pytest.mark.parametrize(
    ("options", "schemes"),
    [
        ({"engine": "transformers"}, {"nvfp4-w4a4", "fp8-static"}),
        ({"scheme": "nvfp4-w4a4"}, {"nvfp4-w4a4", "fp8-static"}),
        ({"scheme": "nvfp4"}, {"nvfp4", "fp8-static"}),
    ],
)
def test_an_engine_or_a_scheme_is_enough_to_convert(release, options, schemes):
    result = fp8q.quantize(release, dry_run=True, **options)
    assert (result.format, {tensor.scheme for tensor in result.tensors} - {None}) == (CT, schemes)
    assert result.calibration is None


def test_static_fp8_reaches_transformers_and_tensorrt_llm(source, tmp_path):
    folder = fp8(tmp_path / "release", llama())
    result = fp8q.quantize(folder, tmp_path / "ct", format=CT)
    assert any("now keep the KV cache in FP8 by default" in notice for notice in result.notices)
    original, converted = map(transformers.AutoModelForCausalLM.from_pretrained, (source, tmp_path / "ct"))
    assert sqnr(outputs(original), outputs(converted)) > 10
    assert fp8q.quantize(tmp_path / "ct", tmp_path / "trt", engine="tensorrt-llm").format == "modelopt"
    assert_same_values(folder, tmp_path / "trt")
    tensors = stored(tmp_path / "trt")
    assert tensors[f"{ATTENTION}.k_proj.k_scale"] == tensors[f"{ATTENTION}.v_proj.v_scale"] == torch.tensor(0.0456)
    assert tensors[f"{UP}.input_scale"] == torch.tensor(0.0123)


def test_cache_scales_also_go_into_the_fp8_format(tmp_path):
    fp8q.quantize(fp8(tmp_path / "release", llama(), block=128), tmp_path / "ct", format=CT)
    result = fp8q.quantize(tmp_path / "ct", tmp_path / "back", format="fp8")
    assert stored(tmp_path / "back")[f"{ATTENTION}.v_scale"] == torch.tensor(0.0456)
    assert any("only if started with --kv-cache-dtype" in notice for notice in result.notices)
    assert fp8q.verify(tmp_path / "back").ok


def test_a_short_last_row_of_blocks_keeps_its_codes(tmp_path):
    weights = {
        f"{ATTENTION}.q_a_proj.weight": noise(128, 256),
        f"{ATTENTION}.kv_a_proj_with_mqa.weight": noise(192, 256),
    }
    fp8q.quantize(fp8(tmp_path / "release", weights, block=128), tmp_path / "ct", format=CT)
    assert_same_values(tmp_path / "release", tmp_path / "ct")


@pytest.mark.parametrize(
    ("group_size", "options"), [(128, {"scheme": "int4"}), (32, {"format": CT}), (-1, {"format": "native"})]
)
def test_symmetric_gptq_becomes_int4_with_the_same_values(tmp_path, group_size, options):
    values = gptq(tmp_path / "gptq", group_size)
    result = fp8q.quantize(tmp_path / "gptq", tmp_path / "out", max_memory="600kB", **options)
    loaded = dict(fp8q.load(tmp_path / "out", dtype="float32"))
    assert all(torch.equal(loaded[name], expected) for name, expected in values.items())
    assert methods(tmp_path / "out") == {"repack"} and fp8q.verify(tmp_path / "out").ok
    if result.format == CT:
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        assert all(sqnr(expected, model.state_dict()[name]) > 45 for name, expected in values.items())
        disown(tmp_path / "out")
        scale = "model.layers.0.mlp.up_proj.weight_scale"
        edit_tensors(tmp_path / "out", scale, lambda tensors: tensors[scale][5, 1].mul_(1.01))
        [problem] = fp8q.verify(tmp_path / "out", tmp_path / "gptq").problems
        assert problem.startswith("model.layers.0.mlp.up_proj.weight has")


@pytest.mark.parametrize(
    ("declared", "options", "sentences"),
    [
        ({}, {}, ["about 12 dB", "convert it without loss with --format compressed-tensors"]),
        ({"sym": False}, {"scheme": "int4"}, ["about 3 dB", "because it has zero points, scattered groups"]),
        ({"desc_act": True}, {"format": CT}, ["about 3 dB", "because it has zero points, scattered groups"]),
    ],
)
def test_the_plan_says_why_codes_are_rounded_again_and_what_it_costs(tmp_path, declared, options, sentences):
    gptq(tmp_path / "gptq", 128, **declared)
    notices = " ".join(fp8q.quantize(tmp_path / "gptq", dry_run=True, **options).notices)
    assert "7 tensors must be rounded again" in notices and all(sentence in notices for sentence in sentences)


def test_a_format_that_cannot_hold_the_codes_is_refused_with_those_that_can(tmp_path):
    gptq(tmp_path / "gptq", 128)
    with pytest.raises(fp8q.UsageError, match=r"cannot hold int4.* fit in --format compressed-tensors or native"):
        fp8q.quantize(tmp_path / "gptq", format="modelopt", dry_run=True)


def test_input_scales_are_measured_for_codes_that_stay(language_model, text, tmp_path):
    fp8q.quantize(language_model, tmp_path / "a16", scheme="nvfp4")
    fp8q.quantize(tmp_path / "a16", tmp_path / "a4", scheme="nvfp4-w4a4", text=text)
    assert_same_values(tmp_path / "a16", tmp_path / "a4")
    assert f"{UP}.input_global_scale" in stored(tmp_path / "a4") and fp8q.verify(tmp_path / "a4").ok
