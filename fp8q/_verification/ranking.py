"""Which tensors have clearly more error than the rest, by the best measure that the run took."""

from collections.abc import Sequence
from typing import NamedTuple

from fp8q._results import Mix, TensorReport
from fp8q._schemes import ALL_SCHEMES
from fp8q._text import counted, decibels, percent
from fp8q._verification.usual import verdicts

_BELOW_MEDIAN_DB = 1.0
TIMES_THE_MEAN = 3
OUTPUT_ERROR = "share of the output error"


class Standout(NamedTuple):
    name: str
    figure: str
    tensor: TensorReport | None  # None for a fused set


class Ranking(NamedTuple):
    measure: str
    rule: str | None  # what it takes to stand out; None if all are listed
    standouts: list[Standout]  # the worst first
    unit: str = "tensor"

    @property
    def sentence(self) -> str:
        if self.rule is None:
            return f"These have the lowest {self.measure}."
        if not self.standouts:
            return f"Nothing stands out by {self.measure}: no {self.unit} is {self.rule}."
        count = len(self.standouts)
        return (
            f"{counted(count, self.unit)} {'stands' if count == 1 else 'stand'} out by {self.measure}, at {self.rule}."
        )


def rank(tensors: Sequence[TensorReport], mix: Mix | None, failed: bool = False) -> Ranking | None:
    """The tensors or sets that stand out, or None if no error was measured.

    If `verify` has failed, every tensor is listed by its SQNR, since none stands out where all are equally bad.
    """
    if failed and (lowest := _lowest_first(tensors)):
        return Ranking("SQNR", None, lowest)
    return _by_kl(mix) or _by_output_error(tensors) or _by_sqnr(tensors)


def output_shares(tensors: Sequence[TensorReport]) -> dict[str, float]:
    """Each calibrated tensor's share of the error in the layers' outputs, by name."""
    return _shares({tensor.name: tensor.output_error for tensor in tensors})


def _by_kl(mix: Mix | None) -> Ranking | None:
    if mix is None or mix.ranked_by != "kl":
        return None
    # A set's effect is that of its 4-bit form, so it says nothing of one that was widened.
    narrow = (each for each in mix.sets if each.scheme in ALL_SCHEMES and ALL_SCHEMES[each.scheme].codes.bits == 4)
    shares = _shares({each.name: each.effect for each in narrow})
    return _by_share("share of the KL divergence from 4 bits", "set", shares, {})


def _by_output_error(tensors: Sequence[TensorReport]) -> Ranking | None:
    calibrated = [tensor for tensor in tensors if tensor.output_error is not None]
    return _by_share(OUTPUT_ERROR, "tensor", output_shares(calibrated), {tensor.name: tensor for tensor in calibrated})


def _by_share(measure: str, unit: str, shares: dict[str, float], tensors: dict[str, TensorReport]) -> Ranking | None:
    if not shares:
        return None
    least = TIMES_THE_MEAN / len(shares)
    names = sorted((name for name in shares if shares[name] > least), key=lambda name: -shares[name])
    standouts = [Standout(name, percent(shares[name]), tensors.get(name)) for name in names]
    return Ranking(measure, f"over {TIMES_THE_MEAN} times the mean", standouts, unit)


def _by_sqnr(tensors: Sequence[TensorReport]) -> Ranking | None:
    """Each is compared with its own scheme, or all the 4-bit tensors of a mix would stand out."""
    groups = [verdict for verdict in verdicts(tensors) if not verdict.calibrated]
    if not groups:
        return None
    low = []
    for group in groups:
        least = group.median_db - _BELOW_MEDIAN_DB
        low += [tensor for tensor in group.tensors if (tensor.sqnr_db or 0) < least]
    return Ranking("SQNR", f"over {_BELOW_MEDIAN_DB:g} dB below the scheme's median", _lowest_first(low))


def _lowest_first(tensors: Sequence[TensorReport]) -> list[Standout]:
    measured = sorted((tensor for tensor in tensors if tensor.sqnr_db is not None), key=lambda each: each.sqnr_db or 0)
    return [Standout(tensor.name, decibels(tensor.sqnr_db), tensor) for tensor in measured]


def _shares(amounts: dict[str, float | None]) -> dict[str, float]:
    measured = {name: max(0.0, amount) for name, amount in amounts.items() if amount is not None}
    total = sum(measured.values())
    return {name: amount / total for name, amount in measured.items()} if total else {}
