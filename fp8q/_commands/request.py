"""A plan, with everything else that its run needs."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fp8q._commands.options import WriteOptions
from fp8q._planning.plan import Plan

if TYPE_CHECKING:  # each is imported only by a run that uses it
    from fp8q._calibration.stage import CalibrationStage
    from fp8q._checkpoint.importance import Importance
    from fp8q._commands.target_size import MixStage


@dataclass
class Request:
    plan: Plan
    output: Path
    recorded: dict[str, Any]  # the options that decide the bytes
    options: WriteOptions
    started: float
    importance: "Importance | None" = None
    calibration: "CalibrationStage | None" = None
    arguments: dict[str, Any] | None = None  # of `quantize`, for the model card
    mix: "MixStage | None" = None  # it replaces `plan` once it has measured the sets
