"""Which engines read a quantized model, and what stands in the way of the others."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from fp8q._checkpoint.config import Config
from fp8q._dtypes import E4M3
from fp8q._engines import ENGINES, TENSORRT, TRANSFORMERS
from fp8q._errors import UsageError
from fp8q._formats.format import Format
from fp8q._formats.model_types import ends_like, has_model_type, loader_rules
from fp8q._formats.registry import COMPRESSED_TENSORS, FP8, MISTRAL
from fp8q._planning.engines.builds import Build, find_builds
from fp8q._planning.engines.support import LIMITS, NAMINGS, SUPPORT, SWEPT, TENSORRT_ARCHITECTURES, Limit, Naming
from fp8q._planning.engines.tables import engine_table
from fp8q._planning.model import selection
from fp8q._planning.model.decisions import Decision, group_schemes, group_sets, leading_scheme
from fp8q._planning.model.experts import find_split
from fp8q._planning.model.families import BROKEN_IN_COMPRESSED_TENSORS
from fp8q._planning.model.names import listed_patterns
from fp8q._schemes import Scheme
from fp8q._text import listed
from fp8q._weights import module_name

_USE_FP8_ROW = "Use -s fp8-row in compressed-tensors"
# No loader has a place for these modules' scales. Others that are not known to be linears may well be.
_NEVER_LINEAR = (selection.TABLE, selection.ROUTER, selection.TIED, selection.CONV1D, selection.OWN_CLASS)


class Obstacle(NamedTuple):
    what: str  # ends the sentence "vLLM cannot load ..."
    remedy: str = ""
    certain: bool = True  # False where fp8q only lacks evidence that it would load

    def sentence(self, *engines: str) -> str:
        unknown = "is not known to load" if len(engines) == 1 else "are not known to load"
        sentence = f"{' and '.join(engines)} {'cannot load' if self.certain else unknown} {self.what}."
        return f"{sentence} {self.remedy}." if self.remedy else sentence


ENGINES_ONLY = Obstacle(
    "this architecture's quantized experts", "In Python, read them with fp8q.load(), or run `fp8q dequantize`"
)

Found = Iterator[tuple[str, Obstacle]]


def readers(format: Format, obstacles: dict[str, Obstacle]) -> list[str]:
    """The engines that load a model in this format, given its `obstacles`."""
    if not engines_of(format):
        return [format.sole_reader] if format.sole_reader else []
    return [engine for engine in ENGINES if engine not in obstacles]


def require(required: Iterable[str], obstacles: dict[str, Obstacle]) -> None:
    """Refuse a plan that an engine named by --engine would not load."""
    for engine in required:
        if obstacle := obstacles.get(engine):
            raise UsageError(f"--engine {engine.lower()}: {obstacle.sentence(engine)}")


def engines_of(format: Format) -> list[str]:
    """The engines that read any scheme in this format."""
    return [engine for engine in ENGINES if any(r.format == format.name and engine in r.linears for r in SUPPORT)]


def prefers_modelopt(required: Collection[str], schemes: Iterable[Scheme]) -> bool:
    """TensorRT-LLM's own format for stored input scales is ModelOpt's, and it reads only some in any other."""
    return TENSORRT in required and TRANSFORMERS not in required and all(scheme.static_inputs for scheme in schemes)


def obstacles(
    format: Format, decisions: list[Decision], config: Config, builds: list[Build] | None = None
) -> dict[str, Obstacle]:
    """For each engine that would not load these weights, the first reason why. A caller may pass their `builds`."""
    if format is MISTRAL:
        obstacle = Obstacle("Mistral's consolidated files", "Quantize the model's model*.safetensors files instead")
        return {engine: obstacle for engine in ENGINES if engine != MISTRAL.sole_reader}
    kinds = _one_of_each_kind(decisions)
    found = [*_of_format(format), *_of_names(kinds)]
    if builds is None:
        builds = find_builds(config, kinds) if format.needs_config else []
    if format.needs_config:
        found += [*_of_architecture(config, builds), *_of_other_modules(kinds), *_of_stacks(format, kinds, config)]
    found += [*_of_schemes(format, kinds, config), *_of_limits(format, kinds, config, builds)]
    for build in builds:
        found += [(build.engine, obstacle) for obstacle in _of_build(build, kinds)]
    if format.needs_config:
        found += [(TRANSFORMERS, obstacle) for obstacle in _of_transformers(format, kinds, config)]
    first: dict[str, Obstacle] = {}
    for engine, obstacle in found:
        first.setdefault(engine, obstacle)
    return first


def cache_obstacles(format: Format, builds: list[Build]) -> dict[str, Obstacle]:
    """The engines that do not take the KV cache scales of this architecture, or in this format."""
    remedy = "Leave --kv-cache out"
    dropping = (build.engine for build in builds if build.drops_cache_scales)
    found = dict.fromkeys(dropping, Obstacle("this architecture's KV cache scales", remedy))
    if format is COMPRESSED_TENSORS:
        found[TENSORRT] = Obstacle(f"KV cache scales in {format.name}", remedy, certain=False)
    return found


def limits(format: Format, config: Config, builds: list[Build]) -> Iterator[tuple[str, Limit]]:
    """The limits that bear on this model in this format, each with its engine."""
    traits = {build.engine: build.rules.traits for build in builds}
    for limit in LIMITS:
        in_format = not limit.formats or format.name in limit.formats
        of_type = not limit.model_types or not config.model_types.isdisjoint(limit.model_types)
        of_class = not limit.architectures or config.architecture in limit.architectures
        if not (in_format and of_type and of_class):
            continue
        for engine in limit.engines:
            own = traits.get(engine, [])
            if (not limit.trait or limit.trait in own) and limit.unless_trait not in own:
                yield engine, limit


def breaks(limit: Limit, sets: list[list[Decision]], scheme: str) -> bool:
    """Whether the limit rules out this scheme for any of these: fused sets, or layers' routed experts."""
    if limit.schemes and scheme not in limit.schemes:
        return False
    if limit.routed:
        sets = [members for members in sets if members[0].routed]
    if limit.sides:
        linears = (members for members in sets if not members[0].routed)
        return any(limit.sides(sum(each.sides[0] for each in members), members[0].sides[1]) for members in linears)
    if limit.within:
        return any(part in members[0].weight.name for members in sets for part in limit.within)
    if endings := tuple(f".{module}.weight" for module in limit.modules):
        return any(f".{member.weight.name}".endswith(endings) for members in sets for member in members)
    return bool(sets)


