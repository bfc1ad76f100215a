"""Error sums. They are in fp64, which holds the square of any fp32 and is fast enough to keep up with the bus."""

from typing import NamedTuple

import triton
import triton.language as tl

from fp8q._kernels.cuda.programs.codec import larger


class ErrorSums(NamedTuple):
    """The sums of an ErrorStats, for each of a program's blocks."""

    signal: tl.tensor
    noise: tl.tensor
    max_abs_error: tl.tensor


@triton.jit
def zero_sums(like: tl.tensor) -> ErrorSums:
    zeros = tl.zeros(like.shape, tl.float64)
    return ErrorSums(zeros, zeros, zeros.to(tl.float32))


@triton.jit
def add_errors(errors: ErrorSums, original: tl.tensor, restored: tl.tensor) -> ErrorSums:
    signal, noise, max_abs_error = errors
    exact = original.to(tl.float64)
    miss = exact - restored.to(tl.float64)
    return ErrorSums(
        signal + tl.sum(exact * exact, 1, keep_dims=True),
        noise + tl.sum(miss * miss, 1, keep_dims=True),
        larger(max_abs_error, tl.reduce(tl.abs(original - restored), 1, larger, keep_dims=True)),
    )


@triton.jit
def store_sums(sums: tl.tensor, errors: ErrorSums, mismatches: tl.tensor) -> None:
    """Store this program's own four sums, so that the total does not depend on the order in which programs ran."""
    signal, noise, max_abs_error = errors
    sums += tl.program_id(0).to(tl.int64) * 4
    tl.store(sums, tl.sum(signal))
    tl.store(sums + 1, tl.sum(noise))
    tl.store(sums + 2, tl.reduce(max_abs_error, None, larger).to(tl.float64))
    tl.store(sums + 3, mismatches)
