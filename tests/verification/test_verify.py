import json
import random
import re
import shutil

import pytest
import torch
import xxhash
from safetensors.torch import save_file

import fp8q
from fp8q._schemes import SCHEMES
from tests import reference
from tests.models import llama, noise, save
from tests.verification.editing import MANIFEST, disown, edit_json, edit_tensors

NAME = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def output(source, tmp_path):
    (source / "vocab.txt").write_text("words " * 9)
    fp8q.quantize(source, tmp_path / "out", fsync=False)
    return tmp_path / "out"


def flip(path, at, bit=0):
    with open(path, "r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1 << bit]))


def test_figures_are_measured_and_not_taken_from_the_manifest(output):
    edit_json(output / MANIFEST, lambda m: [row.update(sqnr_db=99.0, max_abs_error=0.0) for row in m["tensors"]])
    result, original, restored = fp8q.verify(output), llama(), fp8q.load(output, torch.float32)
    assert result.ok and len(result.tensors) == 14 and len(result.kept) == 7
    figures = [report.sqnr_db for report in result.tensors]
    assert figures == sorted(figures)
    assert figures == pytest.approx([reference.sqnr_db(original[r.name], restored[r.name]) for r in result.tensors])
    both = (torch.cat([weights[r.name].flatten() for r in result.tensors]) for weights in (original, restored))
    assert result.sqnr_db == pytest.approx(reference.sqnr_db(*both))
    assert len(fp8q.verify(output, min_sqnr=40).problems) == 14


def test_checksums_are_as_documented(tmp_path):
    tensors = {"model.layers.0.mlp.fc.weight": noise(17_000, 512), "table": noise(9_000_000)}
    (save(tmp_path / "model", tensors) / "vocab.txt").write_bytes(vocabulary := b"word " * 4_000_000)
    fp8q.quantize(tmp_path / "model", tmp_path / "out")
    total = xxhash.xxh3_64_intdigest(vocabulary[: 2**24]) + xxhash.xxh3_64_intdigest(vocabulary[2**24 :], 2**24)
    assert json.loads((tmp_path / "out" / MANIFEST).read_text())["files"][-1]["checksum"] == f"{total % 2**64:016x}"
    data = (tmp_path / "out/model.safetensors").read_bytes()
    for row in json.loads((tmp_path / "out" / MANIFEST).read_text())["tensors"]:
        for extent in row["stored"]:
            own, piece = data[extent["offset"] :][: extent["size"]], extent["piece_bytes"]
            total = sum(xxhash.xxh3_64_intdigest(own[at : at + piece], at) for at in range(0, len(own), piece))
            assert len(own) > piece and extent["checksum"] == f"{total % 2**64:016x}"


@pytest.mark.parametrize("checksums_only", [False, True])
def test_any_flipped_bit_is_found_and_placed(output, checksums_only):
    manifest, generator = json.loads((output / MANIFEST).read_text()), random.Random(0)
    places = [(row["name"], row["name"], 0, row["checked_bytes"]) for row in manifest["files"]] * 12
    places += [(e["name"], e["file"], e["offset"], e["size"]) for row in manifest["tensors"] for e in row["stored"]]
    for name, file, offset, size in places:
        spot = offset + generator.randrange(size), generator.randrange(8)
        flip(output / file, *spot)
        problems = fp8q.verify(output, checksums_only=checksums_only).problems
        assert name in problems[0] and "damaged" in problems[0]
        assert "source has changed" not in " ".join(problems)
        flip(output / file, *spot)
    assert fp8q.verify(output, checksums_only=checksums_only).ok


@pytest.mark.parametrize(
    "name", ["model-00002-of-00002.safetensors", "config.json", "vocab.txt", "model.safetensors.index.json"]
)
@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_a_deleted_or_cut_file_is_named(output, name, spoil):
    spoil(output / name)
    assert name in fp8q.verify(output).problems[0]


def test_an_added_shard_is_named_and_a_readme_is_not(output):
    (output / "README.md").write_text("A model card, added later.")
    assert fp8q.verify(output).ok
    save_file({}, output / "model.safetensors")
    assert "model.safetensors is not part" in fp8q.verify(output, checksums_only=True).problems[0]


def test_a_moved_source_is_reported_as_that(source, output, tmp_path):
    shutil.move(source, tmp_path / "elsewhere")
    with pytest.raises(fp8q.CheckpointError, match=r"source .* has moved.*--source"):
        fp8q.verify(output)
    assert fp8q.verify(output, checksums_only=True).ok
    assert fp8q.verify(output, tmp_path / "elsewhere").ok


@pytest.mark.parametrize("name", [NAME, "model.norm.weight"])
@pytest.mark.parametrize("change", [lambda t: t * 1.01, lambda t: t[:-1], lambda t: t.half()])
def test_a_changed_source_is_reported_as_that(source, output, name, change):
    edit_tensors(source, name, lambda tensors: tensors.update({name: change(tensors[name])}))
    (problem,) = fp8q.verify(output).problems
    assert "source has changed" in problem and name in problem


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("doublings", [1, -1])
def test_one_wrong_scale_fails_without_any_checksum(source, tmp_path, scheme, doublings):
    output = tmp_path / "out"
    fp8q.quantize(source, output, scheme=scheme, fsync=False)
    disown(output)
    assert fp8q.verify(output, source).ok

    def spoil(tensors):
        scales = tensors[f"{NAME}_scale"].view(-1)
        if scales.element_size() > 1:
            scales[0] *= 2.0**doublings
        elif scales.dtype == torch.uint8:
            scales[0] = int(scales[0]) + doublings
        else:
            least = scales.float().argmin()
            scales.view(torch.uint8)[least] = int(scales.view(torch.uint8)[least]) + 8 * doublings

    edit_tensors(output, f"{NAME}_scale", spoil)
    (problem,) = fp8q.verify(output, source).problems
    assert NAME in problem


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.norm.weight", lambda t: t["model.norm.weight"].mul_(2), "differs from the source's"),
        ("model.norm.weight", lambda t: t.pop("model.norm.weight"), "missing from the output"),
        ("model.norm.weight", lambda t: t.update({"model.norm.weight2": noise(1)}), "not in the source"),
        (NAME, lambda t: t.pop(f"{NAME}_scale"), "weight_scale is missing"),
        (NAME, lambda t: t[f"{NAME}_scale"].fill_(float("nan")), "NaN or Inf"),
    ],
)
def test_faults_in_another_tools_output(source, output, name, change, message):
    disown(output)
    edit_tensors(output, name, change)
    result = fp8q.verify(output, source)
    assert any(name in problem and re.search(message, problem) for problem in result.problems)
    json.dumps(result, default=vars, allow_nan=False)


