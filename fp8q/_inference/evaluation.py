"""A quantized model beside its source: once with only its weights rounded, and once as it is served."""

from functools import partial

from torch import Tensor

from fp8q._formats.reading import Model
from fp8q._inference.architecture import Architecture
from fp8q._inference.divergence import Divergence
from fp8q._inference.placement import place
from fp8q._inference.predictions import predict
from fp8q._inference.served import Serving
from fp8q._inference.text.windows import Windows
from fp8q._progress import Advance


class Evaluator:
    """The constructor fits the models to the memory, and reads no weights."""

    def __init__(
        self,
        source: Model,
        model: Model,
        serving: Serving,
        architecture: Architecture,
        windows: Windows,
        device: str,
        max_memory: int | None,
    ) -> None:
        self._serving, self._windows = serving, windows
        fit = partial(
            place, architecture=architecture, window=windows.length, device_name=device, max_memory=max_memory
        )
        if not serving.rounds_anything:
            self._placements = [fit([source, model])]
        elif (together := fit([source, model, model])).fits_in_fp32:
            self._placements = [together]
        else:  # the source runs twice
            self._placements = [fit([source, model]), fit([source, model])]
        self.device = self._placements[0].device
        self.notices = self._placements[0].notices
        self.tokens = windows.tokens * len(self._placements)  # that `run` reports as progress

    def run(self, advance: Advance) -> tuple[Divergence, Divergence]:
        """The divergence from the source with only the weights rounded, and as served."""
        if self._serving.rounds_anything:
            self._serving.attach(self._placements[-1].models[-1])
        found = []
        for placement in self._placements:
            divergences = [Divergence() for _ in placement.models[1:]]
            predict(placement, self._windows, partial(_compare, divergences), advance)
            found += divergences
        return found[0], found[-1]


def _compare(divergences: list[Divergence], logits: list[Tensor], following: Tensor) -> None:
    source_logits, *others = logits
    for divergence, each in zip(divergences, others, strict=True):
        divergence.add(source_logits, each, following)
