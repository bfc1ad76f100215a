import json
import logging
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import save_file

import fp8q
from fp8q._checkpoint.checkpoint import open_folder, read_checkpoint
from fp8q._cli.main import main
from fp8q._formats.registry import FORMATS
from fp8q._inference.architecture import find_architecture
from fp8q._inference.text import text_file
from fp8q._inference.text.text_file import TextFile
from fp8q._inference.text.windows import tokenized
from fp8q._schemes import SCHEMES
from tests.language_models import build, load_fp32, publish, write_text
from tests.models import stored

FIGURES = ("kl", "top1_agreement", "perplexity", "source_perplexity", "tokens")


def figures(result):
    return [getattr(result, name) for name in FIGURES]


def expected_figures(source, output, inputs, following):
    """The same measure in plain torch."""
    model = load_fp32(source)
    log_p = torch.cat([model(window[None]).logits[0] for window in inputs]).log_softmax(-1)
    model.load_state_dict(fp8q.load(output))
    log_q = torch.cat([model(window[None]).logits[0] for window in inputs]).log_softmax(-1)
    kl = torch.nn.functional.kl_div(log_q, log_p, log_target=True, reduction="batchmean").item()
    perplexities = [torch.nn.functional.nll_loss(log, following).exp().item() for log in (log_q, log_p)]
    agreement = (log_p.argmax(-1) == log_q.argmax(-1)).float().mean().item()
    return pytest.approx([kl, agreement, *perplexities, len(following)], rel=1e-3)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose sides fit every scheme's blocks."""
    model = build(hidden_size=128, intermediate_size=128, head_dim=64, num_hidden_layers=1)
    return publish(tmp_path_factory.mktemp("wide") / "model", model)


@pytest.fixture(scope="module")
def output(language_model, tmp_path_factory):
    return fp8q.quantize(language_model, tmp_path_factory.mktemp("evaluated") / "output").output


@pytest.mark.parametrize(
    ("format", "scheme"),
    [(f.name, s) for f in FORMATS.values() for s in f.schemes if s in SCHEMES and not f.only_experts_of],
)
def test_figures_match_plain_torch(tmp_path, wide, format, scheme):
    tokens = write_text(tmp_path / "text.txt", 150)
    output = fp8q.quantize(wide, tmp_path / "output", scheme=scheme, format=format, fsync=False).output
    result = fp8q.evaluate(output, text=tmp_path / "text.txt", device="cpu")
    assert figures(result) == expected_figures(wide, output, tokens[:-1].split(64), tokens[1:])
    assert result.kl > 0 and result.format == format


def test_every_window_starts_with_the_token_that_the_model_expects(tmp_path):
    source, tokens = publish(tmp_path / "model", build(), bos=True), write_text(tmp_path / "text.txt", 150)
    output = fp8q.quantize(source).output
    inputs = [torch.cat([torch.tensor([1]), window[:-1]]) for window in tokens.split(64)]
    assert figures(fp8q.evaluate(output, text=tmp_path / "text.txt")) == expected_figures(
        source, output, inputs, tokens
    )


@pytest.mark.parametrize(
    ("family", "format"),
    [("mixtral", "auto"), ("llama4_text", "auto"), ("gpt_oss", "native"), ("gpt2", "native"), ("llava", "auto")],
)
def test_weights_reach_their_place_in_other_families(tmp_path, text, family, format):
    source = publish(tmp_path / "model", build(family))
    kls = [
        fp8q.evaluate(fp8q.quantize(source, scheme=s, format=format).output, text=text).kl
        for s in ("int8-row", "mxfp4")
    ]
    assert 0 < 5 * kls[0] < kls[1] and kls[0] < 0.01


def test_a_model_equals_itself(language_model, text):
    result = fp8q.evaluate(language_model, language_model, text=text)
    assert (result.kl, result.top1_agreement, result.perplexity) == (0, 1, result.source_perplexity)


def test_a_comparison_with_itself_does_not_meet_max_kl(language_model, output, text):
    assert fp8q.evaluate(output, language_model, text=text, max_kl=10).ok
    [problem] = fp8q.evaluate(output, output, text=text, max_kl=10).problems
    assert "with itself" in problem


def test_max_kl_on_a_few_tokens_gets_a_warning(output, text):
    for tokens, warned in ((5, True), (100, False)):
        notices = fp8q.evaluate(output, text=text, max_tokens=tokens, max_kl=10).notices
        assert any("--max-kl rests on" in notice for notice in notices) == warned


def test_another_tools_output_needs_only_its_source(tmp_path, language_model, output, text):
    theirs = shutil.copytree(output, tmp_path / "theirs", ignore=shutil.ignore_patterns("fp8q-*", "tokenizer*"))
    with pytest.raises(fp8q.UsageError, match="--source"):
        fp8q.evaluate(theirs, text=text)
    assert figures(fp8q.evaluate(theirs, language_model, text=text)) == figures(fp8q.evaluate(output, text=text))


def test_the_wrong_source_is_refused(wide, output, text):
    with pytest.raises(fp8q.CheckpointError, match="of one model"):
        fp8q.evaluate(output, wide, text=text)


def test_a_source_that_changed_in_one_value_is_refused(tmp_path, language_model, text):
    source = shutil.copytree(language_model, tmp_path / "model")
    output, weights = fp8q.quantize(source).output, {name: value.clone() for name, value in stored(source).items()}
    weights["model.layers.1.mlp.up_proj.weight"][-1, -1] += 0.01
    save_file(weights, source / "model.safetensors")
    for given in (None, source):
        with pytest.raises(fp8q.CheckpointError, match=r"has changed since, in 1 tensor: model.layers.1.mlp.up_proj"):
            fp8q.evaluate(output, given, text=text)
    assert fp8q.evaluate(output, language_model, text=text).notices == []


