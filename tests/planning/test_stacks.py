"""Stacked experts: the layout that each engine gets, and the way back to the source's stacks."""

import json
import shlex

import pytest
import torch
from compressed_tensors.utils.match import match_name
from safetensors.torch import save_file

import fp8q
from fp8q._checkpoint.source import open_source
from fp8q._cli.commands import cli
from fp8q._formats.reading import read_model
from fp8q._planning.choices import parse_choices
from fp8q._planning.quantization import plan_quantization
from fp8q._text import format_size
from tests.formats.tiny import sqnr
from tests.models import CONFIG, stored
from tests.planning.headers import hollow, plan

EXPERTS, HIDDEN, WIDTH = 3, 256, 128  # the gate-and-up matrices are square, so their shape hides their orientation
LAYER = "model.layers.0"
USUAL, GRANITE = ("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight")

# The architecture, the model type, the experts' parent, the stacks' names, and whether they are [inputs, outputs].
FAMILIES = {
    "granite": ("GraniteMoeForCausalLM", "granitemoe", ".block_sparse_moe", GRANITE, False),
    "granite resaved": ("GraniteMoeForCausalLM", "granitemoe", ".block_sparse_moe", USUAL, False),
    "granite shared": ("GraniteMoeSharedForCausalLM", "granitemoeshared", ".block_sparse_moe", GRANITE, False),
    "granite hybrid": ("GraniteMoeHybridForCausalLM", "granitemoehybrid", ".block_sparse_moe", GRANITE, False),
    "qwen3-vl": ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", ".mlp", USUAL, True),
    "qwen3-vl resaved": ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", ".mlp", USUAL, False),
    "gemma4": ("Gemma4ForCausalLM", "gemma4_text", "", USUAL, False),
    "llama4": ("Llama4ForConditionalGeneration", "llama4", ".feed_forward", USUAL, True),
    "llama4 text": ("Llama4ForCausalLM", "llama4_text", ".feed_forward", USUAL, True),
    "gpt-oss": ("GptOssForCausalLM", "gpt_oss", ".mlp", USUAL, True),
}


def save_family(folder, family):
    """Returns the weight that each expert's projection has, as [outputs, inputs]."""
    architecture, model_type, parent, (gate_up, down), inputs_first = FAMILIES[family]
    torch.manual_seed(0)
    gates, ups = torch.randn(2, EXPERTS, WIDTH, HIDDEN).bfloat16()
    downs = torch.randn(EXPERTS, HIDDEN, WIDTH).bfloat16()
    stacks = {f"{LAYER}{parent}.{gate_up}": torch.cat([gates, ups], 1), f"{LAYER}{parent}.{down}": downs}
    tensors = {name: stack.mT.contiguous() if inputs_first else stack for name, stack in stacks.items()}
    tensors |= {f"{LAYER}.self_attn.{leaf}_proj.weight": torch.randn(HIDDEN, HIDDEN).bfloat16() for leaf in "qkvo"}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    config = CONFIG | {"architectures": [architecture], "model_type": model_type}
    if model_type == "llama4":
        config["text_config"] = {"model_type": "llama4_text"}
    (folder / "config.json").write_text(json.dumps(config))
    projections = {"gate_proj": gates, "up_proj": ups, "down_proj": downs}
    return {f"{LAYER}{parent}.experts.{e}.{leaf}": w[e] for leaf, w in projections.items() for e in range(EXPERTS)}


def quantize(source, name="out", **options):
    return fp8q.quantize(source, source.with_name(name), device="cpu", fsync=False, **options)


def stack_schemes(result):
    return {tensor.scheme for tensor in result.tensors if len(tensor.shape) == 3}


