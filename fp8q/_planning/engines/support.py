"""What each engine reads, as found in its source. `tables` holds what depends on the architecture."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from fp8q._engines import COMFYUI, SGLANG, TENSORRT, TRANSFORMERS, VLLM

SWEPT = (VLLM, SGLANG)  # those that have a table in `tables`
OLDER_VLLM = "0.26"  # its loaders of stacked experts were read too, beside those of the table's version


class Support(NamedTuple):
    format: str
    scheme: str
    linears: Collection[str]  # the engines that read it in plain linears
    experts: Collection[str] = ()  # and in routed experts


_CT = "compressed-tensors"
_THREE = (TRANSFORMERS, VLLM, SGLANG)
_SERVERS = (VLLM, SGLANG, TENSORRT)
SUPPORT = (
    Support(format=_CT, scheme="fp8-row", linears=(*_THREE, TENSORRT), experts=_THREE),
    Support(format=_CT, scheme="fp8-tensor", linears=_THREE, experts=_THREE),
    Support(format=_CT, scheme="fp8-block", linears=(*_THREE, TENSORRT), experts=(VLLM, SGLANG)),
    Support(format=_CT, scheme="int8-row", linears=_THREE, experts=(VLLM,)),
    Support(format=_CT, scheme="mxfp8", linears=(TRANSFORMERS, VLLM), experts=(VLLM,)),
    Support(format=_CT, scheme="nvfp4", linears=_THREE, experts=(VLLM, SGLANG)),
    Support(format=_CT, scheme="nvfp4-w4a4", linears=(*_THREE, TENSORRT), experts=(VLLM, SGLANG)),
    Support(format=_CT, scheme="fp8-static", linears=_THREE, experts=_THREE),
    Support(format=_CT, scheme="mxfp4", linears=_THREE, experts=_THREE),
    Support(format=_CT, scheme="int4", linears=_THREE, experts=_THREE),
    Support(format="fp8", scheme="fp8-block", linears=(*_THREE, TENSORRT), experts=(*_THREE, TENSORRT)),
    Support(format="fp8", scheme="mxfp8", linears=(TRANSFORMERS, SGLANG), experts=(TRANSFORMERS, SGLANG)),
    Support(format="fp8", scheme="fp8-tensor", linears=(VLLM, SGLANG), experts=(VLLM, SGLANG)),
    Support(format="fp8", scheme="fp8-static", linears=(VLLM, SGLANG), experts=(VLLM, SGLANG)),
    Support(format="mxfp4", scheme="mxfp4", linears=_THREE, experts=_THREE),
    Support(format="modelopt", scheme="fp8-static", linears=_SERVERS, experts=_SERVERS),
    Support(format="modelopt", scheme="nvfp4-w4a4", linears=_SERVERS, experts=_SERVERS),
    Support(format="modelopt", scheme="nvfp4", linears=(VLLM, SGLANG), experts=(VLLM, SGLANG)),
    Support(format="modelopt", scheme="fp8-row", linears=(VLLM, TENSORRT)),
    Support(format="modelopt", scheme="fp8-block", linears=(VLLM,)),
    Support(format="modelopt", scheme="mxfp8", linears=(VLLM,), experts=(VLLM,)),
    Support(format="comfyui", scheme="fp8-tensor", linears=(COMFYUI,), experts=(COMFYUI,)),
    Support(format="comfyui", scheme="int8-row", linears=(COMFYUI,), experts=(COMFYUI,)),
    Support(format="comfyui", scheme="mxfp8", linears=(COMFYUI,), experts=(COMFYUI,)),
    Support(format="comfyui", scheme="mxfp8-swizzled", linears=(COMFYUI,), experts=(COMFYUI,)),
    Support(format="comfyui", scheme="nvfp4", linears=(COMFYUI,), experts=(COMFYUI,)),
    # fp8q does not write these, but `inspect` meets them in other tools' checkpoints.
    Support(format=_CT, scheme="int8-tensor", linears=_THREE, experts=(VLLM,)),
    Support(format=_CT, scheme="int8-group", linears=_THREE, experts=(VLLM,)),
    Support(format=_CT, scheme="int4-row", linears=_THREE),
    Support(format=_CT, scheme="fp8-group", linears=(TRANSFORMERS,)),
    Support(format="fp8", scheme="mxfp4", linears=_THREE, experts=_THREE),  # only DeepSeek V4's experts are stored so
)

# TensorRT-LLM publishes no wheel that can be swept. These are the text models in its list of supported models, at
# commit 00458fc, whose layers hold only the usual projections.
TENSORRT_ARCHITECTURES = frozenset({
    "Cohere2ForCausalLM", "DeciLMForCausalLM", "Exaone4ForCausalLM", "Gemma3ForCausalLM", "Glm4MoeForCausalLM",
    "LlamaForCausalLM", "MistralForCausalLM", "MixtralForCausalLM", "NemotronForCausalLM", "Phi3ForCausalLM",
    "Qwen2ForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM",
})  # fmt: skip


class Limit(NamedTuple):
    """An exception to `SUPPORT`. It holds where all of its conditions do; one that is left empty always holds."""

    engines: Collection[str]
    what: str  # ends the sentence "SGLang cannot load ..."
    remedy: str = ""  # without one, `--engine` gives the weights that it rules out the format's fallback
    formats: Collection[str] = ()
    schemes: Collection[str] = ()
    modules: tuple[str, ...] = ()  # endings of module names
    within: tuple[str, ...] = ()  # parts of module names
    sides: Callable[[int, int], bool] | None = None  # holds for these outputs and inputs of a fused linear
    routed: bool = False  # only routed experts
    mixed: bool = False  # only in a model with several schemes
    model_types: Collection[str] = ()
    architectures: Collection[str] = ()
    trait: str = ""  # that the engine's table gives the architecture
    unless_trait: str = ""


def _misses_marlin_tiles(outputs: int, inputs: int) -> bool:
    """SGLang pads the outputs to a multiple of 64. The inputs must be one, and either side a multiple of 128."""
    padded = outputs + -outputs % 64
    return inputs % 64 != 0 or (inputs % 128 != 0 and padded % 128 != 0)


_USE_CT = f"Use --format {_CT}"
LIMITS = (
    # These loaders rename `weight_scale_inv`, and then skip it.
    Limit((VLLM, SGLANG), "this architecture in the fp8 format", _USE_CT, formats=("fp8",), trait="renames_fp8_scales"),
    # SGLang also runs Llama's loader for a language model of these types inside a multimodal one.
    Limit(
        (SGLANG,),
        "this architecture in the fp8 format",
        _USE_CT,
        formats=("fp8",),
        model_types=("llama", "mistral", "ministral3", "phi3", "internlm3"),
    ),
    Limit((VLLM, SGLANG), "a quantized head in the fp8 format", formats=("fp8",), modules=("lm_head",)),
    Limit((TENSORRT,), "a quantized head", modules=("lm_head",)),
    Limit((TENSORRT,), "a mix of schemes in this format", "Use one scheme", formats=(_CT,), mixed=True),
    # vLLM 0.26 takes these for unquantized, and so reads their codes as values.
    Limit(
        (VLLM,),
        "fp8-row or fp8-block in a mix of schemes in the modelopt format",
        f"{_USE_CT}, or fp8-static in their place",
        formats=("modelopt",),
        schemes=("fp8-row", "fp8-block"),
        mixed=True,
    ),
    # It builds these unquantized, whatever the config says.
    Limit(
        (VLLM,),
        "a quantized vision tower in the modelopt format",
        formats=("modelopt",),
        within=("vision_tower", "vision_model", "vit_large_projector"),
    ),
    # It builds `w13_weight`, and most of its loaders look for `w13_weight_packed`.
    Limit(
        (SGLANG,),
        "this architecture's routed experts as mxfp4",
        "Use -s nvfp4 or -s fp8-row",
        formats=(_CT,),
        schemes=("mxfp4",),
        routed=True,
        unless_trait="reads_packed_experts",
    ),
    # Its MLA loaders read `kv_b_proj.weight`, which a packed module lacks.
    Limit((SGLANG,), "kv_b_proj in FP4", schemes=("nvfp4", "nvfp4-w4a4", "mxfp4"), modules=("kv_b_proj",)),
    Limit((SGLANG,), "kv_b_proj in int4", schemes=("int4",), modules=("kv_b_proj",), unless_trait="unpacks_int4_kv_b"),
    Limit((SGLANG,), "int4 weights that do not fill its kernel's tiles", schemes=("int4",), sides=_misses_marlin_tiles),
    # Its int4 experts test the config's top-level `format`, which a mix changes.
    Limit((SGLANG,), "int4 experts in a mix of schemes", "Use one scheme", schemes=("int4",), routed=True, mixed=True),
    # Its MLA loaders concatenate the two scales of q_a_proj and kv_a_proj_with_mqa, where there is room for one.
    Limit(
        (SGLANG,),
        "q_a_proj with a tensor-wide scale",
        formats=(_CT,),
        schemes=("fp8-tensor", "fp8-static", "nvfp4", "nvfp4-w4a4"),
        modules=("q_a_proj",),
    ),
    # Its loader for this family does not know where the experts' `input_global_scale` goes.
    Limit(
        (VLLM,),
        "this architecture's routed experts as nvfp4-w4a4 in compressed-tensors",
        "Use --format modelopt",
        formats=(_CT,),
        schemes=("nvfp4-w4a4",),
        routed=True,
        model_types=("granitemoehybrid",),
    ),
    # This class has Llama's loader, which skips every expert.
    Limit(
        (SGLANG,),
        "the experts of a text-only Llama 4",
        "Quantize the release that has the vision tower",
        routed=True,
        architectures=("Llama4ForCausalLM",),
    ),
    # Their Llama 4 loaders reorder the rows of q and k. vLLM reorders the scales too, and raises on a block's.
    Limit(
        (VLLM,),
        "Llama 4's q_proj and k_proj as fp8-block",
        formats=(_CT, "modelopt"),
        schemes=("fp8-block",),
        modules=("q_proj", "k_proj"),
        model_types=("llama4_text",),
    ),
    # SGLang leaves the scales and any packed codes in their old order, with no error.
    Limit(
        (SGLANG,),
        "Llama 4's q_proj and k_proj with scales for each row",
        schemes=("fp8-row", "int8-row", "mxfp8", "nvfp4", "nvfp4-w4a4", "mxfp4", "int4"),
        modules=("q_proj", "k_proj"),
        model_types=("llama4",),
    ),
    # It tells the architecture from the columns of these, which packing halves (comfy/model_detection.py at 0b61ce5).
    Limit(
        (COMFYUI,),
        "4-bit codes in a weight whose width tells it the architecture",
        schemes=("nvfp4",),
        modules=(
            "transformer_blocks.0.attn2.to_k", "layers.0.self_attn.to_qkv", "blocks.0.norm1.linear", "label_emb.0.0",
            "y_embedder.mlp.0", "extra_embedder.0", "cap_embedder.1", "x_embedder.proj.1", "to_global_embed.0",
            "to_cond_embed.0", "to_local_embed.0", "x_embedder", "context_embedder", "img_in", "txt_in", "latent_in",
            "cond_in", "input_proj", "condition_proj", "vector_in.in_layer", "txt_in.input_embedder",
            "visual_embeddings.in_layer", "patch_embed.proj", "patch_embed.text_proj", "transformer.project_in",
        ),
    ),
)  # fmt: skip


class Naming(NamedTuple):
    """A way of naming tensors that some engines read only unquantized, or not at all."""

    engines: Collection[str]
    what: str
    remedy: str
    patterns: tuple[str, ...]  # regular expressions, each of which matches the start of some weight's name


def _diffusers(*patterns: str) -> Naming:
    return Naming(
        engines=(COMFYUI,),
        what="scales under diffusers' names, which it drops as it renames the weights",
        remedy="Quantize the model's single-file release, which has the names that ComfyUI uses",
        patterns=patterns,
    )


NAMINGS = (
    _diffusers(r"x_embedder\.", r"(single_)?transformer_blocks\.0\."),  # Flux
    _diffusers(r"joint_transformer_blocks\.0\."),  # AuraFlow
    _diffusers(r"pos_embed\.proj\.", r"transformer_blocks\.0\."),  # SD3 and PixArt
    _diffusers(r"noise_refiner\.0\.attention\.to_k\."),  # Z-Image
    _diffusers(r"down_blocks\.\d+\.attentions\."),  # SD and SDXL
    # vLLM reorders the rows of wq and wk, but not their scales.
    Naming(
        engines=(TRANSFORMERS, VLLM, SGLANG, TENSORRT),
        what="a quantized model under the names of Mistral's consolidated files",
        remedy="Quantize the model's model*.safetensors files instead",
        patterns=(r"layers\.0\.attention\.wq(_a)?\.",),
    ),
    Naming(
        engines=(TRANSFORMERS, TENSORRT),
        what="an EAGLE-3 draft model",
        remedy="Give it to vLLM or SGLang as the speculative model",
        patterns=(r"(model\.)?midlayer\.|d2t$",),
    ),
)


class Caveat(NamedTuple):
    """Something that an engine loads, but does not run as its user would expect."""

    engine: str
    format: str
    scheme: str  # of the routed experts
    text: str
    model_type: str = ""  # if it holds for only one


EXPERT_CAVEATS = (
    Caveat(
        engine=VLLM,
        format=_CT,
        scheme="fp8-tensor",
        text="vLLM runs fp8-tensor experts weight-only, even on a GPU with FP8 arithmetic. -s fp8-row uses it.",
    ),
    Caveat(
        engine=VLLM,
        format=_CT,
        scheme="fp8-row",
        text="Warning: vLLM's CUTLASS kernel for fp8-row experts applies Llama 4's router weights twice. "
        "Start vLLM with --moe-backend triton.",
        model_type="llama4_text",
    ),
)
