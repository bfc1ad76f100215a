"""`quantize --calibrate` on tiny models, with transformers' own forward pass as the judge."""

import json
import re
import shutil

import pytest
import torch
import transformers

import fp8q
from fp8q._calibration import rounding, statistics
from fp8q._calibration.residual import fit_multipliers
from tests.calibration.interrupting import interrupted_at_the_last_layer
from tests.language_models import build, load_fp32, publish, write_text
from tests.models import contents, raw, save, stored

TOKENS = 1024
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def text(tmp_path):
    write_text(tmp_path / "text.txt", TOKENS + 1)
    return tmp_path / "text.txt"


def quantize(source, output, **options):
    return fp8q.quantize(source, output, **{"scheme": "nvfp4", "device": "cpu"} | options)


def logit_error(source, output):
    """The squared error on a text that calibration has not seen, relative to the logits."""
    fp8q.dequantize(output, dense := output.with_name(f"{output.name}-dense"), dtype="float32")
    tokens = write_text(output.with_name("other.txt"), 512, seed=1).view(-1, 64)
    exact, rounded = (load_fp32(folder)(tokens).logits for folder in (source, dense))
    return ((exact - rounded).square().sum() / exact.square().sum()).item()


def methods(folder):
    manifest = json.loads((folder / "fp8q-manifest.json").read_text())
    return {entry["name"]: entry["method"] for entry in manifest["tensors"] if entry["scheme"]}


def count_solves(monkeypatch):
    shapes, solve = [], rounding.round_with_feedback
    monkeypatch.setattr(rounding, "round_with_feedback", lambda w, *rest: shapes.append(w.shape) or solve(w, *rest))
    return shapes


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"scheme": "int4", "rules": ["*.o_proj=mxfp4", "*.1.mlp.down_proj=int8-row", "lm_head=fp8-row"]}),
        ("llama", {"scheme": "fp8-block", "format": "native"}),
        ("mixtral", {"scheme": "int4"}),
        ("gpt_oss", {"format": "native"}),
        ("llama4_text", {}),
        ("gpt2", {"format": "native"}),
    ],
    ids=str,
)
@on_each_device
def test_calibration_beats_the_search_and_verifies(tmp_path, text, family, options, device):
    every_expert = {"num_experts_per_tok": 4} if family in ("mixtral", "gpt_oss") else {}  # so no choice can flip
    source = publish(tmp_path / "model", build(family, **every_expert))
    quantize(source, tmp_path / "plain", scales="search", **options)
    quantize(source, tmp_path / "calibrated", text=text, device=device, **options)
    assert set(methods(tmp_path / "calibrated").values()) == {"gptq"}
    layouts = [{n: (t.dtype, t.shape) for n, t in stored(tmp_path / name).items()} for name in ("plain", "calibrated")]
    assert layouts[0] == layouts[1]
    assert logit_error(source, tmp_path / "calibrated") < 0.9 * logit_error(source, tmp_path / "plain")
    assert fp8q.verify(tmp_path / "calibrated").problems == []


@pytest.mark.parametrize("scheme", ["nvfp4", "int4", "fp8-row", "int8-row"])
def test_transformers_loads_a_calibrated_output(tmp_path, language_model, text, scheme):
    quantize(language_model, tmp_path / "out", scheme=scheme, text=text)
    tokens = write_text(tmp_path / "other.txt", 128, seed=1).view(-1, 64)
    fp8q.dequantize(tmp_path / "out", tmp_path / "dense", dtype="float32")
    expected = load_fp32(tmp_path / "dense")(tokens).logits
    logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(tokens).logits
    assert (logits - expected).norm() < 0.1 * expected.norm()  # it runs in bf16, and rounds 8-bit schemes' inputs


def test_a_fused_set_has_the_global_scale_of_a_plain_run(language_model, tmp_path, text):
    quantize(language_model, tmp_path / "plain")
    quantize(language_model, tmp_path / "calibrated", text=text)
    plain, calibrated = (stored(tmp_path / name) for name in ("plain", "calibrated"))
    names = [name for name in plain if name.endswith("global_scale")]
    assert len(names) == 14 and all(raw(plain[name]) == raw(calibrated[name]) for name in names)


