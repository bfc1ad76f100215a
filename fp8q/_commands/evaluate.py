"""`fp8q eval`."""

import time
from collections.abc import Iterator
from dataclasses import replace
from math import inf

from typing_extensions import Unpack

from fp8q._checkpoint.checkpoint import Location, open_folder, read_checkpoint
from fp8q._checkpoint.folder import EVALUATIONS, MANIFEST, locate
from fp8q._commands.feedback import announce, progress_bar
from fp8q._commands.options import TextOptions, device_and_memory, sequence_length, token_limit
from fp8q._errors import CheckpointError, OutputError, UsageError
from fp8q._executor.executor import Executor
from fp8q._formats.reading import Model, read_model
from fp8q._inference.text.text_file import TextFile
from fp8q._inference.transformers_extra import quiet_transformers
from fp8q._output.evaluations import Measurement, model_digest, save_measurement
from fp8q._output.manifest import Manifest
from fp8q._output.manifest_reading import read_manifest
from fp8q._results import Evaluation
from fp8q._text import counted, listed
from fp8q._verification.comparison import Comparison
from fp8q._verification.source import read_source

_FEWEST_TO_GATE = 100  # tokens


def evaluate(
    output: Location,
    source: Location | None = None,
    *,
    text: Location,
    max_kl: float | None = None,
    **options: Unpack[TextOptions],
) -> Evaluation:
    """Compare what a quantized language model and its source predict for the file `text`.

    The `served_` figures have activations and the KV cache rounded as the config asks, and the others only the weights.
    The result's `ok` is False if `served_kl` is above `max_kl`. This needs the `eval` extra.
    The options: max_tokens, sequence_length, device, max_memory (on the device) and progress.
    """
    started = time.monotonic()
    if max_kl is not None and not 0 <= max_kl < inf:
        raise UsageError(f"--max-kl takes a number of nats, such as 0.02, not {max_kl}.")
    device, max_memory = device_and_memory(options)
    max_tokens, length, text_file = token_limit(options), sequence_length(options), TextFile(text)
    progress = options.get("progress", False)
    model, manifest, original = _open_models(output, source)

    with quiet_transformers("eval"):
        from fp8q._inference.architecture import find_architecture
        from fp8q._inference.evaluation import Evaluator
        from fp8q._inference.served import Serving
        from fp8q._inference.text.windows import tokenized

        architecture, serving = find_architecture(original.checkpoint), Serving(model)
        with tokenized(text_file, architecture, max_tokens, length) as windows:
            evaluator = Evaluator(original, model, serving, architecture, windows, device, max_memory)
            comparison = _check_source(original, model, manifest, progress)
            doubts, text_digest = comparison.doubts_about_source(), windows.digest()
            notices = announce(text_file.notices + evaluator.notices + doubts)
            with progress_bar("Evaluating", evaluator.tokens, progress, " tokens") as advance:
                divergence, served = evaluator.run(advance)
    notices += announce(serving.notices())
    notices += announce(_about_short_text(served.tokens, max_kl))

    problems = list(_max_kl_problems(served.kl, max_kl, comparison))
    result = Evaluation(
        output=model.checkpoint.folder.label,
        source=original.checkpoint.folder.label,
        format=model.format_name,
        kl=divergence.kl,
        top1_agreement=divergence.top1_agreement,
        perplexity=divergence.perplexity,
        source_perplexity=divergence.source_perplexity,
        tokens=divergence.tokens,
        device=str(evaluator.device),
        seconds=time.monotonic() - started,
        notices=notices,
        served_kl=served.kl,
        served_kl_standard_error=served.kl_standard_error,
        served_top1_agreement=served.top1_agreement,
        served_perplexity=served.perplexity,
        rounded=serving.rounded,
        ok=not problems,
        problems=problems,
    )
    unsaved = [] if doubts else _save_for_card(result, comparison, text_digest, windows.length)
    return replace(result, notices=notices + announce(unsaved))


def _about_short_text(tokens: int, max_kl: float | None) -> Iterator[str]:
    if max_kl is not None and tokens < _FEWEST_TO_GATE:
        few = counted(tokens, "token")
        yield f"Warning: --max-kl rests on only {few}. Pass a text of a few thousand words or more."


def _max_kl_problems(served_kl: float, max_kl: float | None, comparison: Comparison) -> Iterator[str]:
    if max_kl is None:
        return
    if served_kl > max_kl:
        yield f"The served KL, {served_kl:.4g}, is above --max-kl {max_kl:g}."
    elif comparison.is_with_itself:
        yield "--max-kl cannot be met by comparing a checkpoint with itself. Pass its source with --source."


def _open_models(output: Location, source: Location | None) -> tuple[Model, Manifest | None, Model]:
    """The output, its manifest and its source. A damaged manifest raises only if it is needed to find the source."""
    folder = open_folder(output)
    model = read_model(read_checkpoint(folder))
    model.require_sound()
    try:
        manifest = read_manifest(folder) if MANIFEST in folder.sizes else None
    except CheckpointError:
        if not source:
            raise
        manifest = None
    return model, manifest, read_source(folder, manifest, source)


def _check_source(source: Model, output: Model, manifest: Manifest | None, progress: bool) -> Comparison:
    """Refuse a source that differs from the manifest's record."""
    comparison, folder = Comparison(source, output, manifest), output.checkpoint.folder
    shards = [shard.name for shard in output.checkpoint.shards]
    with progress_bar("Checking the source", comparison.size, progress) as advance, folder.fetching(shards):
        comparison.measure(Executor("cpu"), advance)
    if changed := comparison.changed_in_source():
        raise CheckpointError(
            f"{source.checkpoint.folder.label} is not the model that {folder.label} was made from, or has changed "
            f"since, in {counted(len(changed), 'tensor')}: {listed(changed)}. Pass the original with --source."
        )
    return comparison


def _save_for_card(result: Evaluation, comparison: Comparison, text_digest: str, sequence_length: int) -> list[str]:
    """Save the figures in an output that is the user's own and as fp8q wrote it. Returns a notice if that fails."""
    folder, manifest = comparison.output.checkpoint.folder, comparison.manifest
    if manifest is None or manifest.format is None:
        return []
    in_hub_cache = folder.remote or folder.path(MANIFEST).is_symlink()
    if in_hub_cache or not comparison.extents <= set(manifest.extents):
        return []
    measurement = Measurement(
        model_digest=model_digest(folder, manifest),
        text_digest=text_digest,
        against_source=comparison.provenance.is_direct,
        sequence_length=sequence_length,
        **{name: value for name, value in vars(result).items() if name in Measurement.__struct_fields__},
    )
    try:
        save_measurement(folder, measurement)
    except OutputError:
        return [f"{locate(folder, EVALUATIONS)} cannot be written, so fp8q card will not have these figures."]
    return []
