"""The stage of `quantize --calibrate` that comes between the plan and the writer: text in, stored codes out."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
import xxhash
from msgspec import structs

from fp8q._calibration.amax import AmaxObserver, share_amaxes
from fp8q._calibration.candidates import Candidates
from fp8q._calibration.effects import measure_effects
from fp8q._calibration.fitting import GenerationFit, Room, RoundingFit, fit_generation, fit_rounding
from fp8q._calibration.layers import LayerByLayer
from fp8q._calibration.notices import about_outcomes
from fp8q._calibration.smoothing import Smoother, smoothed_steps
from fp8q._calibration.store import LayerStore
from fp8q._checkpoint.disk import check_space
from fp8q._errors import DeviceError, UsageError
from fp8q._folds import Fold
from fp8q._formats.reading import Model
from fp8q._inference.architecture import find_architecture
from fp8q._inference.placement import find_device, usable_memory
from fp8q._inference.streaming import StreamedModel
from fp8q._inference.text.self_text import self_written_windows, written_shape
from fp8q._inference.text.text_file import TextFile
from fp8q._inference.text.tokens import start_tokens
from fp8q._inference.text.windows import FEWEST_FOR_HESSIANS, calibration_windows
from fp8q._kernels.cuda.gpu import find_gpu
from fp8q._output.staging import Staging
from fp8q._planning.plan import Gptq, Plan, Step
from fp8q._progress import Progress
from fp8q._results import CalibrationRun
from fp8q._text import significant
from fp8q._writing.writer import GivenCodes

SEED = 0  # of the text that a model writes itself
DEFAULT_TOKENS = {"cpu": 2**15, "cuda": 2**17}


class CalibrationRequest(NamedTuple):
    text: TextFile | None  # None has the model write its own
    max_tokens: int | None
    sequence_length: int | None
    device: str
    max_memory: int | None


class Calibrated(NamedTuple):
    plan: Plan  # with the folds, and with steps that take the stored codes
    codes: GivenCodes
    summary: CalibrationRun
    output_errors: dict[str, float]  # by weight
    notices: list[str]


class CalibrationStage:
    """One calibration run. The constructor reads the text but no weights, so a dry run can give `summary`."""

    def __init__(self, model: Model, plan: Plan, request: CalibrationRequest) -> None:
        self._source, self._request = model, request
        self._architecture = find_architecture(model.checkpoint)
        self._device, self.notices = _usable_device(request.device)
        self._tokens: torch.Tensor | None = None  # of --text
        windows, length = self._prepare_text()
        self._fit(plan, windows, length)
        if self._rounding.windows < windows:
            windows = self._rounding.windows
            self.notices.append(f"To fit the memory, calibration uses only {windows * length:,} tokens.")
        if self._tokens is not None:
            self._tokens = self._tokens[:windows]
        self.summary = CalibrationRun(
            method=Gptq.name,
            seed=SEED,
            text="file" if request.text else "self-written",
            text_digest=None if self._tokens is None else _digest(self._tokens),
            tokens=windows * length,
            sequence_length=length,
            device=str(self._device),
            dtype=str(self._rounding.model.dtype).removeprefix("torch."),
            memory_bytes=max(self._rounding.budget.most, self._generation.bytes if self._generation else 0),
        )

    def run(self, plan: Plan, staging: Staging, progress: Progress) -> Calibrated:
        """Calibrate what is not yet in the staging folder.

        `plan` is the constructor's, or one that quantizes the same weights in other schemes and so fits as well.
        """
        candidates = Candidates(plan.steps, self._rounding.model)
        with closing(LayerStore(staging, candidates.layers)) as store:
            resumed = len(store.finished_layers)
            if not store.is_complete:
                staging.discard_parts()  # they may hold the codes of layers that are about to be made again
                needed = store.missing_bytes + sum(plan.sizes.values())
                check_space(staging.output, needed, shutil.disk_usage(staging.root).free, "choose another -o")
            with self._computing():
                tokens = self._text(store, progress)
                folds, about_smoothing = self._smooth(plan, candidates, tokens, store, progress)
                if not store.is_complete:
                    with self._rounding.model.smoothed(folds):
                        self._round(plan, candidates, tokens, store, progress)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # the writer's kernels allocate outside torch
        calibrated = {name: each for name, each in store.summaries.items() if each.plain < each.matrices}
        steps = [
            structs.replace(step, method=Gptq()) if step.target.name in calibrated else step for step in plan.steps
        ]
        steps = smoothed_steps(steps, folds)
        amaxes, about_amaxes = share_amaxes(steps, store.amaxes)
        summary = replace(self.summary, text_digest=_digest(tokens), resumed_layers=resumed, smoothed_inputs=len(folds))
        return Calibrated(
            plan=replace(plan, steps=steps, folds=folds),
            codes=GivenCodes(store.files, {name: store.weights[name] for name in calibrated}, amaxes),
            summary=summary,
            output_errors={name: significant(each.noise / tokens.numel()) for name, each in calibrated.items()},
            notices=[*about_smoothing, *about_outcomes(steps, candidates, calibrated), *about_amaxes],
        )

    def measure_effects(self, sets: dict[str, list[Step]], staging: Staging, progress: Progress) -> dict[str, float]:
        """The KL that each of these sets adds, for --target-size. Text that the model writes is kept for `run`."""
        model, _, budget = self._rounding
        weights = Candidates([step for steps in sets.values() for step in steps], model).weights
        with closing(LayerStore(staging, layers={})) as store, self._computing():
            tokens = self._text(store, progress)
            store.wait()
            with model, progress("Ranking", weights, " weights") as advance:
                return measure_effects(model, sets, tokens, budget, advance)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        try:
            with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                yield
        except torch.OutOfMemoryError:
            raise DeviceError(
                f"{self._device} ran out of memory. Pass a lower --max-memory or --max-tokens, or --device cpu."
            ) from None

    def _prepare_text(self) -> tuple[int, int]:
        """Read --text if it is given. Returns the count and the length of the windows, whoever writes the text."""
        request, architecture = self._request, self._architecture
        limit = request.max_tokens or DEFAULT_TOKENS[self._device.type]
        if request.text:
            self._tokens = calibration_windows(request.text, architecture, limit, request.sequence_length)
            self.notices += request.text.notices
            return self._tokens.shape[0], self._tokens.shape[1]
        if limit < FEWEST_FOR_HESSIANS:
            self.notices.append(
                f"--max-tokens {limit} is too few: the result may be worse than with no calibration. "
                f"Use {FEWEST_FOR_HESSIANS:,} or more."
            )
        config, start = architecture.config.get_text_config(), start_tokens(architecture.tokenizer)
        return written_shape(config, start, limit, request.sequence_length)

    def _fit(self, plan: Plan, windows: int, length: int) -> None:
        """Choose how to run the model in the memory that there is. Raises if there is nothing to calibrate."""
        request = self._request
        models = [self._streamed(dtype) for dtype in self._dtypes()]
        candidates = Candidates(plan.steps, models[0])
        if not (candidates.targets or plan.scales_to_measure):
            raise UsageError(
                "--calibrate has nothing to round here: it takes the weights that the model multiplies text with, in "
                "any scheme but int8-col-t, unless they only change format. Leave --calibrate out."
            )
        usable = usable_memory(self._device, request.max_memory)
        room = Room(usable, str(self._device), is_flag=usable == request.max_memory)
        may_shorten = request.max_tokens is None
        self._rounding: RoundingFit = fit_rounding(models, candidates, windows, length, room, may_shorten)
        self._generation: GenerationFit | None = None
        if not request.text:
            self._generation = fit_generation(models, self._rounding.windows, length, room)

    def _dtypes(self) -> list[torch.dtype]:
        """The dtypes to run the model in, fastest first. fp16 is left out, since ordinary activations overflow it."""
        if self._device.type == "cuda":
            return [torch.bfloat16 if torch.cuda.get_device_capability(self._device) >= (8, 0) else torch.float32]
        return [torch.float32, torch.bfloat16]

    def _streamed(self, dtype: torch.dtype) -> StreamedModel:
        experts = "grouped_mm" if self._device.type == "cuda" and dtype == torch.bfloat16 else "eager"
        return StreamedModel(self._source, self._architecture, self._device, dtype, experts_implementation=experts)

    def _text(self, store: LayerStore, progress: Progress) -> torch.Tensor:
        if self._generation is None:
            assert self._tokens is not None
            return self._tokens
        tokens, length = self.summary.tokens, self.summary.sequence_length
        if (stored := store.read_tokens()) is not None:
            return torch.from_numpy(stored).view(-1, length)
        with (
            self._streamed(self._generation.dtype) as streamed,
            streamed.resident() as model,
            progress("Writing calibration text", tokens, " tokens") as advance,
        ):
            tokenizer = self._architecture.tokenizer
            written = self_written_windows(
                model, tokenizer, tokens, length, SEED, cache_bytes=self._generation.cache_bytes, advance=advance
            )
        store.put_tokens(written.numpy())
        return written

    def _smooth(
        self, plan: Plan, candidates: Candidates, tokens: torch.Tensor, store: LayerStore, progress: Progress
    ) -> tuple[list[Fold], list[str]]:
        """The folds, and notices."""
        if (stored := store.read_folds()) is not None:
            return stored, []
        model, _, budget = self._rounding
        smoother = Smoother(model, candidates, plan.steps)
        if not smoother.layers:
            return [], []
        with model, progress("Smoothing", len(smoother.layers), " layers") as advance:
            folds = smoother.folds(tokens, budget.batch, advance)
        store.put_folds(folds)
        return folds, list(smoother.notices())

    def _round(
        self, plan: Plan, candidates: Candidates, tokens: torch.Tensor, store: LayerStore, progress: Progress
    ) -> None:
        model, _, budget = self._rounding
        with model, progress("Calibrating", candidates.weights, " weights") as advance:
            batches = list(tokens.split(budget.batch))
            LayerByLayer(model, candidates, batches, store, budget.solver, advance).run(AmaxObserver(model, plan.steps))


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
