"""The checkpoints that the serving check writes, and how close an engine's logits must be."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fp8q._formats.registry import COMPRESSED_TENSORS, FORMATS
from fp8q._schemes import SCHEMES

REAL, REAL_GRANITE, DENSE, MOE = "real", "real_granite", "qwen2", "qwen3_moe"

# The least SQNR of an engine's logits, in dB. Unrelated logits give -3.
# Against the source, by the bits of the narrowest codes:
MIN_SOURCE_DB = {16: 25.0, 8: 20.0, 4: 8.0}
# Against the checkpoint's own weights, run without quantizing any activation:
MIN_DECODED_DB = 20.0
MIN_DECODED_DB_W4A4 = 8.0  # an engine that rounds activations to FP4 is no closer than that

# How far the served KL of `fp8q eval` may be from the engine's, as a share of the engine's.
MAX_EVAL_MISS = 0.2
# The schemes for which that is checked. Whether an engine rounds activations in the others depends more on the GPU.
EVAL_SCHEMES = ("fp8-row", "fp8-static", "int8-row")


class Case(NamedTuple):
    model: str  # REAL, REAL_GRANITE, or a key of `models.TINY`
    scheme: str | None = None  # None runs the source itself, which shows the engine's own rounding error
    format: str = COMPRESSED_TENSORS.name
    flags: tuple[str, ...] = ()  # more arguments of `fp8q quantize`
    damaged: str | None = None  # a control, which must fail: the scales that match this glob are multiplied
    damage: float = 2.0  # by this
    engine_options: Mapping[str, dict[str, Any]] = {}  # by engine, where the plan tells its user to set them
    vllm: str = ""  # the versions of vLLM that it is for, such as ">=0.35"
    renamed: bool = False  # the engine gets a copy in which the experts' projections are called w1, w3 and w2

    @property
    def checks_eval(self) -> bool:
        return self.model == REAL and self.scheme in EVAL_SCHEMES and not self.damaged

    @property
    def name(self) -> str:
        if self.scheme is None:
            return f"{self.model} unquantized"
        words = [self.model, self.scheme]
        if self.format != COMPRESSED_TENSORS.name:
            words += ["--format", self.format]
        words += self.flags
        if self.renamed:
            words.append("(renamed w1, w3, w2)")
        if self.damaged:
            words.append("(control)")
        return " ".join(words)


CONTROLS = [
    Case(DENSE, "fp8-row", damaged="*.down_proj.weight_scale"),
    Case(MOE, "fp8-row", damaged="*.experts.*.down_proj.weight_scale"),
    Case(REAL, "nvfp4", damaged="*.down_proj.weight_global_scale"),
]

CALIBRATED = [
    Case(REAL, "nvfp4", flags=("--calibrate",)),
    Case(REAL, "int4", flags=("--calibrate",)),
    Case(REAL, "fp8-row", flags=("--calibrate",)),
    Case(REAL, "int8-row", flags=("--calibrate", "--max-tokens", "8192")),  # it is smoothed
    Case(MOE, "nvfp4", flags=("--calibrate", "--max-tokens", "8192")),
    Case(MOE, "int4", flags=("--calibrate", "--max-tokens", "8192")),
]

_FEW_TOKENS = ("--max-tokens", "8192")
_FP8_CACHE = ("--kv-cache", "fp8", *_FEW_TOKENS)

ACTIVATION_SCALES = [
    Case(REAL, "fp8-static", flags=_FEW_TOKENS),
    Case(REAL, "nvfp4-w4a4", flags=_FEW_TOKENS),
    Case(REAL, "fp8-row", flags=_FP8_CACHE),
    Case(MOE, "fp8-static", flags=_FEW_TOKENS),
    Case(MOE, "nvfp4-w4a4", flags=_FP8_CACHE),
    # An engine that ignored the cache's scales would pass the cases above. With these it must clip.
    Case("llama", "fp8-row", flags=_FP8_CACHE, damaged="*.[kv]_scale", damage=1 / 64),
]

# A new scheme or format is checked as soon as the package lists it.
EVERY_SCHEME = [
    *(
        Case(model, scheme, format.name)
        for format in FORMATS.values()
        if format.needs_config and not format.only_experts_of
        for scheme in SCHEMES
        if scheme in format.schemes
        for model in (DENSE, MOE)
    ),
    *(Case(REAL, scheme) for scheme in SCHEMES if scheme in COMPRESSED_TENSORS.schemes),
]

MIXES = [
    Case(REAL, "nvfp4", flags=("--rule", "*.down_proj=fp8-row")),
    Case(DENSE, "fp8-row", flags=("--rule", "*.mlp.*=int8-row")),
    Case(MOE, "fp8-row", flags=("--rule", "*.experts.*=nvfp4")),
    Case(MOE, "fp8-row", flags=("--rule", "*.experts.*=int4")),
    Case(REAL, "nvfp4", flags=("--target-size", "137MB")),
    Case(MOE, "nvfp4", flags=("--target-size", "5.2MB")),  # one layer's experts get FP8, and the other's do not
]

# Families whose loaders rename, fuse or split weights in a way of their own.
FAMILIES = [
    Case("llama", "fp8-block", "fp8"),
    Case("phi3", "nvfp4"),
    Case("gpt_neox", "fp8-row"),
    Case("mixtral", "fp8-row", flags=("--skip", "*.layers.0.*.experts.*")),
    Case("qwen2_moe", "fp8-row"),
    Case("granitemoe", "fp8-row"),
    Case("llama4_text", "fp8-row", engine_options={"vllm": {"moe_backend": "triton"}}),
    Case("llama4_text", "fp8-block"),
    Case("llama4_text", "int4"),
    Case("deepseek_v3", "fp8-row"),
    Case("deepseek_v3", "fp8-block", "fp8"),
    Case("deepseek_v3", "fp8-block"),
    Case("deepseek_v3", "nvfp4"),
    Case("deepseek_v3", "int4"),
]

_FOR_VLLM = ("--engine", "vllm")
_CALIBRATED = (*_FOR_VLLM, "--calibrate", "--max-tokens", "8192")

# Families that store their experts as stacks.
STACKS = [
    *(
        Case(model, scheme, flags=_FOR_VLLM)
        for model in ("qwen3_vl_moe", "qwen3_5_moe", "gemma4_text")
        for scheme in ("fp8-row", "int4")
    ),
    Case("qwen3_vl_moe", "fp8-block", "fp8", flags=_FOR_VLLM),
    Case("llama4_text", "fp8-block", "fp8", flags=_FOR_VLLM),
    Case("gemma4_text", "nvfp4", flags=_CALIBRATED),
    Case("qwen3_vl_moe", "fp8-static", flags=_CALIBRATED),
    Case("gemma4_text", "fp8-row"),
    Case("gpt_oss", "mxfp4", "mxfp4"),
    Case("granitemoehybrid", "fp8-row", flags=_FOR_VLLM),
    Case("granitemoehybrid", "int4", flags=_FOR_VLLM, vllm=">=0.35"),
]

# Older releases of vLLM know Granite's experts only by names that fp8q does not write. There, the renamed cases check
# all but those names.
_SPLIT_GRANITES = [
    Case("granitemoe", "fp8-row", flags=_FOR_VLLM),
    Case("granitemoeshared", "int4", flags=_CALIBRATED),
    Case(REAL_GRANITE, "fp8-row", flags=_FOR_VLLM),
    Case(REAL_GRANITE, "nvfp4", flags=_CALIBRATED),
]
STACKS += [
    Case(REAL_GRANITE),
    *(case._replace(vllm=">=0.35") for case in _SPLIT_GRANITES),
    *(case._replace(vllm="<0.27", renamed=True) for case in _SPLIT_GRANITES),
]

_MODELOPT = "modelopt"
# EVERY_SCHEME has those schemes of this format that need no calibration.
MODELOPT = [
    Case(REAL, "nvfp4-w4a4", _MODELOPT, flags=_FEW_TOKENS),
    Case(MOE, "fp8-static", _MODELOPT, flags=_FEW_TOKENS),
    Case(MOE, "nvfp4-w4a4", _MODELOPT, flags=("--rule", "*.self_attn.*=fp8-static", *_FEW_TOKENS)),
    Case("llama", "fp8-static", _MODELOPT, flags=_FP8_CACHE),
    Case("llama", "fp8-static", _MODELOPT, flags=_FP8_CACHE, damaged="*.[kv]_scale", damage=1 / 64),
    Case("deepseek_v3", "nvfp4", _MODELOPT, flags=("--skip", "*.layers.0.self_attn.*")),
    Case("llama4_text", "nvfp4", _MODELOPT),
]

CASES = [
    Case(REAL),
    Case(DENSE),
    Case(MOE),
    *CONTROLS,
    *CALIBRATED,
    *ACTIVATION_SCALES,
    *EVERY_SCHEME,
    *MIXES,
    *FAMILIES,
    *STACKS,
    *MODELOPT,
]
