"""Finding what a paused module's weights are about to be multiplied with, and adding that to their statistics."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from fp8q._calibration.residual import ResidualStream
from fp8q._calibration.statistics import Statistics
from fp8q._inference.lockstep import Call
from fp8q._inference.matmuls import MatmulHook
from fp8q._inference.residency import Matrices
from fp8q._inference.streaming import Pause, StreamedModel

_EXPERT_TOKENS = 2**14  # the most that are gathered for an expert at once


class Inputs(Protocol):
    def add_to(self, statistics: Statistics, parameter: str, experts: range) -> None:
        """Add the inputs of these matrices of one of the module's parameters."""


class LinearInputs:
    """The inputs of a linear, which are the first argument of its call."""

    def __init__(self, pause: Pause, residual: ResidualStream | None, batch_tokens: list[int]) -> None:
        self._pause, self._residual, self._batch_tokens = pause, residual, batch_tokens

    @staticmethod
    def width(pause: Pause) -> int | None:
        """The number of input features, or None if the module's first argument is not activations."""
        inputs = pause.calls[0].inputs
        is_activations = inputs and isinstance(inputs[0], Tensor) and inputs[0].is_floating_point()
        return inputs[0].shape[-1] if is_activations else None

    def add_to(self, statistics: Statistics, parameter: str, experts: range) -> None:
        in_source = {call.batch: call.inputs[0] for call in self._pause.source_calls}
        for call in self._pause.calls:
            inputs, source_inputs = _rows(call.inputs[0]), in_source.get(call.batch)
            # Where a module is given a choice of the tokens, the two models may not have chosen the same ones.
            if source_inputs is not None and len(inputs) == len(_rows(source_inputs)) == self._batch_tokens[call.batch]:
                correction = self._residual.correction(self._pause.name, call.batch) if self._residual else None
                statistics.add(0, inputs, _rows(source_inputs), correction)
            else:
                statistics.add(0, inputs)


class RoutedInputs:
    """The inputs of experts that transformers calls with hidden states, chosen experts and routing weights.

    Each token counts as much as its routing weight, and both models follow the quantized one's routing.
    """

    def __init__(self, pause: Pause, residual: ResidualStream, model: StreamedModel) -> None:
        self._module: Any = pause.module
        self._name, self._model = pause.name, model
        self._first_loaded = pause.experts.start if pause.experts else 0
        self._hidden, self._source_hidden = _argument(pause.calls, 0), _argument(pause.source_calls, 0)
        chosen, weights = _argument(pause.calls, 1), _argument(pause.calls, 2)
        corrections = [residual.correction(pause.name, call.batch) for call in pause.calls]
        known = [correction for correction in corrections if correction is not None]
        self._correction = torch.cat(known) if known else None

        order = chosen.flatten().argsort(stable=True)
        squares = weights.float().square()
        shares = squares / squares.sum(1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
        self._tokens = order // chosen.shape[1]
        self._weights = weights.flatten()[order, None].to(self._hidden.dtype)
        self._shares = shares.flatten()[order, None].to(self._hidden.dtype)  # of each token's correction
        counts = chosen.flatten().bincount(minlength=cast(int, self._module.num_experts)).tolist()
        self._starts = [0, *accumulate(counts)]

    @staticmethod
    def fits(pause: Pause) -> bool:
        """Whether the module has transformers' common interface for experts, and both models have called it."""
        arguments = pause.calls[0].inputs
        is_common = hasattr(pause.module, "has_gate") and len(arguments) == 3
        return is_common and arguments[1].shape == arguments[2].shape and len(pause.calls) == len(pause.source_calls)

    def add_to(self, statistics: Statistics, parameter: str, experts: range) -> None:
        is_down = parameter == f"{self._name}.down_proj"
        for index, expert in enumerate(experts):
            for routed in self._routed_to(expert):
                tokens, weights = self._tokens[routed], self._weights[routed]
                inputs, source_inputs, correction = self._hidden[tokens], self._source_hidden[tokens], None
                if is_down:
                    inputs = self._intermediate(inputs, expert, replaced=True)
                    source_inputs = self._intermediate(source_inputs, expert, replaced=False)
                    if self._correction is not None:
                        correction = self._correction[tokens] * self._shares[routed]
                statistics.add(index, inputs.mul_(weights), source_inputs.mul_(weights), correction)

    def _routed_to(self, expert: int) -> Iterator[slice]:
        first, stop = self._starts[expert : expert + 2]
        return (slice(start, min(start + _EXPERT_TOKENS, stop)) for start in range(first, stop, _EXPERT_TOKENS))

    def _intermediate(self, hidden: Tensor, expert: int, replaced: bool) -> Tensor:
        module = self._module
        name = f"{self._name}.{'gate_up_proj' if module.has_gate else 'up_proj'}"
        weight = self._model.parameter(name, replaced)[expert - self._first_loaded]
        projected = hidden @ (weight if module.is_transposed else weight.T)
        if module.has_bias:
            projected += self._model.parameter(f"{name}_bias")[expert]
        return module._apply_gate(projected) if module.has_gate else module.act_fn(projected)


class ObservedInputs:
    """The inputs of any other stacked experts, found by watching the module's matmuls. They give no drift."""

    def __init__(self, pause: Pause, model: StreamedModel) -> None:
        self._pause, self._model = pause, model

    def add_to(self, statistics: Statistics, parameter: str, experts: range) -> None:
        def observe(matrices: Matrices, inputs: Tensor) -> None:
            for expert, rows in enumerate(inputs, matrices.first):
                if matrices.parameter == parameter and expert in experts:
                    # Some models hand every token to every expert, as zeros where it is not routed.
                    statistics.add(expert - experts.start, rows[rows.any(1)])

        with MatmulHook(self._model, observe):
            for call in self._pause.calls:
                self._pause.module(*call.args, **call.kwargs)


def _argument(calls: list[Call], position: int) -> Tensor:
    """One argument of all the calls, as [tokens, width]."""
    return torch.cat([_rows(call.inputs[position]) for call in calls])


def _rows(activations: Tensor) -> Tensor:
    return activations.reshape(-1, activations.shape[-1])
