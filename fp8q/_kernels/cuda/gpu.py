"""One GPU: its context, the kernels loaded on it, and launching them."""

import ctypes
import struct
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from fp8q._dtypes import BF16
from fp8q._errors import DeviceError
from fp8q._kernels.cuda import plans
from fp8q._kernels.cuda.cache import Binary, compiler_version, find_binary, toolchain
from fp8q._kernels.cuda.driver import call, failure, fetch, find_function
from fp8q._kernels.cuda.launch import Launch, Start, Variant, field_types

_LEAST_ARCH, _PDL_ARCH = 80, 90
_PDL_DRIVER = 12030  # the first that can capture such a launch in a graph
_MULTIPROCESSORS, _MAJOR, _MINOR = 16, 75, 76  # CUdevice_attribute
_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_PDL_ATTRIBUTE = ctypes.create_string_buffer(struct.pack("i4xi60x", 6, 1))  # CUlaunchAttribute
_CONFIG = "32sQ16s"  # CUlaunchConfig: the dimensions, the stream and the attributes
_SLOTS = 32

# Triton's compiler is not safe to enter from two threads.
_loader = threading.RLock()
_gpus: dict[int, "Gpu"] = {}


class _Function(NamedTuple):
    handle: int
    threads: int
    shared_bytes: int
    attributes: bytes
    scalars: struct.Struct


class _Request(threading.local):
    """A launch's configuration, then its parameters in slots of eight bytes, a pointer to each slot, and a context."""

    def __init__(self) -> None:
        start = struct.calcsize(_CONFIG)
        buffer = ctypes.create_string_buffer(start + 8 * _SLOTS)
        slots = (ctypes.c_void_p * _SLOTS)(*(ctypes.addressof(buffer) + start + 8 * i for i in range(_SLOTS)))
        context = ctypes.c_void_p()
        self.parts = buffer, slots, context, ctypes.byref(context)


_request = _Request()


@cache
def _request_packer(pointers: int) -> Callable[..., None]:
    """Triton appends pointers to scratch memory that these kernels do not use. The padding makes them null."""
    return struct.Struct(f"{_CONFIG}{pointers}Q{8 * (_SLOTS - pointers)}s").pack_into


class Gpu:
    """Inside `with gpu:` this thread's driver calls go to the GPU's primary context, which torch also uses."""

    def __init__(self, index: int) -> None:
        call("cuInit", 0)
        count = fetch("cuDeviceGetCount")
        if not 0 <= index < count:
            raise DeviceError(f"There is no GPU cuda:{index}. Choose an index below {count}, or use the CPU.")
        device = fetch("cuDeviceGet", index)
        self.arch = 10 * fetch("cuDeviceGetAttribute", _MAJOR, device) + fetch("cuDeviceGetAttribute", _MINOR, device)
        if self.arch < _LEAST_ARCH:
            raise DeviceError(f"cuda:{index} is sm_{self.arch}, and the kernels need sm_{_LEAST_ARCH}. Use the CPU.")
        toolchain()
        self.multiprocessors = fetch("cuDeviceGetAttribute", _MULTIPROCESSORS, device)
        self._driver = fetch("cuDriverGetVersion")  # 12080 is CUDA 12.8
        self._has_pdl = self.arch >= _PDL_ARCH and self._driver >= _PDL_DRIVER
        self._context = fetch("cuDevicePrimaryCtxRetain", device)
        self._functions: dict[Variant, _Function] = {}
        self._failure: DeviceError | None = None  # of the last compilation that failed
        self._failed_at = 0.0

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", self._context, brief=True)

    def __exit__(self, *_: object) -> None:
        call("cuCtxPopCurrent_v2", None, brief=True)

    def check(self) -> None:
        """Raise a DeviceError unless kernels compile and load here, by trying the smallest."""
        self._load(plans.amax(BF16, 16).variant)

    def _check_driver(self) -> None:
        """Refuse a driver that cannot load the kernels: it loads only code from its own major release or before."""
        compiler = compiler_version(self.arch)
        needed = int(compiler.partition(".")[0])
        major, minor = self._driver // 1000, self._driver % 1000 // 10
        if major < needed:
            raise DeviceError(
                f"The NVIDIA driver is too old: it supports CUDA {major}.{minor}, and Triton compiles for "
                f"sm_{self.arch} with CUDA {compiler}. Update the driver to one for CUDA {needed}, install a Triton "
                f"that uses CUDA {major}, or use the CPU."
            )

    def launch(self, launch: Launch, stream: int, pointers: Sequence[int], brief: bool = False) -> None:
        self.prepare(launch, len(pointers), brief)(stream, pointers)

    def prepare(self, launch: Launch, pointers: int, brief: bool = False) -> Start:
        """A function that queues the launch, given a stream and the first `pointers` addresses. The others are null.

        `brief` promises that the stream's queue is not full, so that the function cannot block.
        """
        variant = launch.variant
        handle, threads, shared_bytes, attributes, scalars = self._functions.get(variant) or self._load(variant)
        dimensions = struct.pack("7I4x", launch.programs, 1, 1, threads, 1, 1, shared_bytes)
        rest = bytes(8 * (len(variant.pointers) - pointers)) + scalars.pack(*sum(launch.scalars, ()))
        pack = _request_packer(pointers)
        get_context, launch_kernel = find_function("cuCtxGetCurrent", True), find_function("cuLaunchKernelEx", brief)

        def start(stream: int, addresses: Sequence[int]) -> None:
            buffer, slots, context, context_pointer = _request.parts
            pack(buffer, 0, dimensions, stream, attributes, *addresses, rest)
            get_context(context_pointer)
            if context.value == self._context:
                status = launch_kernel(buffer, handle, slots, None)
            else:
                with self:
                    status = launch_kernel(buffer, handle, slots, None)
            if status:
                raise failure("cuLaunchKernelEx", status)

        return start

    def _load(self, variant: Variant) -> _Function:
        asked_at = time.monotonic()
        with _loader, self:
            if variant not in self._functions:
                cubin, shared_bytes = self._find_binary(variant, asked_at)
                handle = fetch("cuModuleGetFunction", fetch("cuModuleLoadData", cubin), variant.kernel.encode())
                call("cuFuncSetAttribute", handle, _DYNAMIC_SHARED_BYTES, shared_bytes)
                kinds = [kind for group in variant.scalars for kind in field_types(group)]
                scalars = struct.Struct("".join("f4x" if kind is float else "q" for kind in kinds))
                attributes = struct.pack("QI4x", ctypes.addressof(_PDL_ATTRIBUTE), variant.spec.pdl and self._has_pdl)
                threads = 32 * variant.spec.tile.warps
                self._functions[variant] = _Function(handle, threads, shared_bytes, attributes, scalars)
            return self._functions[variant]

    def _find_binary(self, variant: Variant, asked_at: float) -> Binary:
        """Threads that waited behind a failed compilation share its error, and do not each repeat it."""
        if self._failure and self._failed_at > asked_at:
            raise self._failure
        try:
            self._check_driver()
            return find_binary(variant, self.arch)
        except DeviceError as error:
            self._failure, self._failed_at = error, time.monotonic()
            raise


def find_gpu(index: int) -> Gpu:
    if index not in _gpus:
        with _loader:
            _gpus[index] = _gpus.get(index) or Gpu(index)
    return _gpus[index]
