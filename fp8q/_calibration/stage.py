"""The stage of `quantize --calibrate` that comes between the plan and the writer: text in, stored codes out."""

import shutil
from collections.abc import Container, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from msgspec import structs

from fp8q._calibration.amax import AmaxObserver, share_amaxes
from fp8q._calibration.candidates import Candidates
from fp8q._calibration.effects import measure_effects
from fp8q._calibration.layers import LayerByLayer
from fp8q._calibration.notices import about_outcomes
from fp8q._calibration.preparation import SEED, Setup, digest, streamed_model
from fp8q._calibration.smoothing import Smoother, smoothed_steps
from fp8q._calibration.store import LayerStore
from fp8q._checkpoint.disk import check_space
from fp8q._errors import DeviceError
from fp8q._folds import Fold
from fp8q._inference.text.self_text import self_written_windows
from fp8q._output.staging import Staging
from fp8q._planning.plan import Gptq, Plan, Step
from fp8q._progress import Progress
from fp8q._results import CalibrationRun
from fp8q._text import significant
from fp8q._writing.writer import GivenCodes


class Calibrated(NamedTuple):
    plan: Plan  # with the folds, and with steps that take the stored codes
    codes: GivenCodes
    summary: CalibrationRun
    output_errors: dict[str, float]  # by weight
    notices: list[str]


class CalibrationStage:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._model, _, self._budget = setup.rounding
        self.summary = setup.summary  # as far as it is known before the run

    def run(self, plan: Plan, staging: Staging, progress: Progress) -> Calibrated:
        """Calibrate what is not yet in the staging folder.

        `plan` may have other schemes than `set_up` was given, since the same weights need the same memory.
        """
        candidates = Candidates(plan.steps, self._model)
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
                    with self._model.smoothed(folds):
                        self._round(plan, candidates, tokens, store, progress)
        if self._model.device.type == "cuda":
            torch.cuda.empty_cache()  # the writer's kernels allocate outside torch
        calibrated = {name: each for name, each in store.summaries.items() if each.plain < each.matrices}
        steps = smoothed_steps(_calibrated_steps(plan.steps, calibrated), folds)
        amaxes, about_amaxes = share_amaxes(steps, store.amaxes)
        summary = replace(self.summary, text_digest=digest(tokens), resumed_layers=resumed, smoothed_inputs=len(folds))
        return Calibrated(
            plan=replace(plan, steps=steps, folds=folds),
            codes=GivenCodes(store.files, {name: store.weights[name] for name in calibrated}, amaxes),
            summary=summary,
            output_errors={name: significant(each.noise / tokens.numel()) for name, each in calibrated.items()},
            notices=[*about_smoothing, *about_outcomes(steps, candidates, calibrated), *about_amaxes],
        )

    def measure_effects(self, sets: dict[str, list[Step]], staging: Staging, progress: Progress) -> dict[str, float]:
        """The KL that each of these sets adds, for --target-size. Text that the model writes is kept for `run`."""
        model, budget = self._model, self._budget
        weights = Candidates([step for steps in sets.values() for step in steps], model).weights
        with closing(LayerStore(staging, layers={})) as store, self._computing():
            tokens = self._text(store, progress)
            store.wait()
            with model, progress("Ranking", weights, " weights") as advance:
                return measure_effects(model, sets, tokens, budget, advance)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        try:
            with torch.no_grad(), torch.autocast(self._model.device.type, enabled=False):
                yield
        except torch.OutOfMemoryError:
            raise DeviceError(
                f"{self._model.device} ran out of memory. Pass a lower --max-memory or --max-tokens, or --device cpu."
            ) from None

    def _text(self, store: LayerStore, progress: Progress) -> torch.Tensor:
        """The tokens, [windows, length]. The model writes them if there is no --text and the store has none."""
        setup, text = self._setup, self._setup.text
        if isinstance(text, torch.Tensor):
            return text
        if (stored := store.read_tokens()) is not None:
            return torch.from_numpy(stored).view(-1, setup.length)
        tokenizer, count = setup.architecture.tokenizer, self.summary.tokens
        with (
            streamed_model(setup.source, setup.architecture, self._model.device, text.dtype) as streamed,
            streamed.resident() as model,
            progress("Writing calibration text", count, " tokens") as advance,
        ):
            written = self_written_windows(
                model, tokenizer, count, setup.length, SEED, cache_bytes=text.cache_bytes, advance=advance
            )
        store.put_tokens(written.numpy())
        return written

    def _smooth(
        self, plan: Plan, candidates: Candidates, tokens: torch.Tensor, store: LayerStore, progress: Progress
    ) -> tuple[list[Fold], list[str]]:
        """The folds, and notices."""
        if (stored := store.read_folds()) is not None:
            return stored, []
        model, budget = self._model, self._budget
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
        model, budget = self._model, self._budget
        with model, progress("Calibrating", candidates.weights, " weights") as advance:
            batches = list(tokens.split(budget.batch))
            LayerByLayer(model, candidates, batches, store, budget.solver, advance).run(AmaxObserver(model, plan.steps))


def _calibrated_steps(steps: list[Step], names: Container[str]) -> list[Step]:
    return [structs.replace(step, method=Gptq()) if step.target.name in names else step for step in steps]
