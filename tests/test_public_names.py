"""What is public must be kept, so it is only what the docs describe."""

import re
import typing
from pathlib import Path

import pytest
import torch

import fp8q
from fp8q import compat, ops

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize(("module", "page"), [(fp8q, "python.md"), (ops, "ops.md"), (compat, "ops.md")])
def test_every_public_name_is_exported_and_documented(module, page):
    visible = {name for name in (*dir(module), *vars(module)) if not name.startswith("_")}
    assert visible - set(module.__all__) == ({"compat", "ops"} if module is fp8q else set())
    documented = set(re.findall(r"`(?:fp8q\.)?(\w+)[`(]", (DOCS / page).read_text(encoding="utf-8")))
    assert set(module.__all__) <= documented


def test_the_custom_ops_are_private():
    assert {name[0] for name in torch.ops.fp8q} == {"_"}


@pytest.mark.parametrize(
    "name", ["calibrate", "card", "dequantize", "evaluate", "inspect", "load", "quantize", "verify"]
)
def test_annotations_resolve_at_run_time(name):
    assert "return" in typing.get_type_hints(getattr(fp8q, name))
