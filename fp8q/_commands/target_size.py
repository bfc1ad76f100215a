"""The stage of `quantize --target-size` that measures the sets, and settles the plan by the result."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from fp8q._commands.options import QuantizeOptions, start_executor
from fp8q._formats.reading import Model
from fp8q._planning.choices import Choices
from fp8q._planning.mixing import Mixes
from fp8q._planning.plan import Plan
from fp8q._progress import Progress
from fp8q._results import Mix, SetReport
from fp8q._text import format_size, significant

if TYPE_CHECKING:  # a dry run needs neither
    from fp8q._calibration.stage import CalibrationStage
    from fp8q._output.staging import Staging

KL, WEIGHT_ERROR = "kl", "weight error"

_NOTABLE_SHARE = 0.02  # of the size, if it stays unused


class MixStage:
    """`plan` and `summary` are a guess from the headers, in which every set has the same effect. `run` measures."""

    def __init__(self, model: Model, choices: Choices, options: QuantizeOptions) -> None:
        self._mixes, self._choices, self._options = Mixes(model, choices), choices, options
        self._ranked_by = (KL if choices.calibrated else WEIGHT_ERROR) if self._mixes.needs_ranking else None
        self.plan, self.summary = self._choose(dict.fromkeys(self._mixes.extra_bytes, 1.0), is_measured=False)

    @property
    def label(self) -> str:
        """The size as it was given, for the name of the output folder."""
        return "".join(str(self._options.get("target_size")).split())

    def run(self, staging: "Staging", calibration: "CalibrationStage | None", progress: Progress) -> tuple[Plan, Mix]:
        """Measure the sets, unless an interrupted run has, and return the plan and the summary that follow."""
        if self._ranked_by is None:
            return self.plan, self.summary
        if (recorded := staging.read_effects()) is None:
            staging.discard_work()  # whatever is there may be of another mix
            effects = {name: significant(each) for name, each in self._measure(staging, calibration, progress).items()}
            staging.write_effects(recorded := json.dumps(effects).encode())
        return self._choose(json.loads(recorded), is_measured=True)

    def _measure(
        self, staging: "Staging", calibration: "CalibrationStage | None", progress: Progress
    ) -> dict[str, float]:
        from fp8q._writing.weight_errors import relative_errors

        sets = self._mixes.narrow_steps()
        if calibration:
            return calibration.measure_effects(sets, staging, progress)
        with progress("Ranking", sum(step.source.size for steps in sets.values() for step in steps), "B") as advance:
            return relative_errors(self.plan.source.folder, sets, start_executor(self._options), advance)

    def _choose(self, effects: dict[str, float], is_measured: bool) -> tuple[Plan, Mix]:
        mixes, choices = self._mixes, self._choices
        widened = set(mixes.choose(effects))
        plan = mixes.plan(widened)
        notices = [*plan.notices, *self._notices(plan.size)]
        sets = [
            SetReport(
                name=name,
                scheme=(choices.wider if name in widened else choices.scheme).name,
                extra_bytes=extra_bytes,
                effect=effects.get(name) if is_measured else None,
            )
            for name, extra_bytes in mixes.extra_bytes.items()
        ]
        sets.sort(key=lambda each: (each.effect or 0) / max(1, each.extra_bytes), reverse=True)
        return replace(plan, notices=notices), Mix(mixes.target_size, self._ranked_by, sets)

    def _notices(self, size: int) -> Iterator[str]:
        mixes, wider = self._mixes, self._choices.wider.name
        unused = mixes.target_size - size
        if self._ranked_by and self._options.get("dry_run"):
            yield f"A dry run measures nothing, so it guesses which sets get {wider}. The real run may choose others."
        if unused <= _NOTABLE_SHARE * mixes.target_size:
            return
        spare = f"{format_size(unused)} of --target-size stay unused"
        if mixes.all_fit:
            yield f"{spare}, since every set that may have {wider} has it."
        elif mixes.ties_experts:
            yield (
                f"{spare}, since transformers needs one scheme for the routed experts of all layers. With --engine "
                "vllm, each layer's are chosen on their own."
            )
        else:
            yield f"{spare}, since no further set fits as {wider} in a mix that the engines load."
