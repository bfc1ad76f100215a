"""Checkpoints that fp8q did not write."""

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file

import fp8q
from fp8q._schemes import SCHEMES
from tests.formats.tiny import quantize, save_tiny, sqnr
from tests.models import CONFIG, llama, noise, raw, save, stored

DEEPSEEK = CONFIG | {"model_type": "deepseek_v3", "num_hidden_layers": 1, "num_nextn_predict_layers": 1}
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def compress(model, folder, preset):
    """As llm-compressor does it: on the model in memory, so that the ignore list has names from there."""
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    ignore = [name for name in linears if "lm_head" in name or "vis" in name]
    group = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=ignore))
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        blocks = module.weight.detach().unflatten(1, (module.weight_scale.shape[1], -1))
        module.weight_scale.data, zeros = calculate_qparams(blocks.amin(2), blocks.amax(2), group.weights)
        if not group.weights.symmetric:
            module.weight_zero_point.data = zeros
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "preset"),
    [
        *(("llama", preset) for preset in ("FP8_DYNAMIC", "W8A8", "MXFP8", "MXFP4A16", "W4A16_ASYM", "W8A16")),
        *((family, "FP8_DYNAMIC") for family in ("gemma3", "qwen2_5_vl", "gpt_neox", "qwen3_moe")),
    ],
)
def test_the_librarys_output_verifies_until_one_scale_is_doubled(tmp_path, family, preset):
    source = tmp_path / "model"
    output = compress(save_tiny(source, family), tmp_path / "theirs", preset)
    assert fp8q.verify(output, source, device="cpu").problems == []
    fp8q.dequantize(output, tmp_path / "back", fsync=False, device="cpu")
    before, after = stored(source), stored(tmp_path / "back")
    assert before.keys() == after.keys() and "quantization_config" not in (tmp_path / "back/config.json").read_text()

    tensors = {name: tensor.clone() for name, tensor in stored(output).items()}
    name = next(name for name in tensors if name.endswith("weight_scale")).removesuffix("_scale")
    assert sqnr(before[name], after[name]) > 17
    scales = tensors[f"{name}_scale"]
    scales[3, 0] += 1 if scales.dtype == torch.uint8 else scales[3, 0].item()
    save_file(tensors, output / "model.safetensors")
    [problem] = fp8q.verify(output, source, device="cpu").problems
    assert name in problem


@pytest.fixture
def deepseek(tmp_path):
    """Block FP8 as DeepSeek publishes it: no skip list, edge blocks, scales in the other shard, an MTP layer."""
    shapes = {
        "0.self_attn.kv_a_proj_with_mqa": (192, 256),
        "0.self_attn.o_proj": (256, 320),
        "0.mlp.down_proj": (128, 256),
    }
    tensors, values = {}, {}
    for seed, (module, (rows, columns)) in enumerate((shapes | {"1.mlp.down_proj": (128, 128)}).items()):
        name = f"model.layers.{module}.weight"
        tensors[name] = (noise(rows, columns, seed=seed) * 4000).to(torch.float8_e4m3fn)
        scales = tensors[f"{name}_scale_inv"] = (
            noise(-(-rows // 128), -(-columns // 128), seed=seed).abs().float() + 0.01
        )
        values[name] = (
            tensors[name].float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        )
    tensors["lm_head.weight"] = noise(96, 256)
    return save(tmp_path / "model", tensors, DEEPSEEK | {"quantization_config": BLOCKS}, shards=2), values


def test_deepseeks_layout_is_healthy(deepseek):
    source, values = deepseek
    assert fp8q.inspect(source).problems == []
    restored = fp8q.load(source, dtype=torch.float32)
    assert all(torch.equal(restored[name], value) for name, value in values.items())


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name != "fp8-block"])
def test_fp8_is_requantized_to_every_other_scheme(deepseek, scheme):
    source, values = deepseek
    result = quantize(source, scheme=scheme, skip=["*.0.mlp.down_proj"])
    written, restored = stored(result.output), fp8q.load(result.output)
    assert sum(tensor.scheme == scheme for tensor in result.tensors) == 2
    for name, value in values.items():
        if "down_proj" in name:  # skipped, or MTP
            assert raw(written[name]) == raw(value.bfloat16())
        assert sqnr(value, restored[name]) > (16 if SCHEMES[scheme].codes.bits == 4 else 27)
    assert not any("scale_inv" in name for name in written)
    assert fp8q.verify(result.output, device="cpu").problems == []


@pytest.mark.parametrize(
    "options", [{}, {"scheme": "fp8-block"}, {"scheme": "fp8-block", "format": "fp8", "scales": "pow2"}], ids=str
)
def test_the_same_scheme_again_is_refused(source, tmp_path, options):
    first = fp8q.quantize(source, tmp_path / "first", fsync=False, device="cpu", **options).output
    with pytest.raises(fp8q.Error, match="already quantized"):
        quantize(tmp_path / first, **options)
    assert fp8q.verify(quantize(tmp_path / first, scheme="int8-row").output, device="cpu").problems == []


@pytest.mark.parametrize(
    ("tensors", "declared", "found"),
    [
        ({"model.layers.0.x.qweight": torch.zeros(8, 8, dtype=torch.int32)}, None, "GPTQ or AWQ"),
        ({"model.layers.0.x.weight.absmax": torch.zeros(8)}, None, "bitsandbytes"),
        ({"model.layers.0.x.weight": torch.zeros(64, 64).to(torch.float8_e4m3fn)}, None, "no scale"),
        ({}, {"quant_method": "awq"}, "awq"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, tensors, declared, found):
    source = save(tmp_path / "model", llama(1) | tensors, CONFIG | {"quantization_config": declared})
    with pytest.raises(fp8q.Error, match=found):
        quantize(source)


def reordered(folder, actorder):
    """Ones, with a scale of 1 for the first group and 2 for the second."""
    name = "model.layers.0.mlp.down_proj.weight"
    tensors = {name: torch.ones(64, 64).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor([[1.0, 2.0]] * 64)}
    tensors[f"{name}_g_idx"] = torch.arange(64, dtype=torch.int32) % 2
    weights = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 32, "actorder": actorder}
    declared = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }
    return save(folder, tensors, CONFIG | {"quantization_config": declared})


@pytest.mark.parametrize("actorder", ["group", "GROUP", "dynamic", True])
def test_scattered_groups_are_read_in_every_spelling(tmp_path, actorder):
    [weight] = fp8q.load(reordered(tmp_path, actorder)).values()
    assert weight.tolist() == [[1, 2] * 32] * 64


@pytest.mark.parametrize("actorder", ["weight", "static", False, None])
def test_an_order_that_only_calibration_used_is_read(tmp_path, actorder):
    [weight] = fp8q.load(reordered(tmp_path, actorder)).values()
    assert weight.tolist() == [[1] * 32 + [2] * 32] * 64


def test_a_models_own_parameter_is_not_taken_for_an_activation_scale(tmp_path):
    source = save(tmp_path / "model", llama(1) | {"model.layers.0.mixer.input_scale": noise(8)})
    output = quantize(source).output
    assert "model.layers.0.mixer.input_scale" in fp8q.load(output)
