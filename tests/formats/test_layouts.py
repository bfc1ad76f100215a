"""The layouts that only other tools write, through every command."""

import json
import tracemalloc
from functools import partial

import pytest
import torch

import fp8q
from tests.formats import layouts
from tests.formats.layouts import FP8, LAYOUTS, awq, gptq, packed, save_as
from tests.formats.tiny import quantize, sqnr, warnings
from tests.models import CONFIG, llama, noise, save, stored
from tests.verification.editing import edit_json, edit_tensors

DOWN = "model.layers.0.mlp.down_proj"
GPT_OSS = CONFIG | {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}
STACKS = {
    "model.layers.0.mlp.experts.gate_up_proj": noise(3, 128, 192),
    "model.layers.0.mlp.experts.down_proj": noise(3, 96, 128, seed=1),
    "lm_head.weight": noise(96, 128),
}
CASES = {
    **{name: (partial(save_as, layout=layout), llama(1), CONFIG) for name, layout in LAYOUTS.items()},
    "mistral": (layouts.save_as_mistral, llama(1), None),
    "older-comfyui": (layouts.save_as_older_comfyui, llama(1), None),
    "gpt-oss": (partial(layouts.save_as_gpt_oss, config=GPT_OSS), STACKS, GPT_OSS),
    "static-stacks": (partial(layouts.save_as_static_stacks, config=GPT_OSS), STACKS, GPT_OSS),
}


def assert_holds(found, values):
    """Each tensor is its value, rounded once to the tensor's dtype."""
    assert found.keys() == values.keys()
    for name, value in values.items():
        assert torch.equal(found[name], value.to(found[name].dtype)), name


def check_every_command(folder, case, device):
    write, weights, config = CASES[case]
    source, theirs = save(folder / "source", weights, config), folder / "theirs"
    values = write(theirs, weights)
    inspection = fp8q.inspect(theirs)
    assert inspection.schemes and inspection.problems == [] and all(inspection.engines)
    assert_holds(fp8q.load(theirs), values)

    fp8q.dequantize(theirs, folder / "dense", fsync=False, device=device)
    assert_holds(stored(folder / "dense"), values)
    assert not any("quantization" in path.read_text() for path in (folder / "dense").glob("[cp]*.json"))

    verification = fp8q.verify(theirs, source, html=folder / "report.html", device=device)
    assert verification.problems == [] and not warnings(verification)
    for tensor in verification.tensors:
        fitted = 0.3 if case == "awq" else 0
        assert tensor.sqnr_db == pytest.approx(sqnr(weights[tensor.name], values[tensor.name]), abs=0.01 + fitted)

    result = fp8q.quantize(theirs, folder / "ours", scheme="mxfp8", format="native", fsync=False, device=device)
    assert any("rounded again" in notice and " dB" in notice for notice in result.notices)
    assert all(sqnr(values[name], value) > 28 for name, value in fp8q.load(result.output).items() if "proj" in name)
    assert fp8q.verify(result.output, device=device).problems == []


@pytest.mark.parametrize("case", CASES)
def test_every_command_takes_it(tmp_path, case):
    check_every_command(tmp_path, case, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", ["gptq", "gptq-v2-zeros-desc_act", "awq", "packed-int8-row", "gpt-oss", "deepseek-fp4"]
)
def test_every_command_takes_it_on_a_gpu(tmp_path, case):
    check_every_command(tmp_path, case, "cuda")


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        (gptq(group_size=32, sym=False, desc_act=True), (1000, 328)),
        (awq(group_size=64), (1000, 320)),
        (packed(group_size=32, symmetric=False, scattered=True), (1003, 330)),
        (packed(bits=8, group_size=-1, symmetric=False), (1003, 331)),
    ],
    ids=["gptq", "awq", "int4", "int8"],
)
def test_ragged_shapes_in_many_chunks_and_either_orientation(tmp_path, layout, shape):
    weights, theirs = {f"{DOWN}.weight": noise(*shape)}, tmp_path / "theirs"
    values = save_as(theirs, weights, layout, shards=2)
    small = {"device": "cpu", "max_memory": "1MB"}
    fp8q.dequantize(theirs, tmp_path / "dense", dtype="float32", fsync=False, **small)
    assert_holds(stored(tmp_path / "dense"), values)
    assert fp8q.verify(theirs, save(tmp_path / "source", weights), **small).problems == []
    [transposed] = fp8q.load(quantize(theirs, scheme="int8-col-t", max_memory="1MB").output).values()
    assert sqnr(values[f"{DOWN}.weight"], transposed) > 38


