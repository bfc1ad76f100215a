"""Whether the error of some weights is usual for their scheme and method."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import msgspec

from fp8q._dtypes import E2M1, E4M3, E8M0, INT4, INT8, DType
from fp8q._planning.plan import Gptq
from fp8q._results import TensorReport
from fp8q._schemes import ALL_SCHEMES
from fp8q._text import decibels
from fp8q._verification.limits import SAME_VALUES_DB

CALIBRATED = Gptq.name
_ON_PURPOSE = "Calibration lowers the SQNR on purpose, to keep the outputs closer. fp8q eval measures the result."
_MAYBE_ON_PURPOSE = "Nothing records how these weights were made. GPTQ and smoothing lower the SQNR on purpose."
_WHAT_TO_DO = "Check the model with fp8q eval, and try a scheme with smaller blocks or more bits."


class Usual(NamedTuple):
    """The range of the median tensor's SQNR, in decibels. docs/report.md has the measurements."""

    codes: DType
    rounded: tuple[int, int]
    calibrated: tuple[int, int]
    scales: DType | None = None  # None for any


# The first row that fits a scheme applies.
_USUAL = (
    Usual(E4M3, rounded=(31, 34), calibrated=(22, 34)),
    Usual(INT8, rounded=(36, 46), calibrated=(24, 46)),
    Usual(E2M1, rounded=(18, 20), calibrated=(14, 20), scales=E8M0),
    Usual(E2M1, rounded=(20, 23), calibrated=(16, 23)),
    Usual(INT4, rounded=(17, 22), calibrated=(14, 22)),
)


class Verdict(msgspec.Struct, frozen=True, dict=True):
    """The tensors that share a scheme and were, or were not, calibrated."""

    scheme: str
    calibrated: bool
    tensors: list[TensorReport]

    @cached_property
    def median_db(self) -> float:
        ranked = sorted(tensor.sqnr_db or 0 for tensor in self.tensors)  # importing `statistics` would take 2 ms
        return (ranked[(len(ranked) - 1) // 2] + ranked[len(ranked) // 2]) / 2

    @property
    def usual(self) -> tuple[int, int] | None:
        """None for a scheme that fp8q only reads."""
        if scheme := ALL_SCHEMES.get(self.scheme):
            for row in _USUAL:
                if row.codes == scheme.codes and row.scales in (None, scheme.scales):
                    return row.calibrated if self.calibrated else row.rounded
        return None

    @property
    def is_worse(self) -> bool:
        return self.usual is not None and self.median_db < self.usual[0]

    def sentence(self, quote: Callable[[str], str] = str) -> str:
        """Say whether the error is usual. `quote` adds any markup to the scheme's name."""
        kind = ("calibrated " if self.calibrated else "") + quote(self.scheme)
        figure = f"its median tensor has {decibels(self.median_db)}"
        if self.usual is None:
            return f"What is usual for {kind} is not known; {figure}."
        low, high = self.usual
        word = "usual"
        if self.is_worse:
            word = "worse than usual"
        elif self.median_db > high:
            word = "better than usual"
        return f"The error is {word} for {kind}: {figure}, and the usual range is {low} to {high} dB."


def verdicts(tensors: Iterable[TensorReport]) -> list[Verdict]:
    """One for each group of tensors that have more error than fp32's own, the largest group first."""
    groups = defaultdict(list)
    for tensor in tensors:
        if tensor.scheme and tensor.sqnr_db is not None and tensor.sqnr_db < SAME_VALUES_DB:
            groups[tensor.scheme, tensor.method == CALIBRATED].append(tensor)
    found = [Verdict(scheme, calibrated, members) for (scheme, calibrated), members in sorted(groups.items())]
    return sorted(found, key=lambda verdict: -len(verdict.tensors))


def explanations(found: list[Verdict]) -> Iterator[str]:
    """What a reader should know of figures that are low."""
    if any(verdict.calibrated for verdict in found):
        yield _ON_PURPOSE
    if worse := [tensor for verdict in found if verdict.is_worse for tensor in verdict.tensors]:
        yield _WHAT_TO_DO if all(tensor.method for tensor in worse) else _MAYBE_ON_PURPOSE
