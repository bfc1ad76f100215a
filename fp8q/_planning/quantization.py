"""The plan that quantizes a model: a pure function of its headers, its config and the options."""

from contextlib import suppress
from dataclasses import replace

from fp8q._engines import TRANSFORMERS
from fp8q._errors import UsageError
from fp8q._formats.format import Format
from fp8q._formats.reading import Model
from fp8q._formats.registry import MISTRAL
from fp8q._planning import advice, carried_scales, repacking
from fp8q._planning.activation_scales import add_input_scales
from fp8q._planning.assignment import assign
from fp8q._planning.choices import Choices
from fp8q._planning.engines import compatibility, tensor_parallel
from fp8q._planning.engines.builds import find_builds, join_sets
from fp8q._planning.engines.compatibility import cache_obstacles
from fp8q._planning.engines.layout import describe_layout
from fp8q._planning.format_choice import choose_format, other_formats, stays_consolidated
from fp8q._planning.kv_cache import add_cache_scales, check_cache_scales
from fp8q._planning.model.decisions import Decision, group_schemes, model_dtype, survey
from fp8q._planning.model.experts import restack, split_record
from fp8q._planning.plan import Plan
from fp8q._planning.sharding import place
from fp8q._planning.steps import make_steps
from fp8q._weights import Quantized


def plan_quantization(model: Model, choices: Choices) -> Plan:
    model.require_sound()
    config = model.checkpoint.config
    weights = restack(model.weights, config)
    decisions = survey(weights, config)
    if stays_consolidated(model, choices):
        return _plan_in(MISTRAL, decisions, model, choices)
    format = choose_format(choices, config, any(decision.routed for decision in decisions))
    try:
        return _plan_in(format, decisions, model, choices)
    except UsageError:
        for other in other_formats(format, choices):
            with suppress(UsageError):
                return _plan_in(other, survey(weights, config), model, choices)
        raise


def _plan_in(format: Format, decisions: list[Decision], model: Model, choices: Choices) -> Plan:
    """Choose the schemes, check them against the engines, make the steps, and lay those out."""
    config = model.checkpoint.config
    repacking.check_choices(model, choices, format)
    builds = find_builds(config, decisions) if format.needs_config else []
    join_sets(decisions, builds)
    notices = assign(decisions, config, choices, format, builds)
    _check_experts(decisions, format, choices)

    obstacles = compatibility.obstacles(format, decisions, config, builds)
    if choices.kv_cache:
        check_cache_scales(decisions, config, format, builds)
    carried = carried_scales.for_cache(model, decisions, format, choices, builds)
    if has_cache_scales := choices.kv_cache or bool(carried):
        obstacles = cache_obstacles(format, builds) | obstacles
    if not choices.widened:  # `mixing.py` tries mixes, and looks at their engines itself
        compatibility.require(choices.engines, obstacles)

    may_repack = not repacking.changes_to_pow2(model, choices)
    steps = list(make_steps(decisions, format, config, choices, may_repack))
    if any(scheme.static_inputs for scheme in group_schemes(decisions)):
        steps = add_input_scales(steps, model, format, model_dtype(decisions, config))
    if has_cache_scales:
        steps = add_cache_scales(steps, decisions, format, config, carried)
    repacking.check_steps(model, steps, format)
    notices += [*repacking.notices(model, steps, format), *carried_scales.notices(model, steps, format)]

    targets = [step.target for step in steps]
    layout = describe_layout(decisions, targets, model.checkpoint, builds, choices.scales == "pow2")
    declared = format.quantization_config(replace(layout, cache_scales=has_cache_scales))
    if declared:
        declared |= split_record(targets, config)
    plan = place(model, format, steps, config.rewritten(declared) if config.present else None, declared)

    quantized = [target for target in targets if isinstance(target, Quantized)]
    plan.engines = compatibility.readers(format, obstacles)
    plan.tensor_parallel = tensor_parallel.sizes(quantized, config, format)
    plan.notices += notices + advice.notices(plan, choices, decisions, builds, obstacles)
    return plan


def _check_experts(decisions: list[Decision], format: Format, choices: Choices) -> None:
    expert_schemes = {d.scheme.name for d in decisions if d.routed and d.scheme}
    if len(expert_schemes) > 1 and TRANSFORMERS in compatibility.engines_of(format) and not choices.widened:
        raise UsageError(
            f"Loaders of {format.name} decode all routed experts with one scheme, but these would get "
            f"{' and '.join(sorted(expert_schemes))}. Give them one with --rule '*.experts.*=SCHEME'."
        )
    if format.only_experts_of and any(decision.stack != bool(decision.scheme) for decision in decisions):
        raise UsageError(
            f"The format {format.name} holds every layer's experts and nothing else. None may be skipped, and "
            "their inputs must fill whole blocks. Leave out --skip, or use --format native."
        )
