"""The GPTQ solver's calls into the kernels, on torch tensors that are on the CPU or on a GPU."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fp8q._dtypes import F32
from fp8q._kernels.config import KernelConfig
from fp8q._kernels.cpu.backend import CpuKernels
from fp8q._kernels.cpu.kernel import find_kernel
from fp8q._kernels.cpu.sizes import FEEDBACK_SCRATCH_ROWS, LANES
from fp8q._kernels.cuda import plans
from fp8q._kernels.cuda.launch import Factors
from fp8q._kernels.cuda.tiling import Matrices, ceil_div
from fp8q._kernels.interface import Context, Dense
from fp8q._ops.cuda import run
from fp8q._schemes import WHOLE
from fp8q._threads import ThreadPool

_LEAST_PER_THREAD = 1 << 19  # roundings; less work is over before another thread has woken


class Workspace(NamedTuple):
    """The solver's state. Columns are in the order of rounding, in groups of G, and weights are transposed."""

    targets: Tensor  # [B, P, N]: what to round, given the errors so far. A group's rounded values replace it
    errors: Tensor  # [B, P, N]: the weight. Weight minus rounded value replaces it
    codes: Tensor  # [B, P, N], one uint8 each
    scales: Tensor  # [B, P / G, N], as stored. Filled beforehand if a scale covers more than one group
    between: Tensor  # [B, P, P]: entry j, i is how much of column i's error goes to column j of a later group
    within: Tensor  # [B, P, G]: the same among the columns of one group, with ones for j = i
    costs: Tensor  # [B, P]: the weight of each column's squared rounding error, at most 1 in each group
    global_scales: Tensor  # [B, 2, N]: each row's multiplier and divisor

    @property
    def group(self) -> int:
        return self.within.shape[2]


class SolverKernels(Protocol):
    groups_per_call: int

    def search_scales(self, weight: Tensor, importance: Tensor, scales: Tensor) -> None:
        """Fill fp32 `scales` by the ordinary search, on fp32 `weight` [B, N, K] with `importance` [B, K]."""

    def round_groups(self, workspace: Workspace, first: int, stop: int) -> None:
        """Round these groups in turn. Their targets must already hold the errors of all groups before `first`."""


class CpuSolver:
    groups_per_call = 1

    def __init__(self, config: KernelConfig, group: int, pool: ThreadPool) -> None:
        self._config, self._pool = config, pool
        self._kernel = find_kernel("feedback.feedback_kernel", config, group)

    def search_scales(self, weight: Tensor, importance: Tensor, scales: Tensor) -> None:
        kernels, values = CpuKernels(), Dense(weight.numpy().view(np.uint8), F32)
        amaxes = kernels.amax(values)
        contexts = [Context(amax, importance=row) for amax, row in zip(amaxes, importance.numpy(), strict=True)]
        codes = np.empty(weight.shape, np.uint8)
        kernels.quantize(values, self._config, contexts, codes, scales.numpy().view(np.uint8))

    def round_groups(self, workspace: Workspace, first: int, stop: int) -> None:
        arrays = Workspace(*(tensor.numpy() for tensor in workspace))  # type: ignore[arg-type]
        batch, _, rows = workspace.targets.shape
        strips = batch * ceil_div(rows, LANES)
        roundings = strips * LANES * workspace.group * self._config.search_range.size
        threads = max(min(torch.get_num_threads(), roundings // _LEAST_PER_THREAD), 1)

        def round_share(thread: int) -> None:
            scratch = np.empty((FEEDBACK_SCRATCH_ROWS, workspace.group, LANES), np.float32)
            self._kernel(arrays, scratch, first, strips * thread // threads, strips * (thread + 1) // threads)

        others = self._pool.map(round_share, range(1, threads))
        round_share(0)
        list(others)


class CudaSolver:
    """Launches go to torch's current stream."""

    def __init__(self, config: KernelConfig, group: int) -> None:
        self._config = config
        self.groups_per_call = plans.FEEDBACK_COLUMNS // group

    def search_scales(self, weight: Tensor, importance: Tensor, scales: Tensor) -> None:
        launch = plans.quantize(Matrices(F32, *weight.shape[1:]), self._config, Factors(), measure=True)
        codes = torch.empty_like(weight[0], dtype=torch.uint8)
        sums = weight.new_empty((launch.programs, 4), dtype=torch.float64)
        for index, matrix in enumerate(weight):
            amax = matrix.abs().amax() if self._config.block == (WHOLE, WHOLE) else sums  # otherwise it is not read
            run(launch, matrix, codes, scales[index], amax, importance[index], sums)

    def round_groups(self, workspace: Workspace, first: int, stop: int) -> None:
        batch, columns, rows = workspace.targets.shape
        run(plans.feedback(self._config, workspace.group, batch, rows, columns, range(first, stop)), *workspace)


def solver_kernels(device: torch.device, config: KernelConfig, group: int, pool: ThreadPool) -> SolverKernels:
    return CudaSolver(config, group) if device.type == "cuda" else CpuSolver(config, group, pool)