def assert_maps_back(source, output, least_db):
    originals, loaded = stored(source), fp8q.load(output)
    assert {name: t.shape for name, t in loaded.items()} == {name: t.shape for name, t in originals.items()}
    assert all(sqnr(originals[name], loaded[name]) > least_db for name in originals)
    assert fp8q.verify(output, device="cpu").problems == []
    restored = fp8q.dequantize(output, source.with_name("restored"), device="cpu", fsync=False)
    assert all(torch.equal(tensor, loaded[name]) for name, tensor in stored(restored.output).items())


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("granite hybrid", "gpt-oss")])
def test_each_expert_becomes_three_modules(tmp_path, family):
    expected = save_family(tmp_path / "model", family)
    result = quantize(tmp_path / "model", engine="vllm")
    tensors = stored(result.output)
    for module, weight in expected.items():
        assert sqnr(weight, tensors[f"{module}.weight"].float() * tensors[f"{module}.weight_scale"].float()) > 30
    assert "vLLM" in result.engines
    assert ("transformers" in result.engines) == family.startswith("llama4")
    assert_maps_back(tmp_path / "model", result.output, 30)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *(("granite", {"scheme": name}) for name in ("fp8-tensor", "fp8-block", "int8-row", "mxfp8", "mxfp4")),
        ("granite hybrid", {"scheme": "int4"}),
        ("qwen3-vl", {"scheme": "nvfp4"}),
        ("llama4", {"scheme": "fp8-block", "format": "fp8"}),
    ],
)
def test_other_schemes_are_split_too(tmp_path, family, options):
    modules = save_family(tmp_path / "model", family)
    result = quantize(tmp_path / "model", engine="vllm", **options)
    assert stack_schemes(result) == {options["scheme"]} and "transformers" not in result.engines
    assert modules.keys() <= {name.rpartition(".")[0] for name in stored(result.output)}
    assert_maps_back(tmp_path / "model", result.output, 17)


def test_the_hybrid_granite_keeps_its_stacks_whole_in_fp8_row(tmp_path):
    save_family(tmp_path / "model", "granite hybrid")
    result = quantize(tmp_path / "model", engine="sglang")
    scales = stored(result.output)[f"{LAYER}.block_sparse_moe.input_linear.weight_scale"]
    assert scales.shape == (EXPERTS, 2 * WIDTH, 1)
    assert result.engines == ["vLLM", "SGLang"] and any("vLLM 0.26 reads" in text for text in result.notices)
    assert_maps_back(tmp_path / "model", result.output, 30)


def test_the_plan_says_who_can_no_longer_load_it(tmp_path):
    save_family(tmp_path / "model", "granite")
    first = quantize(tmp_path / "model", engine="vllm")
    for result in (first, plan(tmp_path / "model", like=first.output)):
        notices = " ".join(result.notices)
        assert "transformers fails" in notices and "vLLM 0.35" in notices and "vLLM 0.26 fails" in notices


def test_a_size_that_kept_stacks_rule_out_points_to_the_engines(tmp_path):
    save_family(tmp_path / "model", "granite")
    with pytest.raises(fp8q.UsageError, match=r"too small.*--engine"):
        plan(tmp_path / "model", scheme="nvfp4", target_size="400kB")
    assert stack_schemes(plan(tmp_path / "model", scheme="nvfp4", target_size="400kB", engine="vllm")) == {"nvfp4"}

    save_family(tmp_path / "gpt-oss", "gpt-oss")  # its experts load only in a format that has no mixes
    with pytest.raises(fp8q.UsageError, match=r"too small.*-s mxfp4 --engine vllm alone gives"):
        plan(tmp_path / "gpt-oss", target_size="400kB", engine="vllm")


@pytest.mark.parametrize("engines", [[], ["transformers"], ["vllm", "transformers"]])
def test_stacks_stay_as_they_are_for_transformers(tmp_path, engines):
    save_family(tmp_path / "model", "granite")
    result = plan(tmp_path / "model", engine=engines)
    assert stack_schemes(result) == {None} and "transformers" in result.engines


def test_the_warning_gives_a_command_that_reaches_the_size_that_it_names(tmp_path):
    source = tmp_path / "my model"
    save_family(source, "granite")
    first = quantize(source, scheme="int8-row", skip=["*.o_proj"], rules={"*.q_proj": "fp8-row"})
    [warning] = [text for text in first.notices if "stacked experts stay" in text]
    words = shlex.split(warning.partition("of the source: fp8q ")[2])
    cli.main(words, standalone_mode=False)
    second = fp8q.inspect(words[-1])
    by_leaf = {tensor.name.split(".")[-2]: tensor.scheme for tensor in second.tensors}
    assert (by_leaf["o_proj"], by_leaf["q_proj"], by_leaf["gate_proj"]) == (None, "fp8-row", "int8-row")
    assert f"reaches {format_size((tmp_path / 'out-vllm/model.safetensors').stat().st_size)}," in warning


