"""Notices and progress, both on stderr."""

import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from fp8q._progress import Advance
from fp8q._text import printable

LOG = logging.getLogger("fp8q")

_LINE_SECONDS = 10.0  # between lines of progress in a log
_LINE_FORMAT = "{desc}: {percentage:.0f}% after {elapsed}, {remaining} left, {rate_noinv_fmt}"


def announce(notices: Iterable[str]) -> list[str]:
    """Log each notice, and return them for the result."""
    notices = [printable(notice) for notice in notices]
    for notice in notices:
        LOG.warning("%s", notice)
    return notices


@contextmanager
def progress_bar(label: str, total: int, shown: bool, unit: str = "B") -> Iterator[Advance]:
    """Yield a function to call with each amount done. A terminal gets a bar, and a log a plain line now and then."""
    if not shown or sys.stderr is None:
        yield lambda amount: None
    elif sys.stderr.isatty():
        from fp8q._bar import Bar

        with Bar(desc=label, total=total, unit=unit, unit_scale=True, miniters=1, leave=False, **_bar_size()) as bar:
            yield bar.update
    else:
        yield _ProgressLines(label, total, unit).advance


def _bar_size() -> dict[str, int]:
    """Follow the terminal's size. Some report none, as in a container or CI, and tqdm would draw nothing there."""
    with suppress(OSError):
        if all(os.get_terminal_size(sys.stderr.fileno())):
            return {"dynamic_ncols": True}
    return {"ncols": 79, "nrows": 24}


class _ProgressLines:
    def __init__(self, label: str, total: int, unit: str) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._done = 0
        self._started = self._last_line = time.monotonic()

    def advance(self, amount: int) -> None:
        self._done += amount
        now = time.monotonic()
        if now - self._last_line < _LINE_SECONDS:
            return
        from tqdm import tqdm

        self._last_line = now
        line = tqdm.format_meter(
            self._done,
            self._total,
            elapsed=now - self._started,
            prefix=self._label,
            unit=self._unit,
            unit_scale=True,
            bar_format=_LINE_FORMAT,
        )
        with suppress(OSError):  # a full log must not stop the job
            print(line, file=sys.stderr, flush=True)
