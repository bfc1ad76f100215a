"""The formats, by name."""

from fp8q._errors import UsageError
from fp8q._formats.awq import AutoAwq
from fp8q._formats.comfyui import LAYER_TABLE, ComfyUI
from fp8q._formats.compressed_tensors import CompressedTensors
from fp8q._formats.fbgemm import Fbgemm
from fp8q._formats.format import Format
from fp8q._formats.fp8 import Fp8
from fp8q._formats.gptq import AutoGptq
from fp8q._formats.mistral import Mistral
from fp8q._formats.modelopt import ModelOpt
from fp8q._formats.mxfp4 import Mxfp4
from fp8q._formats.native import HEADER_KEY, Native
from fp8q._schemes import canonical

COMPRESSED_TENSORS, FP8, MODELOPT, NATIVE = CompressedTensors(), Fp8(), ModelOpt(), Native()
COMFYUI_FORMAT = ComfyUI()  # plain COMFYUI is the engine
GPT_OSS = Mxfp4()
MISTRAL = Mistral()  # it has no flag, since it is the only format that its sources load in
_WRITTEN = (COMPRESSED_TENSORS, FP8, MODELOPT, GPT_OSS, COMFYUI_FORMAT, NATIVE)
FORMATS = {format.name: format for format in _WRITTEN}
# The first that claims a checkpoint reads it.
_IN_ORDER = (
    MISTRAL,
    COMPRESSED_TENSORS,
    FP8,
    AutoGptq(),
    AutoAwq(),
    GPT_OSS,
    Fbgemm(),
    NATIVE,
    COMFYUI_FORMAT,
    MODELOPT,
)
READABLE = {format.name: format for format in _IN_ORDER}

# Header keys that describe how a shard is quantized, and so must not be carried over into another.
HEADER_KEYS = (LAYER_TABLE, HEADER_KEY)


def find_format(name: str) -> Format:
    format = FORMATS.get(canonical(name))
    if canonical(name) == MISTRAL.name:
        raise UsageError(
            "fp8q chooses the mistral format itself, for Mistral's consolidated files. Leave out --format."
        )
    if format is None and canonical(name) in map(canonical, READABLE):
        raise UsageError(f"fp8q reads {name}, but does not write it. Choose auto, or one of: {', '.join(FORMATS)}.")
    if format is None:
        raise UsageError(f"There is no format {name!r}. Choose auto, or one of: {', '.join(FORMATS)}.")
    return format
