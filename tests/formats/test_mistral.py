"""Writing Mistral's consolidated files, which only vLLM reads."""

import json
import re

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig

import fp8q
from tests.formats.layouts import FP8, save_as_mistral
from tests.formats.tiny import quantize, sqnr
from tests.models import noise, save, stored

LINEARS = [*(f"attention.w{letter}" for letter in "qkvo"), *(f"feed_forward.w{number}" for number in "123")]
OTHERS = ["tok_embeddings", "output", "vision_encoder.transformer.layers.0.attention.wq"]
MODULES = [*(f"layers.{layer}.{linear}" for layer in (1, 11) for linear in LINEARS), *OTHERS]
WEIGHTS = {f"{module}.weight": noise(64, 64, seed=seed) for seed, module in enumerate(MODULES)}


def consolidated(folder, weights=WEIGHTS):
    (save(folder, weights, config=None) / "model.safetensors").rename(folder / "consolidated.safetensors")
    (folder / "params.json").write_text('{"dim": 64}')
    return folder


@pytest.mark.parametrize("scheme", ["fp8-row", "fp8-tensor", "int8-row"])
def test_the_output_has_mistrals_names_and_comes_back(tmp_path, scheme):
    result = quantize(consolidated(tmp_path / "model"), scheme=scheme, engine=["vllm"])
    assert (result.format, result.engines) == ("mistral", ["vLLM"])
    assert any("--format native" in notice for notice in result.notices)
    assert result.left_behind == {"params.json": "the output has its own"}
    scales = {name for name in stored(result.output) if name not in WEIGHTS}
    assert scales == {f"{module}.qscale_weight" for module in MODULES if module not in OTHERS}
    assert fp8q.verify(result.output, device="cpu").problems == []
    fp8q.dequantize(result.output, tmp_path / "dense", fsync=False, device="cpu")
    assert json.loads((tmp_path / "dense/params.json").read_text()) == {"dim": 64}
    assert all(sqnr(WEIGHTS[name], weight) > 30 for name, weight in stored(tmp_path / "dense").items())


def test_the_ignore_list_has_vllms_names(tmp_path):
    quantize(consolidated(tmp_path / "model"), skip=["layers.1.attention.wk"])
    params = json.loads((tmp_path / "output/params.json").read_text())
    patterns = [entry.removeprefix("re:") for entry in QuantizationConfig(**params["quantization"]).ignore]
    dense = [f"model.layers.1.self_attn.{letter}_proj" for letter in "qkv"] + ["lm_head"]
    dense += [f"language_model.{name}" for name in dense] + ["vision_encoder.transformer.layers.0.attention.wqkv"]
    quantized = ["model.layers.11.self_attn.k_proj", "language_model.model.layers.1.self_attn.o_proj"]
    assert [name for name in dense + quantized if any(re.match(each, name) for each in patterns)] == dense
    assert params["dim"] == 64 and stored(tmp_path / "output")["layers.1.attention.wq.weight"].dtype == torch.bfloat16


def test_mistrals_own_fp8_is_requantized_in_place(tmp_path):
    save_as_mistral(tmp_path / "model", WEIGHTS)
    result = quantize(tmp_path / "model")
    assert result.format == "mistral" and stored(result.output)["layers.1.attention.wq.weight"].dtype == FP8
    assert fp8q.inspect(result.output).schemes == {"fp8-row": 14}


@pytest.mark.parametrize(
    ("extra", "options"),
    [({"layers.1.feed_forward.experts.0.w1.weight": noise(64, 64)}, {}), ({}, {"scheme": "nvfp4"})],
    ids=["experts", "packed codes"],
)
def test_what_vllm_would_misread_stays_native(tmp_path, extra, options):
    result = quantize(consolidated(tmp_path / "model", WEIGHTS | extra), dry_run=True, **options)
    assert (result.format, result.engines) == ("native", ["fp8q.load"])
