"""The work that `verify` does on each chunk of a quantized weight."""

import threading
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from fp8q._dtypes import F32
from fp8q._executor import packing
from fp8q._executor.actions import Chunk, MeasureError
from fp8q._kernels.interface import Coded, Dense, ErrorStats, Floats, Kernels
from fp8q._verification.blocks import Blocks, Findings, Place, examine

_WEIGHTS_AT_ONCE = 2**17  # keeps the temporary arrays, which are outside the worker's buffer, to a few MB


class FindingsLog:
    """Collects the workers' findings by weight. `method_known` names the weights whose method the manifest gives."""

    def __init__(self, method_known: Container[str]) -> None:
        self.method_known = method_known
        self._lock = threading.Lock()
        self._findings: dict[str, Findings] = defaultdict(Findings)

    def add(self, name: str, found: Findings) -> None:
        with self._lock:
            self._findings[name].add(found)

    def findings(self, name: str) -> Findings:
        return self._findings.get(name) or Findings()


@dataclass(frozen=True)
class Examine(MeasureError):
    """Measure the error, and test the rows and blocks of any chunk that has a mismatch."""

    log: FindingsLog

    def __call__(self, kernels: Kernels, chunk: Chunk) -> list[ErrorStats]:
        error_stats = super().__call__(kernels, chunk)
        if suspects := [matrix for matrix, stats in enumerate(error_stats) if stats.mismatches and stats.finite]:
            unpacked = packing.unpack(chunk.stored, self.part, self.encoding, chunk.values.rows)
            coded = packing.to_coded(unpacked, self.encoding)
            for matrix in suspects:
                self._examine(kernels, chunk, coded, matrix)
        return error_stats

    def _examine(self, kernels: Kernels, chunk: Chunk, coded: Coded, matrix: int) -> None:
        name = chunk.names[matrix]
        step = max(1, _WEIGHTS_AT_ONCE // self.part.columns)
        for first in range(0, chunk.values.rows, step):
            rows = range(first, min(first + step, chunk.values.rows))
            blocks = _decode(kernels, chunk.values, coded, matrix, rows)
            start = Place(self.part.expert, self.part.first_row + chunk.first + first, 0)
            self.log.add(name, examine(blocks, coded.dtype, start, count_moved=name not in self.log.method_known))


def _decode(kernels: Kernels, values: Dense, coded: Coded, matrix: int, rows: range) -> Blocks:
    """Some rows of one matrix, in fp32 on both sides."""
    block_rows, block_cols = coded.block
    chosen = matrix, slice(rows.start, rows.stop)
    scales = coded.scales[matrix, np.array(rows) // (block_rows or values.rows)]
    by_row = coded._replace(codes=coded.codes[chosen][None], scales=scales[None], block=(1, block_cols))
    output = np.empty((len(rows), values.columns), np.float32)
    kernels.dequantize(by_row, Dense(output.view(np.uint8)[None], F32))
    source = packing.as_floats(values.data[chosen], values.dtype.name)
    width = min(block_cols or values.columns, values.columns)
    return Blocks(_cut(source, width), _cut(output, width), np.abs(scales)[..., None])


def _cut(rows: Floats, width: int) -> Floats:
    """[rows, columns] as [rows, blocks, width]. Zeros fill the last block."""
    if missing := -rows.shape[1] % width:
        rows = np.pad(rows, ((0, 0), (0, missing)))
    return rows.reshape(len(rows), -1, width)
