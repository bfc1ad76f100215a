"""Work that waits on a network, on threads that neither Ctrl-C nor the interpreter's exit has to wait for."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_REQUESTS_AT_ONCE = 8


@contextmanager
def in_background(work: Callable[[K], T], items: Iterable[K], threads: int) -> Iterator[dict[K, Future[T]]]:
    """Start on the items in order. Leaving the block drops those that have not been started."""
    futures: dict[K, Future[T]] = {item: Future() for item in items}
    waiting = deque(futures.items())

    def serve() -> None:
        with suppress(IndexError):
            while True:
                item, future = waiting.popleft()
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(work(item))
                    except BaseException as error:
                        future.set_exception(error)

    try:
        for _ in range(min(threads, len(futures))):
            threading.Thread(target=serve, daemon=True).start()
        yield futures
    finally:
        for future in futures.values():
            future.cancel()


def result(future: Future[T]) -> T:
    while not future.done():
        wait([future], 0.1)  # a signal may reach another thread, and is only seen here on waking
    return future.result()


def map_requests(request: Callable[[K], T], items: Iterable[K]) -> list[T]:
    with in_background(request, items, _REQUESTS_AT_ONCE) as futures:
        return [result(future) for future in futures.values()]
