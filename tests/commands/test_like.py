"""`fp8q quantize --like`."""

import json
import re

import pytest
import torch

import fp8q
from fp8q._output.staging import Staging
from tests.checkpoint.mock_hub import MODEL, point_at, serving
from tests.language_models import build
from tests.language_models import publish as publish_model
from tests.models import CONFIG, contents, llama, noise, raw, save, stored
from tests.planning.releases import (
    BLOCKS,
    DEEPSEEK,
    FP8,
    OWN,
    ROUTER_BIAS,
    assert_same_layout,
    assert_same_tensors,
    config_of,
    deepseek,
    deepseek_release,
    own_release,
    publish,
    quantize,
)
from tests.verification.editing import edit_tensors
from tests.writing.test_survival import Killed, failing

O_PROJ = "model.layers.0.self_attn.o_proj.weight"


@pytest.fixture
def tuned(tmp_path):
    return save(tmp_path / "tuned", deepseek(seed=1), DEEPSEEK, shards=3)


@pytest.fixture
def release(tmp_path):
    return deepseek_release(tmp_path / "release")


@pytest.mark.parametrize("name", ["fp8-row", "ue8m0", "int4", "mixed", "comfyui-nvfp4", "int8-col-t"])
def test_like_an_output_of_fp8q_is_the_command_that_made_it(tmp_path, name):
    tuned = save(tmp_path / "tuned", llama(1, seed=1), shards=2)
    quantize(tuned, tmp_path / "like", like=own_release(tmp_path, name))
    quantize(tuned, tmp_path / "flags", **OWN[name])
    ours, theirs = ({**contents(tmp_path / each), "fp8q-manifest.json": None} for each in ("like", "flags"))
    assert ours == theirs


@pytest.mark.parametrize(
    ("scale_dtype", "declared"), [(torch.float32, {}), (torch.bfloat16, {}), (torch.float32, {"scale_fmt": "ue8m0"})]
)
def test_deepseeks_partial_blocks_and_its_kinds_of_scales(tuned, tmp_path, scale_dtype, declared):
    release = deepseek_release(tmp_path / "release", scale_dtype, **declared)
    output = quantize(tuned, None, like=release).output
    assert output == str(tmp_path / "tuned-fp8-block")
    assert_same_layout(output, release)
    written, weights = stored(output), stored(tuned)
    assert torch.equal(written[ROUTER_BIAS], weights[ROUTER_BIAS].float())
    for name in (O_PROJ, "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"):
        corner = weights[name][128:, 256:] if name == O_PROJ else weights[name][128:, 128:]
        scale, least = written[f"{name}_scale_inv"][-1, -1].float(), corner.float().abs().max() / 448
        if declared:
            assert scale == 2 ** least.log2().ceil()
        else:
            assert least <= scale <= least * (1 + torch.finfo(scale_dtype).eps)
        codes = written[name][128:, -corner.shape[1] :]
        assert raw(codes) == raw((corner.float() * (1 / scale)).to(FP8))