def test_a_scheme_that_the_engine_does_not_take_in_experts_is_refused(tmp_path):
    save_family(tmp_path / "model", "granite")
    with pytest.raises(fp8q.UsageError, match="SGLang cannot load routed experts as int8-row"):
        plan(tmp_path / "model", engine="sglang", scheme="int8-row")


def test_a_split_source_stays_split(tmp_path):
    save_family(tmp_path / "model", "qwen3-vl resaved")
    first = quantize(tmp_path / "model", scheme="fp8-block", engine="vllm")
    second = quantize(tmp_path / "out", "again", format="compressed-tensors")
    assert stack_schemes(second) == {"fp8-block"}
    before, after = fp8q.load(first.output), fp8q.load(second.output)
    assert all(torch.equal(before[name], after[name]) for name in before)


def test_another_tools_split_is_paired_with_the_sources_stacks(tmp_path):
    save_family(tmp_path / "model", "qwen3-vl resaved")
    quantize(tmp_path / "model", engine="vllm")
    config = json.loads((tmp_path / "out/config.json").read_text())
    for key in ("experts_split_from_stacks", "source_stacks"):
        del config["quantization_config"][key]
    (tmp_path / "out/config.json").write_text(json.dumps(config))
    (tmp_path / "out/fp8q-manifest.json").unlink()
    assert fp8q.verify(tmp_path / "out", source=tmp_path / "model", device="cpu").problems == []


def test_gemmas_unquantized_experts_are_listed_where_sglang_builds_them(tmp_path):
    save_family(tmp_path / "model", "gemma4")
    quantize(tmp_path / "model")
    ignored = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["ignore"]
    assert any(match_name(f"{LAYER}.moe.experts.0.gate_proj", entry) for entry in ignored)


def test_sglang_is_not_named_for_a_llama4_whose_class_skips_the_experts(tmp_path):
    save_family(tmp_path / "model", "llama4 text")
    assert plan(tmp_path / "model").engines == ["transformers", "vLLM"]


@pytest.mark.parametrize(("family", "fails", "loads"), [("llama4", "vllm", "sglang"), ("qwen3-vl", "sglang", "vllm")])
def test_some_loaders_cannot_mix_kept_stacks_with_split_ones(tmp_path, family, fails, loads):
    architecture, model_type, parent, (gate_up, down), _ = FAMILIES[family]
    sides = {gate_up: (EXPERTS, HIDDEN, 2 * WIDTH), down: (EXPERTS, WIDTH, HIDDEN)}
    shapes = {f"model.layers.{n}{parent}.{name}": shape for name, shape in sides.items() for n in (0, 1)}
    config = {"architectures": [architecture], "model_type": model_type}
    source = hollow(tmp_path / "model", shapes, text_config={"model_type": f"{model_type}_text"}, **config)
    assert stack_schemes(plan(source, engine=loads, skip=[f"{LAYER}.*"])) == {None, "fp8-row"}
    with pytest.raises(fp8q.UsageError, match="some layers' experts quantized and others not"):
        plan(source, engine=fails, skip=[f"{LAYER}.*"])


@pytest.mark.parametrize(("family", "served"), [("qwen3-vl", True), ("qwen3-vl resaved", False)])
def test_engines_read_kept_stacks_only_as_they_are_published(tmp_path, family, served):
    save_family(tmp_path / "model", family)
    assert plan(tmp_path / "model").engines == ["transformers", *(["vLLM", "SGLang"] * served)]


def test_a_command_with_another_scheme_drops_what_belonged_to_the_old_one(tmp_path):
    save_family(tmp_path / "model", "gpt-oss")
    [warning] = [text for text in plan(tmp_path / "model", scheme="int4", group_size=64).notices if "stacked" in text]
    assert warning.endswith(f"quantize {tmp_path}/model -s mxfp4 --engine vllm -o {tmp_path}/model-mxfp4-vllm")


def test_vllm_gets_the_hybrid_granites_fp4_input_scales_under_modelopts_names(tmp_path):
    save_family(tmp_path / "model", "granite hybrid")
    source = read_model(open_source(tmp_path / "model"))
    options = [{"scheme": "nvfp4-w4a4", "engine": engine} for engine in ("vllm", "sglang")]
    formats = [plan_quantization(source, parse_choices(each)).format.name for each in options]
    assert formats == ["modelopt", "compressed-tensors"]
