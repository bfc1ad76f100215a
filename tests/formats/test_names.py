import json
import re

import pytest
from compressed_tensors.utils.match import match_name
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8q._checkpoint.checkpoint import open_folder, read_checkpoint
from fp8q._formats.patterns import _combined
from fp8q._formats.reading import read_model
from fp8q._formats.suffix_patterns import with_suffix_patterns
from fp8q._planning.choices import parse_choices
from fp8q._planning.quantization import plan_quantization
from tests.planning.headers import hollow, layer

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
def test_suffix_patterns_survive_another_prefix_and_stay_few(name, matches):
    kept, others = ([f"{stem}.{n}.mlp.up_proj" for n in range(700)] for stem in ("visual.blocks", "model.layers"))
    [pattern] = with_suffix_patterns(kept, others)[len(kept) :]
    assert bool(re.match(pattern.removeprefix("re:"), name)) == matches


@pytest.mark.parametrize(
    ("name", "ignored"),
    [
        ("model.layers.0.self_attn.qkv_proj", False),
        ("model.layers.0.mlp.experts", False),
        ("model.layers.1.mlp.experts", True),
        ("model.layers.1.mlp.experts.0.gate_proj", True),
    ],
)
def test_the_ignore_list_is_right_for_the_names_that_engines_ask_about(tmp_path, name, ignored):
    others = {
        "audio_tower.layers.0.self_attn.qkv_proj.weight": (128, 128),
        "model.layers.0.mlp.experts.0.gate_proj.weight": (128, 128),
        "model.layers.1.mlp.experts.gate_up_proj": (2, 256, 128),
        "model.layers.1.mlp.experts.down_proj": (2, 128, 128),
    }
    model = read_model(read_checkpoint(open_folder(hollow(tmp_path, layer() | others))))
    config = json.loads(plan_quantization(model, parse_choices({})).documents["config.json"])
    assert any(match_name(name, entry) for entry in config["quantization_config"]["ignore"]) == ignored
