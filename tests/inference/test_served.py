"""The served figures of `eval`, with compressed-tensors' own simulation as the judge."""

import json
from statistics import stdev

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from safetensors.torch import save_file

import fp8q
from fp8q._formats.compressed_tensors import _input_scheme
from fp8q._inference import predictions
from fp8q._inference.divergence import Divergence
from fp8q._inference.fake_quantize import fake_quantize, fake_quantize_asymmetric
from fp8q._schemes import FP8_ROW, INT8_ROW, MXFP8
from tests.language_models import build, load_fp32, publish, write_text
from tests.models import stored

FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}


def activations():
    values = torch.randn(3, 7, 256, generator=torch.Generator().manual_seed(0))
    values[..., 5] *= 30
    values[1, 2] = 0
    return values


def simulated(values, args, **scales):
    module = torch.nn.Module()
    module.quantization_status = None
    for name, scale in scales.items():
        setattr(module, name, torch.tensor([scale]))
    return forward_quantize(module, values, "input", args)


def fp8(values, scale):
    return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


@pytest.mark.parametrize(
    ("preset", "scales", "multiplier"),
    [
        ("FP8_DYNAMIC", {}, None),
        ("FP8_BLOCK", {}, None),
        ("FP8", {"input_scale": 0.1}, 0.1),  # the largest values are clipped
        ("NVFP4", {"input_global_scale": 64.0}, 1 / 64),
    ],
)
def test_floats_are_rounded_as_the_library_rounds_them(preset, scales, multiplier):
    args, values = preset_name_to_scheme(preset, ["Linear"]).input_activations, activations()
    scheme = _input_scheme(args.model_dump(mode="json"))
    ours = fake_quantize(values, scheme, multiplier and torch.tensor(multiplier))
    torch.testing.assert_close(ours, simulated(values, args, **scales), rtol=1e-6, atol=0)


