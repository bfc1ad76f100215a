"""A stream of work on one GPU, with the memory that it uses."""

import ctypes
import mmap
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8q._errors import DeviceError
from fp8q._kernels.cuda.driver import call, fetch
from fp8q._kernels.cuda.gpu import Gpu, find_gpu
from fp8q._kernels.cuda.launch import Launch
from fp8q._kernels.interface import Bytes

_NON_BLOCKING = 1
_SLEEPING_EVENT = 1 | 2  # the waiting thread sleeps, and no time is recorded
_PORTABLE = 1
_DEVICE_PAGE = 1 << 21  # the driver maps device memory in pages of this size
_MOST_BRIEF = 1 << 22  # bytes; a copy from pageable memory blocks, but one this small need not release the GIL


def _release(gpu: Gpu, function: str, handle: int) -> None:
    with suppress(DeviceError), gpu:  # a GPU that failed has already been reported
        call(function, handle)


def _huge_pages(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_DONTFORK)  # copying on write after a fork would leave the GPU with the old pages
    with suppress(OSError):  # Linux may be built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    np.frombuffer(pages, np.uint8)[:: mmap.PAGESIZE] = 0  # the driver would fault them in for one thread at a time
    return pages


class Stream:
    def __init__(self, index: int) -> None:
        self._gpu = find_gpu(index)
        with self._gpu:
            self._handle = fetch("cuStreamCreate", _NON_BLOCKING)
            self._done = fetch("cuEventCreate", _SLEEPING_EVENT)
        self._release_with(self, "cuStreamDestroy_v2", self._handle)
        self._release_with(self, "cuEventDestroy_v2", self._done)
        self._buffer, self._capacity = 0, 0
        self._free_buffer: Any = None
        self._pinned: weakref.WeakValueDictionary[range, Any] = weakref.WeakValueDictionary()
        self._brief = False

    def _release_with(self, owner: object, function: str, handle: int) -> Any:
        finalizer = weakref.finalize(owner, _release, self._gpu, function, handle)
        finalizer.atexit = False  # the process's exit frees everything at once, and faster
        return finalizer

    def pinned(self, size: int) -> Bytes:
        """Host memory that the GPU copies directly. Pinning huge pages is ten times as fast as cuMemHostAlloc."""
        memory = (ctypes.c_uint8 * size).from_buffer(_huge_pages(max(size, 1)))
        address = ctypes.addressof(memory)
        with self._gpu:
            call("cuMemHostRegister_v2", address, max(size, 1), _PORTABLE)
        self._release_with(memory, "cuMemHostUnregister", address)
        self._pinned[range(address, address + size)] = memory
        return np.frombuffer(memoryview(memory), np.uint8)

    @contextmanager
    def borrow(self, size: int) -> Iterator[int]:
        """The address of `size` bytes on the GPU. Work is queued inside the block, and done when it ends."""
        self._brief = size <= _MOST_BRIEF
        with self._gpu:
            if size > self._capacity:
                self._grow(size)
            try:
                yield self._buffer
            finally:
                call("cuEventRecord", self._done, self._handle, brief=True)
                call("cuEventSynchronize", self._done)

    def _grow(self, size: int) -> None:
        if self._capacity:
            self._free_buffer()
        self._capacity, size = 0, size + -size % _DEVICE_PAGE
        self._buffer, self._capacity = fetch("cuMemAlloc_v2", size), size
        self._free_buffer = self._release_with(self, "cuMemFree_v2", self._buffer)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        host = array.ctypes.data
        call("cuMemcpyHtoDAsync_v2", address, host, array.nbytes, self._handle, brief=self._returns_soon(host))

    def launch(self, launch: Launch, pointers: Sequence[int]) -> None:
        self._gpu.launch(launch, self._handle, pointers, brief=True)

    def download(self, address: int, array: NDArray[Any]) -> None:
        host = array.ctypes.data
        call("cuMemcpyDtoHAsync_v2", host, address, array.nbytes, self._handle, brief=self._returns_soon(host))

    def _returns_soon(self, host: int) -> bool:
        """Whether a copy at this host address can keep the GIL: it is small, or pinned and so only queued."""
        return self._brief or any(host in addresses for addresses in self._pinned)