def test_modelopts_side_file_is_the_releases(tmp_path):
    def nvfp4(rows, columns):
        codes = torch.zeros(rows, columns // 2, dtype=torch.uint8)
        return {"": codes, "_scale": torch.zeros(rows, columns // 16, dtype=FP8), "_scale_2": torch.zeros(())}

    release = publish(tmp_path / "release", llama(1), None, CONFIG, nvfp4)
    described = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
    (release / "hf_quant_config.json").write_text(json.dumps(described))
    quantize(save(tmp_path / "tuned", llama(1)), output := tmp_path / "out", like=release)
    assert json.loads((output / "hf_quant_config.json").read_text()) == described
    assert_same_layout(output, release)
    assert_same_tensors(fp8q.quantize_tensors(llama(1), like=release), stored(output))


def test_a_hub_id_costs_its_headers(tuned, release, tmp_path, monkeypatch):
    with serving() as hub:
        point_at(hub, tmp_path / "home", monkeypatch)
        hub.publish(release)
        output = quantize(tuned, tmp_path / "out", like=MODEL).output
        sent = hub.sent.copy()
        assert_same_tensors(fp8q.quantize_tensors(stored(tuned), like=MODEL), stored(output))
    assert_same_tensors(fp8q.quantize_tensors(stored(tuned), like=MODEL), stored(output))  # the Hub is gone by now
    assert_same_layout(output, release)
    for shard in release.glob("*.safetensors"):
        assert 0 < sent[shard.name] < int.from_bytes(shard.read_bytes()[:8], "little") + 100


@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({O_PROJ: None}, {}, f"it lacks {O_PROJ}"),
        ({"lm_head.weight": None}, {}, "it lacks lm_head.weight"),
        ({"model.extra.bias": noise(4)}, {}, "the release lacks model.extra.bias"),
        ({O_PROJ: None, f"module.{O_PROJ}": noise(256, 320)}, {}, f"it has module.{O_PROJ}, and lacks {O_PROJ}"),
        ({O_PROJ: noise(256, 384)}, {}, f"{O_PROJ} has the shape [256, 384], but [256, 320]"),
        ({"lm_head.weight": noise(100, 256)}, {}, "lm_head.weight has the shape [100, 256]"),
        ({ROUTER_BIAS: torch.zeros(2, dtype=torch.int32)}, {}, f"{ROUTER_BIAS} is I32, but F32"),
        ({}, {"num_key_value_heads": 4}, "its num_key_value_heads is 4"),
    ],
)
def test_another_architecture_is_refused(release, tmp_path, changes, config, message):
    tensors = {name: tensor for name, tensor in (deepseek() | changes).items() if tensor is not None}
    with pytest.raises(fp8q.UsageError, match=re.escape(message)):
        quantize(save(tmp_path / "other", tensors, DEEPSEEK | config), tmp_path / "out", like=release)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"scheme": "fp8-block"}, "-s"),
        ({"format": "fp8"}, "--format"),
        ({"group_size": 64}, "--group-size"),
        ({"skip": ["*.o_proj"]}, "--skip"),
        ({"rules": {"*.o_proj": "fp8-row"}}, "--rule"),
        ({"target_size": "1MB"}, "--target-size"),
        ({"kv_cache": "fp8"}, "--kv-cache"),
        ({"scales": "absmax"}, "--scales absmax"),
        ({"engine": "comfyui"}, "--engine comfyui"),
    ],
)
def test_flags_that_conflict_are_refused(tuned, tmp_path, options, flag):
    release = deepseek_release(tmp_path / "release", scale_fmt="ue8m0")
    with pytest.raises(fp8q.UsageError, match=flag):
        quantize(tuned, tmp_path / "out", like=release, **options)


