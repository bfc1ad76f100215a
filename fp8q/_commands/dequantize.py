"""`fp8q dequantize`."""

import os
import time
from pathlib import Path

from typing_extensions import Unpack

from fp8q._checkpoint.checkpoint import Location
from fp8q._checkpoint.source import open_source
from fp8q._commands.convert import choose_runner, convert
from fp8q._commands.options import WriteOptions, find_float
from fp8q._commands.request import Request
from fp8q._formats.reading import read_model
from fp8q._planning.dequantization import plan_dequantization
from fp8q._results import Conversion


def dequantize(
    source: Location, output: Location, *, dtype: object = None, **options: Unpack[WriteOptions]
) -> Conversion:
    """Write a quantized checkpoint's weights as plain floats, with a clean config.

    `dtype` is "bfloat16", "float16" or "float32", or the torch dtype; by default, the model's own.
    The options: exclude, dry_run, overwrite, fsync, max_memory, revision, device and progress.
    """
    started = time.monotonic()
    float_type = find_float(dtype)
    runner = choose_runner(options)
    model = read_model(open_source(source, options.get("revision"), options.get("exclude", ())))
    plan = plan_dequantization(model, float_type)
    recorded = {"dtype": float_type and float_type.torch_name, "source_format": model.format_name}
    return convert(Request(plan, Path(os.path.expanduser(output)), recorded, options, started), runner)
