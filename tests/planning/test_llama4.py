"""Llama 4, whose loaders in vLLM and SGLang reorder the rows of q and k."""

import pytest

from tests.planning.headers import hollow, layer, plan, schemes

EXPERTS = {
    "model.layers.0.feed_forward.experts.gate_up_proj": (2, 256, 768),
    "model.layers.0.feed_forward.experts.down_proj": (2, 384, 256),
}


@pytest.fixture
def source(tmp_path):
    shapes = {f"language_model.{name}": shape for name, shape in (layer() | EXPERTS).items()}
    config = {"architectures": ["Llama4ForConditionalGeneration"], "text_config": {"model_type": "llama4_text"}}
    return hollow(tmp_path / "model", shapes, model_type="llama4", **config)


@pytest.mark.parametrize(
    ("engine", "scheme", "fallback"),
    [("vLLM", "fp8-block", "fp8-row"), ("SGLang", "fp8-row", None), ("SGLang", "nvfp4", None)],
)
def test_an_engine_is_named_only_once_q_and_k_suit_it(source, engine, scheme, fallback):
    assert engine not in plan(source, scheme=scheme).engines
    result = plan(source, scheme=scheme, engine=[engine.lower()])
    assert engine in result.engines
    assert [schemes(result)[name] for name in ("q_proj", "k_proj", "o_proj")] == [fallback, fallback, scheme]


def test_fp8_row_experts_need_another_kernel_in_vllm(source):
    assert any("--moe-backend triton" in notice for notice in plan(source).notices)
    assert not any("--moe-backend" in notice for notice in plan(source, scheme="nvfp4").notices)
