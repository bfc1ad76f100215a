"""What jobs do with a chunk. The last four parameters of each function are those of `job.Work`."""

import shlex
from collections.abc import Callable
from math import isfinite
from typing import NamedTuple

import numpy as np

from fp8q._checkpoint.weights import Encoding, Part, Quantized
from fp8q._engine.coded import narrowed, to_coded
from fp8q._errors import CheckpointError
from fp8q._kernels.interface import Bytes, Context, Dense, Deviation, Kernels, Recipe
from fp8q._kernels.swizzle import swizzle


class NotFiniteError(CheckpointError):
    """The same command would only fail again, so its work is not worth keeping."""


class Quantizing(NamedTuple):
    target: Quantized
    recipe: Recipe
    context: Callable[[int], Context]  # by expert; made when needed, since importance is read from disk


def quantize(
    how: Quantizing, part: Part, kernels: Kernels, first: int, values: Dense, stored: list[Bytes]
) -> Deviation:
    encoding, context = how.target.encoding, how.context(part.expert)
    codes, scales, *outer = stored
    linear = np.empty(encoding.scheme.grid(len(codes), part.columns), np.uint8) if encoding.scheme.swizzled else scales
    if narrow := part.module.scales.dtype in ("BF16", "F16"):
        linear = np.empty((len(scales), 2 * scales.shape[1]), np.uint8)
    deviation = kernels.quantize(values, how.recipe, context, codes, linear)
    if not deviation.finite:
        raise _not_finite(how.target.name)
    if encoding.scheme.swizzled:
        scales[:] = swizzle(linear)
    if narrow:
        scales[:] = narrowed(linear, part.module.scales.dtype)
    if outer:
        outer[0].view(np.float32)[:] = context.divisor if encoding.global_scale_divides else context.multiplier
    return deviation


def compare(
    encoding: Encoding, part: Part, kernels: Kernels, first: int, values: Dense, stored: list[Bytes]
) -> Deviation:
    return kernels.compare(values, to_coded(stored, part, encoding, len(values.data)))


def find_peak(name: str, kernels: Kernels, first: int, values: Dense, stored: list[Bytes]) -> Deviation:
    if not isfinite(peak := kernels.peak(values)):
        raise _not_finite(name)
    return Deviation(worst=peak)


def find_difference(kernels: Kernels, first: int, values: Dense, stored: list[Bytes]) -> Deviation:
    """A chunk whose bytes differ counts as one stray."""
    word = np.uint8 if values.data.size % 8 else np.uint64
    return Deviation(strays=not np.array_equal(values.data.ravel().view(word), stored[0].ravel().view(word)))


def _not_finite(name: str) -> NotFiniteError:
    return NotFiniteError(
        f"{name} holds NaN or Inf, which cannot be quantized. Mend the source, or keep that tensor as it is with "
        f"--skip {shlex.quote(name)}."
    )
