"""ModelOpt's format: what fp8q writes, judged by the engines' rules, and releases that it reads."""

import json
import re
from fnmatch import fnmatchcase

import pytest
import torch

import fp8q
from tests.formats.modelopt import SIDE_FILE, decode, release
from tests.formats.tiny import sqnr
from tests.models import CONFIG, llama, noise, save, stored
from tests.verification.editing import disown, edit_json, edit_tensors

UP = "model.layers.0.mlp.up_proj"


def mixed(module):
    return "FP8" if "attn" in module else "NVFP4"


def declared(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def test_nvfp4_is_written_as_modelopt_lays_it_out(source, tmp_path):
    result = fp8q.quantize(source, tmp_path / "out", scheme="nvfp4", format="modelopt")
    tensors = stored(tmp_path / "out")
    assert (tensors[f"{UP}.weight_scale_2"].shape, tensors[f"{UP}.weight"].dtype) == ((), torch.uint8)
    assert sqnr(stored(source)[f"{UP}.weight"], decode(tensors, UP)) > 20
    side = json.loads((tmp_path / "out" / SIDE_FILE).read_text())
    assert side["producer"]["name"] == declared(tmp_path / "out")["quant_method"] == "modelopt"
    assert side["quantization"] == {
        "quant_algo": "W4A16_NVFP4",
        "group_size": 16,
        "kv_cache_quant_algo": None,
        "exclude_modules": ["lm_head", "model.embed_tokens"],
    }
    assert result.engines == ["vLLM", "SGLang"]
    assert any(notice.startswith("transformers cannot load") for notice in result.notices)
    assert fp8q.verify(tmp_path / "out").ok


def test_a_calibrated_output_is_served_as_its_twin_in_compressed_tensors(language_model, text, tmp_path):
    options = {"scheme": "nvfp4-w4a4", "rules": ["*.o_proj=fp8-static"], "kv_cache": "fp8", "text": text}
    result = fp8q.quantize(language_model, tmp_path / "a", format="modelopt", **options)
    assert result.engines == ["vLLM", "SGLang", "TensorRT-LLM"] and fp8q.verify(tmp_path / "a").ok
    config = declared(tmp_path / "a")
    assert config["kv_cache_scheme"] == {"num_bits": 8, "type": "float", "dynamic": False}
    assert config["quantized_layers"]["model.layers.0.self_attn.o_proj"] == {"quant_algo": "FP8"}
    assert config["quantized_layers"][UP] == {"quant_algo": "NVFP4", "group_size": 16}
    fp8q.quantize(tmp_path / "a", tmp_path / "b", format="compressed-tensors")
    ours, twin = (fp8q.evaluate(tmp_path / name, language_model, text=text) for name in "ab")
    assert ours.served_kl > 1.2 * ours.kl
    assert ours.served_kl == pytest.approx(twin.served_kl, rel=0.02)


def excluded_in_vllm(name, globs):
    return any(glob in name or fnmatchcase(name, glob) for glob in globs)


def excluded_in_sglang(name, globs):
    patterns = [glob.replace(".", r"\.").replace("*", ".*") for glob in globs]
    by_leaf = {glob.rpartition(".")[2] for glob in globs} & {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"}
    matches = any(re.fullmatch(pattern, part) for pattern in patterns for part in (name, *name.split(".")))
    return matches or any(leaf in name.rpartition(".")[2] for leaf in by_leaf)


@pytest.mark.parametrize("excluded", [excluded_in_vllm, excluded_in_sglang])
def test_an_exclusion_covers_its_module_and_no_other(tmp_path, excluded):
    leaves = ["mlp.gate", "mlp.gate_proj", "mlp.up_proj", "mlp.experts.0.down_proj", "self_attn.kv_b_proj"]
    weights = {f"model.layers.{layer}.{leaf}.weight": noise(64, 64) for layer in (1, 10) for leaf in leaves}
    skip = ["*.1.self_attn.*", "*.1.mlp.experts.*"]
    fp8q.quantize(save(tmp_path / "model", weights), tmp_path / "out", scheme="nvfp4", format="modelopt", skip=skip)
    globs = declared(tmp_path / "out")["ignore"]
    built = ["mlp.gate", "mlp.gate_up_proj", "mlp.experts", "self_attn.kv_b_proj"]  # as the engines name them
    assert [leaf for leaf in built if not excluded(f"model.layers.1.{leaf}", globs)] == ["mlp.gate_up_proj"]
    assert [leaf for leaf in built if excluded(f"model.layers.10.{leaf}", globs)] == ["mlp.gate"]
    assert not fp8q.inspect(tmp_path / "out").problems


@pytest.mark.parametrize(
    ("options", "format"),
    [
        ({"scheme": "fp8-row"}, "compressed-tensors"),
        ({"scheme": "fp8-static"}, "modelopt"),
        ({"scheme": "nvfp4-w4a4"}, "modelopt"),
        ({"scheme": "nvfp4-w4a4", "rules": ["*.o_proj=fp8-static"]}, "modelopt"),
        ({"scheme": "nvfp4-w4a4", "engine": ["tensorrt-llm", "transformers"]}, "compressed-tensors"),
    ],
)
def test_tensorrt_llm_gets_modelopt_for_stored_input_scales(language_model, options, format):
    assert fp8q.quantize(language_model, dry_run=True, **{"engine": "tensorrt-llm"} | options).format == format


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"scheme": "nvfp4", "engine": "transformers"}, "transformers cannot load the modelopt format"),
        ({"scheme": "nvfp4", "rules": ["*.o_proj=fp8-row"], "engine": "vllm"}, "fp8-row or fp8-block in a mix"),
        ({"scheme": "fp8-row", "engine": "sglang"}, "SGLang cannot load fp8-row in modelopt"),
    ],
)
def test_what_an_engine_would_misread_is_refused(source, options, error):
    with pytest.raises(fp8q.UsageError, match=error):
        fp8q.quantize(source, dry_run=True, format="modelopt", **options)


