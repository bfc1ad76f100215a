"""The plan that writes a model in a release's layout."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

from msgspec import structs

from fp8q._checkpoint.config import Config
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import F32
from fp8q._errors import UsageError
from fp8q._formats.reading import Model
from fp8q._kernels.config import KernelConfig
from fp8q._planning import advice, repacking
from fp8q._planning.choices import Choices
from fp8q._planning.engines import compatibility, tensor_parallel
from fp8q._planning.engines.builds import find_builds
from fp8q._planning.engines.compatibility import cache_obstacles
from fp8q._planning.faults import find_faults
from fp8q._planning.like.matching import aligned, dropped_mtp, is_rebuilt, mismatch
from fp8q._planning.like.release import Release
from fp8q._planning.model.decisions import Decision
from fp8q._planning.model.experts import restack
from fp8q._planning.plan import Cast, Copy, Decode, Plan, Repack, Round, Step
from fp8q._planning.sharding import place
from fp8q._text import counted, listed
from fp8q._weights import Quantized, Weight

# Fields of config.json that can differ between models whose tensors have the same shapes.
_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads")
# Fields beside `quantization_config` that describe the stored tensors too.
_LAYOUT_FIELDS = ("expert_dtype",)
_TIED = "tie_word_embeddings"


def choices_like(release: Release, choices: Choices, scales_given: bool) -> Choices:
    """The user's choices of how scales and codes are found, with the release's scheme and format."""
    asked = f"--scales {choices.scales}" if scales_given else None
    if choices.weighted:
        asked = "--importance"
    schemes = {weight.encoding.scheme for weight in release.model.quantized}
    if release.reader.declares_pow2_scales and asked and choices.scales != "pow2":
        raise UsageError(f"The config of {release.label} asks for power-of-two scales. Leave {asked} out.")
    if choices.scales == "pow2" and any(scheme.has_global_scale for scheme in schemes):
        raise UsageError(f"{release.label} has nvfp4 weights, which have no power-of-two form. Leave {asked} out.")
    if release.scales and not choices.calibrated:
        if asked and (choices.weighted or choices.scales != "search"):
            raise UsageError(f"{release.label} has activation scales, which imply --calibrate. Leave {asked} out.")
        choices = replace(choices, calibrated=True, scales="search")
    return replace(choices, scheme=release.leading_scheme, format=release.format)


def plan_like(model: Model, release: Release, choices: Choices, allow_missing_mtp: bool) -> Plan:
    model.require_sound()
    config, format = model.checkpoint.config, release.format
    originals = restack(model.weights, config)
    released = {weight.name: weight for weight in release.model.weights}
    sources = aligned(originals, config, released)
    weights = release.model.weights
    if any(source.name not in released for source in sources):  # the release may have split the source's stacks
        weights = restack(weights, release.config, originals)
    dropped = dropped_mtp([weight.name for weight in weights], [source.name for source in sources], release.config)
    if dropped and not allow_missing_mtp:
        raise UsageError(
            f"{model.checkpoint.folder.label} lacks the multi-token prediction layer of {release.label}: "
            f"{listed(sorted(dropped))}. transformers drops it, and only speculative decoding needs it. "
            "Pass --allow-missing-mtp to write the rest."
        )
    decisions = release.decide([weight for weight in weights if weight.name not in dropped])
    templates = {step.target.name: step for step in release.steps(decisions, choices)}
    _compare_architectures(model, release, sources, templates)
    if (choices.calibrated or choices.weighted) and (what := next(_not_calibrated(decisions, templates), None)):
        raise UsageError(
            f"{release.label} stores {what}, which fp8q cannot calibrate. "
            "Leave --calibrate and --importance out, or name another release."
        )
    obstacles = compatibility.obstacles(format, decisions, release.config)
    if release.reader.declares_cache_scales:
        obstacles = cache_obstacles(format, find_builds(release.config, decisions)) | obstacles
    compatibility.require(choices.engines, obstacles)

    steps = [_step(source, templates[source.name], model) for source in sources]
    repacking.check_steps(model, steps, format)
    plan = _described_as(place(model, format, steps, None), release)
    plan.engines = compatibility.readers(format, obstacles)
    plan.tensor_parallel = tensor_parallel.sizes(release.model.quantized, config, format)
    departures = [*_about_faults(release), *_about_sources(originals, steps)]
    if choices.strict and departures:
        raise UsageError(f"{departures[0]} --strict forbids that.")
    plan.notices += [*release.model.checkpoint.folder.notices, *departures, *repacking.notices(model, steps, format)]
    plan.notices += advice.about_engine_only_stacks(plan, obstacles)
    return plan


def _compare_architectures(model: Model, release: Release, sources: list[Weight], templates: dict[str, Step]) -> None:
    label, ours, theirs = model.checkpoint.folder.label, model.checkpoint.config, release.config

    def refuse(difference: str) -> NoReturn:
        raise UsageError(
            f"{label} does not have the architecture of {release.label}: {difference}. "
            "Name a release of the model that it was trained from."
        )

    names = {source.name for source in sources}
    missing = [name for name in templates if name not in names and not is_rebuilt(name)]
    extra = [source.name for source in sources if source.name not in templates]
    if missing and extra and ours.model_type == theirs.model_type:
        raise UsageError(
            f"{label} names its tensors otherwise than {release.label}: it has {listed(extra)}, and lacks "
            f"{listed(missing)}. If a trainer wrote it, load it in transformers and save it with save_pretrained()."
        )
    if missing:
        refuse(f"it lacks {listed(missing)}")
    if extra:
        refuse(f"the release lacks {listed(extra)}")
    for source in sources:
        if difference := mismatch(source, templates[source.name].target):
            refuse(f"{source.name} {difference}")
    if release.format.needs_config and not ours.present:
        raise UsageError(
            f"{label} has no config.json, in which {release.format.name} is described. Pass the model's folder."
        )
    fields: dict[str, tuple[object, object]] = {"model_type": (ours.model_type, theirs.model_type)}
    fields |= {key: (ours.number(key), theirs.number(key)) for key in _HEAD_COUNTS}
    for key, (value, released) in fields.items():
        if value and released and value != released:
            refuse(f"its {key} is {value}, and the release's is {released}")


def _not_calibrated(decisions: list[Decision], templates: dict[str, Step]) -> Iterator[str]:
    """What only other tools write, and calibration does not expect."""
    configs: dict[str, KernelConfig] = {}
    for decision in decisions:
        step = templates[decision.weight.name]
        if not (isinstance(target := step.target, Quantized) and isinstance(step.method, Round)):
            continue
        config = step.method.config
        if decision.inputs_first and target.transposed == target.encoding.scheme.transposed:
            yield f"{target.name} as [inputs, outputs]"
        if config.scales != F32 and config.block[0] != 1:
            yield f"{target.name} in blocks with {config.scales.torch_name} scales"
        if configs.setdefault(step.fused_set, config) != config:
            yield f"the fused set {step.fused_set} in more than one scheme"


def _step(source: Weight, template: Step, model: Model) -> Step:
    target, method = template.target, template.method
    if isinstance(target, Tensor):
        if isinstance(source, Quantized):
            return structs.replace(template, source=source, method=Decode())
        return structs.replace(template, source=source, method=Copy() if source.dtype == target.dtype else Cast())
    assert isinstance(method, Round)
    if repacking.can_repack(source, target) and (_has_pow2_scales(source, model) or not method.config.pow2):
        return structs.replace(template, source=source, method=Repack())
    return structs.replace(template, source=source)


def _has_pow2_scales(weight: Weight, model: Model) -> bool:
    if not (isinstance(weight, Quantized) and model.reader):
        return False
    return weight.encoding.scheme.scales != F32 or model.reader.declares_pow2_scales


def _described_as(plan: Plan, release: Release) -> Plan:
    """The plan with the release's own description of its tensors, in place of one that the format would write."""
    checkpoint, source = release.model.checkpoint, plan.source
    names = [name for name in release.reader.side_files if name.endswith(".json") and name in checkpoint.folder.sizes]
    source.leave_behind({name: "replaced by the release's" for name in names if name in source.extras})
    has_config = source.config.present and not release.format.single_file
    config = _output_config(source.config, release) if has_config else None
    side_documents = plan.side_documents | {name: checkpoint.side_document(name) for name in names}
    return replace(plan, config=config, side_documents=side_documents)


def _output_config(config: Config, release: Release) -> dict[str, Any]:
    """The source's config, with the release's dtype and all that the release says about its tensors."""
    theirs = release.config
    document = config.rewritten(theirs.quantization, theirs.dtype)
    document |= {key: theirs.document[key] for key in _LAYOUT_FIELDS if key in theirs.document}
    if not theirs.may_tie_head and config.ties_head:  # some tools store the head, and untie it
        document[_TIED] = False
    return document


def _about_faults(release: Release) -> Iterator[str]:
    if faults := find_faults(release.model):
        yield f"Warning: the output inherits a fault from {release.label}, which `fp8q verify` reports: {faults[0]}."


def _about_sources(originals: list[Weight], steps: list[Step]) -> Iterator[str]:
    if cast := [step.target.name for step in steps if isinstance(step.method, Cast)]:
        yield f"{counted(len(cast), 'unquantized tensor')} will be converted to the release's dtype: {listed(cast)}."
    written = {step.source.name for step in steps}
    if dropped := [weight.name for weight in originals if weight.name not in written]:
        yield f"Left out, since the release lacks them and loaders do not need them: {listed(dropped)}."
