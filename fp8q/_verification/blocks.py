"""Finding zeroed, misplaced and wrongly scaled rows and blocks, however the codes were chosen.

Error feedback (GPTQ) moves single weights by several steps, and can leave a row with more error than signal. But it
adds noise, and does not multiply or erase the weights. So these tests regress the output on the source. A block here
is the part of one row that shares a scale.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8q._dtypes import DType
from fp8q._kernels.interface import MISMATCH_FROM, Floats
from fp8q._verification.groups import GainByScale

Mask = NDArray[np.bool_]

_LEAST_ERROR = 0.12  # as a share of the signal's energy. No test can fail a row or block with less.
_ZEROED_BELOW = 1e-4  # the output's share of the source's energy
_LEAST_GAIN = 1.6  # a scale is wrong if the output is this many times too large or too small,
_LEAST_R_SQUARED = 0.9  # and that factor explains this much of it,
_LEAST_CONTRAST = 5.0  # and the block has this many times the error of the row's better blocks
_LEAST_SLOPE = 0.5  # a row with a lower slope is not its source's,
_STANDARD_ERRORS = 5.0  # if that is this far from chance


class Blocks(NamedTuple):
    """The same weights in the source and in the output. The last axis is the one that a test runs along."""

    source: Floats
    output: Floats
    scales: Floats  # magnitudes, which broadcast against the weights
    extreme: Mask | None = None  # the weights that have an outermost code, where their size does not show that

    def where(self, mask: Mask) -> "Blocks":
        """The chosen rows or blocks, each flattened: [chosen, weights]."""
        chosen = np.broadcast_arrays(*(array[mask] for array in self if array is not None))
        return Blocks(*(array.reshape(len(array), -1) for array in chosen))

    def without(self, mask: Mask) -> "Blocks":
        return self._replace(source=np.where(mask, 0, self.source), output=np.where(mask, 0, self.output))

    def errors(self) -> Floats:
        return np.abs(self.source - self.output)

    def clipped(self, codes: DType) -> Mask:
        """The weights that are beyond the largest code, as a search may leave them on purpose."""
        size = np.abs(self.output)
        extreme = size >= self.scales * codes.qmax if self.extreme is None else self.extreme & (size > 0)
        return extreme & (np.abs(self.source) > size)

    def sums(self) -> "Sums":
        pairs = (self.source, self.source), (self.source, self.output), (self.output, self.output)
        return Sums(*(np.einsum("...k,...k->...", a, b) for a, b in pairs))


class Sums(NamedTuple):
    """What a regression of ŵ on w through the origin needs."""

    source: Floats  # Σw²
    cross: Floats  # Σwŵ
    output: Floats  # Σŵ²

    @property
    def error(self) -> Floats:
        return self.source - 2 * self.cross + self.output

    @property
    def slope(self) -> Floats:
        return self.cross / self.source

    @property
    def r_squared(self) -> Floats:
        return self.slope * (self.cross / self.output)

    @property
    def wrong_gain(self) -> Mask:
        gain = np.sqrt(self.output / self.source)
        return (gain > _LEAST_GAIN) | (gain < 1 / _LEAST_GAIN) | (self.cross < 0)


class Defect(NamedTuple):
    unit: str  # "row" or "block"
    kind: str  # completes "... has 2 rows"


ZEROED, WRONG_SCALE, UNRELATED = "of zeros in place of weights", "with a wrong scale", "unrelated to the source's"


class Position(NamedTuple):
    matrix: int
    row: int
    column: int


Locate = Callable[[int, int], Position]  # from the numbers of a row and a block, among those that are tested


@dataclass
class Findings:
    """What the tests found in one weight. The sum does not depend on the order of its parts."""

    counts: Counter[Defect] = field(default_factory=Counter)
    first: dict[Defect, Position] = field(default_factory=dict)
    examined: int = 0  # weights
    near_misses: int = 0  # weights that have neither their nearest code nor a mismatch
    unscaled: int = 0  # weights other than zero under a scale of zero
    unscaled_amax: float = 0.0
    unreadable: str = ""  # why it cannot be decoded, as the rest of a sentence that starts with its name
    gains: GainByScale = field(default_factory=GainByScale)  # only of a weight with a g_idx

    def add(self, other: "Findings") -> None:
        self.counts += other.counts
        for defect, place in other.first.items():
            self.first[defect] = min(place, self.first.get(defect, place))
        self.examined += other.examined
        self.near_misses += other.near_misses
        self.unscaled += other.unscaled
        self.unscaled_amax = max(self.unscaled_amax, other.unscaled_amax)
        self.unreadable = self.unreadable or other.unreadable
        self.gains = self.gains.plus(other.gains)


@np.errstate(all="ignore")  # a test whose sums are zero or not finite gives NaN, and so finds nothing
def examine(blocks: Blocks, codes: DType, place: Locate) -> Findings:
    """Run every test on some rows, given as [rows, blocks, weights]."""
    found = Findings()
    # A scale may underflow where weights are negligible, which only the whole tensor can tell.
    if (unscaled := blocks.scales == 0).any():
        lost = np.abs(blocks.source[unscaled[..., 0]])
        found.unscaled, found.unscaled_amax = int(np.count_nonzero(lost)), float(lost.max())
        blocks = blocks.without(unscaled)

    sums = blocks.sums()
    row_sums = Sums(*(each.sum(1) for each in sums))
    faulty_rows = np.zeros(len(blocks.source), bool)
    if (suspects := row_sums.error > _LEAST_ERROR * row_sums.source).any():
        for kind, failed in _test_rows(blocks.where(suspects), codes).items():
            rows = np.flatnonzero(suspects)[failed & ~faulty_rows[suspects]]
            _note(found, Defect("row", kind), place, rows, np.zeros_like(rows))
            faulty_rows[rows] = True

    suspects = _suspect_blocks(sums.source, sums.error)
    suspects[faulty_rows] = False
    if suspects.any():
        rows, numbers = np.nonzero(suspects)
        for kind, failed in _test_blocks(blocks.where(suspects), codes).items():
            _note(found, Defect("block", kind), place, rows[failed], numbers[failed])
    return found


def suspect_rows(signal: Floats, output: Floats, error: Floats) -> NDArray[np.intp]:
    """The only rows in which `examine` can find anything, from each block's Σw², Σŵ² and Σ(w − ŵ)²: [rows, blocks]."""
    rows = np.flatnonzero((error > _LEAST_ERROR * signal).any(1))
    signal, output, error = signal[rows], output[rows], error[rows]
    poor_rows = error.sum(1) > _LEAST_ERROR * signal.sum(1)
    return rows[poor_rows | (_suspect_blocks(signal, error) | (output == 0)).any(1)]


