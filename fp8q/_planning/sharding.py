"""From steps to a plan: where each tensor lies in the output's shards."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from fp8q._checkpoint import inventory, side_files
from fp8q._checkpoint.header import Shard, Tensor, lay_out
from fp8q._errors import CheckpointError
from fp8q._formats.format import Format
from fp8q._formats.reading import Model
from fp8q._formats.registry import HEADER_KEYS
from fp8q._planning.output_limits import check_limits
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
    check_limits(plan)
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
