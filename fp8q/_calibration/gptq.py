"""GPTQ (https://arxiv.org/abs/2210.17323), with each group's scale searched inside the error feedback.

Columns are rounded one at a time, and each one's error is made up for by the columns that are still to come. For each
group of a row, that loop is run under every candidate scale, and the cheapest result is kept. The columns that share a
scale are rounded together, so the result is an ordinary checkpoint with no `g_idx`.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8q._calibration.cholesky import Factorization, Outcome, factorize, take_rows
from fp8q._calibration.gptq_kernels import SolverKernels, Workspace, solver_kernels
from fp8q._dtypes import F32
from fp8q._kernels.config import KernelConfig
from fp8q._threads import ThreadPool

# Shares of each diagonal entry. The usual 1% of the mean diagonal overfits the calibration text.
DAMPING = 0.2  # for a Hessian that is taken as exact
_SAMPLED_DAMPING = 0.5  # for one that a sample of text gave, which other texts will differ from

# Blocks whose scale is searched inside the feedback. Any other gets its scale first, and is rounded in short groups.
_SEARCHED_BLOCKS = ((1, 16), (1, 32), (1, 64), (1, 128))
_SHORT_GROUP = 32


class GlobalScale(NamedTuple):
    """An E4M3 scale stands for scale * multiplier / divisor, as in a `Context`. Each broadcasts to [B, N]."""

    multiplier: Tensor | float = 1.0
    divisor: Tensor | float = 1.0


class Rounded(NamedTuple):
    """Codes and scales in the form that `Kernels.quantize` gives them, on the weight's device."""

    codes: Tensor  # uint8 [B, N, row bytes]; 4-bit codes are two to a byte, the even column in the low nibble
    scales: Tensor  # [B, rows of blocks, columns of blocks]: fp32, or uint8 for E8M0 and E4M3
    values: Tensor  # fp32 [B, N, K]: code * scale
    errors: Tensor  # fp32 [B, N, K]: the weight that was aimed at, minus `values`
    outcomes: list[Outcome]  # for each matrix


def damping_for(tokens: Tensor | int, columns: int) -> Tensor:
    """The damping for Hessians made from this many tokens. An expert that saw few has correlations of mostly noise."""
    return _SAMPLED_DAMPING + columns / torch.as_tensor(tokens).clamp_min(columns / 4)


def working_bytes(rows: int, columns: int) -> int:
    """The most memory that `round_with_feedback` takes for each matrix of a batch, its results included."""
    columns += -columns % 128
    return 4 * (3 * columns**2 + 5 * rows * columns)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)  # the kernels take fp32
