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
    originals: list[Weight] = field(default_factory=list)  # all of the source's weights
    pairs: list[Pair] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def pair_weights(source: Model, output: Model, manifest: Manifest | None, is_foreign: bool) -> Pairing:
    """`is_foreign` says that another tool may have had a hand in the output. Those often save a bf16 model in fp16."""
    pairing = Pairing(restack(source.weights, source.checkpoint.config))
    cast = set()
    if manifest and manifest.options.get("like"):
        names = [entry.name for entry in manifest.tensors]
        pairing.originals = aligned(pairing.originals, source.checkpoint.config, dict.fromkeys(names))
        cast = {entry.name for entry in manifest.tensors if entry.method == Cast.name}
    if is_foreign:
        cast = {weight.name for weight in pairing.originals}
    unpaired = {weight.name: weight for weight in pairing.originals}
    tied = source.checkpoint.config.document.get("tie_word_embeddings")

    def note_lone(name: str, how: str) -> None:
        harmless = is_rebuilt(name) or (tied and name == _HEAD)
        (pairing.notices if harmless else pairing.problems).append(f"{name} {how}.")

    # What looks like an activation scale is a parameter of the model's own if the source has it too.
    weights = output.weights + [output.checkpoint.tensors[name] for name in output.auxiliary if name in unpaired]
    if any(weight.name not in unpaired for weight in weights):
        weights = restack(weights, output.checkpoint.config, pairing.originals)
    zero_biases = []
    for weight in weights:
        original = unpaired.pop(weight.name, None)
        if original is None and is_foreign and _is_zero_bias(weight, output):
            zero_biases.append(weight.name)
            continue
        if original is None:
            note_lone(weight.name, "is in the output, but not in the source")
            continue
        weight = output.format.unpadded(weight, original) if output.format else weight
        if _comparable(original, weight, weight.name in cast):
            pairing.pairs.append(Pair(original, weight))
        else:
            pairing.problems.append(
                f"{weight.name} is {weight.dtype} {list(weight.shape)}, "
                f"but {original.dtype} {list(original.shape)} in the source."
            )
    if zero_biases:
        pairing.notices.append(f"The output adds biases that are all zero, and change nothing: {listed(zero_biases)}.")
    kept = [(a, b) for a, b in pairing.pairs if isinstance(a, Tensor) and isinstance(b, Tensor)]
    recast = [f"{b.name} ({a.dtype} to {b.dtype})" for a, b in kept if a.dtype != b.dtype]
    if is_foreign and recast:
        pairing.notices.append(f"Compared after rounding the source to the output's dtype: {listed(recast)}.")
    faulty_modules = {name.rpartition(".")[0] for name in output.faults}
    for name in unpaired:
        if name.rpartition(".")[0] not in faulty_modules:
            note_lone(name, "is in the source, but missing from the output")
    if not (source.quantized or output.quantized or output.faults):
        pairing.problems.append(f"{output.checkpoint.folder.label} holds no quantized weight.")
    return pairing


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
