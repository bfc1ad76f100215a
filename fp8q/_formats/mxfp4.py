"""gpt-oss's format: each stack of experts as MXFP4 blocks, in the transpose of the dense stack's orientation."""

from typing import Any

from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._formats.assembly import assemble, companion, reshaped
from fp8q._formats.format import Fault, Format, Layout, Reader, scales_shape
from fp8q._schemes import MXFP4
from fp8q._weights import Encoding, Module, Quantized

_BLOCK_BYTES = MXFP4.codes.row_bytes(MXFP4.block[1])
_NOT_CONVERTED = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")


class Mxfp4(Format):
    name = "mxfp4"
    schemes = (MXFP4.name,)
    needs_config = True
    mixes_schemes = False
    only_experts_of = "gpt_oss"

    def module(self, weight_name: str, encoding: Encoding, shape: tuple[int, ...]) -> Module:
        grid = scales_shape(MXFP4, shape)
        codes = Tensor(f"{weight_name}_blocks", encoding.word, (*grid, _BLOCK_BYTES))
        scales = Tensor(f"{weight_name}_scales", MXFP4.scales.container, grid)
        return Module(weight_name, {"codes": codes, "scales": scales})

    def quantization_config(self, layout: Layout) -> dict[str, Any]:
        return {"quant_method": self.name, "modules_to_not_convert": list(_NOT_CONVERTED)}

    def reader(self, checkpoint: Checkpoint) -> Reader | None:
        declared = checkpoint.config.quantization or {}
        return _Reader(checkpoint) if declared.get("quant_method") == self.name else None


class _Reader(Reader):
    def weight(self, codes: Tensor) -> Quantized | None:
        name = codes.name.removesuffix("_blocks")
        if name == codes.name:
            return None
        if len(codes.shape) != 4 or codes.shape[-1] != _BLOCK_BYTES:
            raise Fault(f"{codes.name} has the shape {list(codes.shape)}, not that of a stack of MXFP4 blocks")
        experts, outputs, blocks, _ = codes.shape
        scales = companion(self.tensors, codes, f"{name}_scales")
        module = Module(name, {"codes": reshaped(codes, experts, outputs, blocks * _BLOCK_BYTES), "scales": scales})
        weight = assemble(name, self.dtype, Encoding(MXFP4), module)
        weight.shape, weight.transposed = (experts, weight.shape[-1], outputs), True
        return weight
