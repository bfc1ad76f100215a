"""What a plan's config has to tell loaders: which modules are quantized and which are not, under every name."""

from collections.abc import Iterable, Iterator
from itertools import chain

from fp8q._checkpoint.config import Config
from fp8q._formats.format import Layout
from fp8q._formats.model_types import LoaderRules, loader_rules, suffixes
from fp8q._planning.decisions import Decision, leading_scheme
from fp8q._planning.selection import HEAD
from fp8q._schemes import Scheme
from fp8q._weights import Quantized, Weight, module_name

_USUAL_HEAD = "lm_head"
# vLLM and SGLang ask a config about these names to learn how a layer's routed experts are stored.
_FIRST_EXPERT = ("0.gate_proj", "0.up_proj", "0.down_proj")


def describe_layout(decisions: list[Decision], targets: list[Weight], config: Config, pow2: bool) -> Layout:
    loader = loader_rules(config)
    coded: dict[Scheme, list[str]] = {scheme: [] for scheme in [leading_scheme(decisions)] if scheme}
    for decision, target in zip(decisions, targets, strict=True):
        if isinstance(target, Quantized) and decision.scheme:
            modules = coded.setdefault(decision.scheme, [])
            modules += [module.name for module in target.modules]
            modules.append(decision.set_name)  # engines ask about a fused set, or a layer's experts, under one name
    quantized = {scheme: _all_names(modules, loader) for scheme, modules in coded.items()}
    heads = _all_names((module_name(d.weight.name) for d in decisions if d.scheme and d.keep is HEAD), loader)
    kept = _all_names((name for d in decisions if d.scheme is None for name in _kept_modules(d, loader)), loader)
    taken = set().union(*quantized.values())
    dense = [name for name in dict.fromkeys([*_unseen(loader, heads), *kept]) if name not in taken]
    return Layout(quantized, dense, heads, pow2, config.is_encoder_decoder)


def _all_names(modules: Iterable[str], loader: LoaderRules) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(map(loader.names, dict.fromkeys(modules)))))


def _unseen(loader: LoaderRules, quantized_heads: list[str]) -> Iterator[str]:
    present = {suffix for head in quantized_heads for suffix in suffixes(head)}
    return (name for name in (_USUAL_HEAD, *loader.unseen) if name not in present)


def _kept_modules(decision: Decision, loader: LoaderRules) -> Iterator[str]:
    weight = decision.weight
    if decision.stack:
        yield decision.set_name
        yield from (f"{decision.set_name}.{projection}" for projection in _FIRST_EXPERT)
    elif len(weight.shape) == 2 and weight.name.endswith(".weight"):
        yield from filter(None, (decision.experts, module_name(weight.name)))
    elif len(weight.shape) == 2 and len(loader.names(weight.name)) > 1:
        yield weight.name  # a bare parameter on disk can be a linear's weight in memory
