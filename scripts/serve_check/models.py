"""The source models, and the prompts that each one reads."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tokenizers
import torch
import transformers

PROMPTS, PROMPT_LENGTH = 8, 256

# These sizes are the smallest that the engines' kernels take in every scheme.
_DENSE = {
    "vocab_size": 512,
    "hidden_size": 512,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 1024,
    "initializer_range": 0.04,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 256}
_DEEPSEEK = {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 64,
    "q_lora_rank": 256,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "n_group": 1,
    "topk_group": 1,
    # transformers assumes these three, and the engines read them from the config.
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
}
_GRANITE = _DENSE | _LOCAL_EXPERTS | {"attention_multiplier": 128**-0.5}
_SHARED_GRANITE = _GRANITE | {"shared_intermediate_size": 256}
_GPT_OSS = {
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,  # as its default rotary embedding needs
}
_GEMMA4 = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 256,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 0,
}
_QWEN3_VL_TEXT = {
    "moe_intermediate_size": 384,  # no stack is square, so none can be taken for its transpose
    "rope_parameters": {"rope_theta": 1e4, "mrope_section": [24, 20, 20], "mrope_interleaved": True},
}
_QWEN3_5_TEXT = {
    "layer_types": ["full_attention"] * 2,  # linear attention would have the engines compile more kernels
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "shared_expert_intermediate_size": 256,
    "rope_parameters": {"rope_theta": 1e4, "mrope_section": [6, 5, 5], "mrope_interleaved": True},
}


def _with_qwen_tower(text: dict[str, Any], **tower: Any) -> dict[str, Any]:
    tower |= {"depth": 2, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 512}
    return {"text_config": _DENSE | _QWEN_EXPERTS | text, "vision_config": tower, "tie_word_embeddings": False}


# The config of each tiny random model, by model type.
TINY = {
    "llama": _DENSE,
    "qwen2": _DENSE,
    "phi3": _DENSE,
    "gpt_neox": _DENSE | {"num_key_value_heads": 4},
    "qwen3_moe": _DENSE | _QWEN_EXPERTS,
    "qwen2_moe": _DENSE | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 256},
    "mixtral": _DENSE | _LOCAL_EXPERTS,
    "granitemoe": _GRANITE,
    "granitemoeshared": _SHARED_GRANITE,
    "granitemoehybrid": _SHARED_GRANITE | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    "gpt_oss": _DENSE | _GPT_OSS,
    "gemma4_text": _DENSE | _GEMMA4,
    "qwen3_5_moe": _with_qwen_tower(_QWEN3_5_TEXT),
    "qwen3_vl_moe": _with_qwen_tower(_QWEN3_VL_TEXT, deepstack_visual_indexes=[0]),
    "llama4_text": _DENSE | _LOCAL_EXPERTS | {"intermediate_size_mlp": 768, "num_experts_per_tok": 1},
    "deepseek_v3": _DENSE | _DEEPSEEK,
}

# transformers would otherwise save these in another layout than the published models have.
_SAVED_AS_IN_MEMORY = ("qwen3_5_moe", "qwen3_vl_moe")
# These are published with their stacks as [inputs, outputs], and transformers transposes them as it loads them.
_SAVED_TRANSPOSED = ("qwen3_vl_moe",)

# With these gains the embedding, attention and the MLP each make up a good part of the residual stream. Otherwise one
# of them would dominate, and the final norm would hide an error in its scales.
_GAINS = {"embed_tokens": 25, "embed_in": 25, "o_proj": 2, "dense": 2, "experts": 1.4}
# Gemma 4 scales its embedding up by itself, and leaves it to q_norm to scale the attention scores down.
_OWN_GAINS = {"gemma4_text": {"embed_tokens": 2, "q_norm": 128**-0.5}}


@torch.no_grad()
def save_tiny(model_type: str, folder: Path) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **TINY[model_type])
    has_tower = "vision_config" in TINY[model_type]
    kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model = kind.from_config(config, dtype=torch.bfloat16)
    gains = _GAINS | _OWN_GAINS.get(model_type, {})
    for name, weight in model.named_parameters():
        gain = gains.get(name.split(".")[-2], 1)
        if weight.ndim > 1:
            # Each matrix and each expert has its own magnitude, so that a loader which mixes up scales is wrong.
            spread = 2 ** torch.empty(*weight.shape[:-2], 1, 1).uniform_(-0.5, 0.5)
            weight *= spread * gain
        elif name.endswith("norm.weight"):
            weight *= gain
        if model_type in _SAVED_TRANSPOSED and ".experts." in name:
            weight.data = weight.mT.contiguous()
    model.save_pretrained(folder, save_original_format=model_type not in _SAVED_AS_IN_MEMORY)
    # Only --calibrate reads the tokenizer.
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(_DENSE["vocab_size"])}, unk_token="w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), bos_token="w1")
    tokenizer.save_pretrained(folder)


def random_prompts() -> torch.Tensor:
    """Token ids for a tiny model, [PROMPTS, PROMPT_LENGTH]."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(3, _DENSE["vocab_size"], (PROMPTS, PROMPT_LENGTH), generator=generator)


def text_prompts(folder: Path) -> torch.Tensor:
    """Python's language reference as this model's token ids, [PROMPTS, PROMPT_LENGTH]."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(topics["execmodel"] + topics["assignment"], return_tensors="pt").input_ids[0]
    return ids[: PROMPTS * PROMPT_LENGTH].view(PROMPTS, PROMPT_LENGTH)
