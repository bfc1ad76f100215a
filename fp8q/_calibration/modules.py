"""Rounding the weights of the module before which a run is paused, and having the model go on with the result."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from fp8q._calibration.candidates import Candidates
from fp8q._calibration.inputs import Inputs, LinearInputs, ObservedInputs, RoutedInputs
from fp8q._calibration.memory import solver_bytes
from fp8q._calibration.residual import ResidualStream
from fp8q._calibration.rounding import FusedBatch, Matrix, RoundedMatrix
from fp8q._calibration.statistics import Statistics
from fp8q._inference.streaming import Pause, StreamedModel
from fp8q._progress import Advance


class ModuleRounder:
    """Rounds each weight once in a layer, however often its module is called.

    batch_tokens: the number of tokens in each batch of the run.
    solver_budget: the bytes that a batch of experts may take.
    advance: is told of the weights done.
    keep: is given the codes of each matrix, if they are wanted.
    """

    def __init__(
        self,
        model: StreamedModel,
        candidates: Candidates,
        batch_tokens: list[int],
        solver_budget: int,
        advance: Advance,
        keep: Callable[[RoundedMatrix], None] | None = None,
    ) -> None:
        self.residual = ResidualStream()  # it corrects nothing unless the caller has it follow a layer
        self._model, self._candidates, self._batch_tokens = model, candidates, batch_tokens
        self._solver_budget, self._advance, self._keep = solver_budget, advance, keep
        self._done: set[tuple[str, range | None]] = set()  # the weights that are replaced, each with its loaded experts

    def start_layer(self) -> None:
        self._done.clear()

    def pending(self, pause: Pause) -> list[str]:
        """The names of the module's loaded weights that are still to be rounded."""
        names = (name for name in pause.weights if name in self._candidates.targets)
        return [name for name in names if (name, pause.experts) not in self._done]

    def round(self, pause: Pause) -> None:
        """Replace the module's pending weights with their rounded values."""
        names = self.pending(pause)
        if names and self._candidates.is_expert(names[0]):
            self._round_experts(pause, names)
        else:
            self._round_linears(pause, names)

    def mark_done(self, names: list[str], experts: range | None) -> None:
        """Count these weights as replaced. `experts` is the loaded range of a stack that is loaded in parts."""
        self._done.update((name, experts) for name in names)
        for target in (self._candidates.targets[name] for name in names):
            matrices = len(experts or range(target.shape[0])) if len(target.shape) == 3 else 1
            self._advance(matrices * target.shape[-2] * target.shape[-1])

    def _round_linears(self, pause: Pause, names: list[str]) -> None:
        """Round these linears, each together with the rest of its fused set, whose members have the same input."""
        for members in dict.fromkeys(self._candidates.fused_set(name) for name in names):
            if all(self._candidates.targets[name].inputs == LinearInputs.width(pause) for name in members):
                # Only a module that is rounded alone can be the one that adds to the residual stream.
                inputs = LinearInputs(pause, self.residual if len(members) == 1 else None, self._batch_tokens)
                values: dict[str, Tensor] = {}
                matrices = [matrix for name in members for matrix in self._matrices(name, None, values)]
                self._solve([matrices], inputs, "", range(1))
                self._model.replace({name: value for name, value in values.items() if name in self._model.places})
            self.mark_done(list(members), None)

    def _round_experts(self, pause: Pause, names: list[str]) -> None:
        """Round one stacked parameter after another, so that the last is fitted to the rounded first one's outputs."""
        model = self._model
        is_routed = RoutedInputs.fits(pause)
        inputs = RoutedInputs(pause, self.residual, model) if is_routed else ObservedInputs(pause, model)
        for leaf in pause.module._parameters:
            parameter = f"{pause.name}.{leaf}"
            members = [name for name in names if model.places[name].parameters[0] == parameter]
            values: dict[str, Tensor] = {}
            by_expert: dict[int, list[Matrix]] = defaultdict(list)
            for name in members:
                expert = model.places[name].expert
                for matrix in self._matrices(name, pause.experts, values):
                    by_expert[matrix.expert if expert is None else expert].append(matrix)
            for experts in self._batches_of(by_expert):
                self._solve([by_expert[expert] for expert in experts], inputs, parameter, experts)
            model.replace(values)
            self.mark_done(members, pause.experts)

    def _batches_of(self, by_expert: dict[int, list[Matrix]]) -> list[range]:
        if not by_expert:
            return []
        first, stop = min(by_expert), max(by_expert) + 1
        rows, columns = sum(len(matrix.source) for matrix in by_expert[first]), by_expert[first][0].source.shape[1]
        step = max(1, self._solver_budget // solver_bytes(rows, columns))
        return [range(start, min(start + step, stop)) for start in range(first, stop, step)]

    def _matrices(self, name: str, loaded: range | None, values: dict[str, Tensor]) -> list[Matrix]:
        """A weight's loaded matrices. Their rounded values will be in `values`, in the weight's own orientation."""
        target, source = self._candidates.targets[name], self._model.weight(name)
        values[name] = rounded = torch.empty_like(source)
        if target.transposed:
            source, rounded = source.mT, rounded.mT
        if source.ndim == 2:
            return [Matrix(target, 0, source, rounded)]
        experts = loaded or range(len(source))
        return [Matrix(target, expert, source[index], rounded[index]) for index, expert in enumerate(experts)]

    def _solve(self, sets: list[list[Matrix]], inputs: Inputs, parameter: str, experts: range) -> None:
        batch = FusedBatch(sets, self._candidates.configs[sets[0][0].target.name])
        statistics = Statistics(batch.weight)
        inputs.add_to(statistics, parameter, experts)
        for matrix in batch.round(statistics):
            if self._keep:
                self._keep(matrix)
