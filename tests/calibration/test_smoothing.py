"""Smoothing, on tiny models with a few huge channels. transformers' own forward pass is the judge."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fp8q
from fp8q._calibration import smoothing
from fp8q._calibration.folds import FoldFinder
from fp8q._checkpoint.checkpoint import open_folder, read_checkpoint
from fp8q._executor.executor import Executor
from fp8q._executor.smoothing import _rectangles
from fp8q._formats.reading import read_model
from fp8q._output.manifest_reading import read_manifest
from fp8q._verification.comparison import Comparison
from tests.calibration.interrupting import interrupted_at_the_last_layer
from tests.language_models import FAMILIES, build, load_fp32, publish, write_text
from tests.models import contents

GROUPED = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
ATTENTION, MLP = {"input_layernorm", "v_proj"}, {"post_attention_layernorm", "up_proj"}
NORM = "model.layers.0.input_layernorm.weight"


def with_outliers(family, dtype=torch.bfloat16, **changes):
    """Every fifth channel of each norm and linear is eight times as large, and the weights that read them smaller."""
    torch.manual_seed(0)
    if family in FAMILIES:
        model = build(family, **changes)
    else:
        config = transformers.AutoConfig.for_model(family, **FAMILIES["llama"] | changes)
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.requires_grad_(False).named_parameters():
        if ".layers." in name or ".h." in name:
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
                parameter[::5] *= 8 if name.endswith("weight") else 1
            else:
                parameter[..., ::5] /= 8
    return model.to(dtype)


def quantize(source, output, **options):
    write_text(text := output.with_name("text.txt"), 257)
    return fp8q.quantize(source, output, **{"scheme": "int8-row", "text": text, "device": "cpu"} | options)


def manifest(folder):
    return json.loads((folder / "fp8q-manifest.json").read_text())


def makers(folder):
    return {next(iter(fold["divided"])).split(".")[-2] for fold in manifest(folder).get("smoothing", [])}


def logits(folder):
    return load_fp32(folder)(torch.arange(2, 66).view(2, 32)).logits


def fold_by_hand(source, folds, folder):
    """The source with a manifest's folds applied, as docs/smoothing.md describes them."""
    tensors = {name: value.float() for name, value in load_file(source / "model.safetensors").items()}
    for fold in folds:
        powers = torch.tensor([2.0 ** (int(digit) - 3) for digit in fold["exponents"]])
        for name, axis in fold["divided"].items():
            tensors[name].movedim(axis, -1)[..., -len(powers) :] /= powers
        for name, axis in fold["multiplied"].items():
            repeats = tensors[name].shape[axis] // len(powers)
            tensors[name].movedim(axis, -1).mul_(powers.view(-1, fold["head_size"]).repeat(1, repeats).flatten())
    shutil.copytree(source, folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def assert_computes_the_same(source, output):
    by_hand = fold_by_hand(source, manifest(output).get("smoothing", []), output.with_name("by-hand"))
    exact = logits(source)
    assert torch.equal(logits(output.with_name("by-hand")), exact)
    fp8q.dequantize(output, dense := output.with_name("dense"), dtype="float32")
    kept = {entry["name"] for entry in manifest(output)["tensors"] if not entry["scheme"]}
    for name, value in load_file(dense / "model.safetensors").items():
        assert (value - by_hand[name]).norm() <= (1e-5 if name in kept else 0.12) * value.norm(), name
    assert fp8q.verify(output).problems == []


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("smoothing") / "model", with_outliers("llama", **GROUPED))


@pytest.fixture(scope="module")
def smoothed(source):
    quantize(source, source.with_name("smoothed"))
    return source.with_name("smoothed")


