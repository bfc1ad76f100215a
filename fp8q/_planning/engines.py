"""Which engines read a quantized model, and what stands in the way of the others."""

from collections.abc import Iterator

from fp8q._checkpoint.config import Config
from fp8q._dtypes import E4M3
from fp8q._formats.format import Format
from fp8q._formats.model_types import ends_like, loader_rules
from fp8q._formats.registry import COMPRESSED_TENSORS, FP8
from fp8q._planning.decisions import Decision, leading_scheme
from fp8q._planning.experts import find_split
from fp8q._planning.families import BROKEN_IN_COMPRESSED_TENSORS
from fp8q._planning.selection import MTP, layer_pattern
from fp8q._text import listed
from fp8q._weights import module_name

ENGINES = TRANSFORMERS, VLLM, SGLANG, TENSORRT = "transformers", "vLLM", "SGLang", "TensorRT-LLM"

# By format and scheme: the engines that do not read it at all, and those that do not read it in routed experts.
_UNABLE: dict[tuple[str, str], tuple[tuple[str, ...], tuple[str, ...]]] = {
    ("compressed-tensors", "fp8-row"): ((), ()),
    ("compressed-tensors", "fp8-tensor"): ((TENSORRT,), ()),
    ("compressed-tensors", "fp8-block"): ((), (TRANSFORMERS,)),
    ("compressed-tensors", "int8-row"): ((TENSORRT,), (TRANSFORMERS, SGLANG)),
    ("compressed-tensors", "int8-tensor"): ((TENSORRT,), (TRANSFORMERS, SGLANG)),
    ("compressed-tensors", "mxfp8"): ((SGLANG, TENSORRT), (TRANSFORMERS,)),
    ("compressed-tensors", "nvfp4"): ((TENSORRT,), (TRANSFORMERS,)),
    ("compressed-tensors", "mxfp4"): ((), ()),
    ("compressed-tensors", "int4"): ((TENSORRT,), (TENSORRT,)),
    ("compressed-tensors", "fp8-group"): ((VLLM, SGLANG, TENSORRT), (TRANSFORMERS,)),
    ("fp8", "fp8-block"): ((), ()),
    ("fp8", "fp8-tensor"): ((TRANSFORMERS,), ()),
    ("fp8", "mxfp8"): ((VLLM,), ()),
}
# These engines' loaders for these types rename `weight_scale_inv`, and then skip it.
_LOSE_FP8_SCALES = {SGLANG: {"llama", "mistral", "ministral3", "phi3", "internlm3"}, VLLM: {"mistral3"}}

_WAY_ON = "Use -s fp8-row in compressed-tensors"


def readers(format: Format, obstacles: dict[str, str]) -> list[str]:
    return [name for name in ENGINES if name not in obstacles] if format.needs_config else [format.sole_reader]


def obstacles(format: Format, decisions: list[Decision], config: Config) -> dict[str, str]:
    """For each engine that cannot load these weights, the end of a sentence that says why and what would work."""
    if not format.needs_config:
        return {}
    found = [*_of_schemes(format, decisions, config), *_of_model_type(format, decisions, config)]
    return dict(reversed(found))


def _of_schemes(format: Format, decisions: list[Decision], config: Config) -> Iterator[tuple[str, str]]:
    uses = {(decision.scheme.name, decision.routed) for decision in decisions if decision.scheme}
    used = {scheme for scheme, _ in uses}
    as_linears = (split := find_split(config)) and split.as_linears
    for scheme in sorted(used):
        at_all, in_experts = _UNABLE.get((format.name, scheme), (ENGINES, ()))
        yield from ((engine, f"{scheme} in {format.name}. {_WAY_ON}") for engine in at_all)
        way_on = f"{_WAY_ON}, or {scheme} with --format fp8" if scheme in FP8.schemes else _WAY_ON
        for engine in in_experts if (scheme, True) in uses else ():
            if not (engine == TRANSFORMERS and as_linears):
                yield engine, f"routed experts as {scheme} in {format.name}. {way_on}"
    if len(used) > 1:
        yield TENSORRT, "a mix of schemes"


def _of_model_type(format: Format, decisions: list[Decision], config: Config) -> Iterator[tuple[str, str]]:
    loader, split = loader_rules(config), find_split(config)
    if format is FP8:
        for engine, types in _LOSE_FP8_SCALES.items():
            if types & config.model_types:
                yield engine, f"this architecture in the fp8 format. Use --format {COMPRESSED_TENSORS.name}"
        modules = {layer_pattern(module_name(d.weight.name), "0") for d in decisions if d.scheme and loader.not_fp8}
        if unconverted := sorted({m.rpartition(".")[2] for m in modules if ends_like(m, loader.not_fp8)}):
            way_on = f"Use --format {COMPRESSED_TENSORS.name}, or --skip them"
            yield TRANSFORMERS, f"{listed(unconverted)} in the fp8 format on a GPU. {way_on}"
        return
    if config.model_type in BROKEN_IN_COMPRESSED_TENSORS:
        yield TRANSFORMERS, f"this architecture in {format.name}. Use --format native, and fp8q.load()"
    dense = [decision for decision in decisions if decision.scheme is None and decision.keep is not MTP]
    if split and split.as_linears and any(decision.stack for decision in dense):
        yield TRANSFORMERS, f"this architecture's experts unquantized in {format.name}. Quantize them all"
    # It passes every weight that it splits or merges through one scheme's decoder, and only FP8's lets a dense one by.
    if loader.converted and (scheme := leading_scheme(decisions)) and scheme.codes != E4M3:
        names = (decision.weight.name for decision in dense)
        if name := next((name for name in names if ends_like(module_name(name), loader.converted)), None):
            yield TRANSFORMERS, f"an unquantized {name} beside {scheme.name} weights. {_WAY_ON}"
