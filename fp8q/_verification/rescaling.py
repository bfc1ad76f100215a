"""Checking a model whose channels another tool rescaled before it rounded them, as AWQ and SmoothQuant do.

Such a method multiplies a linear's columns by some factors, and divides the norm or the linear before it by them. The
checkpoint does not record the factors. So they are fitted, and each weight is compared with its source times them.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fp8q._checkpoint.folder import Folder
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import FLOATS
from fp8q._executor.packing import as_floats
from fp8q._executor.specs import Pair
from fp8q._kernels.interface import ChannelFactors, Coded, Dense, Floats, Kernels
from fp8q._planning.experts import expert_layer
from fp8q._text import counted, listed
from fp8q._verification.decoding import decode
from fp8q._weights import module_name

_SAMPLED_ROWS, _SAMPLED_BLOCKS, _ROUNDS = 64, 5, 3
_WIDE = 4096  # with more columns, half as many rows are sampled, since the sample is outside the worker's buffer
_LEAST_FACTOR = 2.0**-5  # of the median one, so that a column of zeros does not pass for a rescaled one
# No linear reads these linears' outputs directly, so their rows are never rescaled.
_ROWS_KEPT = ("q_proj", "k_proj", "o_proj", "out_proj", "gate_proj", "down_proj", "w1", "w2")
_AFTER_A_NORM = ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj")
_LAYER = re.compile(r".*?\.\d+\.")
_TOLERANCE, _NOISE = 0.3, 0.1  # of a fitted factor: as a share of itself, and of the median one
_MOST_MISSES = 0.2  # the share of a norm's channels that may lie outside that


class _Norm(NamedTuple):
    """A vector that may be a norm's weight, in the source and in the output."""

    source: Floats
    output: Floats


