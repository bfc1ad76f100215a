"""A plan, with everything else that its run needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fp8q._commands.options import WriteOptions
from fp8q._planning.plan import Plan
from fp8q._results import CalibrationRun, Mix

if TYPE_CHECKING:  # each is imported only by a run that uses it
    from fp8q._calibration.stage import CalibrationStage
    from fp8q._checkpoint.importance import Importance
    from fp8q._commands.target_size import MixStage


class Prepared(NamedTuple):
    """The plan that is written, and what the stages before the writer found."""

    plan: Plan
    mix: Mix | None
    calibration: CalibrationRun | None
    output_errors: Mapping[str, float] = {}  # by calibrated weight


@dataclass(frozen=True)
class Request:
    plan: Plan  # from the headers alone
    output: Path
    recorded: dict[str, Any]  # the options that decide the bytes
    options: WriteOptions
    started: float
    importance: "Importance | None" = None
    arguments: dict[str, Any] | None = None  # of `quantize`, for the model card
    notices: Sequence[str] = ()  # besides the plan's own
    # These run before the writer, in this order, and each returns a new plan.
    mix_stage: "MixStage | None" = None
    calibration_stage: "CalibrationStage | None" = None

    @property
    def expected(self) -> Prepared:
        """What is known before any stage has run, and so all that a dry run can report."""
        mix = self.mix_stage.summary if self.mix_stage else None
        calibration = self.calibration_stage.summary if self.calibration_stage else None
        return Prepared(self.plan, mix, calibration)
