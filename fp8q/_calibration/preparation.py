"""Choosing the device, the precision and the text of a calibration. No weight is read, so a dry run does this too."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import xxhash

from fp8q._calibration.candidates import Candidates
from fp8q._calibration.fitting import GenerationFit, Room, RoundingFit, fit_generation, fit_rounding
from fp8q._errors import DeviceError, UsageError
from fp8q._formats.reading import Model
from fp8q._inference.architecture import Architecture, find_architecture
from fp8q._inference.placement import find_device, usable_memory
from fp8q._inference.streaming import StreamedModel
from fp8q._inference.text.self_text import written_shape
from fp8q._inference.text.text_file import TextFile
from fp8q._inference.text.tokens import start_tokens
from fp8q._inference.text.windows import FEWEST_FOR_HESSIANS, calibration_windows
from fp8q._kernels.cuda.gpu import find_gpu
from fp8q._planning.plan import Gptq, Plan
from fp8q._results import CalibrationRun

SEED = 0  # of the text that a model writes itself
DEFAULT_TOKENS = {"cpu": 2**15, "cuda": 2**17}


class CalibrationRequest(NamedTuple):
    text: TextFile | None  # None has the model write its own
    max_tokens: int | None
    sequence_length: int | None
    device: str
    max_memory: int | None


@dataclass(frozen=True)
class Setup:
    source: Model
    architecture: Architecture
    rounding: RoundingFit
    length: int  # of each window
    text: torch.Tensor | GenerationFit  # the tokens of --text, [windows, length], or how the model writes its own
    notices: list[str]

    @property
    def summary(self) -> CalibrationRun:
        model, windows, budget = self.rounding
        memory_bytes, text_digest = budget.most, None
        if isinstance(self.text, GenerationFit):
            memory_bytes = max(memory_bytes, self.text.bytes)
        else:
            text_digest = digest(self.text)
        return CalibrationRun(
            method=Gptq.name,
            seed=SEED,
            text="file" if text_digest else "self-written",
            text_digest=text_digest,
            tokens=windows * self.length,
            sequence_length=self.length,
            device=str(model.device),
            dtype=str(model.dtype).removeprefix("torch."),
            memory_bytes=memory_bytes,
        )


def set_up(source: Model, plan: Plan, request: CalibrationRequest) -> Setup:
    """Read the text, and fit the run to the memory. Raises if it does not fit, or the plan has nothing to calibrate."""
    architecture = find_architecture(source.checkpoint)
    device, notices = _usable_device(request.device)
    limit = request.max_tokens or DEFAULT_TOKENS[device.type]
    tokens = None
    if request.text:
        tokens = calibration_windows(request.text, architecture, limit, request.sequence_length)
        windows, length = tokens.shape
        notices += request.text.notices
    else:
        config, start = architecture.config.get_text_config(), start_tokens(architecture.tokenizer)
        windows, length = written_shape(config, start, limit, request.sequence_length)
        notices += _about_few_tokens(limit)

    models = [streamed_model(source, architecture, device, dtype) for dtype in _dtypes(device)]
    candidates = Candidates(plan.steps, models[0])
    if not (candidates.targets or plan.scales_to_measure):
        raise UsageError(
            "--calibrate has nothing to round here: it takes the weights that the model multiplies text with, in "
            "any scheme but int8-col-t, unless they only change format. Leave --calibrate out."
        )
    usable = usable_memory(device, request.max_memory)
    room = Room(usable, str(device), is_flag=usable == request.max_memory)
    rounding = fit_rounding(models, candidates, windows, length, room, may_shorten=request.max_tokens is None)
    if rounding.windows < windows:
        notices.append(f"To fit the memory, calibration uses only {rounding.windows * length:,} tokens.")
    text = fit_generation(models, rounding.windows, length, room) if tokens is None else tokens[: rounding.windows]
    return Setup(source, architecture, rounding, length, text, notices)


def streamed_model(
    source: Model, architecture: Architecture, device: torch.device, dtype: torch.dtype
) -> StreamedModel:
    experts = "grouped_mm" if device.type == "cuda" and dtype == torch.bfloat16 else "eager"
    return StreamedModel(source, architecture, device, dtype, experts_implementation=experts)


def digest(tokens: torch.Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(tokens.contiguous().numpy().astype("<i8").tobytes())


def _usable_device(name: str) -> tuple[torch.device, list[str]]:
    """The device to calibrate on, and notices. torch can use some GPUs on which the solver's kernels do not load."""
    device = find_device(name)
    try:
        if device.type == "cuda":
            find_gpu(device.index).check()
    except DeviceError as error:
        if name != "auto":
            raise
        return torch.device("cpu"), [f"Calibration runs on the CPU in place of the GPU. {error}"]
    return device, []


def _dtypes(device: torch.device) -> list[torch.dtype]:
    """The dtypes to run the model in, fastest first. fp16 is left out, since ordinary activations overflow it."""
    if device.type == "cuda":
        return [torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float32]
    return [torch.float32, torch.bfloat16]


def _about_few_tokens(limit: int) -> Iterator[str]:
    if limit < FEWEST_FOR_HESSIANS:
        yield (
            f"--max-tokens {limit} is too few: the result may be worse than with no calibration. "
            f"Use {FEWEST_FOR_HESSIANS:,} or more."
        )
