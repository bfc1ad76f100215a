"""Smoothing (https://arxiv.org/abs/2211.10438): moving the size of an input's columns into the weights that read it.

A few large columns set the scale under which an engine rounds an input, and the others then lose their precision.
The source runs over some of the text, once. Each layer is searched for folds, and then shows how large its inputs'
columns are. Last, the whole model runs with the chosen folds, since a layer may pass more than its output on.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from math import ceil

import torch
from msgspec import structs
from torch import Tensor

from fp8q._calibration.candidates import Candidates
from fp8q._calibration.folds import FoldFinder, Site
from fp8q._folds import LEAST_EXPONENT, MOST_EXPONENT, Fold
from fp8q._inference.streaming import Finished, Pause, StreamedModel
from fp8q._planning.model.names import listed_patterns
from fp8q._planning.plan import Copy, Smooth, Step
from fp8q._progress import Advance
from fp8q._schemes import INT8_ROW, NVFP4_W4A4
from fp8q._text import counted

# The schemes that gain from it. FP8 has the same relative precision in a small column as in a large one.
_SCHEMES = {scheme.name for scheme in (INT8_ROW, NVFP4_W4A4)}
_MOST_TOKENS = 2**13  # the columns' sizes are only needed to within a factor of two
_TRIAL_TOKENS = 16


def smoothed_steps(steps: list[Step], folds: list[Fold]) -> list[Step]:
    """The steps, with those that would copy a rescaled weight changed to rescale it."""
    names = {name for fold in folds for name in fold.weights}
    return [
        structs.replace(step, method=Smooth()) if step.target.name in names and isinstance(step.method, Copy) else step
        for step in steps
    ]


@dataclass
class _Squares:
    """The sums of the squares in each column, of a site's input and of the quantized weights that read it."""

    site: Site
    inputs: Tensor | float = 0.0
    weights: Tensor | float = 0.0


