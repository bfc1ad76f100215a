"""Measurements as the finite numbers that results and JSON hold."""

from math import isfinite

from fp8q._checkpoint.weights import Quantized, Weight, scheme_name
from fp8q._elements import F32
from fp8q._kernels.interface import Deviation
from fp8q._results import TensorReport

LOWEST_SQNR_DB = -999.0  # stands for an error that is NaN or infinite
_MIN_SQNR_DB = {8: 20.0, 4: 12.0}  # by the bits in a code


def least_sqnr_db(weight: Quantized) -> float:
    """What any healthy tensor reaches."""
    return _MIN_SQNR_DB[weight.encoding.scheme.codes.bits]


def figures(deviation: Deviation) -> tuple[float | None, float]:
    """The SQNR in decibels, and the largest error."""
    sqnr_db = deviation.sqnr_db
    finite = deviation.finite and isfinite(deviation.worst)
    return sqnr_db and max(sqnr_db, LOWEST_SQNR_DB), deviation.worst if finite else F32.top


def report(source: Weight, target: Weight, reason: str | None, deviation: Deviation | None = None) -> TensorReport:
    scheme = scheme_name(target)
    measured = figures(deviation) if deviation and scheme else ()
    return TensorReport(source.name, source.shape, scheme, reason, source.size, target.size, *measured)
