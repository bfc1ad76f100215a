"""What routines do with a chunk. The last two parameters of each function are those of `job.Work`."""

import shlex
from dataclasses import dataclass
from math import isfinite

import numpy as np

from fp8q._checkpoint.importance import Importance
from fp8q._errors import CheckpointError
from fp8q._executor.job import Chunk
from fp8q._executor.packing import narrowed, shared_context, to_coded
from fp8q._kernels.interface import Context, ErrorStats, KernelConfig, Kernels
from fp8q._kernels.swizzle import swizzle
from fp8q._planning.sets import fused_name
from fp8q._weights import Encoding, Part

Amaxes = dict[tuple[str, int], float]  # by fused set and expert


class NotFiniteError(CheckpointError):
    """The same command would only fail again, so its work is not worth keeping."""


@dataclass(frozen=True)
class Quantizer:
    encoding: Encoding
    config: KernelConfig
    amaxes: Amaxes
    importance: Importance | None

    def __call__(self, part: Part, kernels: Kernels, chunk: Chunk) -> list[ErrorStats]:
        scheme, contexts = self.encoding.scheme, self._contexts(chunk.names, part.expert)
        codes, scales, *outer = chunk.stored
        count, rows, _ = codes.shape
        linear = np.empty((count, *scheme.grid(rows, part.columns)), np.uint8) if scheme.swizzled else scales
        if narrow := part.module.scales.dtype in ("BF16", "F16"):
            linear = np.empty((*scales.shape[:2], 2 * scales.shape[2]), np.uint8)
        error_stats = kernels.quantize(chunk.values, self.config, contexts, codes, linear)
        for name, stats in zip(chunk.names, error_stats, strict=True):
            if not stats.finite:
                raise _not_finite(name)
        if scheme.swizzled:
            scales[:] = swizzle(linear)
        if narrow:
            scales[:] = narrowed(linear, part.module.scales.dtype)
        if outer:
            divides = self.encoding.global_scale_divides
            outer[0].view(np.float32)[:, 0, 0] = [c.divisor if divides else c.multiplier for c in contexts]
        return error_stats

    def _contexts(self, names: list[str], expert: int) -> list[Context]:
        contexts = [Context()] * len(names)
        if self.encoding.scheme.needs_amax:
            contexts = [shared_context(self.encoding, self.amaxes[fused_name(name), expert]) for name in names]
        if importance := self.importance:
            return [c._replace(importance=importance.columns(n, expert)) for c, n in zip(contexts, names, strict=True)]
        return contexts


def measure(encoding: Encoding, part: Part, kernels: Kernels, chunk: Chunk) -> list[ErrorStats]:
    return kernels.compare(chunk.values, to_coded(chunk.stored, part, encoding, chunk.values.rows))


def find_amax(kernels: Kernels, chunk: Chunk) -> list[ErrorStats]:
    amaxes = kernels.amax(chunk.values)
    for name, amax in zip(chunk.names, amaxes, strict=True):
        if not isfinite(amax):
            raise _not_finite(name)
    return [ErrorStats(max_abs_error=amax) for amax in amaxes]


def find_difference(kernels: Kernels, chunk: Chunk) -> list[ErrorStats]:
    """A matrix whose bytes differ counts as one stray."""
    source, stored = (array.reshape(len(array), -1) for array in (chunk.values.data, chunk.stored[0]))
    word = np.uint8 if source.shape[1] % 8 else np.uint64
    return [ErrorStats(mismatches=differs) for differs in (source.view(word) != stored.view(word)).any(1).tolist()]


def _not_finite(name: str) -> NotFiniteError:
    return NotFiniteError(
        f"{name} holds NaN or Inf, which cannot be quantized. Mend the source, or keep that tensor as it is with "
        f"--skip {shlex.quote(name)}."
    )