def packed(**more):
    def words(rows, columns):
        tensors = {
            "_packed": torch.zeros(rows, columns // 8, dtype=torch.int32),
            "_shape": torch.tensor([rows, columns]),
        }
        return tensors | {"_scale": noise(rows, columns // 128)} | {k: make(rows, columns) for k, make in more.items()}

    return words


def int4(**weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": True} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


@pytest.mark.parametrize(
    ("declared", "stored_as", "message"),
    [
        (None, lambda rows, columns: {"": noise(rows, columns)}, "it is not quantized"),
        (
            {"quant_method": "fbgemm_fp8"},
            lambda rows, columns: {"": torch.zeros(rows, columns, dtype=FP8), "_scale": torch.zeros(rows, 1)},
            "does not write the fbgemm",
        ),
        (
            int4(symmetric=False),
            packed(_zero_point=lambda rows, columns: torch.zeros(rows // 8, columns // 128, dtype=torch.int32)),
            "does not write zero points",
        ),
        (
            int4(actorder="group"),
            packed(_g_idx=lambda rows, columns: torch.zeros(columns, dtype=torch.int32)),
            "does not write reordered groups",
        ),
    ],
)
def test_a_layout_that_is_not_written_is_refused_by_name(tmp_path, declared, stored_as, message):
    release = publish(tmp_path / "release", llama(1), declared, CONFIG, stored_as)
    with pytest.raises(fp8q.UsageError, match=message):
        quantize(save(tmp_path / "tuned", llama(1)), tmp_path / "out", like=release)


def test_a_fault_of_the_release_is_a_warning_and_under_strict_an_error(tmp_path):
    release = publish(tmp_path / "release", llama(1), int4(), CONFIG, packed())
    tuned = save(tmp_path / "tuned", llama(1))
    assert "quantization_status" in quantize(tuned, None, like=release, dry_run=True).notices[0]
    with pytest.raises(fp8q.UsageError, match="--strict"):
        quantize(tuned, None, like=release, strict=True)


def test_an_fp32_fine_tune_gets_the_releases_dtypes(release, tmp_path):
    tensors = {name: tensor.float() * 1.001 for name, tensor in deepseek().items()}
    tensors["lm_head.weight"][0, :4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -0.0, float("inf")])  # two are ties
    tuned = save(tmp_path / "tuned", tensors, DEEPSEEK | {"dtype": "float32"})
    output = tmp_path / "out"
    quantize(tuned, output, like=release)
    assert_same_layout(output, release)
    assert config_of(output)["dtype"] == "bfloat16"
    assert raw(stored(output)["lm_head.weight"]) == raw(tensors["lm_head.weight"].bfloat16())

    tensors["lm_head.weight"][5, 5] = torch.finfo(torch.float32).max
    save(tuned, tensors, DEEPSEEK)
    with pytest.raises(fp8q.Error, match=r"lm_head\.weight has values beyond the range of bfloat16"):
        quantize(tuned, tmp_path / "again", like=release)


@pytest.mark.parametrize("release_has_head", [True, False])
def test_a_tied_head_is_stored_if_the_release_stores_it(tmp_path, release_has_head):
    with_head = llama(1, seed=1)
    embedding = with_head["model.embed_tokens.weight"]
    with_head["lm_head.weight"] = embedding.clone()
    without = {name: tensor for name, tensor in with_head.items() if name != "lm_head.weight"}
    base, tensors = (with_head, without) if release_has_head else (without, with_head)
    tied = CONFIG | {"tie_word_embeddings": True}
    release = quantize(save(tmp_path / "base", base, tied), tmp_path / "release").output
    output = quantize(save(tmp_path / "tuned", tensors, tied), tmp_path / "out", like=release).output
    assert_same_layout(output, release)
    assert_same_tensors(stored(output).items(), stored(release))
    assert_same_tensors(fp8q.quantize_tensors(tensors, like=release), stored(release))


@pytest.mark.parametrize("layer", ["model.layers.1", "mtp.layers.0"])
def test_a_dropped_mtp_layer_is_refused_unless_it_is_allowed(tuned, tmp_path, layer):
    mtp = {f"{layer}.self_attn.o_proj.weight": noise(128, 128), f"{layer}.enorm.weight": noise(256)}
    base = save(tmp_path / "base", deepseek() | mtp, config := DEEPSEEK | {"num_nextn_predict_layers": 1})
    with_mtp = quantize(base, tmp_path / "with-mtp", scheme="fp8-block", format="fp8").output
    with pytest.raises(fp8q.UsageError, match=f"{layer}.enorm.weight.*--allow-missing-mtp"):
        quantize(tuned, tmp_path / "out", like=with_mtp)
    with pytest.raises(fp8q.UsageError, match=f"{layer}.enorm.weight.*allow_missing_mtp=True"):
        list(fp8q.quantize_tensors(stored(tuned), like=with_mtp))

    output = quantize(tuned, tmp_path / "out", like=with_mtp, allow_missing_mtp=True).output
    assert stored(output).keys() == stored(with_mtp).keys() - mtp.keys()
    assert fp8q.verify(output, device="cpu").problems == []
    assert_same_tensors(fp8q.quantize_tensors(stored(tuned), like=with_mtp, allow_missing_mtp=True), stored(output))

    partial = save(tmp_path / "partial", deepseek() | {f"{layer}.enorm.weight": noise(256)}, config)
    with pytest.raises(fp8q.UsageError, match=f"it lacks {layer}.self_attn.o_proj.weight"):
        quantize(partial, tmp_path / "again", like=with_mtp, allow_missing_mtp=True)


def test_an_fp8_source_is_rounded_again_only_for_other_scales(tuned, release, tmp_path):
    first = quantize(tuned, tmp_path / "first", like=release).output
    assert_same_tensors(stored(quantize(first, tmp_path / "same", like=release).output).items(), stored(first))
    ue8m0 = deepseek_release(tmp_path / "ue8m0", scale_fmt="ue8m0")
    assert_same_layout(quantize(first, tmp_path / "other", like=ue8m0).output, ue8m0)


def test_a_killed_run_resumes_unless_the_layout_has_changed(tuned, release, tmp_path):
    def killed(output):
        with failing(0, Killed, [(Staging, "write_lines")]):
            quantize(tuned, output, like=release)
        return output

    whole = quantize(tuned, tmp_path / "whole", like=release).output
    assert quantize(tuned, killed(tmp_path / "resumed"), like=release).resumed_bytes > 0
    assert contents(tmp_path / "resumed") == contents(whole)

    output = killed(tmp_path / "changed")
    deepseek_release(release, scale_fmt="ue8m0")
    assert quantize(tuned, output, like=release).resumed_bytes == 0
    assert_same_layout(output, release)


def test_verify_compares_a_converted_tensor(tuned, release, tmp_path):
    quantize(tuned, output := tmp_path / "out", like=release)
    edit_tensors(tuned, ROUTER_BIAS, lambda tensors: tensors[ROUTER_BIAS].add_(1))
    [problem] = fp8q.verify(output, device="cpu").problems
    assert ROUTER_BIAS in problem


def test_activation_scales_are_measured_on_the_fine_tune(language_model, text, tmp_path):
    reading = {"text": text, "sequence_length": 32}
    flags = {"scheme": "fp8-static", "kv_cache": "fp8", "skip": ["*.1.self_attn.k_proj"]}
    base = publish_model(tmp_path / "base", build(seed=1))
    release = quantize(base, tmp_path / "release", **flags, **reading).output
    output = quantize(language_model, tmp_path / "out", like=release, **reading).output
    assert_same_layout(output, release)
    expected = stored(quantize(language_model, tmp_path / "flags", **flags, **reading).output)
    assert_same_tensors(stored(output).items(), expected)
    assert any(not torch.equal(scale, expected[name]) for name, scale in stored(release).items() if "k_scale" in name)

    assert quantize(language_model, tmp_path / "dry", like=release, dry_run=True).calibration.text == "self-written"
    with pytest.raises(fp8q.UsageError, match="imply --calibrate"):
        quantize(language_model, tmp_path / "absmax", like=release, scales="absmax")
    with pytest.raises(fp8q.UsageError, match="stores activation scales, such as model"):
        fp8q.quantize_tensors({}, like=release)


def test_calibration_keeps_partial_blocks_and_powers_of_two(language_model, text, tmp_path):
    def block(rows, columns):
        return {"": torch.zeros(rows, columns, dtype=FP8), "_scale_inv": torch.zeros(1, 1)}

    declared = BLOCKS | {"scale_fmt": "ue8m0"}
    release = publish(tmp_path / "release", stored(language_model), declared, config_of(language_model), block)
    result = quantize(language_model, tmp_path / "out", like=release, text=text, sequence_length=32)
    assert result.calibration.method == "gptq"
    assert_same_layout(result.output, release)


def test_blocks_with_one_byte_scales_are_not_calibrated(tuned, tmp_path):
    release = deepseek_release(tmp_path / "release", torch.uint8)
    with pytest.raises(fp8q.UsageError, match="in blocks with float8_e8m0fnu scales, which fp8q cannot calibrate"):
        quantize(tuned, tmp_path / "out", like=release, calibrate=True)


def test_coarse_codes_that_need_other_scales_are_refused_with_that_reason(tmp_path):
    source = save(tmp_path / "source", llama())
    int4 = fp8q.quantize(source, scheme="int4", device="cpu").output
    with pytest.raises(fp8q.CheckpointError, match="keep its codes in compressed-tensors, because its scales change"):
        fp8q.quantize(int4, like=int4, scales="pow2", dry_run=True)