def test_config_and_tensors_must_agree(source, output):
    disown(output)
    group = lambda config: config["quantization_config"]["config_groups"]["group_0"]  # noqa: E731
    edit_json(output / "config.json", lambda config: group(config)["weights"].update(strategy="tensor"))
    assert NAME in " ".join(fp8q.verify(output, source).problems)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["files"][0].update(name="../model/config.json"), "leaves the folder"),
        (lambda m: m["tensors"][0]["stored"][0].update(file="/etc/hostname"), "leaves the folder"),
        (lambda m: m["source"].update(path="/somewhere/else"), "leaves the folder"),
        (lambda m: m.update(format_version=2), "newer"),
        (lambda m: m["tensors"].pop(), "offset or size"),
        (lambda m: m["tensors"][0]["stored"][0].update(piece_bytes=0), "piece_bytes"),
        (lambda m: [e.update(piece_bytes=1) for row in m["tensors"] for e in row["stored"]], "past the limit"),
        (lambda m: m.update(tensors=[None]), r"damaged: .*tensors\[0\]"),
        (lambda m: m["tensors"][5].update(source_checksum="x"), r"tensors\[5\].source_checksum"),
        (lambda m: m["files"][1].update(size=-1), r"files\[1\].size"),
    ],
)
def test_a_bad_manifest_is_refused(output, change, message):
    edit_json(output / MANIFEST, change)
    with pytest.raises(fp8q.CheckpointError, match=message):
        fp8q.verify(output)


def test_the_manifest_holds_no_absolute_path_and_moves_with_its_source(output, tmp_path, tmp_path_factory):
    assert str(tmp_path) not in (output / MANIFEST).read_text()
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "both")
    assert fp8q.verify(moved / "out").source == str(moved / "model")


@pytest.mark.parametrize("card", ["# The FP8 version of my model", "# Card"], ids=["longer", "same size"])
def test_an_edited_model_card_is_only_a_notice(source, tmp_path, card):
    (source / "README.md").write_text("# card")
    fp8q.quantize(source, tmp_path / "out", fsync=False)
    (tmp_path / "out/README.md").write_text(card)
    for checksums_only in (False, True):
        result = fp8q.verify(tmp_path / "out", checksums_only=checksums_only)
        assert result.ok and "README.md" in result.notices[0]


@pytest.mark.parametrize("manifest", [True, False], ids=["manifest", "no manifest"])
@pytest.mark.parametrize("kind", ["itself", "link", "copy", "bfloat16", "float32"])
def test_nothing_vouches_for_itself(output, tmp_path, kind, manifest):
    other = output if kind == "itself" else tmp_path / "other"
    if kind == "link":
        other.symlink_to(output)
    elif kind == "copy":
        shutil.copytree(output, other)
    elif kind != "itself":
        fp8q.dequantize(output, other, dtype=kind, fsync=False)
    if not manifest:
        disown(output)
    [problem] = fp8q.verify(output, other).problems
    assert "--source" in problem


def test_a_source_that_another_tool_dequantized_gets_a_notice(output, tmp_path):
    other = save(tmp_path / "other", fp8q.load(output))
    disown(output)
    result = fp8q.verify(output, other)
    assert result.ok and "already quantized" in result.notices[0]


def test_a_quantized_source_vouches_for_what_was_made_from_it(source, output, tmp_path):
    fp8q.dequantize(output, tmp_path / "dense", fsync=False)
    fp8q.quantize(output, tmp_path / "again", scheme="int8-row", fsync=False)
    assert fp8q.verify(tmp_path / "dense").ok and fp8q.verify(tmp_path / "again").ok
    assert fp8q.verify(tmp_path / "again", source).ok
    disown(tmp_path / "again")
    assert fp8q.verify(tmp_path / "again", output).ok


def test_a_parameter_named_like_a_cache_scale_is_compared(tmp_path):
    name = "model.layers.0.self_attn.k_scale"
    source = save(tmp_path / "model", llama(1) | {name: noise(1)})
    fp8q.quantize(source, tmp_path / "out", fsync=False)
    disown(tmp_path / "out")
    result = fp8q.verify(tmp_path / "out", source)
    assert result.ok and name in [tensor.name for tensor in result.kept]
