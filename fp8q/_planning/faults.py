"""Faults that headers and the config show, and that make a loader fail or compute garbage."""

from collections import defaultdict
from collections.abc import Iterator

from fp8q._activations import stored_cache_scales
from fp8q._formats.model_types import loader_rules
from fp8q._formats.reading import Model
from fp8q._planning.kv_cache import cached_attentions
from fp8q._planning.model import selection
from fp8q._planning.model.decisions import Decision, group_sets, survey
from fp8q._planning.model.names import layer_pattern
from fp8q._text import listed
from fp8q._weights import module_name

_CACHE_SCALES = {"keys": "k_scale", "values": "v_scale"}


def find_faults(model: Model, decisions: list[Decision] | None = None) -> list[str]:
    """A sentence for each fault. `decisions` is the model's survey, for a caller that already has it."""
    faults = list(model.faults.values())
    if not (model.format and model.reader and model.format.needs_config):
        return faults
    decisions = decisions or survey(model.weights, model.checkpoint.config)
    modules = [module.name for module in model.modules]
    return [
        *faults,
        *model.reader.config_faults(modules),
        *_missing_input_scales(model),
        *_missing_cache_scales(model, decisions),
        *_not_linear(decisions),
        *_unlisted(model, decisions),
        *_divided_sets(decisions),
    ]


def _missing_input_scales(model: Model) -> Iterator[str]:
    assert model.reader
    missing = []
    for module in model.modules:
        names = model.reader.input_scale_names(module.name)
        # Tools have no common name for the input scales of stacked experts.
        if names and len(module.codes.shape) == 2 and model.checkpoint.tensors.keys().isdisjoint(names):
            missing.append(names[0])
    if missing:
        yield f"config.json asks for stored activation scales, but the checkpoint lacks {listed(missing)}"


def _missing_cache_scales(model: Model, decisions: list[Decision]) -> Iterator[str]:
    """Faults for missing KV cache scales. Not all attention has a cache, so modules are compared across layers."""
    if not (model.reader and model.reader.declares_cache_scales):
        return
    tensors = model.checkpoint.tensors
    attentions = cached_attentions(decisions, model.checkpoint.config)
    stored = {attention: {scale.of for scale in stored_cache_scales(tensors, attention)} for attention in attentions}
    cached = {layer_pattern(attention) for attention, present in stored.items() if present}
    if not (cached or model.reader.needs_cache_scales):
        return
    missing = [
        f"{attention}.{leaf}"
        for attention in attentions
        for of, leaf in _CACHE_SCALES.items()
        if of not in stored[attention] and (not cached or layer_pattern(attention) in cached)
    ]
    if missing:
        yield f"config.json has a kv_cache_scheme, but the checkpoint lacks {listed(missing)}"


def _not_linear(decisions: list[Decision]) -> Iterator[str]:
    for decision in decisions:
        if decision.scheme and decision.keep is selection.CONV1D:
            yield f"{decision.weight.name} is quantized, but it is a Conv1D: loaders drop its scale"


def _unlisted(model: Model, decisions: list[Decision]) -> Iterator[str]:
    assert model.format and model.reader
    linears: list[selection.Keep | None] = [None, selection.TOWER, selection.SMALL]
    if model.format.converts_head:
        linears += [selection.HEAD, selection.TIED]
    # Experts are not linears in transformers, so a tool that quantized none of them does not list them.
    has_quantized_experts = any(decision.scheme and decision.routed for decision in decisions)
    dense = [d for d in decisions if not d.scheme and not d.stack and d.keep in linears]
    dense = [d for d in dense if has_quantized_experts or not d.routed]
    complaints = {module_name(d.weight.name): f"{d.weight.name} is a dense linear" for d in dense}
    if model.format.converts_head and _has_tied_head(model):
        complaints["lm_head"] = "lm_head is tied and so has no scale"
    for module in model.reader.unlisted(complaints):
        yield f"{complaints[module]}, but the ignore list in config.json lacks it"


def _has_tied_head(model: Model) -> bool:
    """Whether the model has an `lm_head` that no tensor stands for."""
    config = model.checkpoint.config
    causal = "ForCausalLM" in str(config.document.get("architectures"))
    stored = any("lm_head" in name or "embed_out" in name for name in model.checkpoint.tensors)
    return causal and config.ties_head and not (stored or loader_rules(config).unseen)


def _divided_sets(decisions: list[Decision]) -> Iterator[str]:
    for members in group_sets(decisions):
        by_scheme = defaultdict(list)
        for member in members:
            by_scheme[member.scheme.name if member.scheme else "dense"].append(member.weight.name)
        if len(by_scheme) > 1:
            parts = "; ".join(f"{listed(names, 2)}: {scheme}" for scheme, names in by_scheme.items())
            yield f"the fused set {members[0].set_name} is partly quantized, or in more than one scheme ({parts})"
