"""The format of AutoGPTQ and GPTQModel: integers packed along the inputs, with zero points and each column's group."""

from typing import Any

from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import INT4, INT8
from fp8q._formats.assembly import assemble_inputs_first, companion, in_words, integer_scheme, require_words
from fp8q._formats.format import Reader, ReadOnlyFormat, Unsupported
from fp8q._formats.model_types import CONV1D_TYPES
from fp8q._schemes import Scheme
from fp8q._weights import Encoding, Module, Quantized, Role

_SIDE_FILE = "quantize_config.json"
_CODES = {4: INT4, 8: INT8}
_ZEROS_LOWERED_BY = {"gptq": 1, "gptq_v2": 0}  # by version of the format
_MOST_REQUESTS = 8  # for zero points on the Hub
# By the bits of a field: the bytes in which none is all ones.
_PLAIN_BYTES = {4: bytes(byte for byte in range(0xF0) if byte & 0xF != 0xF), 8: bytes(range(0xFF))}


class AutoGptq(ReadOnlyFormat):
    name = "gptq"

    def reader(self, checkpoint: Checkpoint) -> Reader | None:
        declared = checkpoint.config.quantization or {}
        if declared.get("quant_method", self.name) != self.name or "qweight" not in checkpoint.leaves:
            return None
        declared = checkpoint.side_document(_SIDE_FILE) | declared
        is_gptq = "bits" in declared and declared.get("quant_method", self.name) == self.name
        return _Reader(checkpoint, declared) if is_gptq else None


class _Reader(Reader):
    method = "gptq"

    def __init__(self, checkpoint: Checkpoint, declared: dict[str, Any]) -> None:
        super().__init__(checkpoint)
        self.side_files = {_SIDE_FILE: None, "quant_log.csv": None}
        version = str(declared.get("checkpoint_format") or declared.get("format") or "gptq").lower()
        if declared.get("is_marlin_format"):
            version = "marlin"
        if version not in _ZEROS_LOWERED_BY:
            raise Unsupported(f"the {version} layout")
        if declared.get("pack_dtype", "int32") != "int32":
            raise Unsupported(f"{declared['pack_dtype']} words")
        if not CONV1D_TYPES.isdisjoint(checkpoint.config.model_types):
            raise Unsupported("Conv1D layers")
        self._lowered_by = _ZEROS_LOWERED_BY[version]
        # `dynamic` gives some modules other settings. The shapes of their tensors tell which.
        dynamic = declared.get("dynamic")
        overrides = [each for each in dynamic.values() if isinstance(each, dict)] if isinstance(dynamic, dict) else []
        settings = [declared, *(declared | override for override in overrides)]
        self._schemes = [_scheme(each) for each in settings]
        self._irregular = any(each.get("sym") is False or _scatters_groups(each) for each in settings)
        self._folder = checkpoint.folder
        self._may_wrap = bool(self._lowered_by) and any(each.get("sym") is False for each in settings)
        self._zeros: list[tuple[Tensor, int]] = []  # of the weights that were read, with the bits of a field
        self._needs_g_idx = all(map(_scatters_groups, settings))

    def weight(self, codes: Tensor) -> Quantized | None:
        module, _, leaf = codes.name.rpartition(".")
        if leaf != "qweight":
            return None
        require_words(codes)
        tensors: dict[Role, Tensor] = {
            "codes": codes,
            "scales": companion(self.tensors, codes, f"{module}.scales"),
            "zeros": companion(self.tensors, codes, f"{module}.qzeros"),
        }
        if self._needs_g_idx or f"{module}.g_idx" in self.tensors:  # the oldest files have none
            tensors["g_idx"] = companion(self.tensors, codes, f"{module}.g_idx")
        encodings = [self._encoding(scheme) for scheme in self._schemes]
        encoding = next((each for each in encodings if _fits(each, codes, tensors["zeros"])), encodings[0])
        weight = assemble_inputs_first(self.dtype, encoding, Module(module, tensors))
        self._zeros.append((tensors["zeros"], encoding.scheme.codes.bits))
        return weight

    def warnings(self) -> list[str]:
        """Version 1 stores each zero point minus one. For a zero point of 0, the -1 overwrote its neighbours' bits."""
        if not self._may_wrap:
            return []
        most = _MOST_REQUESTS if self._folder.remote else None
        for zeros, bits in self._zeros[:most]:
            if self._folder.read(zeros.file, zeros.offset, zeros.size).translate(None, delete=_PLAIN_BYTES[bits]):
                return [
                    f"Warning: {zeros.name} has zero points of 0, which version 1 of GPTQ's format cannot store. fp8q "
                    "reads them as 0, but loaders differ, and the tool that wrote them may have changed their "
                    "neighbours. Prefer a release that is symmetric or has the format gptq_v2."
                ]
        return []

    def _encoding(self, scheme: Scheme) -> Encoding:
        packing = in_words(scheme.codes)._replace(inputs_first=True)
        zeros = packing._replace(along="outputs", offset=packing.offset - self._lowered_by)
        return Encoding(scheme, packing, zeros=zeros, irregular=self._irregular)


def _scheme(settings: dict[str, Any]) -> Scheme:
    bits, group_size = settings["bits"], settings.get("group_size", -1)
    if type(bits) is not int or bits not in _CODES:
        raise Unsupported(f"{bits}-bit codes")
    return integer_scheme(_CODES[bits], group_size)


def _scatters_groups(settings: dict[str, Any]) -> bool:
    return bool(settings.get("desc_act")) and not settings.get("static_groups") and settings.get("group_size") != -1


def _fits(encoding: Encoding, codes: Tensor, zeros: Tensor) -> bool:
    inputs, outputs = codes.shape[0] * encoding.codes_per_word, codes.shape[1]
    return zeros.shape == (encoding.scheme.grid(outputs, inputs)[1], encoding.words(outputs))
