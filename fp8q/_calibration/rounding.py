"""Rounding the matrices that share an input: from their statistics to their codes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from fp8q._calibration.cholesky import Outcome
from fp8q._calibration.gptq import GlobalScale, Rounded, damping_for, round_with_feedback
from fp8q._calibration.output_error import output_noise
from fp8q._calibration.statistics import Statistics
from fp8q._errors import CheckpointError
from fp8q._executor.actions import NotFiniteError
from fp8q._executor.packing import Unpacked, global_scales, shared_contexts
from fp8q._kernels.config import KernelConfig
from fp8q._planning.plan import Gptq
from fp8q._verification.limits import least_sqnr_db
from fp8q._weights import Quantized

# How far a weight is moved towards the one that would best give the source's outputs. All the way overfits the text.
AIM = 0.5
# Of a row's norm. The usual shift is about 2%, but a weight with faint inputs would have to change beyond recognition.
MAX_SHIFT = 0.1
_SQNR_MARGIN_DB = 2.0  # above the least that verify allows
_MEAN_DAMPING = (0.001, 0.01, 0.1)  # shares of a Hessian's mean diagonal, added in turn


class Matrix(NamedTuple):
    """One matrix of a weight, as [outputs, inputs]."""

    target: Quantized
    expert: int  # which of the weight's matrices it is
    source: Tensor
    rounded: Tensor  # is filled with code * scale


class RoundedMatrix(NamedTuple):
    """What the solver made of one matrix."""

    name: str  # of its weight
    expert: int
    unpacked: Unpacked  # its codes and scales, on the host
    outcome: Outcome
    noise: float  # the squared error that rounding adds to its outputs, summed over the calibration text


class FusedBatch:
    """A batch of equally shaped fused sets: one for a linear, or one for each of several experts.

    A set's members are solved as one matrix, so they take one factorization and share any tensor-wide scale.
    """

    def __init__(self, sets: list[list[Matrix]], config: KernelConfig) -> None:
        self._sets, self._config = sets, config
        self._encoding = sets[0][0].target.encoding
        self._block_rows = config.block[0] or 1
        self.weight = torch.stack([self._joined(members) for members in sets])

    def round(self, statistics: Statistics) -> list[RoundedMatrix]:
        """Fill each matrix's `rounded`, and return its codes."""
        contexts = shared_contexts(self._encoding, self._amaxes())
        factors = self.weight.new_tensor([(c.multiplier, c.divisor) for c in contexts], dtype=torch.float32)
        hessian, drift = statistics.finish()
        solve = partial(
            round_with_feedback,
            self.weight,
            hessian,
            self._config,
            GlobalScale(multiplier=factors[:, :1], divisor=factors[:, 1:]),
            drift.mul_(AIM),
            damping_for(factors.new_tensor(statistics.tokens), self.weight.shape[2]),
            MAX_SHIFT,
        )
        codes, scales, values, errors, outcomes = self._solve_within_limit(solve, hessian)
        if Outcome.PLAIN in outcomes:
            self._require_finite_inputs(hessian)
        code_bytes, scale_bytes = codes.cpu().numpy(), np.ascontiguousarray(scales.cpu()).view(np.uint8)
        # By member, and then by set. A member has the same rows in every set.
        noises = [output_noise(errors[:, rows], hessian).tolist() for _, rows, _ in self._spans(self._sets[0])]
        results = []
        for index, members in enumerate(self._sets):
            global_scale = global_scales([contexts[index]], self._encoding)
            for (member, rows, blocks), noise in zip(self._spans(members), noises, strict=True):
                member.rounded.copy_(values[index, rows])
                unpacked = Unpacked(code_bytes[index, None, rows], scale_bytes[index, None, blocks], global_scale)
                results.append(
                    RoundedMatrix(member.target.name, member.expert, unpacked, outcomes[index], noise[index])
                )
        return results

    def _solve_within_limit(self, solve: Callable[[], Rounded], hessian: Tensor) -> Rounded:
        """Solve, and solve again with more damping for the matrices that were moved too far from their source.

        Where one input column is hundreds of times the rest, the feedback would give up all the other weights of a row
        to cancel that column's error. Damping by a share of the mean diagonal, which that column sets, prevents it.
        """
        least_db = least_sqnr_db(self._sets[0][0].target, Gptq.name) + _SQNR_MARGIN_DB
        allowed = vector_norm(self.weight, dim=(1, 2), dtype=torch.float32) * 10 ** (-least_db / 20)
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        undamped, damped = diagonal.clone(), torch.zeros_like(allowed, dtype=torch.bool)
        rounded = solve()
        for share in _MEAN_DAMPING:
            too_far = vector_norm(rounded.errors, dim=(1, 2)) > allowed
            if not too_far.any():
                break
            damped |= too_far
            diagonal += share * undamped.mean(1, keepdim=True) * too_far[:, None]
            del rounded  # or two results would be in memory
            rounded = solve()
        diagonal.copy_(undamped)
        for index in damped.nonzero().flatten().tolist():
            if rounded.outcomes[index] is Outcome.SOLVED:
                rounded.outcomes[index] = Outcome.DAMPED
        return rounded

    def _require_finite_inputs(self, hessian: Tensor) -> None:
        for members, diagonal in zip(self._sets, hessian.diagonal(dim1=1, dim2=2).cpu(), strict=True):
            if not diagonal.isfinite().all():
                raise CheckpointError(
                    f"The activations that reach {members[0].target.name} hold NaN or Inf. A weight before it is "
                    "damaged: fetch or make the model again."
                )

    def _joined(self, members: list[Matrix]) -> Tensor:
        """One set's matrices, one below the other. Each starts a new block of rows, so no block spans two members."""
        *others, last = (member.source for member in members)
        return torch.cat([*map(self._padded, others), last])

    def _padded(self, matrix: Tensor) -> Tensor:
        missing = -len(matrix) % self._block_rows
        return pad(matrix, (0, 0, 0, missing)) if missing else matrix

    def _spans(self, members: list[Matrix]) -> Iterator[tuple[Matrix, slice, slice]]:
        """Each member with its rows of the joined matrix, and its rows of the scales."""
        start = 0
        for member in members:
            count = len(member.source)
            blocks = -(-count // self._block_rows)
            first_block = start // self._block_rows
            scale_rows = slice(first_block, first_block + blocks) if self._config.block[0] else slice(None)
            yield member, slice(start, start + count), scale_rows
            start += blocks * self._block_rows

    def _amaxes(self) -> list[float]:
        amaxes = self.weight.abs().amax((1, 2)).float()
        if not amaxes.isfinite().all():
            members = (member for members in self._sets for member in members)
            raise NotFiniteError.in_tensor(next(m.target.name for m in members if not m.source.isfinite().all()))
        return amaxes.tolist()
