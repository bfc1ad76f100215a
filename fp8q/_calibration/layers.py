"""Calibrated rounding of a model, one layer at a time.

The text runs through the source and, beside it, through the model as quantized so far. Before each linear both stop.
Its weight is rounded so that, on the quantized model's input, it comes close to the source's output, and the quantized
model goes on with the rounded weight. A layer that the store already has is only run, with the stored values.
"""

from contextlib import closing

from torch import Tensor

from fp8q._calibration.amax import AmaxObserver
from fp8q._calibration.candidates import Candidates
from fp8q._calibration.modules import ModuleRounder
from fp8q._calibration.store import LayerStore
from fp8q._dtypes import F32
from fp8q._executor.executor import Executor
from fp8q._inference.state_dict import read_weights
from fp8q._inference.streaming import Pause, StreamedModel
from fp8q._inference.weight_reader import select_experts
from fp8q._progress import Advance


class LayerByLayer:
    def __init__(
        self,
        model: StreamedModel,
        candidates: Candidates,
        batches: list[Tensor],
        store: LayerStore,
        solver_budget: int,
        advance: Advance,
    ) -> None:
        """`solver_budget` is the bytes that a batch of experts may take. `advance` is told of the weights done."""
        self._model, self._candidates, self._batches, self._store = model, candidates, batches, store
        batch_tokens = [batch.numel() for batch in batches]
        self._rounder = ModuleRounder(model, candidates, batch_tokens, solver_budget, advance, keep=store.put)
        self._layer: str | None = None  # the one that is being rounded
        self._executor = Executor("cpu")

    def run(self, observer: AmaxObserver) -> None:
        """Round every layer that the store lacks, and store its codes and the observer's amaxes."""
        candidates = self._candidates
        with closing(self._model.run(self._batches, candidates.stops, with_source=True)) as events:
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
                self._rounder.residual.leave()
        self._store.amaxes = observer.amaxes()
        if self._layer:
            self._store.finish_layer(self._layer, is_last=True)
        self._store.wait()

    def _enter_layer(self, pause: Pause) -> None:
        if self._layer:
            self._store.finish_layer(self._layer)
        self._layer = pause.name if self._store.finished_weights(pause.name) is None else None
        self._rounder.start_layer()
        self._rounder.residual.enter(pause, self._candidates.matrix_modules(pause.name))

    def _replace_weights(self, pause: Pause) -> None:
        names = self._rounder.pending(pause)
        if not names:
            return
        stored = self._store.finished_weights(self._candidates.layer_of[names[0]])
        if stored is None:
            self._rounder.round(pause)
        else:
            self._model.replace({name: self._read_stored(name, pause.experts) for name in names if name in stored})
            self._rounder.mark_done(names, pause.experts)

    def _read_stored(self, name: str, experts: range | None) -> Tensor:
        """The values that an interrupted run gave a weight, or the loaded range of its experts."""
        weight = self._store.weights[name]
        loaded = select_experts(weight, experts) if experts and len(weight.shape) == 3 else weight
        [(_, values)] = read_weights(self._store.files, [loaded], F32, self._executor)
        return values.to(self._model.device, self._model.dtype)
