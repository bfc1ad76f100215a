"""Input that looks odd, and must work."""

import json
import os
import stat

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import fp8q
from fp8q._schemes import SCHEMES
from tests.models import CONFIG, contents, llama, noise, raw, save, stored

NAME = "model.layers.0.mlp.down_proj.weight"


def round_trip(tmp_path, weight, name="out", **options):
    config = CONFIG | {"dtype": str(weight.dtype).removeprefix("torch.")}
    fp8q.quantize(save(tmp_path / f"{name}-source", {NAME: weight}, config), tmp_path / name, **options)
    return fp8q.load(tmp_path / name)[NAME]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_zeros_come_back_as_zeros_under_positive_scales(tmp_path, scheme):
    weight = torch.zeros(256, 256, dtype=torch.bfloat16)
    weight[3, 5] = 1
    restored = round_trip(tmp_path, weight, scheme=scheme)
    # int4 has the codes -8 to 7, so its scale is amax / 7.5, and a positive amax lies half a step from its code.
    torch.testing.assert_close(restored, weight, rtol=1 / 15 if scheme == "int4" else 0.01, atol=0)
    scales = stored(tmp_path / "out")[f"{NAME}_scale"]
    if scales.dtype != torch.uint8:
        assert (scales.float() > 0).all() and (1 / scales.float()).isfinite().all()
    assert fp8q.verify(tmp_path / "out").ok


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_tensor_of_only_zeros(tmp_path, scheme):
    assert not round_trip(tmp_path, torch.zeros(128, 128, dtype=torch.bfloat16), scheme=scheme).any()
    result = fp8q.verify(tmp_path / "out")
    assert result.ok and result.sqnr_db is None


@pytest.mark.parametrize("scheme", SCHEMES)
def test_codes_do_not_depend_on_magnitude(tmp_path, scheme):
    codes = []
    for name, factor in (("one", 1), ("tiny", 2.0**-20)):
        round_trip(tmp_path, noise(128, 256) * factor, name, scheme=scheme)
        codes.append(max(stored(tmp_path / name).values(), key=torch.numel))
    assert raw(codes[0]) == raw(codes[1])


@pytest.mark.parametrize("scheme", ["fp8-row", "mxfp8", "int8-row", "nvfp4"])
@pytest.mark.parametrize(
    ("dtype", "amaxes"), [(torch.float16, (6e-8, 65504)), (torch.float32, (1e-40, 3.4e38))], ids=str
)
def test_extreme_weights_stay_finite_in_the_models_dtype(tmp_path, scheme, dtype, amaxes):
    shape = noise(64, 64, dtype=torch.float64)
    shape /= shape.abs().amax(1, keepdim=True)
    weight = torch.cat([shape * amax for amax in amaxes]).to(dtype)
    round_trip(tmp_path, weight, scheme=scheme)
    exact = fp8q.load(tmp_path / "out", torch.float32)[NAME]
    assert exact.to(dtype).isfinite().all()
    assert fp8q.verify(tmp_path / "out").ok


def test_mxfp8_rounds_its_scale_up_instead_of_clipping(tmp_path):
    weight = torch.zeros(64, 64, dtype=torch.bfloat16)
    weight[0, 0] = 500
    assert round_trip(tmp_path, weight, scheme="mxfp8")[0, 0] == 512
    assert stored(tmp_path / "out")[f"{NAME}_scale"][0, 0] == 128


@pytest.mark.parametrize(("scheme", "scale"), [("fp8-tensor", "weight_scale"), ("nvfp4", "weight_global_scale")])
def test_a_fused_set_shares_its_scale_across_shards(tmp_path, scheme, scale):
    tensors = llama(layers=1)
    tensors["model.layers.0.self_attn.k_proj.weight"][7, 7] = 3.5
    fp8q.quantize(save(tmp_path / "model", tensors, shards=9), tmp_path / "out", scheme=scheme)
    found = [stored(tmp_path / "out")[f"model.layers.0.self_attn.{leaf}_proj.{scale}"].item() for leaf in "qkvo"]
    assert found[:3] == [3.5 / 448 if scheme == "fp8-tensor" else 2688 / 3.5] * 3
    assert found[3] != found[0]