@pytest.mark.parametrize(
    ("changes", "sign"), [({"num_hidden_layers": 1}, "in the output, but not in the source"), ({"seed": 1}, "SQNR")]
)
def test_another_model_is_refused_by_the_manifest_and_doubted_without_one(tmp_path, output, text, changes, sign):
    other = publish(tmp_path / "other", build(**changes))
    with pytest.raises(fp8q.CheckpointError, match="is not the model that"):
        fp8q.evaluate(output, other, text=text)
    theirs = shutil.copytree(output, tmp_path / "theirs", ignore=shutil.ignore_patterns("fp8q-*"))
    notice = fp8q.evaluate(theirs, other, text=text).notices[0]
    assert "may not be the model that was quantized" in notice and sign in notice


def test_calls_from_threads_agree_and_leave_the_process_as_it_was(tmp_path, text):
    output = fp8q.quantize(publish(tmp_path / "model", build(tie_word_embeddings=True))).output
    limits = [None, "500kB"] * 3  # the second builds the model in bf16

    def evaluate(max_memory):
        return figures(fp8q.evaluate(output, text=text, max_memory=max_memory))

    def state():
        log = logging.getLogger("transformers")
        patched = torch.linspace, torch.nn.init.normal_, transformers.PreTrainedModel.tie_weights
        bars = huggingface_hub.utils.are_progress_bars_disabled(), transformers.logging.is_progress_bar_enabled()
        torch_state = torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_rng_state().tolist()
        return log.level, [list(handler.filters) for handler in log.handlers], patched, bars, torch_state

    before = state()
    alone = [evaluate(limit) for limit in limits[:2]]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(evaluate, limits)) == alone * 3
    assert state() == before


def test_torchs_default_device_and_dtype_change_nothing(output, text):
    expected = figures(fp8q.evaluate(output, text=text))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            assert figures(fp8q.evaluate(output, text=text)) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_activations_beyond_fp16_run_in_little_memory(tmp_path, text):
    model = build().half().requires_grad_(False)
    model.model.layers[0].mlp.gate_proj.weight *= 1000
    model.model.layers[0].mlp.up_proj.weight *= 1000
    assert not model(torch.arange(20)[None]).logits.isfinite().all()
    output = fp8q.quantize(publish(tmp_path / "model", model)).output
    coarse, exact = (fp8q.evaluate(output, text=text, max_memory=limit) for limit in ("500kB", None))
    assert "bfloat16" in coarse.notices[0] and coarse.perplexity == pytest.approx(exact.perplexity, rel=0.02)


def test_nan_is_an_error_and_no_figure(tmp_path, language_model, output, text):
    broken, weights = shutil.copytree(output, tmp_path / "broken"), stored(output)
    weights["model.norm.weight"][0] = torch.nan
    save_file(weights, broken / "model.safetensors")
    with pytest.raises(fp8q.CheckpointError, match="broken: its predictions hold NaN"):
        fp8q.evaluate(broken, language_model, text=text)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("max_memory", [None, "1MB"])
def test_device_and_memory_change_nothing(tmp_path, text, device, max_memory):
    output = fp8q.quantize(publish(tmp_path / "model", build(tie_word_embeddings=True)), device="cpu").output
    result = fp8q.evaluate(output, text=text, device=device, max_memory=max_memory)
    assert result.device.startswith(device) and result.notices == []
    assert figures(result) == pytest.approx(figures(fp8q.evaluate(output, text=text, device="cpu")), rel=1e-3)


def test_coarser_arithmetic_is_announced(output, text):
    result = fp8q.evaluate(output, text=text, max_memory="500kB")
    assert "bfloat16" in result.notices[0] and len(result.notices) == 1


def test_command_line(output, text, capsys):
    assert main(["eval", output, "--text", str(text), "--json", "--max-tokens", "100"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert document["tokens"] == 100 and document.keys() >= set(FIGURES)
    served = document["served_kl"]
    assert served > document["kl"] and document["rounded"] == ["activations"]
    for limit, status in ((served * 1.01, 0), (served * 0.99, 1)):
        assert main(["eval", output, "--text", str(text), "--max-tokens", "100", "--max-kl", str(limit)]) == status
        printed = capsys.readouterr().out
        assert f"served KL  {served:.4g} +/- " in printed and ("above --max-kl" in printed) == bool(status)


def test_one_word_is_too_short(output, text):
    text.write_text("w1")
    with pytest.raises(fp8q.UsageError, match="too short"):
        fp8q.evaluate(output, text=text)


def test_a_long_text_is_tokenized_whole_in_constant_memory(tmp_path, language_model, monkeypatch):
    monkeypatch.setattr(text_file, "_PIECE_CHARACTERS", 1000)
    monkeypatch.setattr(text_file, "_SAMPLE_BYTES", 4096)
    architecture, most_bytes = find_architecture(read_checkpoint(open_folder(language_model))), []
    for count in (5_000, 50_000):
        tokens = write_text(tmp_path / "text.txt", count)
        tracemalloc.start()
        with tokenized(TextFile(tmp_path / "text.txt"), architecture, None) as windows:
            most_bytes.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
            assert torch.equal(torch.cat([batch[:, 1:].flatten() for batch in windows.batches(512)]), tokens[1:])
    assert most_bytes[1] < most_bytes[0] + 50_000
