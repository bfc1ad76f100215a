"""Quantizing a source that is quantized already. Its codes are kept wherever the target can hold them."""

from collections.abc import Iterator

from msgspec import structs

from fp8q._checkpoint.folder import MANIFEST
from fp8q._dtypes import BF16, E8M0, F32, FLOATS, INT4, INT8
from fp8q._errors import CheckpointError
from fp8q._formats.format import Fault, Format
from fp8q._formats.reading import Model
from fp8q._formats.registry import COMPRESSED_TENSORS, FORMATS
from fp8q._planning.choices import Choices
from fp8q._planning.plan import Decode, Repack, Step
from fp8q._schemes import INT4_GROUP_SIZES, Scheme, find_scheme
from fp8q._text import counted, listed
from fp8q._weights import Module, Quantized, Weight

START_OVER = "Start from the unquantized model, or run `fp8q dequantize` on this one first."
# By the bits of the old and the new codes: the SQNR that is lost, against quantizing the original.
_COST_DB = {
    (8, 8): "3 dB from one 8-bit scheme to another",
    (8, 4): "0.3 dB from 8 bits to 4",
    (4, 8): "12 dB from 4 bits to 8, which keep the 4-bit error at twice the size",
    (4, 4): "3 dB from one 4-bit scheme to another",
}


def holds(target: Scheme, source: Scheme) -> bool:
    """Whether the target scheme can have the source's codes and scales, and so its values."""
    if (target.codes, target.transposed) != (source.codes, source.transposed):
        return False
    if target.scales != source.scales and (source.scales, target.scales) != (E8M0, F32):
        return False
    # A longer int4 group, or a whole row, becomes several groups with the same scale.
    divides_groups = target.codes == INT4 and source.block[0] == 1 and source.block[1] % target.block[1] == 0
    return target.block == source.block or divides_groups


def repacked(source: Weight, target: Quantized) -> Quantized | None:
    """The target, with scales of a dtype that holds the source's exactly. None if it cannot have the source's codes."""
    if not isinstance(source, Quantized) or _obstacle(source, target):
        return None
    stored_as = target.modules[0].scales.dtype
    given = {BF16.name if source.encoding.scheme.scales == E8M0 else each.scales_dtype for each in source.modules}
    if stored_as not in FLOATS or stored_as == F32.name or given == {stored_as}:
        return target
    dtype = given.pop() if len(given) == 1 else F32.name
    modules = [Module(m.name, m.tensors | {"scales": m.scales.with_dtype(dtype)}) for m in target.modules]
    return structs.replace(target, modules=modules)


def can_repack(source: Weight, target: Quantized) -> bool:
    """Whether the target can hold the source's codes and scales as it is."""
    return repacked(source, target) is target


def changes_to_pow2(model: Model, choices: Choices) -> bool:
    """Whether `--scales pow2` asks for other scales than the source has."""
    is_pow2 = model.reader and model.reader.declares_pow2_scales
    has_floats = any(weight.encoding.scheme.scales == F32 for weight in model.quantized)
    return choices.scales == "pow2" and has_floats and not is_pow2


def may_round_again(model: Model) -> bool:
    """Whether the source may be rounded again. Other tools' releases may, since many models have no finer form.

    Of fp8q's own outputs, only FP8 may.
    """
    if MANIFEST not in model.checkpoint.folder.sizes:
        return True
    codes = {weight.encoding.scheme.codes for weight in model.quantized}
    is_fp8 = all(dtype.bits == 8 and dtype != INT8 for dtype in codes)
    return is_fp8 and model.format is not None and model.format.needs_config


def check_choices(model: Model, choices: Choices, format: Format) -> None:
    """Refuse a run that would change nothing, or that would round coarse codes again."""
    schemes = {weight.encoding.scheme for weight in model.quantized}
    if not schemes or choices.kept_schemes:
        return
    if not may_round_again(model):
        raise _already_quantized(model, START_OVER + _offer_conversion(model))
    same_schemes = schemes in (set(choices.schemes), {*choices.schemes, format.fallback})
    adds_more = choices.kv_cache or changes_to_pow2(model, choices)
    is_written_form = model.format_name in FORMATS and not any(w.encoding.irregular for w in model.quantized)
    if same_schemes and is_written_form and choices.format in (None, model.format) and not adds_more:
        raise _already_quantized(model, "Use it as it is, or requantize it to another scheme with -s.")


def check_steps(model: Model, steps: list[Step], format: Format) -> None:
    """Refuse a change of format that would round coarse codes again."""
    if model.quantized and (rounded := _rounded_again(steps)) and not may_round_again(model):
        source, target = rounded[0]
        cause = f"{source.name} cannot keep its codes in {format.name}, because {_why(source, target)}."
        raise _already_quantized(model, f"{cause} {START_OVER}")