@pytest.mark.parametrize(
    ("family", "changes", "options", "expected"),
    [
        (
            "llama",
            GROUPED | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "dtype": torch.float16},
            {"skip": ["*.0.mlp.gate_proj", "*.0.mlp.up_proj", "*.1.self_attn.[qkv]_proj"]},
            ATTENTION | MLP,
        ),
        ("mixtral", {}, {}, ATTENTION | {"post_attention_layernorm"}),  # the router is kept, and rescaled
        ("gpt_oss", {}, {"format": "native"}, ATTENTION | {"post_attention_layernorm"}),
        ("gpt2", {}, {"format": "native"}, {"ln_1", "c_attn", "ln_2"}),
        ("phi3", GROUPED, {}, {"input_layernorm", "qkv_proj", "post_attention_layernorm", "gate_up_proj"}),
        ("gemma2", {}, {}, {"v_proj", "up_proj"}),  # its norms apply 1 + w
        ("olmo", {"clip_qkv": 50.0}, {}, {"up_proj"}),  # it clips its values, though not on this text
        ("opt", {"do_layer_norm_before": False, "ffn_dim": 96}, {}, {"v_proj", "fc1"}),  # its norms feed the residual
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_only_folds_that_change_no_logit_are_made(tmp_path, family, changes, options, expected, device):
    source = publish(tmp_path / "model", with_outliers(family, **changes))
    quantize(source, tmp_path / "out", device=device, **options)
    assert makers(tmp_path / "out") == expected
    assert_computes_the_same(source, tmp_path / "out")


def test_the_served_model_gains(source, smoothed, tmp_path, monkeypatch):
    monkeypatch.setattr(smoothing, "_SCHEMES", set())
    quantize(source, tmp_path / "out")
    write_text(text := tmp_path / "other.txt", 256, seed=1)
    folders = tmp_path / "out", shutil.copytree(smoothed, tmp_path / "copy")  # eval leaves its figures in the folder
    rough, smooth = (fp8q.evaluate(folder, source, text=text, device="cpu") for folder in folders)
    assert smooth.served_kl < rough.served_kl / 3
    assert not any("may not be the model" in notice for notice in smooth.notices)


def test_a_weight_only_scheme_is_left_alone(source, tmp_path, monkeypatch):
    monkeypatch.delattr(smoothing.Smoother, "folds")
    assert quantize(source, tmp_path / "out", scheme="nvfp4").calibration.smoothed_inputs == 0
    assert "smoothing" not in manifest(tmp_path / "out")


def test_the_whole_model_catches_what_a_layer_does_not_show(tmp_path, monkeypatch):
    source = publish(tmp_path / "model", with_outliers("gemma2"))
    keeps_output = FoldFinder._keeps_output

    def overlook_a_norm(finder, layer, call, fold, expected):
        return "input_layernorm" in next(iter(fold.divided)) or keeps_output(finder, layer, call, fold, expected)

    monkeypatch.setattr(FoldFinder, "_keeps_output", overlook_a_norm)
    result = quantize(source, tmp_path / "out")
    assert makers(tmp_path / "out") == {"v_proj", "up_proj"}
    assert any("10 linears were not smoothed" in line for line in result.notices)


def test_a_model_that_cannot_be_smoothed_gets_a_notice(source, tmp_path, monkeypatch):
    monkeypatch.setattr(smoothing.Smoother, "_result", lambda *_: torch.zeros(1))
    result = quantize(source, tmp_path / "out")
    assert result.calibration.smoothed_inputs == 0 and any("were not smoothed" in line for line in result.notices)


def test_an_input_that_an_unused_weight_may_read_is_left_alone(source, tmp_path):
    shutil.copytree(source, tmp_path / "model")
    unused = {"model.layers.1.self_attn.indexer.wk.weight": torch.ones(16, 128, dtype=torch.bfloat16)}
    save_file(load_file(source / "model.safetensors") | unused, tmp_path / "model/model.safetensors")
    quantize(tmp_path / "model", tmp_path / "out")
    rescaled = [entry["name"] for entry in manifest(tmp_path / "out")["tensors"] if entry["method"] == "smooth"]
    assert rescaled and all(".layers.0." in name for name in rescaled)


def test_an_input_is_left_alone_unless_every_reader_can_be_rescaled(tmp_path, monkeypatch):
    model = with_outliers("llama", num_hidden_layers=1)
    model.model.layers[0].self_attn.q_proj.weight.zero_()  # so no trial shows whether the keys are right
    monkeypatch.setattr(FoldFinder, "_is_rescalable", lambda finder, name: "k_proj" not in name)
    quantize(publish(tmp_path / "model", model), tmp_path / "out")
    assert makers(tmp_path / "out") == MLP | {"v_proj"}


def test_idle_experts_and_experts_in_parts_are_rescaled_too(tmp_path):
    source = publish(tmp_path / "model", with_outliers("mixtral", num_local_experts=24, num_hidden_layers=1))
    options = {"max_tokens": 16, "sequence_length": 16, "rules": ["*.experts.*=int8-row"]}
    quantize(source, tmp_path / "out", max_memory="2MB", **options)
    methods = {entry["method"] for entry in manifest(tmp_path / "out")["tensors"] if ".w1." in entry["name"]}
    assert methods == {"gptq", "round"} and "post_attention_layernorm" in makers(tmp_path / "out")
    assert_computes_the_same(source, tmp_path / "out")


def test_a_resumed_run_keeps_its_folds(source, smoothed, monkeypatch):
    output = source.with_name("resumed")
    with interrupted_at_the_last_layer():
        quantize(source, output)
    monkeypatch.delattr(smoothing.Smoother, "folds")
    assert quantize(source, output).calibration.resumed_layers == 1
    assert contents(output) == contents(smoothed)


@pytest.mark.parametrize("name", [NORM, "model.layers.0.mlp.up_proj.weight_scale"])
def test_verify_finds_a_doubled_value_without_the_checksums(source, smoothed, tmp_path, name):
    shutil.copytree(smoothed, damaged := tmp_path / "out")
    tensors = load_file(smoothed / "model.safetensors")
    tensors[name][3] *= 2
    save_file(tensors, damaged / "model.safetensors")
    models = (read_model(read_checkpoint(open_folder(folder))) for folder in (source, damaged))
    comparison = Comparison(*models, read_manifest(open_folder(smoothed)))
    comparison.measure(Executor("cpu"), lambda size: None)
    [problem], _ = comparison.judge(None, set())
    assert problem.startswith(name.removesuffix("_scale"))


@pytest.mark.parametrize("damage", [{"exponents": "3x"}, {"head_size": 0}, {"divided": {NORM: -2}}, {"exponents": ""}])
def test_a_damaged_record_is_refused(source, smoothed, tmp_path, damage):
    shutil.copytree(smoothed, tmp_path / "out")
    document = manifest(smoothed)
    document["smoothing"][0] |= damage
    (tmp_path / "out/fp8q-manifest.json").write_text(json.dumps(document))
    with pytest.raises(fp8q.CheckpointError, match="record of smoothing"):
        fp8q.verify(tmp_path / "out", source)


def test_without_its_manifest_verify_fits_the_factors(source, smoothed, tmp_path):
    shutil.copytree(smoothed, tmp_path / "out", ignore=shutil.ignore_patterns("fp8q-manifest.json"))
    result = fp8q.verify(tmp_path / "out", source)
    assert result.problems == [] and any("by design" in notice for notice in result.notices)


def test_input_scales_fit_the_smoothed_inputs(source, tmp_path):
    quantize(source, output := tmp_path / "out", scheme="nvfp4-w4a4", sequence_length=64, max_tokens=64)
    fold_by_hand(source, manifest(output)["smoothing"], tmp_path / "by-hand")
    tokens, amaxes = write_text(tmp_path / "text.txt", 257)[None, :64], []
    for folder in (source, tmp_path / "by-hand"):
        model = load_fp32(folder).model
        amaxes.append(model.layers[0].input_layernorm(model.embed_tokens(tokens)).abs().max().item())
    stored = load_file(output / "model.safetensors")["model.layers.0.self_attn.q_proj.input_global_scale"]
    assert 448 * 6 / stored.item() == pytest.approx(amaxes[1]) and amaxes[1] < amaxes[0] / 3
    assert fp8q.verify(output).problems == []


def test_a_change_of_format_can_be_compared_with_either_source(source, smoothed, tmp_path):
    fp8q.quantize(smoothed, tmp_path / "native", format="native", device="cpu")
    before, after = fp8q.load(smoothed), fp8q.load(tmp_path / "native")
    assert all(torch.equal(before[name], after[name]) for name in before)
    assert fp8q.verify(tmp_path / "native").problems == []
    assert fp8q.verify(tmp_path / "native", source).problems == []


def test_any_run_of_values_is_cut_into_rectangles():
    matrix = torch.arange(20).view(4, 5)
    for start, stop in torch.combinations(torch.arange(21)).tolist():
        parts = [matrix[list(rows), columns].flatten() for rows, columns in _rectangles(start, stop, 5)]
        assert torch.cat(parts).tolist() == list(range(start, stop)) and len(parts) <= 3
