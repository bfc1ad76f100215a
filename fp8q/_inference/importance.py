"""What `fp8q calibrate` measures: the mean square of each input column of each weight."""

import torch

from fp8q._inference.matmuls import MatmulHook
from fp8q._inference.residency import Matrices
from fp8q._inference.streaming import StreamedModel
from fp8q._kernels.interface import Floats
from fp8q._planning.model.decisions import Decision


class InputSquares(MatmulHook):
    def __init__(self, model: StreamedModel) -> None:
        super().__init__(model, self._add)
        self._sums: dict[str, torch.Tensor] = {}  # of squares, by parameter: [matrices, inputs]
        self._counts: dict[str, torch.Tensor] = {}  # of the tokens that reached each matrix: [matrices]

    def by_stored_name(self, decisions: list[Decision]) -> dict[str, Floats]:
        """[inputs] for each weight that a token reached; [experts, inputs] for a stack, zero where none did."""
        means = {name: (sums / self._counts[name].clamp_min(1)[:, None]).cpu() for name, sums in self._sums.items()}
        found = {}
        for decision in decisions:
            weight = decision.weight
            place = self._model.places.get(weight.name)
            if place is None or (mean := means.get(place.parameters[0])) is None:
                continue
            if not decision.stack:
                is_one_expert = place.expert is not None and place.expert < len(mean)
                mean = mean[place.expert] if is_one_expert else mean.squeeze(0)
            if mean.shape == (*weight.shape[:-2], decision.sides[1]) and mean.any():
                found[weight.name] = mean.float().numpy()
        return found

    def _add(self, matrices_used: Matrices, rows: torch.Tensor) -> None:
        name, first, count = matrices_used
        if name not in self._sums:
            self._sums[name] = torch.zeros(count, rows.shape[-1], dtype=torch.float64, device=rows.device)
            self._counts[name] = self._sums[name].new_zeros(count)
        squares, matrices = rows.float().square(), slice(first, first + len(rows))
        self._sums[name][matrices] += squares.sum(1)
        # Some models hand every token to every expert, as zeros where it is not routed.
        self._counts[name][matrices] += (squares.sum(2) != 0).sum(1)
