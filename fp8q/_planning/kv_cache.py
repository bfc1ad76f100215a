"""The scales that a plan stores for an FP8 KV cache, and the models and engines that cannot use them."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest

from msgspec import structs

from fp8q._activations import ActivationScale, key_weights
from fp8q._checkpoint.config import Config
from fp8q._errors import UsageError
from fp8q._formats.format import Format
from fp8q._formats.registry import FORMATS
from fp8q._planning.engines.builds import Build
from fp8q._planning.model import selection
from fp8q._planning.model.decisions import Decision, model_dtype
from fp8q._planning.model.names import layer_number
from fp8q._planning.plan import Step

_LEAVE_OUT = "Leave --kv-cache out. An engine can still keep an FP8 cache without stored scales, and then uses 1.0"


def cached_attentions(decisions: list[Decision], config: Config) -> dict[str, str]:
    """For each attention module whose keys and values an engine caches as it reads text, the weight of its keys."""
    others = (selection.TOWER, selection.MTP, selection.OUTSIDE)
    found = key_weights(decision.weight.name for decision in decisions if decision.keep not in others)
    linear = config.linear_attention_layers  # these keep a state in place of keys and values
    return {
        attention: weight
        for attention, weight in found.items()
        if "cross_att" not in attention and layer_number(weight) not in linear
    }


def check_cache_scales(decisions: list[Decision], config: Config, format: Format, builds: list[Build]) -> None:
    """Refuse KV cache scales that the format has no place for, or that engines would drop or misread."""
    if not format.turns_on_fp8_cache:
        homes = " or ".join(name for name, other in FORMATS.items() if other.turns_on_fp8_cache)
        raise UsageError(
            f"The format {format.name} has no place for the scales of --kv-cache. "
            f"Use --format {homes}, with a scheme that it holds and a source that has a config.json."
        )
    if reason := next(_reasons_to_refuse(decisions, config, builds), None):
        raise UsageError(f"--kv-cache does not work for this model: {reason}. {_LEAVE_OUT}.")


def add_cache_scales(
    steps: list[Step],
    decisions: list[Decision],
    format: Format,
    config: Config,
    carried: Mapping[str, tuple[ActivationScale, ...]],
) -> list[Step]:
    """Store each attention module's scales beside the weight that makes its keys.

    `carried` has the source's scales, by attention module, where they are not to be measured.
    """
    scales, dtype = {}, model_dtype(decisions, config)
    for name, weight in cached_attentions(decisions, config).items():
        pairs = zip_longest(format.cache_scales(name, dtype), carried.get(name, ()))
        scales[weight] = tuple(scale.taken_from(origin) for scale, origin in pairs)
    return [
        structs.replace(step, scales=step.scales + scales[step.source.name]) if step.source.name in scales else step
        for step in steps
    ]


def _reasons_to_refuse(decisions: list[Decision], config: Config, builds: list[Build]) -> Iterator[str]:
    if any(".kv_a_proj" in decision.weight.name or ".wkv" in decision.weight.name for decision in decisions):
        yield "its attention caches a latent (MLA) in place of keys and values, and engines drop the scales for that"
    if config.number("num_kv_shared_layers"):
        yield "some of its layers read another layer's cache, and engines would apply the wrong layer's scales"
    if config.is_encoder_decoder or not cached_attentions(decisions, config):
        yield "fp8q finds no decoder-only attention with a k_proj or a qkv_proj in it"
    if builds and all(build.drops_cache_scales for build in builds):
        yield f"{' and '.join(build.engine for build in builds)} would not load the scales for this architecture"