def notices(model: Model, steps: list[Step], format: Format) -> Iterator[str]:
    if not model.quantized:
        return
    if kept := [pair for step, pair in _requantized(steps) if isinstance(step.method, Repack)]:
        yield from _about_kept_codes(model, kept, format)
    if rounded := _rounded_again(steps):
        bits = {(source.encoding.scheme.codes.bits, target.encoding.scheme.codes.bits) for source, target in rounded}
        costs = " and ".join(cost for pair, cost in _COST_DB.items() if pair in bits)
        offer = _offer_conversion(model) if (4, 8) in bits else ""
        yield (
            f"The source is already quantized, so {counted(len(rounded), 'tensor')} must be rounded again. The two "
            f"errors add up, which costs about {costs}. The errors that fp8q reports are measured against this source. "
            f"For the best result, start from the unquantized model.{offer}"
        )
        if same_scheme := [pair for pair in rounded if holds(pair[1].encoding.scheme, pair[0].encoding.scheme)]:
            source, target = same_scheme[0]
            yield f"{source.name} cannot keep its codes, because {_why(source, target)}."
    if decoded := [step.source.name for step in steps if isinstance(step.method, Decode)]:
        yield (
            f"{counted(len(decoded), 'tensor')} will be decoded, and rounded to the model's dtype, which changes a "
            f"weight by at most 0.4%: {listed(decoded)}."
        )


def _why(source: Quantized, target: Quantized) -> str:
    """Why a weight is rounded again. Codes that would fit are lost too if the output needs other scales."""
    return _obstacle(source, target) or "its scales change"


def _obstacle(source: Quantized, target: Quantized) -> str | None:
    """Why the target cannot have the source's codes. It ends a sentence, after "because"."""
    scheme = source.encoding.scheme
    if source.encoding.irregular:
        return "it has zero points, scattered groups or a scale for each input, which fp8q does not write"
    if not holds(target.encoding.scheme, scheme):
        return f"it would change from {scheme.name} to {target.encoding.scheme.name}"
    if source.transposed != target.transposed:
        return "its blocks run along the other side"
    if scheme.needs_amax and source.projections and not target.projections:
        return "each projection has a scale of its own, and a stack has room for one"
    return None


def _about_kept_codes(model: Model, kept: list[tuple[Quantized, Quantized]], format: Format) -> Iterator[str]:
    assert model.format and model.reader
    count = counted(len(kept), "tensor")
    if any(_inverts_global_scale(source, target) for source, target in kept):
        yield (
            f"The source's codes and block scales are kept exactly in {count}. {model.format.name} and {format.name} "
            "store reciprocal global scales. Each is inverted in fp32, which changes it by at most 6 parts in 10^8."
        )
    else:
        yield f"The source's codes and scales are kept exactly in {count}."
    scale_types = {source.modules[0].scales_dtype for source, _ in kept}.intersection(FLOATS)
    narrowed = format.scales_in_model_dtype and not model.format.scales_in_model_dtype
    if narrowed and (wider := sorted(scale_types - {model.reader.dtype})) and model.reader.dtype != F32.name:
        yield (
            f"The scales stay in {' and '.join(wider)} on disk, but transformers rounds this format's scales to the "
            f"model's {model.reader.dtype} as it loads. That changes a weight by at most 0.4%."
        )
    eight_bit = (source for source, _ in kept if source.encoding.scheme.codes.bits == 8)
    if model.format.needs_config and format.needs_config and any(_is_weight_only(model, each) for each in eight_bit):
        yield "The source leaves activations in 16 bits, but engines will round this output's to 8. Run `fp8q eval`."


def _inverts_global_scale(source: Quantized, target: Quantized) -> bool:
    given, wanted = source.encoding, target.encoding
    return given.scheme.has_global_scale and given.global_scale_divides != wanted.global_scale_divides


def _is_weight_only(model: Model, weight: Quantized) -> bool:
    assert model.reader
    try:
        return model.reader.input_rounding(weight.modules[0].name) is None
    except Fault:
        return False


def _requantized(steps: list[Step]) -> Iterator[tuple[Step, tuple[Quantized, Quantized]]]:
    for step in steps:
        if isinstance(step.source, Quantized) and isinstance(step.target, Quantized):
            yield step, (step.source, step.target)


def _rounded_again(steps: list[Step]) -> list[tuple[Quantized, Quantized]]:
    return [pair for step, pair in _requantized(steps) if not isinstance(step.method, Repack)]


def _offer_conversion(model: Model) -> str:
    """A sentence for a source in another format whose codes compressed-tensors can hold."""
    encodings = {weight.encoding for weight in model.quantized}
    schemes = [find_scheme(name, min(INT4_GROUP_SIZES)) for name in COMPRESSED_TENSORS.schemes]
    fits = all(not each.irregular and any(holds(scheme, each.scheme) for scheme in schemes) for each in encodings)
    if fits and model.checkpoint.config.present and model.format is not COMPRESSED_TENSORS:
        return f" Or keep its scheme, and convert it without loss with --format {COMPRESSED_TENSORS.name}."
    return ""


def _already_quantized(model: Model, remedy: str) -> CheckpointError:
    schemes = ", ".join(sorted({weight.encoding.scheme.name for weight in model.quantized}))
    return CheckpointError(
        f"{model.checkpoint.folder.label}: already quantized ({schemes} in {model.format_name}). {remedy}"
    )
