"""Moving regions between files and buffers, in as few system calls as possible."""

import errno
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from io import FileIO
from operator import itemgetter

from fp8q._checkpoint.disk import unwritable
from fp8q._checkpoint.folder import Paths, unreadable
from fp8q._checkpoint.staging import Parts
from fp8q._engine.tracks import Region
from fp8q._errors import CheckpointError, OutputError
from fp8q._kernels.interface import Bytes

Transfer = tuple[Region, Bytes]

_MOST_BUFFERS = 1024  # IOV_MAX


class Files:
    """The files that one run of the workers has open. Only staged parts are ever opened for writing."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, str], FileIO] = {}
        self._lock = threading.Lock()
        self.abandoned = False  # the run has failed, and a thread that outlives it must write no more

    def read(self, transfers: list[Transfer]) -> None:
        runs = _runs([t for t in transfers if t[0].width == t[0].stride])
        strips = [t for t in transfers if t[0].width != t[0].stride]
        region = None
        try:
            for region, buffers in runs:
                _complete(os.preadv, self._descriptor(region), buffers, region.offset)
            for region, strip in strips:
                _read_strip(self._descriptor(region), region, strip)
        except (OSError, EOFError) as error:
            path = region and region.paths.path(region.file)
            if isinstance(error, OSError):
                raise unreadable(path, error) from None
            raise CheckpointError(f"{path}: it got shorter while fp8q read it. Copy it again.") from None

    def write(self, transfers: list[Transfer]) -> None:
        if self.abandoned:
            raise CancelledError
        for region, buffers in _runs(transfers):
            try:
                _complete(os.pwritev, self._descriptor(region), buffers, region.offset)
            except EOFError:
                raise unwritable(region.file, OSError(errno.EIO, "the file system took no bytes")) from None
            except OSError as error:
                raise unwritable(region.file, error) from None

    def close(self) -> list[OutputError]:
        """Returns the failures: NFS reports a failed write here."""
        errors = []
        for (_, name), file in self._open.items():
            try:
                file.close()
            except OSError as error:
                errors.append(unwritable(name, error))
        return errors

    def _descriptor(self, region: Region) -> int:
        key = id(region.paths), region.file
        if key not in self._open:
            file = _open(region.paths, region.file)  # may wait for a download, so not under the lock
            with self._lock:
                if self._open.setdefault(key, file) is not file:
                    file.close()
        return self._open[key].fileno()


def _open(paths: Paths, name: str) -> FileIO:
    return FileIO(paths.path(name), "r+" if isinstance(paths, Parts) else "r")


def _runs(transfers: list[Transfer]) -> list[tuple[Region, list[memoryview]]]:
    """Regions that adjoin in a file, as the first of them and all of their buffers."""
    keyed = [((id(region.paths), region.file, region.offset), region, data) for region, data in transfers if data.size]
    keyed.sort(key=itemgetter(0))
    runs: list[tuple[Region, list[memoryview]]] = []
    end = None
    for key, region, data in keyed:
        if key != end or len(runs[-1][1]) == _MOST_BUFFERS:
            runs.append((region, []))
        runs[-1][1].append(data.data.cast("B"))
        end = key[0], key[1], key[2] + data.size
    return runs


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


def _read_strip(descriptor: int, region: Region, strip: Bytes) -> None:
    from fp8q._kernels.cpu.strips import gather

    row = 0
    while (row := row + gather(descriptor, region.offset + row * region.stride, region.stride, strip[row:])) < len(
        strip
    ):
        _complete(os.preadv, descriptor, [strip[row].data], region.offset + row * region.stride)
        row += 1
