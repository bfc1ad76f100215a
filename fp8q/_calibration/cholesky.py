"""From a batch of Hessians to what the GPTQ solver needs of them: an order for the columns, and a Cholesky factor."""

from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

# Damping adds a share of each diagonal entry plus this much of their median, so that a column of zeros still counts.
_DIAGONAL_FLOOR = 0.05
_EXTRA_DAMPING = (1.0, 10.0)  # tried in turn if the factorization fails


class Outcome(Enum):
    """What the solver could do with a Hessian."""

    SOLVED = "solved"
    DAMPED = "damped"  # it needed more damping than was asked for
    PLAIN = "plain"  # it was zero, not finite or far from positive, so the weight got the plain scale search


class Factorization(NamedTuple):
    """An order for each Hessian's columns, and its Cholesky factor in that order.

    P is the K columns with each block padded to whole groups. A padding column has the index K.
    """

    order: Tensor  # [B, P]: the column that is rounded at each turn
    factor: Tensor  # [B, P, P], lower triangular: FᵀF is the damped Hessian in that order, divided by `median`
    median: Tensor  # [B]: of the diagonal's positive entries
    outcomes: list[Outcome]


def factorize(hessian: Tensor, usable: Tensor, damping: Tensor, block_cols: int, group: int) -> Factorization:
    """Order, damp and factor `hessian` [B, K, K]. Where `usable` [B] is false, the factor is the identity.

    Each run of `block_cols` columns stays together, and is padded to a multiple of `group`.
    """
    diagonal = hessian.diagonal(dim1=1, dim2=2).float()
    median = diagonal.where(diagonal > 0, torch.nan).nanmedian(1).values
    order = column_order(diagonal.nan_to_num(), block_cols, group)
    factor, succeeded = _try_cholesky(hessian, order, median, damping)
    usable = usable & median.isfinite() & hessian.sum((1, 2)).isfinite()

    outcomes = [Outcome.SOLVED] * len(hessian)
    for index in (~(usable & succeeded)).nonzero().flatten().tolist():
        one = slice(index, index + 1)
        retries = _EXTRA_DAMPING if usable[index] else ()
        for extra in retries:
            factor[one], retry_succeeded = _try_cholesky(hessian[one], order[one], median[one], damping[one] + extra)
            if retry_succeeded:
                outcomes[index] = Outcome.DAMPED
                break
        else:
            factor[index].zero_().fill_diagonal_(1)
            outcomes[index] = Outcome.PLAIN
    return Factorization(order, factor, median, outcomes)


def column_order(diagonal: Tensor, block_cols: int, group: int) -> Tensor:
    """The blocks in falling order of their largest diagonal entry, and the columns of each in falling order.

    The columns that matter most go first, while many others are left to make up for their error.
    """
    batch, columns = diagonal.shape
    blocks = pad(diagonal, (0, -columns % block_cols), value=-torch.inf).view(batch, -1, block_cols)
    within = blocks.argsort(dim=2, descending=True, stable=True)
    ranks = blocks.amax(2, keepdim=True).argsort(dim=1, descending=True, stable=True)
    order = ranks * block_cols + within.take_along_dim(ranks, 1)
    return pad(order, (0, -block_cols % group), value=columns).flatten(1).clamp_max(columns)


def take_rows(matrices: Tensor, rows: Tensor) -> Tensor:
    """From each of `matrices` [B, R, C], the rows that `rows` [B, P] lists, as [B, P, C]."""
    starts = torch.arange(len(matrices), device=rows.device)[:, None] * matrices.shape[1]
    return matrices.flatten(0, 1).index_select(0, (starts + rows).flatten()).unflatten(0, rows.shape)


def _try_cholesky(hessian: Tensor, order: Tensor, median: Tensor, damping: Tensor) -> tuple[Tensor, Tensor]:
    """The factor F with H = FᵀF, and whether each one exists.

    GPTQ factors the inverse of H, which takes three passes. Factoring H itself with its columns reversed takes one,
    and gives the same rounding (LDLQ: https://arxiv.org/abs/2307.13304).
    """
    columns = hessian.shape[1]
    backwards = order.flip(1)
    real = backwards < columns
    index = backwards.clamp_max(columns - 1)
    # Indexing both axes at once would, on a GPU, build int64 indices that take six times the Hessian's memory.
    damped = take_rows(hessian, index).gather(2, index[:, None].expand(-1, index.shape[1], -1)).float()
    damped *= (real / median[:, None])[:, :, None]
    if order.shape[1] > columns:
        damped *= real[:, None, :]
    diagonal = damped.diagonal(dim1=1, dim2=2)
    diagonal += damping[:, None] * (diagonal + _DIAGONAL_FLOOR) + ~real
    lower, failures = torch.linalg.cholesky_ex(damped)
    del damped, diagonal
    succeeded = (failures == 0) & lower.diagonal(dim1=1, dim2=2).isfinite().all(1)
    return lower.mT.flip(1, 2).contiguous(), succeeded
