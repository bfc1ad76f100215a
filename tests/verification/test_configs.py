"""Configs that disagree with the tensors, in checkpoints with no manifest."""

import shutil
from functools import partial

import pytest
import torch

import fp8q
from tests.models import llama, save
from tests.verification.editing import MANIFEST, disown, edit_json, edit_tensors

ATTENTION = "model.layers.0.self_attn"
KEYS = f"{ATTENTION}.k_proj.weight"
STATIC = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
OUTPUTS = {
    "rows": {},
    "blocks": {"scheme": "fp8-block", "format": "fp8"},
    "nvfp4": {"scheme": "nvfp4"},
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    save(folder / "model", llama())
    for name, options in OUTPUTS.items():
        fp8q.quantize(folder / "model", folder / name, fsync=False, **options)
    return folder


@pytest.fixture
def verify(made, tmp_path):
    """Verify a copy of an output, after updating its config at three levels and then its tensors."""

    def run(name, top=(), declared=(), group=(), tensors=lambda tensors: None):
        def update(config):
            config.update(top)
            config["quantization_config"].update(declared)
            for each in config["quantization_config"].get("config_groups", {}).values():
                each.update(group)

        output = shutil.copytree(made / name, tmp_path / "out", dirs_exist_ok=True)
        disown(output)
        edit_json(output / "config.json", update)
        edit_tensors(output, "lm_head.weight", tensors)
        return fp8q.verify(output, made / "model")

    return run


def add_input_scales(tensors, leaf="input_scale", changed=()):
    modules = {name.rpartition(".")[0] for name in tensors if "weight_scale" in name}
    tensors.update({f"{module}.{leaf}": torch.tensor([0.5]) for module in modules})
    tensors.update(changed)


def add_cache_scales(tensors):
    tensors.update({f"model.layers.{n}.self_attn.{x}_scale": torch.ones(1) for n in range(2) for x in "kv"})


@pytest.mark.parametrize(
    ("name", "change", "leaf"),
    [
        ("rows", {"group": {"input_activations": STATIC}}, "input_scale"),
        ("blocks", {"declared": {"activation_scheme": "static"}}, "input_scale"),
        (
            "nvfp4",
            {"group": {"input_activations": {"strategy": "tensor_group", "dynamic": "local"}}},
            "input_global_scale",
        ),
    ],
)
def test_activation_scales_must_be_there_and_positive(verify, name, change, leaf):
    scale = f"{ATTENTION}.o_proj.{leaf}"
    assert verify(name, **change, tensors=lambda t: add_input_scales(t, leaf)).problems == []
    [problem] = verify(name, **change, tensors=lambda t: (add_input_scales(t, leaf), t.pop(scale))).problems
    assert problem.endswith(f"lacks {scale}")
    for value in (0.0, -1.0, torch.nan, torch.inf):
        add = partial(add_input_scales, leaf=leaf, changed={scale: torch.tensor([value])})
        [problem] = verify(name, **change, tensors=add).problems
        assert problem.startswith(f"{scale} holds {value:g}")


def test_cache_scales_must_be_there_and_positive(verify):
    declared, scale = {"kv_cache_scheme": STATIC}, f"{ATTENTION}.v_scale"
    assert verify("rows", declared=declared, tensors=add_cache_scales).problems == []
    assert "k_scale" in verify("rows", declared=declared).problems[0]
    [problem] = verify("rows", declared=declared, tensors=lambda t: (add_cache_scales(t), t.pop(scale))).problems
    assert problem.endswith(f"lacks {scale}")
    [problem] = verify("rows", declared=declared, tensors=lambda t: (add_cache_scales(t), t[scale].zero_())).problems
    assert problem.startswith(f"{scale} holds 0")


def test_declared_scales_are_no_weights_even_beside_a_manifest(verify, made, tmp_path):
    declared, group = {"kv_cache_scheme": STATIC}, {"input_activations": STATIC}
    verify("rows", declared=declared, group=group, tensors=lambda t: (add_cache_scales(t), add_input_scales(t)))
    shutil.copy(made / "rows" / MANIFEST, tmp_path / "out")
    assert fp8q.load(tmp_path / "out").keys() == llama().keys()


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("rows", {"group": {"format": "dense"}}, "format dense to weights that are stored as fp8-row"),
        ("rows", {"group": {"format": None}, "declared": {"format": "dense"}}, "format dense to the whole model"),
        ("rows", {"group": {"format": "nvfp4-pack-quantized"}}, "format nvfp4-pack-quantized"),
        ("nvfp4", {"group": {"format": "float-quantized"}}, "stored as nvfp4"),
        ("rows", {"group": {"weights": STATIC | {"strategy": "channel", "dynamic": True}}}, "are dynamic"),
        ("rows", {"declared": {"quantization_status": "frozen"}}, "quantization_status"),
        ("blocks", {"declared": {"ignored_layers": ["model.layers.0.mlp"]}}, "covers 3 quantized modules"),
        ("blocks", {"declared": {"modules_to_not_convert": ["down_proj"]}}, "covers 2 quantized modules"),
        ("blocks", {"declared": {"modules_to_not_convert": [r"model.layers.\d.mlp"]}}, "covers 6 quantized modules"),
        ("blocks", {"declared": {"scale_fmt": "ue8m0"}}, "powers of two"),
        ("rows", {"top": {"num_hidden_layers": 1}}, "num_hidden_layers is 1, not 2"),
        ("rows", {"top": {"num_attention_heads": 2}}, "num_attention_heads is 2, not 4"),
        ("rows", {"top": {"intermediate_size": 512}}, "intermediate_size is 512, not 384"),
        ("rows", {"top": {"model_type": "gemma"}}, 'model_type is "gemma", not "llama"'),
        ("rows", {"top": {"tie_word_embeddings": True}}, "tie_word_embeddings is true, not false"),
    ],
)
def test_a_config_that_would_mislead_a_loader_is_a_problem(verify, name, change, expected):
    [problem] = verify(name, **change).problems
    assert expected in problem


