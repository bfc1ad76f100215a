"""What is known about model families, beside the tables in `_formats/model_types.json` and `engines/tables`."""

from typing import NamedTuple

from fp8q._engines import SGLANG, VLLM

# Siblings that engines concatenate, and the name of the result.
FUSED_SETS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj", "query", "key", "value", "wq", "wk", "wv", "to_q", "to_k", "to_v"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_wqa_wkv": ("wq_a", "wkv", "wgate"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}

TOWER_WORDS = (
    "vision", "visual", "image", "video", "audio", "speech", "sound", "projector", "connector", "merger", "aligner",
    "resampler", "perceiver", "qformer", "adapter", "vqmodel", "codec", "tokenizer", "token2wav", "talker",
)  # fmt: skip
# The last row is what an all-in-one diffusion checkpoint holds beside its denoiser.
TOWER_SEGMENTS = (
    "vit", "mlp1", "sam_model",
    "vae", "first_stage_model", "cond_stage_model", "conditioner", "text_encoders",
)  # fmt: skip
# Small gates, and weights that model code reads without calling their layer.
READ_DIRECTLY = ("dt_proj", "x_proj", "in_proj_ba", "indexer", "wo_a")

# These use a layer class of their own throughout.
NO_LINEAR_TYPES = frozenset({"ibert"})

# transformers loads these from compressed-tensors with mismatched dtypes, and their forward pass fails.
BROKEN_IN_COMPRESSED_TENSORS = frozenset({"ctrl", "hy_v4"})

# The one decoder layer of an EAGLE-3 draft model has no number.
UNNUMBERED_LAYERS = ("midlayer",)

MTP_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")

# Tensor parallelism cuts these along their inputs, and replicates these. Every other linear is cut along its outputs.
CUT_ALONG_INPUTS = frozenset(
    {"o_proj", "down_proj", "out_proj", "w2", "wo", "fc2", "dense", "dense_4h_to_h", "c_proj", "output_linear"}
)
REPLICATED = frozenset({"q_a_proj", "kv_a_proj_with_mqa", "wq_a", "wkv"})
# How many projections a weight on disk already joins, each of which is cut on its own.
JOINED = {"gate_up_proj": 2, "input_linear": 2, "w13_weight": 2}

# 3-D expert stacks: the end of the up projection's name, and of the down projection's beside it.
STACK_PAIRS = {
    "experts.gate_up_proj": "experts.down_proj",
    "experts.up_proj": "experts.down_proj",
    "experts.gate_proj": "experts.down_proj",
    "input_linear.weight": "output_linear.weight",
    "experts.fc1.weight": "experts.fc2.weight",
    "experts.w13_weight": "experts.w2_weight",
    "moe.gate_proj.weight": "moe.down_proj.weight",
    "moe.up_proj.weight": "moe.down_proj.weight",
}


class StackForm(NamedTuple):
    """How a checkpoint stores a layer's two stacks. The gate is the first half of each expert's outputs."""

    gate_up: str = "experts.gate_up_proj"  # the ends of their names
    down: str = "experts.down_proj"
    inputs_first: bool = False  # their matrices are [inputs, outputs]


class Split(NamedTuple):
    """How vLLM and SGLang read a family's stacks quantized: as a module for each expert and projection."""

    model_types: tuple[str, ...]
    forms: tuple[StackForm, ...]  # the first is how the family is published
    transformers_reads: tuple[str, ...] = ()  # formats, in which the stacks are therefore split without `--engine`
    as_linears: bool = False  # in those formats transformers builds a linear for each, and no longer reads stacks
    whole_in: tuple[str, ...] = ()  # schemes in which the engines also read the stacks whole, so they are not split
    older_vllm_reads: bool = True  # whether `support.OLDER_VLLM` knows the names of the split modules
    moved_under: str = ""  # the module between a layer and its experts that some engines add
    all_or_none_in: tuple[str, ...] = ()  # engines that, once they have met a stack, no longer read split experts


_CT = "compressed-tensors"
_USUAL = StackForm()
_TRANSPOSED = StackForm(inputs_first=True)
_GRANITE = StackForm(gate_up="input_linear.weight", down="output_linear.weight")
SPLITS = (
    Split(("llama4_text",), forms=(_TRANSPOSED,), transformers_reads=(_CT,), as_linears=True, all_or_none_in=(VLLM,)),
    Split(("qwen3_5_moe_text",), forms=(_USUAL,), transformers_reads=(_CT, "fp8"), all_or_none_in=(SGLANG,)),
    Split(("qwen3_vl_moe", "qwen3_vl_moe_text"), forms=(_TRANSPOSED, _USUAL), all_or_none_in=(SGLANG,)),
    Split(("gemma4", "gemma4_text"), forms=(_USUAL,), moved_under="moe"),
    # vLLM 0.26 reads these only as w1, w3 and w2, which 0.35 skips without a word.
    Split(("granitemoe", "granitemoeshared", "granitemoe_swa"), forms=(_GRANITE, _USUAL), older_vllm_reads=False),
    Split(("granitemoehybrid",), forms=(_GRANITE,), whole_in=("fp8-row",), older_vllm_reads=False),
)
