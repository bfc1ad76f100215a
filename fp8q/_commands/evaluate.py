"""`fp8q eval`."""

import time

from typing_extensions import Unpack

from fp8q._checkpoint.checkpoint import Location, open_folder, read_checkpoint
from fp8q._checkpoint.folder import MANIFEST
from fp8q._commands.feedback import announce, progress_bar
from fp8q._commands.options import TextOptions, check_names, device_and_memory, sequence_length, token_limit
from fp8q._formats.reading import read_model
from fp8q._inference.text_file import TextFile
from fp8q._inference.transformers_extra import quiet_transformers
from fp8q._output.manifest_reading import read_manifest
from fp8q._results import Evaluation
from fp8q._verification.source import read_source

WEIGHTS_ONLY = "Activations are not quantized in this measure. An engine that rounds them too adds error of its own."


def evaluate(
    output: Location, source: Location | None = None, *, text: Location, **options: Unpack[TextOptions]
) -> Evaluation:
    """Compare what a quantized language model and its source predict for the file `text`.

    The weights are dequantized, and activations are not quantized. This needs the `eval` extra.
    The options: max_tokens, sequence_length, device, max_memory (on the device) and progress.
    """
    started = time.monotonic()
    check_names(options, TextOptions)
    device, max_memory = device_and_memory(options)
    max_tokens, length, text_file = token_limit(options), sequence_length(options), TextFile(text)
    folder = open_folder(output)
    model = read_model(read_checkpoint(folder))
    model.require_sound()
    original = read_source(folder, read_manifest(folder) if MANIFEST in folder.sizes and not source else None, source)
    with quiet_transformers("eval"):
        from fp8q._inference.architecture import find_architecture
        from fp8q._inference.divergence import Divergence
        from fp8q._inference.placement import place
        from fp8q._inference.predictions import predict
        from fp8q._inference.windows import tokenized

        architecture, divergence = find_architecture(original.checkpoint), Divergence()
        with tokenized(text_file, architecture, max_tokens, length) as windows:
            placement = place([original, model], architecture, windows.length, device, max_memory)
            notices = announce(text_file.notices + placement.notices)
            with progress_bar("Evaluating", windows.tokens, options.get("progress", False), " tokens") as advance:
                predict(placement, windows, divergence.add, advance)
    return Evaluation(
        output=folder.label,
        source=original.checkpoint.folder.label,
        format=model.format_name,
        kl=divergence.kl,
        top1_agreement=divergence.top1_agreement,
        perplexity=divergence.perplexity,
        source_perplexity=divergence.source_perplexity,
        tokens=divergence.tokens,
        device=str(placement.device),
        seconds=time.monotonic() - started,
        notices=[*notices, WEIGHTS_ONLY],
    )