def _suspect_blocks(signal: Floats, error: Floats) -> Mask:
    quartile = (error.shape[1] - 1) // 4
    usual_error = np.partition(error, quartile, axis=1)[:, quartile, None]
    return (error > _LEAST_ERROR * signal) & (error > _LEAST_CONTRAST * usual_error)


def _test_blocks(blocks: Blocks, codes: DType) -> dict[str, Mask]:
    unclipped = blocks.without(blocks.clipped(codes))
    errors = unclipped.errors()
    beyond_rounding = np.count_nonzero(errors > MISMATCH_FROM * blocks.scales, axis=1) >= 2
    sums = blocks.sums()
    zeroed = sums.output < _ZEROED_BELOW * sums.source
    # One weight that feedback moved far must not pass for a wrong scale, so the gain has to hold without it too.
    fit = unclipped.sums()
    rest = unclipped.without(np.arange(errors.shape[1]) == errors.argmax(1, keepdims=True)).sums()
    wrong_scale = fit.wrong_gain & rest.wrong_gain & (fit.r_squared > _LEAST_R_SQUARED)
    return {ZEROED: beyond_rounding & zeroed, WRONG_SCALE: beyond_rounding & wrong_scale & ~zeroed}


def _test_rows(rows: Blocks, codes: DType) -> dict[str, Mask]:
    """The rows that fail each test: a block's tests, and one for a row that is unrelated to its source."""
    unclipped = rows.without(rows.clipped(codes))
    beyond_rounding = np.count_nonzero(unclipped.errors() > MISMATCH_FROM * rows.scales, axis=1) >= 2
    fit = unclipped.sums()
    residual = np.maximum(fit.output - fit.slope * fit.cross, 0)
    standard_error = np.sqrt(residual / fit.source / rows.source.shape[1])
    flat = np.maximum(fit.slope, rows.sums().slope) < _LEAST_SLOPE
    significant = 1 - fit.slope > _STANDARD_ERRORS * standard_error
    return _test_blocks(rows, codes) | {UNRELATED: beyond_rounding & flat & significant}


def _note(found: Findings, defect: Defect, place: Locate, rows: NDArray[np.intp], blocks: NDArray[np.intp]) -> None:
    if len(rows):
        found.counts[defect] = len(rows)
        found.first[defect] = place(int(rows[0]), int(blocks[0]))
