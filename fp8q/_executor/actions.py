"""What a job does with each chunk of rows, between reading and writing."""

import shlex
from dataclasses import dataclass
from math import isfinite
from typing import ClassVar, NamedTuple

import numpy as np

from fp8q._checkpoint.importance import Importance
from fp8q._dtypes import F32
from fp8q._errors import CheckpointError
from fp8q._executor import packing
from fp8q._executor.packing import Stored, Unpacked
from fp8q._executor.views import WorkerBuffer
from fp8q._kernels.config import KernelConfig
from fp8q._kernels.interface import Context, Dense, ErrorStats, Floats, Kernels
from fp8q._weights import Encoding, Part

Amaxes = dict[tuple[str, int], float]  # by weight and expert: the largest magnitude in its fused set


class NotFiniteError(CheckpointError):
    """The source holds NaN or Inf. The same command would only fail again, so its work is not worth keeping."""

    @classmethod
    def in_tensor(cls, name: str) -> "NotFiniteError":
        return cls(
            f"{name} holds NaN or Inf, which cannot be quantized. Repair the source, or keep that tensor as it is with "
            f"--skip {shlex.quote(name)}."
        )


class Chunk(NamedTuple):
    """The same rows of one or more weights. Each array has a matrix for each weight."""

    names: list[str]
    first: int  # the first row's number
    values: Dense  # the source's
    stored: Stored  # the target's
    given: Unpacked | None  # the codes that the target is to hold, where they exist already
    buffer: WorkerBuffer  # it has room for what `unpack` makes of `stored`


class Action:
    name: ClassVar[str]  # in a journal
    writes: ClassVar[bool] = False  # whether the target's tensors are written, and not read
    is_trial: ClassVar[bool] = False  # they are neither: the action only fills their buffers
    needs_kernels: ClassVar[bool] = False

    def __call__(self, kernels: Kernels, chunk: Chunk) -> list[ErrorStats]:
        """Process a chunk, and return the error of each weight in it."""
        return [ErrorStats()] * len(chunk.names)


class Checksum(Action):
    """Only read the target. The worker checksums all that it reads or writes."""

    name = "checksum"


class CopyRows(Action):
    """Write the source's rows as they are, from the buffer that they were read or decoded into."""

    name, writes = "copy", True


@dataclass(frozen=True)
class QuantizeRows(Action):
    """Round each value to its nearest code."""

    name, writes, needs_kernels = "quantize", True, True

    encoding: Encoding
    config: KernelConfig
    amaxes: Amaxes
    importance: Importance | None
    part: Part

    def __call__(self, kernels: Kernels, chunk: Chunk) -> list[ErrorStats]:
        contexts = self._contexts(chunk.names)
        codes = chunk.stored["codes"]
        scales = packing.scales_buffer(chunk.stored, self.part, self.encoding)
        errors = kernels.quantize(chunk.values, self.config, contexts, codes, scales)
        _require_finite(chunk.names, errors)
        unpacked = Unpacked(codes, scales, packing.global_scales(contexts, self.encoding))
        packing.pack(unpacked, self.part, self.encoding, chunk.stored)
        return errors

    def _contexts(self, names: list[str]) -> list[Context]:
        expert = self.part.expert
        contexts = [Context()] * len(names)
        if self.encoding.scheme.needs_amax:
            contexts = packing.shared_contexts(self.encoding, [self.amaxes[name, expert] for name in names])
        if self.importance:
            columns = [self.importance.columns(name, expert) for name in names]
            contexts = [context._replace(importance=each) for context, each in zip(contexts, columns, strict=True)]
        return contexts


@dataclass(frozen=True)
class RepackRows(Action):
    """Store codes and scales that exist already in the target's form, and measure them against the source."""

    name, writes, needs_kernels = "repack", True, True

    given_encoding: Encoding
    encoding: Encoding
    part: Part

    def __call__(self, kernels: Kernels, chunk: Chunk) -> list[ErrorStats]:
        given = chunk.given
        assert given
        packing.require_regular(given)
        if self.encoding.scheme.scales == F32:  # it may be given as powers of two, in E8M0
            floats = packing.scale_values(given.scales, self.given_encoding.scheme.scales)
            given = given._replace(scales=self._for_each_group(floats).view(np.uint8))
        divides = self.encoding.global_scale_divides
        if given.global_scale is not None and self.given_encoding.global_scale_divides != divides:
            with np.errstate(all="ignore"):  # a damaged scale is found when the error is measured
                given = given._replace(global_scale=np.reciprocal(given.global_scale))
        packing.pack(given, self.part, self.encoding, chunk.stored)
        errors = MeasureError(self.encoding, self.part)(kernels, chunk)
        _require_finite(chunk.names, errors)
        return errors

    def _for_each_group(self, scales: Floats) -> Floats:
        """Repeat the given scales where the target's groups are shorter than theirs."""
        given_columns, columns = self.given_encoding.scheme.block[1], self.encoding.scheme.block[1]
        if given_columns == columns:
            return scales
        starts = np.arange(0, self.part.columns, columns)
        return scales.take(starts // (given_columns or self.part.columns), axis=-1)


@dataclass(frozen=True)
class MeasureError(Action):
    """Compare a quantized target's values with the source's."""

    name, needs_kernels = "measure", True

    encoding: Encoding
    part: Part

    def __call__(self, kernels: Kernels, chunk: Chunk) -> list[ErrorStats]:
        unpacked = packing.unpack(chunk.stored, self.part, self.encoding, chunk.values.rows, chunk.buffer)
        return kernels.compare(chunk.values, packing.to_coded(unpacked, self.encoding))


class FindAmax(Action):
    """Find the source's largest magnitude, which `amax_in` reads from a piece's result.

    A journal keeps only an `ErrorStats` for each piece, so the amax is stored in the field that is totalled by maximum.
    """

    name, needs_kernels = "amax", True

    def __call__(self, kernels: Kernels, chunk: Chunk) -> list[ErrorStats]:
        return [ErrorStats(max_abs_error=amax) for amax in finite_amaxes(kernels, chunk)]

    @staticmethod
    def amax_in(stats: ErrorStats) -> float:
        return stats.max_abs_error


class CompareBytes(Action):
    """Compare a plain target with the source. A chunk that differs counts as one mismatch."""

    name = "compare bytes"

    def __call__(self, kernels: Kernels, chunk: Chunk) -> list[ErrorStats]:
        [stored] = chunk.stored.values()
        source, target = (array.reshape(len(array), -1) for array in (chunk.values.data, stored))
        word = np.uint8 if source.shape[1] % 8 else np.uint64
        differing = (source.view(word) != target.view(word)).any(axis=1)
        return [ErrorStats(mismatches=differs) for differs in differing.tolist()]


def finite_amaxes(kernels: Kernels, chunk: Chunk) -> list[float]:
    """Each weight's largest magnitude in this chunk. Raises if one holds NaN or Inf."""
    amaxes = kernels.amax(chunk.values)
    for name, amax in zip(chunk.names, amaxes, strict=True):
        if not isfinite(amax):
            raise NotFiniteError.in_tensor(name)
    return amaxes


def _require_finite(names: list[str], errors: list[ErrorStats]) -> None:
    for name, error in zip(names, errors, strict=True):
        if not error.finite:
            raise NotFiniteError.in_tensor(name)
