"""From steps to a plan: where each tensor lies in the output's shards, and the limits on what those may hold."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from fp8q._checkpoint import inventory, json_text, side_files
from fp8q._checkpoint.folder import leaves_folder
from fp8q._checkpoint.header import Shard, Tensor, lay_out
from fp8q._errors import CheckpointError
from fp8q._formats.format import Format
from fp8q._formats.reading import Model
from fp8q._formats.registry import HEADER_KEYS
from fp8q._output.checksum import BYTES_PER_PIECE, FREE_PIECES
from fp8q._planning.plan import Plan, Step
from fp8q._weights import Quantized, Weight


def place(
    model: Model,
    format: Format | None,
    steps: list[Step],
    config: dict[str, Any] | None,
    declared: dict[str, Any] | None = None,
) -> Plan:
    """Lay the steps' targets out in shards that mirror the source's. `declared` is the output's quantization_config."""
    source = model.checkpoint
    single = format is not None and format.single_file
    index = source.index or inventory.index_name(source.shards[0].name)
    renamed = {shard.name: shard.name for shard in source.shards}
    if single and len(renamed) > 1:
        renamed = dict.fromkeys(renamed, index.partition(".")[0] + ".safetensors")
    metadata: dict[str, dict[str, str]] = defaultdict(dict)
    for shard in source.shards:
        metadata[renamed[shard.name]] |= {k: v for k, v in shard.metadata.items() if k not in HEADER_KEYS}
    targets: dict[str, list[Weight]] = defaultdict(list)
    for step in steps:
        in_shard = targets[renamed[step.source.file]]
        in_shard.append(step.target)
        for scale in step.scales:
            in_shard.append(scale.tensor)
    shards = [
        _lay_out(name, weights, metadata[name] | (format.metadata(weights) if format else {}))
        for name, weights in targets.items()
    ]
    names = [tensor.name for shard in shards for tensor in shard.tensors]
    if len(set(names)) < len(names):
        name = Counter(names).most_common(1)[0][0]
        raise CheckpointError(
            f"{source.folder.label}: it already has a tensor {name}, so it looks partly quantized. "
            "Start from the unquantized model, or --skip that tensor's weight."
        )
    notices = _without_carried_scales(model, steps).notices
    plan = Plan(source, format, steps, shards, None if single else index, None if single else config, notices)
    _replace_side_files(plan, model, declared)
    _check_pieces(plan)
    _check_readable(plan)
    return plan


def _without_carried_scales(model: Model, steps: list[Step]) -> Model:
    """The model with only those auxiliary tensors that the output leaves out."""
    if not model.auxiliary:
        return model
    carried = {scale.origin.tensor.name for step in steps for scale in step.scales if scale.origin}
    return replace(model, auxiliary=[name for name in model.auxiliary if name not in carried])


def _replace_side_files(plan: Plan, model: Model, declared: dict[str, Any] | None) -> None:
    """Leave behind the files that describe the source's quantization, and add those that describe the output's."""
    described = dict(model.reader.side_files) if model.reader else {}
    if plan.format and declared:
        described |= plan.format.side_files(declared, plan.source)
    plan.side_documents = {name: document for name, document in described.items() if document is not None}
    reasons = dict.fromkeys(described, side_files.OLD_QUANTIZATION)
    reasons |= dict.fromkeys(plan.side_documents, side_files.REWRITTEN)
    plan.source.leave_behind({name: reason for name, reason in reasons.items() if name in plan.source.extras})


def _check_pieces(plan: Plan) -> None:
    """Refuse a plan with more small checksum pieces than `verify` accepts. Each matrix of a stack is one piece."""
    pieces = 0
    stacks = ((step.source, step.target) for step in plan.steps if len(step.source.shape) == 3)
    for source, target in stacks:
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
    codes: list[Tensor] = []
    for weight in weights:
        if isinstance(weight, Quantized):
            for module in weight.modules:
                for role, tensor in module.tensors.items():
                    (codes if role == "codes" else front).append(tensor)
        else:
            front.append(weight)
    return lay_out(name, front + codes, metadata)
