"""The codes of the layers that are calibrated, kept on disk until the writer repacks them into the output.

Each layer has a file of codes and scales, in the kernels' form. The layer counts as finished once a record with that
file's checksum has been renamed into place. Records are numbered in the order of finishing, and each layer makes up for
the error of those before it, so a run resumes after the last record of an unbroken series.
"""

import os
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from math import isfinite
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from fp8q._calibration.cholesky import Outcome
from fp8q._calibration.rounding import RoundedMatrix
from fp8q._checkpoint.disk import sync
from fp8q._checkpoint.header import lay_out
from fp8q._executor.packing import Unpacked
from fp8q._folds import Fold
from fp8q._formats.registry import NATIVE
from fp8q._output.checksum import PIECE_BYTES
from fp8q._output.lock import Lock
from fp8q._output.staging import Staging
from fp8q._threads import ThreadPool
from fp8q._weights import Encoding, Quantized, stored_tensors

_TOKENS, _FOLDS = "tokens", "folds"


class WeightSummary(msgspec.Struct):
    """How many of a weight's matrices are stored, and how many of those had a Hessian that could not be used as is."""

    matrices: int = 0
    plain: int = 0  # they got the plain search, most often because no token reached them
    damped: int = 0  # they needed more damping
    noise: float = 0.0  # the squared error that rounding adds to the outputs, summed over the calibration text


class _Record(msgspec.Struct):
    file: str
    checksum: str
    weights: dict[str, WeightSummary]
    is_last: bool
    amaxes: dict[str, float] = {}  # only in the last


@dataclass(frozen=True)
class StoreFiles:
    """All that the writer needs to find the codes, on this machine or on another."""

    folder: Path
    lock: Lock

    def path(self, name: str) -> Path:
        self.lock.check()
        return self.folder / name


