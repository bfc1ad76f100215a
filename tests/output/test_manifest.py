import dataclasses
import json
from pathlib import Path

import msgspec
import pytest

import fp8q
from fp8q._checkpoint.folder import MANIFEST, LocalFolder
from fp8q._output.manifest_reading import read_manifest


@pytest.fixture
def output(source):
    return Path(fp8q.quantize(source).output)


def edit(output, change):
    document = json.loads((output / MANIFEST).read_text())
    change(document)
    (output / MANIFEST).write_text(json.dumps(document))


def test_optional_fields_are_written_and_read_back(output):
    manifest = read_manifest(LocalFolder(output))
    assert b"".join(manifest.render()) == (output / MANIFEST).read_bytes()
    manifest.calibration = {"seed": 7}
    manifest.tensors[3] = msgspec.structs.replace(manifest.tensors[3], method="gptq", reason="a\nb é \udcff")
    (output / MANIFEST).write_bytes(b"".join(manifest.render()))
    assert (output / MANIFEST).read_bytes().isascii()
    assert read_manifest(LocalFolder(output)) == manifest


def test_a_later_releases_fields_are_ignored(output):
    before = read_manifest(LocalFolder(output))
    edit(output, lambda m: [row.update(later=[1]) for row in (m, m["files"][0], m["tensors"][0])])
    assert read_manifest(LocalFolder(output)) == before


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m["tensors"][4].update(source_checksum="0" * 16),
        lambda m: m["tensors"][4].update(shape=[1, 2]),
        lambda m: m["tensors"][4].update(dtype="F16"),
        lambda m: m["tensors"][4].update(name="other"),
        lambda m: m["options"].update(source_format="fp8"),
    ],
)
def test_a_damaged_record_of_the_source_is_not_blamed_on_the_source(output, change):
    edit(output, change)
    with pytest.raises(fp8q.CheckpointError, match="the manifest is damaged"):
        fp8q.verify(output)


def test_a_report_has_every_field_and_the_figures_of_its_entry(source):
    result = fp8q.quantize(source)
    for report, entry in zip(result.tensors, read_manifest(LocalFolder(Path(result.output))).tensors, strict=True):
        assert vars(report) == vars(dataclasses.replace(report))
        assert entry.sqnr_db == (report.sqnr_db and round(report.sqnr_db, 2))
