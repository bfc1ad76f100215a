"""What a plan's config has to tell loaders: which modules are quantized and which are not, under every name."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.config import Config
from fp8q._dtypes import BF16
from fp8q._formats.format import Layout
from fp8q._formats.model_types import LoaderRules, is_known, loader_rules, suffixes
from fp8q._planning.engines.builds import Build, engine_names, expert_names
from fp8q._planning.engines.tables import unwrapped
from fp8q._planning.model.decisions import Decision, leading_scheme
from fp8q._planning.model.selection import HEAD, TOWER
from fp8q._schemes import Scheme
from fp8q._weights import Quantized, Weight, module_name

_USUAL_HEAD = "lm_head"
# sentence-transformers calls `forward` itself, and this file marks its models.
_SENTENCE_MODULES = "modules.json"
_GENERATES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def describe_layout(
    decisions: list[Decision], targets: list[Weight], source: Checkpoint, builds: list[Build], pow2: bool
) -> Layout:
    loader = loader_rules(source.config)
    coded: dict[Scheme, list[str]] = {scheme: [] for scheme in [leading_scheme(decisions)] if scheme}
    for decision, target in zip(decisions, targets, strict=True):
        if isinstance(target, Quantized) and decision.scheme:
            modules = coded.setdefault(decision.scheme, [])
            modules += [module.name for module in target.modules]
            modules.append(decision.set_name)  # engines ask about a fused set, or a layer's experts, under one name
    aliases = _aliases(decisions, builds)
    quantized = {
        scheme: list(dict.fromkeys([*_all_names(modules, loader), *aliases.quantized[scheme]]))
        for scheme, modules in coded.items()
    }
    heads = _all_names((module_name(d.weight.name) for d in decisions if d.scheme and d.keep is HEAD), loader)
    kept = _all_names((name for d in decisions if d.scheme is None for name in _kept_modules(d, loader)), loader)
    taken = set().union(*quantized.values())
    dense = [name for name in dict.fromkeys([*_unseen(loader, heads), *kept, *aliases.dense]) if name not in taken]
    taken.update(dense)
    exact = [name for name in dict.fromkeys(aliases.towers) if name not in taken]
    loads_packed = _loads_packed(decisions, source.config, loader)
    return Layout(quantized, dense, exact, heads, pow2, bypasses_forward(source), loads_packed)


class _Aliases(NamedTuple):
    """The names that serving engines have for a plan's modules."""

    quantized: dict[Scheme, list[str]]
    dense: list[str]
    # Dense too. A pattern for a tower's `qkv_proj` might match a name in the language model that the tables lack.
    towers: list[str]


def _aliases(decisions: list[Decision], builds: list[Build]) -> _Aliases:
    aliases = _Aliases(defaultdict(list), [], [])
    for decision, names in engine_names(decisions, builds):
        if decision.scheme:
            aliases.quantized[decision.scheme] += names
        else:
            (aliases.towers if decision.keep is TOWER else aliases.dense).extend(names)
    # A dense module's name must not be a quantized one's under another wrapper.
    taken = {unwrapped(name) for names in aliases.quantized.values() for name in names}
    return aliases._replace(dense=[name for name in aliases.dense if unwrapped(name) not in taken])


def bypasses_forward(source: Checkpoint) -> bool:
    """Whether the model's layers may run before its own forward pass, or without it.

    generate() runs an encoder first, and embedding libraries skip the forward pass's hooks.
    """
    config = source.config
    only_encodes = config.architecture is not None and not any(word in config.architecture for word in _GENERATES)
    return config.is_encoder_decoder or only_encodes or _SENTENCE_MODULES in source.folder.sizes


def _loads_packed(decisions: list[Decision], config: Config, loader: LoaderRules) -> bool:
    """Whether transformers can leave 4-bit weights packed until the first forward pass, which decodes FP4 to bf16."""
    has_tower = any(decision.scheme and decision.keep is TOWER for decision in decisions)  # many need their weights
    return config.dtype == BF16 and is_known(config) and not (loader.needs_weights or has_tower)


def _all_names(modules: Iterable[str], loader: LoaderRules) -> list[str]:
    on_disk = dict.fromkeys(modules)
    return list(dict.fromkeys(chain.from_iterable(map(loader.names, on_disk))) if loader.renamed else on_disk)


def _unseen(loader: LoaderRules, quantized_heads: list[str]) -> Iterator[str]:
    present = {suffix for head in quantized_heads for suffix in suffixes(head)}
    return (name for name in (_USUAL_HEAD, *loader.unseen) if name not in present)


def _kept_modules(decision: Decision, loader: LoaderRules) -> Iterator[str]:
    weight = decision.weight
    if decision.stack:
        yield from expert_names(decision.set_name)
    elif len(weight.shape) == 2 and weight.name.endswith(".weight"):
        yield from filter(None, (decision.experts, module_name(weight.name)))
    elif len(weight.shape) == 2 and len(loader.names(weight.name)) > 1:
        yield weight.name  # a bare parameter on disk can be a linear's weight in memory
