"""`fp8q calibrate`."""

import time

from typing_extensions import Unpack

from fp8q._checkpoint.checkpoint import Location, open_folder, read_checkpoint
from fp8q._checkpoint.folder import Folder, LocalFolder
from fp8q._checkpoint.importance import is_importance_file, model_identity, render_importance
from fp8q._commands.feedback import announce, progress_bar
from fp8q._commands.options import CalibrateOptions, check_names, device_and_memory, sequence_length, token_limit
from fp8q._errors import OutputError
from fp8q._formats.reading import read_model
from fp8q._inference.text_file import TextFile
from fp8q._inference.transformers_extra import quiet_transformers
from fp8q._kernels.interface import Floats
from fp8q._output.destination import Destination
from fp8q._planning.decisions import Decision, survey
from fp8q._planning.experts import restack
from fp8q._planning.selection import CONV1D
from fp8q._results import Calibration
from fp8q._text import counted, listed


def calibrate(
    source: Location, output: Location, *, text: Location, **options: Unpack[CalibrateOptions]
) -> Calibration:
    """Run a language model on the file `text`, and write each linear's mean square input per column to `output`.

    `quantize(..., importance=output)` then weights its scale search with it. This needs the `eval` extra.
    The options: max_tokens, sequence_length, revision, device, max_memory (for the weights on the device) and progress.
    """
    started = time.monotonic()
    check_names(options, CalibrateOptions)
    device, max_memory = device_and_memory(options)
    max_tokens, length, text_file = token_limit(options), sequence_length(options), TextFile(text)
    model = read_model(read_checkpoint(open_folder(source, options.get("revision"))))
    model.require_sound()
    destination, config = _destination(output, model.checkpoint.folder), model.checkpoint.config
    decisions = [d for d in survey(restack(model.weights, config), config) if d.keep is None or d.keep.matrix]
    with quiet_transformers("calibrate"):
        from fp8q._inference.activations import InputSquares
        from fp8q._inference.architecture import find_architecture
        from fp8q._inference.language_model import running
        from fp8q._inference.placement import place
        from fp8q._inference.state_dict import lazy_tensors
        from fp8q._inference.windows import tokenized, warn_if_short_for_importance

        architecture, placement = find_architecture(model.checkpoint), place(model, 1, device, max_memory)
        with tokenized(text_file, architecture, max_tokens, length) as windows:
            warn_if_short_for_importance(text_file, windows)
            notices = announce(text_file.notices + placement.notices)
            with (
                progress_bar("Calibrating", windows.tokens, options.get("progress", False), " tokens") as advance,
                running(model, lazy_tensors(model), architecture, placement) as language_model,
            ):
                squares = InputSquares(language_model.module)
                with squares.watching():
                    for batch in windows.batches(placement.batch):
                        language_model.logits(batch[:, :-1])
                        advance(batch[:, windows.given :].numel())
                means = squares.by_stored_name(decisions)
    destination.write(render_importance(means, model_identity(model.checkpoint)))
    if uncovered := _uncovered(decisions, means):
        notices += announce([
            f"No token reached all or part of {counted(len(uncovered), 'tensor')}, where the plain search will be "
            f"used: {listed(uncovered)}. A longer and more varied text reaches more experts."
        ])  # fmt: skip
    return Calibration(
        output=destination.label,
        source=model.checkpoint.folder.label,
        tokens=windows.tokens,
        covered=list(means),
        uncovered=uncovered,
        device=str(language_model.device),
        seconds=time.monotonic() - started,
        notices=notices,
    )


def _destination(output: Location, source: Folder) -> Destination:
    destination = Destination(output)
    if destination.path.exists() and destination.path.stat().st_size and not is_importance_file(destination.path):
        raise OutputError(
            f"{destination.label}: it exists and is no importance file, the only kind that `fp8q calibrate` replaces. "
            "Choose another name."
        )
    beside_shards = isinstance(source, LocalFolder) and destination.path.parent == source.location.resolve()
    if beside_shards and destination.path.suffix == ".safetensors":
        raise OutputError(f"{destination.label}: loaders would take it for weights. Write it outside {source.label}.")
    return destination


def _uncovered(decisions: list[Decision], means: dict[str, Floats]) -> list[str]:
    """Of the weights that are quantized by default, those with a matrix that no token reached."""
    names = (decision.weight.name for decision in decisions if decision.keep in (None, CONV1D))
    return [name for name in names if name not in means or not means[name].any(axis=-1).all()]
