"""A short run of everything in scripts/ and benchmarks/, which use private names that a change could take away."""

import ast
import multiprocessing
import os
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]


class Run(NamedTuple):
    arguments: str  # {model} is a tiny language model, {text} a text for it, and {scratch} an empty folder
    prints: str  # a regular expression to find in the output


class NotRun(NamedTuple):
    reason: str


# One row for each file or folder. Every Python file has its names checked, whether or not it can run here.
SHORT_RUNS = {
    "benchmarks/accuracy.py": Run(
        "fp8-row --model {model} --text {text} --calibration {text} --device cpu --scales importance",
        r"\| importance \| 0\.\d+ \| [\d.]+% \| 0\.\d+ \| [\d.]+ dB",
    ),
    "benchmarks/calibration_accuracy.py": Run(
        "int4 --model {model} --text {text} --calibration {text} --ways text --tokens 64 --device cpu",
        r"\| text \| 1\d\d \| 0\.\d+ \|",
    ),
    "benchmarks/calibration_speed.py": Run("--help", "a layer"),
    "benchmarks/checkpoint.py": Run(
        "--layers 1 --hidden 256 --repeats 1 --parts ratios", r"dense, synced .* [\d.]+ times"
    ),
    "benchmarks/io_floor.py": NotRun("benchmarks/checkpoint.py runs it"),
    "benchmarks/kernel_speed.py": NotRun("it needs a GPU"),
    "benchmarks/llm_compressor.py": NotRun("it needs llm-compressor, whose pins conflict with the tests' own"),
    "benchmarks/random_model.py": NotRun("benchmarks/checkpoint.py imports it"),
    "benchmarks/reading.py": Run("awq --hidden 128 --mlp 256 --repeats 1", r"\| awq \| [\d.]+ \(\d+%\)"),
    "benchmarks/solver_speed.py": Run("mxfp4 --layer SmolLM2-135M", r"`mxfp4` \| [\d.]+ "),
    "benchmarks/target_size.py": Run("--help", "--target-size"),
    "benchmarks/tensors_speed.py": Run("--layers 1 --hidden 512", r"`fp8-block` \| [\d.]+ "),
    "scripts/check_wheel.sh": NotRun("`make wheel` runs it"),
    "scripts/engine_sweep": NotRun("tests/planning/test_engine_sweep.py runs it on a wheel of its own"),
    "scripts/fuzz_parsers.py": Run("manifest 0.5", r"[1-9]\d* refused, no other outcome"),
    "scripts/kill_runs.py": Run("2", r"\d+ kills, nothing lost"),
    "scripts/make_venv.sh": NotRun("`make wheel` runs it"),
    "scripts/serve_check": NotRun("tests/test_serve_check.py runs it, with transformers as the engine"),
    "scripts/sweep_model_types.py": Run("llama mixtral", "2 of 2 types built; 0 troubles"),
}


def files(pattern):
    paths = (path for folder in ("benchmarks", "scripts") for path in (ROOT / folder).glob(pattern))
    return sorted(str(path.relative_to(ROOT)) for path in paths if not path.name.startswith(("__pycache__", ".")))


def test_every_script_has_a_row():
    assert files("*") == sorted(SHORT_RUNS)


def run_script(path, arguments, log):
    """As `python PATH ARGUMENTS` would in the checkout, with all output in the file `log`."""
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(ROOT)
    sys.argv = [path, *arguments]
    sys.path[:0] = [str((ROOT / path).parent), str(ROOT)]
    runpy.run_path(path, run_name="__main__")


@pytest.mark.parametrize("path", [path for path, row in SHORT_RUNS.items() if isinstance(row, Run)])
def test_short_run(tmp_path, language_model, text, path):
    # Each script gets a process of its own, and all of them share the cost of the slow imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.models.llama.modeling_llama"])
    (scratch := tmp_path / "scratch").mkdir()
    words = shlex.split(SHORT_RUNS[path].arguments)
    arguments = [word.format(model=language_model, text=text, scratch=scratch) for word in words]
    process = context.Process(target=run_script, args=(path, arguments, tmp_path / "log"))
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    output = (tmp_path / "log").read_text()
    assert process.exitcode == 0 and re.search(SHORT_RUNS[path].prints, output), output


def project_names(source):
    """The dotted names in fp8q and the tests that a source imports, or reaches through what it imports."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    names = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in imported:
            names.add(f"{imported[node.value.id]}.{node.attr}")
    return sorted(name for name in names if name.partition(".")[0] in ("fp8q", "tests"))


def unresolved(names):
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            yield name


@pytest.mark.parametrize("path", files("**/*.py"))
def test_the_names_that_a_script_uses_exist(path):
    assert list(unresolved(project_names((ROOT / path).read_text()))) == []


def test_a_name_that_is_gone_is_found():
    source = "from fp8q import ops\ndef f():\n    from fp8q._text import listed, gone\n    ops.quantize_rows, ops.gone"
    assert list(unresolved(project_names(source))) == ["fp8q._text.gone", "fp8q.ops.gone"]


@pytest.mark.parametrize("path", [path for path in files("*.py") if isinstance(SHORT_RUNS.get(path), NotRun)])
def test_a_script_that_cannot_run_here_still_imports(path, monkeypatch):
    monkeypatch.syspath_prepend((ROOT / path).parent)
    assert runpy.run_path(str(ROOT / path))["__doc__"]


@pytest.mark.parametrize("path", files("**/*.sh"))
def test_a_shell_script_parses(path):
    assert subprocess.run(["bash", "-n", ROOT / path]).returncode == 0


def test_the_kernel_benchmark_times_only_the_chosen_rows(monkeypatch, capsys):
    chosen = runpy.run_path(str(ROOT / "benchmarks/kernel_speed.py"))["parse_arguments"]
    monkeypatch.setattr(sys, "argv", ["kernel_speed.py", "mxfp4", "FP8 rows"])
    assert list(chosen()[0]) == ["FP8 rows", "MXFP4", "FP8 rows, bf16 scales", "FP8 rows, E8M0 scales"]
    sys.argv.append("fp5")
    with pytest.raises(SystemExit):
        chosen()
    assert "No row's name contains 'fp5'" in capsys.readouterr().err
