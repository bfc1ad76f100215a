"""How much rounding changes a linear's outputs on the calibration text, from the Hessian that the solver was given."""

import torch
from torch import Tensor

_PROJECTIONS = 64  # an estimate's standard deviation is at most √(2 / this) of it, and usually far less


def output_noise(errors: Tensor, hessian: Tensor) -> Tensor:
    """Estimate trace(E H Eᵀ), which is Σ ‖x Eᵀ‖² over the tokens, for `errors` [B, N, K] and `hessian` [B, K, K].

    This is Hutchinson's estimator: a few sums of the rows with random signs stand in for all N rows.
    """
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2, (1, _PROJECTIONS, errors.shape[1]), generator=generator, dtype=torch.int8, device="cpu")
    signs = (2 * bits - 1).to(errors.device, torch.float32)
    sums = signs.expand(len(errors), -1, -1).bmm(errors)
    return (sums.bmm(hessian) * sums).sum((1, 2), dtype=torch.float64) / _PROJECTIONS
