"""`fp8q verify`."""

import time
from contextlib import suppress
from math import isfinite

import msgspec
from typing_extensions import Unpack

from fp8q._checkpoint.checkpoint import Location, open_folder, open_origin, read_checkpoint
from fp8q._checkpoint.folder import MANIFEST, Folder
from fp8q._commands.feedback import announce, progress_bar
from fp8q._commands.options import RunOptions, start_executor
from fp8q._errors import CheckpointError, UnreachableError, UsageError
from fp8q._executor.executor import Executor
from fp8q._formats.reading import Model, read_model
from fp8q._output.destination import Destination
from fp8q._output.manifest import Manifest
from fp8q._output.manifest_reading import read_manifest
from fp8q._planning.faults import find_faults
from fp8q._results import Mix, Verification
from fp8q._text import printable
from fp8q._verification.comparison import Comparison
from fp8q._verification.integrity import Integrity
from fp8q._verification.judgement import Judgement, judge_output
from fp8q._verification.report.page import render, report_destination
from fp8q._verification.source import read_source


def verify(
    output: Location = ".",
    source: Location | None = None,
    *,
    min_sqnr: float | None = None,
    checksums_only: bool = False,
    html: Location | None = None,
    **options: Unpack[RunOptions],
) -> Verification:
    """Read a quantized checkpoint back, and compare it with its checksums and its source.

    What is wrong with the checkpoint is in the result's `problems`. An Error means that it could not be checked.
    `html` names a file to write a self-contained report to, whatever the verdict.
    The options: device, max_memory and progress.
    """
    started = time.monotonic()
    _check_options(source, min_sqnr, checksums_only)
    executor = start_executor(options)
    folder = open_folder(output)
    manifest = read_manifest(folder) if MANIFEST in folder.sizes else None
    original = None if checksums_only and manifest else read_source(folder, manifest, source)
    page = _page_destination(html, folder, manifest, original) if html else None
    model, faults = _read_output(folder, manifest)

    integrity = Integrity(folder, manifest)
    comparison = Comparison(original, model, manifest) if original and model else None
    with folder.fetching(integrity.files):
        damaged = _read_back(integrity, comparison, executor, options.get("progress", False))
    judgement = judge_output(comparison, min_sqnr, damaged) if comparison else Judgement()
    problems = [*integrity.problems, *faults, *judgement.problems]
    result = Verification(
        ok=not problems,
        problems=[printable(problem) for problem in problems],
        output=folder.label,
        source=original.checkpoint.folder.label if original else None,
        format=model.format_name if model else None,
        checksums=integrity.checked,
        sqnr_db=judgement.sqnr_db,
        max_abs_error=judgement.max_abs_error,
        input_bytes=original.checkpoint.size if original else 0,
        output_bytes=model.checkpoint.size if model else 0,
        seconds=time.monotonic() - started,
        notices=announce([*integrity.notices, *judgement.notices, *executor.devices.notices]),
        tensors=judgement.quantized,
        kept=judgement.kept,
        mix=_recorded_mix(manifest),
    )
    if page:
        page.write(render(result))
    return result


def _check_options(source: Location | None, min_sqnr: float | None, checksums_only: bool) -> None:
    if checksums_only and (source or min_sqnr is not None):
        raise UsageError("--checksums-only reads no source, so it cannot go with --source or --min-sqnr.")
    if min_sqnr is not None and not isfinite(min_sqnr):
        raise UsageError(f"--min-sqnr takes a number of decibels, not {min_sqnr}.")


def _read_back(integrity: Integrity, comparison: Comparison | None, executor: Executor, progress: bool) -> set[str]:
    """Read the output once, for both checks. Returns the stored names of what fails its checksum."""
    if comparison is None:
        with progress_bar("Verifying", integrity.size, progress) as advance:
            return integrity.check(executor, (), advance)
    with progress_bar("Verifying", comparison.size, progress) as advance:
        comparison.measure(executor, advance)
        return integrity.check(executor, comparison.extents, None)


def _recorded_mix(manifest: Manifest | None) -> Mix | None:
    try:
        return msgspec.convert(manifest and manifest.mix, Mix)
    except msgspec.ValidationError:  # there is none, or it is of another shape
        return None


def _page_destination(html: Location, output: Folder, manifest: Manifest | None, source: Model | None) -> Destination:
    folders = [output, source.checkpoint.folder] if source else [output]
    if manifest and not source and "path" in manifest.source:
        with suppress(CheckpointError):  # --checksums-only works without the source, but must not harm it
            folders.append(open_origin(output, manifest.source))
    return report_destination(html, folders, manifest.sizes if manifest else ())


def _read_output(folder: Folder, manifest: Manifest | None) -> tuple[Model | None, list[str]]:
    """The output's model and its problems. Damage is a problem, but an empty folder or an unknown format raises."""
    checkpoint = None
    try:
        model = read_model(checkpoint := read_checkpoint(folder))
    except CheckpointError as error:
        if isinstance(error, UnreachableError):
            raise
        if manifest is None and (checkpoint or not any(".safetensors" in name for name in folder.sizes)):
            raise
        return None, [str(error)]
    return model, find_faults(model)
