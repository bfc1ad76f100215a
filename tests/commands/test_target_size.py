"""`quantize --target-size` on tiny models. Sizes are judged on disk, and effects by transformers' own forward pass."""

import json
import re

import pytest
import torch

import fp8q
from fp8q._calibration import effects
from fp8q._calibration.store import LayerStore
from fp8q._commands import target_size
from fp8q._writing.writer import Writer
from tests.language_models import build, load_fp32, publish, write_text
from tests.models import contents

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    model = build()
    model.model.layers[1].mlp.down_proj.weight.data *= 8  # so that its error matters most, at the same SQNR
    return publish(tmp_path_factory.mktemp("dense") / "model", model)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("moe") / "model", build("mixtral", num_experts_per_tok=4))


def quantize(source, output=None, **options):
    return fp8q.quantize(source, output, **{"device": "cpu", "dry_run": output is None} | options)


def between(source, share, **options):
    least, most = (quantize(source, **options | {"scheme": name}).output_bytes for name in ("nvfp4", "fp8-row"))
    return int(least + share * (most - least))


def widened(result):
    return {each.name for each in result.mix.sets if each.scheme == "fp8-row"}


def size_on_disk(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@on_each_device
def test_the_shards_fit_and_no_further_set_would(dense, tmp_path, device):
    size = between(dense, 0.4)
    result = quantize(dense, tmp_path / "out", target_size=size, device=device)
    assert size_on_disk(tmp_path / "out") == result.output_bytes <= size
    wide = [f"{each.name}=fp8-row" for each in result.tensors if each.scheme == "fp8-row"]
    for other in (each.name for each in result.tensors if each.scheme == "nvfp4"):
        assert quantize(dense, scheme="nvfp4", rules=[*wide, f"{other}=fp8-row"]).output_bytes > size
    quantize(dense, tmp_path / "ruled", scheme="nvfp4", rules=wide)
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "ruled" / name).read_bytes()
    manifest = json.loads((tmp_path / "out/fp8q-manifest.json").read_text())
    assert manifest["mix"] == json.loads(json.dumps(result.mix, default=vars))
    assert fp8q.verify(tmp_path / "out").problems == []


def test_weight_error_is_that_of_a_plain_run_and_decides(tmp_path):
    model = build()
    exact = model.model.layers[0].self_attn.o_proj.weight.data
    exact.copy_(exact.sign())  # 4 bits hold this almost exactly
    source = publish(tmp_path / "model", model)
    mix = quantize(source, tmp_path / "out", target_size=between(source, 0.1), max_memory="20kB")
    assert widened(mix) == {"model.layers.1.self_attn.o_proj"}
    plain = {each.name: each.sqnr_db for each in quantize(source, tmp_path / "plain", scheme="nvfp4").tensors}
    [measured] = (each.effect for each in mix.mix.sets if each.name == "model.layers.0.mlp.down_proj")
    assert measured == pytest.approx(10 ** (-plain["model.layers.0.mlp.down_proj.weight"] / 10), rel=0.05)


def test_too_small_a_size_is_refused_with_one_that_works(dense, tmp_path):
    least = quantize(dense, scheme="nvfp4").output_bytes
    with pytest.raises(fp8q.UsageError, match=f"{least:,} bytes") as refusal:
        quantize(dense, tmp_path / "out", target_size=least - 1)
    assert not list(tmp_path.iterdir())
    for size in (least, re.search(r"Pass --target-size (\S+)", str(refusal.value))[1]):
        assert quantize(dense, target_size=size).output_bytes == least


