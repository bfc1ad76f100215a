"""Carrying out a plan: staging, calibrating, writing, the manifest, and publishing."""

import shlex
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from fp8q._checkpoint.folder import MANIFEST
from fp8q._commands.feedback import announce, progress_bar
from fp8q._commands.inputs import changed_inputs, drop_changed_side_files
from fp8q._commands.options import WriteOptions, device_and_memory, start_executor
from fp8q._commands.records import fingerprint, make_manifest
from fp8q._commands.request import Prepared, Request
from fp8q._errors import CheckpointError, UsageError
from fp8q._executor.actions import NotFiniteError
from fp8q._executor.job import Result
from fp8q._kernels.interface import ErrorStats
from fp8q._output.replacing import about_losses
from fp8q._output.staging import Staging
from fp8q._planning.plan import Plan
from fp8q._progress import Advance
from fp8q._results import TensorReport
from fp8q._text import counted, listed
from fp8q._verification.figures import figures, report
from fp8q._verification.limits import least_sqnr_db
from fp8q._weights import Quantized
from fp8q._writing.runner import LocalRunner, Runner
from fp8q._writing.writer import Writer, Written


class Produced(NamedTuple):
    prepared: Prepared
    written: Written
    reports: list[TensorReport]
    sqnr_db: float | None  # of all the quantized weights
    notices: list[str]


def start_runner(options: WriteOptions, ray: str | None) -> Runner:
    if ray is None:
        return LocalRunner(start_executor(options))
    if not find_spec("ray"):
        raise UsageError("--ray needs the ray extra. To install fp8q[ray], run `pip install '.[ray]'` in its checkout.")
    from fp8q._cluster.cluster import Cluster

    return Cluster(ray, *device_and_memory(options))


def produce(request: Request, output: Path, runner: Runner) -> Produced:
    """Write and publish the output."""
    source, options = request.plan.source, request.options
    stamps = {name: source.folder.stamp(name) for name in source.extras}
    staging = Staging(output, options.get("overwrite", False), options.get("fsync", True), stamps)
    writer = Writer(request.plan, staging.staged, request.importance)
    runner.prepare(writer)
    with staging.locked():
        try:
            prepared, written, notices = _write_tensors(request, staging, writer, runner)
        except NotFiniteError:
            staging.discard()
            raise
        if changed := next(changed_inputs(request), None):
            staging.discard()
            raise CheckpointError(f"{changed}: it changed during the run. Run fp8q again.")
        notices += announce(drop_changed_side_files(source))

        plan, reports = prepared.plan, _reports(prepared, written.weights)
        sqnr_db, _ = figures(ErrorStats.total(result.stats for result in written.weights.values()))
        for name, content in plan.documents.items():
            staging.write(name, content)
        staging.write_lines(MANIFEST, make_manifest(request, prepared, written, reports, sqnr_db, output).render())
        staging.publish([*plan.sizes, MANIFEST])
    notices += announce([*written.notices, *_about_poor_results(plan, reports)])
    return Produced(prepared, written, reports, sqnr_db, notices)


def _write_tensors(
    request: Request, staging: Staging, writer: Writer, runner: Runner
) -> tuple[Prepared, Written, list[str]]:
    """Run the request's stages, and then fill the shards. Also returns the notices.

    `writer` is for the request's own plan. A stage gives a new plan, which needs a new writer.
    """

    def progress(label: str, total: int, unit: str) -> AbstractContextManager[Advance]:
        return progress_bar(label, total, request.options.get("progress", False), unit)

    prepared = request.expected
    about_earlier_run = staging.begin(fingerprint(request), request.plan.sizes)
    if request.mix_stage:
        plan, mix = request.mix_stage.run(staging, request.calibration_stage, progress)
        prepared = prepared._replace(plan=plan, mix=mix)
        writer = Writer(plan, staging.staged, request.importance)
    notices = announce([*prepared.plan.notices, *request.notices, *about_earlier_run, *about_losses(staging.output)])
    if request.calibration_stage:
        calibrated = request.calibration_stage.run(prepared.plan, staging, progress)
        prepared = Prepared(calibrated.plan, prepared.mix, calibrated.summary, calibrated.output_errors)
        writer = Writer(calibrated.plan, staging.staged, given=calibrated.codes)
        notices += announce(calibrated.notices)
    label = "Quantizing" if prepared.plan.format else "Dequantizing"
    with progress(label, writer.progress_bytes(writer.files), "B") as advance:
        return prepared, runner.run(writer, writer.files, advance), notices


def _reports(prepared: Prepared, results: dict[str, Result]) -> list[TensorReport]:
    reports = [
        report(step.source, step.target, step.reason, results[step.target.name].stats, step.method.name)
        for step in prepared.plan.steps
    ]
    if not prepared.output_errors:
        return reports
    return [replace(each, output_error=prepared.output_errors.get(each.name)) for each in reports]


def _about_poor_results(plan: Plan, reports: list[TensorReport]) -> Iterator[str]:
    poor = [
        tensor.name
        for step, tensor in zip(plan.steps, reports, strict=True)
        if isinstance(step.target, Quantized)
        and tensor.sqnr_db is not None
        and tensor.sqnr_db < least_sqnr_db(step.target, step.method.name)
    ]
    if poor:
        yield (
            f"Warning: {counted(len(poor), 'tensor')} lost far more accuracy than is usual: {listed(poor)}. "
            f"Quantize again with --skip {shlex.quote(poor[0])}, or with a --rule for a finer scheme."
        )
