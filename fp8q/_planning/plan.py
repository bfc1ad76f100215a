"""A plan fixes every byte's place in the output. A dry run, parallel writes, resume and Ray are all uses of it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from fp8q._activations import ActivationScale
from fp8q._checkpoint import inventory, json_text, side_files
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.folder import leaves_folder
from fp8q._checkpoint.header import Shard, Tensor, lay_out
from fp8q._errors import CheckpointError
from fp8q._folds import Fold
from fp8q._formats.format import Format
from fp8q._formats.reading import Model
from fp8q._formats.registry import HEADER_KEYS
from fp8q._kernels.config import KernelConfig
from fp8q._output.checksum import BYTES_PER_PIECE, FREE_PIECES
from fp8q._planning.model.names import fused_name
from fp8q._schemes import NO_SEARCH
from fp8q._weights import Quantized, Weight


@dataclass(frozen=True)
class Method:
    """How a step makes its target's values."""

    name: ClassVar[str]  # in the manifest


class Copy(Method):
    """The source's bytes, unchanged."""

    name = "copy"


class Smooth(Method):
    """The source's values, times the powers of two that smoothing chose. Calibration replaces `Copy` with this."""

    name = "smooth"


class Cast(Method):
    """A plain source's values, in another float type."""

    name = "cast"


class Decode(Method):
    """A quantized source's values, as floats."""

    name = "decode"


@dataclass(frozen=True)
class Round(Method):
    """The nearest code to each of the source's values."""

    name = "round"
    config: KernelConfig


class Repack(Method):
    """A quantized source's own codes and scales, laid out as the target's format stores them. No value changes."""

    name = "repack"


class Gptq(Method):
    """The codes and scales that calibration chose. Calibration replaces `Round` with this in the steps that it does."""

    name = "gptq"


class Step(NamedTuple):
    """What becomes of one weight."""

    source: Weight
    target: Weight
    method: Method
    reason: str | None = None  # why it is kept, or why its scheme is not the one asked for
    joined: str | None = None  # as in `Decision`
    scales: tuple[ActivationScale, ...] = ()  # for activations; they are stored in the target's file

    @property
    def fused_set(self) -> str:
        """Weights that share this name share a tensor-wide scale."""
        return self.joined or fused_name(self.target.name)


@dataclass
class Plan:
    source: Checkpoint
    format: Format | None  # None for dequantized weights
    steps: list[Step]
    shards: list[Shard]
    index: str | None  # its file name
    config: dict[str, Any] | None
    notices: list[str] = field(default_factory=list)
    tensor_parallel: list[int] = field(default_factory=list)
    engines: list[str] = field(default_factory=list)
    folds: list[Fold] = field(default_factory=list)  # the steps take the source with these applied
    side_documents: dict[str, dict[str, Any]] = field(default_factory=dict)  # JSON beside the config, by file name

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    @property
    def searches(self) -> bool:
        methods = (step.method for step in self.steps)
        return any(isinstance(method, Round) and method.config.search_range != NO_SEARCH for method in methods)

    @property
    def scales_to_measure(self) -> list[ActivationScale]:
        return [scale for step in self.steps for scale in step.scales if scale.origin is None]

    @cached_property
    def documents(self) -> dict[str, bytes]:
        """The index, the config and the JSON beside it, by file name."""
        documents = {name: json_text.render(document) for name, document in self.side_documents.items()}
        if self.index:
            total = sum(shard.size - len(shard.header) for shard in self.shards)
            weight_map = {tensor.name: shard.name for shard in self.shards for tensor in shard.tensors}
            documents[self.index] = json_text.render_index(total, weight_map)
        if self.config is not None:
            documents[inventory.CONFIG] = json_text.render(self.config)
        return documents

    @property
    def sizes(self) -> dict[str, int]:
        """Every file of the output but the manifest."""
        return (
            {shard.name: shard.size for shard in self.shards}
            | {name: len(content) for name, content in self.documents.items()}
            | {name: self.source.folder.sizes[name] for name in self.source.extras}
        )


