"""What a set of weights gets when the format, or an engine that must load it, cannot take its scheme."""

from collections.abc import Collection
from typing import NamedTuple

from fp8q._checkpoint.config import Config
from fp8q._engines import TRANSFORMERS
from fp8q._formats.format import Format
from fp8q._formats.registry import COMPRESSED_TENSORS
from fp8q._planning.engines import compatibility
from fp8q._planning.engines.builds import Build
from fp8q._planning.engines.support import SWEPT
from fp8q._planning.model.decisions import Decision
from fp8q._planning.model.experts import find_split, projection_names
from fp8q._schemes import Scheme
from fp8q._weights import Quantized

STACKED = "stacked experts, which this format's loaders do not read"


class Fallback(NamedTuple):
    scheme: Scheme | None  # None leaves the set unquantized
    reason: str
    built_in: bool = False  # like a built-in rule, it would apply whatever the scheme


class Fallbacks:
    def __init__(self, config: Config, format: Format, builds: list[Build], required: Collection[str]) -> None:
        """`required` are the engines that `--engine` names."""
        self._format, self._split, self._required = format, find_split(config), required
        self._dense_builds = [build for build in builds if build.rules.dense and build.engine in (required or SWEPT)]
        # A format that only one engine reads is of no use unless that engine loads it.
        readers = compatibility.engines_of(format)
        heeded = readers if len(readers) == 1 else required
        limits = compatibility.limits(format, config, builds)
        self._limits = [(engine, limit) for engine, limit in limits if engine in heeded and not limit.remedy]

    def find(self, members: list[Decision], scheme: Scheme) -> Fallback | None:
        """The fallback for a fused set, or for a layer's routed experts. None if the scheme suits it."""
        if self._format.only_experts_of and not members[0].stack:
            return Fallback(None, f"the {self._format.name} format holds only experts", built_in=True)
        fallback = self._for_dense_build(members) or self._for_shapes(members, scheme)
        if fallback and fallback.scheme is None:
            return fallback
        return self._for_limits(members, fallback.scheme if fallback and fallback.scheme else scheme) or fallback

    def _for_dense_build(self, members: list[Decision]) -> Fallback | None:
        """Without `--engine`, a linear stays unquantized only if no serving engine could otherwise load the model."""
        needed = 1 if self._required else len(SWEPT)
        if len(self._dense_builds) < needed or members[0].routed:
            return None
        dense_in = [build.engine for build in self._dense_builds if any(map(build.builds_dense, members))]
        if len(dense_in) < needed or (not self._required and any(member.rule for member in members)):
            return None
        return Fallback(None, f"they have no scales in {' or '.join(dense_in)}", built_in=True)

    def _for_shapes(self, members: list[Decision], scheme: Scheme) -> Fallback | None:
        format = self._format
        block_rows, block_cols = format.multiples(scheme)
        for member in members:
            outputs, inputs = member.sides
            if member.stack and not (format.holds_stacks or format.only_experts_of):
                if not (slices := self._slices(member)):
                    return Fallback(None, STACKED)
                outputs //= slices
            if (outputs % block_rows and not self._keeps_short_blocks(member, scheme)) or inputs % block_cols:
                reason = f"{scheme.name} in {format.name} needs whole {block_rows}×{block_cols} blocks"
                return Fallback(format.fallback, reason)
        return None

    def _keeps_short_blocks(self, member: Decision, scheme: Scheme) -> bool:
        """DeepSeek's releases end a weight with half a row of blocks. Engines that load them take that here too."""
        weight = member.weight
        has_them = isinstance(weight, Quantized) and not member.stack and weight.encoding.scheme == scheme
        return has_them and self._format is COMPRESSED_TENSORS

    def _slices(self, stack: Decision) -> int:
        """How many modules each expert of a stack becomes, or 0 if this format's loaders cannot read it split."""
        if not (self._split and stack.form and self._format.needs_config):
            return 0
        # An output that only vLLM and SGLang load is written for them alone, or from a source that is such already.
        was_split = isinstance(stack.weight, Quantized) and stack.weight.projections
        only_engines_read = TRANSFORMERS not in compatibility.engines_of(self._format)
        for_engines = (self._required or was_split or only_engines_read) and set(self._required) <= set(SWEPT)
        if for_engines or self._format.name in self._split.transformers_reads:
            return len(projection_names(stack.weight.name, stack.form))
        return 0

    def _for_limits(self, members: list[Decision], scheme: Scheme) -> Fallback | None:
        for engine, limit in self._limits:
            if compatibility.breaks(limit, [members], scheme.name):
                other = self._format.fallback
                usable = other and not compatibility.breaks(limit, [members], other.name)
                return Fallback(other if usable else None, f"{engine} cannot load {limit.what}")
        return None
