"""Which engines a plan names, and what `--engine` and `--strict` change."""

import json
import re
from pathlib import Path

import pytest
import torch
from compressed_tensors.utils.match import match_name
from safetensors.torch import load_file, save_file

import fp8q
from fp8q._cli import summaries
from fp8q._formats.registry import FORMATS
from fp8q._planning.engines.support import SUPPORT, SWEPT
from fp8q._planning.engines.tables import engine_table
from tests.models import CONFIG, noise
from tests.planning.headers import hollow, layer, plan, schemes

SQUARE = (128, 128)
THREE = ["transformers", "vLLM", "SGLang"]


def linears(parent, *leaves, shape=SQUARE):
    return {f"{parent}.{leaf}.weight": shape for leaf in leaves}


def experts(number=0, parent="mlp", leaves=("gate_proj", "up_proj", "down_proj")):
    names = (f"{expert}.{leaf}" for expert in range(2) for leaf in leaves)
    return linears(f"model.layers.{number}.{parent}.experts", *names)


def mla(number=0):
    parent = f"model.layers.{number}.self_attn"
    ragged = linears(parent, "kv_a_proj_with_mqa", shape=(192, 128))
    return linears(parent, "q_a_proj", "q_b_proj", "kv_b_proj", "o_proj") | ragged


def model(folder, shapes, architecture, model_type, **config):
    return hollow(folder, shapes, architectures=[architecture], model_type=model_type, **config)


def deepseek(folder, shapes=()):
    return model(folder, mla() | experts() | dict(shapes), "DeepseekV3ForCausalLM", "deepseek_v3")


def declared(source, **options):
    """The `quantization_config` that a run writes."""
    output = source.with_name(f"{source.name}-out")
    fp8q.quantize(source, output, device="cpu", fsync=False, overwrite=True, **options)
    return json.loads((output / "config.json").read_text())["quantization_config"]


def listed_in(entries, module):
    return any(match_name(module, entry) for entry in entries)


@pytest.mark.parametrize(
    ("architecture", "model_type", "engines"),
    [
        ("LlamaForCausalLM", "llama", [*THREE, "TensorRT-LLM"]),
        ("GraniteForCausalLM", "granite", THREE),
        ("T5ForConditionalGeneration", "t5", ["transformers"]),
        ("BloomForCausalLM", "bloom", ["transformers", "vLLM"]),
        ("XverseForCausalLM", "xverse", ["SGLang"]),
        ("NewForCausalLM", "new", []),
    ],
)
def test_an_engine_is_named_only_if_it_has_the_architecture(tmp_path, architecture, model_type, engines):
    source = model(tmp_path, layer(), architecture, model_type)
    result = plan(source)
    assert result.engines == engines
    if "vLLM" not in engines:
        assert any(re.search(f"vLLM.* not known to load {architecture}", notice) for notice in result.notices)
        with pytest.raises(fp8q.UsageError, match=f"--engine vllm: .*{architecture}"):
            plan(source, engine="vllm")


def test_transformers_is_not_named_for_a_4_bit_mix_that_it_would_read_while_packed(tmp_path):
    source = hollow(tmp_path / "model", layer(), model_type="falcon")
    assert "transformers" in plan(source, scheme="nvfp4").engines
    assert "transformers" not in plan(source, scheme="nvfp4", rules=["*.down_proj=fp8-row"]).engines


def test_transformers_loads_a_model_that_brings_its_own_code(tmp_path):
    source = model(tmp_path, layer(), "NewForCausalLM", "new", auto_map={"AutoModelForCausalLM": "new.NewForCausalLM"})
    assert plan(source).engines == ["transformers"]


@pytest.mark.parametrize(
    ("architecture", "model_type", "usual", "dense"),
    [
        ("DeepseekV4ForCausalLM", "deepseek_v4", "layers.0.attn.wq_b", "layers.0.attn.compressor.wkv"),
        (
            "Qwen4ExpForConditionalGeneration",
            "qwen4_exp",
            "model.language_model.layers.0.self_attn.o_proj",
            "model.language_model.layers.0.mlp_hyper_connection.input_mix_weight_up",
        ),
    ],
)
def test_a_linear_that_every_engine_builds_dense_stays_dense(tmp_path, architecture, model_type, usual, dense):
    shapes = {f"{name}.weight": SQUARE for name in (usual, dense, dense.replace("wkv", "wgate"))}
    source = model(tmp_path, shapes, architecture, model_type)
    result = plan(source, strict=True)
    assert [tensor.name for tensor in result.tensors if tensor.scheme] == [f"{usual}.weight"]
    assert {"vLLM", "SGLang"} <= set(result.engines)
    assert not {"vLLM", "SGLang"} & set(plan(source, rules={dense: "fp8-row"}).engines)


