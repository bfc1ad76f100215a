"""Other tools' names for schemes, against the presets of compressed-tensors."""

import json

import pytest
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

import fp8q
from tests.models import llama, save
from tests.planning.headers import hollow, layer, plan, schemes


def essentials(arguments):
    return arguments and (arguments.type, arguments.num_bits, arguments.strategy, arguments.group_size)


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "W8A8", "W4A16", "NVFP4A16", "MXFP4A16"])
def test_a_presets_name_writes_that_preset(tmp_path, preset):
    fp8q.quantize(save(tmp_path / "model", llama()), tmp_path / "out", scheme=preset, device="cpu", fsync=False)
    declared = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    [written] = QuantizationConfig.model_validate(declared).config_groups.values()
    expected = preset_name_to_scheme(preset, ["Linear"])
    assert essentials(written.weights) == essentials(expected.weights)
    assert essentials(written.input_activations) == essentials(expected.input_activations)


def test_rules_take_aliases_and_the_output_has_fp8qs_own_name(tmp_path):
    result = plan(hollow(tmp_path / "model", layer()), scheme="fp8", rules=["*.down_proj=w4a16"], group_size=64)
    assert (schemes(result)["up_proj"], schemes(result)["down_proj"]) == ("fp8-row", "int4")
    assert result.output.endswith("model-fp8-row")


@pytest.mark.parametrize(
    ("name", "scheme", "meant_elsewhere"),
    [("NVFP4", "nvfp4", "nvfp4-w4a4"), ("FP8", "fp8-row", "fp8-static"), ("nvfp4", "nvfp4", None)],
)
def test_a_name_that_other_tools_use_for_another_scheme_gets_a_notice(tmp_path, name, scheme, meant_elsewhere):
    source = hollow(tmp_path / "model", layer())
    for options in ({"scheme": name}, {"scheme": "int8-row", "rules": {"*.down_proj": name}}):
        result = plan(source, **options)
        assert schemes(result)["down_proj"] == scheme
        found = [f"mean {meant_elsewhere} " in text for text in result.notices if "llm-compressor" in text]
        assert found == ([True] if meant_elsewhere else [])
