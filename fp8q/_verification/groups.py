"""Finding a wrong `g_idx`, which decodes each column with the scale of another group.

Its error is no larger than GPTQ's own. But a block then comes out too large where its scale is large for its row, and
too small where it is small. Rounding and error feedback leave a block's gain near 1, whatever its scale.
"""

from math import sqrt
from typing import NamedTuple

import numpy as np

from fp8q._kernels.interface import Floats

_SAMPLED_ROWS = 256
_MOST_SLOPE = 0.5  # of the gain on the scale, in logarithms. It is 0 if every column is right, and 1 if none is.
_STANDARD_ERRORS = 5.0
_MOST_GAIN = 4.0  # so that a few blocks of zeros do not decide the slope


class GainByScale(NamedTuple):
    """The sums for a regression of y, the log of a block's gain, on x, the log of its scale. Each row is centred."""

    xx: float = 0.0
    xy: float = 0.0
    yy: float = 0.0
    freedom: int = 0

    def plus(self, other: "GainByScale") -> "GainByScale":
        return GainByScale(self.xx + other.xx, self.xy + other.xy, self.yy + other.yy, self.freedom + other.freedom)

    @property
    def has_wrong_groups(self) -> bool:
        if not self.xx:
            return False
        slope = self.xy / self.xx
        residual = max(self.yy - slope * self.xy, 0)
        standard_error = sqrt(residual / self.freedom / self.xx)
        return slope > max(_MOST_SLOPE, _STANDARD_ERRORS * standard_error)


@np.errstate(all="ignore")
def gain_by_scale(scales: Floats, source: Floats, output: Floats, error: Floats) -> GainByScale:
    """From each block's scale, Σw², Σŵ² and Σ(w − ŵ)². All are [rows, blocks]."""
    sample = slice(None, None, -(-len(scales) // _SAMPLED_ROWS))
    cross = (source[sample] + output[sample] - error[sample]) / 2
    x = np.log(np.abs(scales[sample]))
    y = np.log(np.clip(cross / source[sample], 1 / _MOST_GAIN, _MOST_GAIN))
    usable = np.isfinite(x + y).all(axis=1)
    x, y = (each[usable] - each[usable].mean(axis=1, keepdims=True) for each in (x, y))
    return GainByScale(float((x * x).sum()), float((x * y).sum()), float((y * y).sum()), x.size - len(x))
