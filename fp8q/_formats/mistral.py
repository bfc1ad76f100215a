"""Mistral's consolidated files. They hold `fp8` or `compressed-tensors` under other names, described in params.json."""

import re
from dataclasses import replace
from typing import Any

from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.config import Config
from fp8q._checkpoint.header import Tensor
from fp8q._formats.compressed_tensors import CompressedTensors
from fp8q._formats.format import Fault, Format, Layout, Reader, Unsupported
from fp8q._formats.fp8 import Fp8
from fp8q._formats.suffix_patterns import REGEX
from fp8q._schemes import canonical
from fp8q._weights import Encoding, Module, Quantized, module_name

PARAMS = "params.json"

_SCALE = "qscale_weight"
_PER_TENSOR = {"qformat_weight": "fp8_e4m3"}
_LINEAR = re.compile(r"layers\.(\d+)\.(.+)")
# vLLM renames each linear before it looks at the ignore list.
_IN_VLLM = {
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}


class Mistral(Format):
    name = "mistral"
    # vLLM reorders the rows of wq and wk. It can do the same only to unpacked codes, and to one scale for each row.
    schemes = ("fp8-row", "fp8-tensor", "int8-row")
    sole_reader = "vLLM"
    mixes_schemes = False

    def suits(self, checkpoint: Checkpoint) -> bool:
        """Whether this is a model in consolidated files whose layers have only the usual linears."""
        if not _is_consolidated(checkpoint) or PARAMS not in checkpoint.folder.sizes:
            return False
        matrices = (name for name, t in checkpoint.tensors.items() if len(t.shape) > 1 and name.endswith(".weight"))
        linears = {match[2] for name in matrices if (match := _LINEAR.fullmatch(module_name(name)))}
        return bool(linears) and linears <= _IN_VLLM.keys()

    def module(self, weight_name: str, encoding: Encoding, shape: tuple[int, ...]) -> Module:
        module = CompressedTensors().module(weight_name, encoding, shape)
        module.scales.name = f"{module.name}.{_SCALE}"
        return module

    def quantization_config(self, layout: Layout) -> dict[str, Any]:
        declared = CompressedTensors().quantization_config(layout)
        return declared | {"ignore": list(dict.fromkeys(map(_ignore_pattern, layout.dense)))}

    def side_files(self, quantization_config: dict[str, Any], source: Checkpoint) -> dict[str, dict[str, Any]]:
        return {PARAMS: source.side_document(PARAMS) | {"quantization": quantization_config}}

    def reader(self, checkpoint: Checkpoint) -> Reader | None:
        named = _SCALE in checkpoint.leaves
        if not (named or _is_consolidated(checkpoint)):
            return None
        params = checkpoint.side_document(PARAMS)
        declared = params.pop("quantization", None) or (named and _PER_TENSOR)
        return _Reader(checkpoint, declared, params) if isinstance(declared, dict) else None


def _is_consolidated(checkpoint: Checkpoint) -> bool:
    return not checkpoint.config.present and checkpoint.shards[0].name.startswith("consolidated")


def _ignore_pattern(module: str) -> str:
    """For a dense module under any wrapper: one of a layer's linears, or else all of its part, such as a tower."""
    if match := _LINEAR.fullmatch(module):
        name = f"model.layers.{match[1]}.{_IN_VLLM[match[2]]}"
    else:
        name = module.partition(".")[0]
    return rf"{REGEX}(.*\.)?{re.escape(name)}(\.|$)"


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
