"""The plan that quantizes a model: a pure function of its headers, its config and the options."""

from contextlib import suppress
from dataclasses import replace

from fp8q._checkpoint.config import Config
from fp8q._engines import TRANSFORMERS
from fp8q._errors import UsageError
from fp8q._formats.format import Format
from fp8q._formats.reading import Model
from fp8q._formats.registry import COMPRESSED_TENSORS, FORMATS, FP8, GPT_OSS, MISTRAL, MODELOPT, NATIVE
from fp8q._planning import advice, carried_scales, repacking
from fp8q._planning.activation_scales import add_input_scales
from fp8q._planning.assignment import assign
from fp8q._planning.choices import Choices
from fp8q._planning.engines import compatibility, tensor_parallel
from fp8q._planning.engines.builds import find_builds, join_sets
from fp8q._planning.engines.layout import describe_layout
from fp8q._planning.kv_cache import add_cache_scales, cache_obstacles, check_cache_scales
from fp8q._planning.model.decisions import Decision, survey
from fp8q._planning.model.experts import find_split, restack, split_record
from fp8q._planning.plan import Plan, place
from fp8q._planning.steps import make_steps, model_dtype
from fp8q._schemes import FP8_BLOCK, MXFP4
from fp8q._weights import Quantized


def plan_quantization(model: Model, choices: Choices) -> Plan:
    model.require_sound()
    config = model.checkpoint.config
    weights = restack(model.weights, config)
    decisions = survey(weights, config)
    if _stays_consolidated(model, choices):
        return _plan_in(MISTRAL, decisions, model, choices)
    format = _choose_format(choices, config, any(decision.routed for decision in decisions))
    try:
        return _plan_in(format, decisions, model, choices)
    except UsageError:
        for other in _other_formats(format, choices):
            with suppress(UsageError):
                return _plan_in(other, survey(weights, config), model, choices)
        raise


def _plan_in(format: Format, decisions: list[Decision], model: Model, choices: Choices) -> Plan:
    config = model.checkpoint.config
    repacking.check_choices(model, choices, format)
    builds = find_builds(config, decisions) if format.needs_config else []
    join_sets(decisions, builds)
    notices = assign(decisions, config, choices, format, builds)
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
    obstacles = compatibility.obstacles(format, decisions, config)
    if choices.kv_cache:
        check_cache_scales(decisions, config, format, builds)
    carried = carried_scales.for_cache(model, decisions, format, choices, builds)
    if has_cache_scales := choices.kv_cache or bool(carried):
        obstacles = cache_obstacles(format, builds) | obstacles
    if not choices.widened:  # `mixing.py` tries mixes, and looks at their engines itself
        compatibility.require(choices.engines, obstacles)
    steps = list(make_steps(decisions, format, config, choices, not repacking.changes_to_pow2(model, choices)))
    steps = add_input_scales(steps, model, format, model_dtype(decisions, config))
    if has_cache_scales:
        steps = add_cache_scales(steps, decisions, format, config, carried)
    repacking.check_steps(model, steps, format)
    notices += [*repacking.notices(model, steps, format), *carried_scales.notices(model, steps, format)]
    targets = [step.target for step in steps]
    quantized = [target for target in targets if isinstance(target, Quantized)]
    layout = describe_layout(decisions, targets, model.checkpoint, builds, choices.scales == "pow2")
    declared = format.quantization_config(replace(layout, cache_scales=has_cache_scales))
    if declared:
        declared |= split_record(targets, config)
    plan = place(model, format, steps, config.rewritten(declared) if config.present else None, declared)
    plan.engines = compatibility.readers(format, obstacles)
    plan.tensor_parallel = tensor_parallel.sizes(quantized, config, format)
    plan.notices += notices + advice.notices(plan, choices, decisions, builds, obstacles)
    return plan


def _stays_consolidated(model: Model, choices: Choices) -> bool:
    is_plain = not (choices.format or choices.rules or choices.kv_cache) and len(choices.schemes) == 1
    return is_plain and choices.scheme.name in MISTRAL.schemes and MISTRAL.suits(model.checkpoint)


def _choose_format(choices: Choices, config: Config, has_experts: bool) -> Format:
    format = choices.format or _default_format(choices, config, has_experts)
    for scheme in choices.schemes:
        if scheme.name not in format.schemes:
            homes = [
                name for name, other in FORMATS.items() if scheme.name in other.schemes and _suits_model(other, config)
            ]
            raise UsageError(
                f"The format {format.name} cannot hold {scheme.name}. It holds {', '.join(format.schemes)}; "
                f"{scheme.name} works with --format {' or '.join(homes)}."
            )
    if not _suits_model(format, config):
        raise UsageError(
            f"The format {format.name} is only for the model type {format.only_experts_of}. "
            f"For the scheme, use -s {choices.scheme.name} without --format."
        )
    if len(choices.schemes) > 1 and not format.mixes_schemes:
        raise UsageError(
            f"The format {format.name} has one scheme for a whole model. Use compressed-tensors or native."
        )
    if format.needs_config and not config.present:
        raise UsageError(
            f"The format {format.name} is described in config.json, and the source has none. "
            "Pass the model's folder, or use --format native or comfyui."
        )
    return format


def _suits_model(format: Format, config: Config) -> bool:
    return format.only_experts_of in ("", config.model_type)


def _other_formats(tried: Format, choices: Choices) -> list[Format]:
    """The formats to try next, where `--engine` leaves the format open and the usual one does not suit."""
    if not choices.engines or choices.format or not tried.needs_config:
        return []
    others = (format for format in FORMATS.values() if format.needs_config and format is not tried)
    able = (each for each in others if not each.only_experts_of and (each.mixes_schemes or len(choices.schemes) == 1))
    return [format for format in able if all(scheme.name in format.schemes for scheme in choices.schemes)]


def _default_format(choices: Choices, config: Config, has_experts: bool) -> Format:
    if not config.present or config.is_diffusers or choices.scheme.name not in COMPRESSED_TENSORS.schemes:
        return NATIVE
    if choices.engines and choices.schemes == [MXFP4] and _suits_model(GPT_OSS, config) and not choices.kv_cache:
        return GPT_OSS
    if compatibility.prefers_modelopt(choices.engines, choices.schemes):
        return MODELOPT
    as_linears = (split := find_split(config)) and split.as_linears
    suits_fp8 = choices.schemes == [FP8_BLOCK] and not choices.kv_cache
    return FP8 if has_experts and not as_linears and suits_fp8 else COMPRESSED_TENSORS
