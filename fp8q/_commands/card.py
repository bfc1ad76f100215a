"""`fp8q card`."""

import os
from pathlib import Path
from typing import Any

from fp8q._card.composition import README, Draft, is_repo_id, recorded_source
from fp8q._card.earlier import earlier_card
from fp8q._card.privacy import without_paths
from fp8q._card.sections import Facts, sections
from fp8q._checkpoint.checkpoint import Location, open_folder, read_checkpoint
from fp8q._checkpoint.folder import MANIFEST, Folder
from fp8q._commands.command_line import path_placeholder, quantize_command
from fp8q._commands.feedback import announce, progress_bar
from fp8q._commands.inspect import inspect
from fp8q._errors import CheckpointError, UsageError
from fp8q._executor.executor import Executor
from fp8q._output.destination import Destination
from fp8q._output.evaluations import Measurement, model_digest, read_measurements
from fp8q._output.manifest import Manifest
from fp8q._output.manifest_reading import read_manifest
from fp8q._results import Card
from fp8q._verification.integrity import Integrity

# The options in a manifest from before it had `arguments`, with the values that need no flag.
_RELEASED_DEFAULTS: dict[str, Any] = {"scheme": None, "group_size": None, "skip": [], "rules": [], "scales": "absmax"}


def card(output: Location = ".", *, base_model: str | None = None, progress: bool = False) -> Card:
    """Write the model card of a folder that `quantize` made, as its README.md. Nothing is uploaded.

    The source's licence, metadata and text are kept, and so are edits to an earlier card.
    `base_model` is the source's Hub id. It is needed only if the source was a local folder.
    """
    if base_model is not None and not is_repo_id(base_model):
        raise UsageError(f"--base-model takes a Hub id, such as ORG/NAME, not {base_model!r}.")
    folder, manifest = _open_output(output)
    root = folder.root.resolve()
    destination = Destination(folder.path(README), follow_link=False)
    notices = _check_files(folder, manifest, progress)
    measurements, about_measurements = _measurements(folder, manifest)
    content, from_source = earlier_card(folder, manifest)
    draft = Draft(content, root, manifest, from_source)
    base_model = draft.set_base_model(base_model)
    facts = Facts(
        name=root.name,
        base_model=base_model,
        architecture=read_checkpoint(folder).config.architecture,
        command=without_paths(_command(manifest, base_model, root.name)),
        manifest=manifest,
        inspection=inspect(folder.root),
        measurements=measurements,
    )
    destination.write(draft.finish(sections(facts)))
    return Card(
        output=folder.label,
        path=os.path.join(folder.label, README),
        base_model=base_model,
        license=draft.license,
        command=facts.command,
        evaluations=len(measurements),
        notices=announce(notices + about_measurements + draft.notices),
    )


def _open_output(output: Location) -> tuple[Folder, Manifest]:
    path = Path(os.path.expanduser(output))
    if not os.path.isdir(path):
        raise CheckpointError(f"{output}: no such folder on this machine. Pass the folder that fp8q quantize wrote.")
    folder = open_folder(path)
    if MANIFEST not in folder.sizes:
        raise CheckpointError(
            f"{folder.label} has no {MANIFEST}, which says how it was made. Pass the folder that fp8q quantize wrote."
        )
    manifest = read_manifest(folder)
    if manifest.format is None:
        raise UsageError(f"{folder.label} holds dequantized weights. Pass a folder that fp8q quantize wrote.")
    return folder, manifest


def _check_files(folder: Folder, manifest: Manifest, progress: bool) -> list[str]:
    """Refuse weights that are not those that the manifest describes. Returns notices of other changed files."""
    integrity = Integrity(folder, manifest)
    with progress_bar("Checking", integrity.size, progress) as advance:
        integrity.check(Executor("cpu"), (), advance)
    shards = {extent.file for entry in manifest.tensors for extent in entry.stored}
    for file, problem in integrity.faults:
        if file in shards:
            raise CheckpointError(f"{folder.label}: a card would describe other weights than these. {problem}")
    return [f"Warning: fp8q verify will fail. {problem}" for file, problem in integrity.faults if file != README]


def _measurements(folder: Folder, manifest: Manifest) -> tuple[list[Measurement], list[str]]:
    """What `eval` measured of this very model, and notices of what is left out."""
    try:
        found = read_measurements(folder)
    except CheckpointError as error:
        return [], [str(error)]
    digest = model_digest(folder, manifest)
    current = [measurement for measurement in found if measurement.model_digest == digest]
    stale = "The figures from fp8q eval are for other weights or another config, and are left out. Run it again."
    return current, [stale] if len(current) < len(found) else []


def _command(manifest: Manifest, base_model: str | None, output: str) -> str:
    hub_id, commit = recorded_source(manifest)
    arguments = _released_arguments(manifest) if manifest.arguments is None else dict(manifest.arguments)
    if manifest.calibration and "max_tokens" not in arguments:  # its default depends on the device and the memory
        arguments["max_tokens"] = manifest.calibration.get("tokens")
        arguments.setdefault("sequence_length", manifest.calibration.get("sequence_length"))
    if hub_id and hub_id.endswith(".safetensors"):  # one file of a Hub model can be given only as a path
        return quantize_command(path_placeholder(os.path.basename(hub_id)), arguments, output)
    source = hub_id or base_model or path_placeholder("source")
    return quantize_command(source, {**arguments, "revision": commit}, output)


def _released_arguments(manifest: Manifest) -> dict[str, Any]:
    options = manifest.options
    given = {name: options.get(name) for name, default in _RELEASED_DEFAULTS.items() if options.get(name) != default}
    importance = options.get("importance") and path_placeholder("importance")
    return given | {"format": manifest.format, "importance": importance}