def test_a_model_with_nothing_else_to_quantize_is_written_for_transformers(tmp_path):
    shapes = linears("model.llm.layers.0.attn", "wq_du", "wk_dv", "wv_dv", "wr_du", "wo_ud")
    source = model(tmp_path, shapes, "Inkling2ForConditionalGeneration", "inkling2")
    assert plan(source).engines == ["transformers"]
    with pytest.raises(fp8q.UsageError, match="no scales in vLLM"):
        plan(source, engine="vllm")


def test_a_linear_that_one_engine_builds_dense_is_kept_only_for_that_engine(tmp_path):
    source = model(tmp_path, layer(), "OlmoForCausalLM", "olmo")
    usual = plan(source)
    assert set(schemes(usual).values()) == {"fp8-row"} and usual.engines == ["transformers", "vLLM"]
    assert any("SGLang cannot" in notice and "--engine sglang" in notice for notice in usual.notices)
    suited = plan(source, engine=["sglang", "vLLM"])
    assert {name for name, scheme in schemes(suited).items() if scheme} == {"down_proj", "gate_proj", "up_proj"}
    assert suited.engines == THREE


@pytest.mark.parametrize(
    ("architecture", "parent", "others"),
    [
        ("KimiLinearForCausalLM", "self_attn", ["f_a_proj"]),
        ("BailingMoeV3ForCausalLM", "attention", []),
        ("Glm5NextForCausalLM", "self_attn", ["f_a_proj", "g_a_proj"]),
    ],
)
def test_a_small_member_keeps_its_whole_set_dense(tmp_path, architecture, parent, others):
    members = ["q_proj", "k_proj", "v_proj", *others]
    shapes = linears(f"model.layers.0.{parent}", *members, "o_proj")
    shapes |= linears(f"model.layers.0.{parent}", "b_proj", shape=(32, 128))
    result = plan(model(tmp_path, shapes, architecture, "new"))
    assert schemes(result) == dict.fromkeys([*members, "b_proj"]) | {"o_proj": "fp8-row"}
    assert "vLLM" in result.engines


@pytest.mark.parametrize(
    ("architecture", "joined", "apart"),
    [
        ("OlmoHybridForCausalLM", ["linear_attn.q_proj", "linear_attn.k_proj", "linear_attn.g_proj"], "linear_attn.a"),
        ("ExaoneForCausalLM", ["mlp.c_fc_0", "mlp.c_fc_1"], "mlp.c_proj"),
        ("InklingForCausalLM", ["attn.wq_du", "attn.wk_dv", "attn.wv_dv", "attn.wr_du"], "attn.wo_ud"),
    ],
)
def test_an_architectures_own_set_shares_one_global_scale(tmp_path, architecture, joined, apart):
    (source := tmp_path / "model").mkdir()
    names = [f"model.layers.0.{name}" for name in (*joined, apart)]
    tensors = {f"{name}.weight": noise(*SQUARE) * (number + 1) for number, name in enumerate(names)}
    save_file(tensors, source / "model.safetensors")
    (source / "config.json").write_text(json.dumps(CONFIG | {"architectures": [architecture]}))
    fp8q.quantize(source, tmp_path / "out", scheme="nvfp4", device="cpu")
    written = load_file(tmp_path / "out" / "model.safetensors")
    *shared, own = (written[f"{name}.weight_global_scale"].item() for name in names)
    amaxes = [tensor.float().abs().max().item() for tensor in tensors.values()]
    assert shared == [pytest.approx(2688 / amaxes[-2])] * len(joined) and own == pytest.approx(2688 / amaxes[-1])
    assert fp8q.verify(tmp_path / "out", device="cpu").ok


