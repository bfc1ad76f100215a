"""Quantize safetensors checkpoints, and verify the result.

The public interface is the names here, `fp8q.ops` and `fp8q.compat`. Everything under an underscore is private.
"""

# Python refuses this module's first import once the main thread has ended, and libraries that fp8q loads later need it.
from concurrent.futures import thread as _thread  # noqa: F401
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from fp8q._errors import CheckpointError, DeviceError, Error, OutputError, UsageError
from fp8q._errors import only_own_errors as _only_own_errors
from fp8q._version import VERSION as __version__

__all__ = [
    "Calibration",
    "CalibrationRun",
    "Card",
    "CheckpointError",
    "Conversion",
    "DeviceError",
    "Error",
    "Evaluation",
    "Inspection",
    "Mix",
    "OutputError",
    "SetReport",
    "TensorReport",
    "UsageError",
    "Verification",
    "__version__",
    "calibrate",
    "card",
    "dequantize",
    "evaluate",
    "inspect",
    "load",
    "quantize",
    "quantize_tensors",
    "verify",
]

if _TYPE_CHECKING:
    from fp8q._commands.calibrate import calibrate
    from fp8q._commands.card import card
    from fp8q._commands.dequantize import dequantize
    from fp8q._commands.evaluate import evaluate
    from fp8q._commands.inspect import inspect
    from fp8q._commands.load import load
    from fp8q._commands.quantize import quantize
    from fp8q._commands.quantize_tensors import quantize_tensors
    from fp8q._commands.verify import verify
    from fp8q._results import (
        Calibration,
        CalibrationRun,
        Card,
        Conversion,
        Evaluation,
        Inspection,
        Mix,
        SetReport,
        TensorReport,
        Verification,
    )
else:

    def __getattr__(name: str) -> object:
        """Import on first use, so that `--help` waits for no numpy and a CPU run for no torch."""
        if name not in __dir__():
            raise AttributeError(f"module 'fp8q' has no attribute {name!r}")
        with _only_own_errors():
            if name in ("ops", "compat"):
                return _import_module(f"fp8q.{name}")
            if name[0].isupper():
                return getattr(_import_module("fp8q._results"), name)
            from fp8q._commands.public import public

            function = getattr(_import_module(f"fp8q._commands.{name}"), name)
        return globals().setdefault(name, public(function))

    def __dir__() -> list[str]:
        return [*__all__, "compat", "ops"]
