"""Compaction of a page table: each row's entries other than -1, in order."""

import triton
import triton.language as tl

from fp8q._kernels.cuda.launch import Pages, Spec


@triton.jit
def page_table(table: tl.tensor, starts: tl.tensor, indices: tl.tensor, pages: Pages, spec: Spec) -> None:
    row = tl.program_id(0)
    cursor = tl.load(starts + row).to(tl.int64)
    for first in range(0, pages.width, spec.tile.width):
        column = first + tl.arange(0, spec.tile.width)
        entries = tl.load(table + row * pages.width + column, column < pages.width, -1)
        valid = (entries != -1).to(tl.int32)
        places = cursor + tl.cumsum(valid) - 1
        tl.store(indices + places, entries, (entries != -1) & (places >= 0) & (places < pages.capacity))
        cursor += tl.sum(valid)