def test_every_other_tensor_is_copied_byte_for_byte(tmp_path):
    odd = {
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
        "mask": torch.tensor([True, False, True]),
        "model.layers.0.ids.weight": torch.arange(4096).view(64, 64),
        "double": torch.tensor([float("nan"), float("inf")], dtype=torch.float64),
        "mtp.fc.weight": noise(128, 128),
    }
    fp8q.quantize(save(tmp_path / "model", llama(1) | odd, shards=2), tmp_path / "out")
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    for found in (stored(tmp_path / "out"), fp8q.load(tmp_path / "out")):
        for name, tensor in odd.items():
            assert (found[name].dtype, found[name].shape, raw(found[name])) == (tensor.dtype, tensor.shape, raw(tensor))
    assert set(index["weight_map"]) == set(stored(tmp_path / "out"))
    assert fp8q.verify(tmp_path / "out").ok


@pytest.mark.parametrize("metadata", [None, {"format": "pt", "note": "ünïcode"}])
def test_unaligned_data_is_read_and_metadata_carried_over(tmp_path, metadata):
    clean, odd = save(tmp_path / "clean", llama(1)), save(tmp_path / "odd", {})
    save_file(llama(1), odd / "model.safetensors", metadata)
    data = (odd / "model.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")
    shifted = (length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :]
    (odd / "model.safetensors").write_bytes(shifted)
    got, want = (stored(fp8q.quantize(folder).output) for folder in (odd, clean))
    assert {name: raw(tensor) for name, tensor in got.items()} == {name: raw(tensor) for name, tensor in want.items()}
    assert safe_open(tmp_path / "odd-fp8-row/model.safetensors", "pt").metadata() == metadata


