"""Whether the options ask only for another format of a quantized source, and which scheme each of its own becomes."""

from collections import Counter
from dataclasses import replace

from fp8q._dtypes import INT4
from fp8q._errors import UsageError
from fp8q._formats.format import Format
from fp8q._formats.reading import Model
from fp8q._formats.registry import FORMATS, MODELOPT
from fp8q._planning.choices import Choices
from fp8q._planning.engines import compatibility
from fp8q._planning.engines.compatibility import cache_obstacles
from fp8q._planning.model.decisions import survey_restacked
from fp8q._planning.repacking import START_OVER, changes_to_pow2, holds, may_round_again
from fp8q._schemes import INT4_GROUP_SIZES, Scheme, find_scheme, with_static_inputs

Kept = dict[Scheme, Scheme]  # from the source's schemes, the commonest first
_GENERAL = [format for format in FORMATS.values() if not format.only_experts_of]


def for_quantized_source(model: Model, choices: Choices) -> Choices:
    """The choices, with `kept_schemes` set where they can be met without rounding any weight again."""
    if not model.quantized or choices.rules or changes_to_pow2(model, choices):
        return choices
    schemes = [scheme for scheme, _ in Counter(weight.encoding.scheme for weight in model.quantized).most_common()]
    format = choices.format or _find_format(model, schemes, choices)
    if format is None:
        return choices
    kept = _keep(schemes, format, choices)
    is_same = format is model.format and all(scheme == same for scheme, same in kept.items())
    if is_same and not choices.kv_cache:
        return choices
    if not choices.scheme_given and (lost := [scheme for scheme in schemes if scheme not in kept]):
        raise _cannot_hold(model, format, lost[0])  # no scheme was asked for, so rounding again would be a surprise
    if (leading := _leading(kept, choices)) is None:
        return choices
    if not format.mixes_schemes:
        kept = {scheme: same for scheme, same in kept.items() if same == leading}
    return replace(choices, format=format, scheme=leading, kept_schemes=kept)


def _find_format(model: Model, schemes: list[Scheme], choices: Choices) -> Format | None:
    """Without `--format`: one that holds the source's codes, as `-s`, `--engine` or `--kv-cache` asks for them."""
    is_asked = choices.scheme_given or choices.engines or choices.kv_cache
    if not (is_asked and model.format and model.format.needs_config):
        return None
    may_stay = model.format.name in FORMATS and (model.format is not MODELOPT or choices.engines)
    candidates = [model.format] if may_stay else []
    if compatibility.prefers_modelopt(choices.engines, [choices.scheme] if choices.scheme_given else schemes):
        candidates.append(MODELOPT)
    candidates += [format for format in _GENERAL if format.needs_config]
    candidates = [format for format in candidates if format.turns_on_fp8_cache or not choices.kv_cache]
    kept = {format: _keep(schemes, format, choices) for format in candidates}
    holding = [format for format, each in kept.items() if len(each) == len(schemes) and _leading(each, choices)]
    loading = (format for format in holding if _engines_load(model, format, kept[format], choices))
    return next(loading, next(iter(holding), None))


def _engines_load(model: Model, format: Format, kept: Kept, choices: Choices) -> bool:
    if not choices.engines:
        return True
    decisions = survey_restacked(model)
    for decision in decisions:
        decision.scheme = decision.scheme and kept[decision.scheme]
    obstacles = compatibility.obstacles(format, decisions, model.checkpoint.config)
    if choices.kv_cache or (model.reader and model.reader.declares_cache_scales):
        obstacles |= cache_obstacles(format, builds=[])  # only those that another format could avoid
    return obstacles.keys().isdisjoint(choices.engines)


def _keep(schemes: list[Scheme], format: Format, choices: Choices) -> Kept:
    wanted = choices.scheme if choices.scheme_given else None
    names = format.schemes
    if format is choices.format and len(schemes) == 1:
        names += format.repacked_schemes
    return {scheme: same for scheme in schemes if (same := _equivalent(scheme, names, wanted))}


def _equivalent(scheme: Scheme, names: tuple[str, ...], wanted: Scheme | None) -> Scheme | None:
    """The named scheme that holds the same values: the wanted one if it does, or else the most similar."""
    if wanted and wanted.name in names and holds(wanted, scheme):
        return wanted
    group_sizes = INT4_GROUP_SIZES if scheme.codes == INT4 else scheme.block[1:]
    candidates = (find_scheme(name, size) for name in names for size in group_sizes)
    # Input scales that the source lacks would need calibration, which nobody asked for.
    holding = [each for each in candidates if holds(each, scheme) and (scheme.static_inputs or not each.static_inputs)]
    return max(holding, key=lambda other: (other.name == scheme.name, other.scales == scheme.scales), default=None)


def _leading(kept: Kept, choices: Choices) -> Scheme | None:
    """The output's main scheme. None if `-s` names one that no weight would have."""
    return next((same for same in kept.values() if not choices.scheme_given or same.name == choices.scheme.name), None)


def _cannot_hold(model: Model, format: Format, scheme: Scheme) -> UsageError:
    sentences = [f"The format {format.name} cannot hold {scheme.name}. It holds {', '.join(format.schemes)}."]
    if homes := [other.name for other in _GENERAL if _equivalent(scheme, other.schemes, None)]:
        sentences.append(f"The source's codes fit in --format {' or '.join(homes)}.")
    if (static := with_static_inputs(scheme)).name in format.schemes:
        sentences.append(f"-s {static.name} keeps them too, and measures the input scales that it needs.")
    elif may_round_again(model):
        sentences.append("To round the weights again, choose a scheme with -s.")
    elif not homes:
        sentences.append(START_OVER)
    return UsageError(" ".join(sentences))
