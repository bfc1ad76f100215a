"""Anyone's checkpoint as a list of weights, from its headers and config."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.folder import MANIFEST
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import FLOATS
from fp8q._errors import CheckpointError
from fp8q._formats.assembly import is_fp8
from fp8q._formats.format import Fault, Format, Reader
from fp8q._formats.registry import FORMATS
from fp8q._text import listed
from fp8q._weights import Quantized, Weight, stored_tensors

# Tensors that give away a format that fp8q does not read, even where the config is silent.
_TELLTALES = {
    **dict.fromkeys(("qweight", "qzeros"), "GPTQ or AWQ"),
    **dict.fromkeys(("SCB", "absmax", "bitsandbytes__nf4", "bitsandbytes__fp4"), "bitsandbytes"),
    "scaled_fp8": "ComfyUI's older scaled FP8",
}
# What only a quantized model's activations and KV cache use, and a symmetric scheme's zeros.
_AUXILIARY = re.compile(r"(input|output|activation|k|v|q|kv)_(global_)?(scale|zero_point)|weight_(zero_point|shape)")
_SCALE = re.compile(r"(.+\.weight)_(scale|scale_inv|scale_2|global_scale|packed)")


@dataclass
class Model:
    checkpoint: Checkpoint
    format: Format | None  # None if it is not quantized
    reader: Reader | None
    weights: list[Weight]  # in file order, without those that have a fault
    faults: dict[str, str]  # by the name of the stored tensor
    auxiliary: list[str]  # tensors that mean something only beside these codes, and are not among the weights

    @property
    def notices(self) -> list[str]:
        """For an output that is made from this model."""
        dropped = [f"Left out, as scales that only the source's format uses: {listed(self.auxiliary)}."]
        return self.checkpoint.notices + (dropped if self.auxiliary else [])

    @property
    def format_name(self) -> str | None:
        return self.format.name if self.format else None

    @property
    def quantized(self) -> list[Quantized]:
        return [weight for weight in self.weights if isinstance(weight, Quantized)]

    def require_sound(self) -> None:
        if self.faults:
            more = f" ({len(self.faults) - 1:,} more faults follow)" if len(self.faults) > 1 else ""
            found = f"quantized as {self.format.name}" if self.format else "already quantized, at least in part"
            raise CheckpointError(
                f"{self.checkpoint.folder.label}: {found}, but {next(iter(self.faults.values()))}{more}. "
                "Start from the unquantized model, or fetch this one again."
            )


def read_model(checkpoint: Checkpoint) -> Model:
    format, reader = next(((f, r) for f in FORMATS.values() if (r := f.reader(checkpoint))), (None, None))
    if reader is None:
        _refuse_unknown_format(checkpoint)
    found: dict[str, Quantized] = {}
    faults: dict[str, str] = {}
    for tensor in checkpoint.tensors.values() if reader else ():
        try:
            if reader and (weight := reader.weight(tensor)):
                found[tensor.name] = weight
        except Fault as fault:
            faults[tensor.name] = str(fault)
    claimed = {tensor.name for weight in found.values() for tensor in stored_tensors(weight)}
    modules = {weight.modules[0].name for weight in found.values()}
    auxiliary = dict.fromkeys(_auxiliary(checkpoint, modules) if reader else ())
    weights: list[Weight] = []
    for name, tensor in checkpoint.tensors.items():
        if name in found:
            weights.append(found[name])
        elif name in claimed or name in faults or name in auxiliary:
            continue
        elif fault_text := _orphan(tensor, checkpoint, reader is not None):
            faults[name] = fault_text
        else:
            weights.append(tensor)
    for name in (weight.name for weight in weights if isinstance(weight, Tensor) and reader):
        if any(name + suffix in found for suffix in ("_codes", "_packed")):
            faults[name] = f"{name} is stored twice, dense and quantized"
    return Model(checkpoint, format, reader, weights, _first_of_each_module(faults), list(auxiliary))


def _auxiliary(checkpoint: Checkpoint, quantized: set[str]) -> Iterator[str]:
    """Some models give these names to parameters of their own. fp8q writes none, and other tools' are single values."""
    per_head = (checkpoint.config.quantization or {}).get("kv_cache_scheme")
    for name, tensor in () if MANIFEST in checkpoint.folder.sizes else checkpoint.tensors.items():
        module, _, leaf = name.rpartition(".")
        if _AUXILIARY.fullmatch(leaf):
            cache, single = leaf.startswith(("k_", "v_", "q_", "kv_")), prod(tensor.shape) == 1
            if (single or per_head) if cache else module in quantized and (single or leaf.startswith("weight")):
                yield name


def _orphan(tensor: Tensor, checkpoint: Checkpoint, quantized: bool) -> str | None:
    """What is wrong with a tensor that belongs to no quantized weight, if anything."""
    if is_fp8(tensor) and len(tensor.shape) > 1 and tensor.name.endswith(("weight", "_proj")):
        return f"{tensor.name} holds FP8 codes ({tensor.dtype}), with no scale that a config or marker describes"
    if "weight_" in tensor.name and (match := _SCALE.fullmatch(tensor.name)):
        weight = checkpoint.tensors.get(match[1])
        if not (weight and weight.dtype in FLOATS) or (quantized and len(weight.shape) == 2):
            return f"{tensor.name} belongs to no weight that a config or marker describes as quantized"
    return None


def _first_of_each_module(faults: dict[str, str]) -> dict[str, str]:
    """A weight that cannot be read orphans its scales, which is not worth a second message."""
    first: dict[str, tuple[str, str]] = {}
    for name, fault in faults.items():
        first.setdefault(name.rpartition(".")[0], (name, fault))
    return dict(first.values())


def _refuse_unknown_format(checkpoint: Checkpoint) -> None:
    found = None
    if declared := checkpoint.config.quantization:
        bitsandbytes = any(key.startswith(("bnb_", "load_in_")) for key in declared)
        found = str(declared.get("quant_method", "bitsandbytes" if bitsandbytes else "an unnamed format"))
    elif "hf_quant_config.json" in checkpoint.extras:
        found = "ModelOpt"
    elif name := next((name for name in checkpoint.tensors if name.rpartition(".")[2] in _TELLTALES), None):
        found = f"{_TELLTALES[name.rpartition('.')[2]]} (see {name})"
    if found:
        raise CheckpointError(
            f"{checkpoint.folder.label}: already quantized as {found}, which fp8q does not read. "
            "Start from the unquantized model."
        )
