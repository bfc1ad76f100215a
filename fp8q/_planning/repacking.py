"""Quantizing a source that is quantized already. Its codes are kept wherever the target can hold them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from fp8q._dtypes import BF16, E8M0, F32, INT8
from fp8q._errors import CheckpointError
from fp8q._formats.format import Format
from fp8q._formats.reading import Model
from fp8q._planning.choices import Choices
from fp8q._planning.plan import Decode, Repack, Step
from fp8q._schemes import SCHEMES, Scheme, find_scheme
from fp8q._text import counted, listed
from fp8q._weights import Quantized, Weight

_START_OVER = "Start from the unquantized model, or run `fp8q dequantize` on this one first."


def can_repack(source: Weight, target: Quantized) -> bool:
    """Whether the target can hold the source's codes and scales, and so its values, exactly."""
    if not isinstance(source, Quantized) or source.transposed != target.transposed:
        return False
    scheme = source.encoding.scheme
    if source.encoding.irregular or not _holds(target.encoding.scheme, scheme):
        return False
    if scheme.has_global_scale and source.encoding.global_scale_divides != target.encoding.global_scale_divides:
        return False  # a reciprocal is rounded
    if scheme.needs_amax and source.projections and not target.projections:
        return False  # each projection has a scale of its own, and the stack has room for one
    stored_as = target.modules[0].scales.dtype
    if target.encoding.scheme.scales != F32 or stored_as == F32.name:
        return True
    if scheme.scales == E8M0:
        return stored_as == BF16.name
    return all(module.scales.dtype == stored_as for module in source.modules)


def for_quantized_source(model: Model, choices: Choices) -> Choices:
    """The choices, with `kept_schemes` set where they ask for nothing but another format."""
    format = choices.format
    if choices.target_size:
        return choices
    if not model.quantized or format in (None, model.format) or choices.rules or changes_to_pow2(model, choices):
        return choices
    assert format
    counts = Counter(weight.encoding.scheme for weight in model.quantized)
    kept = {scheme: same for scheme, _ in counts.most_common() if (same := _equivalent(scheme, format))}
    if len(kept) < len(counts) and not choices.scheme_given:
        # No scheme was asked for, so rounding again would be a surprise. The format's own refusal names the way on.
        lost = next(scheme for scheme in counts if scheme not in kept)
        return replace(choices, scheme=SCHEMES.get(lost.name, choices.scheme))
    if choices.scheme_given and choices.scheme.name not in {scheme.name for scheme in kept.values()}:
        return choices
    leading = choices.scheme if choices.scheme_given else next(iter(kept.values()))
    if not format.mixes_schemes:
        kept = {scheme: same for scheme, same in kept.items() if same == leading}
    return replace(choices, scheme=leading, kept_schemes=kept)


def changes_to_pow2(model: Model, choices: Choices) -> bool:
    """Whether `--scales pow2` asks for other scales than the source has."""
    is_pow2 = (model.checkpoint.config.quantization or {}).get("scale_fmt") == "ue8m0"
    has_floats = any(weight.encoding.scheme.scales == F32 for weight in model.quantized)
    return choices.scales == "pow2" and has_floats and not is_pow2


def check_choices(model: Model, choices: Choices, format: Format) -> None:
    """Refuse a run that would change nothing, or that would round coarse codes again."""
    schemes = {weight.encoding.scheme for weight in model.quantized}
    if not schemes or choices.kept_schemes:
        return
    if not _may_round_again(model):
        raise _already_quantized(model, _START_OVER)
    same_schemes = schemes in (set(choices.schemes), {*choices.schemes, format.fallback})
    adds_more = choices.kv_cache or changes_to_pow2(model, choices)
    if same_schemes and choices.format in (None, model.format) and not adds_more:
        raise _already_quantized(model, "Use it as it is, or requantize it to another scheme with -s.")


def check_steps(model: Model, steps: list[Step], format: Format) -> None:
    """Refuse a change of format that would round coarse codes again."""
    if (rounded := _rounded_again(steps)) and not _may_round_again(model):
        raise _already_quantized(model, f"{format.name} cannot hold the scales of {rounded[0]} exactly. {_START_OVER}")


def notices(model: Model, steps: list[Step], format: Format) -> Iterator[str]:
    if not model.quantized:
        return
    repacked = [step for step in steps if isinstance(step.method, Repack)]
    if repacked:
        yield f"The source's codes and scales are kept exactly in {counted(len(repacked), 'tensor')}."
    if rounded := _rounded_again(steps):
        yield (
            f"The source is already FP8, so {counted(len(rounded), 'tensor')} must be rounded again. The "
            "two errors add up, which costs about 3 dB from one 8-bit scheme to another. The errors that fp8q "
            "reports are measured against this source. For the best result, start from the unquantized model."
        )
    if decoded := [step.source.name for step in steps if isinstance(step.method, Decode)]:
        yield f"{counted(len(decoded), 'tensor')} will be decoded, and rounded to the model's dtype: {listed(decoded)}."
    newly_narrowed = format.scales_in_model_dtype and model.format and not model.format.scales_in_model_dtype
    scale_types = {step.source.modules[0].scales.dtype for step in repacked if isinstance(step.source, Quantized)}
    if newly_narrowed and F32.name in scale_types:
        yield "The scales stay in fp32, but transformers rounds this format's scales to the model's dtype as it loads."


def _holds(target: Scheme, source: Scheme) -> bool:
    same_codes = (target.codes, target.block, target.transposed) == (source.codes, source.block, source.transposed)
    return same_codes and (target.scales == source.scales or (source.scales, target.scales) == (E8M0, F32))


def _equivalent(scheme: Scheme, format: Format) -> Scheme | None:
    """The format's scheme that holds the same codes and scales: by preference, one of the same name."""
    candidates = [find_scheme(name, scheme.block[1]) for name in format.schemes]
    holding = [candidate for candidate in candidates if _holds(candidate, scheme)]
    holding = [candidate for candidate in holding if scheme.static_inputs or not candidate.static_inputs]
    return max(holding, key=lambda other: (other.name == scheme.name, other.scales == scheme.scales), default=None)


def _rounded_again(steps: list[Step]) -> list[str]:
    requantized = (step for step in steps if isinstance(step.source, Quantized) and isinstance(step.target, Quantized))
    return [step.source.name for step in requantized if not isinstance(step.method, Repack)]


def _may_round_again(model: Model) -> bool:
    """Whether the source may be rounded again. Only FP8 releases may, since many models have no finer form."""
    codes = {weight.encoding.scheme.codes for weight in model.quantized}
    is_fp8 = all(dtype.bits == 8 and dtype != INT8 for dtype in codes)
    return is_fp8 and model.format is not None and model.format.needs_config


def _already_quantized(model: Model, remedy: str) -> CheckpointError:
    schemes = ", ".join(sorted({weight.encoding.scheme.name for weight in model.quantized}))
    return CheckpointError(
        f"{model.checkpoint.folder.label}: already quantized ({schemes} in {model.format_name}). {remedy}"
    )
