"""What a plan's config has to tell loaders: which modules are quantized and which are not, under every name."""

from collections.abc import Iterator

from fp8q._checkpoint.config import Config
from fp8q._checkpoint.weights import Quantized, module_name
from fp8q._formats.format import Layout
from fp8q._formats.model_types import Loading, ends_like, loading_of, suffixes
from fp8q._planning.decisions import Decision
from fp8q._planning.experts import expert_layer, stack_layer
from fp8q._planning.selection import HEAD
from fp8q._planning.sets import fused_name
from fp8q._schemes import Scheme

_USUAL_HEAD = "lm_head"
# vLLM and SGLang ask a config about these names to learn how a layer's routed experts are stored.
_FIRST_EXPERT = ("0.gate_proj", "0.up_proj", "0.down_proj")


def describe_layout(
    decisions: list[Decision], weights: list[Quantized], config: Config, experts: Scheme | None, pow2: bool
) -> Layout:
    loading = loading_of(config)
    quantized = {module.name: weight.encoding.scheme for weight in weights for module in weight.modules}
    names = {module: loading.names(module) for module in quantized}
    if len(set(quantized.values())) > 1:  # SGLang tries the class target before it splits a fused name
        names = {module: [*each, fused_name(module)] for module, each in names.items()}
    heads = [module_name(d.weight.name) for d in decisions if d.scheme and d.keep is HEAD]
    kept = (name for decision in decisions if decision.scheme is None for name in _kept_modules(decision, loading))
    dense = [*_unseen(loading, [name for head in heads for name in names[head]])]
    dense += (name for module in dict.fromkeys(kept) for name in loading.names(module))
    taken = {name for each in names.values() for name in each}
    return Layout(quantized, [name for name in dict.fromkeys(dense) if name not in taken], names, heads, experts, pow2)


def _unseen(loading: Loading, quantized_heads: list[str]) -> Iterator[str]:
    present = {suffix for head in quantized_heads for suffix in suffixes(head)}
    return (name for name in (_USUAL_HEAD, *loading.unseen) if name not in present)


def _kept_modules(decision: Decision, loading: Loading) -> Iterator[str]:
    weight = decision.weight
    if decision.stack:
        yield (layer := stack_layer(weight.name))
        yield from (f"{layer}.{projection}" for projection in _FIRST_EXPERT)
    elif len(weight.shape) == 2 and weight.name.endswith(".weight"):
        yield from filter(None, (expert_layer(weight.name), module_name(weight.name)))
    elif len(weight.shape) == 2:  # a bare parameter on disk can be a linear's weight in memory
        yield from loading.names(weight.name)[1:] if ends_like(weight.name, loading.converted) else ()
