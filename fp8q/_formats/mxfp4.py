"""gpt-oss's format: each stack of experts as MXFP4 blocks, in the transpose of the dense stack's orientation."""

from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._formats.assembly import assemble, companion, reshaped
from fp8q._formats.format import Fault, Reader, ReadOnlyFormat
from fp8q._schemes import MXFP4
from fp8q._weights import Encoding, Module, Quantized

_BLOCK_BYTES = MXFP4.codes.row_bytes(MXFP4.block[1])


class Mxfp4(ReadOnlyFormat):
    name = "mxfp4"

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
