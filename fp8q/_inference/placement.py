"""Where models run, in which precision, and how the memory there is shared between weights and activations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fp8q._dtypes import F32
from fp8q._errors import DeviceError
from fp8q._formats.reading import Model
from fp8q._inference.architecture import Architecture
from fp8q._inference.streaming import StreamedModel
from fp8q._kernels.device_choice import gpu_index
from fp8q._resources import free_memory
from fp8q._text import format_size

_USABLE = 0.75  # of the free memory, since the sizes of activations are estimates
_WEIGHTS_SHARE = 0.75  # the most that weights take of the memory, if they can do with less


class _Tokens(NamedTuple):
    """How many tokens a kind of device needs to stay busy. More would only take memory."""

    batch: int  # in one call of a layer
    sweep: int  # for each time that the weights are read


_ENOUGH_TOKENS = {"cpu": _Tokens(batch=512, sweep=2**14), "cuda": _Tokens(batch=4096, sweep=2**17)}


class TokenBytes(NamedTuple):
    """An estimate of the activations that one token takes."""

    waiting: int  # between layers
    running: int  # more, while its batch is within a layer or the head


@dataclass
class Placement:
    device: torch.device
    models: list[StreamedModel]
    batch: int  # windows in a batch
    sweep: int  # batches that go through the model together, for one reading of its weights
    fits_in_fp32: bool
    notices: list[str]


def place(
    models: Sequence[Model], architecture: Architecture, window: int, device_name: str, max_memory: int | None
) -> Placement:
    """Fit models that run side by side on windows of `window` tokens. The first is the others' source.

    fp32 keeps the arithmetic's own rounding out of the figures, so it is used wherever one layer fits in it.
    """
    device = find_device(device_name)
    room = usable_memory(device, max_memory)
    # fp16 is never used, since the activations of sound models overflow it.
    is_fp32 = models[0].checkpoint.config.dtype == F32
    for dtype in [torch.float32] if is_fp32 else [torch.float32, torch.bfloat16]:
        streamed = [StreamedModel(model, architecture, device, dtype, budget=1, source=models[0]) for model in models]
        token = token_bytes(architecture.config, window, dtype, _holds_scores(streamed[0]))
        waiting, running = (len(models) * window * size for size in token)
        least = sum(model.plan.bytes for model in streamed) + waiting + running
        if least <= room:
            break
    notices = []
    if dtype != torch.float32:
        notices.append(f"A layer in float32 does not fit on {device}, so the arithmetic is bfloat16, which is coarser.")
    if least > room:
        limit = "--max-memory allows" if room == max_memory else "is free"
        notices.append(
            f"One layer and one window of text take about {format_size(least)}, and cannot be divided further. That "
            f"is more than the {format_size(room)} that {limit}."
        )
    for model in streamed:
        model.limit(max(1, int((room - waiting - running) * _WEIGHTS_SHARE) // len(models)))
    left = room - sum(model.plan.bytes for model in streamed)
    enough = _ENOUGH_TOKENS[device.type]
    batch = max(1, min(enough.batch // window, left // 2 // running))
    windows = min(enough.sweep // window, (left - batch * running) // waiting)
    fits_in_fp32 = dtype == torch.float32 and least <= room
    return Placement(device, streamed, batch, max(1, windows // batch), fits_in_fp32, notices)


def find_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = gpu_index(name), torch.cuda.device_count()
    if index >= count:
        raise DeviceError(f"--device {name}: torch finds {count or 'no'} GPU{'s' * (count > 1)}. Use --device cpu.")
    return torch.device("cuda", index)


def usable_memory(device: torch.device, max_memory: int | None) -> int:
    """The bytes to plan with on this device."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
    usable = int(free * _USABLE)
    return min(usable, max_memory or usable)


def token_bytes(
    config: Any, window: int, dtype: torch.dtype, holds_scores: bool = True, makes_logits: bool = True
) -> TokenBytes:
    """`holds_scores` says whether attention keeps its whole matrix of scores in memory, as fused kernels do not."""
    text = config.get_text_config()
    hidden = _size(text, "hidden_size", 4096)
    inner = _size(text, "intermediate_size", 4 * hidden)
    # The embeddings, the hidden states, a mask, and as much again for whatever else the layers hand on.
    waiting = 4 * hidden + window
    waiting += _size(text, "hidden_size_per_layer_input", 0) * _size(text, "num_hidden_layers", 0)  # embeddings too
    scores = _size(text, "num_attention_heads", 1) * window if holds_scores else 0
    in_layer = 4 * hidden + 3 * inner + scores
    in_head = 2 * _size(text, "vocab_size", 0) if makes_logits else 0
    return TokenBytes(waiting * dtype.itemsize, max(in_layer, in_head) * dtype.itemsize)


def _holds_scores(model: StreamedModel) -> bool:
    # On a GPU, torch has no fused attention for grouped queries in fp32.
    unfused = model.device.type == "cuda" and model.dtype == torch.float32
    return unfused or model.module.config.get_text_config()._attn_implementation == "eager"


def _size(config: Any, name: str, default: int) -> int:
    """A size from the config. Where the config gives one for each layer, it is the largest."""
    value = getattr(config, name, None)
    sizes = value if isinstance(value, list | tuple) else [value]
    return max((size for size in sizes if isinstance(size, int)), default=default)