@pytest.mark.parametrize("damaged", [False, True])
@on_each_device
def test_a_run_resumes_after_the_last_finished_layer(tmp_path, monkeypatch, damaged, device):
    source = publish(tmp_path / "model", build(num_hidden_layers=3))
    options = {"max_tokens": 256, "sequence_length": 16, "device": device}
    whole = quantize(source, tmp_path / "whole", **options)
    with interrupted_at_the_last_layer():
        quantize(source, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    if damaged:
        [codes] = tmp_path.glob(".out*/layers/layer-1")
        codes.write_bytes(codes.read_bytes()[:-1] + b"?")
    solves = count_solves(monkeypatch)
    resumed = quantize(source, tmp_path / "out", **options)
    assert (resumed.calibration.resumed_layers, len(solves)) == ((1, 8) if damaged else (2, 4))
    assert resumed.calibration.text_digest == whole.calibration.text_digest
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert not list(tmp_path.glob(".out*"))


def test_another_text_starts_afresh_and_the_manifest_tells_them_apart(language_model, tmp_path, text, monkeypatch):
    first = quantize(language_model, tmp_path / "out", text=text, dry_run=True).calibration
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fp8q._writing.writer.Writer.write", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        quantize(language_model, tmp_path / "out", text=text)
    write_text(text, TOKENS + 1, seed=5)
    second = quantize(language_model, tmp_path / "out", text=text).calibration
    assert second.resumed_layers == 0 and second.text_digest != first.text_digest
    recorded = json.loads((tmp_path / "out/fp8q-manifest.json").read_text())["calibration"]
    assert (recorded["method"], recorded["seed"], recorded["text_digest"]) == ("gptq", 0, second.text_digest)


def test_experts_are_taken_in_parts_within_the_memory_allowed(tmp_path, text, monkeypatch):
    source = publish(tmp_path / "model", build("mixtral", num_local_experts=16, num_experts_per_tok=16))
    options = {"text": text, "max_tokens": 256, "sequence_length": 32}
    quantize(source, tmp_path / "whole", **options)
    solves = count_solves(monkeypatch)
    result = quantize(source, tmp_path / "parts", max_memory="3MB", **options)
    assert result.calibration.memory_bytes <= 3e6 and max(shape[0] for shape in solves) < 16
    assert set(methods(tmp_path / "parts").values()) == {"gptq"}
    assert logit_error(source, tmp_path / "parts") == pytest.approx(logit_error(source, tmp_path / "whole"), rel=0.2)


def test_memory_does_not_grow_with_depth_and_too_little_is_refused(tmp_path, text):
    sources = [publish(tmp_path / f"{depth}", build(num_hidden_layers=depth)) for depth in (2, 6)]
    assert len({quantize(s, None, text=text, dry_run=True).calibration.memory_bytes for s in sources}) == 1
    with pytest.raises(fp8q.UsageError, match=r"1,024 tokens takes at least .* or lower --max-tokens") as refusal:
        quantize(sources[0], None, text=text, max_memory="2MB")
    [advised] = re.findall(r"--max-memory (\d+MB)", str(refusal.value))
    assert quantize(sources[0], None, text=text, max_memory=advised, dry_run=True).calibration.tokens == TOKENS
    with pytest.raises(fp8q.UsageError, match=r"Pass --max-memory \d+MB or more\.$"):  # no text is short enough
        quantize(sources[0], None, text=text, max_memory="1MB")
    with pytest.raises(fp8q.UsageError, match=r"must be in memory.* Pass --text"):
        quantize(sources[0], None, max_tokens=64, max_memory="10MB")


def test_a_large_vocabulary_costs_only_the_reading_of_its_embedding(tmp_path, text):
    source = publish(tmp_path / "model", build(vocab_size=50_000))  # 6.4 MB of embedding, and 13 MB of logits a window
    assert quantize(source, None, text=text, max_memory="15MB", dry_run=True).calibration.memory_bytes <= 15e6


def test_idle_experts_and_zero_inputs_get_the_plain_search(tmp_path, text):
    model = build("mixtral", num_local_experts=16)
    model.model.layers[0].input_layernorm.weight.data.zero_()
    model.model.layers[1].input_layernorm.weight.data[:32] = 0
    result = quantize(publish(tmp_path / "model", model), tmp_path / "out", text=text, max_tokens=3)
    made = methods(tmp_path / "out")
    assert [made[f"model.layers.{n}.self_attn.q_proj.weight"] for n in range(2)] == ["round", "gptq"]
    assert any("No token reached some experts" in notice for notice in result.notices)
    assert fp8q.verify(tmp_path / "out").problems == []


def test_a_tower_that_text_does_not_reach_gets_the_plain_search(tmp_path, text):
    source = publish(tmp_path / "model", build("llava"))
    result = quantize(source, tmp_path / "out", text=text, rules=["*vision_tower*mlp.fc?=nvfp4"])
    assert {(("vision" in name), method) for name, method in methods(tmp_path / "out").items()} == {
        (True, "round"),
        (False, "gptq"),
    }
    assert any("text does not reach them" in notice for notice in result.notices)


def test_an_fp8_source_is_calibrated_and_a_doubled_scale_is_found(language_model, tmp_path, text):
    fp8q.quantize(language_model, tmp_path / "fp8")
    quantize(tmp_path / "fp8", tmp_path / "out", scheme="int4", text=text)
    assert fp8q.verify(tmp_path / "out").problems == []
    tensors = stored(tmp_path / "out")
    tensors["model.layers.1.mlp.up_proj.weight_scale"][5] *= 2
    edited = save(tmp_path / "edited", tensors, config=None)
    shutil.copy(tmp_path / "out/config.json", edited)
    [problem] = fp8q.verify(edited, source=tmp_path / "fp8").problems
    assert "layers.1.mlp.up_proj" in problem


def test_a_huge_input_column_does_not_cost_the_other_weights(tmp_path, text):
    model = build(num_hidden_layers=1)
    model.model.layers[0].input_layernorm.weight.data[7] *= 3000
    result = quantize(publish(tmp_path / "model", model), tmp_path / "out", scheme="int4", text=text)
    assert min(tensor.sqnr_db for tensor in result.tensors if tensor.scheme) > 7
    assert any("more damping" in notice and "q_proj" in notice for notice in result.notices)
    assert fp8q.verify(tmp_path / "out").problems == []


def test_nan_in_a_kept_weight_is_refused_where_it_is_first_seen(tmp_path, text):
    model = build()
    model.model.layers[1].post_attention_layernorm.weight.data[3] = torch.nan
    with pytest.raises(fp8q.CheckpointError, match=r"reach model.layers.1.mlp.\w+_proj.weight hold NaN"):
        quantize(publish(tmp_path / "model", model), tmp_path / "out", text=text)


def test_a_source_with_nan_is_refused_by_name(tmp_path, text):
    model = build()
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.nan
    with pytest.raises(fp8q.CheckpointError, match=r"layers.1.mlp.up_proj.weight holds NaN"):
        quantize(publish(tmp_path / "model", model), tmp_path / "out", text=text)
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize(("rows", "corrected"), [(3, False), (700, False), (700, True)])
def test_statistics_are_the_sums_that_they_stand_for(rows, corrected):
    generator = torch.Generator().manual_seed(rows)
    weight, x, x0, extra = (
        torch.randn(n, k, generator=generator) for n, k in [(rows, 500), (9, 500), (9, 500), (9, rows)]
    )
    sums = statistics.Statistics(weight[None])
    for part in (slice(0, 4), slice(4, 9)):
        sums.add(0, x[part], x0[part], extra[part] if corrected else None)
    hessian, drift = sums.finish()
    torch.testing.assert_close(hessian[0], x.T @ x)
    torch.testing.assert_close(drift[0], ((x0 - x) @ weight.T + corrected * extra).T @ x, atol=2e-3, rtol=1e-3)


def test_the_modules_that_add_to_the_residual_stream_are_found_from_their_outputs():
    q, o, down = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0))
    outputs = {"q": q, "o": o, "down": down}
    assert fit_multipliers(outputs, 0.22 * (o + down)) == {"o": 0.22, "down": 0.22}
    assert fit_multipliers(outputs, o.sign() + down.sign()) == {}


@pytest.mark.parametrize(("max_tokens", "sequence_length"), [(1, None), (9, 2)])
def test_a_few_self_written_tokens_get_a_notice_and_little_memory(tmp_path, max_tokens, sequence_length):
    source = publish(tmp_path / "model", build(num_hidden_layers=1), bos=True)
    result = quantize(source, tmp_path / "out", max_tokens=max_tokens, sequence_length=sequence_length)
    assert any(f"--max-tokens {max_tokens} is too few" in notice for notice in result.notices)
    assert result.calibration.memory_bytes < 10**8
