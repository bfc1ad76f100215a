"""The `eval` extra, which only the commands that run a model need."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from fp8q._errors import UsageError


@contextmanager
def quiet_transformers(command: str) -> Iterator[None]:
    """Check that the extra is installed, and hold back its own progress bars and advice meanwhile."""
    try:
        import_module("accelerate")
        import_module("chardet")
        logging = import_module("transformers.utils.logging")
    except ImportError as error:
        raise UsageError(
            f"`fp8q {command}` needs the eval extra ({error}). "
            "To install fp8q[eval], run `pip install '.[eval]'` in its checkout."
        ) from None
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def first_line(error: Exception) -> str:
    """The gist of a library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
