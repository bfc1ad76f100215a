"""Full logs, broken libraries, and progress with and without a terminal."""

import io
import json
import os
import subprocess
import sys
import threading

import pytest
from tqdm import tqdm

import fp8q
from fp8q._commands import feedback
from tests.models import run

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")


def run_with_full(stream, *arguments):
    with open("/dev/full", "w") as full:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream: full}
        return subprocess.run([sys.executable, "-m", "fp8q", *arguments], text=True, **streams)


@linux
def test_a_full_stdout_is_reported_first_and_does_not_cost_the_output(source):
    done = run_with_full("stdout", "quantize", source)
    first, *_, last = done.stderr.splitlines()
    assert "stdout is full" in first and "stdout cannot be written (No space left on device)" in last
    assert done.returncode == 0 and fp8q.verify(f"{source}-fp8-row").ok


@linux
@pytest.mark.parametrize("arguments", [["inspect"], ["quantize", "--dry-run"], ["inspect", "--json"], ["--help"]])
def test_a_result_that_only_stdout_held_is_a_failure(source, arguments):
    failed = run_with_full("stdout", *arguments, source)
    assert failed.returncode == 2 and "stdout cannot be written" in failed.stderr and "Traceback" not in failed.stderr


@linux
def test_a_full_stderr_is_reported_on_stdout_and_keeps_the_status(tmp_path):
    failed = run_with_full("stderr", "inspect", tmp_path / "absent")
    assert failed.returncode == 2 and "stderr cannot be written (No space left on device)" in failed.stdout
    failed = run_with_full("stderr", "inspect", tmp_path / "absent", "--json")
    assert "no such file" in json.loads(failed.stdout)["error"]


@pytest.mark.parametrize(
    ("library", "failure"),
    [
        ("numba", "OSError(2, 'libllvmlite.so cannot be opened')"),
        ("numba", "ImportError('_typeconv.so cannot be opened')"),
        ("numpy", "RuntimeError('libopenblas.so cannot be opened')"),
    ],
)
def test_a_library_that_cannot_be_loaded_is_named_before_anything_is_staged(source, tmp_path, library, failure):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / f"{library}.py").write_text(f"raise {failure}")
    path = os.pathsep.join([str(tmp_path / "broken"), *sys.path])
    failed = run("quantize", source, "--device", "cpu", env=os.environ | {"PYTHONPATH": path})
    (line,) = failed.stderr.splitlines()
    assert failed.returncode == 2 and f"library {library} cannot be loaded" in line and "cannot be opened" in line
    assert sorted(os.listdir(tmp_path)) == ["broken", "model"]


def test_a_missing_library_is_an_error_and_still_an_import_error(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "numpy", None)
    monkeypatch.delitem(sys.modules, "fp8q._kernels.cpu.backend", raising=False)
    with pytest.raises(fp8q.Error, match="library numpy cannot be loaded") as caught:
        fp8q.quantize(source, device="cpu")
    assert isinstance(caught.value, ImportError)


def test_a_log_gets_plain_lines_and_none_from_a_short_run(capsys, monkeypatch):
    with feedback.progress_bar("Quantizing", 4000, shown=True) as advance:
        advance(1000)
        assert capsys.readouterr().err == ""
        monkeypatch.setattr(feedback, "_LINE_SECONDS", 0)
        advance(1000)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Quantizing: 50% after 00:0") and " left, " in line and line.endswith("B/s")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_bar_that_leaves_the_callers_tqdm_alone(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    lock, threads = tqdm.get_lock(), set(threading.enumerate())
    with feedback.progress_bar("Quantizing", 4000, shown=True) as advance:
        advance(1000)
    assert "\rQuantizing:   0%|" in sys.stderr.getvalue()
    assert tqdm.get_lock() is lock and set(threading.enumerate()) <= threads


def test_a_terminal_that_reports_no_size_gets_a_bar(monkeypatch):
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        with feedback.progress_bar("Quantizing", 4000, shown=True):
            print("end", file=stream, flush=True)
            assert b"Quantizing:   0%|" in shown.read(4096)
