"""A plan fixes every byte's place in the output. A dry run, parallel writes, resume and Ray are all uses of it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import msgspec

from fp8q._activations import ActivationScale
from fp8q._checkpoint import inventory, json_text
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Shard
from fp8q._folds import Fold
from fp8q._formats.format import Format
from fp8q._kernels.config import KernelConfig
from fp8q._planning.model.names import fused_name
from fp8q._schemes import NO_SEARCH
from fp8q._weights import Weight


class Method(msgspec.Struct, frozen=True, cache_hash=True):
    """How a step makes its target's values."""

    name: ClassVar[str]  # in the manifest


class Copy(Method, frozen=True):
    """The source's bytes, unchanged."""

    name = "copy"


class Smooth(Method, frozen=True):
    """The source's values, times the powers of two that smoothing chose. Calibration replaces `Copy` with this."""

    name = "smooth"


class Cast(Method, frozen=True):
    """A plain source's values, in another float type."""

    name = "cast"


class Decode(Method, frozen=True):
    """A quantized source's values, as floats."""

    name = "decode"


class Round(Method, frozen=True):
    """The nearest code to each of the source's values."""

    name = "round"
    config: KernelConfig


class Repack(Method, frozen=True):
    """A quantized source's own codes and scales, laid out as the target's format stores them. No value changes."""

    name = "repack"


class Gptq(Method, frozen=True):
    """The codes and scales that calibration chose. Calibration replaces `Round` with this in the steps that it does."""

    name = "gptq"


class Step(msgspec.Struct, frozen=True, gc=False):
    """What becomes of one weight."""

    source: Weight
    target: Weight
    method: Method
    reason: str | None = None  # why it is kept, or why its scheme is not the one asked for
    joined: str | None = None  # as in `Decision`
    scales: tuple[ActivationScale, ...] = ()  # for activations; they are stored in the target's file
    template: int | None = None  # the steps of a plan that share it differ only in names and places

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
