"""Moving regions between files and buffers, in as few system calls as possible."""

import errno
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from io import FileIO
from operator import itemgetter
from typing import NamedTuple

from fp8q._checkpoint.disk import unwritable
from fp8q._checkpoint.folder import Paths, unreadable
from fp8q._checkpoint.header import Tensor
from fp8q._errors import CheckpointError, OutputError
from fp8q._executor.views import Region
from fp8q._kernels.interface import Bytes
from fp8q._output.staging import StagedFiles
from fp8q._weights import Weight

_MOST_BUFFERS = 1024  # IOV_MAX


class Transfer(NamedTuple):
    """The same region of several weights, and a matrix in memory for each."""

    region: Region
    weights: list[Weight]
    matrices: Bytes


class _Stretch(NamedTuple):
    """Buffers whose bytes adjoin in a file."""

    paths: Paths
    file: str
    offset: int
    buffers: list[memoryview]


class Files:
    """The files that one run of the workers has open. Only staged ones are ever opened for writing."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, str], FileIO] = {}
        self._lock = threading.Lock()
        self.abandoned = False  # the run has failed, and a thread that outlives it must write no more

    def read(self, transfers: list[Transfer]) -> None:
        whole_rows = [transfer for transfer in transfers if transfer.region.width == transfer.region.stride]
        strided = [transfer for transfer in transfers if transfer.region.width != transfer.region.stride]
        try:
            for paths, file, offset, buffers in _stretches(whole_rows):
                _complete(os.preadv, self._descriptor(paths, file), buffers, offset)
            for region, weights, strips in strided:
                for tensor, strip in zip(region.locator.within_each(weights), strips, strict=True):
                    paths, file = region.paths, tensor.file
                    _read_strip(self._descriptor(paths, file), tensor.offset + region.start, region.stride, strip)
        except OSError as error:
            raise unreadable(paths.path(file), error) from None
        except EOFError:
            raise CheckpointError(f"{paths.path(file)}: it got shorter while fp8q read it. Copy it again.") from None

    def write(self, transfers: list[Transfer]) -> None:
        if self.abandoned:
            raise CancelledError
        for paths, file, offset, buffers in _stretches(transfers):
            try:
                _complete(os.pwritev, self._descriptor(paths, file), buffers, offset)
            except EOFError:
                raise unwritable(file, OSError(errno.EIO, "the file system took no bytes")) from None
            except OSError as error:
                raise unwritable(file, error) from None

    def close(self) -> list[OutputError]:
        """Close every file, and return the errors. NFS may report a failed write only here."""
        errors = []
        for (_, name), file in self._open.items():
            try:
                file.close()
            except OSError as error:
                errors.append(unwritable(name, error))
        return errors

    def _descriptor(self, paths: Paths, name: str) -> int:
        key = id(paths), name
        if key not in self._open:
            file = _open(paths, name)  # may wait for a download, so not under the lock
            with self._lock:
                if self._open.setdefault(key, file) is not file:
                    file.close()
        return self._open[key].fileno()


def _open(paths: Paths, name: str) -> FileIO:
    return FileIO(paths.path(name), "r+" if isinstance(paths, StagedFiles) else "r")


def _stretches(transfers: Iterable[Transfer]) -> Iterator[_Stretch]:
    folders: dict[int, Paths] = {}
    by_file: dict[tuple[int, str], list[tuple[int, memoryview]]] = defaultdict(list)
    for (paths, locator, start, rows, width, _), weights, matrices in transfers:
        if size := rows * width:
            folders[folder := id(paths)] = paths
            memory = matrices.data.cast("B")
            for tensor, first, last in _adjoining(locator.within_each(weights), size):
                by_file[folder, tensor.file].append((tensor.offset + start, memory[first * size : last * size]))
    for (folder, file), places in by_file.items():
        places.sort(key=itemgetter(0))
        first = end = places[0][0]
        buffers: list[memoryview] = []
        for offset, buffer in places:
            if offset != end or len(buffers) == _MOST_BUFFERS:
                yield _Stretch(folders[folder], file, first, buffers)
                first, buffers = offset, []
            buffers.append(buffer)
            end = offset + len(buffer)
        yield _Stretch(folders[folder], file, first, buffers)


def _adjoining(tensors: list[Tensor], size: int) -> Iterator[tuple[Tensor, int, int]]:
    """Each run of tensors that lie `size` bytes apart in one file: its first tensor, and its range in the list."""
    first, head = 0, tensors[0]
    for number, tensor in enumerate(tensors):
        if tensor.offset != head.offset + (number - first) * size or tensor.file != head.file:
            yield head, first, number
            first, head = number, tensor
    yield head, first, len(tensors)


def _complete(call: Callable[..., int], descriptor: int, buffers: list[memoryview], offset: int) -> None:
    """Repeat a vectored read or write until it is whole: network file systems may do only part."""
    at = 0
    while at < len(buffers):
        moved = call(descriptor, buffers[at:], offset)
        if moved == 0:
            raise EOFError
        offset += moved
        while at < len(buffers) and moved >= len(buffers[at]):
            moved -= len(buffers[at])
            at += 1
        if moved:
            buffers[at] = buffers[at][moved:]


def _read_strip(descriptor: int, offset: int, stride: int, strip: Bytes) -> None:
    from fp8q._kernels.cpu.strips import gather

    row = 0
    while (row := row + gather(descriptor, offset + row * stride, stride, strip[row:])) < len(strip):
        _complete(os.preadv, descriptor, [strip[row].data], offset + row * stride)
        row += 1