def test_what_another_tool_rewrites_passes(verify):
    top = {"transformers_version": "9", "dtype": "bfloat16", "head_dim": 64, "use_cache": False}
    result = verify("rows", top=top, declared={"format": "naive-quantized"}, group={"format": None})
    assert (result.problems, result.notices) == ([], [])
    assert verify("blocks", declared={"ignored_layers": ["mlp.gate", "model.layers.0.mlp.gate"]}).ok


def test_another_change_to_the_config_is_a_notice(verify):
    result = verify("rows", top={"architectures": ["LlamaModel"], "num_key_value_heads": None})
    assert result.ok and "architectures" in result.notices[0] and "num_key_value_heads is missing" in result.notices[0]


def test_a_fused_set_must_share_its_global_scale(verify):
    def halve(tensors):
        tensors[f"{KEYS}_global_scale"] /= 2
        tensors[f"{KEYS}_scale"] = (tensors[f"{KEYS}_scale"].float() / 2).to(torch.float8_e4m3fn)

    [problem] = verify("nvfp4", tensors=halve).problems
    assert f"{ATTENTION}.qkv_proj have different global scales" in problem


def test_a_frozen_checkpoint_is_read_and_its_status_reported(verify, made, tmp_path):
    verify("rows", declared={"quantization_status": "frozen"})
    assert torch.equal(fp8q.load(tmp_path / "out")[KEYS], fp8q.load(made / "rows")[KEYS])
    [problem] = fp8q.inspect(tmp_path / "out").problems
    assert "transformers" in problem


def test_weights_that_were_not_checked_are_named(verify, made, tmp_path):
    (tmp_path / "out").mkdir()
    shutil.copy(made / "nvfp4/model.safetensors", tmp_path / "out/consolidated.safetensors")
    assert "consolidated.safetensors" in verify("rows").notices[0]


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("command", [fp8q.inspect, fp8q.quantize, fp8q.load])
def test_one_file_of_a_quantized_folder_leads_to_the_folder(made, command, name):
    with pytest.raises(fp8q.CheckpointError, match=f"Pass the folder, {made / name}: its config.json describes"):
        command(made / name / "model.safetensors")


@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp8"])
def test_fp8qs_own_powers_of_two_pass_even_for_zeros(tmp_path, scheme):
    tensors = llama(1)
    tensors[KEYS][:, :128] = 0
    output = fp8q.quantize(save(tmp_path / "model", tensors), scheme=scheme, format="fp8", scales="pow2").output
    assert fp8q.verify(output).problems == []
