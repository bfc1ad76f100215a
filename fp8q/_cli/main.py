"""The process around the commands: signals, exit statuses and errors."""

import gc
import json
import os
import signal
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

import click

from fp8q._cli import streams
from fp8q._cli.commands import cli
from fp8q._errors import Error
from fp8q._text import printable

FAILED, INTERRUPTED = 2, 130


def run() -> NoReturn:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start a thread for each of the host's cores
    gc.set_threshold(2_000_000)  # imports and plans make many objects, and little garbage
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    streams.harden()
    status = main(sys.argv[1:])
    with suppress(OSError):
        sys.stdout.flush()
    # Do not wait for torch's teardown, or for a thread that is still starting the GPU, compiling or downloading.
    if status == INTERRUPTED or "fp8q._kernels.cuda" in sys.modules or "torch" in sys.modules:
        os._exit(status)
    gc.freeze()
    sys.exit(status)


def main(arguments: list[str]) -> int:
    try:
        return cli.main(arguments, prog_name="fp8q", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return FAILED
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "fp8q"
        return _fail(f"{error.format_message()} See `{command} --help`.", arguments, FAILED)
    except (Error, OSError) as error:
        return _fail(str(error), arguments, FAILED)
    except MemoryError:
        return _fail("Out of memory. Pass a lower --max-memory, and run the command again.", arguments, FAILED)
    except (click.Abort, KeyboardInterrupt):
        resumable = arguments[:1] in (["quantize"], ["dequantize"])
        return _fail("Interrupted." + " Run the same command again to resume." * resumable, arguments, INTERRUPTED)
    except Exception as error:
        click.echo("\n".join(map(printable, traceback.format_exc().splitlines())), err=True)
        return _fail(f"A bug in fp8q ({error!r}). Please report it with the lines above.", arguments, FAILED)


def _fail(message: str, arguments: list[str], status: int) -> int:
    with suppress(OSError):
        click.echo(f"fp8q: {printable(message)}", err=True)
        if "--json" in arguments:
            click.echo(json.dumps({"error": printable(message)}))
    return status
