"""Where a plan's output can be served: which engines read it, and at which tensor-parallel sizes."""

from collections.abc import Iterable

from fp8q._checkpoint.config import Config
from fp8q._checkpoint.weights import Quantized, module_name
from fp8q._planning import families

TENSOR_PARALLEL_SIZES = (1, 2, 4, 8)

_T, _V, _S, _R = "transformers", "vLLM", "SGLang", "TensorRT-LLM"
# By format and scheme: the engines that read plain linears, and those that also read routed experts.
_READERS: dict[tuple[str, str], tuple[tuple[str, ...], tuple[str, ...]]] = {
    ("compressed-tensors", "fp8-tensor"): ((_T, _V, _S), (_T, _V, _S)),
    ("compressed-tensors", "fp8-row"): ((_T, _V, _S, _R), (_T, _V, _S, _R)),
    ("compressed-tensors", "fp8-block"): ((_T, _V, _S, _R), (_V, _S, _R)),
    ("compressed-tensors", "int8-row"): ((_T, _V, _S), (_V,)),
    ("compressed-tensors", "mxfp8"): ((_T, _V), (_V,)),
    ("compressed-tensors", "nvfp4"): ((_T, _V, _S), (_V, _S)),
    ("compressed-tensors", "mxfp4"): ((_T, _V, _S, _R), (_T, _V, _S, _R)),
    ("fp8", "fp8-block"): ((_T, _V, _S, _R), (_T, _V, _S, _R)),
    ("fp8", "mxfp8"): ((_T, _S, _R), (_T, _S, _R)),
}
_SOLE_READER = {"comfyui": "ComfyUI", "native": "fp8q.load"}
# These engines' loaders for these types rename `weight_scale_inv`, and then skip it.
_LOSE_FP8_SCALES = {_S: {"llama", "mistral", "ministral3", "phi3", "internlm3"}, _V: {"mistral3"}}


def engines(format: str, schemes: set[str], expert_schemes: set[str], config: Config) -> list[str]:
    """The engines that read all of these schemes in this format."""
    if format in _SOLE_READER:
        return [_SOLE_READER[format]]
    rows = [_READERS.get((format, scheme), ((), ()))[scheme in expert_schemes] for scheme in schemes]
    unable = {name for name, types in _LOSE_FP8_SCALES.items() if format == "fp8" and types & config.model_types}
    if len(schemes) > 1:
        unable.add(_R)  # it wants every target of a mixed config to name a module
    return [name for name in (_T, _V, _S, _R) if name not in unable and all(name in row for row in rows)]


def pairs_read_by(engine: str, with_experts: bool) -> list[tuple[str, str]]:
    return [pair for pair, row in _READERS.items() if engine in row[with_experts]]


def sizes_for_heads(config: Config) -> list[int]:
    """The sizes that the unquantized model allows. Key-value heads are divided, or else replicated."""
    heads = config.number("num_attention_heads")
    shared = config.number("num_key_value_heads") or heads
    return [
        n
        for n in TENSOR_PARALLEL_SIZES
        if not (heads and shared) or (heads % n == 0 and not (shared % n and n % shared))
    ]


def tensor_parallel(weights: Iterable[Quantized], config: Config) -> list[int]:
    """The sizes at which no slice cuts through a block."""
    cases = {(module_name(w.name).rpartition(".")[2], w.shape, w.transposed, w.encoding.scheme) for w in weights}
    shared = config.number("num_key_value_heads") or max(TENSOR_PARALLEL_SIZES)
    sizes = sizes_for_heads(config)
    for leaf, shape, transposed, scheme in cases:
        outputs, inputs = shape[:-3:-1] if transposed != scheme.transposed else shape[-2:]
        high, wide = scheme.block[::-1] if scheme.transposed else scheme.block
        side, unit = (
            (inputs, wide) if leaf in families.CUT_ALONG_INPUTS else (outputs // families.JOINED.get(leaf, 1), high)
        )
        most = (
            1 if leaf in families.REPLICATED else shared if leaf in ("k_proj", "v_proj") else max(TENSOR_PARALLEL_SIZES)
        )
        sizes = [n for n in sizes if min(n, most) == 1 or side % (min(n, most) * (unit or 1)) == 0]
    return sizes