def namings(decisions: list[Decision]) -> Iterator[Naming]:
    any_pattern = re.compile("|".join(pattern for naming in NAMINGS for pattern in naming.patterns))
    names = list(filter(any_pattern.match, [decision.weight.name for decision in decisions if not decision.routed]))
    for naming in NAMINGS:
        if all(any(re.match(pattern, name) for name in names) for pattern in naming.patterns):
            yield naming


def _one_of_each_kind(decisions: list[Decision]) -> list[Decision]:
    """The decisions, with one routed expert standing for all those in its layer that have the same scheme."""
    kind = attrgetter("experts", "scheme", "keep")
    runs = groupby((decision for decision in decisions if decision.routed), kind)
    firsts = [next(run) for _, run in runs]  # neighbours are mostly alike, and are quicker to compare than to hash
    experts = {kind(decision): decision for decision in reversed(firsts)}
    return [*(decision for decision in decisions if not decision.routed), *reversed(experts.values())]


def _each(engines: Iterable[str], obstacle: Obstacle) -> Found:
    return ((engine, obstacle) for engine in engines)


def _of_format(format: Format) -> Found:
    for engine in set(ENGINES) - set(engines_of(format)):
        usual = next(row for row in SUPPORT if engine in row.linears)
        remedy = f"Use -s {usual.scheme} with --format {usual.format}"
        yield engine, Obstacle(f"the {format.name} format", remedy)


def _of_names(decisions: list[Decision]) -> Found:
    for naming in namings(decisions):
        yield from _each(naming.engines, Obstacle(naming.what, naming.remedy))


def _of_architecture(config: Config, builds: list[Build]) -> Found:
    architecture = config.architecture or "a model whose config.json lists no architectures"
    lacking = [engine for engine in SWEPT if all(build.engine != engine for build in builds)]
    if config.architecture not in TENSORRT_ARCHITECTURES:
        yield TENSORRT, Obstacle(architecture, certain=False)
    versions = " and ".join(f"{engine} {engine_table(engine).version}" for engine in lacking)
    yield from _each(lacking, Obstacle(architecture, f"fp8q goes by the list of models in {versions}", certain=False))
    if not (has_model_type(config) or "auto_map" in config.document):
        yield TRANSFORMERS, Obstacle(f"the model type {config.model_type or '(none)'}", certain=False)


def _of_other_modules(decisions: list[Decision]) -> Found:
    """Loaders quantize only linears. They drop any other module's scale, or read its codes as if they were values."""
    for decision in decisions:
        if decision.scheme and (keep := decision.keep) and not keep.linear:
            certain = keep in _NEVER_LINEAR
            if certain or decision.rule:
                what = f"a quantized {decision.weight.name} ({keep.reason})"
                yield from _each(ENGINES, Obstacle(what, "Leave it unquantized", certain))


def _of_stacks(format: Format, decisions: list[Decision], config: Config) -> Found:
    if (split := find_split(config)) is None:
        return
    any_quantized = any(decision.routed and decision.scheme for decision in decisions)
    kept = [d for d in decisions if d.stack and d.scheme is None and d.keep is not selection.MTP]
    # transformers drops a stack's scales, and leaves the experts random where it does not know their split names.
    if any_quantized and format.name not in split.transformers_reads:
        yield TRANSFORMERS, ENGINES_ONLY
    if any_quantized and kept:
        what = "this architecture with some layers' experts quantized and others not"
        yield from _each(split.all_or_none_in, Obstacle(what, "Quantize them in every layer"))
    # The engines take an unquantized stack to be oriented as in the family's own releases.
    if any(stack.form and stack.inputs_first != split.forms[0].inputs_first for stack in kept):
        what = "unquantized experts that were saved transposed"
        yield from _each(SWEPT, Obstacle(what, "Quantize them in every layer, with --engine"))