class Rescaling:
    """Fits the factors as `verify` reads the weights, and then checks that the norms undo them."""

    def __init__(self, method: str) -> None:
        self._method = method
        self._column_factors: dict[str, Floats] = {}  # by weight

    def fit(self, kernels: Kernels, name: str, values: Dense, coded: Coded, keep: bool) -> ChannelFactors:
        """The factors that take one matrix of the source to the output's. `keep` remembers those of the columns."""
        count = min(values.rows, _SAMPLED_ROWS if values.columns <= _WIDE else _SAMPLED_ROWS // 2)
        rows = np.linspace(0, values.rows - 1, count).astype(np.intp)
        with np.errstate(all="ignore"):  # NaN and Inf are reported by what measures the error
            columns = _fit_columns(*decode(kernels, values, coded, rows), _keeps_rows(name))
            factors = ChannelFactors(np.ones(values.rows, np.float32), columns)
            if not _keeps_rows(name):
                factors = factors._replace(rows=_fit_rows(values, coded, factors))
        if keep and (expert_layer(name) is None or ".experts.0." in name):  # a layer's experts all follow one norm
            self._column_factors[name] = columns
        return factors

    def may_change(self, weight: Tensor) -> bool:
        """Whether the method may have changed this unquantized tensor. It leaves all that is outside the layers."""
        return weight.dtype in FLOATS and _layer(weight.name) is not None

    def notice(self, changed: list[str]) -> str:
        also = f". It also changed {counted(len(changed), 'unquantized tensor')}: {listed(changed)}" if changed else ""
        return (
            f"{self._method} moves scales between layers, so this checkpoint's weights differ from the source's by "
            f"design{also}. Each quantized weight was compared with its source after fitting a factor to each "
            "channel. To check the whole model's output, run `fp8q eval`."
        )

    def problems(self, pairs: list[Pair], changed: list[str], source: Folder, output: Folder) -> Iterator[str]:
        """Where the factors and the norms disagree. `changed` names the unquantized tensors that differ."""
        kept = [(a, b) for a, b in pairs if isinstance(a, Tensor) and isinstance(b, Tensor) and self.may_change(b)]
        vectors = defaultdict(list)
        for original, tensor in kept:
            if len(tensor.shape) == 1:
                vectors[_layer(tensor.name)].append((original, tensor))
        fitted: dict[str | None, list[str]] = defaultdict(list)
        for name in sorted(self._column_factors):
            fitted[_layer(name)].append(name)
        changed_names = set(changed)
        # A norm may serve a linear that stayed dense, whose factors are not fitted.
        unknown = {_layer(w.name) for _, w in kept if len(w.shape) > 1 and w.name in changed_names}
        for layer in (layer for layer in fitted if layer is not None):
            norms = {b.name: _Norm(_read(source, a), _read(output, b)) for a, b in vectors[layer]}
            suspects = set() if layer in unknown else changed_names
            yield from self._layer_problems(fitted[layer], norms, suspects)

    def _layer_problems(self, weights: list[str], norms: dict[str, _Norm], suspects: set[str]) -> Iterator[str]:
        unexplained = {name for name in norms if name in suspects and name.endswith("norm.weight")}
        widths = set()
        for name in weights:
            factors, exact = self._column_factors[name], _keeps_rows(name)
            undoing = {norm for norm in norms if _undoes(norms[norm], factors, exact)}
            unexplained -= undoing
            if _leaf(name) in _AFTER_A_NORM:
                widths.add(len(factors))
                unchanged = _Norm(np.ones_like(factors), np.ones_like(factors))
                if not undoing and not _undoes(unchanged, factors, exact):
                    yield f"{name} has rescaled columns, and no norm undoes that: a scale or a norm is wrong."
        for name, norm in norms.items():
            if not np.isfinite(norm.output).all() and np.isfinite(norm.source).all():
                yield f"{name} holds NaN or Inf."
            elif name in unexplained and len(norm.output) in widths:
                yield f"{name} differs from the source's, and the weights of its layer do not make up for that."


def _fit_columns(source: Floats, output: Floats, rows_kept: bool) -> Floats:
    """The c that minimises Σ(ŵᵢⱼ − rᵢ wᵢⱼ cⱼ)², by alternating least squares. `rows_kept` holds r at 1."""
    cross, energy = np.multiply(source, output, out=output), np.square(source, out=source)
    rows = np.ones(len(source), np.float32)
    for number in range(1 if rows_kept else _ROUNDS):
        columns = _usable(np.einsum("i,ij->j", rows, cross) / np.einsum("i,ij->j", rows * rows, energy))
        if number < _ROUNDS - 1 and not rows_kept:
            rows = _usable(np.einsum("ij,j->i", cross, columns) / np.einsum("ij,j->i", energy, columns * columns))
    return columns


def _fit_rows(values: Dense, coded: Coded, factors: ChannelFactors) -> Floats:
    """Each row's factor is that of a median block, so a block with a wrong scale still stands out."""
    from fp8q._kernels.cpu.block_errors import measure  # loading LLVM takes time and memory

    found = measure(values, coded, factors, _SAMPLED_BLOCKS)
    gains = np.sort(np.sqrt(found.output / found.source), axis=1)[:, found.source.shape[1] // 2]
    return np.where(np.isfinite(gains) & (gains > 0), gains, np.float32(1))


def _usable(factors: Floats) -> Floats:
    """The factors, all finite and positive."""
    finite = np.isfinite(factors)
    median = np.median(factors[finite]) if finite.any() else 0
    if not median > 0:
        return np.ones_like(factors)
    return np.where(finite, np.maximum(factors, median * np.float32(_LEAST_FACTOR)), median)


@np.errstate(all="ignore")
def _undoes(norm: _Norm, factors: Floats, exact: bool) -> bool:
    """Whether the norm was divided by these factors. Unless `exact`, they are known only up to a constant."""
    if len(norm.source) != len(factors):
        return False
    for offset in (0, 1):  # Gemma's norms multiply by 1 + weight
        divisors = (norm.source + offset) / (norm.output + offset)
        known = np.isfinite(divisors)
        if not known.any():
            continue
        divisors, fitted = divisors[known], factors[known]
        fitted = fitted if exact else fitted * np.median(divisors / fitted)
        within = np.abs(fitted - divisors) <= _TOLERANCE * divisors + _NOISE * np.median(divisors)
        if within.mean() >= 1 - _MOST_MISSES:
            return True
    return False


def _read(folder: Folder, tensor: Tensor) -> Floats:
    return as_floats(np.frombuffer(folder.read(tensor.file, tensor.offset, tensor.size), np.uint8), tensor.dtype)


def _leaf(name: str) -> str:
    return module_name(name).rpartition(".")[2]


def _keeps_rows(name: str) -> bool:
    return _leaf(name) in _ROWS_KEPT


def _layer(name: str) -> str | None:
    """A name up to its first number."""
    match = _LAYER.match(name)
    return match[0] if match else None
