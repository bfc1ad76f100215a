import copy
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fp8q
from fp8q._cli.main import main
from tests.language_models import FAMILIES, build, load_fp32, publish, write_text
from tests.models import contents, run, stored

LLAMA = FAMILIES["llama"] | {"model_type": "llama"}
VOXTRAL_TOWER = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
AUDIO_TOWER = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
THINKER = {
    "text_config": FAMILIES["llama"] | {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [4, 6, 6]}},
    "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64},
    "audio_config": AUDIO_TOWER | {"output_dim": 64},
    "vision_start_token_id": 200,
}


def calibrated(source, text, **options):
    result = fp8q.calibrate(source, text.with_name("importance.safetensors"), text=text, **{"device": "cpu"} | options)
    return result, load_file(result.output)


def inputs_of(model, modules, tokens):
    """What each module is called with, by plain hooks, over the windows that fp8q makes."""
    calls = {name: [] for name in modules}
    for name in modules:
        model.get_submodule(name).register_forward_pre_hook(lambda _, inputs, name=name: calls[name].append(inputs))
    for window in tokens[:-1].split(64):
        model(window[None])
    return {
        name: [torch.cat([x.flatten(0, -2) for x in xs]) for xs in zip(*calls[name], strict=True)] for name in calls
    }


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_values_are_the_mean_squares_of_the_inputs(tmp_path, family):
    source, tokens = publish(tmp_path / "model", build(family)), write_text(tmp_path / "text.txt", 150)
    result, means = calibrated(source, tmp_path / "text.txt")
    names = [name for name, tensor in stored(source).items() if tensor.ndim == 2 and name.count(".") > 3]
    inputs = inputs_of(load_fp32(source), [name.removesuffix(".weight") for name in names], tokens)
    assert (result.tokens, result.uncovered, len(names)) == (149, [], {"llama": 14, "gpt2": 8}[family])
    for name in names:
        torch.testing.assert_close(means[name], inputs[name.removesuffix(".weight")][0].square().mean(0))


def test_each_expert_is_measured_on_its_own_tokens_under_its_name_on_disk(tmp_path):
    source, tokens = publish(tmp_path / "model", build("mixtral")), write_text(tmp_path / "text.txt", 150)
    _, means = calibrated(source, tmp_path / "text.txt")
    [(hidden, chosen, _)] = inputs_of(load_fp32(source), ["model.layers.1.mlp.experts"], tokens).values()
    weights = stored(source)
    for expert in range(4):
        w1, w2, w3 = (f"model.layers.1.block_sparse_moe.experts.{expert}.w{n}.weight" for n in (1, 2, 3))
        x = hidden[chosen[:, 0] == expert]
        inner = torch.nn.functional.silu(x @ weights[w1].float().T) * (x @ weights[w3].float().T)
        for name, expected in ((w1, x), (w3, x), (w2, inner)):
            torch.testing.assert_close(means[name], expected.square().mean(0))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_file_covers_everything_that_is_quantized(tmp_path, text, family):
    source = publish(tmp_path / "model", build(family))
    result, _ = calibrated(source, text)
    conversion = fp8q.quantize(source, format="native", importance=result.output, dry_run=True)
    assert {tensor.name for tensor in conversion.tensors if tensor.scheme} <= set(result.covered)
    assert not result.uncovered and not any("importance" in notice for notice in conversion.notices)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_an_expert_that_no_token_reaches_stays_uncovered(tmp_path, text, family):
    source = publish(tmp_path / "model", build(family))
    result, means = calibrated(source, text, max_tokens=1)
    reached = sum(mean.any(-1).sum() for name, mean in means.items() if ".experts." in name)
    assert reached == 2 * (3 if family == "mixtral" else 2)  # one expert's matrices in each of two layers
    assert result.uncovered and all(".experts." in name for name in result.uncovered)
    assert "No token reached" in result.notices[-1]
    assert "plain search" in fp8q.quantize(source, format="native", importance=result.output, dry_run=True).notices[-1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("max_memory", [None, "500kB", "1kB"])
def test_device_and_memory_change_nothing(tmp_path, text, device, max_memory):
    source = publish(tmp_path / "model", build("mixtral").float())
    _, expected = calibrated(source, text)
    result, means = calibrated(source, text, device=device, max_memory=max_memory)
    assert result.device.startswith(device)
    assert any("cannot be divided" in notice for notice in result.notices) == (max_memory == "1kB")
    torch.testing.assert_close(means, expected, rtol=1e-3, atol=1e-6)


def test_the_same_text_saved_another_way_gives_the_same_bytes(language_model, text):
    expected = Path(calibrated(language_model, text)[0].output).read_bytes()
    text.write_bytes(text.read_text(encoding="utf-8").replace("\n", "\r\n").encode("utf-16"))
    assert Path(calibrated(language_model, text)[0].output).read_bytes() == expected


def test_command_line(language_model, text, capsys, monkeypatch):
    monkeypatch.setattr("fp8q._commands.feedback._LINE_SECONDS", 0)
    command = ["calibrate", str(language_model), "--text", str(text), "-o", str(text.with_name("i.safetensors"))]
    assert main([*command, "--json", "--max-tokens", "70"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["tokens"] == 70 and "Calibrating" in printed.err
    assert main([*command, "--quiet"]) == 0  # and it replaces its earlier file
    assert capsys.readouterr() == ("", "")
    assert main(command) == 0
    assert "--importance" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("model/model.safetensors", "not an importance file"),
        ("link.safetensors", "not an importance file"),
        ("text.txt", "not an importance file"),
        ("model/importance.safetensors", "take it for weights"),
        ("model", "folder"),
        ("absent/importance.safetensors", "does not exist"),
    ],
)
def test_nothing_else_is_overwritten(tmp_path, language_model, text, output, message):
    source = shutil.copytree(language_model, tmp_path / "model")
    (tmp_path / "link.safetensors").symlink_to(source / "model.safetensors")
    before = contents(tmp_path)
    with pytest.raises(fp8q.OutputError, match=message):
        fp8q.calibrate(source, tmp_path / output, text=text)
    assert contents(tmp_path) == before


def test_a_failed_run_leaves_the_earlier_file(tmp_path, language_model, text):
    source = shutil.copytree(language_model, tmp_path / "model")
    calibrated(source, text)
    weights = stored(source)
    weights["model.layers.0.input_layernorm.weight"][0] = torch.nan
    save_file(weights, tmp_path / "broken")
    (tmp_path / "broken").replace(source / "model.safetensors")
    before = contents(tmp_path)
    with pytest.raises(fp8q.CheckpointError, match="NaN or Inf"):
        calibrated(source, text)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": None}, "cannot run it as a language model"),
        ({"model_type": "vit", "architectures": ["ViTModel"]}, "ViTModel is not a causal language model"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "not a causal language model"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "never runs a model's own code"),
        ({"num_hidden_layers": 3}, r"needs model\.layers\.2"),
        ({"intermediate_size": 32}, "of another shape"),
        ({"vocab_size": 50}, "knows only 50 tokens"),
        ({"hidden_size": "wide"}, "rejects its config.json .*hidden_size.*wide"),
        ({"hidden_act": "SILU"}, "unknown name 'SILU'"),
    ],
)
def test_a_model_that_cannot_run_is_refused(tmp_path, language_model, text, changes, message):
    edit_config(source := shutil.copytree(language_model, tmp_path / "model"), **changes)
    with pytest.raises(fp8q.CheckpointError, match=message):
        calibrated(source, text)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_missing_tokenizer_is_named(tmp_path, text, family):
    build(family).save_pretrained(tmp_path / "model")
    with pytest.raises(fp8q.CheckpointError, match="no tokenizer"):
        calibrated(tmp_path / "model", text)


