import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8q._formats.patterns import _combined
from fp8q._formats.twins import with_twins

PIECES = [
    "a",
    "b",
    ".",
    r"\.",
    ".*",
    r"\d+",
    "(a|b)",
    r"(.*\.)?",
    "$",
    "^",
    "|",
    "(?!a)",
    "[ab]",
    "[^a]",
    "b?",
    "a{2}",
    "1",
]


@settings(deadline=None, max_examples=200, database=None)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), max_size=5), st.text("ab.1", max_size=5))
def test_combining_patterns_changes_no_match(patterns, name):
    assert any(re.match(p, name) for p in _combined(patterns)) == any(re.match(p, name) for p in patterns)


@pytest.mark.parametrize(
    ("name", "matches"),
    [
        ("model.visual.blocks.7.mlp.up_proj", True),
        ("blocks.699.mlp.up_proj", True),
        ("model.language_model.layers.7.mlp.up_proj", False),
        ("model.visual.blocks.700.mlp.up_proj", False),
    ],
)
def test_twins_survive_another_prefix_and_stay_few(name, matches):
    kept, others = ([f"{stem}.{n}.mlp.up_proj" for n in range(700)] for stem in ("visual.blocks", "model.layers"))
    [twin] = with_twins(kept, others)[len(kept) :]
    assert bool(re.match(twin.removeprefix("re:"), name)) == matches
