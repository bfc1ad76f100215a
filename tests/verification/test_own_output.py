"""Whatever `quantize` writes, `verify` accepts. What it could not accept is refused beforehand."""

import json
import os

import pytest

import fp8q
from fp8q._checkpoint import json_text
from tests.models import CONFIG, llama, run, save

ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


def test_a_config_is_not_escaped_past_the_limit(source, tmp_path, monkeypatch):
    labels = {str(number): "标签" * 20 for number in range(100)}
    (source / "config.json").write_text(json.dumps(CONFIG | {"id2label": labels}, ensure_ascii=False), "utf-8")
    monkeypatch.setattr(json_text, "MAX_CONFIG_BYTES", 20_000)
    fp8q.quantize(source, tmp_path / "out", fsync=False)
    assert fp8q.verify(tmp_path / "out").ok
    assert json.loads((tmp_path / "out/config.json").read_bytes())["id2label"] == labels


@pytest.mark.parametrize(
    ("limit", "name"),
    [("MAX_CONFIG_BYTES", "config.json"), ("MAX_INDEX_BYTES", "model.safetensors.index.json")],
)
def test_a_document_that_would_outgrow_its_limit_is_refused(source, monkeypatch, limit, name):
    monkeypatch.setattr(json_text, limit, (source / name).stat().st_size)
    with pytest.raises(fp8q.CheckpointError, match=f"the output's {name} would take"):
        fp8q.quantize(source, dry_run=True)


def test_a_header_that_would_outgrow_its_limit_is_refused(tmp_path, monkeypatch):
    source = save(tmp_path / "model", llama())
    size = int.from_bytes((source / "model.safetensors").read_bytes()[:8], "little")
    monkeypatch.setattr(json_text, "MAX_HEADER_BYTES", size)
    with pytest.raises(fp8q.CheckpointError, match=r"the output's header of model\.safetensors would take"):
        fp8q.quantize(source, dry_run=True)


@pytest.mark.parametrize("name", ["\\notes.txt", "a\\..\\notes.txt"])
def test_a_name_that_no_manifest_may_hold_is_left_behind(source, tmp_path, name):
    (source / name).write_text("notes")
    result = fp8q.quantize(source, tmp_path / "out", fsync=False)
    assert any(name in notice for notice in result.notices) and fp8q.verify(tmp_path / "out").ok


def test_a_shard_with_such_a_name_is_refused(tmp_path):
    source = save(tmp_path / "model", llama(1))
    (source / "model.safetensors").rename(source / "\\model.safetensors")
    with pytest.raises(fp8q.CheckpointError, match="Rename"):
        fp8q.quantize(source, dry_run=True)


def test_the_locale_may_change_between_quantize_and_verify(tmp_path):
    source = save(tmp_path / "modèle", llama(1))
    (source / "说明.txt").write_text("notes")
    assert run("quantize", source, "-o", tmp_path / "from-ascii", env=os.environ | ASCII).returncode == 0
    assert fp8q.verify(tmp_path / "from-ascii").problems == []
    fp8q.quantize(source, tmp_path / "from-utf8", fsync=False)
    assert run("verify", tmp_path / "from-utf8", env=os.environ | ASCII).returncode == 0
