"""What a user should know about a plan before waiting for it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from math import prod

from fp8q._dtypes import BF16, F32
from fp8q._engines import COMFYUI, TENSORRT, TRANSFORMERS, VLLM
from fp8q._formats.model_types import is_known
from fp8q._formats.registry import COMPRESSED_TENSORS, MISTRAL, MODELOPT, NATIVE
from fp8q._planning.choices import Choices
from fp8q._planning.engines import tensor_parallel
from fp8q._planning.engines.builds import Build
from fp8q._planning.engines.compatibility import Obstacle, engines_of, namings
from fp8q._planning.engines.layout import bypasses_forward
from fp8q._planning.engines.support import EXPERT_CAVEATS, OLDER_VLLM, SWEPT
from fp8q._planning.engines.tables import engine_table
from fp8q._planning.model.decisions import Decision
from fp8q._planning.model.experts import find_split
from fp8q._planning.model.names import listed_patterns
from fp8q._planning.model.selection import FRAGILE
from fp8q._planning.plan import Plan
from fp8q._schemes import INT4_GROUP, NO_SEARCH, Scheme
from fp8q._weights import Quantized

_SHARED_EXPERT = re.compile(r"\.shared_experts?\..*")


def notices(
    plan: Plan, choices: Choices, decisions: list[Decision], builds: list[Build], obstacles: dict[str, Obstacle]
) -> list[str]:
    found = [*_about_source(plan, choices, decisions), *_about_coverage(decisions), *_about_obstacles(plan, obstacles)]
    if plan.format and plan.format.needs_config:
        found += [*_about_stacks(plan), *_about_experts(plan, decisions, builds)]
        found += [*_about_gpus(plan, choices), *_about_loading(plan)]
    return found


def about_engine_only_stacks(plan: Plan, obstacles: dict[str, Obstacle]) -> list[str]:
    """Who can and cannot load the plan's stacks, if transformers cannot. `notices` includes this."""
    versions = list(_about_stacks(plan))
    return [*_about_obstacles(plan, obstacles), *versions] if versions else []


def _about_source(plan: Plan, choices: Choices, decisions: list[Decision]) -> Iterator[str]:
    yield from choices.notices
    config = plan.source.config
    if config.present and not config.is_diffusers and not is_known(config):
        yield (
            f"Unknown architecture {config.model_type or '(no model_type)'}: the general rules chose the tensors. "
            "Read the plan with --dry-run, and check the model's answers."
        )
    if plan.format is NATIVE and choices.format is None and choices.scheme.name in COMPRESSED_TENSORS.schemes:
        bare = "the source has no config.json. If the model has one, pass the folder that holds it"
        why = "diffusers reads none of the other formats" if config.present else bare
        suits_comfyui = not any(COMFYUI in naming.engines for naming in namings(decisions))
        hint = " For ComfyUI, use --format comfyui." if suits_comfyui else ""
        yield f"Writing the native format, since {why}.{hint}"
    if plan.format is MISTRAL:
        yield (
            "Writing Mistral's own layout, which follows vLLM's source but has not been run there. "
            "For fp8q's own layout, use --format native."
        )
    if not (choices.calibrated or choices.kept_schemes) and any(s.name == INT4_GROUP.name for s in choices.schemes):
        yield (
            "int4 without --calibrate loses much accuracy. With it, the same size gave under a quarter of the KL "
            "divergence on the model that fp8q measures, SmolLM2-135M-Instruct."
        )
    if choices.scheme.static_inputs and not (choices.scheme_given or choices.kept_schemes):
        yield (
            f"Without -s, this format gets {choices.scheme.name}, so fp8q runs the model to measure its input scales. "
            "-s nvfp4 and -s fp8-row need no calibration."
        )
    for scheme in choices.schemes:
        if choices.scales == "search" and not choices.calibrated and scheme.search_range == NO_SEARCH:
            yield f"{scheme.name} uses absmax: with one scale for a whole tensor, a search has nothing to gain."


def _about_coverage(decisions: list[Decision]) -> Iterator[str]:
    kept = [decision.weight.shape for decision in decisions if decision.scheme is None]
    share = sum(map(prod, kept)) / sum(map(prod, [decision.weight.shape for decision in decisions]))
    if share > 0.5:
        yield f"Warning: less than half of the weights are quantized; {share:.0%} stay unquantized. --dry-run says why."


