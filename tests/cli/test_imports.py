"""Imports are most of a short run's time, so each kind of run imports only what it uses."""

import platform
import subprocess
import sys

import fp8q
from tests.planning.headers import hollow, layer

ONLY_FOR_WRITING = {"numpy", "numba", "torch", "fp8q._executor", "fp8q._writing", "fp8q._output.staging"}


def imported_by(*arguments):
    """The modules that this command imports."""
    code = "import sys; from fp8q._cli.main import main; assert not main(sys.argv[1:]); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
    return set(printed.splitlines()[-1].split())


def test_help_imports_no_command():
    modules = imported_by("--help")
    assert "click" in modules
    assert not modules & {*ONLY_FOR_WRITING, "fp8q._commands", "fp8q._results"}


def test_a_dry_run_imports_only_what_planning_needs(tmp_path):
    modules = imported_by("quantize", hollow(tmp_path, layer()), "--dry-run")
    assert "fp8q._planning.plan" in modules
    assert not modules & {*ONLY_FOR_WRITING, "fp8q._commands.target_size", "fp8q._planning.like", "huggingface_hub"}


def test_a_run_whose_kernels_are_cached_imports_no_compiler(source, tmp_path):
    fp8q.quantize(source, tmp_path / "first", device="cpu")
    modules = imported_by("quantize", source, "--device", "cpu")
    assert "fp8q._kernels.cpu.machine_code" in modules
    assert not modules & {"numba", "torch", "triton", "huggingface_hub", "subprocess", "statistics"}
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        assert "llvmlite.binding" not in modules


def test_inspect_imports_no_torch(tmp_path):
    assert not imported_by("inspect", hollow(tmp_path, layer())) & {"torch", "numba"}
