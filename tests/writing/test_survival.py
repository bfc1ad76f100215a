"""A run that dies at any write, sync or rename loses nothing, and the same command finishes it."""

import errno
import os
import shutil
import threading
from contextlib import ExitStack, contextmanager
from itertools import count, product
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import fp8q
from fp8q._checkpoint.checkpoint import read_checkpoint
from fp8q._checkpoint.folder import LocalFolder
from fp8q._checkpoint.importance import model_identity, render_importance
from fp8q._executor import executor
from fp8q._kernels.cpu.backend import CpuKernels
from fp8q._output import checksum, staging
from fp8q._writing import writeback
from fp8q._writing.journal import Journal
from tests.models import contents, llama, noise, save

CALLS = [(os, name) for name in ("pwritev", "fsync", "rename", "ftruncate", "mkdir", "rmdir", "unlink")]
CALLS += [(Path, "write_bytes"), (staging.Staging, "write_lines"), (Journal, "append")]


class Killed(BaseException):
    pass


@contextmanager
def failing(after, error, calls=CALLS):
    """Call number `after` fails. Once killed, so do all later ones: a dead process tidies nothing."""
    numbers, lock, failed = count(), threading.Lock(), []

    def guard(call):
        def guarded(*arguments, **options):
            with lock:
                if next(numbers) == after or (failed and error is Killed):
                    failed.append(call)
                    raise error
            return call(*arguments, **options)

        return guarded

    with ExitStack() as stack:
        for owner, name in calls:
            stack.enter_context(mock.patch.object(owner, name, guard(getattr(owner, name))))
        try:
            yield failed
        except (Killed, fp8q.OutputError):
            assert failed
        for thread in threading.enumerate():
            if thread.name == "fp8q-writeback":
                thread.join(1)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(executor, "MOST_WORKERS", 3)
    monkeypatch.setattr(checksum, "_PIECE_WEIGHTS", 8192)
    monkeypatch.setattr(executor, "_MAX_BUFFER", 120_000)
    monkeypatch.setattr(executor, "_MIN_BUFFER", 100_000)
    monkeypatch.setattr(writeback, "_EVERY_BYTES", 50_000)


def visible(output):
    return {name: data for name, data in contents(output).items() if not name.startswith(".")}


@pytest.mark.parametrize(
    ("place", "replacing", "fault"),
    [*product(["renamed", "mounted"], [False, True], ["killed", "full"]), ("git", True, "killed")],
)
def test_a_fault_at_any_call_leaves_an_allowed_state_and_resumes(tmp_path, monkeypatch, place, replacing, fault):
    error = Killed if fault == "killed" else OSError(errno.ENOSPC, "No space left on device")
    mounted, git = place == "mounted", {".git/HEAD": b"main"} if place == "git" else {}
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(staging, "_renameable", lambda folder: not mounted)
    source, output = save(tmp_path / "model", llama(1, 128, 128), shards=2), tmp_path / "out"
    (source / "extra").mkdir()
    (source / "extra/vocab.txt").write_text("words")
    new = contents(fp8q.quantize(source, tmp_path / "new", scheme="fp8-tensor").output)
    old = contents(fp8q.quantize(save(tmp_path / "other", llama(1, 128, 128, seed=1)), tmp_path / "old").output)
    before, listing = contents(source), {*os.listdir(tmp_path), "out"}
    for after in count():
        shutil.rmtree(output, ignore_errors=True)
        if replacing:
            shutil.copytree(tmp_path / "old", output)
        elif mounted:
            output.mkdir()
        if git:
            (output / ".git").mkdir()
            (output / ".git/HEAD").write_bytes(b"main")
        with failing(after, error) as failed:
            fp8q.quantize(source, output, scheme="fp8-tensor", overwrite=replacing)
        state = visible(output)
        assert state in ({}, old, new) or (place != "renamed" and "config.json" not in state), after
        assert git.items() <= contents(output).items(), after
        if not failed:
            break
        fp8q.quantize(source, output, scheme="fp8-tensor", overwrite=replacing or state == new)
        assert contents(output) == new | git, after
        assert set(os.listdir(tmp_path)) == listing and not list(output.glob(".fp8q*"))
    assert after > 40 and contents(source) == before


