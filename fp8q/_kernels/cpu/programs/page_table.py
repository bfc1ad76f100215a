"""Compaction of a page table: each row's entries other than -1, in order."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.signedinteger[Any]]


def compact_kernel() -> Callable[..., Any]:
    def compact(table: Indices, starts: Indices, indices: Indices) -> None:
        for row in range(len(table)):
            place = starts[row]
            for entry in table[row]:
                if entry != -1:
                    if 0 <= place < len(indices):
                        indices[place] = entry
                    place += 1

    return compact
