"""From a plan to its result: what `quantize` and `dequantize` share.

Only a real run imports `production.py`, and with it numpy, the executor and the writer.
"""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fp8q._checkpoint.disk import absolute
from fp8q._commands.feedback import announce
from fp8q._commands.options import WriteOptions, device_and_memory
from fp8q._commands.request import Prepared, Request
from fp8q._kernels.device_choice import wake_gpu, wants_gpu
from fp8q._output.replacing import check_apart
from fp8q._results import Conversion, TensorReport
from fp8q._verification.figures import report

if TYPE_CHECKING:
    from fp8q._writing.runner import Runner


def choose_runner(options: WriteOptions, ray: str | None = None) -> "Runner | None":
    """Check the flags that say where to run, and return the runner. A dry run gets None."""
    dry_run = options.get("dry_run", False)
    if ray is None:
        device, _ = device_and_memory(options)
        if dry_run:
            wants_gpu(device)
            return None
        wake_gpu(device)
    from fp8q._commands.production import start_runner

    runner = start_runner(options, ray)
    return None if dry_run else runner


def convert(request: Request, runner: "Runner | None") -> Conversion:
    """Write the plan with this runner, or only report it if there is none."""
    plan = request.plan
    output = Path(os.path.realpath(absolute(request.output)))
    check_apart(output, (plan.source.folder.root / name for name in plan.source.folder.sizes))
    if runner is None:
        reports = [report(step.source, step.target, step.reason) for step in plan.steps]
        return _as_planned(request, request.expected, reports, announce([*plan.notices, *request.notices]))
    from fp8q._commands.production import produce

    prepared, written, reports, sqnr_db, notices = produce(request, output, runner)
    return replace(
        _as_planned(request, prepared, reports, notices),
        dry_run=False,
        sqnr_db=sqnr_db,
        devices=dict(written.devices),
        resumed_bytes=written.resumed,
    )


def _as_planned(request: Request, prepared: Prepared, reports: list[TensorReport], notices: list[str]) -> Conversion:
    """The result, without what only writing can tell."""
    plan = prepared.plan
    return Conversion(
        output=str(request.output),
        format=plan.format.name if plan.format else None,
        architecture=plan.source.config.architecture,
        dry_run=True,
        input_bytes=plan.source.size,
        output_bytes=plan.size,
        sqnr_db=None,
        tensor_parallel=plan.tensor_parallel,
        engines=plan.engines,
        devices={},
        resumed_bytes=0,
        seconds=time.monotonic() - request.started,
        notices=plan.source.folder.notices + notices,
        tensors=reports,
        copied=plan.source.extras,
        left_behind=dict(sorted(plan.source.left_behind.items())),
        kv_cache="fp8" if any(scale.of == "keys" for step in plan.steps for scale in step.scales) else None,
        calibration=prepared.calibration,
        mix=prepared.mix,
    )
