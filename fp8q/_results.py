"""What the commands return. `--json` prints these same fields."""

from dataclasses import MISSING, dataclass, field, fields
from math import nan
from typing import Any

DEQUANTIZED = "dequantized"  # the reason given for a tensor that `dequantize` restored


def _unpickle(result: Any, state: dict[str, Any]) -> None:
    """Fill in the fields that an earlier release's pickle lacks. A class needs this if it has a `default_factory`."""
    empty = {each.name: each.default_factory() for each in fields(result) if each.default_factory is not MISSING}
    vars(result).update(empty | state)


@dataclass(frozen=True)
class TensorReport:
    """One weight, under the name and shape that the unquantized model gives it."""

    name: str
    shape: tuple[int, ...]
    scheme: str | None  # None if it is not quantized
    reason: str | None  # why it is kept, or why its scheme is not the one asked for
    input_bytes: int  # unquantized, or as the source holds it
    output_bytes: int
    sqnr_db: float | None = None  # None if the error is zero, or was not measured
    max_abs_error: float | None = None
    output_error: float | None = None  # squared, for a token of the calibration text; None if not calibrated
    method: str | None = None  # how it was made, as a manifest names it; None if that is not known


@dataclass(frozen=True)
class CalibrationRun:
    """How `quantize` calibrated, or would."""

    method: str
    seed: int
    text: str  # "file" or "self-written"
    text_digest: str | None  # of the tokens; None in a dry run whose text is still to be written
    tokens: int
    sequence_length: int
    device: str
    dtype: str  # of the model's arithmetic
    memory_bytes: int  # an estimate of the most that it takes on the device, besides torch itself
    resumed_layers: int = 0  # how many an interrupted run had finished
    smoothed_inputs: int | None = None  # how many inputs of linears were smoothed; None in a dry run


@dataclass(frozen=True)
class SetReport:
    """A fused set, or a layer's routed experts, for which --target-size chose the scheme."""

    name: str
    scheme: str
    extra_bytes: int  # that FP8 takes beyond the 4-bit scheme
    effect: float | None  # of the 4-bit scheme, in the measure of `Mix.ranked_by`; None if it was not measured


@dataclass(frozen=True)
class Mix:
    """How `quantize` filled --target-size."""

    target_size: int
    ranked_by: str | None  # "kl" or "weight error"; None if every set fits as FP8, or none does
    sets: list[SetReport]  # the greatest effect for each extra byte first


@dataclass(frozen=True)
class Conversion:
    """What `quantize` or `dequantize` wrote, or would write."""

    output: str
    format: str | None  # None for dequantized weights
    architecture: str | None  # the class that config.json names
    dry_run: bool
    input_bytes: int  # of the safetensors files
    output_bytes: int
    sqnr_db: float | None
    tensor_parallel: list[int]
    engines: list[str]
    devices: dict[str, int]  # the source's bytes that the kernels of each device took
    resumed_bytes: int
    seconds: float
    notices: list[str]
    tensors: list[TensorReport]
    copied: list[str] = field(default_factory=list)  # the side files
    left_behind: dict[str, str] = field(default_factory=dict)  # the source's other files and folders, with the reasons
    calibration: CalibrationRun | None = None
    mix: Mix | None = None
    kv_cache: str | None = None  # "fp8" if the output has scales for its KV cache

    __setstate__ = _unpickle


@dataclass(frozen=True)
class Verification:
    ok: bool
    problems: list[str]
    output: str
    source: str | None  # None if only checksums were checked
    format: str | None
    checksums: int  # how many were checked
    sqnr_db: float | None
    max_abs_error: float | None
    input_bytes: int
    output_bytes: int
    seconds: float
    notices: list[str]
    tensors: list[TensorReport]  # the quantized ones, lowest SQNR first
    kept: list[TensorReport]
    mix: Mix | None = None  # as the manifest records it


@dataclass(frozen=True)
class Inspection:
    source: str
    format: str | None  # None if it is not quantized
    schemes: dict[str, int]  # how many tensors use each
    bytes: int
    weights: int
    bits_per_weight: float
    tensor_parallel: list[int]
    engines: list[str]
    problems: list[str]
    notices: list[str]
    tensors: list[TensorReport]
    kv_cache: str | None = None  # "fp8" if the config asks for an FP8 KV cache


@dataclass(frozen=True)
class Calibration:
    output: str
    source: str
    tokens: int
    covered: list[str]  # the weights that the file has an entry for
    uncovered: list[str]  # the linears, or stacks with an expert, that no token reached
    device: str
    seconds: float
    notices: list[str]


@dataclass(frozen=True)
class Evaluation:
    """The `served_` figures have activations and the KV cache rounded as the config asks; the others, weights only."""

    output: str
    source: str
    format: str | None
    kl: float  # KL(source ‖ quantized) of the next token's distribution, in nats, averaged over the tokens
    top1_agreement: float  # the share of tokens, from 0 to 1, for which both models rank the same one first
    perplexity: float
    source_perplexity: float
    tokens: int  # how many were predicted
    device: str
    seconds: float
    notices: list[str]
    served_kl: float = nan
    served_kl_standard_error: float | None = None  # None if the text fills only one window
    served_top1_agreement: float = nan
    served_perplexity: float = nan
    rounded: list[str] = field(default_factory=list)  # besides the weights: "activations" and "KV cache"
    ok: bool = True  # False if `served_kl` is above `max_kl`
    problems: list[str] = field(default_factory=list)

    __setstate__ = _unpickle


@dataclass(frozen=True)
class Card:
    output: str
    path: str  # of the README.md
    base_model: str | None  # None if the source's Hub id is not known
    license: str | None
    command: str  # that makes the output again
    evaluations: int  # how many runs of `eval` it gives the figures of
    notices: list[str]
