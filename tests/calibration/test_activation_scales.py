"""Stored input and KV cache scales, with transformers running the output as the judge."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

import fp8q
from fp8q._calibration import preparation
from fp8q._calibration.store import LayerStore
from fp8q._inference.streaming import StreamedModel
from tests.language_models import FAMILIES, build, load_fp32, publish, write_text
from tests.models import contents, stored
from tests.planning.headers import hollow, layer, plan

ATTENTION = "model.layers.0.self_attn"


def quantize(source, output, text, **options):
    return fp8q.quantize(source, output, text=text, sequence_length=64, fsync=False, **{"device": "cpu"} | options)


def amaxes_in(output):
    """The amax that each stored scale stands for."""
    tensors = {name: tensor.float() for name, tensor in stored(output).items()}
    found = {name: 2688 / t.item() for name, t in tensors.items() if name.endswith("input_global_scale")}
    return found | {n: 448 * t.item() for n, t in tensors.items() if n.endswith(("input_scale", "k_scale", "v_scale"))}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A model whose keys are far larger after their norm than before, its text, and an output for each scheme."""
    torch.manual_seed(0)
    folder, config = tmp_path_factory.mktemp("static"), transformers.Qwen3Config(**FAMILIES["llama"])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.model.layers[0].self_attn.k_norm.weight.data *= 8
    model.model.layers[1].self_attn.v_proj.weight.data[3] *= 16  # smoothing moves this into o_proj
    source, text = publish(folder / "model", model), folder / "text.txt"
    tokens = write_text(text, 257)
    quantize(source, folder / "nvfp4-w4a4", text, scheme="nvfp4-w4a4")
    quantize(source, folder / "smoothed", text, scheme="nvfp4-w4a4", kv_cache="fp8")
    quantize(source, folder / "fp8-static", text, scheme="fp8-static", rules=["lm_head=fp8-static"])
    quantize(source, folder / "kv", text, kv_cache="fp8")
    return folder, tokens[:-1].view(-1, 64)


@pytest.mark.parametrize(("name", "count"), [("nvfp4-w4a4", 14), ("fp8-static", 15), ("kv", 4), ("smoothed", 18)])
def test_scales_fit_what_the_quantized_model_computes(made, name, count):
    (folder, windows), seen = made, {}
    model = load_fp32(folder / "model")
    model.load_state_dict(fp8q.load(folder / name, dtype=torch.float32))
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, args, path=path: seen.update({f"{path}.input": args[0]}))
    *_, cache = model(windows, use_cache=True).values()
    for number, cached in enumerate(cache.layers):
        seen |= {f"model.layers.{number}.self_attn.k": cached.keys, f"model.layers.{number}.self_attn.v": cached.values}
    amaxes = amaxes_in(folder / name)
    assert len(amaxes) == count
    for scale, amax in amaxes.items():
        assert 0.999 < amax / seen[scale.removesuffix("_scale").removesuffix("_global")].abs().max() < 1.01, scale
    assert fp8q.verify(folder / name).problems == fp8q.inspect(folder / name).problems == []


