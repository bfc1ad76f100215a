"""The process around the commands: signals, streams, exit statuses and errors."""

import gc
import json
import os
import signal
import sys
import traceback
from typing import NoReturn

import click

from fp8q._cli import streams
from fp8q._cli.commands import cli
from fp8q._errors import Error, InternalError, only_own_errors
from fp8q._text import printable

FAILED, INTERRUPTED = 2, 130

_RESUMABLE = ("quantize", "dequantize")
_WRITING = (*_RESUMABLE, "calibrate", "card")  # their product is on the disk, and what they print only describes it


def run() -> NoReturn:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start a thread for each of the host's cores
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "2")  # CUDA's eight work queues are slow to make and to free
    # On a CPU, torch keeps about 1 MB for each shape of bf16 matmul, and every expert brings shapes of its own.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "16")
    gc.set_threshold(2_000_000)  # imports and plans make many objects, and little garbage
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # nohup has it ignored
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    status = _run_with_streams(sys.argv[1:])
    # Do not wait for torch's teardown, or for a thread that is still starting the GPU, compiling or downloading.
    if status == INTERRUPTED or "fp8q._kernels.cuda" in sys.modules or "torch" in sys.modules:
        os._exit(status)
    gc.freeze()
    sys.exit(status)


def _run_with_streams(arguments: list[str]) -> int:
    """Run the command. A stream that cannot be written is reported on the other one."""
    stdout, stderr = streams.replace("stdout"), streams.replace("stderr")
    if cause := stdout.foresee_failure():
        click.echo(f"fp8q: Warning: stdout is full or failing ({cause}), so the result may be lost.", err=True)
    status = main(arguments)
    sys.stderr.flush()
    if stderr.failure and "--json" not in arguments:  # a JSON result holds the notices or the error itself
        click.echo(f"fp8q: stderr cannot be written ({stderr.failure}), so notices or errors were lost.")
    sys.stdout.flush()
    if stdout.failure and status < FAILED:
        message = f"stdout cannot be written ({stdout.failure}). The command finished, but what it printed was lost."
        click.echo(f"fp8q: {message}", err=True)
        if status == 0 and _prints_its_product(arguments):
            return FAILED
    return status


def _prints_its_product(arguments: list[str]) -> bool:
    return _command(arguments) not in _WRITING or bool({"--json", "--dry-run", "--help", "-h"} & set(arguments))


def _command(arguments: list[str]) -> str | None:
    return arguments[0] if arguments else None


def main(arguments: list[str]) -> int:
    """Run the command, print any error, and return the exit status."""
    try:
        with only_own_errors():
            return _parse_and_run(arguments)
    except KeyboardInterrupt:
        advice = " Run the same command again to resume." if _command(arguments) in _RESUMABLE else ""
        return _fail(f"Interrupted.{advice}", arguments, INTERRUPTED)
    except Error as error:
        if isinstance(error, InternalError):
            lines = "".join(traceback.format_exception(error.__cause__)).splitlines()
            click.echo("\n".join(map(printable, lines)), err=True)
        return _fail(str(error), arguments, FAILED)


def _parse_and_run(arguments: list[str]) -> int:
    try:
        return cli.main(arguments, prog_name="fp8q", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return FAILED
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "fp8q"
        return _fail(f"{error.format_message()} See `{command} --help`.", arguments, FAILED)
    except click.Abort:  # click's name for Ctrl-C
        raise KeyboardInterrupt from None


def _fail(message: str, arguments: list[str], status: int) -> int:
    click.echo(f"fp8q: {printable(message)}", err=True)
    if "--json" in arguments:
        click.echo(json.dumps({"error": printable(message)}))
    return status
