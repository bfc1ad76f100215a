"""What routines do with a chunk. The last two parameters of each function are those of `job.Work`."""

import shlex
from collections.abc import Callable
from math import isfinite
from typing import NamedTuple

import numpy as np

from fp8q._checkpoint.weights import Encoding, Part
from fp8q._engine.coded import narrowed, to_coded
from fp8q._engine.job import Chunk
from fp8q._errors import CheckpointError
from fp8q._kernels.interface import Context, Deviation, Kernels, Recipe
from fp8q._kernels.swizzle import swizzle


class NotFiniteError(CheckpointError):
    """The same command would only fail again, so its work is not worth keeping."""


class Quantizing(NamedTuple):
    encoding: Encoding
    recipe: Recipe
    contexts: Callable[[list[str], int], list[Context]]  # for names and an expert; late, as importance is on disk


def quantize(how: Quantizing, part: Part, kernels: Kernels, chunk: Chunk) -> list[Deviation]:
    scheme, contexts = how.encoding.scheme, how.contexts(chunk.names, part.expert)
    codes, scales, *outer = chunk.stored
    count, rows, _ = codes.shape
    linear = np.empty((count, *scheme.grid(rows, part.columns)), np.uint8) if scheme.swizzled else scales
    if narrow := part.module.scales.dtype in ("BF16", "F16"):
        linear = np.empty((*scales.shape[:2], 2 * scales.shape[2]), np.uint8)
    deviations = kernels.quantize(chunk.values, how.recipe, contexts, codes, linear)
    for name, deviation in zip(chunk.names, deviations, strict=True):
        if not deviation.finite:
            raise _not_finite(name)
    if scheme.swizzled:
        scales[:] = swizzle(linear)
    if narrow:
        scales[:] = narrowed(linear, part.module.scales.dtype)
    if outer:
        divides = how.encoding.global_scale_divides
        outer[0].view(np.float32)[:, 0, 0] = [c.divisor if divides else c.multiplier for c in contexts]
    return deviations


def compare(encoding: Encoding, part: Part, kernels: Kernels, chunk: Chunk) -> list[Deviation]:
    return kernels.compare(chunk.values, to_coded(chunk.stored, part, encoding, chunk.values.rows))


def find_peak(kernels: Kernels, chunk: Chunk) -> list[Deviation]:
    peaks = kernels.peak(chunk.values)
    for name, peak in zip(chunk.names, peaks, strict=True):
        if not isfinite(peak):
            raise _not_finite(name)
    return [Deviation(worst=peak) for peak in peaks]


def find_difference(kernels: Kernels, chunk: Chunk) -> list[Deviation]:
    """A matrix whose bytes differ counts as one stray."""
    source, stored = (array.reshape(len(array), -1) for array in (chunk.values.data, chunk.stored[0]))
    word = np.uint8 if source.shape[1] % 8 else np.uint64
    return [Deviation(strays=differs) for differs in (source.view(word) != stored.view(word)).any(1).tolist()]


def _not_finite(name: str) -> NotFiniteError:
    return NotFiniteError(
        f"{name} holds NaN or Inf, which cannot be quantized. Mend the source, or keep that tensor as it is with "
        f"--skip {shlex.quote(name)}."
    )
