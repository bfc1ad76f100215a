"""Standard streams that never stop the job: a reader may go away, or a log's disk may be full."""

import errno
import io
import os
import stat
import sys
from typing import Any

_DESCRIPTORS = {"stdout": 1, "stderr": 2}


class Stream(io.FileIO):
    """Drops what it cannot write, and remembers why."""

    failure: str | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:  # the reader has all that it wants, as with `| head`
            pass
        except OSError as error:
            self.failure = error.strerror
        return len(data)

    def foresee_failure(self) -> str | None:
        """Why writes are likely to fail, as far as that shows before the first."""
        try:
            mode = os.fstat(self.fileno()).st_mode
            if stat.S_ISCHR(mode) and not self.isatty():
                super().write(b"")
            elif stat.S_ISREG(mode):
                disk = os.fstatvfs(self.fileno())
                if disk.f_blocks and not disk.f_bavail:
                    return os.strerror(errno.ENOSPC)
        except OSError as error:
            return error.strerror
        return None


def replace(name: str) -> Stream:
    """Put a Stream under `sys.stdout` or `sys.stderr`, and return it."""
    descriptor, original = _DESCRIPTORS[name], getattr(sys, name)
    if original is None:  # closed, so a shard could be opened under its number
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    stream = Stream(descriptor, "w", closefd=False)
    if original is getattr(sys, f"__{name}__"):
        encoding = original.encoding if original else None
        text = io.TextIOWrapper(io.BufferedWriter(stream), encoding, errors="backslashreplace", line_buffering=True)
        setattr(sys, name, text)
    return stream
