"""Notices and progress, both on stderr."""

import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from fp8q._text import printable

LOG = logging.getLogger("fp8q")


def announce(notices: Iterable[str]) -> list[str]:
    """Log each notice, and return them for the result."""
    notices = [printable(notice) for notice in notices]
    for notice in notices:
        LOG.warning("%s", notice)
    return notices


@contextmanager
def progress_bar(label: str, total: int, shown: bool, unit: str = "B") -> Iterator[Callable[[int], object]]:
    if not shown:
        yield lambda amount: None
        return
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # its own would import multiprocessing and need /dev/shm
    live = sys.stderr.isatty()
    pace = {"mininterval": 0.1 if live else 10, "leave": not live, "dynamic_ncols": live}
    with tqdm(desc=label, total=total, unit=unit, unit_scale=True, **pace) as bar:
        yield bar.update
