"""Applying smoothing's folds to a source's rows as they are read, so that a job sees the smoothed model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from math import lcm, prod

import numpy as np

from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import FLOATS, DType
from fp8q._executor.job import JobSpec
from fp8q._executor.packing import as_floats, from_floats
from fp8q._folds import LEAST_EXPONENT, Fold
from fp8q._kernels.interface import Bytes, ChannelFactors, Dense
from fp8q._weights import Quantized, Weight

_VALUES_AT_ONCE = 2**17  # keeps the temporary arrays, which are outside the worker's buffer, small


class Smoothing:
    """A model's folds, looked up by weight."""

    def __init__(self, folds: Iterable[Fold] = ()) -> None:
        self._folds: dict[str, list[Fold]] = defaultdict(list)
        for fold in folds:
            for name in set(fold.weights):
                self._folds[name].append(fold)

    def __contains__(self, name: str) -> bool:
        return name in self._folds

    def factors(self, name: str, shape: tuple[int, ...]) -> ChannelFactors:
        factors = ChannelFactors(*(np.ones(size, np.float32) for size in (1, *shape)[-2:]))
        for fold in self._folds[name]:
            digits = np.frombuffer(fold.exponents.encode(), np.uint8).astype(np.int32) - ord("0")
            powers = np.ldexp(np.float32(1), digits + LEAST_EXPONENT)
            if axis := fold.divided.get(name):
                factors[axis][-len(powers) :] /= powers
            if axis := fold.multiplied.get(name):
                heads = powers.reshape(-1, fold.head_size)
                factors[axis][:] *= heads.repeat(shape[axis] // len(powers), axis=0).ravel()
        return factors

    def in_parts(self, specs: Iterable[JobSpec], target: Quantized) -> Iterable[JobSpec]:
        """Smooth the source's rows in specs that take one of the target's stored matrices each."""
        if not self._folds:
            return specs
        scalers = (partial(self._scale_rows, target.shape, target.transposed, p.first_row) for p in target.parts())
        return (replace(spec, smooth=smooth) for spec, smooth in zip(specs, scalers, strict=True))

    def in_matrices(self, specs: Iterable[JobSpec], source: Weight) -> Iterable[JobSpec]:
        """Smooth the source's rows in specs that take one of its own matrices each."""
        if not self._folds:
            return specs
        smooth = partial(self._scale_rows, source.shape, isinstance(source, Quantized) and source.transposed, 0)
        return (replace(spec, smooth=smooth) for spec in specs)

    def in_bytes(self, specs: Iterable[JobSpec], source: Weight) -> Iterable[JobSpec]:
        """Smooth the source's values in specs that take a plain tensor as bytes."""
        if not (self._folds and isinstance(source, Tensor) and source.dtype in FLOATS):
            return specs
        dtype = FLOATS[source.dtype]
        smooth = partial(self._scale_bytes, source.shape, dtype)
        return (replace(spec, smooth=smooth, multiple=lcm(spec.multiple, dtype.bits // 8)) for spec in specs)

    def _scale_rows(
        self, shape: tuple[int, ...], transposed: bool, offset: int, names: list[str], first: int, values: Dense
    ) -> None:
        for name, matrix in zip(names, values.data, strict=True):
            if name in self:
                factors = self.factors(name, shape)
                rows, columns = reversed(factors) if transposed else factors
                _multiply(matrix, values.dtype, ChannelFactors(rows[offset + first :][: len(matrix)], columns))

    def _scale_bytes(self, shape: tuple[int, ...], dtype: DType, names: list[str], first: int, values: Dense) -> None:
        size = dtype.bits // 8
        for name, data in zip(names, values.data, strict=True):
            if name not in self:
                continue
            factors, rest = self.factors(name, shape), data.reshape(-1)
            for rows, columns in _rectangles(first // size, (first + rest.size) // size, shape[-1]):
                block = ChannelFactors(factors.rows.take(rows, mode="wrap"), factors.columns[columns])
                matrix, rest = np.split(rest, [prod(map(len, block)) * size])
                _multiply(matrix.reshape(len(rows), -1), dtype, block)


def _rectangles(start: int, stop: int, width: int) -> Iterator[tuple[range, slice]]:
    """A flat range of a matrix's values, as the end of one row, some whole rows and the start of another."""
    while start < stop:
        row, column = divmod(start, width)
        columns = min(width - column, stop - start)
        rows = (stop - start) // width if columns == width else 1
        yield range(row, row + rows), slice(column, column + columns)
        start += rows * columns


def _multiply(matrix: Bytes, dtype: DType, factors: ChannelFactors) -> None:
    step = max(1, _VALUES_AT_ONCE // len(factors.columns))
    for start in range(0, len(matrix), step):
        rows = slice(start, start + step)
        with np.errstate(all="ignore"):  # NaN and Inf are reported by what reads them next
            values = as_floats(matrix[rows], dtype.name) * (factors.rows[rows, None] * factors.columns)
            matrix[rows] = from_floats(values.view(np.uint8), dtype.name)
