"""What fp8q writes, loaded by transformers."""

import json
import re

import pytest
import torch
import transformers

import fp8q
from fp8q._cli.main import main
from tests.formats.tiny import FAMILIES, assert_loads_exactly, outputs, quantize, reload, save_tiny, sqnr, warnings
from tests.models import llama, raw, save, stored

STACKS_KEPT = ("gpt_oss", "granitemoe", "qwen3_vl_moe")
DIALECT = [
    {"scheme": "fp8-block", "format": "fp8"},
    {"scheme": "fp8-block", "format": "fp8", "scales": "pow2"},
    {"scheme": "mxfp8", "format": "fp8"},
]
DENSE = [
    *({"scheme": name} for name in ("fp8-row", "fp8-tensor", "fp8-block", "int8-row", "mxfp8", "nvfp4", "mxfp4")),
    *({"scheme": name, "scales": "search"} for name in ("fp8-row", "int8-row", "nvfp4")),
    {"scheme": "fp8-block", "scales": "pow2"},
    {"scheme": "fp8-block", "rules": ["*.mlp.*=fp8-row"]},
    {"scheme": "nvfp4", "rules": ["*.0.self_attn.q_proj=fp8-row"]},
    {"rules": ["lm_head=int8-row"]},
    {"rules": ["lm_head=fp8-row"], "skip": ["*.1.mlp.*"]},
    *DIALECT,
]
ROUTED = [
    *({"scheme": name} for name in ("fp8-row", "fp8-tensor", "fp8-block", "mxfp4")),
    {"scheme": "int8-row", "rules": ["*.experts.*=fp8-row"]},
    {"skip": ["*.0.mlp.experts.*"]},
    *DIALECT[1:],
]


def label(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else None


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "gpt2"])
def test_every_family_reloads_with_no_flags(tmp_path, family):
    original = save_tiny(tmp_path / "model", family)
    result = quantize(tmp_path / "model")
    assert sqnr(outputs(original), outputs(reload(type(original), result.output))) > 18
    assert any("stacked experts stay" in text for text in warnings(result)) == (family in STACKS_KEPT)
    assert "transformers" in result.engines and not any("Unknown" in notice for notice in result.notices)
    assert fp8q.inspect(result.output).problems == []


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *(("llama", options) for options in DENSE),
        *(("qwen3_moe", options) for options in ROUTED),
        *(("qwen2", options) for options in (DENSE[0], DIALECT[0])),
        ("deepseek_v3", {"rules": ["*.shared_experts.*=int8-row"]}),
        ("deepseek_v3", {"scheme": "fp8-block"}),
        *(("t5", {"scheme": name}) for name in ("fp8-block", "int8-row", "mxfp8", "nvfp4")),
        ("falcon", {"scheme": "nvfp4"}),
        *((family, {"scheme": "int4", "scales": "search"}) for family in ("llama", "qwen3_moe")),
        ("llama", {"scheme": "int4", "group_size": 32, "rules": ["*.down_proj=fp8-row"]}),
        ("mamba", {"scheme": "mxfp4"}),
        ("gpt_neox", {"rules": ["embed_out=int8-row"]}),
        ("vit", {"skip": ["*.0.attention.attention.*"], "rules": ["*.1.intermediate.*=int8-row"]}),
        ("gemma3", {"rules": ["*vision_tower*mlp*=int8-row", "language_model*.0.mlp*=mxfp8"]}),
        ("qwen2_5_vl", {"scheme": "fp8-block", "skip": ["*layers.0.mlp.*"]}),
    ],
    ids=label,
)
def test_loaded_weights_are_exactly_fp8qs(tmp_path, family, options):
    original = save_tiny(tmp_path / "model", family)
    result = quantize(tmp_path / "model", **options)
    assert "transformers" in result.engines
    assert_loads_exactly(original, result.output)
    assert fp8q.verify(result.output, device="cpu").problems == []


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *(("llama4_text", {"scheme": name}) for name in ("fp8-row", "fp8-block", "nvfp4")),
        *(("qwen3_5_moe", {"scheme": name}) for name in ("fp8-row", "fp8-block")),
    ],
    ids=label,
)
def test_stacks_are_split_for_loaders_that_read_the_result(tmp_path, family, options):
    original = save_tiny(tmp_path / "model", family, stacked=True)
    result = quantize(tmp_path / "model", **options)
    assert not [text for text in warnings(result) if "--moe-backend" not in text]
    assert any(".experts.3.up_proj." in name for name in stored(result.output))
    assert sqnr(outputs(original), outputs(reload(type(original), result.output))) > 9
    source, restored = stored(tmp_path / "model"), fp8q.load(result.output)
    assert source.keys() == restored.keys()
    assert all(sqnr(source[name], restored[name]) > 18 for name in source if ".experts." in name)
    assert fp8q.verify(result.output, device="cpu").problems == []


