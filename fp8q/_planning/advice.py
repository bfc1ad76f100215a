"""What a user should know about a plan before waiting for it."""

from collections.abc import Iterator
from math import prod

from fp8q._dtypes import BF16, F32
from fp8q._formats.model_types import is_known
from fp8q._formats.registry import COMPRESSED_TENSORS, NATIVE
from fp8q._planning import tensor_parallel
from fp8q._planning.choices import Choices
from fp8q._planning.decisions import STACKED
from fp8q._planning.engines import SGLANG, TRANSFORMERS, VLLM
from fp8q._planning.plan import Plan
from fp8q._planning.selection import FRAGILE, layer_pattern
from fp8q._schemes import NO_SEARCH, Scheme
from fp8q._text import format_size, listed
from fp8q._weights import Quantized


def notices(plan: Plan, choices: Choices, obstacles: dict[str, str]) -> list[str]:
    return [*_about_source(plan, choices), *_about_coverage(plan), *_about_serving(plan, obstacles)]


def _about_source(plan: Plan, choices: Choices) -> Iterator[str]:
    config = plan.source.config
    if config.present and not config.is_diffusers and not is_known(config):
        yield (
            f"Unknown architecture {config.model_type or '(no model_type)'}: the general rules chose the tensors. "
            "Read the plan with --dry-run, and check the model's answers."
        )
    if plan.format is NATIVE and choices.format is None and choices.scheme.name in COMPRESSED_TENSORS.schemes:
        bare = "the source has no config.json. If the model has one, pass the folder that holds it"
        why = "diffusers reads none of the other formats" if config.present else bare
        yield f"Writing the native format, since {why}. For ComfyUI, use --format comfyui -s fp8-tensor."
    for scheme in choices.schemes:
        if choices.scales == "search" and scheme.search_range == NO_SEARCH:
            yield f"{scheme.name} uses absmax: with one scale for a whole tensor, a search has nothing to gain."


def _about_coverage(plan: Plan) -> Iterator[str]:
    total = sum(prod(step.source.shape) for step in plan.steps)
    kept = [step for step in plan.steps if not isinstance(step.target, Quantized)]
    share = sum(prod(step.source.shape) for step in kept) / total
    if stacked := [step.target for step in kept if step.reason == STACKED]:
        yield (
            f"Warning: the stacked experts stay unquantized, {format_size(sum(stack.size for stack in stacked))} and "
            f"{sum(prod(stack.shape) for stack in stacked) / total:.0%} of the model, because no loader is known to "
            "read them quantized in this format. --format native quantizes them."
        )
    if share > 0.5:
        yield f"Warning: less than half of the weights are quantized; {share:.0%} stay unquantized. --dry-run says why."


def _about_serving(plan: Plan, obstacles: dict[str, str]) -> Iterator[str]:
    config = plan.source.config
    if not (plan.format and plan.format.needs_config):
        return
    if TRANSFORMERS in obstacles:
        yield f"Warning: transformers fails, or computes garbage, on {obstacles[TRANSFORMERS]}."
    elif fragile := dict.fromkeys(layer_pattern(s.source.name) for s in plan.steps if s.reason == FRAGILE.reason):
        yield (
            f"Warning: transformers splits, merges or shares {listed(fragile)} as it loads them, so they stay "
            "unquantized. Even so, some of its versions fail to load such a model. --format native avoids that."
        )
    yield from (f"{engine} cannot load {obstacles[engine]}." for engine in (VLLM, SGLANG) if engine in obstacles)
    if lost := [size for size in tensor_parallel.unquantized_sizes(config) if size not in plan.tensor_parallel]:
        yield f"Tensor parallelism of {', '.join(map(str, lost))} would cut through blocks. -s fp8-row fits."
    if config.is_encoder_decoder and len(_schemes_used(plan)) > 1:
        yield "With mixed schemes, transformers needs one forward pass of this model before generate() works."
    not_bf16 = plan.format is COMPRESSED_TENSORS and config.dtype not in (BF16, None)
    if not_bf16 and any(scheme.scales != F32 for scheme in _schemes_used(plan)):
        yield "transformers decodes this scheme to bf16 only, so load the model with dtype=torch.bfloat16."


def _schemes_used(plan: Plan) -> set[Scheme]:
    return {step.target.encoding.scheme for step in plan.steps if isinstance(step.target, Quantized)}