def test_a_member_of_a_set_in_one_kind_of_layer_stands_alone_in_another(tmp_path):
    shapes = linears("model.layers.0.linear_attn", "q_proj", "k_proj", "v_proj", "g_proj")
    shapes |= linears("model.layers.1.self_attn", "q_proj", "k_proj", "v_proj", "g_proj")
    result = plan(model(tmp_path, shapes, "OlmoHybridForCausalLM", "olmo_hybrid"), skip="*.g_proj")
    quantized = [tensor.name for tensor in result.tensors if tensor.scheme]
    assert sorted(quantized) == sorted(linears("model.layers.1.self_attn", "q_proj", "k_proj", "v_proj"))


@pytest.mark.parametrize("format", ["compressed-tensors", "fp8"])
def test_a_dense_draft_layer_is_listed_under_sglangs_name(tmp_path, format):
    shapes = experts(0) | experts(1) | linears("model.layers.1.self_attn", "q_proj", "k_proj", "v_proj", "o_proj")
    config = {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    source = model(tmp_path / "glm", shapes, "Glm4MoeForCausalLM", "glm4_moe", **config)
    written = declared(source, scheme="fp8-block", format=format)
    ignored = written.get("ignore") or written["ignored_layers"]
    for module in ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.experts", "mlp.experts.0.up_proj"):
        assert f"model.decoder.{module}" in ignored
    assert not listed_in(ignored, "model.layers.0.mlp.experts.0.up_proj")


def test_skipped_experts_are_listed_under_the_names_that_engines_ask_for(tmp_path):
    shapes = {name: shape for n in (0, 1) for name, shape in experts(n, "block_sparse_moe", ("w1", "w2", "w3")).items()}
    source = model(tmp_path / "mixtral", shapes, "MixtralForCausalLM", "mixtral")
    ignored = declared(source, skip="*.layers.1.*")["ignore"]
    for projection in ("gate_proj", "up_proj", "down_proj"):
        assert listed_in(ignored, f"model.layers.1.block_sparse_moe.experts.0.{projection}")
        assert not listed_in(ignored, f"model.layers.0.block_sparse_moe.experts.0.{projection}")


def test_a_second_scheme_targets_every_engines_name_for_a_set(tmp_path):
    groups = declared(deepseek(tmp_path / "deepseek"), scheme="fp8-block", format="compressed-tensors")["config_groups"]
    for name in ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"):
        assert f"model.layers.0.self_attn.{name}" in groups["group_1"]["targets"]


def test_a_skipped_module_is_listed_as_an_engine_renames_it(tmp_path):
    shapes = linears("model.layers.0.mamba", "in_proj", "out_proj")
    source = model(tmp_path / "granite", shapes, "GraniteMoeHybridForCausalLM", "granitemoehybrid")
    ignored = declared(source, skip="*.in_proj")["ignore"]
    assert listed_in(ignored, "model.layers.0.mixer.in_proj")
    assert not listed_in(ignored, "model.layers.0.mixer.out_proj")


def test_a_towers_fused_name_does_not_cover_the_language_model(tmp_path):
    shapes = linears("vision_tower.layers.0.self_attn", "q_proj", "k_proj", "v_proj")
    shapes |= linears("language_model.model.layers.0.attention", "wqkv")
    ignored = declared(model(tmp_path / "llava", shapes, "LlavaForConditionalGeneration", "llava"))["ignore"]
    assert listed_in(ignored, "vision_tower.layers.0.self_attn.qkv_proj")
    assert not listed_in(ignored, "language_model.model.layers.0.self_attn.qkv_proj")


def test_a_linear_built_without_a_name_cannot_be_skipped(tmp_path):
    source = model(tmp_path, linears("model.layers.0.mlp", "fc1", "fc2"), "PhiForCausalLM", "phi")
    assert "SGLang" in plan(source).engines
    assert plan(source, skip="*.fc1").engines == ["transformers", "vLLM"]


@pytest.mark.parametrize(
    ("architecture", "model_type", "loads"),
    [
        ("Qwen3MoeForCausalLM", "qwen3_moe", False),
        ("MixtralForCausalLM", "mixtral", False),
        ("DeepseekV3ForCausalLM", "deepseek_v3", True),
    ],
)
def test_sglang_reads_mxfp4_experts_only_in_some_architectures(tmp_path, architecture, model_type, loads):
    assert ("SGLang" in plan(model(tmp_path, experts(), architecture, model_type), scheme="mxfp4").engines) == loads


@pytest.mark.parametrize(
    ("scheme", "moved"),
    [
        ("nvfp4", {"kv_b_proj", "q_a_proj", "kv_a_proj_with_mqa"}),
        ("mxfp4", {"kv_b_proj"}),
        ("fp8-tensor", {"q_a_proj", "kv_a_proj_with_mqa"}),
    ],
)
def test_sglangs_latent_attention_falls_back_only_on_request(tmp_path, scheme, moved):
    source = deepseek(tmp_path)
    usual = plan(source, scheme=scheme)
    assert set(schemes(usual).values()) == {scheme} and "SGLang" not in usual.engines and "vLLM" in usual.engines
    suited = plan(source, scheme=scheme, engine="sglang")
    assert {name for name, used in schemes(suited).items() if used == "fp8-row"} == moved
    assert "SGLang" in suited.engines
    with pytest.raises(fp8q.UsageError, match=r"SGLang cannot load.*--strict"):
        plan(source, scheme=scheme, engine="sglang", strict=True)


def test_sglangs_int4_needs_whole_tiles_and_unmixed_experts(tmp_path):
    source = hollow(tmp_path / "narrow", layer(576, 1536, 192))
    assert plan(source, scheme="int4").engines == ["transformers", "vLLM"]
    suited = schemes(plan(source, scheme="int4", engine="sglang"))
    assert (suited["q_proj"], suited["o_proj"], suited["up_proj"]) == ("fp8-row", "fp8-row", "int4")
    source = deepseek(tmp_path / "deepseek")
    assert plan(source, scheme="int4").engines == THREE
    assert "SGLang" not in plan(source, scheme="int4", rules=["*.o_proj=fp8-row"]).engines


def test_notices_about_how_experts_run(tmp_path):
    source = deepseek(tmp_path, linears("model.layers.0.mlp.shared_experts", "gate_proj", "up_proj", "down_proj"))
    assert plan(source).notices == []
    [notice] = plan(source, rules=["*.shared_experts.*=fp8-tensor"]).notices
    assert "--disable-shared-experts-fusion" in notice
    assert any("experts weight-only" in notice for notice in plan(source, scheme="fp8-tensor").notices)


@pytest.mark.parametrize(
    ("architecture", "format", "engines"),
    [
        ("Qwen3ForCausalLM", "compressed-tensors", THREE),
        ("Qwen3ForCausalLM", "fp8", ["transformers"]),
        ("BloomForCausalLM", "compressed-tensors", ["transformers"]),
    ],
)
def test_a_quantized_head(tmp_path, architecture, format, engines):
    source = model(tmp_path, layer() | {"lm_head.weight": SQUARE}, architecture, "qwen3")
    assert plan(source, scheme="fp8-block", format=format, rules=["lm_head=fp8-block"]).engines == engines


def test_a_quantized_head_is_targeted_under_any_prefix(tmp_path):
    source = hollow(tmp_path / "model", layer() | {"lm_head.weight": SQUARE})
    targets = declared(source, rules=["lm_head=fp8-row"])["config_groups"]["group_0"]["targets"]
    assert listed_in(targets, "language_model.lm_head")


@pytest.mark.parametrize("module", ["model.embed_tokens", "model.layers.0.mlp.gate", "model.wte"])
def test_no_engine_is_named_once_a_rule_quantizes_what_is_no_linear(tmp_path, module):
    source = hollow(tmp_path, layer() | {f"{module}.weight": SQUARE})
    result = plan(source, rules={module: "fp8-row"})
    assert result.engines == [] and "no engine" in "".join(summaries.conversion(result))
    with pytest.raises(fp8q.UsageError, match=module):
        plan(source, rules={module: "fp8-row"}, engine="transformers")


def test_an_eagle3_draft_is_quantized_for_the_serving_engines(tmp_path):
    shapes = linears("midlayer.mlp", "gate_proj", "up_proj", "down_proj") | {"fc.weight": (128, 384)}
    result = plan(model(tmp_path, shapes, "LlamaForCausalLMEagle3", "llama"))
    assert schemes(result) == dict.fromkeys(("gate_proj", "up_proj", "down_proj"), "fp8-row") | {"fc": None}
    assert result.engines == ["vLLM", "SGLang"]


def test_mistrals_own_names_load_nowhere(tmp_path):
    result = plan(model(tmp_path, linears("layers.0.attention", "wq", "wk", "wv"), "MistralForCausalLM", "mistral"))
    assert result.engines == [] and any("consolidated" in notice for notice in result.notices)


@pytest.mark.parametrize(
    ("scheme", "engine", "format"),
    [("mxfp8", "sglang", "fp8"), ("mxfp8", "vllm", "compressed-tensors"), (None, "ComfyUI", "comfyui")],
)
def test_an_engine_picks_the_format(tmp_path, scheme, engine, format):
    assert plan(model(tmp_path, layer(), "Qwen3ForCausalLM", "qwen3"), scheme=scheme, engine=engine).format == format


def test_an_engine_picks_the_format_whose_fallback_it_reads(tmp_path):
    result = plan(hollow(tmp_path, layer(keys=192)), scheme="fp8-block", engine="tensorrt-llm")
    assert (result.format, schemes(result)["k_proj"]) == ("fp8", None) and "TensorRT-LLM" in result.engines


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "ollama"}, "no engine 'ollama'.*tensorrt-llm"),
        ({"engine": ["vllm", "sglang"], "scheme": "mxfp8"}, "SGLang cannot load mxfp8"),
        ({"engine": ["vllm", "comfyui"]}, "vLLM cannot load the comfyui format"),
        ({"engine": "vllm", "format": "native"}, "vLLM cannot load the native format"),
        ({"engine": "transformers", "scheme": "nvfp4"}, "routed experts as nvfp4"),
        ({"engine": "tensorrt-llm"}, "routed experts as fp8-row.*-s fp8-block with --format fp8"),
    ],
)
def test_an_engine_that_would_not_load_the_output_stops_the_run(tmp_path, options, message):
    source = model(tmp_path / "model", layer() | experts(), "Qwen3MoeForCausalLM", "qwen3_moe")
    with pytest.raises(fp8q.UsageError, match=message):
        fp8q.quantize(source, tmp_path / "out", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_gpu_that_a_required_engine_needs_is_named(tmp_path):
    notices = plan(hollow(tmp_path, layer()), scheme="int8-row", engine=["vllm", "sglang"]).notices
    assert [re.search(r"(\w+) needs .* (\d\.\d)", notice).groups() for notice in notices] == [
        ("vLLM", "7.5"),
        ("SGLang", "8.0"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "fp8-block"}, "use fp8-row instead"),
        ({"scheme": "fp8-block", "format": "fp8"}, "stay unquantized"),
        ({"scheme": "int4"}, "Groups of 64"),
        ({"rules": ["*.mlp.*=int8-row"]}, "may not be linear"),
        ({"rules": ["*.q_proj=int8-row"], "skip": "*.k_proj"}, "changed to match"),
    ],
)
def test_strict_turns_a_notice_into_an_error(tmp_path, options, message):
    source = hollow(tmp_path, layer(256, 192) | {"model.layers.0.mlp.gate.weight": SQUARE})
    assert any(message in notice for notice in plan(source, **options).notices)
    with pytest.raises(fp8q.UsageError, match=f"{message}.*--strict"):
        plan(source, strict=True, **options)
    assert plan(source, strict=True, skip="*.k_proj", rules=["*.down_proj=int8-row"]).engines == THREE


