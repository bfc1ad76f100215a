"""Each command parses its flags, calls the function of the same name, and prints the result."""

import json
import logging
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, TypeVar

import click

import fp8q
from fp8q._schemes import ALL_SCHEMES
from fp8q._text import printable

F = TypeVar("F", bound=Callable[..., Any])

_PATH = click.Path()
_ENGINES = ("vllm", "sglang", "transformers", "tensorrt-llm", "comfyui")
_FORMATS = ("auto", "compressed-tensors", "fp8", "modelopt", "mxfp4", "comfyui", "native")


def _together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _offering(*names: str) -> dict[str, Any]:
    """A shell completer that offers these words. The library, and not click, checks the value that was typed."""
    return {"shell_complete": lambda context, option, typed: [name for name in names if name.startswith(typed)]}


_revision = click.option("--revision", metavar="REV", help="Branch, tag or commit of a Hub model.")
_source = click.option(
    "--source",
    type=_PATH,
    metavar="SOURCE",
    help="The unquantized model or its Hub id. [default: the one that fp8q recorded]",
)
_device = click.option(
    "--device",
    default="auto",
    metavar="DEVICE",
    help="cpu, cuda, cuda:N, or auto (the default) for a GPU if there is one.",
    **_offering("auto", "cpu", "cuda"),
)


def _running(default: str = "512MiB") -> Callable[[F], F]:
    text = f"Memory for tensor data, such as 256MB. [default: {default}]"
    return _together(_device, click.option("--max-memory", metavar="SIZE", help=text))


_writing = _together(
    click.option("--dry-run", is_flag=True, help="Print what would happen to each tensor, and write nothing."),
    click.option(
        "--exclude",
        multiple=True,
        metavar="GLOB",
        help="Do not copy the files that match, such as '*.png'. Repeatable.",
    ),
    click.option("--overwrite", is_flag=True, help="Replace an earlier fp8q output. Only its .git* files are kept."),
    click.option(
        "--no-fsync",
        "fsync",
        flag_value=False,
        default=True,
        help="Finish before the data is safely on disk. Faster, but a power cut can lose it.",
    ),
    _revision,
)
_reading_text = _together(
    click.option(
        "--text",
        type=_PATH,
        metavar="FILE",
        required=True,
        help='Plain text, or JSONL with "text" or "messages" in each line.',
    ),
    click.option("--max-tokens", type=int, metavar="N", help="Stop after this many tokens. [default: the whole text]"),
    click.option(
        "--sequence-length", type=int, metavar="N", help="Tokens that the model reads at once. [default: 512]"
    ),
    _device,
    click.option(
        "--max-memory", metavar="SIZE", help="Memory for one layer and its activations. [default: 75% of what is free]"
    ),
)
_printing = _together(
    click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON document."),
    click.option("-q", "--quiet", is_flag=True, help="No progress or summary; only notices and problems."),
)


class _Command(click.Command):
    def invoke(self, context: click.Context) -> Any:
        """Keep stdout for the result. What a library prints, as Triton does when it fails, goes to stderr."""
        context.meta["stdout"] = sys.stdout
        with redirect_stdout(sys.stderr):
            return super().invoke(context)


class _Group(click.Group):
    command_class = _Command

    def list_commands(self, context: click.Context) -> list[str]:
        """In the order of this file, so that the help begins with `quantize`."""
        return list(self.commands)


def _show(result: object, as_json: bool, quiet: bool) -> None:
    from fp8q._cli.summaries import summary  # `--help` need not wait for the classes of the results

    stdout = click.get_current_context().meta["stdout"]
    if as_json:
        click.echo(json.dumps(result, default=vars, allow_nan=False), stdout)
    elif lines := list(getattr(result, "problems", ()) if quiet else summary(result)):
        click.echo("\n".join(map(printable, lines)), stdout)


@click.group(
    cls=_Group,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="\b\nExample:\n  fp8q quantize ./model && fp8q verify ./model-fp8-row",
)
@click.version_option(fp8q.__version__, message="fp8q %(version)s")
def cli() -> None:
    """Quantize safetensors checkpoints to FP8, MXFP8, int8, FP4 or int4, and verify the result."""
    if not (log := logging.getLogger("fp8q")).handlers:
        log.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("fp8q: %(message)s"))
        log.propagate = False


