"""From the measurements of quantized weights to problems and notices."""

from collections.abc import Iterator
from math import prod, sqrt

from fp8q._kernels.interface import ErrorStats
from fp8q._planning.plan import Gptq
from fp8q._text import counted, listed
from fp8q._verification.blocks import Findings, Position
from fp8q._verification.limits import least_sqnr_db, limits_for
from fp8q._verification.provenance import Record
from fp8q._weights import Quantized

_NEGLIGIBLE = 2.0**-8  # of a tensor's root mean square: weights that a scale may underflow for
_LEAST_NEAR_MISSES = 0.02  # error feedback leaves more than this share of the weights just beside their nearest code
_MISFITS = 1e-3  # the share of a rescaled weight's values that imprecise factors may turn into mismatches
_RECORDED_WITHIN_DB = 0.02  # the manifest rounds to two decimals


class Judge:
    """Judges one weight at a time.

    `min_sqnr` replaces the least SQNR, and changes no other check. `declared_method` is how another tool's config
    says that its codes were chosen. `is_calibrated` says that most of the model's weights look calibrated.
    """

    def __init__(
        self, min_sqnr: float | None, declared_method: str | None, is_calibrated: bool, is_rescaled: bool
    ) -> None:
        self._min_sqnr = min_sqnr
        self._is_calibrated = is_calibrated
        self._unrecorded_method = Gptq.name if is_calibrated or is_rescaled else declared_method
        self._tolerated_mismatches = _MISFITS if is_rescaled else 0.0
        self._calibrated: list[str] = []
        self._poor: list[str] = []

    def problem(self, weight: Quantized, stats: ErrorStats, found: Findings, record: Record) -> str | None:
        """The first thing that is wrong with a weight."""
        if found.unreadable:
            return f"{weight.name} {found.unreadable}"
        if not stats.finite:
            return f"{weight.name} holds NaN or Inf, once dequantized or in the source."
        if found.gains.has_wrong_groups:
            return f"{weight.name} has columns under the scales of other groups: its g_idx or its scales are wrong."
        fault = self._low_sqnr(weight, stats, record)
        if limits_for(record.method).own_blocks:
            fault = fault or _damage(weight, stats, found)
        fault = fault or self._mismatches(weight, stats, found, record)
        return fault and f"{weight.name} has {fault}."

    def notices(self) -> Iterator[str]:
        if self._calibrated:
            yield (
                f"In {counted(len(self._calibrated), 'tensor')} many codes are not the nearest ones, as after GPTQ. "
                "No manifest gives the method, so rows and blocks were checked there, but not single values: "
                f"{listed(self._calibrated)}."
            )
        if self._poor:
            yield (
                f"Warning: {counted(len(self._poor), 'tensor')} lost far more accuracy than is usual, as `fp8q "
                f"quantize` reported: {listed(self._poor)}. Pass --min-sqnr to make that a failure."
            )

    def _low_sqnr(self, weight: Quantized, stats: ErrorStats, record: Record) -> str | None:
        method = record.method or self._unrecorded_method
        least = least_sqnr_db(weight, method) if self._min_sqnr is None else self._min_sqnr
        if stats.sqnr_db is None or stats.sqnr_db >= least:
            return None
        recorded = record.sqnr_db if self._min_sqnr is None else None
        if recorded is not None and abs(recorded - stats.sqnr_db) < _RECORDED_WITHIN_DB:
            self._poor.append(weight.name)  # the scheme suits it badly. Wrong codes would fail the other checks.
            return None
        return f"an SQNR of {stats.sqnr_db:.2f} dB, below the least allowed, {least:g} dB"

    def _mismatches(self, weight: Quantized, stats: ErrorStats, found: Findings, record: Record) -> str | None:
        method = record.method
        mismatches = stats.mismatches - found.unscaled
        if mismatches <= self._tolerated_mismatches * prod(weight.shape) or not limits_for(method).nearest_codes:
            return None
        # Where a few huge inputs outweigh the rest, feedback moves few weights, and those far.
        if method is None and (self._is_calibrated or looks_calibrated(stats, found)):
            self._calibrated.append(weight.name)
            return None
        return f"{counted(mismatches, 'value')} further off than rounding can explain: a scale or a code is wrong"


def looks_calibrated(stats: ErrorStats, found: Findings) -> bool:
    """Damage throws values far, while error feedback moves most of them by one step."""
    mismatches = stats.mismatches - found.unscaled
    return found.near_misses > max(_LEAST_NEAR_MISSES * found.examined, mismatches / 2)


def _damage(weight: Quantized, stats: ErrorStats, found: Findings) -> str | None:
    faults = [
        f"{counted(count, fault.unit)} {fault.kind}, from {_describe(weight, found.first[fault])}"
        for fault, count in sorted(found.counts.items())
    ]
    if found.unscaled_amax > _NEGLIGIBLE * sqrt(stats.signal / prod(weight.shape)):
        faults.append(f"{counted(found.unscaled, 'weight')} under a scale of zero")
    return ", and ".join(faults) or None


def _describe(weight: Quantized, place: Position) -> str:
    """A place in a weight, in words. Its row and column are those of the stored codes."""
    expert = f"expert {place.matrix}, " if len(weight.shape) > 2 else ""
    column = f", column {place.column}" if place.column else ""
    return f"{expert}row {place.row}{column}"