def test_a_rule_that_would_quantize_nothing_is_an_error(tmp_path):
    stacks = {"gate_up_proj": (2, 128, 256), "down_proj": (2, 128, 128)}
    shapes = layer() | {f"model.layers.0.mlp.experts.{name}": shape for name, shape in stacks.items()}
    source = model(tmp_path / "oss", shapes, "GptOssForCausalLM", "gpt_oss")
    with pytest.raises(fp8q.UsageError, match=r"'\*experts\*' would quantize nothing.*stacked"):
        plan(source, rules=["*experts*=mxfp4"])
    assert any("overrides --rule '*.mlp.*'" in notice for notice in plan(source, rules=["*.mlp.*=mxfp4"]).notices)
    with pytest.raises(fp8q.UsageError, match=r"would quantize nothing.*128×128"):
        plan(deepseek(tmp_path / "deepseek"), format="fp8", rules=["*kv_a_proj_with_mqa=fp8-block"])


def test_inspect_judges_by_the_same_tables(tmp_path):
    source = model(tmp_path / "olmo", layer(), "OlmoForCausalLM", "olmo")
    for engine, engines in (((), ["transformers", "vLLM"]), ("sglang", THREE)):
        declared(source, engine=engine)
        assert fp8q.inspect(tmp_path / "olmo-out").engines == engines


