"""`fp8q.load`."""

import torch

from fp8q._checkpoint.checkpoint import Location, open_folder, read_checkpoint
from fp8q._commands.options import find_float
from fp8q._errors import DeviceError
from fp8q._executor.executor import Executor
from fp8q._formats.reading import read_model
from fp8q._inference.state_dict import dequantized_tensors


def load(
    path: Location, dtype: object = None, device: torch.device | str | int | None = "cpu"
) -> dict[str, torch.Tensor]:
    """A dequantized state dict from a checkpoint in any format that fp8q reads, under the original names and shapes.

    Every bf16, fp16 and fp32 tensor comes back as `dtype`, a torch dtype or its name. By default, each has the dtype
    that it had before it was quantized.
    """
    float_type = find_float(dtype)
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DeviceError(f"torch cannot use the device {device} ({error}). Pass another.") from None
    model = read_model(read_checkpoint(open_folder(path)))
    try:
        return {name: tensor.to(device) for name, tensor in dequantized_tensors(model, float_type, Executor("cpu"))}
    except torch.OutOfMemoryError:
        raise DeviceError(f"{path} does not fit in the free memory of {device}. Load it on the CPU.") from None
