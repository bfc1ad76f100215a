"""Each set's effect on the predictions: the KL divergence when calibration rounds that set alone.

One short text goes through the model once for each set, and once unchanged. These passes move through the layers
together, so each layer is loaded and rounded once. The more sets there are, the shorter the text, so that all the
passes together hold no more tokens than the calibration text does, whatever the depth.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from math import isfinite

import torch
from torch import Tensor

from fp8q._calibration.candidates import Candidates
from fp8q._calibration.memory import Budget
from fp8q._calibration.modules import ModuleRounder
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
    text, sample = _divide_text(tokens, len(sets), budget.batch)
    names, at_once = list(sets), tokens.numel() // text.numel()
    effects: dict[str, float] = {}
    for start in range(0, len(names), at_once):
        some_sets = {name: sets[name] for name in names[start : start + at_once]}
        effects.update(_divergences(model, some_sets, text, sample, budget.solver, advance))
    return {name: kl / MAGNIFICATION[model.dtype] ** 2 for name, kl in effects.items() if isfinite(kl)}


def _divide_text(tokens: Tensor, sets: int, most_windows: int) -> tuple[Tensor, list[Tensor]]:
    """One batch on which to measure every set, and other batches, spread over the text, for the Hessians."""
    length = tokens.shape[1]
    wanted = min(max(tokens.numel() // sets, _FEWEST_TOKENS), _MOST_TOKENS, most_windows * length)
    batches = list(tokens[:, :wanted].split(max(1, wanted // length)))
    text = batches.pop((len(batches) - 1) // 2)  # a file's start is often unlike the rest
    count = max(1, tokens.numel() // _SAMPLE_SHARE // text.numel())
    stride = max(1, len(batches) // count)
    return text, batches[::stride][:count] or [text]


def _divergences(
    model: StreamedModel,
    sets: Mapping[str, list[Step]],
    text: Tensor,
    sample: list[Tensor],
    solver_budget: int,
    advance: Advance,
) -> Iterator[tuple[str, float]]:
    """Each set's name, with the KL on `text` when its error is magnified and all other weights are the source's.

    The run's batches are `sample`, then `text` with no weight changed, and then `text` once for each set.
    """
    candidates = Candidates([step for steps in sets.values() for step in steps], model)
    modules = {name: _modules_of(steps, candidates, model) for name, steps in sets.items()}
    unchanged = len(sample)
    set_of = dict(enumerate((name for name in sets if modules[name]), start=unchanged + 1))  # by batch
    batches = [*sample, text, *[text] * len(set_of)]
    rounder = ModuleRounder(model, candidates, [batch.numel() for batch in batches], solver_budget, advance)
    magnified: set[tuple[str, range | None]] = set()  # parameters of the current layer, each with its loaded experts

    def is_rounded(batch: int, module: str) -> bool:
        return batch in set_of and module in modules[set_of[batch]]

    def round_on_sample(pause: Pause) -> None:
        if pause.name in candidates.layers:
            rounder.start_layer()
            magnified.clear()
        calls = [call for call in pause.source_calls if call.batch < unchanged]
        if pause.name in candidates.modules and calls:
            rounder.round(replace(pause, calls=calls, source_calls=calls))
            _magnify_errors(model, pause, magnified)

    with closing(model.run(batches, candidates.stops, replaced_at=is_rounded)) as events:
        for event in events:
            if isinstance(event, Pause):
                round_on_sample(event)
            elif event.batch == unchanged:
                exact = event.logits
            elif event.batch in set_of:
                divergence = Divergence()
                divergence.add(exact[:, :-1], event.logits[:, :-1], text[:, 1:])
                yield set_of[event.batch], divergence.kl
            del event  # and with it the logits, before the next are made


def _modules_of(steps: list[Step], candidates: Candidates, model: StreamedModel) -> set[str]:
    """The modules that hold those of these weights that calibration can round."""
    weights = (step.target.name for step in steps if step.target.name in candidates.targets)
    return {model.places[weight].module for weight in weights if weight in model.places}


def _magnify_errors(model: StreamedModel, pause: Pause, done: set[tuple[str, range | None]]) -> None:
    """Magnify the error of each of the module's rounded parameters that is not in `done`, and add it there."""
    for parameter in {parameter for name in pause.weights for parameter in model.places[name].parameters}:
        rounded, source = model.parameter(parameter, replaced=True), model.parameter(parameter, replaced=False)
        if rounded is not source and (parameter, pause.experts) not in done:
            rounded.sub_(source).mul_(MAGNIFICATION[model.dtype]).add_(source)
            done.add((parameter, pause.experts))
