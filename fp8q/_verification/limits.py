"""How close to its source a weight has to be, by the method that made it."""

from typing import NamedTuple

from fp8q._output.manifest import Entry
from fp8q._planning.plan import Gptq, Repack, Round
from fp8q._weights import Quantized


class Limits(NamedTuple):
    min_sqnr_db: dict[int, float]  # by the bits in a code
    nearest_codes: bool  # each weight was given the code nearest to it
    own_blocks: bool = True  # it was rounded only in these blocks, so none of them has lost its weights


SAME_VALUES_DB = 100.0  # exact, but for fp32's own rounding
# No manifest names this. It is a weight that was rounded twice, perhaps first to 4 bits, against the unquantized one.
REQUANTIZED = "requantized"

_ROUNDED = Limits(min_sqnr_db={8: 20.0, 4: 12.0}, nearest_codes=True)
_BY_METHOD = {
    Round.name: _ROUNDED,
    Gptq.name: Limits(min_sqnr_db={8: 14.0, 4: 6.0}, nearest_codes=False),
    REQUANTIZED: Limits(min_sqnr_db={8: 6.0, 4: 6.0}, nearest_codes=False, own_blocks=False),
    Repack.name: Limits(min_sqnr_db={8: SAME_VALUES_DB, 4: SAME_VALUES_DB}, nearest_codes=True),
}


def recorded_method(entry: Entry) -> str | None:
    """A weight's method, or None if the manifest names one from a later release."""
    method = entry.method or Round.name  # older manifests name none
    return method if method in _BY_METHOD else None


def limits_for(method: str | None) -> Limits:
    """A method's limits. One that is unrecorded or unknown gets those of plain rounding."""
    return _BY_METHOD.get(method or "", _ROUNDED)


def least_sqnr_db(weight: Quantized, method: str | None = None) -> float:
    return limits_for(method).min_sqnr_db[weight.encoding.scheme.codes.bits]
