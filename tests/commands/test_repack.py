"""A change of format alone changes no value."""

import json

import pytest
import torch

import fp8q
from fp8q._verification.usual import verdicts
from tests.formats.tiny import save_tiny
from tests.models import raw, stored

CT = "compressed-tensors"


def values(folder):
    return dict(fp8q.load(folder, dtype="float32"))


def assert_same_values(first, second):
    before, after = values(first), values(second)
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before)


def methods(folder):
    manifest = json.loads((folder / "fp8q-manifest.json").read_text())
    return {entry["method"] for entry in manifest["tensors"] if entry["scheme"]}


@pytest.mark.parametrize(
    ("scheme", "start", "end"),
    [
        ("fp8-row", CT, "native"),
        ("fp8-row", "native", CT),
        ("fp8-block", "fp8", CT),
        ("fp8-block", CT, "fp8"),
        ("fp8-tensor", CT, "comfyui"),
        ("fp8-row", CT, "modelopt"),
        ("fp8-block", "modelopt", "fp8"),
        ("mxfp8", "modelopt", CT),
        ("mxfp8", "fp8", "comfyui"),
        ("mxfp8", "comfyui", "native"),
        ("mxfp8-swizzled", "native", CT),
        ("int8-row", CT, "comfyui"),
        ("nvfp4", CT, "native"),
        ("mxfp4", "native", CT),
        ("int4", "native", CT),
    ],
)
@pytest.mark.parametrize("named", [False, True], ids=["no scheme", "same scheme"])
def test_searched_codes_survive_a_change_of_format(source, tmp_path, scheme, start, end, named):
    first, second = tmp_path / "first", tmp_path / "second"
    fp8q.quantize(source, first, scheme=scheme, format=start, scales="search", skip="*.1.mlp.down_proj")
    options = {"scheme": scheme.removesuffix("-swizzled")} if named else {}
    result = fp8q.quantize(first, second, format=end, max_memory="600kB", **options)
    assert_same_values(first, second)
    assert (result.format, result.sqnr_db, methods(second)) == (end, None, {"repack"})
    assert fp8q.verify(second).ok


def test_a_round_trip_gives_the_same_bytes(source, tmp_path):
    fp8q.quantize(source, tmp_path / "a", scheme="nvfp4", rules=["*.down_proj=fp8-row", "lm_head=fp8-row"])
    fp8q.quantize(tmp_path / "a", tmp_path / "b", format="native")
    fp8q.quantize(tmp_path / "b", tmp_path / "c", format=CT)
    before, after = ({name: raw(t) for name, t in stored(tmp_path / folder).items()} for folder in "ac")
    assert before == after


@pytest.mark.parametrize(("start", "end"), [("native", CT), (CT, "native")])
def test_stacks_are_split_and_joined_without_loss(tmp_path, start, end):
    save_tiny(tmp_path / "model", "llama4_text", stacked=True)
    fp8q.quantize(tmp_path / "model", tmp_path / "first", format=start, scales="search")
    fp8q.quantize(tmp_path / "first", tmp_path / "second", format=end)
    assert_same_values(tmp_path / "first", tmp_path / "second")
    assert fp8q.verify(tmp_path / "second").ok


def test_stacks_that_the_format_cannot_hold_are_decoded_with_a_notice(tmp_path):
    save_tiny(tmp_path / "model", "qwen3_moe", stacked=True)
    fp8q.quantize(tmp_path / "model", tmp_path / "first", format="native")
    result = fp8q.quantize(tmp_path / "first", tmp_path / "second", format=CT, dry_run=True)
    assert any(notice.startswith("4 tensors will be decoded, and rounded") for notice in result.notices)


def test_only_the_tensors_that_change_scheme_are_rounded_again_and_the_cost_is_given(source, tmp_path):
    fp8q.quantize(source, tmp_path / "first", scales="search")
    result = fp8q.quantize(tmp_path / "first", tmp_path / "second", rules=["*.down_proj=fp8-block"])
    assert {tensor.scheme for tensor in result.tensors if tensor.sqnr_db} == {"fp8-block"}
    assert any("2 tensors must be rounded again" in notice and "3 dB" in notice for notice in result.notices)


def test_asking_for_powers_of_two_changes_the_scales(source, tmp_path):
    fp8q.quantize(source, tmp_path / "first", scheme="fp8-block", format=CT)
    fp8q.quantize(tmp_path / "first", tmp_path / "second", scheme="fp8-block", format="fp8", scales="pow2")
    scales = [t for name, t in stored(tmp_path / "second").items() if name.endswith("scale_inv")]
    assert scales and all((torch.frexp(t).mantissa == 0.5).all() for t in scales)


@pytest.mark.parametrize("format", ["modelopt", "comfyui"])
def test_a_global_scale_that_multiplies_is_the_reciprocal_and_the_cost_is_given(source, tmp_path, format):
    fp8q.quantize(source, tmp_path / "first", scheme="nvfp4", scales="search")
    result = fp8q.quantize(tmp_path / "first", tmp_path / "second", format=format)
    before, after = stored(tmp_path / "first"), stored(tmp_path / "second")
    module = "model.layers.1.mlp.up_proj"
    assert after[f"{module}.weight_scale_2"] == 1 / before[f"{module}.weight_global_scale"]  # as vLLM computes it
    assert result.sqnr_db > 135 and any("6 parts in 10^8" in notice for notice in result.notices)
    assert not verdicts(result.tensors)  # the summary would rank the noise of fp32
    assert methods(tmp_path / "second") == {"repack"} and fp8q.verify(tmp_path / "second").ok
