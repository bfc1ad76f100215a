"""Where a model runs, in which precision, and how much of it waits in host memory or on disk."""

from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import psutil
import torch

from fp8q._errors import DeviceError
from fp8q._formats.reading import Model
from fp8q._text import format_size

_USABLE = 0.75  # of the free memory; the rest is for activations and logits
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_OFFLOADED_BATCH = 4


@dataclass
class Placement:
    device: torch.device
    dtype: torch.dtype
    budgets: dict[int | str, int] = field(default_factory=dict)  # bytes of one model by device; empty if it fits
    notices: list[str] = field(default_factory=list)

    @property
    def batch(self) -> int:
        """How many windows to run at once. Offloaded weights are fetched again for every batch."""
        return _OFFLOADED_BATCH if self.budgets else 1


def place(model: Model, copies: int, device_name: str, max_memory: int | None) -> Placement:
    """fp32 keeps the arithmetic's own rounding out of the figures, so it is used wherever it fits."""
    device = _find_device(device_name)
    host = int(_free_host_memory() * _USABLE)
    free = int(torch.cuda.mem_get_info(device)[0] * _USABLE) if device.type == "cuda" else host
    room = min(free, max_memory or free)
    weights = copies * sum(prod(weight.shape) for weight in model.weights)
    if weights * torch.float32.itemsize <= room:
        return Placement(device, torch.float32)
    own = model.checkpoint.config.dtype
    dtype = getattr(torch, own.torch_name if own else "bfloat16")
    placement = Placement(device, dtype)
    if dtype != torch.float32:
        placement.notices.append(f"float32 does not fit on {device}, so the arithmetic is {dtype}, which is coarser.")
    if (size := weights * dtype.itemsize) > room:
        placement.budgets = {"cpu": host // copies}
        placement.budgets[device.index if device.type == "cuda" else "cpu"] = room // copies
        placement.notices.append(
            f"The weights take {format_size(size)}, and {device} has {format_size(room)} for them. The rest is "
            f"offloaded to {'host memory, then to ' * (device.type == 'cuda')}a folder in $TMPDIR, which is slower."
        )
    return placement


def _find_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise DeviceError(f"--device {name}: torch finds {count or 'no'} GPU{'s' * (count > 1)}. Use --device cpu.")
    return torch.device("cuda", index)


def _free_host_memory() -> int:
    free = psutil.virtual_memory().available
    try:
        return min(free, int(_CONTAINER_LIMIT.read_text()))
    except (OSError, ValueError):  # no container, or no limit
        return free
