"""`fp8q quantize`."""

import os
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from typing_extensions import Unpack

from fp8q._checkpoint.checkpoint import Location
from fp8q._checkpoint.folder import Folder
from fp8q._checkpoint.source import open_source
from fp8q._commands.command_line import command_line, public_arguments
from fp8q._commands.convert import choose_runner, convert
from fp8q._commands.options import QuantizeOptions, device_and_memory, sequence_length, token_limit
from fp8q._commands.request import Request
from fp8q._formats.reading import Model, read_model
from fp8q._inference.transformers_extra import quiet_transformers
from fp8q._planning.activation_scales import needs_calibration
from fp8q._planning.choices import Choices, parse_choices
from fp8q._planning.kept_schemes import for_quantized_source
from fp8q._planning.kept_stacks import about_kept_stacks
from fp8q._planning.plan import Plan
from fp8q._planning.quantization import plan_quantization
from fp8q._results import Conversion
from fp8q._schemes import FP8_ROW
from fp8q._text import counted, listed
from fp8q._weights import Quantized

if TYPE_CHECKING:  # each is imported only by a run that uses it
    from fp8q._checkpoint.importance import Importance
    from fp8q._commands.target_size import MixStage


def quantize(source: Location, output: Location | None = None, **options: Unpack[QuantizeOptions]) -> Conversion:
    """Quantize a model folder, a safetensors file or a Hub model into the folder `output`.

    The options are those of the command line: scheme, group_size, format, skip, rules, target_size, like,
    allow_missing_mtp, scales, engine, strict, importance, calibrate, text, max_tokens, sequence_length, kv_cache,
    dry_run, exclude, overwrite, fsync, max_memory, revision, ray, device and progress.
    """
    started = time.monotonic()
    choices = parse_choices(options)
    runner = choose_runner(options, options.get("ray"))
    model = read_model(open_source(source, options.get("revision"), options.get("exclude", ())))

    release = mix = None
    if (like := options.get("like")) is not None:
        from fp8q._planning.like.plan import choices_like, plan_like
        from fp8q._planning.like.release import open_release

        release = open_release(like)
        choices = choices_like(release, choices, scales_given=bool(options.get("scales")))
        plan = plan_like(model, release, choices, options.get("allow_missing_mtp", False))
    elif choices.target_size:
        from fp8q._commands.target_size import MixStage

        mix = MixStage(model, choices, options)
        plan = mix.plan
    else:
        choices = for_quantized_source(model, choices)
        plan = plan_quantization(model, choices)

    importance = _read_importance(file, plan) if (file := options.get("importance")) else None
    path = Path(os.path.expanduser(output)) if output else _default_output(model.checkpoint.folder, choices, mix)
    notices = about_kept_stacks(model, plan, choices, partial(command_line, source, path, options))
    if importance:
        notices += _about_coverage(importance, plan)
    recorded = choices.as_json() | {"importance": importance and importance.digest, "source_format": model.format_name}
    if release:
        recorded["like"] = release.model.checkpoint.folder.origin(Path(os.path.realpath(path)))
    arguments = public_arguments(options, recorded)
    request = Request(plan, path, recorded, options, started, importance, arguments, notices, mix_stage=mix)
    if not needs_calibration(plan, choices):
        return convert(request, runner)
    with quiet_transformers("quantize --calibrate"):
        return convert(_with_calibration(request, model, options), runner)


def _default_output(source: Folder, choices: Choices, mix: "MixStage | None") -> Path:
    """SOURCE-SCHEME, or SOURCE-FORMAT where a conversion would repeat the scheme, as in `model-nvfp4-nvfp4`."""
    scheme = choices.scheme.name
    path = source.default_output(f"{scheme}-{mix.label}" if mix else scheme)
    # Scripts rely on SOURCE-SCHEME for the scheme that they name, and for the default one.
    is_from_source = bool(choices.kept_schemes) and not choices.scheme_given and scheme != FP8_ROW.name
    if is_from_source and choices.format and path.name.endswith(f"-{scheme}-{scheme}"):
        return source.default_output(choices.format.name)
    return path


def _with_calibration(request: Request, model: Model, options: QuantizeOptions) -> Request:
    from fp8q._calibration.preparation import CalibrationRequest, set_up
    from fp8q._calibration.stage import CalibrationStage
    from fp8q._inference.text.text_file import TextFile

    text = None if (file := options.get("text")) is None else TextFile(file)
    asked = CalibrationRequest(text, token_limit(options), sequence_length(options), *device_and_memory(options))
    setup = set_up(model, request.plan, asked)
    stage = CalibrationStage(setup)
    notices = [*request.notices, *setup.notices]
    if options.get("ray"):
        notices.append(
            f"Calibration runs here, on {stage.summary.device}, because each layer needs the result of the one before. "
            "The Ray cluster only writes the shards afterwards."
        )
    return replace(request, calibration_stage=stage, notices=notices)


def _read_importance(file: Location, plan: Plan) -> "Importance":
    from fp8q._checkpoint.importance import read_importance

    targets = (step.target for step in plan.steps if isinstance(step.target, Quantized))
    return read_importance(file, plan.source, {target.name: (*target.shape[:-2], target.inputs) for target in targets})


def _about_coverage(importance: "Importance", plan: Plan) -> Iterator[str]:
    names = (step.target.name for step in plan.steps if isinstance(step.target, Quantized))
    if bare := [name for name in names if name not in importance.tensors or name in importance.unvisited]:
        yield (
            f"The importance file does not cover all of {counted(len(bare), 'tensor')}, "
            f"so the plain search is used for the rest: {listed(bare)}."
        )