@pytest.mark.parametrize("name", ["nvfp4-w4a4", "fp8-static"])
def test_transformers_rounds_the_inputs_as_eval_does(made, name):
    folder, windows = made
    log_p = load_fp32(folder / "model")(windows).logits.log_softmax(-1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / name, dtype=torch.bfloat16)
    with torch.no_grad():
        log_q = model(windows).logits.float().log_softmax(-1)
    simulated = (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()
    result = fp8q.evaluate(folder / name, text=folder / "text.txt", device="cpu")
    assert result.served_kl == pytest.approx(simulated, rel=0.2) and result.kl < 0.75 * simulated


@pytest.mark.parametrize(
    ("family", "dtype", "keeps_scales"),
    [("olmo2", torch.bfloat16, True), ("llama", torch.float16, False), ("nanochat", torch.bfloat16, False)],
)
def test_transformers_runs_fp4_with_its_input_scales_wherever_it_can(tmp_path, text, family, dtype, keeps_scales):
    config = transformers.AutoConfig.for_model(family, **FAMILIES["llama"] | {"num_hidden_layers": 1})
    source = publish(tmp_path / "model", transformers.AutoModelForCausalLM.from_config(config, dtype=dtype))
    quantize(source, tmp_path / "out", text, scheme="nvfp4-w4a4", max_tokens=64)
    model, loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert model(torch.arange(8)[None]).logits.isfinite().all()
    assert bool(loaded["unexpected_keys"]) != keeps_scales


@pytest.mark.parametrize(
    ("name", "tensor", "factor", "problem"),
    [
        ("nvfp4-w4a4", "q_proj.input_global_scale", 2, "qkv_proj have different input scales"),
        ("nvfp4-w4a4", "o_proj.input_global_scale", torch.inf, "o_proj.input_global_scale holds inf"),
        ("fp8-static", "o_proj.input_scale", None, "lacks model.layers.0.self_attn.o_proj.input_scale"),
        ("kv", "k_scale", 0, "k_scale holds 0"),
        ("kv", "v_scale", None, "lacks model.layers.0.self_attn.v_scale"),
    ],
)
def test_verify_and_inspect_find_a_bad_scale(made, tmp_path, name, tensor, factor, problem):
    folder, _ = made
    tensors = stored(folder / name)
    scale = tensors.pop(f"{ATTENTION}.{tensor}")
    changed = {} if factor is None else {f"{ATTENTION}.{tensor}": scale * factor}
    save_file(tensors | changed, tmp_path / "model.safetensors")
    shutil.copy(folder / name / "config.json", tmp_path)
    for result in (fp8q.verify(tmp_path, folder / "model"), fp8q.inspect(tmp_path)):
        assert any(problem in found for found in result.problems), result.problems


@pytest.mark.parametrize("scheme", ["nvfp4-w4a4", "fp8-static"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_idle_experts_share_their_layers_scale_and_zero_inputs_borrow_one(tmp_path, text, scheme, device):
    model = build("mixtral", num_local_experts=8)
    model.model.layers[0].input_layernorm.weight.data.zero_()
    source, output = publish(tmp_path / "model", model), tmp_path / "out"
    result = quantize(source, output, text, scheme=scheme, kv_cache="fp8", max_tokens=3, device=device)
    amaxes = {name.removesuffix("_scale").removesuffix("_global"): amax for name, amax in amaxes_in(output).items()}
    assert len(amaxes) == 2 * (6 + 8 * 3) and fp8q.verify(output).problems == []
    experts = "model.layers.1.block_sparse_moe.experts"
    ups, downs = ({amaxes[f"{experts}.{n}.{w}.input"] for n in range(8) for w in ws} for ws in (["w1", "w3"], ["w2"]))
    assert len(ups) == len(downs) == 1 and ups != downs
    for leaf in ("q_proj.input", "o_proj.input", "k", "v"):
        assert amaxes[f"{ATTENTION}.{leaf}"] == amaxes[f"model.layers.1.self_attn.{leaf}"]
    assert any("6 activation scales had to be taken from other modules" in notice for notice in result.notices)


def test_experts_that_are_multiplied_together_as_on_a_gpu_get_the_same_scales(tmp_path, text, monkeypatch):
    source = publish(tmp_path / "model", build("mixtral", num_hidden_layers=1))
    quantize(source, tmp_path / "eager", text, scheme="fp8-static")
    monkeypatch.setattr(
        preparation,
        "StreamedModel",
        lambda *arguments, **_: StreamedModel(*arguments, experts_implementation="grouped_mm"),
    )
    quantize(source, tmp_path / "grouped", text, scheme="fp8-static")
    assert amaxes_in(tmp_path / "grouped") == pytest.approx(amaxes_in(tmp_path / "eager"), rel=0.01)


@pytest.mark.parametrize("stop", ["in the last layer", "while writing"])
def test_a_resumed_run_has_the_same_scales(made, tmp_path, monkeypatch, stop):
    folder, _ = made
    finish = LayerStore.finish_layer

    def finish_and_stop(store, name, is_last=False):
        if not is_last or stop == "while writing":
            finish(store, name, is_last)
        if is_last:
            raise KeyboardInterrupt

    arguments = folder / "model", tmp_path / "out", folder / "text.txt"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LayerStore, "finish_layer", finish_and_stop)
        quantize(*arguments, scheme="nvfp4-w4a4")
    assert quantize(*arguments, scheme="nvfp4-w4a4").calibration.resumed_layers == 1 + (stop == "while writing")
    assert contents(tmp_path / "out")["model.safetensors"] == contents(folder / "nvfp4-w4a4")["model.safetensors"]


def test_an_fp8_release_gets_cache_scales_and_keeps_its_codes(language_model, tmp_path, text):
    fp8q.quantize(language_model, tmp_path / "fp8")
    result = quantize(tmp_path / "fp8", tmp_path / "out", text, kv_cache="fp8")
    assert result.kv_cache == fp8q.inspect(tmp_path / "out").kv_cache == "fp8"
    assert fp8q.inspect(tmp_path / "fp8").kv_cache is None
    before, after = stored(tmp_path / "fp8"), stored(tmp_path / "out")
    assert len(after) == len(before) + 4 and all(torch.equal(after[n].float(), before[n].float()) for n in before)
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["kv_cache_scheme"]


@pytest.mark.parametrize("family", ["minimax", "olmo_hybrid"])
def test_linear_attention_gets_no_cache_scales(tmp_path, text, family):
    kinds = {"layer_types": ["linear_attention", "full_attention"]}
    config = transformers.AutoConfig.for_model(family, **FAMILIES["llama"] | kinds)
    source = publish(tmp_path / "model", transformers.AutoModelForCausalLM.from_config(config))
    quantize(source, tmp_path / "out", text, kv_cache="fp8", max_tokens=16)
    assert set(amaxes_in(tmp_path / "out")) == {f"model.layers.1.self_attn.{of}_scale" for of in "kv"}
    assert fp8q.inspect(tmp_path / "out").problems == []


MLA = {f"{ATTENTION}.kv_a_proj_with_mqa.weight": (128, 256)}


@pytest.mark.parametrize(
    ("shapes", "config", "options", "message"),
    [
        (MLA, {}, {}, "MLA"),
        (layer(), {"num_kv_shared_layers": 2}, {}, "another layer's cache"),
        ({"model.layers.0.mixer.in_proj.weight": (256, 256)}, {}, {}, "no decoder-only attention"),
        (layer(), {"architectures": ["Lfm2MoeForCausalLM"]}, {}, "would not load the scales"),
        (layer(), {"architectures": ["Qwen2ForCausalLM"]}, {"engine": "sglang"}, "SGLang cannot load .* KV cache"),
        (layer(), {}, {"scheme": "fp8-block", "format": "fp8"}, "no place for the scales"),
        (layer(), {}, {"kv_cache": "int8"}, "takes fp8"),
        (layer(), {}, {"scales": "pow2"}, "--kv-cache implies --calibrate"),
    ],
)
def test_cache_scales_are_refused_where_they_would_not_work(tmp_path, shapes, config, options, message):
    with pytest.raises(fp8q.UsageError, match=message):
        plan(hollow(tmp_path / "model", shapes, **config), **{"kv_cache": "fp8"} | options)
