"""The largest magnitudes of a model's activations, from which its stored activation scales follow.

They are taken from the model as quantized so far, at the moment that it multiplies or caches them. They therefore
include all that calibration has done to the weights before them, smoothing too.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import isfinite

import torch
from torch import Tensor

from fp8q._activations import ActivationScale
from fp8q._errors import CheckpointError, UsageError
from fp8q._inference.kv_cache import intercept_cache
from fp8q._inference.matmuls import MatmulHook
from fp8q._inference.residency import Matrices
from fp8q._inference.streaming import Pause, StreamedModel
from fp8q._planning.model.names import layer_pattern, listed_patterns
from fp8q._planning.plan import Step
from fp8q._text import counted, listed


class AmaxObserver:
    """Watches a model from now on, for the scales that the steps need measured."""

    def __init__(self, model: StreamedModel, steps: list[Step]) -> None:
        self._model, self._scales = model, list(_scales_to_measure(steps))
        self._amaxes: dict[tuple[str, str], Tensor] = {}  # by kind of activation, and parameter or attention module
        if any(scale.of == "input" for _, scale in self._scales):
            model.interceptor = MatmulHook(model, replace=self._on_product)
        keys = {scale.module: step.source.name for step, scale in self._scales if scale.of == "keys"}
        intercept_cache(model, keys, self._on_cache)

    def add_inputs(self, pause: Pause) -> None:
        """Add the inputs of a linear at which the run stops, as it does at the head."""
        for call in pause.calls:
            self._add("input", f"{pause.name}.weight", call.inputs[0])

    def amaxes(self) -> dict[str, float]:
        """By the name of each scale's tensor. It is 0 where the text gave nothing but zeros, or nothing.

        The experts of a layer are one parameter in the model, so they share an amax, as they do in engines.
        """
        seen = {key: amax.item() for key, amax in self._amaxes.items()}
        found = {}
        for step, scale in self._scales:
            place = self._model.places.get(step.source.name)
            where = place.parameters[0] if place and scale.of == "input" else scale.module
            if scale.of != "input" and (scale.of, where) not in seen:
                raise UsageError(f"--kv-cache: fp8q cannot see what {where} caches. Leave --kv-cache out.")
            found[scale.tensor.name] = seen.get((scale.of, where), 0.0)
        if overflowed := [name for name, amax in found.items() if not isfinite(amax)]:
            raise CheckpointError(
                f"{self._model.label}: its activations hold NaN or Inf, so there is no value for {listed(overflowed)}. "
                "Its weights are damaged: fetch or make them again."
            )
        return found

    def _on_product(self, matrices: Matrices, inputs: Tensor) -> Tensor:
        self._add("input", matrices.parameter, inputs)
        return inputs

    def _on_cache(self, attention: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self._add("keys", attention, keys)
        self._add("values", attention, values)
        return keys, values

    def _add(self, kind: str, where: str, values: Tensor) -> None:
        least, most = torch.aminmax(values)  # unlike abs(), it makes no copy
        amax = torch.maximum(-least, most)
        self._amaxes[kind, where] = torch.maximum(amax, self._amaxes.get((kind, where), amax))


def share_amaxes(steps: list[Step], measured: Mapping[str, float]) -> tuple[dict[str, float], list[str]]:
    """A positive amax for every scale, by its tensor's name, and notices.

    A fused set takes its members' largest. A set that has none borrows the largest of the same module in other layers
    and experts, or else of any module: a scale that is too large loses less than one that clips.
    """
    scales = list(_scales_to_measure(steps))
    largest: dict[tuple[str, ...], float] = defaultdict(float)
    for step, scale in scales:
        for group in _groups(step, scale):
            largest[group] = max(largest[group], measured[scale.tensor.name])
    amaxes, borrowed = {}, []
    for step, scale in scales:
        candidates = [largest[group] for group in _groups(step, scale)]
        amaxes[scale.tensor.name] = next(filter(None, candidates), scale.qmax)
        if not candidates[0]:
            borrowed.append(scale.tensor.name)
    if not borrowed:
        return amaxes, []
    return amaxes, [
        f"Warning: {counted(len(borrowed), 'activation scale')} had to be taken from other modules, because the text "
        f"gave them only zeros or did not reach them: {listed_patterns(borrowed)}. If those "
        "modules run on other input, such as images, give them a scheme with no stored scales, such as fp8-row."
    ]


def _groups(step: Step, scale: ActivationScale) -> list[tuple[str, ...]]:
    """The groups that a scale belongs to, from the narrowest to the widest."""
    return [(scale.of, "set", step.fused_set), (scale.of, "layers", layer_pattern(step.fused_set)), (scale.of,)]


def _scales_to_measure(steps: list[Step]) -> Iterator[tuple[Step, ActivationScale]]:
    return ((step, scale) for step in steps for scale in step.scales if scale.origin is None)