def _of_schemes(format: Format, decisions: list[Decision], config: Config) -> Found:
    uses = {(decision.scheme.name, decision.routed) for decision in decisions if decision.scheme}
    rows = {row.scheme: row for row in SUPPORT if row.format == format.name}
    split = find_split(config)
    for scheme, routed in sorted(uses):
        row = rows.get(scheme)
        able = set(row.linears if row else ())
        yield from _each(set(ENGINES) - able, Obstacle(f"{scheme} in {format.name}", _USE_FP8_ROW))
        if row and routed:
            able = {*row.experts, *([TRANSFORMERS] if split and split.as_linears else [])}
            for engine in set(ENGINES) - able:
                yield engine, Obstacle(f"routed experts as {scheme} in {format.name}", _for_experts(engine, scheme))


def _for_experts(engine: str, scheme: str) -> str:
    """A choice in which this engine reads routed experts: the same scheme in another format, if there is one."""
    able = [row for row in SUPPORT if engine in row.experts]
    row = next((row for row in able if row.scheme == scheme), able[0])
    return f"Use -s {row.scheme} with --format {row.format}"


def _of_limits(format: Format, decisions: list[Decision], config: Config, builds: list[Build]) -> Found:
    by_scheme = defaultdict(list)
    for members in group_sets(decisions):
        if scheme := members[0].scheme:
            by_scheme[scheme.name].append(members)
    is_mixed = len(by_scheme) > 1
    for engine, limit in limits(format, config, builds):
        if (is_mixed or not limit.mixed) and any(breaks(limit, sets, name) for name, sets in by_scheme.items()):
            yield engine, Obstacle(limit.what, limit.remedy or _add_engine(engine))


def _of_build(build: Build, decisions: list[Decision]) -> Iterator[Obstacle]:
    if build.rules.dense and (dense := [d for d in decisions if d.scheme and build.builds_dense(d)]):
        yield Obstacle(f"scales for {_patterns(dense)}, which it builds unquantized", _add_engine(build.engine))
    leading = leading_scheme(decisions)
    others = [decision for decision in decisions if decision.scheme != leading and decision.is_matrix]
    if leading and (unnamed := [d for d in others if d.keep is not selection.MTP and build.builds_unnamed(d)]):
        remedy = f"Give it {leading.name} too, with a --rule"
        yield Obstacle(f"{_patterns(unnamed)} in anything but the model's main scheme", remedy)
    schemes = {decision.module: decision.scheme for decision in others}
    for name, members in build.sets:
        if not schemes.keys().isdisjoint(members) and len({schemes.get(member, leading) for member in members}) > 1:
            yield Obstacle(f"the fused set {name} in more than one scheme")


def _of_transformers(format: Format, decisions: list[Decision], config: Config) -> Iterator[Obstacle]:
    loader, split = loader_rules(config), find_split(config)
    if format is FP8:
        modules = {decision.module for decision in decisions if decision.scheme and loader.not_fp8}
        if unconverted := sorted({name.rpartition(".")[2] for name in modules if ends_like(name, loader.not_fp8)}):
            remedy = f"Use --format {COMPRESSED_TENSORS.name}, or --skip them"
            yield Obstacle(f"{listed(unconverted)} in the fp8 format on a GPU", remedy)
        return
    if config.model_type in BROKEN_IN_COMPRESSED_TENSORS:
        yield Obstacle(f"this architecture in {format.name}", "Use --format native, and fp8q.load()")
    schemes = group_schemes(decisions)
    # Only a model with one scheme can be decoded as it loads.
    if loader.needs_weights and len(schemes) > 1 and any(scheme.codes.bits == 4 for scheme in schemes):
        yield Obstacle("this architecture with 4-bit weights in a mix of schemes", "Use one scheme", certain=False)
    if len({decision.scheme.name for decision in decisions if decision.routed and decision.scheme}) > 1:
        yield Obstacle("routed experts in more than one scheme", "Give them one")
    dense = [decision for decision in decisions if decision.scheme is None and decision.keep is not selection.MTP]
    if split and split.as_linears and any(decision.stack for decision in dense):
        yield Obstacle(f"this architecture's experts unquantized in {format.name}", "Quantize them all")
    # It passes every weight that it splits or merges through one scheme's decoder, and only FP8's lets a dense one by.
    if loader.converted and (scheme := leading_scheme(decisions)) and scheme.codes != E4M3:
        for name in (decision.weight.name for decision in dense):
            if ends_like(module_name(name), loader.converted):
                yield Obstacle(f"an unquantized {name} beside {scheme.name} weights", _USE_FP8_ROW)


def _add_engine(engine: str) -> str:
    return f"Add --engine {engine.lower()}"


def _patterns(decisions: list[Decision]) -> str:
    return listed_patterns(decision.module for decision in decisions)
