"""AutoAWQ's `gemm` format: 4-bit integers and zero points, packed along the outputs in an interleaved order."""

from typing import Any

from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import INT4
from fp8q._formats.assembly import assemble_inputs_first, companion, in_words, integer_scheme, require_words
from fp8q._formats.format import Fault, Reader, ReadOnlyFormat, Unsupported
from fp8q._weights import Encoding, Module, Quantized, Role

_SIDE_FILES = ("quant_config.json", "quantize_config.json")  # AutoAWQ's and GPTQModel's
# Where no linear comes before, AutoAWQ divides the activation function by the scales. A dense model has no such place.
_ACTIVATION_SCALES = (".act.scales", ".act_fn.scales", ".gelu_impl.scales", ".activation_fn.scales")
_PACKING = in_words(INT4)._replace(along="outputs", inputs_first=True, order=(0, 2, 4, 6, 1, 3, 5, 7))


class AutoAwq(ReadOnlyFormat):
    name = "awq"

    def reader(self, checkpoint: Checkpoint) -> Reader | None:
        if "qweight" not in checkpoint.leaves:
            return None
        declared = checkpoint.config.quantization or checkpoint.side_document(_SIDE_FILES[0])
        is_awq = declared.get("quant_method") == self.name or "w_bit" in declared
        return _Reader(checkpoint, declared) if is_awq else None


class _Reader(Reader):
    method = "gptq"  # AWQ also trades each weight's error for the output's, since it clips
    rescaled_by = "AWQ"

    def __init__(self, checkpoint: Checkpoint, declared: dict[str, Any]) -> None:
        super().__init__(checkpoint)
        self.side_files = dict.fromkeys(_SIDE_FILES)
        version = str(declared.get("version") or declared.get("checkpoint_format") or "gemm").lower()
        bits = declared.get("bits", declared.get("w_bit", 4))
        group_size = declared.get("group_size", declared.get("q_group_size", 128))
        if version != "gemm":
            raise Unsupported(f"the {version} layout")
        if declared.get("backend") == "llm-awq":
            raise Unsupported("llm-awq's layout")
        if bits != INT4.bits:
            raise Unsupported(f"{bits}-bit codes")
        scheme = integer_scheme(INT4, group_size)
        if name := next((name for name in self.tensors if name.endswith(_ACTIVATION_SCALES)), None):
            raise Unsupported(f"scales inside an activation function, such as {name}")
        self._encoding = Encoding(scheme, _PACKING, zeros=_PACKING, irregular=True)

    def weight(self, codes: Tensor) -> Quantized | None:
        module, _, leaf = codes.name.rpartition(".")
        if leaf != "qweight":
            return None
        require_words(codes)
        if codes.shape[0] % self._encoding.codes_per_word:
            raise Fault(f"{codes.name} has {codes.shape[0]} inputs, which is not a multiple of 8")
        tensors: dict[Role, Tensor] = {
            "codes": codes,
            "scales": companion(self.tensors, codes, f"{module}.scales"),
            "zeros": companion(self.tensors, codes, f"{module}.qzeros"),
        }
        return assemble_inputs_first(self.dtype, self._encoding, Module(module, tensors))
