"""A thread pool that still works after the caller's main thread has ended, when ThreadPoolExecutor refuses work."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 0.2


class ThreadPool(Executor):
    """Starts calls in the order submitted. A thread ends once it has been idle briefly, so none holds up the exit."""

    def __init__(self, threads: int, name: str) -> None:
        self._most_threads, self._name = threads, name
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        self._closed = False

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            self._waiting.append((future, partial(function, *arguments, **keywords)))
            if len(self._waiting) > self._idle and len(self._threads) < self._most_threads:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=False)
                thread.start()
                self._threads.add(thread)
            self._changed.notify()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._changed:
            self._closed = True
            while cancel_futures and self._waiting:
                future, _ = self._waiting.popleft()
                future.cancel()
            threads = list(self._threads)
            self._changed.notify_all()
        if wait:
            for thread in threads:
                thread.join()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """Run one call. Returns False if none came, and the thread has left the pool."""
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._waiting or self._closed, _IDLE_SECONDS)
            self._idle -= 1
            if not self._waiting:
                self._threads.discard(threading.current_thread())
                return False
            future, call = self._waiting.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
        return True
