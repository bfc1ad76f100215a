"""Tiny random language models with a tokenizer, saved by transformers as their authors would."""

import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["<unk>", "<s>", "café", "naïve", "€5", "слово", "\n", *(f"w{n}" for n in range(89))]

_COMMON = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 1}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
FAMILIES = {
    "llama": _COMMON,
    "mixtral": _COMMON | _EXPERTS,  # a matrix for each expert on disk, renamed and stacked in memory
    "gpt_oss": _COMMON | _EXPERTS,  # stacks of [inputs, outputs]
    "llama4_text": _COMMON | _EXPERTS | {"intermediate_size_mlp": 96},  # every expert sees every token
    "gpt2": {"vocab_size": len(WORDS), "n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 64},  # Conv1D
    "llava": {  # its language model moves to another prefix in memory
        "text_config": _COMMON | {"model_type": "llama"},
        "vision_config": _TOWER | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
        "image_token_index": 0,
    },
}


def build(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | changes)
    auto = transformers.AutoModelForImageTextToText if family == "llava" else transformers.AutoModelForCausalLM
    return auto.from_config(config, dtype=torch.bfloat16)


def publish(folder, model, bos=False):
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(folder)
    return folder


def write_text(path, count, seed=0):
    """Returns the tokens."""
    tokens = random.Random(seed).choices(range(2, len(WORDS)), k=count)
    path.write_text(" ".join(WORDS[token] for token in tokens), encoding="utf-8")
    return torch.tensor(tokens)


def load_fp32(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
