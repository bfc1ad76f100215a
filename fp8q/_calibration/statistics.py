"""What the GPTQ solver needs to know of the inputs of some weights, summed over the calibration tokens."""

import torch
from torch import Tensor

# A Hessian is symmetric, so only the strips that reach its upper triangle are computed. These many columns make one.
_STRIP_COLUMNS = {"cpu": 384, "cuda": 2048}


class Statistics:
    """The Hessians and drifts of a batch of weights [B, N, K].

    x is a weight's input in the model as quantized so far, and x₀ its input in the source. The Hessian is Σ xᵀx.
    The drift is Σ (y - x Wᵀ)ᵀ x, where y is the output that is wanted: x₀ Wᵀ, and any correction.
    """

    def __init__(self, weight: Tensor) -> None:
        batch, _, columns = weight.shape
        self.tokens = [0] * batch
        self._weight = weight
        self._upper = weight.new_zeros(batch, columns, columns, dtype=torch.float32)
        self._drift = torch.zeros_like(weight, dtype=torch.float32)
        self._shifts: Tensor | None = None  # Σ (x₀ - x)ᵀ x

    def add(
        self, index: int, inputs: Tensor, source_inputs: Tensor | None = None, correction: Tensor | None = None
    ) -> None:
        """Add tokens to matrix `index`: x and x₀ are [tokens, K], and the correction is [tokens, N]."""
        _, rows, columns = self._weight.shape
        self.tokens[index] += len(inputs)
        step = _STRIP_COLUMNS[inputs.device.type]
        for start in range(0, columns, step):
            strip = slice(start, start + step)
            self._upper[index, strip, start:] += _product(inputs[:, strip], inputs[:, start:])
        if source_inputs is None:
            return
        shift = source_inputs - inputs
        if correction is None and columns < 2 * rows:  # then it is cheaper to multiply by the weight once, at the end
            if self._shifts is None:
                self._shifts = torch.zeros_like(self._upper)
            self._shifts[index] += _product(shift, inputs)
        else:
            miss = shift @ self._weight[index].T
            self._drift[index] += _product(miss if correction is None else miss.add_(correction), inputs)

    def finish(self) -> tuple[Tensor, Tensor]:
        """The Hessians [B, K, K] and the drifts [B, N, K]. No more can be added."""
        if self._shifts is not None:
            self._drift.baddbmm_(self._weight.float(), self._shifts)
            self._shifts = None
        hessian = self._upper.triu_()
        hessian += hessian.triu(1).mT
        return hessian, self._drift


def _product(left: Tensor, right: Tensor) -> Tensor:
    """leftᵀ right, summed in fp32."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left.T, right, out_dtype=torch.float32)
    return left.T.float() @ right.float()
