"""What a run records of itself: the manifest, and the fingerprint under which it can be resumed."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import xxhash

from fp8q._commands.inputs import source_stamps
from fp8q._commands.request import Prepared, Request
from fp8q._executor.job import Result
from fp8q._output.manifest import Entry, Manifest
from fp8q._output.manifest_reading import recorded_smoothing
from fp8q._planning.plan import Step
from fp8q._results import CalibrationRun, TensorReport
from fp8q._version import VERSION
from fp8q._writing.writer import Written, leading_extent

# What is recorded of a calibration. The rest of its summary depends on the memory that is free, or on an earlier run.
_CALIBRATION_FIELDS = ("method", "seed", "text", "text_digest", "tokens", "sequence_length")


def fingerprint(request: Request) -> str:
    """A digest of all that decides the tensors. Staged work is reused only under the same one."""
    plan, calibration = request.plan, _calibration(request.expected.calibration)
    inputs = [VERSION, request.recorded, calibration, source_stamps(plan.source)]
    digest = xxhash.xxh3_128(json.dumps(inputs).encode())
    for content in (*plan.documents.values(), *(shard.header for shard in plan.shards)):
        digest.update(content)
    return digest.hexdigest()


def make_manifest(
    request: Request,
    prepared: Prepared,
    written: Written,
    reports: list[TensorReport],
    sqnr_db: float | None,
    output: Path,
) -> Manifest:
    """`reports` has one report for each step of the prepared plan. `output` is the folder's real path."""
    plan = prepared.plan
    files = written.files | {name: leading_extent(name, text) for name, text in plan.documents.items()}
    return Manifest(
        format=plan.format.name if plan.format else None,
        options=request.recorded,
        source=plan.source.folder.origin(output),
        sizes=plan.sizes,
        files=[files[name] for name in sorted(plan.sizes)],
        tensors=[_entry(s, r, written.weights[r.name]) for s, r in zip(plan.steps, reports, strict=True)],
        calibration=_calibration(prepared.calibration),
        mix=asdict(prepared.mix) if prepared.mix else None,
        arguments=request.arguments,
        source_bytes=plan.source.size,
        smoothing=plan.folds,
        source_smoothing=recorded_smoothing(plan.source.folder),
        sqnr_db=sqnr_db and round(sqnr_db, 2),
    )


def _calibration(run: CalibrationRun | None) -> dict[str, Any] | None:
    return None if run is None else {field: getattr(run, field) for field in _CALIBRATION_FIELDS}


def _entry(step: Step, tensor: TensorReport, result: Result) -> Entry:
    # Devices sum in different orders, but agree to two decimals. round() is several times slower to give those.
    sqnr_db = tensor.sqnr_db and round(tensor.sqnr_db * 100) / 100
    return Entry(
        name=tensor.name,
        file=step.target.file,
        shape=tensor.shape,
        dtype=step.source.dtype,
        scheme=tensor.scheme,
        reason=tensor.reason,
        sqnr_db=sqnr_db,
        max_abs_error=tensor.max_abs_error,
        source_checksum=result.source_checksum,
        stored=result.extents,
        method=step.method.name,
        output_error=tensor.output_error,
    )
