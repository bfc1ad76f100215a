"""Checking a model whose channels another tool rescaled before it rounded them, as AWQ and SmoothQuant do.

Such a method multiplies a linear's columns by some factors, and divides the norm or the linear before it by them. The
checkpoint does not record the factors. So they are fitted, each weight is compared with its source times them, and
what comes before the weight must undo them.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import FLOATS
from fp8q._executor.packing import read_tensor
from fp8q._executor.specs import Pair
from fp8q._formats.reading import Model
from fp8q._kernels.interface import ChannelFactors, Coded, Dense, Floats, Kernels
from fp8q._planning.model.experts import expert_layer
from fp8q._text import counted, listed
from fp8q._verification.factors import ColumnFit, fit_columns, fit_rows
from fp8q._weights import module_name

# No linear reads these linears' outputs directly, so their rows are never rescaled.
_ROWS_KEPT = ("q_proj", "k_proj", "o_proj", "out_proj", "gate_proj", "down_proj", "w1", "w2")
_AFTER_A_NORM = ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj", "w1", "w3")
_READ_BY = {"v_proj": "o_proj", "up_proj": "down_proj", "gate_up_proj": "down_proj", "w3": "w2"}
_LAYER = re.compile(r".*?\.\d+\.")
_MOST_RATIO = 1.4  # between a fitted factor and the expected one, beyond the fit's uncertainty
_NEIGHBOURS = 32  # columns. Clipping can shrink any one of them, but only a wrong scale shrinks most.
_LEAST_NORM = {0: 2.0**-20, 1: 2.0**-6}  # by offset, since Gemma's norms multiply by 1 + weight. Less is imprecise.
_PROOF = 0.5  # one explanation of the factors beats another if it leaves less than this share of the misfit
_NORM = "norm.weight"
_SAMPLED_NORMS = 16
_RECAST = 2.0**-7, 2.0**-24  # the most that another dtype changes a value: as a share of it, and near zero


class Rescaling:
    """Fits the factors as `verify` reads the weights, and then checks that each layer undoes its own.

    `method` is the one that the checkpoint names, if it names any.
    """

    def __init__(self, method: str | None, source: Model, output: Model, pairs: list[Pair]) -> None:
        self._method = method
        self._folders = source.checkpoint.folder, output.checkpoint.folder
        self._kv_heads = source.checkpoint.config.number("num_key_value_heads") or 1
        kept = ((a, b) for a, b in pairs if isinstance(a, Tensor) and isinstance(b, Tensor))
        self._kept = [(original, tensor) for original, tensor in kept if may_be_rescaled(tensor)]
        self._columns: dict[str, ColumnFit] = {}  # by weight
        self._rows: dict[str, dict[int, Floats]] = defaultdict(dict)  # by weight, and by a chunk's first row
        # Whether the model is known to be rescaled. `problems` sets it on finding factors that cancel.
        self.is_certain = method is not None

    def is_likely(self) -> bool:
        """Whether the checkpoint names a method, or has a norm that differs from the source's."""
        if self.is_certain:
            return True
        norms = [(original, tensor) for original, tensor in self._kept if tensor.name.endswith(_NORM)]
        stride = len(norms) // _SAMPLED_NORMS | 1  # odd, so that it meets both norms of a layer
        sampled = (self._read(*pair) for pair in norms[::stride])
        return not all(np.allclose(before, after, *_RECAST) for before, after in sampled)

    def fit(self, kernels: Kernels, name: str, values: Dense, coded: Coded, expert: int, row: int) -> ChannelFactors:
        """The factors that take one chunk of the source to the output's. `row` is the number of its first row."""
        rows_kept = _leaf(name) in _ROWS_KEPT
        columns = fit_columns(kernels, values, coded, rows_kept)
        rows = np.ones(values.rows, np.float32) if rows_kept else fit_rows(values, coded, columns.factors)
        # The factors of all a model's experts would take gigabytes, so only those of each layer's first are kept.
        if expert == 0 and (expert_layer(name) is None or ".experts.0." in name):
            if row == 0:
                self._columns[name] = columns
            if _leaf(name) in _READ_BY:
                self._rows[name][row] = rows
        return ChannelFactors(np.nan_to_num(rows, nan=1), columns.factors)

    def notice(self, changed: list[str]) -> str:
        method = self._method or "A method such as AWQ or SmoothQuant"
        also = f". It also changed {counted(len(changed), 'unquantized tensor')}: {listed(changed)}" if changed else ""
        return (
            f"{method} moved scales between layers, so this checkpoint's weights differ from the source's by "
            f"design{also}. Each quantized weight was compared with its source after fitting a factor to each "
            "channel. To check the whole model's output, run `fp8q eval`."
        )

    def problems(self, changed: set[str]) -> Iterator[str]:
        """Where a layer does not undo its factors. `changed` names the unquantized tensors that differ."""
        weights, kept = defaultdict(list), defaultdict(list)
        for name in sorted(self._columns):
            weights[_layer(name)].append(name)
        for original, tensor in self._kept:
            if tensor.name in changed:
                kept[_layer(tensor.name)].append((original, tensor))
        for layer in weights:
            yield from self._layer_problems(weights[layer], kept[layer])

    def _layer_problems(self, weights: list[str], changed: list[tuple[Tensor, Tensor]]) -> Iterator[str]:
        vectors = {tensor.name: self._read(original, tensor) for original, tensor in changed if len(tensor.shape) == 1}
        divisors = [(name, each) for name, values in vectors.items() for each in _divisors(*values)]
        undone = set()
        for name in weights:
            fit, rows_kept = self._columns[name], _leaf(name) in _ROWS_KEPT
            ones = np.ones_like(fit.factors)
            possible = [ones] if _agrees(fit, ones, rows_kept) else []
            is_rescaled = not possible
            for norm, expected in divisors:
                if not _agrees(fit, expected, rows_kept):
                    continue
                possible.append(expected)
                is_proof = is_rescaled or _misfit(fit, expected) < _PROOF * _misfit(fit, ones)
                self.is_certain |= is_proof
                if is_proof or _agrees(fit, expected, is_absolute=True):
                    undone.add(norm)
            if possible:
                yield from self._reader_problems(name, _likely_gains(fit, possible))
            elif _leaf(name) in _AFTER_A_NORM:
                yield f"{name} has rescaled columns, and no norm undoes that: a scale or a norm is wrong."

        # A norm may serve a linear that stayed dense, whose factors are not fitted.
        is_all_fitted = len(vectors) == len(changed)
        widths = {len(self._columns[name].factors) for name in weights if _leaf(name) in _AFTER_A_NORM}
        for name, (before, after) in vectors.items():
            if np.isfinite(before).all() and not np.isfinite(after).all():
                yield f"{name} holds NaN or Inf."
            elif is_all_fitted and name.endswith(_NORM) and len(after) in widths and name not in undone:
                yield f"{name} differs from the source's, and the weights of its layer do not make up for that."

    def _reader_problems(self, name: str, gains: list[float]) -> Iterator[str]:
        """The linear that reads this one must undo its rows' factors, which are too large by one of `gains`."""
        if name not in self._rows:
            return
        prefix, leaf, suffix = name.rpartition(_leaf(name))
        reader = prefix + _READ_BY[leaf] + suffix
        if reader not in self._columns:
            return
        fit = self._columns[reader]
        width = len(fit.factors)
        rows = np.concatenate([chunk for _, chunk in sorted(self._rows[name].items())])
        if width > len(rows) and len(rows) % self._kv_heads == 0:  # several query heads share each head of values
            rows = rows.reshape(self._kv_heads, -1).repeat(width // len(rows), axis=0).ravel()
        rows = rows[-width:]  # where gate and up are fused, up comes last
        if len(rows) != width:
            return
        if agreeing := [gain / rows for gain in gains if _agrees(fit, gain / rows, is_absolute=True)]:
            self.is_certain |= _misfit(fit, agreeing[0]) < _PROOF * _misfit(fit, np.ones_like(rows))
        else:
            yield f"{reader} does not undo the factors of the rows of {name}: a scale in one of them is wrong."

    def _read(self, original: Tensor, tensor: Tensor) -> tuple[Floats, Floats]:
        source, output = self._folders
        return read_tensor(source, original), read_tensor(output, tensor)


def may_be_rescaled(tensor: Tensor) -> bool:
    """Whether such a method may change this unquantized tensor. It leaves all that is outside the layers."""
    return tensor.dtype in FLOATS and _layer(tensor.name) is not None


@np.errstate(all="ignore")
def _divisors(before: Floats, after: Floats) -> Iterator[Floats]:
    """What a norm's channels were divided by, for each kind of norm. NaN stands for one that is not known."""
    for offset, least in _LEAST_NORM.items():
        is_precise = np.abs(after + offset) > least
        yield np.where(is_precise, (before + offset) / (after + offset), np.float32(np.nan))


@np.errstate(all="ignore")
def _agrees(fit: ColumnFit, expected: Floats, is_absolute: bool) -> bool:
    """Whether these are the factors that were fitted. Unless `is_absolute`, the fit leaves a constant open."""
    if len(expected) != len(fit.factors) or not np.isfinite(expected).any():
        return False
    if not is_absolute:
        expected = expected / _gain(fit, expected)
    too_large = fit.factors - fit.uncertainty > np.maximum(expected * _MOST_RATIO, fit.resolution)
    too_small = (fit.factors + fit.uncertainty < expected / _MOST_RATIO) & (expected > fit.resolution)
    shrunk_neighbours = np.add.reduceat(too_small, np.arange(0, len(expected), _NEIGHBOURS), dtype=int)
    return not too_large.any() and shrunk_neighbours.max() <= _NEIGHBOURS // 2


def _likely_gains(fit: ColumnFit, possible: list[Floats]) -> list[float]:
    """The gains for those of the possible factors that fit about as well as the best."""
    misfits = [_misfit(fit, expected) for expected in possible]
    likely = (expected for expected, misfit in zip(possible, misfits, strict=True) if _PROOF * misfit <= min(misfits))
    return [_gain(fit, expected) for expected in likely]


def _gain(fit: ColumnFit, expected: Floats) -> float:
    """The constant that takes the fitted factors to the expected ones. The larger ones are the more precise."""
    chosen = (fit.factors >= np.median(fit.factors)) & np.isfinite(expected)
    return float(np.median(expected[chosen] / fit.factors[chosen])) if chosen.any() else 1.0


def _misfit(fit: ColumnFit, expected: Floats) -> float:
    """The mean squared distance between the fitted factors and the expected ones, apart from a constant."""
    return float(np.nanmean(np.square(fit.factors - expected / _gain(fit, expected))))


def _leaf(name: str) -> str:
    return module_name(name).rpartition(".")[2]


def _layer(name: str) -> str | None:
    """A name up to its first number."""
    match = _LAYER.match(name)
    return match[0] if match else None