def test_a_large_size_gives_fp8_to_all_but_what_the_user_set(dense):
    result = quantize(dense, target_size="1 GB", rules=["*.0.mlp.down_proj=nvfp4"], skip=["*.1.mlp.down_proj"])
    others = {each.name: each.scheme for each in result.tensors if "proj" in each.name and each.scheme != "fp8-row"}
    assert others == {"model.layers.0.mlp.down_proj.weight": "nvfp4", "model.layers.1.mlp.down_proj.weight": None}
    assert result.mix.ranked_by is None and result.output.endswith("model-nvfp4-1GB")
    assert any("stay unused" in notice for notice in result.notices)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_size": "large"}, "takes a size"),
        ({"target_size": 0}, "takes a size"),
        ({"scheme": "fp8-row"}, "starts from a 4-bit scheme"),
        ({"format": "fp8"}, "one for a whole model"),
        ({"scheme": "nvfp4-w4a4", "engine": "tensorrt-llm"}, "cannot load this model as a mix"),
        ({"format": "modelopt"}, "No engine loads"),
    ],
)
def test_what_cannot_be_mixed_is_refused(dense, options, message):
    with pytest.raises(fp8q.UsageError, match=message):
        quantize(dense, **{"target_size": between(dense, 0.5)} | options)


def test_layers_of_experts_differ_only_where_the_engines_load_that(moe):
    def expert_schemes(result):
        return {each.scheme for each in result.tensors if ".experts." in each.name}

    size = between(moe, 0.7)
    together = quantize(moe, scheme="mxfp4", target_size=size)
    assert expert_schemes(together) == {"mxfp4"} and "transformers" in together.engines
    assert any("--engine vllm" in notice for notice in together.notices)
    apart = quantize(moe, scheme="mxfp4", target_size=size, engine="vllm")
    assert expert_schemes(apart) == {"mxfp4", "fp8-row"} and "transformers" not in apart.engines


@pytest.mark.parametrize("family", ["dense", "moe"])
@on_each_device
def test_an_effect_is_the_kl_of_rounding_that_set_alone(request, tmp_path, monkeypatch, family, device):
    source = request.getfixturevalue(family)
    tokens = write_text(tmp_path / "text.txt", 257)[64:128][None]  # the second of four windows
    # A tiny model's errors are large already, and the usual factors would saturate the KL.
    monkeypatch.setattr(effects, "MAGNIFICATION", dict.fromkeys(effects.MAGNIFICATION, 2))
    result = quantize(
        source, tmp_path / "out", target_size=between(source, 0.7), text=tmp_path / "text.txt", device=device
    )
    assert size_on_disk(tmp_path / "out") <= result.mix.target_size
    assert fp8q.verify(tmp_path / "out").problems == []
    quantize(source, tmp_path / "narrow", scheme="nvfp4", scales="search")
    fp8q.dequantize(tmp_path / "narrow", tmp_path / "decoded", dtype="float32")
    model, rounded = load_fp32(source), load_fp32(tmp_path / "decoded").state_dict()
    exact = model(tokens).logits.log_softmax(-1)
    patterns = {"qkv_proj": "[qkv]_proj", "gate_up_proj": "(gate|up)_proj", "block_sparse_moe": "mlp"}
    for each in result.mix.sets:
        pattern = ".".join(patterns.get(part, part) for part in each.name.split("."))
        weights = {name: weight for name, weight in rounded.items() if re.match(pattern, name)}
        changed = torch.func.functional_call(model, weights, tokens).logits.log_softmax(-1)
        kl = (exact.exp() * (exact - changed)).sum(-1).mean().item()
        assert kl / 2.5 < each.effect < kl * 2.5, each.name
    assert result.mix.sets[0].scheme == "fp8-row"


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("damaged", [False, True])
def test_a_resumed_run_makes_the_recorded_choice(dense, tmp_path, monkeypatch, calibrated, damaged):
    options = {"target_size": between(dense, 0.4)} | ({"max_tokens": 64, "sequence_length": 8} if calibrated else {})
    quantize(dense, tmp_path / "whole", **options)

    def stop(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*((LayerStore, "put") if calibrated else (Writer, "_seal")), stop)
        quantize(dense, tmp_path / "out", **options)
    [record] = tmp_path.glob(".out*/layers/effects")
    if damaged:
        record.write_bytes(record.read_bytes().replace(b": 0.", b": 9.", 1))
    else:
        monkeypatch.delattr(target_size.MixStage, "_measure")
    quantize(dense, tmp_path / "out", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert not list(tmp_path.glob(".out*"))
