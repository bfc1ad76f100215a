"""Calibrated rounding of a model, one layer at a time.

The text runs through the source and, beside it, through the model as quantized so far. Before each linear both stop.
Its weight is rounded so that, on the quantized model's input, it comes close to the source's output, and the quantized
model goes on with the rounded weight. A layer that the store already has is only run, with the stored values.
"""

from collections import defaultdict
from contextlib import closing

import torch
from torch import Tensor

from fp8q._calibration.amax import AmaxObserver
from fp8q._calibration.candidates import Candidates
from fp8q._calibration.inputs import Inputs, LinearInputs, ObservedInputs, RoutedInputs
from fp8q._calibration.memory import solver_bytes
from fp8q._calibration.residual import ResidualStream
from fp8q._calibration.rounding import FusedBatch, Matrix
from fp8q._calibration.statistics import Statistics
from fp8q._calibration.store import LayerStore
from fp8q._dtypes import F32
from fp8q._executor.executor import Executor
from fp8q._inference.state_dict import read_weights, select_experts
from fp8q._inference.streaming import Pause, StreamedModel
from fp8q._progress import Advance


class LayerByLayer:
    def __init__(
        self,
        model: StreamedModel,
        candidates: Candidates,
        store: LayerStore,
        solver_budget: int,
        advance: Advance,
    ) -> None:
        """`solver_budget` is the bytes that a batch of experts may take. `advance` is told of the weights done."""
        self._model, self._candidates, self._store = model, candidates, store
        self._solver_budget, self._advance = solver_budget, advance
        self._residual = ResidualStream()
        self._layer: str | None = None  # the one that is being rounded
        self._done: set[tuple[str, range | None]] = set()  # the weights that are replaced, each with its loaded experts
        self._batch_tokens: list[int] = []
        self._executor = Executor("cpu")

    def run(self, batches: list[Tensor], observer: AmaxObserver) -> None:
        """Round every layer that the store lacks, and store its codes and the observer's amaxes."""
        candidates = self._candidates
        self._batch_tokens = [batch.numel() for batch in batches]
        with closing(self._model.run(batches, candidates.stops, with_source=True)) as events:
            try:
                for event in events:
                    if not isinstance(event, Pause):
                        break
                    if event.name in candidates.layers:
                        self._enter_layer(event)
                    if event.name in candidates.modules and event.calls:
                        self._replace_weights(event)
                    if event.name == candidates.head:  # no logits are needed
                        observer.add_inputs(event)
                        break
            finally:
                self._residual.leave()
        self._store.amaxes = observer.amaxes()
        if self._layer:
            self._store.finish_layer(self._layer, is_last=True)
        self._store.wait()

    def _enter_layer(self, pause: Pause) -> None:
        if self._layer:
            self._store.finish_layer(self._layer)
        self._layer = pause.name if self._store.finished_weights(pause.name) is None else None
        self._done.clear()
        self._residual.enter(pause, self._candidates.matrix_modules(pause.name))

    def _replace_weights(self, pause: Pause) -> None:
        names = [name for name in pause.weights if name in self._candidates.targets]
        names = [name for name in names if (name, pause.experts) not in self._done]
        if not names:
            return
        stored = self._store.finished_weights(self._candidates.layer_of[names[0]])
        if stored is not None:
            self._replace_with_stored([name for name in names if name in stored], pause.experts)
            self._mark_done(names, pause.experts)
        elif self._candidates.is_expert(names[0]):
            self._round_experts(pause, names)
        else:
            self._round_linears(pause, names)

    def _replace_with_stored(self, names: list[str], experts: range | None) -> None:
        values = {}
        for name in names:
            weight = self._store.weights[name]
            loaded = select_experts(weight, experts) if experts and len(weight.shape) == 3 else weight
            [(_, value)] = read_weights(self._store.files, [loaded], F32, self._executor)
            values[name] = value.to(self._model.device, self._model.dtype)
        self._model.replace(values)

    def _round_linears(self, pause: Pause, names: list[str]) -> None:
        """Round these linears, each together with the rest of its fused set, whose members have the same input."""
        for members in dict.fromkeys(self._candidates.fused_set(name) for name in names):
            if all(self._candidates.targets[name].inputs == LinearInputs.width(pause) for name in members):
                # Only a module that is rounded alone can be the one that adds to the residual stream.
                inputs = LinearInputs(pause, self._residual if len(members) == 1 else None, self._batch_tokens)
                values: dict[str, Tensor] = {}
                matrices = [matrix for name in members for matrix in self._matrices(name, None, values)]
                self._round([matrices], inputs, "", range(1))
                self._model.replace({name: value for name, value in values.items() if name in self._model.places})
            self._mark_done(list(members), None)

    def _round_experts(self, pause: Pause, names: list[str]) -> None:
        """Round one stacked parameter after another, so that the last is fitted to the rounded first one's outputs."""
        model = self._model
        is_routed = RoutedInputs.fits(pause)
        inputs = RoutedInputs(pause, self._residual, model) if is_routed else ObservedInputs(pause, model)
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
                self._round([by_expert[expert] for expert in experts], inputs, parameter, experts)
            model.replace(values)
            self._mark_done(members, pause.experts)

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

    def _round(self, sets: list[list[Matrix]], inputs: Inputs, parameter: str, experts: range) -> None:
        batch = FusedBatch(sets, self._candidates.configs[sets[0][0].target.name])
        statistics = Statistics(batch.weight)
        inputs.add_to(statistics, parameter, experts)
        batch.round(statistics, self._store)

    def _mark_done(self, names: list[str], experts: range | None) -> None:
        self._done.update((name, experts) for name in names)
        for target in (self._candidates.targets[name] for name in names):
            matrices = len(experts or range(target.shape[0])) if len(target.shape) == 3 else 1
            self._advance(matrices * target.shape[-2] * target.shape[-1])
