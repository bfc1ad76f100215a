"""ComfyUI's format: one file, no config, and a marker beside each quantized module."""

import json
import re
from functools import cache
from math import prod
from typing import Any

from msgspec import structs

from fp8q._checkpoint import json_text
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._checkpoint.inventory import is_one_of_several
from fp8q._dtypes import BYTE_CODES, E2M1, E5M2, F32, INT8
from fp8q._errors import CheckpointError
from fp8q._formats.assembly import assemble, companion, describe, is_fp8, reshaped
from fp8q._formats.format import Fault, Format, Reader, Unsupported, codes_tensor, scales_shape
from fp8q._schemes import FP8_TENSOR, INT8_ROW, MXFP8, MXFP8_SWIZZLED, NVFP4, WHOLE, Scheme
from fp8q._weights import Encoding, Module, Packing, Quantized, Role, Weight, as_matrices, module_name

LAYER_TABLE = "_quantization_metadata"  # a header key that overrides the markers

_MARKER = ".comfy_quant"
_MAX_MARKER_BYTES = 4096
_OLDER_FLAG = "scaled_fp8"  # a tensor that stood for all the markers
_PREFIXES = ("model.diffusion_model.", "model.model.", "net.")  # which ComfyUI strips before it reads the table
_NAMES = {
    FP8_TENSOR.name: "float8_e4m3fn",
    INT8_ROW.name: "int8_tensorwise",
    MXFP8.name: "mxfp8",
    MXFP8_SWIZZLED.name: "mxfp8",
    NVFP4.name: "nvfp4",
}
_SCHEMES = {
    "float8_e4m3fn": FP8_TENSOR,
    "float8_e5m2": describe(E5M2, (WHOLE, WHOLE), F32),
    "int8_tensorwise": INT8_ROW,
    "mxfp8": MXFP8,
    "nvfp4": NVFP4,
}
_PACKINGS = {E2M1: Packing(high_nibble_first=True)}


def _encoding(scheme: Scheme) -> Encoding:
    packing = _PACKINGS.get(scheme.codes, Packing())
    return Encoding(scheme._replace(swizzled=scheme.scales != F32), packing, global_scale_divides=False)


@cache
def _marker(scheme: Scheme) -> bytes:
    # Without a calibrated input scale ComfyUI casts activations to FP8 at scale 1, so ask for weight-only.
    weight_only = {"full_precision_matrix_mult": True} if scheme.name == FP8_TENSOR.name else {}
    return json.dumps({"format": _NAMES[scheme.name], **weight_only}).encode()


def _is_rotated(settings: dict[str, Any]) -> bool:
    return any(isinstance(table, dict) and table.get("convrot") for table in (settings, settings.get("params")))


class ComfyUI(Format):
    name = "comfyui"
    schemes = tuple(_NAMES)
    sole_reader = "ComfyUI"
    single_file = True

    def encoding(self, scheme: Scheme) -> Encoding:
        return _encoding(scheme)

    def multiples(self, scheme: Scheme) -> tuple[int, int]:
        """ComfyUI would take padded weights, but then nothing in the file says what shape they had."""
        return (scheme.block[1] or 1,) * 2

    def module(self, weight_name: str, encoding: Encoding, shape: tuple[int, ...]) -> Module:
        scheme, name = encoding.scheme, module_name(weight_name)
        grid = () if scheme.block == (WHOLE, WHOLE) else scales_shape(scheme, shape)
        tensors: dict[Role, Tensor] = {
            "codes": codes_tensor(weight_name, encoding, shape),
            "scales": Tensor(f"{weight_name}_scale", scheme.scales.container, grid),
        }
        if scheme.has_global_scale:
            tensors["global_scale"] = Tensor(f"{weight_name}_scale_2", "F32", ())
        tensors["marker"] = Tensor(name + _MARKER, "U8", (len(_marker(scheme)),))
        return Module(name, tensors)

    def unpadded(self, weight: Weight, original: Weight) -> Weight:
        """ComfyUI's own tools pad both sides to whole blocks."""
        if isinstance(weight, Tensor) or not (block := weight.encoding.scheme.block[1]):
            return weight
        padded = tuple(side + -side % block for side in original.shape)
        return structs.replace(weight, shape=original.shape) if weight.shape == padded else weight

    def constant(self, role: Role, weight: Quantized) -> bytes:
        return _marker(weight.encoding.scheme)

    def reader(self, checkpoint: Checkpoint) -> Reader | None:
        tabled = any(LAYER_TABLE in shard.metadata for shard in checkpoint.shards)
        scaled = "weight_scale" in checkpoint.leaves  # or else the table is stale
        if _MARKER[1:] in checkpoint.leaves or (tabled and scaled):
            return _Reader(checkpoint)
        return _OlderReader(checkpoint) if _OLDER_FLAG in checkpoint.leaves or _is_plain_cast(checkpoint) else None