def place(
    model: Model,
    format: Format | None,
    steps: list[Step],
    config: dict[str, Any] | None,
    declared: dict[str, Any] | None = None,
) -> Plan:
    """Lay the steps' targets out in shards that mirror the source's. `declared` is the output's quantization_config."""
    source, single = model.checkpoint, format is not None and format.single_file
    index = source.index or inventory.index_name(source.shards[0].name)
    renamed = {shard.name: shard.name for shard in source.shards}
    if single and len(renamed) > 1:
        renamed = dict.fromkeys(renamed, index.partition(".")[0] + ".safetensors")
    carried: dict[str, dict[str, str]] = defaultdict(dict)
    for shard in source.shards:
        carried[renamed[shard.name]] |= {k: v for k, v in shard.metadata.items() if k not in HEADER_KEYS}
    targets: dict[str, list[Weight]] = defaultdict(list)
    for step in steps:
        targets[renamed[step.source.file]].append(step.target)
        for scale in step.scales:
            targets[renamed[step.source.file]].append(scale.tensor)
    shards = [
        _lay_out(name, weights, carried[name] | (format.metadata(weights) if format else {}))
        for name, weights in targets.items()
    ]
    names = [tensor.name for shard in shards for tensor in shard.tensors]
    if len(set(names)) < len(names):
        name = Counter(names).most_common(1)[0][0]
        raise CheckpointError(
            f"{source.folder.label}: it already has a tensor {name}, so it looks partly quantized. "
            "Start from the unquantized model, or --skip that tensor's weight."
        )
    carried_scales = {scale.origin.tensor.name for step in steps for scale in step.scales if scale.origin}
    notices = replace(model, auxiliary=[name for name in model.auxiliary if name not in carried_scales]).notices
    plan = Plan(source, format, steps, shards, None if single else index, None if single else config, notices)
    _replace_side_files(plan, model, declared)
    _check_pieces(plan)
    _check_readable(plan)
    return plan


def _replace_side_files(plan: Plan, model: Model, declared: dict[str, Any] | None) -> None:
    """Leave behind the files that describe the source's quantization, and add those that describe the output's."""
    described = dict(model.reader.side_files) if model.reader else {}
    if plan.format and declared:
        described |= plan.format.side_files(declared, plan.source)
    plan.side_documents = {name: document for name, document in described.items() if document is not None}
    plan.source.leave_behind({name: side_files.OLD_QUANTIZATION for name in described if name in plan.source.extras})


def _check_pieces(plan: Plan) -> None:
    """Refuse a plan with more small checksum pieces than `verify` accepts. Each matrix of a stack is one piece."""
    pieces = 0
    for source, target, *_ in (step for step in plan.steps if len(step.source.shape) == 3):
        if isinstance(target, Quantized):
            pieces += (source.shape[0] - 1) * len(target.modules[0].tensors) if len(target.modules) == 1 else 0
        elif isinstance(source, Quantized):
            pieces += source.shape[0] - 1
    if pieces > FREE_PIECES + plan.size // (2 * BYTES_PER_PIECE):  # the other half is for large matrices' pieces
        raise CheckpointError(
            f"{plan.source.folder.label}: its stacks of tiny matrices would need {pieces:,} checksum pieces, "
            f"past the limit of {FREE_PIECES:,} small ones. Leave those stacks unquantized."
        )


def _check_readable(plan: Plan) -> None:
    """Refuse an output that a loader or `verify` would refuse, for the size of its JSON or the name of a shard."""

    def check_size(what: str, size: int, limit: int, remedy: str) -> None:
        if size > limit:
            raise CheckpointError(
                f"{plan.source.folder.label}: the output's {what} would take {size:,} bytes, past the limit of "
                f"{limit // 10**6} MB. {remedy}."
            )

    for shard in plan.shards:
        if leaves_folder(shard.name):
            raise CheckpointError(f"{shard.name}: on Windows this name leads out of its folder. Rename the file.")
        remedy = "Shorten its metadata, or save the model in more shards"
        check_size(f"header of {shard.name}", len(shard.header) - 8, json_text.MAX_HEADER_BYTES, remedy)
    if plan.config is not None:
        size = len(json_text.render(plan.config))
        check_size(inventory.CONFIG, size, json_text.MAX_CONFIG_BYTES, "Shorten the source's")
    if plan.index:
        # A tensor's line in the index is shorter than its entry in the header and its shard's name together.
        bound = sum(len(s.header) + len(s.tensors) * len(s.name) for s in plan.shards)
        if bound > json_text.MAX_INDEX_BYTES:  # rendering it would slow a dry run
            size = len(plan.documents[plan.index])
            check_size(plan.index, size, json_text.MAX_INDEX_BYTES, "Leave the experts unquantized with --skip")


def _lay_out(name: str, weights: list[Weight], metadata: dict[str, str]) -> Shard:
    """Lay out one shard. Codes go last, so that neighbouring weights' codes are one write, and their scales another."""
    front: list[Tensor] = []
    codes = []
    for weight in weights:
        if isinstance(weight, Tensor):
            front.append(weight)
            continue
        for module in weight.modules:
            first, *companions = module.tensors.values()
            codes.append(first)
            front += companions
    return lay_out(name, front + codes, metadata)
