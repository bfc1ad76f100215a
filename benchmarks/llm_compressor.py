"""Quantize a model with llm-compressor, on tokens that are given. calibration_accuracy.py runs it.

    PYTHONPATH=LLM_COMPRESSOR python benchmarks/llm_compressor.py MODEL TOKENS OUTPUT SCHEME RECIPE

llm-compressor pins its own versions of several packages, so it has a process of its own.
A recipe is methods joined by "+", and then any weight observer after a colon: smoothquant+gptq:imatrix_mse.
"""

import argparse
from typing import Any

import torch
from torch.utils.data import DataLoader

PRESETS = {
    "int8-row": "W8A8",
    "fp8-row": "FP8_DYNAMIC",
    "fp8-static": "FP8",
    "nvfp4-w4a4": "NVFP4",
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
    "int4": "W4A16",
}
# Its own mappings for Llama have only the first two.
EVERY_MLP_INPUT = [
    [["re:.*q_proj", "re:.*k_proj", "re:.*v_proj"], "re:.*input_layernorm"],
    [["re:.*gate_proj", "re:.*up_proj"], "re:.*post_attention_layernorm"],
    [["re:.*down_proj"], "re:.*up_proj"],
]
SMOOTHQUANT: dict[str, dict[str, Any]] = {
    "smoothquant": {},
    "smoothquant-0.8": {"smoothing_strength": 0.8},  # as in its examples
    "smoothquant-down": {"mappings": EVERY_MLP_INPUT},
}
METHODS = (*SMOOTHQUANT, "awq", "gptq")


def split_recipe(recipe: str) -> tuple[list[str], str]:
    """The methods, and the observer or nothing."""
    methods, _, observer = recipe.partition(":")
    if unknown := set(methods.split("+")) - set(METHODS):
        raise SystemExit(f"There is no method {min(unknown)!r}. Choose from: {', '.join(METHODS)}.")
    return methods.split("+"), observer


def modifiers(scheme: str, recipe: str, group_size: int) -> list[Any]:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    methods, observer = split_recipe(recipe)
    group = preset_name_to_scheme(PRESETS[scheme], ["Linear"])
    changes = ({"observer": observer} if observer else {}) | ({"group_size": group_size} if scheme == "int4" else {})
    group.weights = group.weights.model_copy(update=changes)
    found = [SmoothQuantModifier(**SMOOTHQUANT[method]) for method in methods if method in SMOOTHQUANT]
    if "awq" in methods:
        found.append(AWQModifier(duo_scaling="both"))
    rounding = GPTQModifier if "gptq" in methods else QuantizationModifier
    return [*found, rounding(config_groups={"group_0": group}, ignore=["lm_head"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("tokens", help="a tensor [windows, length] that torch.save wrote")
    parser.add_argument("output")
    parser.add_argument("scheme", choices=PRESETS)
    parser.add_argument("recipe")
    parser.add_argument("--group-size", type=int, default=128, help="of int4")
    parser.add_argument("--batch", type=int, default=16, help="how many windows it runs at once")
    arguments = parser.parse_args()

    from llmcompressor import oneshot
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = torch.load(arguments.tokens)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    windows = [{"input_ids": window, "attention_mask": torch.ones_like(window)} for window in tokens]
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(arguments.model),
        dataset=DataLoader(windows, batch_size=arguments.batch),
        recipe=modifiers(arguments.scheme, arguments.recipe, arguments.group_size),
    )
    model.save_pretrained(arguments.output, save_compressed=True)


if __name__ == "__main__":
    main()
