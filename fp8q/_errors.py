"""Everything that fp8q raises on purpose. A message names the file or tensor, the cause and the remedy."""

from fp8q._text import printable


class Error(Exception):
    """The job could not be done."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class UsageError(Error, ValueError):
    """An option or argument is wrong, or cannot be honoured for this input."""


class CheckpointError(Error):
    """An input is missing, damaged, unreachable, or of a kind that fp8q does not read."""


class UnreachableError(CheckpointError):
    """The Hub gave no answer, which says nothing about the checkpoint."""


class OutputError(Error):
    """The output cannot be written: it is taken or in use, or the disk failed or is full."""


class DeviceError(Error):
    """The GPU or the cluster is unavailable, or failed."""