def _about_obstacles(plan: Plan, obstacles: dict[str, Obstacle]) -> Iterator[str]:
    """Why an engine that reads this format is not named. Few models are on TensorRT-LLM's list, so it goes unsaid."""
    assert plan.format
    if plan.format is MODELOPT:
        yield (
            "transformers cannot load the modelopt format: it ignores the scales, and fails or computes garbage. "
            f"For transformers, `fp8q quantize --format {COMPRESSED_TENSORS.name}` converts this output."
        )
    hindered = defaultdict(list)
    for engine in engines_of(plan.format):
        obstacle = obstacles.get(engine)
        if obstacle and engine == TRANSFORMERS and obstacle.certain:
            yield f"Warning: transformers fails, or computes garbage, on {obstacle.what}. {obstacle.remedy}."
        elif obstacle and engine != TENSORRT:
            hindered[obstacle].append(engine)
    for obstacle, engines in hindered.items():
        yield ("" if plan.engines else "Warning: ") + obstacle.sentence(*engines)


def _about_stacks(plan: Plan) -> Iterator[str]:
    """Which versions of the engines load quantized stacks that transformers does not."""
    if not (split := find_split(plan.source.config)):
        return
    stacks = [step.target for step in plan.steps if isinstance(step.target, Quantized) and len(step.target.shape) == 3]
    able = [f"{engine} {engine_table(engine).version}" for engine in SWEPT if engine in plan.engines]
    if not (stacks and able) or TRANSFORMERS in plan.engines:
        return
    is_split = bool(stacks[0].projections)
    layout = "split into a module for each expert and projection" if is_split else "quantized in place"
    text = f"The stacked experts are {layout}, as {' and '.join(able)} {'load' if len(able) > 1 else 'loads'} them."
    if VLLM in plan.engines and is_split and not split.older_vllm_reads:
        text += f" vLLM {OLDER_VLLM} fails on these names, and the versions in between were not checked."
    elif VLLM in plan.engines:
        text += f" vLLM {OLDER_VLLM} reads this layout too."
    yield text


def _about_experts(plan: Plan, decisions: list[Decision], builds: list[Build]) -> Iterator[str]:
    assert plan.format
    routed = {decision.experts: decision.scheme for decision in decisions if decision.routed and decision.is_matrix}
    names = {scheme.name for scheme in routed.values() if scheme}
    for caveat in EXPERT_CAVEATS:
        of_model = not caveat.model_type or caveat.model_type in plan.source.config.model_types
        of_experts = caveat.format == plan.format.name and caveat.scheme in names
        if caveat.engine in plan.engines and of_model and of_experts:
            yield caveat.text
    for build in builds:
        if build.engine not in plan.engines or "fuses_shared_experts" not in build.rules.traits:
            continue
        shared = (d for d in decisions if d.is_matrix and _SHARED_EXPERT.search(d.weight.name))
        if any(routed.get(_SHARED_EXPERT.sub(".experts", d.weight.name), d.scheme) != d.scheme for d in shared):
            yield (
                f"Warning: {build.engine} may load the shared experts as one more routed expert, but here their scheme "
                "differs. Start it with --disable-shared-experts-fusion."
            )


def _about_gpus(plan: Plan, choices: Choices) -> Iterator[str]:
    if plan.format is not COMPRESSED_TENSORS:
        return
    for engine in choices.engines:
        floors = engine_table(engine).floors if engine in SWEPT else {}
        if floor := max(floors.get(scheme.name, 0) for scheme in _schemes_used(plan)):
            yield f"{engine} needs a GPU of compute capability {floor / 10} or later for this checkpoint."


def _about_loading(plan: Plan) -> Iterator[str]:
    config = plan.source.config
    fragile = [step.source.name for step in plan.steps if step.reason == FRAGILE.reason]
    if fragile and TRANSFORMERS in plan.engines:
        yield (
            f"Warning: transformers splits, merges or shares {listed_patterns(fragile)} as it loads them, so they "
            "stay unquantized. Even so, some of its versions fail to load such a model. --format native avoids that."
        )
    if lost := [size for size in tensor_parallel.unquantized_sizes(config) if size not in plan.tensor_parallel]:
        yield f"Tensor parallelism of {', '.join(map(str, lost))} would cut through blocks. -s fp8-row allows it."
    if bypasses_forward(plan.source) and len(_schemes_used(plan)) > 1:
        yield "With mixed schemes, transformers needs one forward pass of this model before generate() or encode()."
    not_bf16 = plan.format is COMPRESSED_TENSORS and config.dtype not in (BF16, None)
    if not_bf16 and any(scheme.scales != F32 for scheme in _schemes_used(plan)):
        yield "transformers decodes this scheme to bf16 only, so load the model with dtype=torch.bfloat16."


def _schemes_used(plan: Plan) -> set[Scheme]:
    return {step.target.encoding.scheme for step in plan.steps if isinstance(step.target, Quantized)}