def _is_plain_cast(checkpoint: Checkpoint) -> bool:
    """One whole file of FP8 weights, with no config and no scale. A checkpoint that lost a scale has others."""
    if checkpoint.config.present or len(checkpoint.shards) > 1 or is_one_of_several(checkpoint.shards[0].name):
        return False
    codes = [tensor for tensor in checkpoint.tensors.values() if is_fp8(tensor) and tensor.name.endswith("weight")]
    if any("scale" in leaf and "weight" in leaf for leaf in checkpoint.leaves):
        return False
    scaled = any(f"{module_name(tensor.name)}.scale" in checkpoint.tensors for tensor in codes)
    return not scaled and any(len(tensor.shape) > 1 for tensor in codes)


class _Reader(Reader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._folder = checkpoint.folder
        self._layers = {}
        for shard in checkpoint.shards:
            layers = json_text.parse(shard.metadata.get(LAYER_TABLE, "{}"), shard.name).get("layers")
            self._layers.update(layers if isinstance(layers, dict) else {})

    def _declared(self, module: str) -> object:
        marker = self.tensors.get(module + _MARKER)
        names = (module, *(module.removeprefix(prefix) for prefix in _PREFIXES))
        tabled = next((self._layers[name] for name in names if name in self._layers), None)
        if tabled is not None or marker is None:
            return tabled
        raw = self._folder.read(marker.file, marker.offset, min(marker.size, _MAX_MARKER_BYTES))
        try:
            return json_text.parse_document(raw, marker.name)
        except CheckpointError:
            raise Fault(f"{marker.name} does not hold a JSON object") from None

    def weight(self, codes: Tensor) -> Quantized | None:
        module = module_name(codes.name)
        declared = self._declared(module) if codes.name.endswith(".weight") else None
        if declared is None:
            return None
        settings = declared if isinstance(declared, dict) else {"format": declared}
        kind = settings.get("format")
        if _is_rotated(settings) or f"{module}.pre_quant_scale" in self.tensors:
            raise Unsupported(f"weights that were rotated or smoothed first, such as {codes.name}")
        if (scheme := _SCHEMES.get(str(kind))) is None:
            raise Unsupported(f"{kind} weights, such as {codes.name}")
        scales = companion(self.tensors, codes, f"{codes.name}_scale")
        if scheme == INT8_ROW and prod(scales.shape) == 1:
            scheme = describe(INT8, (WHOLE, WHOLE), F32)
        tensors: dict[Role, Tensor] = {"codes": codes, "scales": scales}
        if scheme.has_global_scale:
            tensors["global_scale"] = companion(self.tensors, codes, f"{codes.name}_scale_2")
        if marker := self.tensors.get(module + _MARKER):
            tensors["marker"] = marker
        return assemble(codes.name, self.dtype, _encoding(scheme), Module(module, tensors))


class _OlderReader(Reader):
    """Files from before the markers. Linears may have a `scale_weight`, and any tensor may be merely cast to FP8."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._scaled = {_without_numbers(name) for name in self.tensors if name.endswith(".scale_weight")}

    def is_auxiliary(self, name: str) -> bool:
        module, _, leaf = name.rpartition(".")
        return leaf == _OLDER_FLAG or (leaf == "scale_input" and f"{module}.weight" in self.tensors)

    def weight(self, codes: Tensor) -> Quantized | None:
        module = module_name(codes.name)
        scale = f"{module}.scale_weight"
        if not is_fp8(codes) or not codes.size or self.is_auxiliary(codes.name):
            return None
        encoding = _encoding(describe(BYTE_CODES[codes.dtype], (WHOLE, WHOLE), F32))
        count, rows, columns = as_matrices(codes.shape)
        tensors: dict[Role, Tensor] = {"codes": reshaped(codes, *([count] if count > 1 else []), rows, columns)}
        if codes.name == module or _without_numbers(scale) not in self._scaled:
            return Quantized(codes.name, self.dtype, codes.shape, encoding, [Module(module, tensors)])
        tensors["scales"] = companion(self.tensors, codes, scale)
        return structs.replace(assemble(codes.name, self.dtype, encoding, Module(module, tensors)), shape=codes.shape)


def _without_numbers(name: str) -> str:
    """What the same module of every layer has in common: a name without its first number."""
    return re.sub(r"\.\d+\.", "..", name, count=1)
