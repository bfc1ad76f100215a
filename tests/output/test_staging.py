"""Whose work a run may reuse, publish or remove."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys

import pytest

import fp8q
from fp8q._checkpoint import folder
from fp8q._checkpoint.folder import MANIFEST
from fp8q._output.staging import Staging
from fp8q._writing.runner import LocalRunner
from tests.models import contents, llama, save


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def after_writing(monkeypatch):
    """Has the next run call a function once its files are written, and before they are published."""
    run = LocalRunner.run

    def arrange(action):
        def run_then_act(*arguments):
            monkeypatch.setattr(LocalRunner, "run", run)
            written = run(*arguments)
            action()
            return written

        monkeypatch.setattr(LocalRunner, "run", run_then_act)

    return arrange


def ctrl_c():
    raise KeyboardInterrupt


def refusing(code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.mark.parametrize("change", ["another file", "other bytes"])
def test_a_model_with_the_same_path_sizes_and_times_is_not_resumed(
    tmp_path, output, monkeypatch, after_writing, change
):
    monkeypatch.setattr(folder, "_version", lambda status: str(status.st_size))
    tensors = llama(1)
    shard = save(tmp_path / "model", tensors) / "model.safetensors"
    after_writing(ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        fp8q.quantize(shard.parent, output)
    if change == "another file":
        tensors["model.norm.weight"][0] = 3
        (save(tmp_path / "tuned", tensors) / shard.name).rename(shard)
    else:
        shard.write_bytes((save(tmp_path / "tuned", llama(1, seed=1)) / shard.name).read_bytes())
    assert fp8q.quantize(shard.parent, output).resumed_bytes == 0
    assert fp8q.verify(output).ok


@pytest.mark.parametrize("how", ["deleted", "no locks"])
def test_a_run_that_has_lost_its_staging_touches_nothing(source, tmp_path, output, monkeypatch, after_writing, how):
    before = contents(fp8q.quantize(source, output).output)
    staging, theirs = tmp_path / ".out.fp8q-staging", {}
    second_run = (
        "import fcntl, os, sys, fp8q; from fp8q._writing.writer import Writer\n"
        "fcntl.lockf = lambda *arguments: None; Writer._seal = lambda *arguments: os._exit(9)\n"
        "fp8q.quantize(*sys.argv[1:], overwrite=True)"
    )

    def start_another():
        if how == "deleted":
            shutil.rmtree(staging)
        assert subprocess.run([sys.executable, "-c", second_run, source, output]).returncode == 9
        theirs.update(contents(staging))

    if how == "no locks":
        monkeypatch.setattr(fcntl, "lockf", refusing(errno.ENOLCK))
    after_writing(start_another)
    with pytest.raises(fp8q.OutputError, match="staging folder was deleted, or taken"):
        fp8q.quantize(source, output, overwrite=True)
    assert contents(output) == before and contents(staging) == theirs


def test_the_lock_refuses_another_process_and_dies_with_its_own(source, output):
    holder = (
        "import os, pathlib, sys; from fp8q._output.staging import Staging\n"
        "with Staging(pathlib.Path(sys.argv[1]), False, False).locked():\n"
        "    if os.fork(): print(flush=True)\n"
        "    sys.stdin.read(); os._exit(0)"
    )
    with subprocess.Popen([sys.executable, "-c", holder, output], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        with pytest.raises(fp8q.OutputError, match="already running"):
            fp8q.quantize(source, output)
        run.kill()
        run.wait()
        assert fp8q.quantize(source, output).tensors  # while the forked child lives on


def test_a_run_that_meets_a_finishing_one_does_not_blame_the_disk(source, tmp_path, output, monkeypatch):
    monkeypatch.setattr(fcntl, "lockf", lambda *arguments: shutil.rmtree(tmp_path / ".out.fp8q-staging"))
    with pytest.raises(fp8q.OutputError, match="already running"):
        fp8q.quantize(source, output)


def test_a_growing_file_is_left_behind_as_a_log(source, output, after_writing):
    (source / "progress.txt").write_text("1")
    after_writing(lambda: (source / "progress.txt").write_text("1 2"))
    result = fp8q.quantize(source, output)
    assert result.left_behind == {"progress.txt": "a log"} and "progress.txt" in result.notices[-1]
    assert not (output / "progress.txt").exists() and fp8q.verify(output).ok


@pytest.mark.parametrize("exclude", [[], ["tokenizer.json"]])
def test_a_needed_file_that_changes_stops_the_run_and_costs_no_work(source, tmp_path, output, after_writing, exclude):
    (source / "tokenizer.json").write_text("old")
    after_writing(lambda: (source / "tokenizer.json").write_text("new"))
    with pytest.raises(fp8q.CheckpointError, match=r"tokenizer\.json: it changed"):
        fp8q.quantize(source, output)
    result = fp8q.quantize(source, output, exclude=exclude)
    assert result.resumed_bytes == sum(tensor.input_bytes for tensor in result.tensors)
    assert contents(output).get("tokenizer.json") == (None if exclude else b"new")
    assert sorted(os.listdir(tmp_path)) == ["model", "out"]


def test_overwrite_spares_git_and_names_what_else_it_removes(source, output):
    (source / "README.md").write_text("card")
    (output / ".git").mkdir(parents=True)
    git = {".git/HEAD": b"main", ".gitattributes": b"*.safetensors filter=lfs"}
    for name, content in git.items():
        (output / name).write_bytes(content)
    fp8q.quantize(source, output)
    assert not fp8q.quantize(source, output, overwrite=True).notices
    (output / "README.md").write_text("mine")
    (output / "notes.txt").write_text("mine")
    result = fp8q.quantize(source, output, scheme="int8-row", overwrite=True)
    assert "edited in it: README.md, notes.txt." in " ".join(result.notices)
    assert contents(output) == contents(fp8q.quantize(source, scheme="int8-row").output) | git


@pytest.mark.parametrize("left", [b"", bytes(4096), b'{\n  "format_ver'], ids=["empty", "zeroed", "cut short"])
def test_an_output_whose_manifest_was_lost_can_be_overwritten(source, output, left):
    fp8q.quantize(source, output)
    (output / MANIFEST).write_bytes(left)
    with pytest.raises(fp8q.CheckpointError, match=MANIFEST):
        fp8q.verify(output)
    fp8q.quantize(source, output, overwrite=True)
    assert fp8q.verify(output).ok


@pytest.mark.parametrize(
    ("call", "code", "said"),
    [
        ("rename", errno.ENOSYS, "cannot rename.*local disk"),
        ("pwritev", errno.EINVAL, "cannot write a file out of order.*local disk"),
        ("ftruncate", errno.EPERM, "cannot write a file out of order"),
        ("pwritev", errno.ENOSPC, "Free some space"),
    ],
)
def test_a_file_system_that_cannot_serve_is_named_before_any_work(
    source, tmp_path, output, monkeypatch, call, code, said
):
    monkeypatch.setattr(os, call, refusing(code))
    monkeypatch.setattr(LocalRunner, "run", lambda *arguments: pytest.fail("the work began"))
    with pytest.raises(fp8q.OutputError, match=said):
        fp8q.quantize(source, output)
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("fingerprint", ["same", "other"])
def test_calibrated_layers_survive_ctrl_c_and_are_never_published(tmp_path, output, fingerprint):
    first, second = (Staging(output, overwrite=False, durable=False) for _ in range(2))
    with pytest.raises(KeyboardInterrupt), first.locked():
        first.begin("same", {})
        (first.layers / "0").mkdir(parents=True)
        ctrl_c()
    with second.locked():
        (notice,) = second.begin(fingerprint, {})
        assert (second.layers / "0").exists() == notice.startswith("Resuming") == (fingerprint == "same")
        second.write("a.txt", b"a")
        second.publish(["a.txt"])
    assert os.listdir(tmp_path) == ["out"] and os.listdir(output) == ["a.txt"]
