"""What a release wrote opens in every later one. The files under `released` are never regenerated."""

import json
from pathlib import Path

import pytest

import fp8q
from fp8q._output.checksum import PIECE_BYTES, piece_rows
from tests import reference
from tests.models import raw, stored

VERSION_1 = Path(__file__).with_name("released") / "1"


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
