"""What models predict for a text, batch by batch."""

from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from itertools import islice

import torch

from fp8q._errors import CheckpointError
from fp8q._inference.placement import Placement
from fp8q._inference.streaming import Finished, StreamedModel
from fp8q._inference.text.windows import Windows
from fp8q._progress import Advance


def predict(
    placement: Placement,
    windows: Windows,
    consume: Callable[[list[torch.Tensor], torch.Tensor], object],
    advance: Advance = lambda tokens: None,
) -> None:
    """Call `consume(logits, following)` for each batch, with each model's logits and the tokens that they predict.

    Logits are [windows, tokens, vocabulary], and only one batch's exist at a time. `advance` is told of progress.
    """
    batches, models = windows.batches(placement.batch), placement.models
    with ExitStack() as running:
        for model in models:
            running.enter_context(model)
        while sweep := list(islice(batches, placement.sweep)):
            tokens = sum(batch[:, windows.given :].numel() for batch in sweep)
            step = tokens // sum(len(model.plan.layers) + 1 for model in models)
            progress = _Progress(advance, tokens, step)
            with ExitStack() as runs:
                outputs = [runs.enter_context(closing(_logits(model, sweep, progress.step))) for model in models]
                for batch in sweep:
                    consume([next(each)[:, windows.given - 1 :] for each in outputs], batch[:, windows.given :])
            progress.finish()


class _Progress:
    """Counts a sweep's tokens off layer by layer, since none of them is finished before the last layer."""

    def __init__(self, advance: Advance, tokens: int, step: int) -> None:
        self._advance, self._left, self._step = advance, tokens, step

    def step(self) -> None:
        amount = min(self._step, self._left)
        self._left -= amount
        self._advance(amount)

    def finish(self) -> None:
        self._advance(self._left)


def _logits(
    model: StreamedModel, batches: list[torch.Tensor], on_layer: Callable[[], None]
) -> Generator[torch.Tensor, None, None]:
    """Yield each batch's logits in the batches' order, even if they finish in another order."""
    ready: dict[int, torch.Tensor] = {}
    wanted = 0
    with closing(model.run([batch[:, :-1] for batch in batches], pause_at=model.plan.layers)) as events:
        for event in events:
            if isinstance(event, Finished):
                ready[event.batch] = _require_finite(event.logits, model)
            else:
                on_layer()
            del event
            while wanted in ready:
                yield ready.pop(wanted)
                wanted += 1


def _require_finite(logits: torch.Tensor, model: StreamedModel) -> torch.Tensor:
    if not logits.amax(-1).isfinite().all():  # minus infinity is how some models rule a token out
        raise CheckpointError(
            f"{model.label}: its predictions hold NaN or Inf. Its weights are damaged: fetch or make them again."
        )
    return logits