@pytest.mark.parametrize(
    "names",
    [
        ["x_embedder", "single_transformer_blocks.0.proj_mlp"],
        ["pos_embed.proj", "transformer_blocks.0.attn.to_q"],
        ["down_blocks.1.attentions.0.proj_in"],
    ],
)
def test_comfyui_is_not_named_for_diffusers_names(tmp_path, names):
    source = hollow(tmp_path, {f"{name}.weight": SQUARE for name in names})
    (source / "config.json").write_text('{"_class_name": "Model"}')
    assert not any("ComfyUI" in notice for notice in plan(source).notices)
    result = plan(source, format="comfyui")
    assert result.engines == [] and any("diffusers' names" in notice for notice in result.notices)


def test_comfyui_finds_the_widths_that_tell_it_the_architecture(tmp_path):
    shapes = {f"input_blocks.4.1.transformer_blocks.{number}.attn2.to_k.weight": SQUARE for number in (0, 1)}
    source = hollow(tmp_path, shapes)
    assert [tensor.scheme for tensor in plan(source, format="comfyui", scheme="nvfp4").tensors] == [None, "nvfp4"]
    assert [tensor.scheme for tensor in plan(source, format="comfyui").tensors] == ["fp8-tensor"] * 2


@pytest.mark.parametrize(
    ("module", "folder"),
    [("double_blocks.0.img_mlp.0", "diffusion_models"), ("encoder.block.0.layer.1.wi", "text_encoders")],
)
def test_the_summary_for_comfyui(tmp_path, module, folder):
    source = hollow(tmp_path / "model", {f"{module}.weight": SQUARE})
    summary = "\n".join(summaries.conversion(fp8q.quantize(source, tmp_path / "out", format="comfyui", device="cpu")))
    assert f"ComfyUI/models/{folder}/" in summary and "weight-only" in summary and "parallel" not in summary


