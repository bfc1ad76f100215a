"""Measurements as the finite numbers that results and JSON hold."""

from math import isfinite
from typing import TYPE_CHECKING

from fp8q._dtypes import F32
from fp8q._results import TensorReport
from fp8q._weights import Weight, scheme_name

if TYPE_CHECKING:  # it imports numpy, which a dry run does without
    from fp8q._kernels.interface import ErrorStats

LOWEST_SQNR_DB = -999.0  # stands for an error that is NaN or infinite


def figures(stats: "ErrorStats") -> tuple[float | None, float]:
    """The SQNR in decibels and the largest absolute error, with finite stand-ins for NaN and Inf."""
    sqnr_db = stats.sqnr_db
    if sqnr_db and sqnr_db < LOWEST_SQNR_DB:
        sqnr_db = LOWEST_SQNR_DB
    finite = isfinite(stats.signal + stats.noise + stats.max_abs_error)
    return sqnr_db, stats.max_abs_error if finite else F32.qmax


def report(
    source: Weight, target: Weight, reason: str | None, stats: "ErrorStats | None" = None, method: str | None = None
) -> TensorReport:
    scheme = scheme_name(target)
    sqnr_db, max_abs_error = figures(stats) if stats and scheme else (None, None)
    # Filled as pickle fills it, since a frozen dataclass's own __init__ makes a slow call for each field.
    tensor = object.__new__(TensorReport)
    tensor.__dict__.update(
        name=source.name,
        shape=source.shape,
        scheme=scheme,
        reason=reason,
        input_bytes=source.size,
        output_bytes=target.size,
        sqnr_db=sqnr_db,
        max_abs_error=max_abs_error,
        output_error=None,
        method=method,
    )
    return tensor
