"""Every check of an output against its source, gathered into problems, notices and figures."""

from dataclasses import dataclass, field

from fp8q._formats.reading import Model
from fp8q._results import TensorReport
from fp8q._text import listed
from fp8q._verification.comparison import Comparison
from fp8q._verification.configs import compare_configs
from fp8q._verification.conversion import compare_scales
from fp8q._verification.figures import figures
from fp8q._verification.scales import check_scales


@dataclass(frozen=True)
class Judgement:
    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    quantized: list[TensorReport] = field(default_factory=list)  # lowest SQNR first
    kept: list[TensorReport] = field(default_factory=list)
    sqnr_db: float | None = None
    max_abs_error: float | None = None


def judge_output(comparison: Comparison, min_sqnr: float | None, damaged: set[str]) -> Judgement:
    """Judge a comparison that has been measured. `damaged` names the tensors that failed their checksums."""
    source, output, manifest = comparison.source, comparison.output, comparison.manifest
    problems, notices = comparison.judge(min_sqnr, damaged)
    problems = problems + check_scales(output, source)
    if comparison.only_changed_format and not (manifest and manifest.calibration):
        problems += compare_scales(output, source)
    if manifest is None:  # otherwise its checksums cover the config, and its list the files
        config_problems, config_notices = compare_configs(output, source)
        problems += config_problems
        notices = [*notices, *output.warnings, *config_notices, *_about_other_weights(output)]
    quantized, kept = comparison.reports()
    sqnr_db, max_abs_error = figures(comparison.total) if quantized else (None, None)
    return Judgement(problems, notices, quantized, kept, sqnr_db, max_abs_error)


def _about_other_weights(output: Model) -> list[str]:
    unread = [name for name in output.checkpoint.left_behind if name.endswith(".safetensors") and "/" not in name]
    return [f"Not checked, though some loaders may read them: {listed(unread)}."] if unread else []
