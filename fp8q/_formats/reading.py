"""Anyone's checkpoint as a list of weights, from its headers and config."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fp8q._checkpoint.checkpoint import Checkpoint, read_document
from fp8q._checkpoint.config import Config
from fp8q._checkpoint.folder import LocalFolder
from fp8q._checkpoint.header import Tensor
from fp8q._checkpoint.inventory import CONFIG
from fp8q._checkpoint.json_text import MAX_CONFIG_BYTES
from fp8q._dtypes import FLOATS
from fp8q._errors import CheckpointError, LayoutError
from fp8q._formats.assembly import is_fp8
from fp8q._formats.auxiliary import find_auxiliary
from fp8q._formats.format import Fault, Format, Reader, Unsupported
from fp8q._formats.registry import READABLE
from fp8q._formats.unread import refuse_leftover_codes, refuse_unknown_format, unread
from fp8q._text import listed
from fp8q._weights import Module, Quantized, Weight, stored_tensors

_COMPANIONS = (".qzeros", ".g_idx", ".qscale_weight", "_proj_scales")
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
        """What to tell the user when an output is made from this model."""
        dropped = [f"Left out, since only the source's format uses these scales: {listed(self.auxiliary)}."]
        return self.checkpoint.notices + (dropped if self.auxiliary else []) + self.warnings

    @property
    def warnings(self) -> list[str]:
        return self.reader.warnings() if self.reader else []

    @property
    def format_name(self) -> str | None:
        return self.format.name if self.format else None

    @cached_property
    def quantized(self) -> list[Quantized]:
        return [weight for weight in self.weights if isinstance(weight, Quantized)]

    @property
    def modules(self) -> Iterator[Module]:
        """The stored modules of every quantized weight."""
        return (module for weight in self.quantized for module in weight.modules)

    def require_sound(self) -> None:
        if self.faults:
            more = f" ({len(self.faults) - 1:,} more faults follow)" if len(self.faults) > 1 else ""
            found = f"quantized as {self.format.name}" if self.format else "already quantized, at least in part"
            raise LayoutError(
                f"{self.checkpoint.folder.label}: {found}, but {next(iter(self.faults.values()))}{more}.",
                "Start from the unquantized model, or fetch this one again.",
            )


def read_model(checkpoint: Checkpoint) -> Model:
    """Raises CheckpointError for a format that fp8q does not read. A weight that cannot be read is in `faults`."""
    format, reader = _find_reader(checkpoint)
    found, faults = _read_quantized(checkpoint, format, reader) if format and reader else ({}, {})
    claimed = {tensor.name for weight in found.values() for tensor in stored_tensors(weight)}
    modules = {weight.modules[0].name for weight in found.values()}
    auxiliary = [name for name in find_auxiliary(checkpoint, reader, modules) if name not in claimed] if reader else []
    claimed.update(auxiliary)
    quantized_names = {weight.name for weight in found.values()}
    weights: list[Weight] = []
    for name, tensor in checkpoint.tensors.items():
        if name in found:
            weights.append(found[name])
        elif name in claimed or name in faults:
            continue
        elif fault := _orphan(tensor, checkpoint, reader is not None):
            faults[name] = fault
        else:
            weights.append(tensor)
            if name in quantized_names:
                faults[name] = f"{name} is stored twice, dense and quantized"
    if faults and reader is None:
        _refuse_lone_file(checkpoint)
    refuse_leftover_codes(checkpoint, format, weights)
    return Model(checkpoint, format, reader, weights, _first_of_each_module(faults), auxiliary)


def _find_reader(checkpoint: Checkpoint) -> tuple[Format | None, Reader | None]:
    for format in READABLE.values():
        try:
            if reader := format.reader(checkpoint):
                return format, reader
        except Unsupported as variant:
            raise unread(checkpoint, f"{format.name} with {variant}") from None
    if not checkpoint.leaves.keys().isdisjoint(("qweight", "gate_up_proj_blocks")):
        _refuse_lone_file(checkpoint)
    refuse_unknown_format(checkpoint)
    return None, None


def _read_quantized(
    checkpoint: Checkpoint, format: Format, reader: Reader
) -> tuple[dict[str, Quantized], dict[str, str]]:
    """The quantized weights and the faults, both by the name of the tensor that holds the codes."""
    found, faults = {}, {}
    for name, tensor in checkpoint.tensors.items():
        try:
            if weight := reader.weight(tensor):
                found[name] = weight
        except Fault as fault:
            faults[name] = str(fault)
        except Unsupported as variant:
            raise unread(checkpoint, f"{format.name} with {variant}") from None
    return found, faults


def _refuse_lone_file(checkpoint: Checkpoint) -> None:
    """One file of a quantized folder looks damaged without the config that is beside it."""
    folder = checkpoint.folder
    if isinstance(folder, LocalFolder) and folder.single and os.path.isfile(folder.root / CONFIG):
        beside = LocalFolder(folder.root / CONFIG)
        if Config(read_document(beside, CONFIG, MAX_CONFIG_BYTES)).quantization:
            raise CheckpointError(
                f"{folder.label}: its tensors are already quantized. Pass the folder, {Path(folder.label).parent}: "
                "its config.json describes these."
            )


def _orphan(tensor: Tensor, checkpoint: Checkpoint, quantized: bool) -> str | None:
    """What is wrong with a tensor that belongs to no quantized weight, if anything."""
    if is_fp8(tensor) and len(tensor.shape) > 1 and tensor.name.endswith(("weight", "_proj")):
        return f"{tensor.name} holds FP8 codes ({tensor.dtype}), with no scale that a config or marker describes"
    if quantized and tensor.name.endswith(_COMPANIONS):
        return f"{tensor.name} belongs to no quantized weight"
    if "weight_" in tensor.name and (match := _SCALE.fullmatch(tensor.name)):
        weight = checkpoint.tensors.get(match[1])
        if not (weight and weight.dtype in FLOATS) or (quantized and len(weight.shape) == 2):
            return f"{tensor.name} belongs to no weight that a config or marker describes as quantized"
    return None


def _first_of_each_module(faults: dict[str, str]) -> dict[str, str]:
    """Keep each module's first fault. An unreadable weight also orphans its scales, which needs no second message."""
    first: dict[str, tuple[str, str]] = {}
    for name, fault in faults.items():
        first.setdefault(name.rpartition(".")[0], (name, fault))
    return dict(first.values())
