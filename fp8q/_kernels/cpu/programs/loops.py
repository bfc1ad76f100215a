"""Loops over a row's vectors, written as decorators of the loop's body.

Each handles the whole vectors first and the ragged end afterwards. The main loop then needs no test for that end, and
LLVM unrolls a block whose width is a constant.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fp8q._kernels.cpu.programs.jit import inline
from fp8q._kernels.cpu.sizes import LANES


def over_vectors(body: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `body(at, stop, sums, given)`, which returns new sums, into a loop over `width` items from `start`."""
    step = inline(body)

    @inline
    def loop(start: int, width: int, sums: Any, given: Any) -> Any:
        vectors, ragged = divmod(width, LANES)
        for vector in range(vectors):
            at = start + vector * LANES
            sums = step(at, at + LANES, sums, given)
        if ragged:
            sums = step(start + vectors * LANES, start + width, sums, given)
        return sums

    return loop


def over_blocks(body: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `body(at, stop, sums, (row, block))` into a loop over a row's blocks, from column `start` up to `stop`.

    `block` is unsigned, which spares Numba the test for an index that counts from the end.
    """
    over_block = over_vectors(body)

    @inline
    def loop(start: int, stop: int, width: int, sums: Any, row: Any) -> Any:
        last, ragged = divmod(stop, width)
        for block in range(start // width, last):
            sums = over_block(block * width, width, sums, (row, np.uint64(block)))
        if ragged:
            sums = over_block(last * width, ragged, sums, (row, np.uint64(last)))
        return sums

    return loop
