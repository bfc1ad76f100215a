"""The `eval` extra, which only the commands that run a model need, and what it takes to call it safely."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

from fp8q._errors import CheckpointError, DeviceError, Error, UsageError

_REQUIRED = ("greenlet", "psutil", "transformers.modeling_utils")
# transformers imports its modules lazily and patches torch while it builds a model. Neither is safe from two threads.
TRANSFORMERS_LOCK = threading.RLock()


@contextmanager
def quiet_transformers(command: str) -> Iterator[None]:
    """Check that the extra is installed. Within this, the thread logs nothing through transformers."""
    try:
        with TRANSFORMERS_LOCK:
            for module in _REQUIRED:
                import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"`fp8q {command}` needs the eval extra ({error}). "
            "To install fp8q[eval], run `pip install '.[eval]'` in its checkout."
        ) from None
    thread = threading.get_ident()

    def from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with ExitStack() as undo:
        for handler in logging.getLogger("transformers").handlers:
            handler.addFilter(from_another_thread)
            undo.callback(handler.removeFilter, from_another_thread)
        yield


@contextmanager
def failing_clearly(label: str, verb: str) -> Iterator[None]:
    """Turn whatever torch or transformers raises into one of fp8q's errors."""
    import torch

    try:
        yield
    except (Error, MemoryError):
        raise
    except torch.OutOfMemoryError:
        raise DeviceError(f"{label}: the GPU is out of memory. Pass a lower --max-memory, or --device cpu.") from None
    except Exception as error:
        raise CheckpointError(
            f"{label}: transformers cannot {verb} it ({first_line(error)}). Check that the config and all the weights "
            "are of one model, or upgrade transformers."
        ) from error


def first_line(error: Exception) -> str:
    """The gist of a library's error, to quote in one of ours."""
    if isinstance(error, KeyError):  # its text is only the key
        return f"unknown name {error}"[:200]
    message = re.sub(r":\s*\n\s*", ": ", str(error).strip())  # the cause follows a line that ends in a colon
    return message.partition("\n")[0][:200] or type(error).__name__
