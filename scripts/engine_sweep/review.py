"""What reading the engines' source added to the sweep's findings, or struck from them."""

from typing import NamedTuple

from fp8q._planning.engines.tables import FusedSet, ModelRules


class Correction(NamedTuple):
    engine: str
    architectures: tuple[str, ...]
    why: str
    add: ModelRules = ModelRules()
    drop: tuple[str, ...] = ()  # names of sets, and dense or unnamed linears


KIMI_K3 = ("KimiK3ForConditionalGeneration", "KimiK31ForConditionalGeneration")
INKLING2 = ("Inkling2ForConditionalGeneration", "Inkling2LoopForConditionalGeneration")
BEAM_ATTENTION = FusedSet("qkv_gate_proj", ["gate_proj", "k_proj", "q_proj", "v_proj"], ["self_attn"])

CORRECTIONS = [
    Correction(
        engine="vllm",
        architectures=("KimiLinearForCausalLM", *KIMI_K3),
        why="With a full-rank gate, load_weights appends g_proj to the set.",
        add=ModelRules(
            sets=[FusedSet("in_proj_qkvgfab", ["b_proj", "f_a_proj", "g_proj", "k_proj", "q_proj", "v_proj"])]
        ),
        drop=("in_proj_qkvgfab",),
    ),
    Correction(
        engine="sglang",
        architectures=(
            "BailingMoeV3ForCausalLM",
            "BailingMoeV3VLForConditionalGeneration",
            "Glm5NextForConditionalGeneration",
            "KimiK3LinearForCausalLM",
            "KimiLinearForCausalLM",
            *KIMI_K3,
        ),
        why="These are joined only where the config leaves them unquantized.",
        drop=("fused_qkvbfg_a_proj", "fused_bfg_a_proj", "layers.#.self_attn.fused_bfg_a_proj"),
    ),
    Correction(
        engine="sglang",
        architectures=(
            "KimiK3LinearForCausalLM",
            "KimiLinearForCausalLM",
            "MiniCPM3ForCausalLM",
            "SarvamMLAForCausalLM",
            *KIMI_K3,
        ),
        why="The loader cuts up kv_b_proj's codes by hand, and takes its scales for a single number.",
        add=ModelRules(dense=["layers.#.self_attn.kv_b_proj"]),
    ),
    Correction(
        engine="sglang",
        architectures=INKLING2,
        why="The loader joins these by hand.",
        add=ModelRules(sets=[FusedSet("kvqr", ["attn_sink_proj", "gate_attn", "wk_dv", "wq_du", "wr_du", "wv_dv"])]),
    ),
    Correction(
        engine="sglang",
        architectures=("BeamForCausalLM",),
        why="The loader joins these by hand.",
        add=ModelRules(sets=[BEAM_ATTENTION]),
    ),
    Correction(
        engine="vllm",
        architectures=("BeamForCausalLM",),
        why="Its output_gate_proj is gate_proj on disk.",
        add=ModelRules(sets=[BEAM_ATTENTION]),
        drop=("qkv_gate_proj",),
    ),
]