def test_memory_does_not_grow_with_the_weight(tmp_path):
    def peak(rows):
        weights, folder = {f"{DOWN}.weight": noise(rows, 512)}, tmp_path / str(rows)
        save_as(folder / "theirs", weights, awq())
        save(folder / "source", weights)
        tracemalloc.start()
        fp8q.dequantize(folder / "theirs", folder / "dense", fsync=False, device="cpu", max_memory="1MB")
        assert fp8q.verify(folder / "theirs", folder / "source", device="cpu", max_memory="1MB").ok
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(2040)  # compiles
    assert peak(8192) < peak(2048) + 1_000_000  # the codes alone grow by 1.6 MB


def test_unpacking_stays_within_the_memory_limit(tmp_path):
    weights = {f"{DOWN}.weight": noise(2048, 1024)}
    save_as(tmp_path / "theirs", weights, gptq(bits=8))
    source = save(tmp_path / "source", weights)
    fp8q.verify(tmp_path / "theirs", source, device="cpu")  # compiles
    tracemalloc.start()
    assert fp8q.verify(tmp_path / "theirs", source, device="cpu", max_memory="3MB").ok
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert most < 3_500_000


@pytest.mark.parametrize(("options", "declared"), [({"scheme": "fp8-block"}, "fp8"), ({"scheme": "fp8-row"}, None)])
def test_deepseek_v4s_config_no_longer_says_fp4(tmp_path, options, declared):
    weights = {f"layers.0.ffn.experts.0.w{number}.weight": noise(128, 128) for number in "123"}
    config = CONFIG | {"model_type": "deepseek_v4", "expert_dtype": "fp4"}
    save_as(tmp_path / "theirs", weights, LAYOUTS["deepseek-fp4"], config)
    quantize(tmp_path / "theirs", **options)
    assert json.loads((tmp_path / "output/config.json").read_text()).get("expert_dtype") == declared


def test_gptq_gives_some_modules_other_settings(tmp_path):
    weights = llama(1)
    tensors, values = layouts.encode_linears(weights, gptq().encode)
    wider, wider_values = layouts.encode_linears({f"{DOWN}.weight": weights[f"{DOWN}.weight"]}, gptq(8, 64).encode)
    folder = save(tmp_path, tensors | wider)
    declared = {"bits": 4, "group_size": 128, "dynamic": {r"+:.*\.down_proj": {"bits": 8, "group_size": 64}}}
    (folder / "quantize_config.json").write_text(json.dumps(declared))
    assert_holds(fp8q.load(folder), values | wider_values)
    fp8q.dequantize(folder, tmp_path.with_suffix(".dense"), fsync=False, device="cpu")
    assert not (tmp_path.with_suffix(".dense") / "quantize_config.json").exists()


def test_a_zero_point_that_gptqs_first_version_cannot_store_gets_a_warning(tmp_path):
    save_as(tmp_path / "theirs", llama(1), gptq(sym=False))
    assert not warnings(fp8q.dequantize(tmp_path / "theirs", tmp_path / "dense", dry_run=True))
    edit_tensors(tmp_path / "theirs", f"{DOWN}.qzeros", lambda tensors: tensors[f"{DOWN}.qzeros"][1, 2].fill_(0x767F))
    [warning] = warnings(fp8q.dequantize(tmp_path / "theirs", tmp_path / "dense", dry_run=True))
    assert f"{DOWN}.qzeros has zero points of 0" in warning
    assert (fp8q.load(tmp_path / "theirs")[f"{DOWN}.weight"][16, 128:256] >= 0).all()


def test_a_group_that_does_not_exist_is_an_error(tmp_path):
    save_as(tmp_path, llama(1), gptq(desc_act=True))
    edit_tensors(tmp_path, f"{DOWN}.g_idx", lambda tensors: tensors[f"{DOWN}.g_idx"][5].fill_(-1))
    with pytest.raises(fp8q.CheckpointError, match=f"{DOWN}.weight has a g_idx that names a group with no scale"):
        fp8q.load(tmp_path)


@pytest.mark.parametrize("case", ["gptq", "awq", "packed-int4-zeros-g_idx"])
def test_a_missing_companion_is_damage(tmp_path, case):
    save_as(tmp_path, llama(1), LAYOUTS[case])
    whole = {name: tensor.clone() for name, tensor in stored(tmp_path).items()}
    for name in (name for name in whole if name.startswith(DOWN) and (case, name) != ("gptq", f"{DOWN}.g_idx")):
        save(tmp_path, {key: tensor for key, tensor in whole.items() if key != name}, config=None)
        assert DOWN in fp8q.inspect(tmp_path).problems[0], name