def test_a_release_is_inspected_verified_loaded_and_dequantized(source, tmp_path):
    folder = release(tmp_path / "release", llama(), mixed)
    inspection, tensors = fp8q.inspect(folder), stored(folder)
    assert (inspection.schemes, inspection.problems) == ({"fp8-static": 8, "nvfp4-w4a4": 6}, [])
    assert fp8q.verify(folder, source).ok
    loaded = dict(fp8q.load(folder, dtype="float32"))
    assert loaded.keys() == llama().keys()
    for module in (UP, "model.layers.1.self_attn.k_proj"):
        assert torch.equal(loaded[f"{module}.weight"], decode(tensors, module))
    fp8q.dequantize(folder, tmp_path / "dense")
    assert not (tmp_path / "dense" / SIDE_FILE).exists()  # engines would take the folder for a quantized one
    assert stored(tmp_path / "dense").keys() == llama().keys()


@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])
def test_whole_stacks_are_read_and_split_without_loss(tmp_path, algorithm):
    experts = "model.layers.0.feed_forward.experts"
    weights = {f"{experts}.gate_up_proj": noise(3, 128, 192), f"{experts}.down_proj": noise(3, 96, 128, seed=1)}
    config = CONFIG | {"model_type": "llama4_text", "architectures": ["Llama4ForCausalLM"]}
    folder = release(tmp_path / "release", weights, lambda _: algorithm, config, cache=False)
    assert fp8q.verify(folder, save(tmp_path / "model", weights, config), max_memory="200kB").ok
    result = fp8q.quantize(folder, tmp_path / "out", format="compressed-tensors")
    assert result.calibration is None and (result.sqnr_db or 999) > 135
    assert fp8q.verify(tmp_path / "out", tmp_path / "model").ok


def test_a_cache_without_scales_is_sound_but_one_with_some_is_not(tmp_path):
    folder = release(tmp_path / "release", llama(), mixed, cache=False)
    edit_json(folder / SIDE_FILE, lambda side: side["quantization"].update(kv_cache_quant_algo="FP8"))
    assert not fp8q.inspect(folder).problems
    result = fp8q.quantize(folder, format="compressed-tensors", dry_run=True)
    assert any("asks for a quantized KV cache, but the output's does not" in notice for notice in result.notices)
    scale = {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(1.0)}
    edit_tensors(folder, "lm_head.weight", lambda tensors: tensors.update(scale))
    assert "lacks model.layers.0.self_attn.v_scale" in fp8q.inspect(folder).problems[0]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"quant_algo": "FP8"}, "different values of quant_algo"),
        ({"exclude_modules": ["lm_head", "model.layers.1*"]}, f"{SIDE_FILE} excludes 7 quantized modules"),
    ],
)
def test_a_side_file_that_disagrees_with_the_tensors_is_found(source, tmp_path, change, problem):
    fp8q.quantize(source, tmp_path / "out", scheme="nvfp4", format="modelopt")
    disown(tmp_path / "out")
    edit_json(tmp_path / "out" / SIDE_FILE, lambda side: side["quantization"].update(change))
    assert any(problem in each for each in fp8q.verify(tmp_path / "out", source).problems)


@pytest.mark.parametrize("change", [{"quant_algo": "W4A16_AWQ"}, {"group_size": 32}])
def test_another_algorithm_is_refused_by_its_name(tmp_path, change):
    folder = release(tmp_path / "release", llama(1), lambda _: "NVFP4")
    edit_json(folder / SIDE_FILE, lambda side: side["quantization"].update(change))
    with pytest.raises(fp8q.CheckpointError, match=r"modelopt with (W4A16_AWQ weights|NVFP4 weights in groups of 32)"):
        fp8q.inspect(folder)