class LayerStore:
    def __init__(self, staging: Staging, layers: dict[str, list[Quantized]]) -> None:
        """`layers` has the targets that each layer may fill. The work of an earlier run is taken up."""
        self.files, self._durable = StoreFiles(staging.layers, staging.staged.lock), staging.staged.durable
        self.weights: dict[str, Quantized] = {}  # where each target's codes are, or will be
        self._file_of = {layer: f"layer-{number}" for number, layer in enumerate(layers)}
        self._sizes: dict[str, int] = {}
        for layer, targets in layers.items():
            weights = [_kernel_form(target) for target in targets]
            tensors = [tensor for weight in weights for tensor in stored_tensors(weight)]
            self._sizes[self._file_of[layer]] = lay_out(self._file_of[layer], tensors, {}).size
            self.weights |= {weight.name: weight for weight in weights}
        # Of the activations. They are kept with the last layer, since a run that resumes before it measures all again.
        self.amaxes: dict[str, float] = {}
        self._records: list[_Record] = []
        self._unfinished: dict[str, WeightSummary] = {}
        self._thread = ThreadPool(1, "fp8q-store")  # so that the device does not wait for the disk
        self._writes: list[Future[None]] = []
        staging.layers.mkdir(exist_ok=True)
        self._restore(spared=staging.effects.name)

    @property
    def is_complete(self) -> bool:
        return bool(self._records) and self._records[-1].is_last

    @property
    def finished_layers(self) -> list[str]:
        files = {record.file for record in self._records}
        return [layer for layer, file in self._file_of.items() if file in files]

    @property
    def summaries(self) -> dict[str, WeightSummary]:
        """For every weight of the finished layers, by name."""
        return {name: summary for record in self._records for name, summary in record.weights.items()}

    @property
    def missing_bytes(self) -> int:
        return sum(self._sizes.values()) - sum(self._sizes.get(record.file, 0) for record in self._records)

    def finished_weights(self, layer: str) -> dict[str, WeightSummary] | None:
        """The weights that can be read back, or None if the layer is still to do."""
        record = next((record for record in self._records if record.file == self._file_of[layer]), None)
        if record:
            self.wait()
        return record.weights if record else None

    def read_tokens(self) -> NDArray[np.int64] | None:
        """The flat tokens that `put_tokens` stored."""
        has_tokens = any(record.file == _TOKENS for record in self._records)
        return np.fromfile(self.files.path(_TOKENS), np.int64) if has_tokens else None

    def put_tokens(self, tokens: NDArray[np.int64]) -> None:
        self.files.path(_TOKENS).write_bytes(tokens.tobytes())
        self._finish(_TOKENS, is_last=False)

    def read_folds(self) -> list[Fold] | None:
        """What `put_folds` stored. The layers' codes are those of the model with these applied."""
        has_folds = any(record.file == _FOLDS for record in self._records)
        return msgspec.json.decode(self.files.path(_FOLDS).read_bytes(), type=list[Fold]) if has_folds else None

    def put_folds(self, folds: list[Fold]) -> None:
        self.files.path(_FOLDS).write_bytes(msgspec.json.encode(folds))
        self._finish(_FOLDS, is_last=False)

    def put(self, matrix: RoundedMatrix) -> None:
        """Store one matrix of a weight. Its arrays must not change afterwards."""
        summary = self._unfinished.setdefault(matrix.name, WeightSummary())
        summary.matrices += 1
        summary.plain += matrix.outcome is Outcome.PLAIN
        summary.damped += matrix.outcome is Outcome.DAMPED
        if isfinite(matrix.noise):  # inputs that overflowed tell nothing
            summary.noise += matrix.noise
        self._writes.append(self._thread.submit(self._write, self.weights[matrix.name], matrix.expert, matrix.unpacked))

    def finish_layer(self, layer: str, is_last: bool = False) -> None:
        self.files.path(self._file_of[layer]).touch()
        self._finish(self._file_of[layer], is_last)

    def wait(self) -> None:
        """Return once all is written, or raise what stopped that."""
        while self._writes:
            self._writes.pop(0).result()

    def close(self) -> None:
        self._thread.shutdown()

    def _finish(self, file: str, is_last: bool) -> None:
        record = _Record(file, "", self._unfinished, is_last, self.amaxes)
        writes, self._unfinished = self._writes, {}
        self._writes = [self._thread.submit(self._commit, len(self._records), record, writes)]
        self._records.append(record)
        while writes and writes[0].done():  # a full disk is reported now, and not after the last layer
            writes[0].result()
            writes = writes[1:]

    def _write(self, weight: Quantized, expert: int, unpacked: Unpacked) -> None:
        arrays = (array for array in unpacked if array is not None)
        descriptor = os.open(self.files.path(weight.file), os.O_WRONLY | os.O_CREAT, 0o666)
        with open(descriptor, "wb") as file:
            for tensor, array in zip(stored_tensors(weight), arrays, strict=True):
                file.seek(tensor.offset + expert * array.nbytes)
                file.write(np.ascontiguousarray(array).data)

    def _commit(self, number: int, record: _Record, writes: list[Future[None]]) -> None:
        for write in writes:
            write.result()
        codes, unnamed = self.files.path(record.file), self.files.path("record")
        record.checksum = _checksum(codes)
        unnamed.write_bytes(msgspec.json.encode(record))
        if self._durable:
            sync(codes)
            sync(unnamed)
        unnamed.rename(self._record_path(number))

    def _restore(self, spared: str) -> None:
        """Take up an earlier run's records, as far as they are sound. Every other file but `spared` is deleted."""
        for number in count():
            try:
                record = msgspec.json.decode(self._record_path(number).read_bytes(), type=_Record)
                is_ours = record.file in (_TOKENS, _FOLDS) or record.file in self._sizes
                if not is_ours or _checksum(self.files.path(record.file)) != record.checksum:
                    break
            except (FileNotFoundError, msgspec.DecodeError):
                break
            self._records.append(record)
            self.amaxes = record.amaxes
        kept = {record.file for record in self._records} | {self._record_path(n).name for n in range(number)}
        for path in self.files.folder.iterdir():
            if path.name not in kept and path.name != spared:
                path.unlink()

    def _record_path(self, number: int) -> Path:
        return self.files.path(f"finished-{number}.json")


def _kernel_form(target: Quantized) -> Quantized:
    """A weight like the target that is stored in one module, unpacked, with its scales as the kernels write them."""
    scheme = target.encoding.scheme._replace(swizzled=False)
    encoding = Encoding(scheme, global_scale_divides=target.encoding.global_scale_divides)
    module = NATIVE.module(target.name, encoding, (*target.shape[:-2], *target.stored_sides))
    return msgspec.structs.replace(target, encoding=encoding, modules=[module], projections=())


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while piece := file.read(PIECE_BYTES):
            digest.update(piece)
    return digest.hexdigest()
