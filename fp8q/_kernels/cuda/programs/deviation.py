"""Error sums. They are in fp64, which holds the square of any fp32 and, even on a small GPU, outruns the bus."""

from typing import NamedTuple

import triton
import triton.language as tl

from fp8q._kernels.cuda.programs.codec import larger


class Tally(NamedTuple):
    """The sums of a Deviation, for each of a program's blocks."""

    signal: tl.tensor
    noise: tl.tensor
    worst: tl.tensor


@triton.jit
def start_tally(like: tl.tensor) -> Tally:
    zeros = tl.zeros(like.shape, tl.float64)
    return Tally(zeros, zeros, zeros.to(tl.float32))


@triton.jit
def add_to_tally(tally: Tally, original: tl.tensor, restored: tl.tensor) -> Tally:
    signal, noise, worst = tally
    exact = original.to(tl.float64)
    miss = exact - restored.to(tl.float64)
    return Tally(
        signal + tl.sum(exact * exact, 1, keep_dims=True),
        noise + tl.sum(miss * miss, 1, keep_dims=True),
        larger(worst, tl.reduce(tl.abs(original - restored), 1, larger, keep_dims=True)),
    )


@triton.jit
def store_tally(sums: tl.tensor, tally: Tally, strays: tl.tensor) -> None:
    """Each program has its own four sums, so the total does not depend on the order in which they ran."""
    signal, noise, worst = tally
    sums += tl.program_id(0).to(tl.int64) * 4
    tl.store(sums, tl.sum(signal))
    tl.store(sums + 1, tl.sum(noise))
    tl.store(sums + 2, tl.reduce(worst, None, larger).to(tl.float64))
    tl.store(sums + 3, strays)
