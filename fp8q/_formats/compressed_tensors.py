"""The `compressed-tensors` dialect, which transformers, vLLM and SGLang read."""

from typing import Any, NamedTuple

from fp8q._activations import ActivationScale, input_qmax
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import F32, INT4, DType
from fp8q._formats.assembly import in_words
from fp8q._formats.compressed_tensors_reader import (
    CODE_TYPES,
    EVERY_LINEAR,
    MX_SCALE_DTYPE,
    SHAPES,
    CompressedTensorsReader,
)
from fp8q._formats.format import Format, Layout, Reader, codes_tensor, scales_shape
from fp8q._formats.suffix_patterns import REGEX, with_suffix_patterns
from fp8q._schemes import FP8_ROW, WHOLE, Scheme
from fp8q._weights import Encoding, Module, Packing, Quantized, Role, module_name


class _Group(NamedTuple):
    """How the config describes a scheme."""

    storage: str
    weights: dict[str, Any]
    activations: dict[str, Any] | None  # None leaves them in 16 bits


_MX = {"strategy": "group", "group_size": 32, "scale_dtype": MX_SCALE_DTYPE}
_GROUPS = {
    "fp8-row": _Group("float-quantized", {"strategy": "channel"}, {"strategy": "token"}),
    "fp8-block": _Group(
        "float-quantized",
        {"strategy": "block", "block_structure": [128, 128]},
        {"strategy": "group", "group_size": 128},
    ),
    "fp8-tensor": _Group("float-quantized", {"strategy": "tensor"}, {"strategy": "tensor"}),
    "mxfp8": _Group("mxfp8-quantized", _MX, _MX),
    "int8-row": _Group("int-quantized", {"strategy": "channel"}, {"strategy": "token"}),
    "nvfp4": _Group("nvfp4-pack-quantized", {"strategy": "tensor_group", "group_size": 16}, None),
    "nvfp4-w4a4": _Group(
        "nvfp4-pack-quantized",
        {"strategy": "tensor_group", "group_size": 16},
        {"strategy": "tensor_group", "group_size": 16, "dynamic": "local", "scale_dtype": "torch.float8_e4m3fn"},
    ),
    "fp8-static": _Group("float-quantized", {"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False}),
    "mxfp4": _Group("mxfp4-pack-quantized", _MX, None),
    "int4": _Group("pack-quantized", {"strategy": "group"}, None),
}
_FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}


class CompressedTensors(Format):
    name = "compressed-tensors"
    schemes = tuple(_GROUPS)
    fallback = FP8_ROW
    needs_config = True
    scales_in_model_dtype = True
    turns_on_fp8_cache = True
    converts_head = True

    def encoding(self, scheme: Scheme) -> Encoding:
        return Encoding(scheme, in_words(scheme.codes) if scheme.codes == INT4 else Packing())

    def module(self, weight_name: str, encoding: Encoding, shape: tuple[int, ...]) -> Module:
        scheme = encoding.scheme
        codes = weight_name + ("_packed" if encoding.codes_per_word > 1 else "")
        grid = (1,) if scheme.block == (WHOLE, WHOLE) else scales_shape(scheme, shape)
        tensors: dict[Role, Tensor] = {
            "codes": codes_tensor(codes, encoding, shape),
            "scales": Tensor(f"{weight_name}_scale", scheme.scales.container, grid),
        }
        if scheme.has_global_scale:
            tensors["global_scale"] = Tensor(f"{weight_name}_global_scale", "F32", (1,))
        if encoding.packing.word:
            tensors["shape"] = Tensor(f"{weight_name}_shape", "I64", (2,))
        return Module(module_name(weight_name), tensors)

    def input_scale(self, module: str, scheme: Scheme, dtype: DType) -> ActivationScale:
        if scheme.has_global_scale:
            tensor = Tensor(f"{module}.input_global_scale", F32.name, (1,))
        else:
            tensor = Tensor(f"{module}.input_scale", dtype.name, (1,))
        return ActivationScale(tensor, "input", module, divides=scheme.has_global_scale, qmax=input_qmax(scheme))

    def cache_scales(self, attention: str, dtype: DType) -> tuple[ActivationScale, ...]:
        keys, values = (Tensor(f"{attention}.{leaf}", dtype.name, (1,)) for leaf in ("k_scale", "v_scale"))
        return ActivationScale(keys, "keys", attention), ActivationScale(values, "values", attention)

    def constant(self, role: Role, weight: Quantized) -> bytes:
        part = next(weight.parts())
        return SHAPES[part.module.tensors[role].dtype].pack(part.rows, part.columns)

    def quantization_config(self, layout: Layout) -> dict[str, Any]:
        first, *rest = layout.quantized
        heads = with_suffix_patterns([head for head in layout.heads if head in layout.quantized[first]], layout.dense)
        groups = [_group(first, [EVERY_LINEAR, *heads]), *(_group(other, _targets(other, layout)) for other in rest)]
        # transformers decodes weights at the model's first forward pass, or on request as it loads a single scheme.
        # Some models read a packed module's `weight` as they load. But decoding then also drops activation scales.
        keeps_scales = layout.loads_packed and (first.static_inputs or layout.cache_scales)
        decode_on_load = layout.bypasses_forward or (first.codes.bits == 4 and not keeps_scales)
        formats = {group["format"] for group in groups}
        return {
            "quant_method": self.name,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": with_suffix_patterns(layout.dense, layout.quantized_but()) + layout.exact_dense,
            **({"kv_cache_scheme": _FP8_CACHE} if layout.cache_scales else {}),
            **({"dequantize": True} if decode_on_load and not rest else {}),
        }

    def reader(self, checkpoint: Checkpoint) -> Reader | None:
        declared = checkpoint.config.quantization or {}
        return CompressedTensorsReader(checkpoint, declared) if declared.get("quant_method") == self.name else None


def _targets(scheme: Scheme, layout: Layout) -> list[str]:
    # transformers gives the routed experts the scheme of any group with "experts" in a pattern, even "shared_experts".
    targets = with_suffix_patterns(layout.quantized[scheme], layout.quantized_but(scheme) + layout.dense)
    return [target.replace("experts", "expert[s]") if target.startswith(REGEX) else target for target in targets]


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    storage, weights, activations = _GROUPS[scheme.name]
    kind, bits = next(key for key, codes in CODE_TYPES.items() if codes == scheme.codes)
    number = {"num_bits": bits, "type": kind, "symmetric": True}
    if weights["strategy"] == "group":
        weights = weights | {"group_size": scheme.block[1]}
    return {
        "targets": targets,
        "format": storage,
        "weights": number | weights | {"dynamic": False},
        "input_activations": activations and number | activations | {"dynamic": activations.get("dynamic", True)},
    }
