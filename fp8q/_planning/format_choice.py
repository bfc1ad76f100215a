"""Which format an output gets, and whether that can hold what was asked for."""

from fp8q._checkpoint.config import Config
from fp8q._errors import UsageError
from fp8q._formats.format import Format
from fp8q._formats.reading import Model
from fp8q._formats.registry import COMPRESSED_TENSORS, FORMATS, FP8, GPT_OSS, MISTRAL, MODELOPT, NATIVE
from fp8q._planning.choices import Choices
from fp8q._planning.engines import compatibility
from fp8q._planning.model.experts import find_split
from fp8q._schemes import FP8_BLOCK, MXFP4


def stays_consolidated(model: Model, choices: Choices) -> bool:
    """Whether the source is in Mistral's consolidated files, and the options let the output be so too."""
    is_plain = not (choices.format or choices.rules or choices.kv_cache) and len(choices.schemes) == 1
    return is_plain and choices.scheme.name in MISTRAL.schemes and MISTRAL.suits(model.checkpoint)


def choose_format(choices: Choices, config: Config, has_experts: bool) -> Format:
    format = choices.format or _default_format(choices, config, has_experts)
    for scheme in choices.schemes:
        if scheme.name not in format.schemes and scheme not in choices.kept_schemes.values():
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


def other_formats(tried: Format, choices: Choices) -> list[Format]:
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
