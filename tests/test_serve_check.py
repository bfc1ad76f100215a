"""The serving check, with transformers as the engine."""

import math

import pytest

import fp8q
from scripts.serve_check.__main__ import main
from scripts.serve_check.cases import CASES, DENSE, Case
from scripts.serve_check.reference import Reference, kl_divergence
from scripts.serve_check.trial import Result, Verdict
from tests.language_models import write_text

SOUND, CONTROL = Case(DENSE, "fp8-row"), Case(DENSE, "fp8-row", damaged="*_scale")


def test_a_sound_checkpoint_passes_and_a_damaged_one_is_caught(tmp_path, capsys):
    status = main(["--engine", "transformers", "--jobs", "1", "--logs", str(tmp_path), SOUND.name, CONTROL.name])
    lines = capsys.readouterr().out.splitlines()
    assert status == 0, lines
    assert [line.split()[-1] for line in lines if line.startswith(DENSE)] == ["caught", "passed"]


def test_an_engine_that_does_not_start_fails_the_check_with_its_error(tmp_path, capsys):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho \"ModuleNotFoundError: No module named 'vllm'\" >&2\nexit 1\n")
    python.chmod(0o755)
    assert main(["--python", str(python), "--logs", str(tmp_path), Case(DENSE).name]) == 1
    assert "FAILED: ModuleNotFoundError: No module named 'vllm'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        (Result(SOUND, ["fp8-row"], source_db=12, decoded_db=30), Verdict.FAILED),
        (Result(SOUND, ["fp8-row", "nvfp4"], source_db=12, decoded_db=30), Verdict.PASSED),
        (Result(SOUND, ["nvfp4"], source_db=12, decoded_db=12), Verdict.FAILED),
        (Result(SOUND, ["fp8-row"], source_db=math.nan, decoded_db=math.nan), Verdict.FAILED),
        (Result(SOUND, ["fp8-row"], claimed=False, error="KeyError"), Verdict.UNCLAIMED_FAILS),
        (Result(SOUND, source_db=25, decoded_db=25, kl=0.02, eval_kl=0.015), Verdict.FAILED),
        (Result(SOUND, source_db=25, decoded_db=25, kl=0.02, eval_kl=0.025), Verdict.FAILED),
        (Result(SOUND, source_db=25, decoded_db=25, kl=0.02, eval_kl=0.015, unquantized_kl=0.004), Verdict.PASSED),
        (Result(CONTROL, ["fp8-row"], source_db=25, decoded_db=25), Verdict.FAILED),
        (Result(CONTROL, ["fp8-row"], error="KeyError"), Verdict.FAILED),
    ],
)
def test_verdicts(result, verdict):
    assert result.verdict is verdict


def test_the_check_computes_the_served_kl_that_eval_reports(language_model, tmp_path):
    tokens = write_text(tmp_path / "text.txt", 64)
    output = fp8q.quantize(language_model, tmp_path / "output").output
    reference = Reference(language_model, tokens[None])
    kl = kl_divergence(reference.logprobs, reference.served_logprobs(output))
    assert kl == pytest.approx(fp8q.evaluate(output, text=tmp_path / "text.txt").served_kl, rel=0.02)


def test_cases_have_distinct_names():
    assert len({case.name for case in CASES}) == len(CASES)
