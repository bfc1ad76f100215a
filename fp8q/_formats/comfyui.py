"""ComfyUI's format: one file, no config, and a marker beside each quantized module."""

import json
from dataclasses import replace
from math import prod
from typing import Any

from fp8q._checkpoint import json_text
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import E2M1, E5M2, F32, INT8
from fp8q._errors import CheckpointError
from fp8q._formats.assembly import assemble, companion, describe
from fp8q._formats.format import Fault, Format, Reader, codes_tensor, scales_shape
from fp8q._schemes import FP8_TENSOR, INT8_ROW, MXFP8, MXFP8_SWIZZLED, NVFP4, WHOLE, Scheme
from fp8q._weights import Encoding, Module, Packing, Quantized, Role, Weight, module_name

LAYER_TABLE = "_quantization_metadata"  # a header key that overrides the markers

_MARKER = ".comfy_quant"
_MAX_MARKER_BYTES = 4096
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
        return replace(weight, shape=original.shape) if weight.shape == padded else weight

    def constant(self, role: Role, weight: Quantized) -> bytes:
        return _marker(weight.encoding.scheme)

    def reader(self, checkpoint: Checkpoint) -> Reader | None:
        tabled = any(LAYER_TABLE in shard.metadata for shard in checkpoint.shards)
        marked = any(name.endswith(_MARKER) for name in checkpoint.tensors)
        scaled = any(name.endswith(".weight_scale") for name in checkpoint.tensors)  # or else the table is stale
        return _Reader(checkpoint) if marked or (tabled and scaled) else None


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
        if module in self._layers or marker is None:
            return self._layers.get(module)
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
            raise Fault(f"{codes.name} was rotated or smoothed before it was quantized, which fp8q does not undo")
        if (scheme := _SCHEMES.get(str(kind))) is None:
            raise Fault(f"{codes.name} is marked as {kind}, which fp8q does not read")
        scales = companion(self.tensors, codes, f"{codes.name}_scale")
        if scheme == INT8_ROW and prod(scales.shape) == 1:
            scheme = describe(INT8, (WHOLE, WHOLE), F32)
        tensors: dict[Role, Tensor] = {"codes": codes, "scales": scales}
        if scheme.has_global_scale:
            tensors["global_scale"] = companion(self.tensors, codes, f"{codes.name}_scale_2")
        if marker := self.tensors.get(module + _MARKER):
            tensors["marker"] = marker
        return assemble(codes.name, self.dtype, _encoding(scheme), Module(module, tensors))