@cli.command(
    epilog="\b\nExamples:\n  fp8q quantize HuggingFaceTB/SmolLM2-135M-Instruct\n"
    "  fp8q quantize ./model -s nvfp4 --calibrate --rule '*.down_proj=fp8-row'"
)
@click.argument("source", type=_PATH)
@click.option("-o", "--output", type=_PATH, help="The folder to write. [default: SOURCE-SCHEME]")
@click.option(
    "-s",
    "--scheme",
    metavar="SCHEME",
    help=f"The number type, and which weights share a scale: {', '.join(ALL_SCHEMES)}. "
    "Other tools' names work too, such as FP8_DYNAMIC, W8A8 and W4A16. "
    "[default: fp8-row, unless --format or --target-size implies another]",
    **_offering(*ALL_SCHEMES),
)
@click.option(
    "--group-size", type=int, metavar="N", help="Columns that share a scale in int4 and fp8-group. [default: 128]"
)
@click.option(
    "--format",
    metavar="FORMAT",
    default="auto",
    show_default=True,
    help=f"The layout on disk, which decides what can load it: {', '.join(_FORMATS)}.",
    **_offering(*_FORMATS),
)
@click.option(
    "--skip",
    multiple=True,
    metavar="GLOB",
    help="Leave the tensors that match unquantized, such as '*.down_proj'. Repeatable.",
)
@click.option(
    "--rule",
    "rules",
    multiple=True,
    metavar="GLOB=SCHEME",
    help="Give the tensors that match another scheme. Repeatable.",
)
@click.option(
    "--target-size",
    metavar="SIZE",
    help="Make the output just fit this size, such as 40GiB. The weights that matter most get FP8, "
    "and the rest a 4-bit scheme: nvfp4, or the one that -s names.",
)
@click.option(
    "--like",
    type=_PATH,
    metavar="CHECKPOINT",
    help="Write the layout of this quantized release of the same architecture: a folder or a Hub id.",
)
@click.option(
    "--allow-missing-mtp", is_flag=True, help="With --like, accept a model that has no multi-token prediction layer."
)
@click.option(
    "--engine",
    multiple=True,
    metavar="NAME",
    help=f"Plan for this engine, or refuse if it would not load the output: {', '.join(_ENGINES)}. Repeatable.",
    **_offering(*_ENGINES),
)
@click.option("--strict", is_flag=True, help="Fail if a tensor cannot get the scheme that -s or --rule asks for.")
@click.option(
    "--scales",
    metavar="METHOD",
    help="How to choose scales: absmax (the default) fits the largest value, pow2 rounds that up to a power of two, "
    "and search finds the least error.",
    **_offering("absmax", "pow2", "search"),
)
@click.option(
    "--importance",
    type=_PATH,
    help="A file from `fp8q calibrate`. Searches for scales that favour the weights that matter most.",
    metavar="FILE",
)
@click.option(
    "--calibrate",
    is_flag=True,
    help="Run the model on some text, and round so that its outputs change least (GPTQ). "
    "Slower, but more accurate, above all at 4 bits. Needs fp8q[eval].",
)
@click.option(
    "--text",
    type=_PATH,
    metavar="FILE",
    help="Text or JSONL to calibrate on. Implies --calibrate. [default: text that the model writes]",
)
@click.option(
    "--max-tokens",
    type=int,
    metavar="N",
    help="Tokens to calibrate on. Implies --calibrate. [default: 32768 on a CPU, 131072 on a GPU]",
)
@click.option(
    "--sequence-length",
    type=int,
    metavar="N",
    help="Tokens that the model reads at once. Implies --calibrate. [default: 512]",
)
@click.option(
    "--kv-cache",
    metavar="fp8",
    help="Also store scales for an FP8 KV cache, which takes half the memory. Implies --calibrate.",
    **_offering("fp8"),
)
@click.option("--ray", metavar="ADDRESS", help="Run on a Ray cluster: auto, local or its address. Needs fp8q[ray].")
@_together(_writing, _running("512MiB; with --calibrate, 75% of what is free"), _printing)
def quantize(as_json: bool, quiet: bool, **options: Any) -> None:
    """Quantize a model folder, a .safetensors file or a Hub model."""
    _show(fp8q.quantize(**options, progress=not quiet), as_json, quiet)