class Smoother:
    def __init__(self, model: StreamedModel, candidates: Candidates, steps: list[Step]) -> None:
        self._model, self._candidates = model, candidates
        self._wanted = {name for name, target in candidates.targets.items() if target.encoding.scheme.name in _SCHEMES}
        self.layers = {candidates.layer_of[name] for name in self._wanted}  # those that may gain from it
        self._finder = FoldFinder(model, steps, self._wanted)
        self._squares: list[_Squares] = []
        self._by_weight: dict[str, _Squares] = {}
        self._undone: set[str] = set()  # the weights whose fold changed the whole model's result

    def folds(self, tokens: Tensor, batch: int, advance: Advance) -> list[Fold]:
        """Folds with which the model computes exactly the same. `advance` is told of each layer."""
        windows = tokens[:: ceil(tokens.numel() / _MOST_TOKENS)]
        trial = windows[:1, :_TRIAL_TOKENS]
        expected = self._measure([*windows.split(batch), trial], advance)
        by_kind = defaultdict(list)
        for squares in self._squares:
            if fold := _choose(squares):
                by_kind[squares.site.kind].append(fold)
        chosen = [fold for some in by_kind.values() for fold in some]
        folds = self._exact_folds(by_kind, trial, expected)
        self._undone = {name for fold in chosen if fold not in folds for name in fold.multiplied}
        return folds

    def notices(self) -> Iterator[str]:
        """After `folds`, name the linears whose inputs could not be smoothed. One that needs no fold is not named."""
        linears = (name for name in self._candidates.targets if not self._candidates.is_expert(name))
        wanted = (name for name in linears if name in self._wanted)
        left = [name for name in wanted if name not in self._by_weight or name in self._undone]
        if left:
            yield (
                f"The inputs of {counted(len(left), 'linear')} were not smoothed, because that would change what the "
                f"model computes: {listed_patterns(left)}. Rounding those inputs may cost "
                "more than usual, so check the result with fp8q eval."
            )

    def _exact_folds(self, by_kind: dict[str, list[Fold]], trial: Tensor, expected: Tensor) -> list[Fold]:
        """All the folds if the whole model's result stays the same, or else all but one kind, or else none."""
        for left_out in (None, *by_kind):
            folds = [fold for kind, some in by_kind.items() if kind != left_out for fold in some]
            if folds and torch.equal(self._result(trial, folds), expected):
                return folds
        return []

    def _measure(self, batches: list[Tensor], advance: Advance) -> Tensor:
        """Find the sites and sum their squares. The last batch is the short one, whose result is returned."""
        candidates, last = self._candidates, len(batches) - 1
        unsearched = set(self.layers)
        with closing(self._model.run(batches, {*unsearched, *candidates.modules, *self._head})) as events:
            for event in events:
                if (result := self._result_in(event, last)) is not None:
                    return result
                if not isinstance(event, Pause):
                    continue
                if event.name in unsearched and event.calls[-1].batch == last:
                    unsearched.remove(event.name)
                    self._search(event)
                    advance(1)
                self._add(event)
        raise AssertionError("every batch comes to an end")

    def _search(self, layer: Pause) -> None:
        for site in self._finder.sites(layer.name, layer.calls[-1]):
            self._squares.append(squares := _Squares(site))
            self._by_weight |= {name: squares for name in site.fold.multiplied if name in self._wanted}

    def _add(self, pause: Pause) -> None:
        """Add a module's weights and inputs to the sums of squares.

        Experts that are loaded in parts count their inputs once for each part, which changes no column's share.
        """
        names = [name for name in pause.weights if name in self._by_weight]
        for name in names:
            squares, weight = self._by_weight[name], self._model.weight(name)
            input_axis = squares.site.fold.multiplied[name]
            for matrix in weight if weight.ndim == 3 else [weight]:
                squares.weights += _column_squares(matrix.movedim(input_axis, -1))
        if names and (squares := self._by_weight[names[0]]).site.reader == pause.name:
            for call in pause.calls:
                squares.inputs += _column_squares(call.inputs[0])

    def _result(self, trial: Tensor, folds: list[Fold]) -> Tensor:
        with self._model.smoothed(folds), closing(self._model.run([trial], self._head)) as events:
            results: Iterator[Tensor | None] = (self._result_in(event, 0) for event in events)
            return next(result for result in results if result is not None)

    def _result_in(self, event: Pause | Finished, batch: int) -> Tensor | None:
        """A batch's input to the head or, in a model with no head, its logits. None for any earlier event."""
        if isinstance(event, Finished):
            return event.logits if event.batch == batch else None
        at_head = (call.inputs[0] for call in event.calls if event.name in self._head and call.batch == batch)
        return next(at_head, None)

    @property
    def _head(self) -> list[str]:
        return [self._candidates.head] if self._candidates.head else []


def _choose(squares: _Squares) -> Fold | None:
    """The factors f that minimise (Σ x² / f²)(Σ w² f²), which both the inputs' and the weights' errors grow with."""
    fold, inputs, weights = squares.site.fold, squares.inputs, squares.weights
    if not (isinstance(inputs, Tensor) and isinstance(weights, Tensor)):
        return None
    best = (_by_channel(inputs, fold).log2() - _by_channel(weights, fold).log2()) / 4
    best = best.where(best.isfinite(), torch.nan)
    best = (best - best.nanmedian()).nan_to_num(0)  # a column of zeros is left as it is
    exponents = best.round().clamp(LEAST_EXPONENT, MOST_EXPONENT).int()
    digits = "".join(map(str, (exponents - LEAST_EXPONENT).tolist()))
    return replace(fold, exponents=digits) if exponents.any() else None


def _by_channel(column_sums: Tensor, fold: Fold) -> Tensor:
    """Add up the columns that share a channel, as query heads share a head of values."""
    heads = len(fold.exponents) // fold.head_size
    return column_sums.cpu().view(heads, -1, fold.head_size).sum(1).flatten()


def _column_squares(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values.reshape(-1, values.shape[-1]), dim=0, dtype=torch.float32).square()
