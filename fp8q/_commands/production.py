"""Carrying out a plan: staging, calibrating, writing, the manifest, and publishing."""

import json
import shlex
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from fp8q._checkpoint import side_files
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.folder import MANIFEST, locate
from fp8q._checkpoint.inventory import CONFIG
from fp8q._commands.feedback import announce, progress_bar
from fp8q._commands.options import WriteOptions, device_and_memory, start_executor
from fp8q._commands.request import Request
from fp8q._errors import CheckpointError, UsageError
from fp8q._executor.actions import NotFiniteError
from fp8q._executor.job import WeightResult
from fp8q._kernels.interface import ErrorStats
from fp8q._output.manifest import Entry, Manifest
from fp8q._output.manifest_reading import recorded_smoothing
from fp8q._output.replacing import about_losses
from fp8q._output.staging import Staging
from fp8q._planning.plan import Plan, Step
from fp8q._progress import Advance
from fp8q._results import TensorReport
from fp8q._text import counted, listed
from fp8q._verification.figures import figures, report
from fp8q._verification.limits import least_sqnr_db
from fp8q._version import VERSION
from fp8q._weights import Quantized
from fp8q._writing.runner import LocalRunner, Runner
from fp8q._writing.writer import Writer, Written, constant_extent

# What is recorded of a calibration. The rest of its summary depends on the memory that is free, or on an earlier run.
_CALIBRATION_FIELDS = ("method", "seed", "text", "text_digest", "tokens", "sequence_length")


class Produced(NamedTuple):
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
            written, notices = _write_tensors(request, staging, writer, runner)
        except NotFiniteError:
            staging.discard()
            raise
        if changed := next(_changed_inputs(request), None):
            staging.discard()
            raise CheckpointError(f"{changed}: it changed during the run. Run fp8q again.")
        notices += announce(_drop_changed_side_files(source))

        plan = request.plan  # --target-size may have replaced it
        reports = _reports(plan, written.weights)
        if stage := request.calibration:
            reports = [replace(each, output_error=stage.output_error.get(each.name)) for each in reports]
        sqnr_db, _ = figures(ErrorStats.total(result.stats for result in written.weights.values()))
        for name, content in plan.documents.items():
            staging.write(name, content)
        staging.write_lines(MANIFEST, _manifest(request, written, reports, sqnr_db, output).render())
        staging.publish([*plan.sizes, MANIFEST])
    notices += announce([*written.notices, *_about_poor_results(plan, reports)])
    return Produced(written, reports, sqnr_db, notices)


def _write_tensors(request: Request, staging: Staging, writer: Writer, runner: Runner) -> tuple[Written, list[str]]:
    """Choose the mix and calibrate, where that is asked for, and then fill the shards. Also returns the notices.

    Either stage changes the plan, and so needs a new writer.
    """

    def progress(label: str, total: int, unit: str) -> AbstractContextManager[Advance]:
        return progress_bar(label, total, request.options.get("progress", False), unit)

    earlier = staging.begin(_fingerprint(request), request.plan.sizes)
    if request.mix:
        request.plan = request.mix.run(staging, request.calibration, progress)
        writer = Writer(request.plan, staging.staged, request.importance)
    notices = announce([*request.plan.notices, *earlier, *about_losses(staging.output)])
    if request.calibration:
        given, findings = request.calibration.run(staging, progress)
        notices += announce(findings)
        writer = Writer(request.plan, staging.staged, given=given)
    label = "Quantizing" if request.plan.format else "Dequantizing"
    with progress(label, writer.progress_bytes(writer.files), "B") as advance:
        return runner.run(writer, writer.files, advance), notices


def _reports(plan: Plan, results: dict[str, WeightResult]) -> list[TensorReport]:
    return [
        report(step.source, step.target, step.reason, results[step.target.name].stats, step.method.name)
        for step in plan.steps
    ]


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


def _source_files(source: Checkpoint) -> list[str]:
    """The files that decide the output's tensors."""
    documents = [name for name in (source.index, CONFIG) if name and name in source.folder.sizes]
    return [shard.name for shard in source.shards] + documents


def _drop_changed_side_files(source: Checkpoint) -> list[str]:
    """Leave behind what changed while it was copied, unless the model may need it. Returns a notice of that."""
    changed = [name for name in source.extras if source.folder.has_changed(name)]
    if needed := next(filter(side_files.may_be_needed, changed), None):
        raise CheckpointError(
            f"{locate(source.folder, needed)}: it changed during the run. The work so far is kept. Run the same "
            f"command again, with --exclude {shlex.quote(needed)} if the file keeps changing."
        )
    source.leave_behind(dict.fromkeys(changed, side_files.LOG))
    return [f"Not copied, because they changed during the run: {listed(changed, 5)}."] if changed else []


def _changed_inputs(request: Request) -> Iterator[str]:
    source = request.plan.source
    yield from (locate(source.folder, name) for name in _source_files(source) if source.folder.has_changed(name))
    if (importance := request.importance) and importance.folder.has_changed(importance.folder.location.name):
        yield importance.folder.label


def _fingerprint(request: Request) -> str:
    """A digest of all that decides the tensors. Staged work is reused only under the same one."""
    plan = request.plan
    stamps = {name: plan.source.folder.stamp(name) for name in _source_files(plan.source)}
    digest = xxhash.xxh3_128(json.dumps([VERSION, request.recorded, _calibration(request), stamps]).encode())
    for content in (*plan.documents.values(), *(shard.header for shard in plan.shards)):
        digest.update(content)
    return digest.hexdigest()


def _manifest(
    request: Request, written: Written, reports: list[TensorReport], sqnr_db: float | None, output: Path
) -> Manifest:
    plan = request.plan
    files = written.files | {name: constant_extent(name, name, 0, text) for name, text in plan.documents.items()}
    return Manifest(
        format=plan.format.name if plan.format else None,
        options=request.recorded,
        source=plan.source.folder.origin(output),
        sizes=plan.sizes,
        files=[files[name] for name in sorted(plan.sizes)],
        tensors=[_entry(s, r, written.weights[r.name]) for s, r in zip(plan.steps, reports, strict=True)],
        calibration=_calibration(request),
        mix=asdict(request.mix.summary) if request.mix else None,
        arguments=request.arguments,
        source_bytes=plan.source.size,
        smoothing=plan.folds,
        source_smoothing=recorded_smoothing(plan.source.folder),
        sqnr_db=sqnr_db and round(sqnr_db, 2),
    )


def _calibration(request: Request) -> dict[str, Any] | None:
    if request.calibration is None:
        return None
    return {field: getattr(request.calibration.summary, field) for field in _CALIBRATION_FIELDS}


def _entry(step: Step, tensor: TensorReport, result: WeightResult) -> Entry:
    return Entry(
        name=tensor.name,
        file=step.target.file,
        shape=tensor.shape,
        dtype=step.source.dtype,
        scheme=tensor.scheme,
        reason=tensor.reason,
        sqnr_db=tensor.sqnr_db and round(tensor.sqnr_db, 2),  # devices sum in different orders; rounded, they agree
        max_abs_error=tensor.max_abs_error,
        source_checksum=result.source_checksum,
        stored=result.extents,
        method=step.method.name,
        output_error=tensor.output_error,
    )