@pytest.mark.parametrize(("options", "least_db"), [({}, 28), ({"format": "native"}, 200)], ids=str)
def test_a_plain_cast_of_any_shape(tmp_path, options, least_db):
    shapes = {"blocks.0.fc.weight": (128, 128), "blocks.0.fc.bias": (128,), "conv.weight": (8, 4, 3, 3), "one": ()}
    tensors = {name: (noise(*shape) * 100).to(FP8) for name, shape in (shapes | {"mix.weight": (1, 8, 4)}).items()}
    theirs = save(tmp_path / "theirs", tensors, config=None)
    assert_holds(fp8q.load(theirs), tensors)
    result = quantize(theirs, **options)
    assert fp8q.verify(result.output, device="cpu").problems == []
    assert all(sqnr(tensors[name], value) > least_db for name, value in fp8q.load(result.output).items())


def test_a_report_names_the_worst_tensor_of_a_format_that_is_only_read(tmp_path):
    weights = llama(2)
    weights[f"{DOWN}.weight"][:, ::128] = 0.15
    save_as(tmp_path / "theirs", weights, gptq())
    fp8q.verify(tmp_path / "theirs", save(tmp_path / "source", weights), html=tmp_path / "report.html", device="cpu")
    assert f"--skip {DOWN}.weight" in (tmp_path / "report.html").read_text()


def test_the_pieces_of_a_table_share_one_scale(tmp_path):
    table, codes = "model.layers.0.ngram_embedding", (noise(2, 64, 160) * 1000).to(FP8)
    pieces = {f"{table}.shard_{number}.weight": piece for number, piece in enumerate(codes)}
    config = CONFIG | {"quantization_config": layouts.BLOCKS}
    folder = save(
        tmp_path,
        {name: t.clone() for name, t in pieces.items()} | {f"{table}.weight_scale": torch.tensor([0.25])},
        config,
    )
    assert_holds(fp8q.load(folder), {name: piece.float() / 4 for name, piece in pieces.items()})


def refused_by_name(folder, name):
    commands = [fp8q.inspect, fp8q.load, quantize, partial(fp8q.dequantize, output=folder.with_name("dense"))]
    for command in (*commands, partial(fp8q.verify, source=save(folder.with_name("source"), llama(1)))):
        with pytest.raises(fp8q.CheckpointError, match=f"{name}.*, which fp8q does not read"):
            command(folder)


@pytest.mark.parametrize(
    ("layout", "change", "name"),
    [
        (gptq(), {"bits": 3}, "gptq with 3-bit codes"),
        (gptq(), {"checkpoint_format": "marlin"}, "gptq with the marlin layout"),
        (gptq(), {"quant_method": "auto-round"}, "auto-round"),
        (awq(), {"version": "GEMV"}, "awq with the gemv layout"),
        (packed(), {"format": "marlin-24"}, "compressed-tensors with marlin-24"),
        (packed(), packed(bits=2).declared, "compressed-tensors with pack-quantized int2"),
    ],
)
def test_another_variant_is_refused_by_its_name(tmp_path, layout, change, name):
    save_as(tmp_path / "theirs", llama(1), layout)
    edit_json(tmp_path / "theirs/config.json", lambda config: config["quantization_config"].update(change))
    refused_by_name(tmp_path / "theirs", name)


@pytest.mark.parametrize(
    ("leaves", "declared", "name"),
    [
        (("weight", "weight_scale"), {"quant_method": "mxfp4"}, "mxfp4 with U8 codes"),
        (("weight", "weight_scale_inv"), layouts.BLOCKS, "fp8 with U8 codes"),
        (("blocks", "scales"), None, "gpt-oss's reference code"),
    ],
)
def test_unknown_codes_are_not_called_damage(tmp_path, leaves, declared, name):
    tensors = {f"{DOWN}.{leaf}": torch.ones(64, 64, dtype=torch.uint8) for leaf in leaves}
    refused_by_name(save(tmp_path / "theirs", tensors, CONFIG | {"quantization_config": declared}), name)


@pytest.mark.parametrize(("rows", "scale_rows"), [(1408, 12), (448, 4)], ids=["more scales", "as many"])
def test_mimos_blocks_are_refused_by_their_name(tmp_path, rows, scale_rows):
    name = "model.layers.0.self_attn.qkv_proj.weight"
    tensors = {name: torch.ones(rows, 128).to(FP8), f"{name}_scale_inv": torch.ones(scale_rows, 1)}
    config = CONFIG | {"model_type": "mimo_v2", "quantization_config": layouts.BLOCKS}
    refused_by_name(save(tmp_path / "theirs", tensors, config), "MiMo's blocks")
