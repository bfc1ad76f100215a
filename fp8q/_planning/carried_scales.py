"""The input and KV cache scales that a change of format takes from its source, so that nothing is calibrated."""

from collections.abc import Iterator
from math import prod

from fp8q._activations import ActivationScale, stored_cache_scales
from fp8q._dtypes import F32
from fp8q._formats.format import Format
from fp8q._formats.reading import Model
from fp8q._planning.choices import Choices
from fp8q._planning.engines.builds import Build
from fp8q._planning.engines.compatibility import cache_obstacles
from fp8q._planning.kv_cache import cached_attentions
from fp8q._planning.model.decisions import Decision
from fp8q._planning.plan import Step
from fp8q._text import counted

_FLAG = "--kv-cache-dtype fp8_e4m3"


def for_cache(
    model: Model, decisions: list[Decision], format: Format, choices: Choices, builds: list[Build]
) -> dict[str, tuple[ActivationScale, ...]]:
    """The source's scales for keys and values, by attention module. Empty unless the output can have them all."""
    if not (model.reader and choices.kept_schemes and format.cache_scales("attention", F32)) or choices.kv_cache:
        return {}
    if model.reader.declares_cache_scales and not model.reader.declares_fp8_cache:
        return {}
    if not cache_obstacles(format, builds).keys().isdisjoint(choices.engines):
        return {}
    attentions = cached_attentions(decisions, model.checkpoint.config)
    found = {name: stored_cache_scales(model.checkpoint.tensors, name) for name in attentions}
    auxiliary = set(model.auxiliary)
    scales = [scale.tensor for pair in found.values() for scale in pair]
    # Only compressed-tensors has a scale for each head.
    usable = [tensor for tensor in scales if tensor.name in auxiliary and prod(tensor.shape) == 1]
    return found if len(usable) == 2 * len(found) else {}


def notices(model: Model, steps: list[Step], format: Format) -> Iterator[str]:
    if not (model.format and model.reader):
        return
    scales = [scale for step in steps for scale in step.scales]
    inputs = sum(scale.of == "input" for scale in scales if scale.origin)
    cache = sum(scale.of != "input" for scale in scales if scale.origin)
    if counts := [counted(count, f"{of} scale") for count, of in ((inputs, "input"), (cache, "KV cache")) if count]:
        yield f"The output takes {' and '.join(counts)} from the source."
    if cache and not format.turns_on_fp8_cache:
        yield f"In the {format.name} format, vLLM and SGLang use the KV cache scales only if started with {_FLAG}."
    elif cache and not model.format.turns_on_fp8_cache:
        yield "Engines will now keep the KV cache in FP8 by default. For the source, they did so only on request."
    if model.reader.declares_cache_scales and all(scale.of == "input" for scale in scales):
        yield (
            "The source's config asks for a quantized KV cache, but the output's does not. To have one, quantize "
            f"with --kv-cache fp8, or start the engine with {_FLAG}."
        )
