"""What `--device` asks for, and whether this machine can give it. Nothing here imports numpy."""

import ctypes
import re
import threading
from contextlib import suppress

from fp8q._errors import DeviceError, UsageError

_DRIVER = "libcuda.so.1"


def check_device(device: object) -> str:
    """`device`, a string or a torch.device, as one of auto, cpu, cuda and cuda:N."""
    name = str(device).strip().lower() or "auto"
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,4})?", name):
        raise UsageError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    return name


def wants_gpu(device: str) -> bool:
    """Whether a run on this device tries the GPU. Raises if it names one and there is none."""
    wanted = device != "cpu" and _has_driver()
    if device.startswith("cuda") and not wanted:
        raise DeviceError(f"--device {device}: this machine has no NVIDIA GPU or driver. Use --device cpu.")
    return wanted


def gpu_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def wake_gpu(device: str) -> None:
    """Start CUDA on a thread, if a run on this device tries the GPU. That takes as long as importing and planning."""
    if wants_gpu(device):
        from fp8q._kernels.cuda.gpu import find_gpu

        def wake() -> None:
            with suppress(Exception):  # the run meets the same fault when it needs the GPU, and reports it then
                find_gpu(gpu_index(device))

        threading.Thread(target=wake, daemon=False).start()  # an exit in the middle would race with the driver


def _has_driver() -> bool:
    """Whether NVIDIA's driver is installed. One that cannot be loaded counts, so that the cause is reported."""
    try:
        ctypes.CDLL(_DRIVER)
    except OSError as error:
        return not (_DRIVER in str(error) and "no such file" in str(error).lower())
    return True