@cli.command(
    epilog="\b\nExamples:\n  fp8q verify ./model-fp8-row\n  fp8q verify ./their-fp8 --source ./model --html report.html"
)
@click.argument("output", type=_PATH, default=".")
@_source
@click.option(
    "--min-sqnr",
    type=float,
    metavar="DB",
    help="Fail if a tensor's SQNR (signal-to-quantization-noise ratio, higher is better) is below this. "
    "[default: 20 for 8-bit codes and 12 for 4-bit; 14 and 6 if calibrated]",
)
@click.option("--checksums-only", is_flag=True, help="Check for damage only, which needs no source.")
@click.option("--html", type=_PATH, metavar="FILE", help="Also write a report as one self-contained page.")
@_together(_running(), _printing)
def verify(as_json: bool, quiet: bool, **options: Any) -> int:
    """Check a quantized checkpoint against its source.

    OUTPUT is the current folder by default. Exits 1 if it finds a problem.
    """
    result = fp8q.verify(**options, progress=not quiet)
    _show(result, as_json, quiet)
    return 0 if result.ok else 1


@cli.command("eval", epilog="\b\nExample:\n  fp8q eval ./model-fp8-row --text held-out.txt --max-tokens 10000")
@click.argument("output", type=_PATH)
@click.option("--max-kl", type=float, metavar="NATS", help="Exit 1 if the served KL divergence is above this.")
@_together(_source, _reading_text, _printing)
def evaluate(as_json: bool, quiet: bool, **options: Any) -> int:
    """Compare a quantized model's predictions with its source's.

    Gives KL divergence, top-1 agreement and both perplexities on a text. They are measured as served: activations and
    the KV cache are rounded as the checkpoint's config asks engines to round them. Needs fp8q[eval].
    """
    result = fp8q.evaluate(**options, progress=not quiet)
    _show(result, as_json, quiet)
    return 0 if result.ok else 1


@cli.command(epilog="\b\nExample:\n  fp8q eval ./model-fp8-row --text held-out.txt && fp8q card ./model-fp8-row")
@click.argument("output", type=_PATH, default=".")
@click.option("--base-model", metavar="ORG/NAME", help="The source's Hub id, if the source was a local folder.")
@_printing
def card(as_json: bool, quiet: bool, **options: Any) -> None:
    """Write an output's model card, as its README.md.

    Adds the scheme, sizes, error, `eval`'s figures and commands to the source's card. Your edits are kept when you run
    it again. Nothing is uploaded.
    """
    _show(fp8q.card(**options, progress=not quiet), as_json, quiet)


@cli.command(epilog="\b\nExample:\n  fp8q inspect ./model-fp8-row")
@click.argument("source", type=_PATH)
@_together(_revision, _printing)
def inspect(as_json: bool, quiet: bool, **options: Any) -> None:
    """Describe a checkpoint without reading its weights.

    Gives its schemes, its size, the engines that load it and any faults in its headers. Exits 0 even if it finds a
    fault; `verify` exits 1.
    """
    _show(fp8q.inspect(**options), as_json, quiet)


@cli.command(epilog="\b\nExample:\n  fp8q dequantize ./model-fp8-row -o ./model-bf16 --dtype bfloat16")
@click.argument("source", type=_PATH)
@click.option("-o", "--output", type=_PATH, required=True, help="The folder to write.")
@click.option(
    "--dtype",
    metavar="DTYPE",
    help="bfloat16, float16 or float32. [default: the model's]",
    **_offering("bfloat16", "float16", "float32"),
)
@_together(_writing, _running(), _printing)
def dequantize(as_json: bool, quiet: bool, **options: Any) -> None:
    """Turn a quantized checkpoint back into plain floats."""
    _show(fp8q.dequantize(**options, progress=not quiet), as_json, quiet)


@cli.command(
    epilog="\b\nExample:\n  fp8q calibrate ./model --text sample.txt -o importance.safetensors\n"
    "  fp8q quantize ./model -s nvfp4 --importance importance.safetensors"
)
@click.argument("source", type=_PATH)
@click.option("-o", "--output", type=_PATH, metavar="FILE", required=True, help="The importance file to write.")
@_together(_reading_text, _revision, _printing)
def calibrate(as_json: bool, quiet: bool, **options: Any) -> None:
    """Write an importance file for `quantize --importance`.

    Runs the model on a text, and records how large each layer's inputs are. A few thousand tokens are enough, but a
    model with many experts needs more. Needs fp8q[eval].

    `quantize --calibrate` is more accurate, and does not need this command.
    """
    _show(fp8q.calibrate(**options, progress=not quiet), as_json, quiet)
