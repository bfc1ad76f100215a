"""Which back end takes the next batch. The GPU starts in the background, while the run is already under way."""

import ctypes
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import cast

import numpy as np

from fp8q._errors import DeviceError, UsageError
from fp8q._kernels.interface import Bytes, Kernels

# CUDA usually starts sooner than Numba is imported. Where it does not, `auto` lets the CPU begin.
_PATIENCE_SECONDS = 1.0
_DRIVER = "libcuda.so.1"


class _Copying:
    """Stands in until a batch needs kernels, so that copies wait for no import."""

    device = ""

    def allocate(self, size: int) -> Bytes:
        return np.empty(size, np.uint8)


NO_KERNELS = cast(Kernels, _Copying())


def check_device(device: str) -> str:
    device = str(device).strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,4})?", device):
        raise UsageError(f"--device must be auto, cpu, cuda or cuda:N, not {device!r}.")
    return device


class Devices:
    def __init__(self, device: str) -> None:
        self._auto, self._index = device == "auto", int(device.partition(":")[2] or 0)
        self._wanted = device != "cpu" and _has_driver()
        if device.startswith("cuda") and not self._wanted:
            raise DeviceError(f"--device {device}: this machine has no NVIDIA GPU or driver. Use --device cpu.")
        self._gpu: Future[Callable[[int], Kernels]] | None = None
        self._deadline: float | None = None  # until when kernels wait for the GPU; None is for as long as it takes

    @property
    def starting(self) -> bool:
        return self._gpu is not None and not self._gpu.done()

    @property
    def unused_gpu(self) -> str | None:
        """Why `auto` did without the GPU that it tried to start."""
        return str(error) if self._gpu and self._gpu.done() and (error := self._gpu.exception()) else None

    def start(self, one_device: bool = False) -> None:
        """`one_device` is for a search, whose near ties must not depend on the moment at which the GPU joined."""
        if self._wanted and self._gpu is None:
            self._gpu = Future()
            self._deadline = None if one_device else time.monotonic() + _PATIENCE_SECONDS
            threading.Thread(target=self._load_gpu, args=(self._gpu,), daemon=True).start()
        if self._gpu and not self._auto:
            self._gpu.result()  # a GPU that was asked for by name must fail before anything is staged

    def kernels(self, current: Kernels) -> Kernels:
        """What a worker that holds `current` should use now."""
        if current.device.startswith("cuda"):
            return current
        if self._gpu:
            wait([self._gpu], self._deadline and max(0, self._deadline - time.monotonic()))
            if self._gpu.done() and not self._gpu.exception():
                return self._gpu.result()(self._index)
        if current.device:
            return current
        from fp8q._kernels.cpu.backend import CpuKernels

        return CpuKernels()

    def _load_gpu(self, ready: Future[Callable[[int], Kernels]]) -> None:
        try:
            from fp8q._kernels.cuda.backend import CudaKernels

            CudaKernels(self._index)
            ready.set_result(CudaKernels)
        except DeviceError as error:
            ready.set_exception(error)
        except Exception as error:  # a broken driver or Triton fails in ways of its own
            ready.set_exception(DeviceError(f"The GPU could not be started ({error}). Use --device cpu."))


def _has_driver() -> bool:
    try:
        return bool(ctypes.CDLL(_DRIVER))
    except OSError:
        return False
