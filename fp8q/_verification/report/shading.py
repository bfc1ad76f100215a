"""What the heat map's colours stand for. An even result is pale, so that noise does not look like a pattern."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fp8q._results import TensorReport
from fp8q._text import decibels, percent
from fp8q._verification.ranking import TIMES_THE_MEAN, output_shares

_LEAST_SPAN_DB = 6.0  # the darkest colour always stands for at least twice the error of the lightest


class Shading(NamedTuple):
    measure: str
    tensors: Sequence[TensorReport]  # the worst first
    heat: Callable[[TensorReport], float]  # from 0, the lightest, to 1
    figure: Callable[[TensorReport], str]
    darkest: str
    lightest: str


def shade(tensors: Sequence[TensorReport], failed: bool) -> Shading:
    """`tensors` have the lowest SQNR first. The output error is from calibration, so it does not show later damage."""
    shares = output_shares(tensors)
    return _by_output_error(tensors, shares) if shares and not failed else _by_sqnr(tensors)


def _by_output_error(tensors: Sequence[TensorReport], shares: dict[str, float]) -> Shading:
    most = min(1.0, max(*shares.values(), 2 * TIMES_THE_MEAN / len(shares)))
    return Shading(
        measure="Share of the output error",
        tensors=sorted((tensor for tensor in tensors if tensor.name in shares), key=lambda each: -shares[each.name]),
        heat=lambda tensor: shares[tensor.name] / most,
        figure=lambda tensor: percent(shares[tensor.name]),
        darkest=percent(most),
        lightest="0%",
    )


def _by_sqnr(tensors: Sequence[TensorReport]) -> Shading:
    figures = [max(0.0, tensor.sqnr_db) for tensor in tensors if tensor.sqnr_db is not None]
    high = max(figures, default=0.0)
    low = min([*figures, high - _LEAST_SPAN_DB])
    return Shading(
        measure="SQNR",
        tensors=tensors,
        heat=lambda tensor: 0 if tensor.sqnr_db is None else min(1, (high - tensor.sqnr_db) / (high - low)),
        figure=lambda tensor: decibels(tensor.sqnr_db),
        darkest=decibels(low),
        lightest=decibels(high),
    )
