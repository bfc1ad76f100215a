"""A plan fixes every byte's place in the output. A dry run, parallel writes, resume and Ray are all uses of it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fp8q._checkpoint import inventory, json_text
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Shard, Tensor, lay_out
from fp8q._checkpoint.weights import Weight
from fp8q._errors import CheckpointError
from fp8q._formats.format import Format
from fp8q._formats.registry import HEADER_KEYS
from fp8q._kernels.interface import Recipe
from fp8q._schemes import NO_SEARCH


class Step(NamedTuple):
    """What becomes of one weight."""

    source: Weight
    target: Weight
    reason: str | None = None  # why it is kept, or why its scheme is not the one asked for
    recipe: Recipe | None = None
    inputs_last: bool = True  # the stored columns are the layer's inputs
    marker: bytes = b""


@dataclass
class Plan:
    source: Checkpoint
    format: Format | None  # None for dequantized weights
    steps: list[Step]
    shards: list[Shard]
    documents: dict[str, bytes]  # the config and the index
    notices: list[str] = field(default_factory=list)
    tensor_parallel: list[int] = field(default_factory=list)
    engines: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    @property
    def searches(self) -> bool:
        return any(step.recipe and step.recipe.ladder != NO_SEARCH for step in self.steps)

    @property
    def sizes(self) -> dict[str, int]:
        """Every file of the output but the manifest."""
        return (
            {shard.name: shard.size for shard in self.shards}
            | {name: len(content) for name, content in self.documents.items()}
            | {name: self.source.folder.sizes[name] for name in self.source.extras}
        )


def place(source: Checkpoint, format: Format | None, steps: list[Step], config: dict[str, Any] | None) -> Plan:
    """Lay the steps' targets out in shards that mirror the source's, and write the index."""
    single = format is not None and format.single_file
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
    shards = [
        _lay_out(name, weights, carried[name] | (format.metadata(weights) if format else {}))
        for name, weights in targets.items()
    ]
    weight_map = {tensor.name: shard.name for shard in shards for tensor in shard.tensors}
    if len(weight_map) < sum(len(shard.tensors) for shard in shards):
        name = Counter(tensor.name for shard in shards for tensor in shard.tensors).most_common(1)[0][0]
        raise CheckpointError(
            f"{source.folder.label}: it already has a tensor {name}, so it looks partly quantized. "
            "Start from the unquantized model, or --skip that tensor's weight."
        )
    documents = {}
    if not single:
        total = sum(shard.size - len(shard.header) for shard in shards)
        documents[index] = json_text.render_index(total, weight_map)
        if config is not None:
            documents[inventory.CONFIG] = json_text.render(config)
    return Plan(source, format, steps, shards, documents, list(source.notices))


def _lay_out(name: str, weights: list[Weight], metadata: dict[str, str]) -> Shard:
    """Codes go last, so that neighbouring weights' codes are one write, and their scales another."""
    front: list[Tensor] = []
    codes = []
    for weight in weights:
        if isinstance(weight, Tensor):
            front.append(weight)
            continue
        for module in weight.modules:
            codes.append(module.codes)
            front += module.companions
    return lay_out(name, front + codes, metadata)
