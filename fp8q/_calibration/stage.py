"""The stage of `quantize --calibrate` that comes between the plan and the writer: text in, stored codes out."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch
import xxhash

from fp8q._calibration.candidates import Candidates
from fp8q._calibration.layers import LayerByLayer
from fp8q._calibration.memory import share_memory
from fp8q._calibration.store import LayerStore, Outcomes
from fp8q._checkpoint.disk import check_space
from fp8q._errors import DeviceError, UsageError
from fp8q._formats.reading import Model
from fp8q._inference.architecture import find_architecture
from fp8q._inference.placement import find_device, usable_memory
from fp8q._inference.self_text import self_written_windows
from fp8q._inference.streaming import StreamedModel
from fp8q._inference.text_file import TextFile
from fp8q._inference.tokens import start_tokens
from fp8q._inference.windows import calibration_windows, even_shape, window_length
from fp8q._kernels.cuda.gpu import find_gpu
from fp8q._output.staging import Staging
from fp8q._planning.plan import Gptq, Plan, Round
from fp8q._planning.selection import layer_pattern
from fp8q._results import CalibrationRun
from fp8q._text import counted, format_size, listed
from fp8q._writing.writer import GivenCodes

SEED = 0  # of the text that a model writes itself
DEFAULT_TOKENS = {"cpu": 2**15, "cuda": 2**17}

_FEWEST_DEFAULT_TOKENS = 2**12  # to fit the memory, the default is halved down to this
_LEAST_CACHE_BYTES = 2**26  # for the keys and values of a model that writes its own text

Progress = Callable[[str, int, str], AbstractContextManager[Callable[[int], object]]]  # given label, total and unit


class CalibrationRequest(NamedTuple):
    text: TextFile | None  # None has the model write its own
    max_tokens: int | None
    sequence_length: int | None
    device: str
    max_memory: int | None


class CalibrationStage:
    """One calibration run. The constructor reads the text but no weights, so a dry run can give `summary`."""

    def __init__(self, model: Model, plan: Plan, request: CalibrationRequest) -> None:
        self._source, self._plan, self._request = model, plan, request
        self._architecture = find_architecture(model.checkpoint)
        self._device, self.notices = _usable_device(request.device)
        self._room = usable_memory(self._device, request.max_memory)
        limit = request.max_tokens or DEFAULT_TOKENS[self._device.type]
        self._tokens: torch.Tensor | None = None
        if request.text:
            self._tokens = calibration_windows(request.text, self._architecture, limit, request.sequence_length)
            self.notices += request.text.notices
            windows, length = self._tokens.shape
        else:
            config, start = self._architecture.config.get_text_config(), start_tokens(self._architecture.tokenizer)
            windows, length = even_shape(limit, window_length(config, start, request.sequence_length))
        windows, memory = self._fit(windows, length)
        if self._tokens is None:
            memory = max(memory, self._fit_writing())
        else:
            self._tokens = self._tokens[:windows]
        self.summary = CalibrationRun(
            method=Gptq.name,
            seed=SEED,
            text="file" if request.text else "self-written",
            text_digest=None if self._tokens is None else _digest(self._tokens),
            tokens=windows * length,
            sequence_length=length,
            device=str(self._device),
            dtype=str(self._model.dtype).removeprefix("torch."),
            memory_bytes=memory,
        )

    def run(self, staging: Staging, progress: Progress) -> tuple[GivenCodes, list[str]]:
        """Calibrate what is not yet in the staging folder, and change the plan's steps to take the stored codes.

        Returns where those are, and notices.
        """
        with closing(LayerStore(staging, self._candidates.layers)) as store:
            resumed = len(store.finished_layers)
            if not store.is_complete:
                staging.discard_parts()  # they may hold the codes of layers that are about to be made again
                needed = store.missing_bytes + sum(self._plan.sizes.values())
                check_space(staging.output, needed, shutil.disk_usage(staging.root).free, "choose another -o")
            try:
                with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                    tokens = self._text(store, progress)
                    if not store.is_complete:
                        self._round(tokens, store, progress)
            except torch.OutOfMemoryError:
                raise DeviceError(
                    f"{self._device} ran out of memory. Pass a lower --max-memory or --max-tokens, or --device cpu."
                ) from None
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # the writer's kernels allocate outside torch
        self.summary = replace(self.summary, text_digest=_digest(tokens), resumed_layers=resumed)
        outcomes = {name: each for name, each in store.outcomes.items() if each.plain < each.matrices}
        steps = self._plan.steps
        steps[:] = [step._replace(method=Gptq()) if step.target.name in outcomes else step for step in steps]
        given = GivenCodes(store.files, {name: store.weights[name] for name in outcomes})
        return given, list(self._about_results(outcomes))

    def _fit(self, windows: int, length: int) -> tuple[int, int]:
        """Choose the dtype and the budget. Returns how many of the windows are used, and the bytes that takes."""
        asked, config = windows, self._architecture.config
        fewest = windows if self._request.max_tokens else min(windows, max(1, _FEWEST_DEFAULT_TOKENS // length))
        models = [self._streamed(dtype) for dtype in self._dtypes()]
        self._candidates = Candidates(self._plan.steps, models[0])
        if not self._candidates.targets:
            raise UsageError(
                "--calibrate has nothing to round here: it takes the weights that the model multiplies text with, in "
                "any scheme but int8-col-t, unless they only change format. Leave --calibrate out."
            )
        while True:
            for model in models:
                self._model = model
                self._budget = share_memory(model, self._candidates, config, windows, length, self._room)
                if self._budget.least <= self._room:
                    if windows < asked:
                        self.notices.append(f"To fit the memory, calibration uses only {windows * length:,} tokens.")
                    return windows, self._budget.most
            if windows == fewest:
                raise UsageError(
                    f"Calibrating on {counted(windows * length, 'token')} takes at least "
                    f"{format_size(self._budget.least)}, for one layer, its statistics and the activations, but "
                    f"{self._describe_room()}. Lower --max-tokens, or use a larger --max-memory or another --device."
                )
            windows = max(fewest, windows // 2)

    def _fit_writing(self) -> int:
        """Choose the dtype in which the whole model writes its text. Returns the bytes that takes."""
        weights = sum(prod(weight.shape) for weight in self._source.weights)
        for dtype in self._dtypes():
            self._writing_dtype, size = dtype, weights * dtype.itemsize
            if size + _LEAST_CACHE_BYTES <= self._room:
                self._cache_bytes = min((self._room - size) // 2, 2**34 if self._device.type == "cuda" else 2**31)
                return size + self._cache_bytes
        raise UsageError(
            f"With no --text the model writes its own calibration text, for which all {format_size(size)} of it must "
            f"be in memory, but {self._describe_room()}. Pass --text FILE, with 100,000 words or so like those that "
            "the model will read."
        )

    def _dtypes(self) -> list[torch.dtype]:
        """The dtypes to run the model in, fastest first. fp16 is left out, since ordinary activations overflow it."""
        if self._device.type == "cuda":
            return [torch.bfloat16 if torch.cuda.get_device_capability(self._device) >= (8, 0) else torch.float32]
        return [torch.float32, torch.bfloat16]

    def _streamed(self, dtype: torch.dtype) -> StreamedModel:
        experts = "grouped_mm" if self._device.type == "cuda" and dtype == torch.bfloat16 else "eager"
        return StreamedModel(self._source, self._architecture, self._device, dtype, experts_implementation=experts)

    def _describe_room(self) -> str:
        limit = "--max-memory allows" if self._room == self._request.max_memory else f"{self._device} can spare"
        return f"{limit} {format_size(self._room)}"

    def _text(self, store: LayerStore, progress: Progress) -> torch.Tensor:
        if self._tokens is not None:
            return self._tokens
        tokens, length = self.summary.tokens, self.summary.sequence_length
        if (stored := store.read_tokens()) is not None:
            return torch.from_numpy(stored).view(-1, length)
        with (
            self._streamed(self._writing_dtype) as streamed,
            streamed.resident() as model,
            progress("Writing calibration text", tokens, " tokens") as advance,
        ):
            tokenizer = self._architecture.tokenizer
            written = self_written_windows(
                model, tokenizer, tokens, length, SEED, cache_bytes=self._cache_bytes, advance=advance
            )
        store.put_tokens(written.numpy())
        return written

    def _round(self, tokens: torch.Tensor, store: LayerStore, progress: Progress) -> None:
        with self._model, progress("Calibrating", self._candidates.weights, " weights") as advance:
            rounding = LayerByLayer(self._model, self._candidates, store, self._budget.solver, advance)
            rounding.run(list(tokens.split(self._budget.batch)))

    def _about_results(self, outcomes: dict[str, Outcomes]) -> Iterator[str]:
        plain = [step.target.name for step in self._plan.steps if isinstance(step.method, Round)]
        experts = {name for name in (*plain, *outcomes) if name in self._candidates.targets}
        experts = {name for name in experts if self._candidates.is_expert(name)}
        idle = [name for name in plain if name in experts] + [name for name, each in outcomes.items() if each.plain]
        if idle:
            yield (
                f"No token reached some experts, so all or part of {counted(len(idle), 'tensor')} got the plain scale "
                f"search: {_patterns(idle)}. A longer and more varied text reaches more experts."
            )
        if others := [name for name in plain if name not in experts]:
            yield (
                f"{counted(len(others), 'tensor')} got the plain scale search, because text does not reach them or "
                f"gives them only zeros, or their scheme cannot be calibrated: {_patterns(others)}."
            )
        if damped := [name for name, each in outcomes.items() if each.damped]:
            yield f"{counted(len(damped), 'tensor')} had a singular Hessian, and got more damping: {listed(damped)}."


def _patterns(names: list[str]) -> str:
    return listed(dict.fromkeys(map(layer_pattern, names)))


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


def _digest(tokens: torch.Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(tokens.contiguous().numpy().astype("<i8").tobytes())