def test_an_embedding_model_runs_when_its_forward_is_called_directly(tmp_path):
    """sentence-transformers does that, and so skips the hook that would decode the weights."""
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, vocab_size=9)
    (original := BertModel(config).eval()).save_pretrained(tmp_path / "bert")
    fp8q.quantize(tmp_path / "bert", tmp_path / "out", device="cpu")
    ids = torch.arange(8)[None]
    got = BertModel.from_pretrained(tmp_path / "out").forward(ids).last_hidden_state
    assert torch.cosine_similarity(got, original(ids).last_hidden_state, dim=-1).min() > 0.99


def test_the_tables_cover_every_scheme_that_is_written():
    rows = {(row.format, row.scheme): row for row in SUPPORT}
    for format in FORMATS.values():
        assert format.name == "native" or all((format.name, scheme) in rows for scheme in format.schemes)
    for engine in SWEPT:
        schemes = FORMATS["compressed-tensors"].schemes
        served = {scheme for scheme in schemes if engine in rows["compressed-tensors", scheme].linears}
        assert set(engine_table(engine).floors) == served


def test_the_manual_gives_what_the_tables_hold():
    page = (Path(__file__).parents[2] / "docs" / "engines.md").read_text()
    for row in (row for row in SUPPORT if row.scheme in FORMATS[row.format].schemes):
        cells = [f"`{row.format}`", f"`{row.scheme}`"]
        cells.append(", ".join(engine + "†" * (engine not in row.experts) for engine in row.linears))
        if row.format == "compressed-tensors":
            cells += [str(floor / 10) for engine in SWEPT if (floor := engine_table(engine).floors.get(row.scheme))]
        assert f"| {' | '.join(cells)} |" in page
    assert all(f"| {engine} | {engine_table(engine).version} |" in page for engine in SWEPT)