@pytest.fixture
def one_tensor(tmp_path):
    return save(tmp_path / "model", {"model.layers.0.mlp.fc.weight": noise(2048, 256)})


def interrupt(source, output, **options):
    with failing(20, Killed, [(os, "pwritev")]) as failed:
        fp8q.quantize(source, output, **options)
    assert failed and not output.exists()
    staged = output.with_name(f".{output.name}.fp8q-staging")
    assert not [path for path in staged.rglob("*") if path.suffix in (".safetensors", ".json")]
    return staged / "parts"


@pytest.mark.parametrize("scheme", ["fp8-row", "nvfp4", "mxfp8-swizzled", "int8-col-t"])
def test_resuming_inside_a_tensor_redoes_only_what_is_missing(one_tensor, tmp_path, scheme):
    whole = fp8q.quantize(one_tensor, tmp_path / "whole", scheme=scheme)
    interrupt(one_tensor, tmp_path / "out", scheme=scheme)
    result = fp8q.quantize(
        one_tensor, tmp_path / "out", scheme=scheme, max_memory=900_000 if "col" in scheme else 110_000
    )
    assert 0 < result.resumed_bytes == whole.devices["cpu"] - result.devices["cpu"]
    assert "Resuming" in " ".join(result.notices)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("scheme", ["fp8-row", "fp8-tensor"])
def test_tensors_that_share_a_batch_are_resumed_and_reported_one_by_one(tmp_path, scheme):
    tensors = {f"model.layers.{n}.mlp.fc.weight": noise(64, 64, seed=n) for n in range(200)}
    zeros = list(tensors)[3::50]
    for name in zeros:
        tensors[name].zero_()
    source = save(tmp_path / "model", tensors)
    whole = fp8q.quantize(source, tmp_path / "whole", scheme=scheme)
    interrupt(source, tmp_path / "out", scheme=scheme)
    result = fp8q.quantize(source, tmp_path / "out", scheme=scheme)
    assert 0 < result.resumed_bytes == sum(whole.devices.values()) - sum(result.devices.values())
    assert {tensor.name for tensor in result.tensors if tensor.sqnr_db is None} == set(zeros)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_dequantize_resumes(one_tensor, tmp_path):
    quantized = fp8q.quantize(one_tensor).output
    fp8q.dequantize(quantized, tmp_path / "whole")
    with failing(4, Killed, [(Journal, "append")]):
        fp8q.dequantize(quantized, tmp_path / "out")
    assert fp8q.dequantize(quantized, tmp_path / "out").resumed_bytes
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize(
    ("pattern", "spoil"),
    [
        ("*.part", lambda data: bytes(byte ^ (at % 30_000 == 9000) for at, byte in enumerate(data))),
        ("*.part", lambda data: data[:40_000]),
        ("*.journal", lambda data: data.replace(b",0.0", b",0.9")),
        ("*.journal", lambda data: data[:-30] + bytes(100)),
        ("*.journal", lambda data: data * 2),
    ],
)
def test_damaged_staging_is_never_mixed_in(one_tensor, tmp_path, pattern, spoil):
    fp8q.quantize(one_tensor, tmp_path / "whole")
    (path,) = interrupt(one_tensor, tmp_path / "out").glob(pattern)
    spoiled = spoil(path.read_bytes())
    assert spoiled != path.read_bytes()
    path.write_bytes(spoiled)
    fp8q.quantize(one_tensor, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def edit_unnoticeably(path):
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(1000)
        file.write(b"\x3c" * 16)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", ["source", "options"])
def test_work_is_redone_after_a_change(one_tensor, tmp_path, change):
    interrupt(one_tensor, tmp_path / "out")
    if change == "source":
        edit_unnoticeably(one_tensor / "model.safetensors")
    options = {"scales": "pow2"} if change == "options" else {}
    assert fp8q.quantize(one_tensor, tmp_path / "out", **options).resumed_bytes == 0
    assert contents(tmp_path / "out") == contents(fp8q.quantize(one_tensor, **options).output)


def test_a_source_that_changes_during_the_run_is_not_published(one_tensor, tmp_path, monkeypatch):
    append = Journal.append
    monkeypatch.setattr(Journal, "append", lambda *a: (edit_unnoticeably(one_tensor / "model.safetensors"), append(*a)))
    with pytest.raises(fp8q.CheckpointError, match="changed during the run"):
        fp8q.quantize(one_tensor, tmp_path / "out")
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize(
    ("owner", "name", "after", "error", "message"),
    [
        (os, "preadv", 9, OSError(errno.EIO, "Input/output error"), "model.safetensors: cannot be read"),
        (CpuKernels, "quantize", 40, fp8q.DeviceError("out of memory"), "out of memory"),
    ],
)
def test_a_failing_worker_stops_the_run_and_keeps_its_work(one_tensor, tmp_path, owner, name, after, error, message):
    with pytest.raises(fp8q.Error, match=message), failing(after, error, [(owner, name)]):
        fp8q.quantize(one_tensor, tmp_path / "out")
    assert fp8q.quantize(one_tensor, tmp_path / "out").resumed_bytes
    assert fp8q.verify(tmp_path / "out").ok


@pytest.mark.parametrize("fsync", [True, False])
def test_everything_is_synced_before_it_is_published(source, tmp_path, monkeypatch, fsync):
    synced, published, rename = [], [], os.rename

    def note_publishing(old, new):
        if new == tmp_path / "out":
            published.append(len(synced))
        rename(old, new)

    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "rename", note_publishing)
    fp8q.quantize(source, tmp_path / "out", fsync=fsync)
    inodes = {path.stat().st_ino for path in (tmp_path / "out", *(tmp_path / "out").iterdir())}
    if fsync:
        assert inodes <= set(synced[: published[0]])
        assert tmp_path.stat().st_ino in synced[published[0] :]
    else:
        assert not synced


