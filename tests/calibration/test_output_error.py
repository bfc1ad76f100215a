"""Each tensor's `output_sqnr_db`, against the outputs of transformers' own linears."""

import json

import pytest
import torch

import fp8q
from fp8q._calibration import rounding
from tests.language_models import build, load_fp32, publish, write_text


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_output_sqnr_is_that_of_the_linears_outputs(tmp_path, monkeypatch, device):
    monkeypatch.setattr(rounding, "AIM", 0.0)  # so that all of a weight's change is rounding
    model = build(num_hidden_layers=1)
    model.model.layers[0].input_layernorm.weight.data[:4] = 8  # which sets the outputs' SQNR apart from the weights'
    source = publish(tmp_path / "model", model)
    tokens = write_text(tmp_path / "text.txt", 513)[:512].view(-1, 64)
    options = {"scheme": "nvfp4", "rules": ["*.down_proj=fp8-row"], "text": tmp_path / "text.txt", "device": device}
    result = fp8q.quantize(source, tmp_path / "out", **options)
    rounded, exact, expected = fp8q.load(tmp_path / "out", dtype=torch.float32), load_fp32(source), {}

    def measure(linear, inputs, outputs):
        name = next(name for name, weight in exact.named_parameters() if weight is linear.weight)
        noise = inputs[0] @ rounded[name].T - outputs
        expected[name] = 10 * (outputs.square().sum() / noise.square().sum()).log10().item()

    for module in exact.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(measure)
    exact(tokens)
    reported = {each.name: each.output_sqnr_db for each in result.tensors if each.output_sqnr_db is not None}
    assert reported == pytest.approx(expected, abs=1)
    manifest = json.loads((tmp_path / "out/fp8q-manifest.json").read_text())
    assert {each["name"]: each["output_sqnr_db"] for each in manifest["tensors"] if each["scheme"]} == reported
