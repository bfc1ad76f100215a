import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

import fp8q
from fp8q._cli.commands import cli
from fp8q._formats.registry import FORMATS
from fp8q._schemes import SCHEMES
from tests.models import contents, llama, noise, run, save


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_quantize_then_verify_from_inside_the_output(source, tmp_path):
    done = run("quantize", source)
    assert done.returncode == 0
    for expected in ("14 quantized as fp8-row, 7 kept", "SQNR 31.", "cpu", f"vllm serve {source}-fp8-row"):
        assert expected in done.stdout
    assert "higher is better" in done.stdout and "is usual for fp8-row" in done.stdout
    assert "device     cpu\n" in done.stdout
    checked = run("verify", cwd=tmp_path / "model-fp8-row")
    assert checked.returncode == 0 and checked.stdout.startswith("OK")


def test_json_and_the_dry_run_agree_with_the_files(source, tmp_path):
    arguments = ("quantize", source, "--json", "--skip", "*.0.mlp.down_proj", "--rule", "*.1.*.o_proj=INT8_ROW")
    planned = strict(run(*arguments, "--dry-run").stdout)
    assert os.listdir(tmp_path) == ["model"]
    written = strict(run(*arguments).stdout)
    for document in (planned, written):
        schemes = {row["name"]: (row["scheme"], row["reason"]) for row in document["tensors"]}
        assert schemes["model.layers.0.mlp.down_proj.weight"] == (None, "--skip")
        assert schemes["model.layers.1.self_attn.o_proj.weight"] == ("int8-row", None)
        assert (document["format"], document["tensor_parallel"]) == ("compressed-tensors", [1, 2, 4])
        for key, folder in (("input_bytes", source), ("output_bytes", tmp_path / "model-fp8-row")):
            assert document[key] == sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    verified = strict(run("verify", written["output"], "--json").stdout)
    assert (verified["ok"], verified["problems"]) == (True, [])
    assert verified["sqnr_db"] == pytest.approx(written["sqnr_db"])
    assert {"name", "scheme", "sqnr_db", "max_abs_error"} <= set(verified["tensors"][0])


def test_quiet_says_nothing_until_there_is_a_problem(source):
    done = run("quantize", source, "--quiet", "--no-fsync")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    failed = run("verify", f"{source}-fp8-row", "--quiet", "--min-sqnr", "60")
    assert failed.returncode == 1 and "below the least allowed" in failed.stdout


@pytest.mark.parametrize("arguments", [["quantize", "./absent"], ["quantize"], ["verify", "--nope"], ["frobnicate"]])
def test_an_error_is_one_line_and_status_2(tmp_path, arguments):
    failed = run(*arguments, cwd=tmp_path)
    assert (failed.returncode, failed.stdout, failed.stderr.count("\n")) == (2, "", 1)
    assert strict(run(*arguments, "--json", cwd=tmp_path).stdout)["error"]


def test_a_dry_run_fits_a_screen(tmp_path):
    tensors = llama(12, 128, 128) | {f"extra.part{n}.bias": noise(2) for n in range(300)}
    lines = run("quantize", save(tmp_path / "model", tensors), "--dry-run").stdout.splitlines()
    assert len(lines) < 50
    assert any(line.startswith("model.layers.*.mlp.up_proj.weight") and " 12 " in line for line in lines)


def test_control_characters_never_reach_the_terminal(tmp_path):
    name = "model.layers.0.\x1b]0;owned\x07\r\x9b\u202e.weight"
    source = save(tmp_path / "model", {name: noise(64, 64)})
    commands = (["quantize", source, "--dry-run"], ["quantize", source, "-q", "--skip", "x"], ["quantize", source])
    for arguments in (*commands, ["inspect", source], ["verify", f"{source}-fp8-row", "--min-sqnr", "99"]):
        done = run(*arguments)
        assert "owned" in done.stdout + done.stderr or arguments == ["quantize", source]  # its summary names no tensor
        assert not set(done.stdout + done.stderr) & set("\x1b\x07\x9b\u202e")


def test_help_has_examples_and_names_every_format_and_scheme():
    assert all(f"fp8q {name} " in command.epilog for name, command in cli.commands.items())
    helps = {option.name: getattr(option, "help", "") for option in cli.commands["quantize"].params}
    assert set(re.findall(r"[\w-]+", helps["format"])) >= set(FORMATS)
    assert set(re.findall(r"[\w-]+", helps["scheme"])) >= set(SCHEMES)
    assert run("--version").stdout == f"fp8q {fp8q.__version__}\n"


def test_a_shell_completes_schemes():
    asking = {"_FP8Q_COMPLETE": "bash_complete", "COMP_WORDS": "fp8q quantize m -s mxfp", "COMP_CWORD": "4"}
    assert run(env=os.environ | asking).stdout.split() == ["plain,mxfp8", "plain,mxfp8-swizzled", "plain,mxfp4"]


SLOW_DISK = """
import os, time
from fp8q._cli.main import run
write = os.pwritev
os.pwritev = lambda *arguments: (time.sleep(0.1), write(*arguments))[1]
run()
"""


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda number: number.name
)
def test_a_signal_stops_the_run_and_the_same_command_resumes(tmp_path, number):
    source = save(tmp_path / "model", {"model.layers.0.mlp.fc.weight": noise(65536, 1024)})
    arguments = ["quantize", source, "-o", tmp_path / "out", "--max-memory", "8MB"]
    process = subprocess.Popen([sys.executable, "-c", SLOW_DISK, *arguments], stderr=subprocess.PIPE, text=True)
    while not any(path.stat().st_size for path in tmp_path.glob("*/parts/*.journal")) and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(number)
    said = process.communicate()[1]
    assert not (tmp_path / "out").exists()
    if number != signal.SIGKILL:
        assert process.returncode == 130 and "same command again to resume" in said
    resumed = run(*arguments)
    assert "Resuming" in resumed.stderr and "resumed" in resumed.stdout
    assert contents(tmp_path / "out") == contents(fp8q.quantize(source).output)
    assert sorted(os.listdir(tmp_path)) == ["model", "model-fp8-row", "out"]


@pytest.mark.parametrize("redirection", ["2>&1 | true", ">&- 2>&-"])
def test_a_closed_stream_changes_neither_the_job_nor_its_status(source, redirection):
    for arguments in ("quantize model", "verify model-fp8-row --json"):
        script = f'set -o pipefail; "$0" -m fp8q {arguments} {redirection}'
        assert subprocess.run(["bash", "-c", script, sys.executable], cwd=source.parent).returncode == 0
