"""`fp8q calibrate`."""

import time
from collections.abc import Iterator

from typing_extensions import Unpack

from fp8q._checkpoint.checkpoint import Location, open_folder, read_checkpoint
from fp8q._checkpoint.folder import Folder, LocalFolder
from fp8q._checkpoint.importance import is_importance_file, model_identity, render_importance
from fp8q._commands.feedback import announce, progress_bar
from fp8q._commands.options import CalibrateOptions, device_and_memory, sequence_length, token_limit
from fp8q._errors import OutputError
from fp8q._formats.reading import read_model
from fp8q._inference.text.text_file import TextFile
from fp8q._inference.transformers_extra import quiet_transformers
from fp8q._kernels.interface import Floats
from fp8q._output.destination import Destination
from fp8q._planning.model.decisions import Decision, survey_restacked
from fp8q._planning.model.selection import CONV1D
from fp8q._results import Calibration
from fp8q._text import counted, listed


def calibrate(
    source: Location, output: Location, *, text: Location, **options: Unpack[CalibrateOptions]
) -> Calibration:
    """Run a language model on the file `text`, and write each linear's mean square input per column to `output`.

    `quantize(..., importance=output)` then weights its scale search with it. This needs the `eval` extra.
    The options: max_tokens, sequence_length, revision, device, max_memory (on the device) and progress.
    """
    started = time.monotonic()
    device, max_memory = device_and_memory(options)
    max_tokens, length, text_file = token_limit(options), sequence_length(options), TextFile(text)
    model = read_model(read_checkpoint(open_folder(source, options.get("revision"))))
    model.require_sound()
    destination = _destination(output, model.checkpoint.folder)
    decisions = [decision for decision in survey_restacked(model) if decision.is_matrix]
    with quiet_transformers("calibrate"):
        from fp8q._inference.architecture import find_architecture
        from fp8q._inference.importance import InputSquares
        from fp8q._inference.placement import place
        from fp8q._inference.predictions import predict
        from fp8q._inference.text.windows import tokenized, warn_if_short_for_importance

        architecture = find_architecture(model.checkpoint)
        with tokenized(text_file, architecture, max_tokens, length) as windows:
            warn_if_short_for_importance(text_file, windows)
            placement = place([model], architecture, windows.length, device, max_memory)
            notices = announce(text_file.notices + placement.notices)
            with (
                progress_bar("Calibrating", windows.tokens, options.get("progress", False), " tokens") as advance,
                InputSquares(placement.models[0]) as squares,
            ):
                predict(placement, windows, lambda logits, following: None, advance)
    means = squares.by_stored_name(decisions)
    destination.write(render_importance(means, model_identity(model.checkpoint)))
    uncovered = _uncovered(decisions, means)
    notices += announce(_describe_uncovered(uncovered))
    return Calibration(
        output=destination.label,
        source=model.checkpoint.folder.label,
        tokens=windows.tokens,
        covered=list(means),
        uncovered=[decision.weight.name for decision in uncovered],
        device=str(placement.device),
        seconds=time.monotonic() - started,
        notices=notices,
    )


def _destination(output: Location, source: Folder) -> Destination:
    destination = Destination(output)
    if destination.path.exists() and destination.path.stat().st_size and not is_importance_file(destination.path):
        raise OutputError(
            f"{destination.label}: it is not an importance file, the only kind that `fp8q calibrate` replaces. "
            "Choose another name."
        )
    beside_shards = isinstance(source, LocalFolder) and destination.path.parent == source.location.resolve()
    if beside_shards and destination.path.suffix == ".safetensors":
        raise OutputError(f"{destination.label}: loaders would take it for weights. Write it outside {source.label}.")
    return destination


def _uncovered(decisions: list[Decision], means: dict[str, Floats]) -> list[Decision]:
    """The weights that are quantized by default and have a matrix that no token reached."""
    covered = {name for name, mean in means.items() if mean.any(axis=-1).all()}
    quantized = (decision for decision in decisions if decision.keep in (None, CONV1D))
    return [decision for decision in quantized if decision.weight.name not in covered]


def _describe_uncovered(uncovered: list[Decision]) -> Iterator[str]:
    if experts := [decision.weight.name for decision in uncovered if decision.routed]:
        yield (
            f"No token reached all or part of {counted(len(experts), 'tensor')}, where the plain search will be "
            f"used: {listed(experts)}. A longer and more varied text reaches more experts."
        )
    if others := [decision.weight.name for decision in uncovered if not decision.routed]:
        yield (
            f"No token reached {counted(len(others), 'tensor')} that the model does not use on text alone, where the "
            f"plain search will be used: {listed(others)}."
        )