def test_companion_files_travel_and_other_weights_stay(source, tmp_path):
    copied = ["tokenizer.json", "LICENSE", "modeling_x.py", "templates/tool use é.jinja", "2_Dense/model.safetensors"]
    left = [
        "consolidated.safetensors",
        "pytorch_model.bin",
        "original/consolidated.00.pth",
        "m.gguf",
        "onnx/model.onnx",
    ]
    for name in [*copied, *left, ".git/config", ".cache/x", "pytorch_model.bin.index.json"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(name.encode() * 3)
    (source / "empty.txt").touch()
    os.mkfifo(source / "pipe")
    result = fp8q.quantize(source, tmp_path / "out")
    others = {
        name: data for name, data in contents(tmp_path / "out").items() if not name.startswith(("model-", "model."))
    }
    assert set(others) == {*copied, "empty.txt", "config.json", "fp8q-manifest.json"}
    assert all(others[name] == name.encode() * 3 for name in copied)
    assert "consolidated.safetensors" in " ".join(result.notices)
    assert fp8q.verify(tmp_path / "out").ok


def test_a_read_only_snapshot_of_links_gives_real_files(source, tmp_path):
    (source / "vocab.txt").write_text("a")
    snapshot = tmp_path / "my modèle"
    snapshot.mkdir()
    for path in source.iterdir():
        (snapshot / path.name).symlink_to(path)
        path.chmod(0o444)
    snapshot.chmod(0o555)
    output = tmp_path / "my modèle-fp8-row"
    assert fp8q.quantize(snapshot).output == str(output)
    assert all(not path.is_symlink() and path.stat().st_mode & stat.S_IWUSR for path in output.iterdir())
    assert fp8q.verify(output).ok


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_as_editors_save_it_gives_the_same_output(source, tmp_path, encoding):
    (source / "config.json").write_text(json.dumps(CONFIG | {"_name_or_path": "modèle", "limit": [0, float("inf")]}))
    fp8q.quantize(source, tmp_path / "clean", scheme="fp8-block")
    for path in source.glob("*.json"):
        text = json.dumps(dict(reversed(json.loads(path.read_text()).items())), indent="\t", ensure_ascii=False)
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    fp8q.quantize(source, tmp_path / "saved", scheme="FP8_BLOCK")
    assert contents(tmp_path / "saved") == contents(tmp_path / "clean")


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_scales_are_values_of_the_configs_dtype(tmp_path, key):
    config = {name: value for name, value in CONFIG.items() if name != "dtype"} | {key: "bfloat16"}
    fp8q.quantize(save(tmp_path / "model", llama(1, dtype=torch.float32), config), tmp_path / "out")
    scales = stored(tmp_path / "out")[f"{NAME}_scale"]
    assert torch.equal(scales.bfloat16().float(), scales)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_files_follow_the_umask(source, tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        fp8q.quantize(source, tmp_path / "out")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out").iterdir()} == {mode}
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o777 & ~umask


def test_a_tensor_that_the_index_omits_is_kept_with_a_notice(source, tmp_path):
    index = json.loads((source / "model.safetensors.index.json").read_text())
    del index["weight_map"]["model.norm.weight"]
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "model.norm.weight" in " ".join(fp8q.quantize(source, tmp_path / "out").notices)
    assert "model.norm.weight" in stored(tmp_path / "out")


def test_one_file_gives_a_native_folder_beside_it(tmp_path):
    save_file(llama(1), tmp_path / "weights.safetensors")
    (tmp_path / "unrelated.txt").write_text("private")
    assert fp8q.quantize(tmp_path / "weights.safetensors").format == "native"
    output = tmp_path / "weights-fp8-row"
    assert set(contents(output)) == {"weights.safetensors", "weights.safetensors.index.json", "fp8q-manifest.json"}
    assert fp8q.verify(output).ok


def test_an_output_inside_the_source_is_not_copied_into_the_next(source):
    fp8q.quantize(source, source / "first")
    fp8q.quantize(source, source / "second")
    assert contents(source / "first") == contents(source / "second")


def test_parameters_named_like_scales_survive(tmp_path):
    layer = "model.layers.0"
    names = ["self_attn.q_scale", "self_attn.k_scale", "mlp.down_proj.input_scale", "input_layernorm.weight_scale"]
    own = {f"{layer}.{name}": noise(size) for name, size in zip(names, (64, 1, 1, 256), strict=True)}
    output = fp8q.quantize(save(tmp_path / "model", llama(1) | own)).output
    assert fp8q.verify(output).ok
    assert set(own) <= set(stored(fp8q.dequantize(output, tmp_path / "back").output))


def test_another_tools_activation_scales_are_left_out_with_a_notice(source, tmp_path):
    fp8q.quantize(source, tmp_path / "out")
    scale, config = "model.layers.0.mlp.down_proj.input_scale", json.loads((tmp_path / "out/config.json").read_text())
    theirs = save(tmp_path / "theirs", stored(tmp_path / "out") | {scale: torch.ones(1)}, config)
    result = fp8q.dequantize(theirs, tmp_path / "back")
    assert scale in " ".join(result.notices) and set(stored(result.output)) == set(llama())


def test_dequantize_names_its_dtype_in_a_config_that_had_none(tmp_path):
    config = {key: value for key, value in CONFIG.items() if key != "dtype"}
    fp8q.dequantize(
        fp8q.quantize(save(tmp_path / "model", llama(1), config)).output, tmp_path / "back", dtype="float32"
    )
    assert json.loads((tmp_path / "back/config.json").read_text()) == config | {"dtype": "float32"}


def test_a_link_to_a_folder_is_reported_and_an_odd_name_is_copied(source, tmp_path):
    (source / "1_Pooling").symlink_to(tmp_path)
    (source / "c:notes.txt").write_text("notes")
    result = fp8q.quantize(source)
    assert "1_Pooling" in " ".join(result.notices) and fp8q.verify(result.output).ok


def test_one_shard_of_a_set_can_be_the_source(source, tmp_path):
    result = fp8q.quantize(source / "model-00001-of-00002.safetensors", tmp_path / "out")
    assert len(result.tensors) == 11 and fp8q.verify(result.output).ok


def test_a_poor_result_is_announced_by_quantize_and_by_verify(tmp_path):
    weight = noise(64, 8192)
    weight[:, 7] = 5
    result = fp8q.quantize(save(tmp_path / "model", {NAME: weight}), scheme="int8-row")
    assert f"--skip {NAME}" in result.notices[-1]
    checked = fp8q.verify(result.output)
    assert checked.ok and NAME in checked.notices[0]
    assert not fp8q.verify(result.output, min_sqnr=20).ok


def test_a_tensor_that_is_read_twice_is_counted_once(source):
    result = fp8q.quantize(source, scheme="fp8-tensor", device="cpu")
    assert result.devices == {"cpu": sum(tensor.input_bytes for tensor in result.tensors if tensor.scheme)}