def test_a_tokenizer_that_loads_but_cannot_encode_is_named(tmp_path, language_model, text):
    source = shutil.copytree(language_model, tmp_path / "model")
    (source / "tokenizer_config.json").write_text('{"model_max_length": "n/a"}')
    with pytest.raises(fp8q.CheckpointError, match="no tokenizer"):
        calibrated(source, text)


def test_a_models_own_code_and_pickles_are_left_alone(tmp_path, language_model, text):
    source = shutil.copytree(language_model, tmp_path / "model")
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (source / "pytorch_model.bin").write_bytes(b"not a pickle")
    auto_map = {"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M", "AutoTokenizer": ["own.T", "own.T"]}
    edit_config(source, auto_map=auto_map, attn_implementation="own/kernel")
    assert calibrated(source, text)[0].covered and not (tmp_path / "ran").exists()
    edit_config(source, transformers_weights="pytorch_model.bin")
    with pytest.raises(fp8q.CheckpointError, match="not among the folder's safetensors files"):
        calibrated(source, text)


@pytest.mark.parametrize("module", ["greenlet", "transformers.modeling_utils"])
def test_the_missing_extra_is_named(language_model, text, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(fp8q.UsageError, match=r"fp8q\[eval\]"):
        calibrated(language_model, text)
    with pytest.raises(fp8q.UsageError, match=r"fp8q\[eval\]"):
        fp8q.evaluate(language_model, language_model, text=text)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("VoxtralForConditionalGeneration", {"text_config": LLAMA, "audio_config": VOXTRAL_TOWER}),
        ("Qwen2AudioForConditionalGeneration", {"text_config": LLAMA, "audio_config": AUDIO_TOWER}),
        ("Qwen2_5OmniForConditionalGeneration", {"thinker_config": THINKER, "enable_audio_output": False}),
    ],
)
def test_a_language_model_behind_an_audio_encoder_runs(tmp_path, text, name, config):
    model_class = getattr(transformers, name)
    source = publish(tmp_path / "model", model_class(model_class.config_class(**copy.deepcopy(config))))
    result, means = calibrated(source, text)
    assert sum(".layers." in name for name in means) == 14 and not result.uncovered


def test_more_text_is_not_advised_for_weights_that_text_never_reaches(tmp_path, text):
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_global_layers": 1}
    config = transformers.MllamaConfig(
        text_config=FAMILIES["llama"] | {"cross_attention_layers": [1]}, vision_config=tower | {"attention_heads": 2}
    )
    result, _ = calibrated(publish(tmp_path / "model", transformers.MllamaForConditionalGeneration(config)), text)
    assert len(result.uncovered) == 7 and all(".layers.1." in name for name in result.uncovered)
    assert "does not use on text alone" in result.notices[-1] and "longer" not in " ".join(result.notices)


@pytest.mark.parametrize("options", [{"max_tokens": 0}, {"device": "cuda:99"}, {"max_memory": "much"}, {"tokens": 5}])
def test_bad_options_are_refused(language_model, text, options):
    with pytest.raises((fp8q.UsageError, fp8q.DeviceError)):
        calibrated(language_model, text, **options)


def test_a_quiet_process_leaves_stderr_empty(language_model, text):
    done = run("calibrate", language_model, "--text", text, "-o", text.with_name("out.safetensors"), "--quiet")
    assert (done.returncode, done.stderr) == (0, "")
