"""Matching an output's weights with its source's, by name, shape and dtype."""

from dataclasses import dataclass, field

from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import FLOATS
from fp8q._executor.specs import Pair
from fp8q._formats.reading import Model
from fp8q._output.manifest import Manifest
from fp8q._planning.like.matching import aligned, is_rebuilt
from fp8q._planning.model.experts import restack
from fp8q._planning.plan import Cast
from fp8q._text import listed
from fp8q._weights import Weight

_HEAD = "lm_head.weight"  # tools that go through a model class may write it out, though it is tied


@dataclass
class Pairing:
    originals: list[Weight]  # all of the source's weights
    pairs: list[Pair] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def pair_weights(source: Model, output: Model, manifest: Manifest | None, is_foreign: bool) -> Pairing:
    """`is_foreign` says that another tool may have made the output. Those often save a bf16 model in fp16."""
    pairing = Pairing(_originals(source, manifest))
    unpaired = {weight.name: weight for weight in pairing.originals}
    may_be_cast = set(unpaired) if is_foreign else _cast_by_like(manifest)
    is_tied = source.checkpoint.config.document.get("tie_word_embeddings")
    zero_biases = []

    def note_unpaired(name: str, how: str) -> None:
        is_harmless = is_rebuilt(name) or (is_tied and name == _HEAD)
        (pairing.notices if is_harmless else pairing.problems).append(f"{name} {how}.")

    for weight in _output_weights(output, pairing.originals):
        if (original := unpaired.pop(weight.name, None)) is not None:
            weight = output.format.unpadded(weight, original) if output.format else weight
            if _comparable(original, weight, weight.name in may_be_cast):
                pairing.pairs.append(Pair(original, weight))
            else:
                pairing.problems.append(f"{weight.name} is {_kind(weight)}, but {_kind(original)} in the source.")
        elif is_foreign and _is_zero_bias(weight, output):
            zero_biases.append(weight.name)
        else:
            note_unpaired(weight.name, "is in the output, but not in the source")

    if zero_biases:
        pairing.notices.append(f"The output adds biases that are all zero, and change nothing: {listed(zero_biases)}.")
    if is_foreign:
        pairing.notices += _about_casts(pairing.pairs)
    faulty_modules = {name.rpartition(".")[0] for name in output.faults}
    for name in unpaired:
        if name.rpartition(".")[0] not in faulty_modules:
            note_unpaired(name, "is in the source, but missing from the output")
    if not (source.quantized or output.quantized or output.faults):
        pairing.problems.append(f"{output.checkpoint.folder.label} holds no quantized weight.")
    return pairing


def _originals(source: Model, manifest: Manifest | None) -> list[Weight]:
    """The source's weights, with its experts stacked or split as `quantize` took them."""
    weights = restack(source.weights, source.checkpoint.config)
    if manifest and manifest.options.get("like"):
        return aligned(weights, source.checkpoint.config, dict.fromkeys(entry.name for entry in manifest.tensors))
    return weights


def _cast_by_like(manifest: Manifest | None) -> set[str]:
    """The names of the tensors to which --like gave the dtype of its release."""
    if not (manifest and manifest.options.get("like")):
        return set()
    return {entry.name for entry in manifest.tensors if entry.method == Cast.name}


def _output_weights(output: Model, originals: list[Weight]) -> list[Weight]:
    """The output's weights, with its experts stacked where the source's are."""
    names = {weight.name for weight in originals}
    # What looks like an activation scale is a parameter of the model's own if the source has it too.
    weights = output.weights + [output.checkpoint.tensors[name] for name in output.auxiliary if name in names]
    if all(weight.name in names for weight in weights):
        return weights
    return restack(weights, output.checkpoint.config, originals)


def _kind(weight: Weight) -> str:
    return f"{weight.dtype} {list(weight.shape)}"


def _about_casts(pairs: list[Pair]) -> list[str]:
    kept = ((a, b) for a, b in pairs if isinstance(a, Tensor) and isinstance(b, Tensor))
    casts = [f"{b.name} ({a.dtype} to {b.dtype})" for a, b in kept if a.dtype != b.dtype]
    return [f"Compared after rounding the source to the output's dtype: {listed(casts)}."] if casts else []


def _is_zero_bias(weight: Weight, output: Model) -> bool:
    """AutoGPTQ gives every linear a bias."""
    if not (isinstance(weight, Tensor) and weight.name.endswith(".bias") and len(weight.shape) == 1):
        return False
    return not any(output.checkpoint.folder.read(weight.file, weight.offset, weight.size))


def _comparable(original: Weight, weight: Weight, is_cast: bool) -> bool:
    if weight.shape != original.shape:
        return False
    if isinstance(weight, Tensor) and isinstance(original, Tensor) and not is_cast:
        return weight.dtype == original.dtype
    return weight.dtype in FLOATS and original.dtype in FLOATS
