"""Tiny random models of real families, and transformers as the judge of what fp8q makes of them."""

import torch
import transformers

import fp8q

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 128,
}
TEXT = SIZES | {"num_key_value_heads": 1, "head_dim": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Every token visits every expert, so that rounding cannot flip a router's choice.
MOE = TEXT | {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
LOCAL_MOE = TEXT | {"num_local_experts": 4, "num_experts_per_tok": 4}
SHARED_MOE = TEXT | {
    "n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128, "n_group": 1, "topk_group": 1,
    "first_k_dense_replace": 1,
}  # fmt: skip
HYBRID_MOE = MOE | {
    "layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 128,
    "linear_num_key_heads": 2, "linear_num_value_heads": 2,
}  # fmt: skip
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "num_key_value_heads": 2, "head_dim": 64}
LLAMA4 = LOCAL_MOE | {"intermediate_size": 128, "intermediate_size_mlp": 384}
TOWER = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = {"image_size": 32, "patch_size": 8}
QWEN_TOWER = {"depth": 2, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 256}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 24, 24]}}
WHISPER = {
    "d_model": 128, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2,
    "decoder_attention_heads": 2, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128, "max_source_positions": 8,
    "vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1,
}  # fmt: skip

FAMILIES = {
    "llama": ("LlamaForCausalLM", TEXT),
    "mistral": ("MistralForCausalLM", TEXT),
    "qwen2": ("Qwen2ForCausalLM", TEXT | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", TEXT),
    "phi3": ("Phi3ForCausalLM", TEXT),
    "qwen3_moe": ("Qwen3MoeForCausalLM", MOE),
    "qwen3_next": ("Qwen3NextForCausalLM", HYBRID_MOE),
    "qwen3_5_moe": ("Qwen3_5MoeForCausalLM", HYBRID_MOE),
    "mixtral": ("MixtralForCausalLM", LOCAL_MOE),
    "deepseek_v3": ("DeepseekV3ForCausalLM", SHARED_MOE | LATENT),
    "glm4_moe": ("Glm4MoeForCausalLM", SHARED_MOE),
    "gpt_oss": ("GptOssForCausalLM", LOCAL_MOE),
    "granitemoe": ("GraniteMoeForCausalLM", LOCAL_MOE),
    "llama4_text": ("Llama4ForCausalLM", LLAMA4),
    "llama4": ("Llama4ForConditionalGeneration", {"text_config": LLAMA4, "vision_config": TOWER | PATCHES | {
        "vision_output_dim": 128, "projector_input_dim": 128, "projector_output_dim": 128,
    }}),
    "gemma3": ("Gemma3ForConditionalGeneration", {
        "text_config": TEXT, "vision_config": TOWER | PATCHES, "mm_tokens_per_image": 4,
    }),
    "qwen2_5_vl": ("Qwen2_5_VLForConditionalGeneration", {"text_config": TEXT | MROPE, "vision_config": QWEN_TOWER}),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration", {
        "text_config": MOE | MROPE, "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    }),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 128, "n_layer": 2, "n_head": 2, "vocab_size": 128}),
    "gpt_neox": ("GPTNeoXForCausalLM", SIZES),
    "falcon": ("FalconForCausalLM", SIZES),
    "opt": ("OPTForCausalLM", SIZES | {"ffn_dim": 384, "word_embed_proj_dim": 128}),
    "t5": ("T5ForConditionalGeneration", {
        "d_model": 128, "d_ff": 256, "num_layers": 1, "num_heads": 2, "vocab_size": 128, "decoder_start_token_id": 0,
    }),
    "bert": ("BertForMaskedLM", SIZES),
    "whisper": ("WhisperForConditionalGeneration", WHISPER),
    "mamba": ("MambaForCausalLM", {"hidden_size": 128, "num_hidden_layers": 2, "vocab_size": 128}),
    "vit": ("ViTForImageClassification", SIZES | PATCHES | {"num_labels": 64}),
    "nomic_bert": ("NomicBertModel", SIZES),
}  # fmt: skip


def save_tiny(folder, family, stacked=False, **settings):
    """`stacked` keeps experts as they are in memory. Returns the model."""
    name, sizes = FAMILIES[family]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    kind(kind.config_class(**sizes | settings)).bfloat16().save_pretrained(folder, save_original_format=not stacked)
    return kind.from_pretrained(folder)


def quantize(source, **options):
    return fp8q.quantize(source, source.with_name("output"), fsync=False, device="cpu", **options)


def reload(kind, folder, may_miss=()):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not [key for key in report["missing_keys"] if key not in may_miss]
    assert not report["unexpected_keys"] and not report["mismatched_keys"]
    return model


@torch.no_grad()
def outputs(model):
    generator, config = torch.Generator().manual_seed(1), model.config
    tokens = torch.randint(3, 100, (1, 12), generator=generator)
    inputs = {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
    if config.model_type == "whisper":
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        inputs["input_features"] = torch.randn(shape, generator=generator).to(model.dtype)
    elif config.model_type == "vit":
        shape = (1, 3, config.image_size, config.image_size)
        inputs["pixel_values"] = torch.randn(shape, generator=generator).to(model.dtype)
    else:
        inputs["input_ids"] = tokens
    return model(**inputs)[0].float()


def sqnr(original, other):
    original, other = original.double(), other.double()
    return float(10 * torch.log10(original.square().sum() / (original - other).square().sum()))


def assert_loads_exactly(original, output):
    """Every weight in the loaded model equals what fp8q says the output holds, bit for bit."""
    kind = type(original)
    model = reload(kind, output)
    assert sqnr(outputs(original), outputs(model)) > 6  # the first forward pass is what decodes the weights
    dense = kind.from_pretrained(None, config=original.config, state_dict=fp8q.load(output))
    loaded = model.state_dict()
    for name, expected in dense.state_dict().items():
        assert torch.equal(loaded[name], expected), name


def warnings(result):
    return [notice for notice in result.notices if notice.startswith("Warning")]
