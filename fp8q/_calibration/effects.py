"""Each set's effect on the predictions: the KL divergence when calibration rounds that set alone.

One short text goes through the model once for each set, and once unchanged. These passes move through the layers
together, so each layer is loaded and rounded once. The more sets there are, the shorter the text, so that all the
passes together hold no more tokens than the calibration text does, whatever the depth.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from math import isfinite
from typing import cast

import torch
from torch import Tensor

from fp8q._calibration.candidates import Candidates
from fp8q._calibration.layers import LayerByLayer
from fp8q._calibration.memory import Budget
from fp8q._calibration.store import LayerStore
from fp8q._inference.divergence import Divergence
from fp8q._inference.streaming import Pause, StreamedModel
from fp8q._planning.plan import Step
from fp8q._progress import Advance

# One set's error is magnified, to stand out from the arithmetic's own. The KL grows as its square, and is scaled back.
MAGNIFICATION = {torch.float32: 4, torch.bfloat16: 8}
_FEWEST_TOKENS, _MOST_TOKENS = 64, 1024  # in one pass
_SAMPLE_SHARE = 16  # one part in so many of the text gives the Hessians


def measure_effects(
    model: StreamedModel,
    sets: Mapping[str, list[Step]],
    tokens: Tensor,
    budget: Budget,
    advance: Advance,
) -> dict[str, float]:
    """In nats a token, by set. `tokens` is the calibration text, [windows, length]."""
    length = tokens.shape[1]
    wanted = min(max(tokens.numel() // len(sets), _FEWEST_TOKENS), _MOST_TOKENS, budget.batch * length)
    batches = list(tokens[:, :wanted].split(max(1, wanted // length)))
    text = batches.pop((len(batches) - 1) // 2)  # a file's start is often unlike the rest
    count = max(1, tokens.numel() // _SAMPLE_SHARE // text.numel())
    sample = batches[:: max(1, len(batches) // count)][:count] or [text]

    names, at_once = list(sets), tokens.numel() // text.numel()
    effects: dict[str, float] = {}
    for start in range(0, len(names), at_once):
        trial = _Trial(model, {name: sets[name] for name in names[start : start + at_once]}, budget.solver, advance)
        effects.update(trial.divergences(text, sample))
    return {name: kl / MAGNIFICATION[model.dtype] ** 2 for name, kl in effects.items() if isfinite(kl)}


class _NoStore:
    """Stands in for the store, since a trial's codes are not kept."""

    def finished_weights(self, layer: str) -> None:
        return None

    def put(self, *matrix: object) -> None:
        pass

    def add_output_noise(self, name: str, noise: float) -> None:
        pass


class _Trial(LayerByLayer):
    """Rounds each weight on the source's own inputs, and shows it only to the pass of its set."""

    def __init__(
        self, model: StreamedModel, sets: Mapping[str, list[Step]], solver_budget: int, advance: Advance
    ) -> None:
        candidates = Candidates([step for steps in sets.values() for step in steps], model)
        super().__init__(model, candidates, cast(LayerStore, _NoStore()), solver_budget, advance)
        self._modules: dict[str, set[str]] = {}  # by set
        for name, steps in sets.items():
            weights = [step.target.name for step in steps if step.target.name in candidates.targets]
            if modules := {model.places[weight].module for weight in weights if weight in model.places}:
                self._modules[name] = modules
        self._magnified: set[tuple[str, range | None]] = set()  # parameters, each with its loaded experts

    def divergences(self, text: Tensor, sample: list[Tensor]) -> Iterator[tuple[str, float]]:
        """Each set with its KL on `text`. The Hessians come from the batches of `sample`."""
        candidates, unchanged = self._candidates, len(sample)
        set_of = dict(enumerate(self._modules, unchanged + 1))  # by batch
        batches = [*sample, text, *[text] * len(set_of)]
        self._batch_tokens = [batch.numel() for batch in batches]

        def is_rounded(batch: int, module: str) -> bool:
            return batch in set_of and module in self._modules[set_of[batch]]

        with closing(self._model.run(batches, candidates.stops, replaced_at=is_rounded)) as events:
            for event in events:
                if isinstance(event, Pause):
                    self._round_on_sample(event, len(sample))
                elif event.batch == unchanged:
                    exact = event.logits
                elif event.batch in set_of:
                    divergence = Divergence()
                    divergence.add(exact[:, :-1], event.logits[:, :-1], text[:, 1:])
                    yield set_of[event.batch], divergence.kl
                del event  # and with it the logits, before the next are made

    def _round_on_sample(self, pause: Pause, batches: int) -> None:
        if pause.name in self._candidates.layers:
            self._done.clear()
            self._magnified.clear()
        calls = [call for call in pause.source_calls if call.batch < batches]
        if pause.name in self._candidates.modules and calls:
            self._replace_weights(replace(pause, calls=calls, source_calls=calls))
            self._magnify(pause)

    def _magnify(self, pause: Pause) -> None:
        model = self._model
        for parameter in {parameter for name in pause.weights for parameter in model.places[name].parameters}:
            rounded, source = model.parameter(parameter, replaced=True), model.parameter(parameter, replaced=False)
            if rounded is not source and (parameter, pause.experts) not in self._magnified:
                rounded.sub_(source).mul_(MAGNIFICATION[model.dtype]).add_(source)
                self._magnified.add((parameter, pause.experts))
