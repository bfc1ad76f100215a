"""Standard streams whose reader may go away without costing the job or changing its exit status."""

import io
import os
import sys
from typing import Any


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def harden() -> None:
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream is None:  # closed, so a shard could be opened under its number
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        if stream is getattr(sys, f"__{name}__"):
            buffer = io.BufferedWriter(_Forgiving(descriptor, "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(buffer, stream and stream.encoding, "backslashreplace", None, True))
