"""What `inspect` finds in headers and a config."""

import contextlib
import copy

import pytest

import fp8q
from fp8q._formats import patterns
from tests.planning.headers import hollow, layer, plan

WEIGHTS = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
ROWS = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}},
    "ignore": ["lm_head"],
}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["lm_head"]}
UP, DOWN = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight"


def coded(shapes, declared=ROWS):
    tensors = {name: ("F8_E4M3", *shape) for name, shape in shapes.items()}
    if declared is BLOCKS:
        return tensors | {f"{name}_scale_inv": ("F32", n // 128, k // 128) for name, (n, k) in shapes.items()}
    return tensors | {f"{name}_scale": ("F32", rows, 1) for name, (rows, _) in shapes.items()}


def problems(folder, shapes, declared, **config):
    present = {name: shape for name, shape in shapes.items() if shape}
    return fp8q.inspect(hollow(folder, present, quantization_config=declared, **config)).problems


@pytest.mark.parametrize(
    ("tensors", "declared", "expected"),
    [
        ({f"{UP}_scale": None}, {}, f"{UP}_scale is missing"),
        ({f"{UP}_scale": ("F32", 384)}, {}, f"{UP}_scale has the shape [384]"),
        ({UP: (384, 256), f"{UP}_scale": None}, {"ignore": ["re:.*up_proj"]}, "gate_up_proj is partly quantized"),
        ({DOWN: (256, 384), f"{DOWN}_scale": None}, {}, f"{DOWN} is a dense linear"),
        ({"lm_head.weight": (96, 256)}, {"ignore": []}, "lm_head.weight is a dense linear"),
        ({DOWN: (256, 384)}, {"ignore": [DOWN[:-7]]}, f"{DOWN}_scale belongs to no weight"),
        ({}, {"ignore": ["re:.*down"]}, f"{DOWN} is quantized, but config.json ignores it"),
    ],
)
def test_each_fault_is_named_once(tmp_path, tensors, declared, expected):
    [problem] = problems(tmp_path, coded(layer()) | tensors, ROWS | declared)
    assert expected in problem


def test_a_tied_head_has_to_be_listed(tmp_path):
    assert problems(tmp_path, coded(layer()), ROWS, tie_word_embeddings=True) == []
    [problem] = problems(tmp_path, coded(layer()), ROWS | {"ignore": []}, tie_word_embeddings=True)
    assert "lm_head is tied" in problem


@pytest.mark.parametrize(
    ("entry", "count"),
    [
        ("down_proj", 0),
        ("layers.0.mlp.down_proj", 0),
        ("model.layers.*.mlp.down_proj", 0),
        ("*down*", 0),
        ("own_proj", 1),
    ],
)
def test_the_dialects_skip_list_in_any_tools_spelling(tmp_path, entry, count):
    tensors = coded(layer(), BLOCKS) | {DOWN: (256, 384), f"{DOWN}_scale_inv": None}
    assert len(problems(tmp_path, tensors, BLOCKS | {"modules_to_not_convert": [entry]})) == count


def test_a_tower_under_its_older_name_is_found_in_a_list_of_newer_ones(tmp_path):
    tensors = coded(layer()) | {"vision_tower.vision_model.encoder.layers.0.mlp.fc1.weight": (128, 128)}
    declared = ROWS | {"ignore": ["model.vision_tower.encoder.layers.0.mlp.fc1"]}
    assert problems(tmp_path, tensors, declared, model_type="gemma3") == []


@pytest.mark.parametrize(("pattern", "message"), [("(.*.*)*!", "did not finish"), ("(", "not a regular expression")])
def test_a_bad_pattern_is_an_error(tmp_path, monkeypatch, pattern, message):
    monkeypatch.setattr(patterns, "_PATIENCE_SECONDS", 1)
    with pytest.raises(fp8q.CheckpointError, match=message):
        problems(tmp_path, coded(layer()), ROWS | {"ignore": [f"re:{pattern}"]})


def mutations(document):
    """The document with each of its values, at any depth, replaced by one of another type."""
    for key in document if isinstance(document, dict) else range(len(document)):
        inner = mutations(document[key]) if isinstance(document[key], dict | list) else ()
        for value in (None, True, -1, 0.5, "x", [], [[]], {"a": {}}, *inner):
            changed = copy.copy(document)
            changed[key] = value
            yield changed


@pytest.mark.parametrize("declared", [ROWS, BLOCKS], ids=["compressed-tensors", "fp8"])
def test_values_of_the_wrong_type_raise_only_fp8qs_errors(tmp_path, declared):
    config = {"quantization_config": declared, "model_type": "llama", "dtype": "float16", "num_attention_heads": 2}
    for changed in mutations(config | {"architectures": ["LlamaForCausalLM"], "text_config": {"model_type": "t5"}}):
        hollow(tmp_path, coded(layer(), declared) | {"visual.0.fc.weight": (64, 64)}, **changed)
        for command in (fp8q.inspect, lambda source: plan(source, scheme="mxfp8")):
            with contextlib.suppress(fp8q.CheckpointError, fp8q.UsageError):  # any other Error is a bug here
                command(tmp_path)


def test_thousands_of_patterns_cost_little(tmp_path):
    modules = [f"model.layers.{n}.mlp.experts.{e}.w2" for n in range(40) for e in range(256)]
    kept = modules[: 12 * 256]
    tensors = coded({f"{name}.weight": (64, 64) for name in modules[len(kept) :]})
    tensors |= {f"{name}.weight": (64, 64) for name in kept}
    declared = ROWS | {"ignore": [f"re:.*{name.removeprefix('model.')}$" for name in kept[1:]]}
    # One by one they take minutes, and the matcher's own time limit would refuse the config.
    assert [problem.split()[0] for problem in problems(tmp_path, tensors, declared)] == [f"{kept[0]}.weight"]
