"""What is public must be kept, so it is only what the docs describe."""

import re
import typing
from dataclasses import fields, is_dataclass
from inspect import isfunction
from pathlib import Path

import pytest
import torch

import fp8q
from fp8q import compat, ops
from fp8q._checkpoint.header import Tensor
from fp8q._verification.figures import report

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize(("module", "page"), [(fp8q, "python.md"), (ops, "ops.md"), (compat, "ops.md")])
def test_every_public_name_is_exported_and_documented(module, page):
    visible = {name for name in (*dir(module), *vars(module)) if not name.startswith("_")}
    assert visible - set(module.__all__) == ({"compat", "ops"} if module is fp8q else set())
    documented = set(re.findall(r"`(?:fp8q\.)?(\w+)[`(]", (DOCS / page).read_text(encoding="utf-8")))
    assert set(module.__all__) <= documented


@pytest.mark.parametrize("name", [name for name in fp8q.__all__ if is_dataclass(getattr(fp8q, name))])
def test_every_field_of_a_result_is_in_its_row_of_the_manual(name):
    lines = (DOCS / "python.md").read_text(encoding="utf-8").splitlines()
    [row] = [line for line in lines if line.startswith(f"| `{name}` |")]
    assert {each.name for each in fields(getattr(fp8q, name))} <= set(re.findall(r"`(\w+)`", row))


def test_a_report_that_skips_its_constructor_has_every_field():
    tensor = Tensor("weight", "BF16", (2, 3))
    assert vars(report(tensor, tensor, "kept")) == vars(fp8q.TensorReport("weight", (2, 3), None, "kept", 12, 12))


def test_the_custom_ops_are_private():
    assert {name[0] for name in torch.ops.fp8q} == {"_"}


@pytest.mark.parametrize("name", [name for name in fp8q.__all__ if isfunction(getattr(fp8q, name))])
def test_annotations_resolve_at_run_time(name):
    assert "return" in typing.get_type_hints(getattr(fp8q, name))