def test_anothers_folder_under_a_sticky_parent_is_filled_in_place(source, tmp_path, monkeypatch):
    (output := tmp_path / "shared/out").mkdir(parents=True)
    output.parent.chmod(0o1777)
    monkeypatch.setattr(os, "geteuid", lambda: output.stat().st_uid + 1)
    before = output.stat()
    fp8q.quantize(source, output)
    assert os.path.samestat(before, output.stat()) and fp8q.verify(output).ok


def test_the_current_folder_is_filled_in_place(source, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    fp8q.quantize(source, ".")
    assert "config.json" in os.listdir(".")
    assert fp8q.verify().ok


def test_a_file_added_to_a_half_published_folder_is_not_lost(source, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_renameable", lambda folder: False)
    output = tmp_path / "out"
    output.mkdir()
    with failing(10, Killed, [(os, "rename")]):
        fp8q.quantize(source, output)
    assert 0 < len(visible(output)) < 5
    (output / "notes.txt").write_text("mine")
    with pytest.raises(fp8q.OutputError, match="not empty"):
        fp8q.quantize(source, output)
    assert visible(output) == {"notes.txt": b"mine"}


def test_a_full_disk_while_resuming_costs_no_staged_work(one_tensor, tmp_path, monkeypatch):
    def truncate_and_fail(path, content):
        open(path, "wb").close()
        raise OSError(errno.ENOSPC, "No space left on device")

    interrupt(one_tensor, tmp_path / "out")
    with mock.patch.object(Path, "write_bytes", truncate_and_fail), pytest.raises(fp8q.OutputError, match="Free some"):
        fp8q.quantize(one_tensor, tmp_path / "out")
    assert fp8q.quantize(one_tensor, tmp_path / "out").resumed_bytes


def test_an_importance_file_that_changes_during_the_run_is_not_mixed_in(one_tensor, tmp_path, monkeypatch):
    identity, file = model_identity(read_checkpoint(LocalFolder(one_tensor))), tmp_path / "importance"
    file.write_bytes(render_importance({"model.layers.0.mlp.fc.weight": np.ones(256, np.float32)}, identity))
    append = Journal.append
    monkeypatch.setattr(Journal, "append", lambda *a: (edit_unnoticeably(file), append(*a)))
    with pytest.raises(fp8q.CheckpointError, match="importance: it changed during the run"):
        fp8q.quantize(one_tensor, tmp_path / "out", importance=file)
