"""Each tensor's `output_error`, against the outputs of transformers' own linears."""

import json

import pytest
import torch

import fp8q
from fp8q._calibration import rounding
from tests.language_models import build, load_fp32, publish, write_text


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_output_error_is_that_of_the_linears_outputs(tmp_path, monkeypatch, device):
    monkeypatch.setattr(rounding, "AIM", 0.0)  # so that all of a weight's change is rounding
    model = build(num_hidden_layers=1)
    model.model.layers[0].input_layernorm.weight.data[:4] = 8  # which makes some columns' errors count far more
    source = publish(tmp_path / "model", model)
    tokens = write_text(tmp_path / "text.txt", 513)[:512].view(-1, 64)
    options = {"scheme": "nvfp4", "rules": ["*.down_proj=fp8-row"], "text": tmp_path / "text.txt", "device": device}
    result = fp8q.quantize(source, tmp_path / "out", **options)
    rounded, exact, expected = fp8q.load(tmp_path / "out", dtype=torch.float32), load_fp32(source), {}

    def measure(linear, inputs, outputs):
        name = next(name for name, weight in exact.named_parameters() if weight is linear.weight)
        noise = inputs[0] @ rounded[name].T - outputs
        expected[name] = noise.square().sum(-1).mean().item()

    for module in exact.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(measure)
    exact(tokens)
    reported = {each.name: each.output_error for each in result.tensors if each.output_error is not None}
    assert reported == pytest.approx(expected, rel=0.2)
    manifest = json.loads((tmp_path / "out/fp8q-manifest.json").read_text())
    assert {each["name"]: each["output_error"] for each in manifest["tensors"] if each["scheme"]} == reported