@torch.autocast("cuda", enabled=False)
def round_with_feedback(
    weight: Tensor,
    hessian: Tensor,
    config: KernelConfig,
    global_scale: GlobalScale | None = None,
    drift: Tensor | None = None,
    damping: Tensor | float = DAMPING,
    max_shift: float | None = None,
) -> Rounded:
    """Choose codes and scales that minimise trace(E H Eᵀ), where E = weight - codes * scales.

    weight: [B, N, K], finite, of any float type. Rows are independent unless they share a scale, so weights with the
        same input can be concatenated along N wherever that cuts no block.
    hessian: [B, K, K], the sum or the mean of xᵀx over the calibration tokens, not damped. It is left unchanged.
    config: its `search_range` gives the candidate scales; use the scheme's `feedback_search_range`.
    global_scale: needed if the scales are E4M3.
    drift: [B, N, K], the sum or mean (as for `hessian`) of (y - x @ weight.T)ᵀ x, where x is the input that the
        Hessian was made from and y is the output wanted. The solver then aims at weight + drift @ H⁻¹, the
        least-squares fit to y. Multiply `drift` by a half to go half of the way.
    damping: the share of each diagonal entry that is added to it, for all or for each matrix. See `damping_for`.
    max_shift: the drift moves no row by more than this share of its norm.

    No Hessian or drift raises an error: `outcomes` tells which matrices needed more damping or got the plain search.
    """
    batch, rows, columns = weight.shape
    searched = config.block in _SEARCHED_BLOCKS
    group = config.block[1] if searched else _SHORT_GROUP
    block_cols = config.block[1] or columns

    usable = weight.new_ones(batch, dtype=torch.bool) if drift is None else drift.sum((1, 2)).isfinite()
    damping = torch.as_tensor(damping, dtype=torch.float32, device=weight.device).expand(batch)
    factorization = factorize(hessian, usable, damping, block_cols, group)
    order, outcomes = factorization.order, factorization.outcomes
    turns = order.argsort(dim=1, stable=True)[:, :columns]  # the inverse of `order`

    aim = _in_order(weight, order)
    if drift is not None:
        aim += _limited(_correction(_in_order(drift, order), factorization), aim, max_shift)
    importance = factorization.factor.diagonal(dim1=1, dim2=2).square().take_along_dim(turns, 1)
    workspace = _make_workspace(aim, factorization.factor, config, group, global_scale or GlobalScale())
    del factorization

    with ThreadPool(torch.get_num_threads(), "fp8q-solver") as pool:
        kernels = solver_kernels(weight.device, config, group, pool)
        if not searched:
            scales = _search_scales_first(kernels, _from_order(aim, turns), importance, config)
            block_of_group = order[:, ::group] // block_cols
            workspace.scales.copy_(_scale_of_each_group(scales, block_of_group, config, rows))
        _round_groups(kernels, workspace, 0, order.shape[1] // group)
    if searched:
        scales = _from_order(workspace.scales, turns[:, ::group] // group)

    codes = _from_order(workspace.codes, turns)
    if config.codes.bits == 4:
        codes = pad(codes, (0, columns % 2))
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    values = _from_order(workspace.targets, turns)
    return Rounded(codes, scales, values, take_rows(workspace.errors, turns).mT, outcomes)


def _round_groups(kernels: SolverKernels, workspace: Workspace, first: int, stop: int) -> None:
    """Round the first half of the groups, pass its errors to the second half in one matmul, and round that."""
    calls = len(range(first, stop, kernels.groups_per_call))
    if calls <= 1:
        kernels.round_groups(workspace, first, stop)
        return
    middle = first + calls // 2 * kernels.groups_per_call
    done = slice(first * workspace.group, middle * workspace.group)
    to_come = slice(middle * workspace.group, stop * workspace.group)
    _round_groups(kernels, workspace, first, middle)
    workspace.targets[:, to_come].baddbmm_(workspace.between[:, to_come, done], workspace.errors[:, done])
    _round_groups(kernels, workspace, middle, stop)


def _make_workspace(
    aim: Tensor, factor: Tensor, config: KernelConfig, group: int, global_scale: GlobalScale
) -> Workspace:
    """The loss is ‖F e‖² for a row's errors e, so each row of F is one column's share of it."""
    batch, columns, rows = aim.shape
    groups = columns // group
    blocks = factor.view(batch, groups, group, groups, group).diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
    pivots = blocks.diagonal(dim1=2, dim2=3)
    identity = torch.eye(group, dtype=torch.float32, device=aim.device)
    inverses = torch.linalg.solve_triangular(blocks, identity, upper=False)

    global_scales = aim.new_empty(batch, 2, rows)
    global_scales[:, 0], global_scales[:, 1] = global_scale
    return Workspace(
        targets=aim.clone(),
        errors=aim,
        codes=torch.empty_like(aim, dtype=torch.uint8),
        scales=aim.new_empty((batch, groups, rows), dtype=torch.float32 if config.scales == F32 else torch.uint8),
        between=(inverses @ factor.view(batch, groups, group, columns)).view(factor.shape),
        within=(blocks / pivots[..., None]).contiguous().view(batch, columns, group),
        costs=(pivots / pivots.amax(2, keepdim=True)).square().contiguous().view(batch, columns),
        global_scales=global_scales,
    )


def _correction(drift: Tensor, factorization: Factorization) -> Tensor:
    """H⁻¹ drift, which is [B, P, N] like `drift`. It is zero for a matrix whose Hessian is not used."""
    drift /= factorization.median[:, None, None]
    for index, outcome in enumerate(factorization.outcomes):
        if outcome is Outcome.PLAIN:
            drift[index] = 0
    halfway = torch.linalg.solve_triangular(factorization.factor.mT, drift, upper=True)
    return torch.linalg.solve_triangular(factorization.factor, halfway, upper=False)


def _limited(shift: Tensor, weight: Tensor, max_shift: float | None) -> Tensor:
    """Shrink `shift` in place, so that it moves no row by more than `max_shift` of its norm. Tensors are [B, P, N]."""
    if max_shift is None:
        return shift
    allowed, wanted = (torch.linalg.vector_norm(each, dim=1, keepdim=True) for each in (weight, shift))
    return shift.mul_((max_shift * allowed / wanted).nan_to_num_(0).clamp_max_(1))


def _search_scales_first(kernels: SolverKernels, weight: Tensor, importance: Tensor, config: KernelConfig) -> Tensor:
    """The ordinary search, with each column weighted by what its rounding error will cost."""
    batch, rows, columns = weight.shape
    block_rows, block_cols = config.block[0] or rows, config.block[1] or columns
    scales = weight.new_empty(batch, -(-rows // block_rows), -(-columns // block_cols))
    kernels.search_scales(weight, importance / importance.amax(1, keepdim=True), scales)
    return scales


def _scale_of_each_group(scales: Tensor, blocks: Tensor, config: KernelConfig, rows: int) -> Tensor:
    """[B, groups, N], from `scales` as they are stored and the column of blocks that each group lies in."""
    by_row = scales.repeat_interleave(config.block[0] or rows, 1)[:, :rows]
    return take_rows(by_row.mT, blocks.clamp_max(scales.shape[2] - 1))


def _in_order(matrices: Tensor, order: Tensor) -> Tensor:
    """Transpose [B, N, K] to fp32 [B, P, N], with the columns in the order of rounding."""
    transposed = pad(matrices.mT, (0, 0, 0, 1)).contiguous()  # padding columns read the row of zeros
    return take_rows(transposed, order).float()


def _from_order(transposed: Tensor, turns: Tensor) -> Tensor:
    """The inverse of `_in_order`: [B, P, N] back to [B, N, K], in the original order."""
    return take_rows(transposed, turns).mT.contiguous()
