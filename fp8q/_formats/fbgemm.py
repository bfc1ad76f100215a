"""`fbgemm_fp8`, the format of Meta's Llama 3.1 FP8 releases: a scale for each row."""

from fp8q._activations import InputRounding
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._formats.assembly import assemble, companion, is_fp8
from fp8q._formats.format import Reader, ReadOnlyFormat, Unsupported
from fp8q._schemes import FP8_ROW
from fp8q._weights import Encoding, Module, Quantized, module_name


class Fbgemm(ReadOnlyFormat):
    name = "fbgemm_fp8"

    def reader(self, checkpoint: Checkpoint) -> Reader | None:
        declared = checkpoint.config.quantization or {}
        return _Reader(checkpoint) if declared.get("quant_method") == self.name else None


class _Reader(Reader):
    def is_auxiliary(self, name: str) -> bool:
        return name.endswith(".input_scale_ub")

    def input_rounding(self, module: str) -> InputRounding:
        return InputRounding(FP8_ROW)

    def weight(self, codes: Tensor) -> Quantized | None:
        if not is_fp8(codes) or len(codes.shape) < 2:
            return None
        if len(codes.shape) > 2:
            raise Unsupported(f"stacked experts, such as {codes.name}")
        scales = companion(self.tensors, codes, f"{codes.name}_scale")
        module = Module(module_name(codes.name), {"codes": codes, "scales": scales})
        return assemble(codes.name, self.dtype, Encoding(FP8_ROW), module)
