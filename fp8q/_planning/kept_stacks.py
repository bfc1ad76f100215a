"""The warning about stacked experts that stay unquantized, with the command that would quantize them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from math import prod

from fp8q._engines import TRANSFORMERS
from fp8q._errors import Error
from fp8q._formats.reading import Model
from fp8q._formats.registry import GPT_OSS
from fp8q._planning.choices import Choices
from fp8q._planning.engines.support import SWEPT
from fp8q._planning.fallbacks import STACKED
from fp8q._planning.model.experts import find_split
from fp8q._planning.plan import Plan
from fp8q._planning.quantization import plan_quantization
from fp8q._schemes import FP8_ROW, GROUPED, MXFP4
from fp8q._text import format_size
from fp8q._weights import Quantized

Changes = Mapping[str, str | None]  # to a run's options; None leaves one out

_ENGINES_ONLY = "transformers cannot load them quantized"


def about_kept_stacks(model: Model, plan: Plan, choices: Choices, command: Callable[[Changes], str]) -> list[str]:
    """`command` gives the command line of this run with some options changed."""
    stacks = [step.target for step in plan.steps if step.reason == STACKED]
    if not stacks:
        return []
    share = sum(prod(stack.shape) for stack in stacks) / sum(prod(step.source.shape) for step in plan.steps)
    size = format_size(sum(stack.size for stack in stacks))
    warning = f"Warning: the stacked experts stay unquantized, {size} and {share:.0%} of the model, because"
    if (found := quantizing_stacks(model, choices)) is None:
        return [f"{warning} no loader is known to read them quantized in this format. --format native quantizes them."]
    changes, other = found
    why = "no loader reads them in this format" if TRANSFORMERS in other.engines else _ENGINES_ONLY
    servers = " or ".join(engine for engine in SWEPT if engine in other.engines)
    return [
        f"{warning} {why}. For {servers}, this command "
        f"reaches {format_size(other.size)}, {other.size / plan.source.size:.0%} of the source: {command(changes)}"
    ]


def quantizing_stacks(model: Model, choices: Choices) -> tuple[Changes, Plan] | None:
    """The changes to the options with which the stacks would be quantized, and the plan that they give."""
    for changes, other in _other_plans(model, choices):
        if any(isinstance(step.target, Quantized) and len(step.target.shape) == 3 for step in other.steps):
            return changes, other
    return None


def _other_plans(model: Model, choices: Choices) -> Iterator[tuple[Changes, Plan]]:
    """The plans for each serving engine: with this run's scheme, and then with the family's usual one."""
    config = model.checkpoint.config
    is_gpt_oss = config.model_type == GPT_OSS.only_experts_of
    if not (is_gpt_oss or find_split(config)):
        return
    engines = [engine for engine in SWEPT if engine in choices.engines] or SWEPT
    for scheme in dict.fromkeys([choices.scheme, MXFP4 if is_gpt_oss else FP8_ROW]):
        for engine in engines:
            other = replace(choices, scheme=scheme, engines=(engine,), target_size=None)
            try:
                yield _changes(choices, other), plan_quantization(model, other)
            except Error:
                continue


def _changes(choices: Choices, other: Choices) -> Changes:
    changes: dict[str, str | None] = {"target_size": None}
    if other.scheme != choices.scheme:
        changes["scheme"] = other.scheme.name
    if all(scheme.name not in GROUPED for scheme in other.schemes):
        changes["group_size"] = None
    return changes | {"engine": other.engines[0].lower()}