def test_integers_and_powers_of_two_are_rounded_as_engines_round_them():
    values = activations()[0]
    step = values.abs().amax(-1, keepdim=True) / 127
    assert torch.equal(fake_quantize(values, INT8_ROW), (values / step).round() * step)
    groups = values.unflatten(-1, (-1, 32))
    power = 2 ** (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil()
    assert torch.equal(fake_quantize(values, MXFP8), fp8(groups, power).flatten(-2))
    args = QuantizationArgs(num_bits=8, strategy="token", dynamic=True, symmetric=False)
    torch.testing.assert_close(fake_quantize_asymmetric(values, INT8_ROW), simulated(values, args))


def test_the_standard_error_is_that_of_the_windows_means():
    generator = torch.Generator().manual_seed(0)
    source, other = torch.randn(2, 5, 70, 11, generator=generator)
    following, divergence = torch.zeros(5, 70, dtype=torch.long), Divergence()
    divergence.add(source[:1], other[:1], following[:1])
    assert divergence.kl_standard_error is None
    divergence.add(source[1:], other[1:], following[1:])
    means = (source.softmax(-1) * (source.log_softmax(-1) - other.log_softmax(-1))).sum(-1).mean(-1)
    assert divergence.kl_standard_error == pytest.approx(stdev(means.tolist()) / 5**0.5, rel=1e-3)


def kl_of(source, model, tokens):
    windows = tokens[:-1].view(-1, 64)
    log_p = load_fp32(source)(windows, use_cache=False).logits.flatten(0, 1).log_softmax(-1)
    log_q = model(windows, use_cache=True).logits.flatten(0, 1).log_softmax(-1)
    return torch.nn.functional.kl_div(log_q, log_p, log_target=True, reduction="batchmean").item()


def dequantized(source, output):
    model = load_fp32(source)
    model.load_state_dict(fp8q.load(output, dtype=torch.float32))
    return model


def test_served_kl_has_every_quantized_linears_input_rounded(tmp_path, language_model):
    tokens = write_text(tmp_path / "text.txt", 257)
    output = fp8q.quantize(language_model, tmp_path / "output", skip=["*.o_proj"]).output
    model = dequantized(language_model, output)
    for name, module in model.model.named_modules():
        if isinstance(module, torch.nn.Linear) and "o_proj" not in name:
            module.register_forward_pre_hook(lambda _, args: fake_quantize(args[0], FP8_ROW))
    result = fp8q.evaluate(output, text=tmp_path / "text.txt", device="cpu")
    assert result.served_kl == pytest.approx(kl_of(language_model, model, tokens), rel=0.02)
    assert result.served_kl > 1.3 * result.kl and result.served_perplexity != result.perplexity


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_the_inputs_of_experts_are_rounded(tmp_path, text, family):
    source = publish(tmp_path / "model", build(family, num_hidden_layers=1))
    others = ["*.self_attn.*", *(["*.shared_expert.*"] if family == "llama4_text" else [])]
    result = fp8q.evaluate(fp8q.quantize(source, skip=others).output, text=text)
    assert result.rounded == ["activations"] and result.served_kl > 1.2 * result.kl


def test_a_weight_only_checkpoint_runs_once(tmp_path, language_model, text, monkeypatch):
    output = fp8q.quantize(language_model, tmp_path / "output", scheme="nvfp4").output
    runs, run = [], predictions._logits
    monkeypatch.setattr(predictions, "_logits", lambda model, *rest: runs.append(model) or run(model, *rest))
    result = fp8q.evaluate(output, text=text)
    assert len(runs) == 2 and result.rounded == []
    assert (result.served_kl, result.served_perplexity) == (result.kl, result.perplexity)


def with_cache_scales(output, scales, **declared):
    """Make it another tool's checkpoint that has an FP8 KV cache."""
    (output / "fp8q-manifest.json").unlink()
    config = json.loads((output / "config.json").read_text())
    config["quantization_config"]["kv_cache_scheme"] = FP8_CACHE | declared
    (output / "config.json").write_text(json.dumps(config))
    tensors = {name: value.clone() for name, value in stored(output).items()}
    for layer in range(2):
        tensors |= {f"model.layers.{layer}.self_attn.{name}": scale.clone() for name, scale in scales.items()}
    (output / "model.safetensors.index.json").unlink()
    save_file(tensors, output / "model.safetensors")


@pytest.mark.parametrize(
    "scales",
    [
        {"k_scale": torch.tensor([0.001]), "v_scale": torch.tensor([0.004])},
        {"k_proj.k_scale": torch.tensor(0.001), "v_proj.v_scale": torch.tensor(0.004)},
        {"k_scale": torch.tensor([0.001, 1.0]).view(2, 1, 1), "v_scale": torch.tensor([1.0, 0.002]).view(2, 1, 1)},
    ],
)
def test_another_tools_cache_is_rounded_with_its_own_scales(tmp_path, language_model, scales, monkeypatch):
    tokens, output = write_text(tmp_path / "text.txt", 129), tmp_path / "output"
    fp8q.quantize(language_model, output, scheme="nvfp4")
    model = dequantized(language_model, output)
    with_cache_scales(output, scales)
    result = fp8q.evaluate(output, language_model, text=tmp_path / "text.txt", device="cpu")

    def update(cache, keys, values, *args, **kwargs):
        return tuple(map(fp8, (keys, values), scales.values()))

    monkeypatch.setattr(transformers.DynamicCache, "update", update)
    assert result.served_kl == pytest.approx(kl_of(language_model, model, tokens), rel=0.01)
    assert result.rounded == ["KV cache"] and result.served_kl > 1.2 * result.kl


@pytest.mark.parametrize(
    ("leaves", "dynamic", "notice"), [([], True, "use 1.0"), (["q_scale", "k_scale", "v_scale"], False, "queries")]
)
def test_a_cache_that_is_not_simulated_as_declared_gets_a_notice(
    tmp_path, language_model, text, leaves, dynamic, notice
):
    fp8q.quantize(language_model, output := tmp_path / "output", scheme="nvfp4")
    with_cache_scales(output, dict.fromkeys(leaves, torch.ones(1)), dynamic=dynamic)
    result = fp8q.evaluate(output, language_model, text=text, max_tokens=64)
    assert result.rounded == ["KV cache"] and any(notice in line for line in result.notices)


def test_a_scale_of_zero_is_an_error_and_no_figure(tmp_path, language_model, text):
    fp8q.quantize(language_model, output := tmp_path / "output")
    with_cache_scales(output, {"k_scale": torch.zeros(1), "v_scale": torch.ones(1)})
    with pytest.raises(fp8q.CheckpointError, match="k_scale is not finite and positive"):
        fp8q.evaluate(output, language_model, text=text)


@pytest.mark.parametrize("limit", [-1.0, float("nan"), float("inf")])
def test_a_limit_that_cannot_gate_is_refused(language_model, text, limit):
    with pytest.raises(fp8q.UsageError, match="--max-kl"):
        fp8q.evaluate(language_model, language_model, text=text, max_kl=limit)
