"""The work that `verify` does on each chunk of a quantized weight."""

import threading
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

from fp8q._executor import packing
from fp8q._executor.actions import Chunk, MeasureError
from fp8q._kernels.interface import Coded, ErrorStats, Kernels
from fp8q._verification.blocks import Findings, Position, examine, suspect_rows
from fp8q._verification.decoding import Rows, decode_blocks
from fp8q._verification.groups import gain_by_scale
from fp8q._verification.rescaling import Rescaling

_WEIGHTS_AT_ONCE = 2**17  # keeps the temporary arrays, which are outside the worker's buffer, to a few MB


class FindingsLog:
    """Collects the workers' findings by weight."""

    def __init__(self) -> None:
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
    rescaling: Rescaling | None = None
    calibrated: bool = False  # mismatches are expected everywhere, so a first pass to look for them would be wasted

    def __call__(self, kernels: Kernels, chunk: Chunk) -> list[ErrorStats]:
        try:
            unpacked = packing.unpack(chunk.stored, self.part, self.encoding, chunk.values.rows, chunk.buffer)
        except packing.MatrixFault as fault:
            self.log.add(chunk.names[fault.matrix], Findings(unreadable=fault.text))
            return [ErrorStats()] * len(chunk.names)
        coded = packing.to_coded(unpacked, self.encoding)
        if self.calibrated or self.rescaling or coded.irregular:
            return [self._examine(kernels, chunk, coded, matrix) for matrix in range(len(chunk.names))]
        error_stats = kernels.compare(chunk.values, coded)
        for matrix, stats in enumerate(error_stats):
            if stats.mismatches and stats.finite:
                self._examine(kernels, chunk, coded, matrix)
        return error_stats

    def _examine(self, kernels: Kernels, chunk: Chunk, all_coded: Coded, matrix: int) -> ErrorStats:
        from fp8q._kernels.cpu.block_errors import measure  # loading LLVM takes time and memory

        name, values, coded = chunk.names[matrix], chunk.values.matrix(matrix), all_coded.matrix(matrix)
        factors = None
        if self.rescaling:
            row = self.part.first_row + chunk.first
            factors = self.rescaling.fit(kernels, name, values, coded, self.part.expert, row)
        errors = measure(values, coded, factors)
        if "g_idx" in chunk.stored:
            gains = gain_by_scale(coded.scales[0], errors.source, errors.output, errors.error)
            self.log.add(name, Findings(gains=gains))
        if not (errors.stats.mismatches and errors.stats.finite):
            return errors.stats
        self.log.add(name, Findings(examined=values.rows * values.columns, near_misses=errors.near_misses))
        suspects = suspect_rows(errors.source, errors.output, errors.error)
        step = max(1, _WEIGHTS_AT_ONCE // values.columns)
        for first in range(0, len(suspects), step):
            rows = suspects[first : first + step]
            blocks = decode_blocks(kernels, values, coded, rows, factors)
            self.log.add(name, examine(blocks, coded.dtype, partial(self._place, coded, chunk.first + rows)))
        return errors.stats

    def _place(self, coded: Coded, rows: Rows, row: int, block: int) -> Position:
        order, edges = coded.groups(self.part.columns)
        column = edges[block] if order is None or not block else order[edges[block]]
        return Position(self.part.expert, self.part.first_row + int(rows[row]), int(column))
