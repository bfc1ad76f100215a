"""What a plan's config has to tell loaders: which modules are quantized and which are not, under every name."""

from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain

from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.config import Config
from fp8q._dtypes import BF16
from fp8q._formats.format import Layout
from fp8q._formats.model_types import LoaderRules, is_known, loader_rules, suffixes
from fp8q._planning.engines.builds import Build, engine_names, expert_names
from fp8q._planning.engines.tables import unwrapped
from fp8q._planning.model.decisions import Decision, group_schemes, leading_scheme
from fp8q._planning.model.selection import HEAD, TOWER
from fp8q._schemes import Scheme
from fp8q._weights import Quantized, Weight

_USUAL_HEAD = "lm_head"
# sentence-transformers calls `forward` itself, and this file marks its models.
_SENTENCE_MODULES = "modules.json"
_GENERATES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def describe_layout(
    decisions: list[Decision], targets: list[Weight], source: Checkpoint, builds: list[Build], pow2: bool
) -> Layout:
    loader = loader_rules(source.config)
    groups, leading = group_schemes(decisions), leading_scheme(decisions)
    stacks = {target.name: target for target in targets if len(target.shape) == 3 and isinstance(target, Quantized)}
    quantized: dict[Scheme, dict[str, None]] = {}  # ordered sets of names
    aliases: list[str] = []  # the serving engines' names for the quantized modules
    for scheme in sorted(groups, key=lambda scheme: scheme != leading):
        modules = _all_names(_quantized_modules(groups[scheme], stacks), loader)
        in_engines = engine_names(groups[scheme], builds)
        quantized[scheme] = dict.fromkeys(chain(modules, in_engines))
        aliases += in_engines
    heads = list(dict.fromkeys(_all_names((d.module for d in decisions if d.keep is HEAD and d.scheme), loader)))

    kept = [decision for decision in decisions if decision.scheme is None]
    dense = _unlisted(chain(_unseen(loader, heads), _kept_names(kept, loader, builds, aliases)), *quantized.values())
    # A pattern for a tower's `qkv_proj` might match a name in the language model that the tables lack.
    towers = engine_names([decision for decision in kept if decision.keep is TOWER], builds)
    return Layout(
        quantized={scheme: list(names) for scheme, names in quantized.items()},
        dense=dense,
        exact_dense=_unlisted(towers, set(dense), *quantized.values()),
        heads=heads,
        pow2=pow2,
        bypasses_forward=bypasses_forward(source),
        loads_packed=_loads_packed(decisions, source.config, loader),
    )


def _quantized_modules(decisions: list[Decision], stacks: Mapping[str, Quantized]) -> Iterator[str]:
    for decision in decisions:
        if decision.stack:
            yield from (module.name for module in stacks[decision.weight.name].modules)
        else:
            yield decision.module
        yield decision.set_name  # engines ask about a fused set, or a layer's experts, under one name


def _kept_names(kept: list[Decision], loader: LoaderRules, builds: list[Build], aliases: list[str]) -> Iterator[str]:
    """The unquantized modules' names: on disk, in transformers and, except for towers, in the serving engines.

    An engine's name is left out if it is one of the quantized modules' `aliases` under another wrapper.
    """
    yield from _all_names((name for decision in kept for name in _kept_modules(decision, loader)), loader)
    names = engine_names([decision for decision in kept if decision.keep is not TOWER], builds)
    leaves = {name.rpartition(".")[2] for name in names}
    taken = {unwrapped(alias) for alias in aliases if alias.rpartition(".")[2] in leaves}
    yield from (name for name in names if unwrapped(name) not in taken)


def _unlisted(names: Iterable[str], *lists: Container[str]) -> list[str]:
    """The names that are in none of the lists, each once."""
    return [name for name in dict.fromkeys(names) if not any(name in listed for listed in lists)]


def bypasses_forward(source: Checkpoint) -> bool:
    """Whether the model's layers may run before its own forward pass, or without it.

    generate() runs an encoder first, and embedding libraries skip the forward pass's hooks.
    """
    config = source.config
    only_encodes = config.architecture is not None and not any(word in config.architecture for word in _GENERATES)
    return config.is_encoder_decoder or only_encodes or _SENTENCE_MODULES in source.folder.sizes


def _loads_packed(decisions: list[Decision], config: Config, loader: LoaderRules) -> bool:
    """Whether transformers can leave 4-bit weights packed until the first forward pass, which decodes FP4 to bf16."""
    has_tower = any(decision.keep is TOWER and decision.scheme for decision in decisions)  # many need their weights
    return config.dtype == BF16 and is_known(config) and not (loader.needs_weights or has_tower)


def _all_names(modules: Iterable[str], loader: LoaderRules) -> Iterable[str]:
    """Each module's name on disk and its names in memory. Some may be repeated."""
    return chain.from_iterable(map(loader.names, dict.fromkeys(modules))) if loader.renamed else modules


def _unseen(loader: LoaderRules, quantized_heads: list[str]) -> Iterator[str]:
    present = {suffix for head in quantized_heads for suffix in suffixes(head)}
    return (name for name in (_USUAL_HEAD, *loader.unseen) if name not in present)


def _kept_modules(decision: Decision, loader: LoaderRules) -> Iterator[str]:
    weight = decision.weight
    if decision.stack:
        yield from expert_names(decision.set_name)
    elif len(weight.shape) == 2 and weight.name.endswith(".weight"):
        yield from filter(None, (decision.experts, decision.module))
    elif len(weight.shape) == 2 and len(loader.names(weight.name)) > 1:
        yield weight.name  # a bare parameter on disk can be a linear's weight in memory
