"""Which back end takes the next batch.

The GPU starts in the background, while the run is already under way. Under `--device auto` the CPU does the work until
the GPU is ready, and again if the GPU fails at any point. Both give the same bytes, so a run may use either or both.
"""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from fp8q._errors import DeviceError, only_own_errors
from fp8q._kernels.device_choice import gpu_index, wants_gpu
from fp8q._kernels.interface import Bytes, Kernels

# CUDA usually starts sooner than Numba compiles a kernel. Where it does not, `auto` lets the CPU begin.
_PATIENCE_SECONDS = 1.0


class _CopyOnly:
    """A worker's back end until a batch needs kernels, so that copies wait for no device."""

    device = ""

    def allocate(self, size: int) -> Bytes:
        return np.empty(size, np.uint8)


NO_KERNELS = cast(Kernels, _CopyOnly())


class Devices:
    def __init__(self, device: str) -> None:
        self._auto = device == "auto"
        self._index = gpu_index(device)
        self._wants_gpu = wants_gpu(device)
        self._gpu_started = False
        self._gpu_settled = threading.Event()  # set once the GPU is ready or has failed
        self._gpu_failure: DeviceError | None = None
        self._deadline: float | None = None  # until when kernels wait for the GPU; None is for as long as it takes

    @property
    def starting(self) -> bool:
        return self._gpu_started and not self._gpu_settled.is_set()

    @property
    def notices(self) -> list[str]:
        """Why `auto` did all or part of the job without the GPU, if it did."""
        return [f"The CPU took over from the GPU. {self._gpu_failure}"] if self._gpu_failure else []

    def start(self, one_device: bool = False) -> None:
        """Load the back end. If the requested device is unusable, this raises before anything is staged.

        `one_device` is for a search, whose near ties must not depend on the moment at which the GPU joined.
        """
        if not self._wants_gpu:
            _cpu_kernels()
            return
        if not self._gpu_started:
            self._gpu_started = True
            if self._auto and not one_device:
                self._deadline = time.monotonic() + _PATIENCE_SECONDS
            threading.Thread(target=self._start_gpu, daemon=True).start()
        if not self._auto:
            self._gpu_settled.wait()
            if self._gpu_failure:
                raise self._gpu_failure

    def kernels(self, current: Kernels) -> Kernels:
        """The back end that a worker which holds `current` should use now."""
        if self._gpu_is_ready():
            if current.device.startswith("cuda"):
                return current
            if not self._auto:
                return _gpu_kernels(self._index)
            return cast(Kernels, _GpuThenCpu(self._index, self._give_up_gpu))
        return current if current.device == "cpu" else _cpu_kernels()

    def _gpu_is_ready(self) -> bool:
        if not self._gpu_started:
            return False
        timeout = None if self._deadline is None else max(0, self._deadline - time.monotonic())
        return self._gpu_settled.wait(timeout) and self._gpu_failure is None

    def _start_gpu(self) -> None:
        try:
            _gpu_kernels(self._index)
            if not self._auto:  # `auto` finds out at the first launch, and need not compile a trial kernel
                _check_gpu(self._index)
        except DeviceError as error:
            self._give_up_gpu(error)
        except Exception as error:  # a broken driver or Triton fails in ways of its own
            self._give_up_gpu(DeviceError(f"The GPU could not be started ({error}). Use --device cpu."))
        finally:
            self._gpu_settled.set()

    def _give_up_gpu(self, error: DeviceError) -> None:
        self._gpu_failure = self._gpu_failure or error


class _GpuThenCpu:
    """Kernels that run on the GPU until it fails, and from then on, starting with the failed call, on the CPU.

    Any call can be repeated, because its inputs stay in host memory and it overwrites all of its outputs.
    """

    def __init__(self, index: int, on_failure: Callable[[DeviceError], None]) -> None:
        self._on_failure = on_failure
        try:
            self._kernels = _gpu_kernels(index)
        except DeviceError as error:
            self._move_to_cpu(error)

    @property
    def device(self) -> str:
        return self._kernels.device

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            return getattr(self._kernels, method)(*arguments, **keywords)
        except DeviceError as error:
            self._move_to_cpu(error)
        return getattr(self._kernels, method)(*arguments, **keywords)

    def _move_to_cpu(self, error: DeviceError) -> None:
        self._on_failure(error)
        self._kernels = _cpu_kernels()


def _cpu_kernels() -> Kernels:
    with only_own_errors():  # an OSError from loading LLVM would otherwise pass for a fault of the output's disk
        from fp8q._kernels.cpu.backend import CpuKernels
        from fp8q._kernels.cpu.kernel import check_compiler

        check_compiler()
    return CpuKernels()


def _gpu_kernels(index: int) -> Kernels:
    from fp8q._kernels.cuda.backend import CudaKernels

    return CudaKernels(index)


def _check_gpu(index: int) -> None:
    from fp8q._kernels.cuda.gpu import find_gpu

    find_gpu(index).check()
