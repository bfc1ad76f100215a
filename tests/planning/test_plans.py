"""Plans, from headers alone."""

import pytest

import fp8q
from tests.planning.headers import hollow, layer, plan, schemes

SQUARE = (128, 128)


@pytest.mark.parametrize(
    ("name", "shape", "reason"),
    [
        ("model.layers.0.mlp.gate.weight", SQUARE, "router"),
        ("model.layers.0.mlp.shared_expert_gate.weight", SQUARE, "router"),
        ("model.layers.0.attn.relative_attention_bias.weight", SQUARE, "embedding"),
        ("model.embed_tokens.0.weight", SQUARE, "embedding"),
        ("model.layers.0.mixer.A_log", SQUARE, "not a layer's weight"),
        ("model.layers.0.mixer.dt_proj.weight", SQUARE, "read directly"),
        ("model.layers.0.mixer.b.weight", (32, 128), "under 64"),
        ("model.layers.2.eh_proj.weight", SQUARE, "multi-token"),
        ("mtp.layers.0.mlp.fc.weight", SQUARE, "multi-token"),
        ("visual.blocks.0.attn.qkv.weight", SQUARE, "tower"),
        ("pooler.dense.weight", SQUARE, "outside"),
        ("rembert.encoder.layer.0.output.dense.weight", SQUARE, None),
        ("transformer.h.0.mlp.c_fc.weight", SQUARE, None),
    ],
)
def test_why_a_tensor_is_kept(tmp_path, name, shape, reason):
    result = plan(hollow(tmp_path, layer() | {name: shape}, num_nextn_predict_layers=1))
    [tensor] = [tensor for tensor in result.tensors if tensor.name == name]
    assert reason in tensor.reason if reason else tensor.scheme == "fp8-row"
    assert schemes(result)["gate_proj"] == "fp8-row"


def test_skip_wins_then_the_last_rule_and_sets_follow(tmp_path):
    result = plan(hollow(tmp_path, layer()), skip=["*.k_proj"], rules=["*=int8-row", "*.up_proj.weight=mxfp8"])
    assert schemes(result) == {
        **dict.fromkeys(("q_proj", "k_proj", "v_proj")),
        **dict.fromkeys(("gate_proj", "up_proj"), "mxfp8"),
        **dict.fromkeys(("o_proj", "down_proj"), "int8-row"),
    }
    assert any("changed to match" in notice for notice in result.notices)


@pytest.mark.parametrize(
    ("format", "ragged"), [("compressed-tensors", "fp8-row"), ("fp8", None), ("native", "fp8-block")]
)
def test_one_ragged_member_moves_its_whole_set(tmp_path, format, ragged):
    found = schemes(plan(hollow(tmp_path, layer(keys=192)), scheme="fp8-block", format=format))
    assert (found["q_proj"], found["k_proj"], found["o_proj"]) == (ragged, ragged, "fp8-block")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["*.down_prj"]}, r"matches no tensor.*down_proj"),
        ({"skip": ["*"]}, "Nothing is selected"),
        ({"scheme": "int8-row", "format": "fp8"}, r"holds fp8-block, mxfp8.*compressed-tensors"),
        ({"scheme": "fp8-block", "format": "fp8", "rules": ["*.o_proj=mxfp8"]}, "one scheme"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(fp8q.UsageError, match=message):
        plan(hollow(tmp_path, layer()), **options)


@pytest.mark.parametrize(
    ("mlp", "scheme", "sizes"),
    [(11008, "fp8-block", [1, 2]), (14336, "fp8-block", [1, 2, 4, 8]), (11008, "fp8-row", [1, 2, 4, 8])],
)
def test_tensor_parallel_sizes(tmp_path, mlp, scheme, sizes):
    source = hollow(tmp_path, layer(4096, mlp, 1024), num_attention_heads=32, num_key_value_heads=8)
    result = plan(source, scheme=scheme)
    assert result.tensor_parallel == sizes
    assert any("4, 8" in notice and "fp8-row allows" in notice for notice in result.notices) == (8 not in sizes)


def test_a_joined_qkv_is_cut_projection_by_projection(tmp_path):
    shapes = {"model.layers.0.self_attn.qkv_proj.weight": (2048, 1024)}  # 1024 + 512 + 512
    source = hollow(tmp_path, shapes, num_attention_heads=16, num_key_value_heads=8)
    assert plan(source, scheme="fp8-block").tensor_parallel == [1, 2, 4]


@pytest.mark.parametrize(
    ("options", "engine"), [({"scheme": "mxfp8"}, "SGLang"), ({"scheme": "fp8-block", "format": "fp8"}, "SGLang")]
)
def test_an_engine_that_cannot_load_the_output_is_named_with_a_way_on(tmp_path, options, engine):
    result = plan(hollow(tmp_path, layer()), **options)
    assert engine not in result.engines and "vLLM" in result.engines
    assert any(notice.startswith(f"{engine} cannot") and "Use " in notice for notice in result.notices)


def test_an_unknown_architecture_and_a_small_share_get_notices(tmp_path):
    notices = plan(hollow(tmp_path, layer() | {"model.embed_tokens.weight": (9000, 256)}, model_type="new")).notices
    assert any("Unknown architecture new" in notice for notice in notices)
    assert any("less than half" in notice and "81%" in notice for notice in notices)


@pytest.mark.parametrize(("width", "used"), [(256, "mxfp8"), (200, "fp8-row")])
def test_bf16_is_advised_only_if_a_microscaled_scheme_is_written(tmp_path, width, used):
    result = plan(hollow(tmp_path, layer(width, width), dtype="float16"), scheme="mxfp8")
    assert set(schemes(result).values()) == {used}
    assert any("dtype=torch.bfloat16" in notice for notice in result.notices) == (used == "mxfp8")


def test_no_rule_quantizes_a_tied_head_that_is_on_disk(tmp_path):
    source = hollow(tmp_path, layer() | {"lm_head.weight": SQUARE}, tie_word_embeddings=True)
    assert schemes(plan(source, rules=["*=int8-row"]))["lm_head"] is None
    with pytest.raises(fp8q.UsageError, match="tied to the embedding"):
        plan(source, rules=["lm_head=int8-row"])
