"""int4 in compressed-tensors, with the library as the judge of its words."""

import json

import pytest
import torch
from compressed_tensors.compressors import unpack_from_int32

import fp8q
from tests.models import CONFIG, llama, save, stored

DOWN = "model.layers.0.mlp.down_proj.weight"


def test_the_library_unpacks_the_same_values(source, tmp_path):
    fp8q.quantize(source, tmp_path / "out", scheme="int4")
    tensors = stored(tmp_path / "out")
    words, scales, shape = (tensors[f"{DOWN}_{suffix}"] for suffix in ("packed", "scale", "shape"))
    assert (words.dtype, scales.dtype, shape.tolist()) == (torch.int32, torch.bfloat16, [256, 384])
    codes = unpack_from_int32(words, 4, shape)
    assert (codes.min(), codes.max()) == (-8, 7)
    values = codes.float() * scales.float().repeat_interleave(128, 1)
    assert torch.equal(values, dict(fp8q.load(tmp_path / "out", dtype="float32"))[DOWN])
    assert not any("g_idx" in name or "zero_point" in name for name in tensors)


@pytest.mark.parametrize(("mlp", "asked", "group"), [(192, None, 64), (96, None, 32), (96, 64, 32), (256, 64, 64)])
def test_the_group_is_the_largest_that_divides_the_inputs(tmp_path, mlp, asked, group):
    source = save(tmp_path / "model", llama(1, mlp=mlp), CONFIG | {"num_hidden_layers": 1, "intermediate_size": mlp})
    fp8q.quantize(source, tmp_path / "out", scheme="int4", group_size=asked)
    assert stored(tmp_path / "out")[f"{DOWN}_scale"].shape == (256, mlp // group)
    groups = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["config_groups"]
    assert {each["weights"]["group_size"] for each in groups.values()} == {asked or 128, group}
    assert fp8q.verify(tmp_path / "out").problems == []


def test_inputs_that_no_group_divides_get_fp8(tmp_path):
    result = fp8q.quantize(save(tmp_path / "model", llama(1, mlp=80)), scheme="int4", dry_run=True)
    assert {tensor.name: tensor.scheme for tensor in result.tensors}[DOWN] == "fp8-row"


def test_a_wrong_stored_shape_is_a_problem(source, tmp_path):
    fp8q.quantize(source, tmp_path / "out", scheme="int4")
    tensors = stored(tmp_path / "out") | {f"{DOWN}_shape": torch.tensor([256, 256])}
    edited = save(tmp_path / "edited", tensors, json.loads((tmp_path / "out/config.json").read_text()))
    assert any("does not hold 256 columns" in problem for problem in fp8q.inspect(edited).problems)
