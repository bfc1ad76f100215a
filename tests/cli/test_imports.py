"""Imports are most of a short run's time, so each kind of run imports only what it uses."""

import subprocess
import sys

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
    assert not modules & {*ONLY_FOR_WRITING, "fp8q._commands.target_size", "fp8q._checkpoint.hub"}


def test_inspect_imports_no_torch(tmp_path):
    assert not imported_by("inspect", hollow(tmp_path, layer())) & {"torch", "numba"}
