import json
import re
from dataclasses import replace

import pytest

import fp8q
from fp8q import Mix, SetReport, TensorReport
from fp8q._cli import summaries
from fp8q._schemes import ALL_SCHEMES
from fp8q._verification.ranking import rank
from fp8q._verification.usual import explanations, verdicts
from tests.models import llama, save
from tests.verification.editing import MANIFEST, edit_json
from tests.verification.test_report import Page


def tensors(scheme, figures, method="round"):
    return [
        TensorReport(f"{scheme}.{n}", (8, 8), scheme, None, 0, 0, db, method=method) for n, db in enumerate(figures)
    ]


def names(ranking):
    return [standout.name for standout in ranking.standouts]


def test_every_scheme_has_a_usual_range():
    assert all(verdicts(tensors(scheme, [20]))[0].usual for scheme in ALL_SCHEMES)


@pytest.mark.parametrize(
    ("scheme", "figure", "method", "expected"),
    [
        ("fp8-row", 26, "round", "worse than usual for fp8-row: .* try a scheme"),
        ("fp8-row", 26, "gptq", "is usual for calibrated fp8-row: .* on purpose"),
        ("fp8-row", 26, None, "worse than usual .* Nothing records"),
        ("fp8-row", 12, "gptq", "worse than usual for calibrated"),
        ("fp8-row", 50, "round", "better than usual"),
        ("mxfp4", 18.5, "round", "is usual"),
        ("nvfp4", 18.5, "round", "worse than usual"),
        ("another tool's", 18.5, None, "not known"),
    ],
)
def test_the_verdict_depends_on_the_scheme_and_the_method(scheme, figure, method, expected):
    found = verdicts(tensors(scheme, [figure], method))
    assert re.search(expected, " ".join([found[0].sentence(), *explanations(found)]))


def test_a_tensor_is_compared_with_its_own_scheme():
    mixed = tensors("fp8-row", [31.5, 31.6, 31.5, 31.6, 28]) + tensors("nvfp4", [20.4, 20.5])
    assert names(rank(mixed, None)) == ["fp8-row.4"] and len(verdicts(mixed)) == 2
    assert rank(tensors("nvfp4", [15, 20, 20], "gptq"), None) is None


def test_the_measured_kl_ranks_the_sets_that_stayed_at_4_bits():
    effects = {"widened": 50.0, "unreached": None, "worst": 9.0} | {f"set{n}": 1.0 for n in range(9)}
    sets = [SetReport(name, "fp8-row" if name == "widened" else "int4", 1, kl) for name, kl in effects.items()]
    reports = tensors("int4", [18, 18])
    assert rank(reports, Mix(1, "kl", sets)).standouts == [("worst", "50.0%", None)]
    assert rank(reports, Mix(1, "weight error", sets)).measure == "SQNR"


def test_the_summaries_name_a_tensor_only_if_it_stands_out(tmp_path):
    weights, spoiled = llama(layers=1), "model.layers.0.mlp.down_proj.weight"
    for folder, expected in (("even", []), ("spoiled", [spoiled])):
        done = fp8q.quantize(save(tmp_path / folder, weights), fsync=False)
        for lines in (summaries.conversion(done), summaries.verification(fp8q.verify(done.output))):
            summary = "\n".join(lines)
            assert re.findall(r"\S+_proj\S+", summary) == expected and ("Nothing stands out" in summary) != bool(
                expected
            )
        weights[spoiled].fill_(0.607)[:, ::16] = 1.0


def test_a_calibrated_output_is_ranked_by_output_error(language_model, text, tmp_path):
    done = fp8q.quantize(language_model, tmp_path / "out", scheme="nvfp4", text=text, fsync=False)
    errors = {tensor.name: tensor.output_error for tensor in done.tensors if tensor.scheme}
    checked = fp8q.verify(done.output)
    assert {tensor.name: tensor.output_error for tensor in checked.tensors} == errors
    assert "on purpose" in "".join(summaries.conversion(done)) and "output error" in rank(done.tensors, None).sentence
    even = [replace(tensor, output_error=1 + number / 50) for number, tensor in enumerate(checked.tensors)]
    assert rank(even, None).sentence.startswith("Nothing stands out")

    best = checked.tensors[-1].name  # by SQNR
    [row] = [n for n, tensor in enumerate(done.tensors) if tensor.name == best]
    edit_json(tmp_path / "out" / MANIFEST, lambda m: m["tensors"][row].update(output_error=99 * sum(errors.values())))
    lines = list(summaries.verification(fp8q.verify(done.output, html=tmp_path / "report.html")))
    page = Page(tmp_path / "report.html")
    assert lines[-2].endswith(f"%  {best}") and page.texts["code"] == [f"--rule {best}=fp8-row"]
    assert f'data-name="{best}" style="--heat:1.000"' in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert max(json.loads(page.texts["script"][0])[: len(errors)], key=lambda row: row[-1])[0] == best
