"""GPTQ as its paper states it, in slow fp64 torch. The scale rule is that of `tests.reference`."""

import torch

from fp8q._kernels.interface import Context
from tests import reference


def damped(hessian, damping):
    diagonal = hessian.diagonal()
    return hessian + torch.diag(damping * (diagonal + 0.05 * diagonal[diagonal > 0].median()))


def ordered_blocks(hessian, block_cols):
    """Lists of columns: the blocks by their largest diagonal entry, and the columns within each by theirs."""
    diagonal = hessian.diagonal().tolist()
    blocks = [range(start, min(start + block_cols, len(diagonal))) for start in range(0, len(diagonal), block_cols)]
    blocks = [sorted(block, key=lambda column: -diagonal[column]) for block in blocks]
    return sorted(blocks, key=lambda block: -diagonal[block[0]])


def round_block(remaining, upper, size, scale, config):
    """Round the first `size` of the `remaining` columns [..., K], under one scale for each row [...].

    Returns their codes, all the columns after the feedback, and the loss.
    """
    remaining = remaining.expand(*scale.shape, -1).clone()
    least, greatest = reference.code_range(scale, config)
    codes, loss = [], 0
    for column in range(size):
        scaled = (remaining[..., column] / scale).float().clamp(least, greatest)
        codes.append(reference.encode(scaled, config.codes))
        error = (remaining[..., column] - reference.decode(codes[-1], config.codes) * scale) / upper[column, column]
        remaining -= error[..., None] * upper[column]
        loss += error**2
    return torch.stack(codes, -1), remaining, loss


def round_with_feedback(weight, hessian, config, context=None, drift=None, damping=0.2):
    """Codes [N, K], one to a byte, and scales as they are stored, for one matrix."""
    context = context or Context()
    rows, columns = weight.shape
    block_cols = config.block[1] or columns
    blocks = ordered_blocks(hessian, block_cols)
    order = [column for block in blocks for column in block]
    inverse = damped(hessian.double(), damping).inverse()
    aim = weight.double() if drift is None else weight.double() + drift.double() @ inverse
    upper = torch.linalg.cholesky(inverse[order][:, order], upper=True)

    searched = config.block[0] == 1 and config.block[1] in (16, 32, 64, 128)
    if searched:
        scales = torch.empty(rows, len(blocks))
    else:
        importance = torch.empty(columns)
        importance[order] = upper.diagonal().float() ** -2
        context = Context(aim.float().abs().max().item(), importance=importance.numpy())
        scales = reference.quantize(aim, config, context)[1]

    codes, remaining, every_row = torch.empty(rows, columns, dtype=torch.uint8), aim[:, order], torch.arange(rows)
    for block in blocks:
        size, place = len(block), block[0] // block_cols
        if searched:
            start = reference.absmax_scale(remaining[:, :size].abs().amax(1).float(), config, context)
            candidates = torch.stack([start, *reference.candidate_scales(start, config)])
        else:
            candidates = reference.spread(scales, config.block, weight.shape)[None, :, block[0]]
        tried, after, loss = round_block(remaining, upper, size, reference.effective(candidates, context), config)
        loss[0] *= reference.SEARCH_MARGIN
        best = loss.argmin(0)
        codes[:, block] = tried[best, every_row]
        remaining, upper = after[best, every_row, size:], upper[size:, size:]
        if searched:
            scales[:, place] = candidates[best, every_row]
    return codes, reference.stored_scales(scales, config)
