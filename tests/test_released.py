"""What a release wrote opens in every later one. The files under `released` are never regenerated.

`1` is from release 0.1.0. `0.2.0` has what that release added, from a one-layer mixture of experts:

- `calibrated` has GPTQ, smoothing, input and KV cache scales, split experts, the figures of `eval` and a card.
- `modelopt` is its conversion to that format.
- `int4` has one rounded weight.
"""

import json
import pickle
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import fp8q
from fp8q._output.checksum import PIECE_BYTES, piece_rows
from tests import reference
from tests.models import raw, stored

VERSION_1 = Path(__file__).with_name("released") / "1"
RELEASE_0_2 = VERSION_1.with_name("0.2.0")


@pytest.mark.parametrize("name", ["native", "compressed-tensors"])
def test_a_version_1_output_verifies_and_loads_as_it_was_measured(name):
    result = fp8q.verify(VERSION_1 / name)
    assert result.ok and result.checksums > 20
    original, loaded = stored(VERSION_1 / "source"), fp8q.load(VERSION_1 / name, "float32")
    assert set(loaded) == set(original)
    for row in json.loads((VERSION_1 / name / "fp8q-manifest.json").read_text())["tensors"]:
        before, after = original[row["name"]].float(), loaded[row["name"]]
        if row["scheme"]:
            assert reference.sqnr_db(before, after) == pytest.approx(row["sqnr_db"], abs=0.01)
        else:
            assert raw(before) == raw(after)


def test_a_version_1_importance_file_still_weights_the_search(tmp_path):
    weighted = fp8q.quantize(VERSION_1 / "source", tmp_path / "a", importance=VERSION_1 / "importance.safetensors")
    plain = fp8q.quantize(VERSION_1 / "source", tmp_path / "b", scales="search")
    assert "does not cover" not in " ".join(weighted.notices) and weighted.sqnr_db != plain.sqnr_db


def test_pieces_are_cut_as_version_1_checksums_assume():
    assert PIECE_BYTES == 16_777_216
    assert [piece_rows(14336, 1), piece_rows(14336, 128), piece_rows(2**20, 128)] == [585, 512, 128]


# The fields of each result in release 0.1.0, in their order.
FIELDS_0_1 = {
    "Calibration": "output source tokens covered uncovered device seconds notices",
    "Conversion": "output format architecture dry_run input_bytes output_bytes sqnr_db tensor_parallel engines devices "
    "resumed_bytes seconds notices tensors",
    "Evaluation": "output source format kl top1_agreement perplexity source_perplexity tokens device seconds notices",
    "Inspection": "source format schemes bytes weights bits_per_weight tensor_parallel engines problems notices "
    "tensors",
    "TensorReport": "name shape scheme reason input_bytes output_bytes sqnr_db max_abs_error",
    "Verification": "ok problems output source format checksums sqnr_db max_abs_error input_bytes output_bytes seconds "
    "notices tensors kept",
}


@pytest.mark.parametrize("name", FIELDS_0_1)
def test_a_result_that_0_1_pickled_has_every_field(name):
    result_class, names = getattr(fp8q, name), FIELDS_0_1[name].split()
    earlier = object.__new__(result_class)
    vars(earlier).update(zip(names, names, strict=True))
    restored = pickle.loads(pickle.dumps(earlier))
    assert asdict(restored) == asdict(result_class(*names))


def recorded(name):
    return json.loads((RELEASE_0_2 / name / "fp8q-manifest.json").read_text())


def smoothed(weights, folds):
    """The weights with the manifest's folds applied, as the manual describes them."""
    for fold in folds:
        factors = torch.tensor([2.0 ** (int(digit) - 3) for digit in fold["exponents"]])
        for name, axis in fold["divided"].items():
            weights[name].movedim(axis, -1)[..., -len(factors) :] /= factors
        for name, axis in fold["multiplied"].items():
            weights[name].movedim(axis, -1).mul_(factors)
    return weights


@pytest.mark.parametrize(
    ("name", "methods"),
    [("calibrated", {"gptq", "smooth", "copy"}), ("modelopt", {"repack", "copy"}), ("int4", {"round", "copy"})],
)
def test_a_0_2_output_verifies_by_its_methods(name, methods):
    result = fp8q.verify(RELEASE_0_2 / name)
    assert result.problems == [] and result.checksums > 10
    assert {tensor.method for tensor in result.tensors + result.kept} == methods
    assert fp8q.verify(RELEASE_0_2 / name, RELEASE_0_2 / "source").problems == []


@pytest.mark.parametrize(("name", "made_as"), [("calibrated",) * 2, ("modelopt", "calibrated"), ("int4",) * 2])
def test_a_0_2_output_loads_as_it_was_measured(name, made_as):
    manifest, loaded = recorded(made_as), fp8q.load(RELEASE_0_2 / name, "float32")
    original = {key: tensor.float() for key, tensor in stored(RELEASE_0_2 / "source").items()}
    original = smoothed(original, manifest.get("smoothing", []))
    assert set(loaded) == set(original)
    for row in manifest["tensors"]:
        before, after = original[row["name"]], loaded[row["name"]]
        if row["scheme"]:
            assert reference.sqnr_db(before, after) == pytest.approx(row["sqnr_db"], abs=0.01)
        else:
            assert raw(before) == raw(after)


def test_a_0_2_output_keeps_its_activation_scales_through_a_conversion(tmp_path):
    result = fp8q.quantize(RELEASE_0_2 / "modelopt", tmp_path / "out", format="compressed-tensors")
    before, after = stored(RELEASE_0_2 / "calibrated"), stored(tmp_path / "out")
    scales = [name for name in before if name.endswith((".input_global_scale", ".k_scale", ".v_scale"))]
    assert len(scales) == 12 and result.calibration is None
    for name in scales:
        assert after[name].item() == pytest.approx(before[name].item(), rel=2**-22)


def test_a_0_2_card_is_rewritten_in_place_with_its_evaluation(tmp_path):
    folder = shutil.copytree(RELEASE_0_2 / "calibrated", tmp_path / "renamed")
    [figures] = json.loads((folder / "fp8q-eval.json").read_text())["evaluations"]
    assert fp8q.card(folder).evaluations == 1
    text = (folder / "README.md").read_text()
    assert "# renamed" in text and "# calibrated" not in text
    assert text.count(f"| {figures['served_kl']:.4g} |") == 1