def test_experts_that_came_one_by_one_are_not_stacked_on_the_way_back(tmp_path):
    save_tiny(tmp_path / "model", "qwen3_5_moe")
    assert fp8q.load(quantize(tmp_path / "model").output).keys() == stored(tmp_path / "model").keys()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"scheme": "int8-row"}),
        ("qwen3_moe", {"scheme": "nvfp4"}),
        ("qwen3_moe", {"scheme": "mxfp4", "skip": ["*.0.mlp.experts.*"]}),
        ("llama4_text", {"skip": ["*.0.feed_forward.experts.*"]}),
        ("falcon", DIALECT[0]),
    ],
    ids=label,
)
def test_what_transformers_would_misread_gets_a_warning(tmp_path, family, options):
    save_tiny(tmp_path / "model", family)
    result = quantize(tmp_path / "model", dry_run=True, **options)
    assert "transformers" not in result.engines
    assert any("transformers fails" in text for text in warnings(result))


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl", "gpt_neox", "whisper", "opt", "gpt_oss"])
def test_the_dialects_skip_list_is_right_for_the_gpu_path(tmp_path, family):
    """On a CPU transformers decodes whatever it finds, so the list is held against its rule for a GPU."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    original = save_tiny(tmp_path / "model", family)
    result = quantize(tmp_path / "model", scheme="mxfp8", format="fp8")
    skipped = json.loads((tmp_path / "output/config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    loaded = reload(type(original), result.output)
    for before, after in ((original, loaded), (original.base_model, loaded.base_model)):
        for name, module in before.named_modules():
            if isinstance(module, torch.nn.Linear) or name.endswith(".experts"):
                changed = not torch.equal(next(module.parameters()), next(after.get_submodule(name).parameters()))
                assert should_convert_module(name, skipped) == changed, name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_renamed_modules_store_the_same_scales_in_the_models_dtype(tmp_path, dtype):
    renamed, plain = (
        stored(quantize(save(tmp_path / kind / "model", llama(1, dtype=dtype), {"model_type": kind})).output)
        for kind in ("qwen2_5_vl", "qwen2")
    )
    name = "model.layers.0.mlp.up_proj.weight_scale"
    assert (renamed[name].dtype, plain[name].dtype) == (dtype, torch.float32)
    assert torch.equal(renamed[name].float(), plain[name])


def test_an_encoder_decoder_generates_straight_after_loading(tmp_path):
    original = save_tiny(tmp_path / "model", "t5")
    model = reload(type(original), quantize(tmp_path / "model").output)
    assert model.generate(torch.tensor([[5, 6, 7]]), min_new_tokens=2, max_new_tokens=2).shape == (1, 3)


def test_gpt2_is_refused_with_the_way_on(tmp_path):
    save_tiny(tmp_path / "model", "gpt2")
    with pytest.raises(fp8q.Error, match=r"Conv1D.*--format native"):
        quantize(tmp_path / "model")
    result = quantize(tmp_path / "model", format="native")
    name = "transformer.h.0.mlp.c_fc.weight"
    assert stored(result.output)[f"{name}_scale"].shape == (512, 1)  # one for each output
    assert sqnr(stored(tmp_path / "model")[name], fp8q.load(result.output)[name]) > 30


@pytest.mark.hub
def test_a_published_model_with_older_names(tmp_path):
    name, kind = "openai/whisper-tiny", transformers.WhisperForConditionalGeneration
    output = fp8q.quantize(name, tmp_path / "output", fsync=False, device="cpu").output
    assert sqnr(outputs(kind.from_pretrained(name)), outputs(reload(kind, output))) > 12


@pytest.mark.hub
def test_smollm2_answers(tmp_path):
    from huggingface_hub import snapshot_download

    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    result = fp8q.quantize(source, tmp_path / "output", fsync=False, device="cpu")
    assert sum(bool(tensor.scheme) for tensor in result.tensors) == 210 and result.sqnr_db >= 31.5
    before, after = stored(source), stored(result.output)
    assert all(raw(before[tensor.name]) == raw(after[tensor.name]) for tensor in result.tensors if not tensor.scheme)
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.output)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    model = reload(transformers.LlamaForCausalLM, result.output)
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=7, do_sample=False)[0])


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_the_printed_line_loads_the_model(tmp_path, capsys, family):
    original = save_tiny(tmp_path / "model", family)
    for command, source, output in (("quantize", "model", "coded"), ("dequantize", "coded", "plain")):
        assert main([command, str(tmp_path / source), "-o", str(tmp_path / output), "--no-fsync"]) == 0
        model = eval(re.search(r"transformers\.\w+\..*", capsys.readouterr().out)[0])
        assert type(model) is type(original) and sqnr(outputs(original), outputs(model)) > 18
