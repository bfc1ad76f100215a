"""Which back end takes the next batch. The GPU starts in the background, while the run is already under way."""

import ctypes
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import cast

import numpy as np

from fp8q._errors import DeviceError, UsageError
from fp8q._kernels.interface import Bytes, Kernels

# Importing torch and starting CUDA take about four seconds, and slow the CPU kernels' threads meanwhile.
GPU_START_SECONDS = 6.0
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
        self._auto, self._wait = device == "auto", device.startswith("cuda")
        self._index = int(device.partition(":")[2] or 0)
        self._gpu: Future[Callable[[int], Kernels]] | None = None
        if self._wait and not self._start_gpu():
            raise DeviceError(f"--device {device}: this machine has no NVIDIA GPU or driver. Use --device cpu.")

    @property
    def starting(self) -> bool:
        """Whether kernels would have to wait for the GPU."""
        return self._wait and self._gpu is not None and not self._gpu.done()

    @property
    def unused_gpu(self) -> str | None:
        """Why `auto` did without the GPU that it tried to start."""
        return (
            str(self._gpu.exception())
            if self._auto and self._gpu and self._gpu.done() and self._gpu.exception()
            else None
        )

    def expect(self, cpu_seconds: float, one_device: bool = False) -> None:
        """Let `auto` start the GPU for a job that would outlast its start.

        `one_device` is for a search, whose near ties must not depend on the moment at which the GPU joined.
        """
        if self._auto and cpu_seconds > GPU_START_SECONDS and self._gpu is None:
            self._wait = self._start_gpu() and one_device

    def kernels(self, current: Kernels) -> Kernels:
        """What a worker that holds `current` should use now."""
        if current.device.startswith("cuda"):
            return current
        if self._gpu and (self._wait or self._gpu.done()) and not (self._auto and self._gpu.exception()):
            return self._gpu.result()(self._index)
        if current.device:
            return current
        from fp8q._kernels.cpu.backend import CpuKernels

        return CpuKernels()

    def _start_gpu(self) -> bool:
        try:
            ctypes.CDLL(_DRIVER)
        except OSError:
            return False
        self._gpu = Future()
        threading.Thread(target=self._load_gpu, args=(self._gpu,), daemon=True).start()
        return True

    def _load_gpu(self, ready: Future[Callable[[int], Kernels]]) -> None:
        try:
            from fp8q._kernels.cuda.backend import CudaKernels

            CudaKernels(self._index)
            ready.set_result(CudaKernels)
        except DeviceError as error:
            ready.set_exception(error)
        except Exception as error:  # a broken driver or Triton fails in ways of its own
            ready.set_exception(DeviceError(f"The GPU could not be started ({error}). Use --device cpu."))
