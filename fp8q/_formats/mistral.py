"""Mistral's consolidated files. They hold `fp8` or `compressed-tensors` under other names, described in params.json."""

from dataclasses import replace
from typing import Any

from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.config import Config
from fp8q._checkpoint.header import Tensor
from fp8q._formats.compressed_tensors import CompressedTensors
from fp8q._formats.format import Fault, Reader, ReadOnlyFormat, Unsupported
from fp8q._formats.fp8 import Fp8
from fp8q._schemes import canonical
from fp8q._weights import Quantized

PARAMS = "params.json"

_SCALE = "qscale_weight"
_PER_TENSOR = {"qformat_weight": "fp8_e4m3"}


class Mistral(ReadOnlyFormat):
    name = "mistral"
    needs_config = False
    sole_reader = "vLLM"

    def reader(self, checkpoint: Checkpoint) -> Reader | None:
        named = _SCALE in checkpoint.leaves
        if not named and (checkpoint.config.present or not checkpoint.shards[0].name.startswith("consolidated")):
            return None
        params = checkpoint.side_document(PARAMS)
        declared = params.pop("quantization", None) or (named and _PER_TENSOR)
        return _Reader(checkpoint, declared, params) if isinstance(declared, dict) else None


class _Reader(Reader):
    def __init__(self, checkpoint: Checkpoint, declared: dict[str, Any], dense_params: dict[str, Any]) -> None:
        super().__init__(checkpoint)
        self.side_files = {PARAMS: dense_params} if PARAMS in checkpoint.folder.sizes else {}
        tensors = {name.replace(_SCALE, "weight_scale"): tensor for name, tensor in checkpoint.tensors.items()}
        translated = replace(checkpoint, tensors=tensors, config=Config({"quantization_config": _translate(declared)}))
        reader = Fp8().reader(translated) or CompressedTensors().reader(translated)
        assert reader
        self._reader = reader

    def is_auxiliary(self, name: str) -> bool:
        return name.endswith(".qscale_act")

    def weight(self, codes: Tensor) -> Quantized | None:
        if codes.name.endswith(_SCALE):
            return None
        try:
            return self._reader.weight(codes)
        except Fault as fault:
            text = str(fault).replace("config.json", PARAMS).replace("weight_scale_inv", _SCALE)
            raise Fault(text) from None


def _translate(declared: dict[str, Any]) -> dict[str, Any]:
    """The `quantization_config` that says the same. It leaves the inputs out, whose scales are not carried over."""
    if declared.get("qformat_weight") == _PER_TENSOR["qformat_weight"]:
        block = [declared.get("block_size_out"), declared.get("block_size_in")]
        return {
            "quant_method": Fp8.name,
            "weight_block_size": block if declared.get("qscheme_weight") == "BLOCK" else None,
        }
    if canonical(str(declared.get("quant_method"))) == CompressedTensors.name:
        return declared | {"quant_method": CompressedTensors.name}
    raise Unsupported(f"{declared.get('qformat_weight') or declared.get('quant_method') or 'unnamed'} weights")
