import threading

import pytest

from fp8q import _threads
from fp8q._threads import ThreadPool


def test_calls_run_side_by_side_on_no_more_threads_than_asked():
    together = threading.Barrier(3, timeout=30)

    def call(number):
        together.wait()
        return number, threading.get_ident()

    with ThreadPool(3, "test-pool") as pool:
        numbers, threads = zip(*pool.map(call, range(9)), strict=True)
    assert numbers == tuple(range(9)) and len(set(threads)) == 3
    assert "test-pool" not in [thread.name for thread in threading.enumerate()]


def test_an_idle_thread_ends_and_the_pool_goes_on(monkeypatch):
    monkeypatch.setattr(_threads, "_IDLE_SECONDS", 0)
    pool = ThreadPool(1, "test-pool")
    thread = pool.submit(threading.current_thread).result(30)
    thread.join(30)
    assert not thread.is_alive()
    assert [pool.submit(abs, -number).result(30) for number in range(200)] == list(range(200))
    with pytest.raises(ZeroDivisionError):
        pool.submit(divmod, 1, 0).result(30)


def test_a_shutdown_can_cancel_what_has_not_started():
    started, release, pool = threading.Event(), threading.Event(), ThreadPool(1, "test-pool")
    running = pool.submit(lambda: (started.set(), release.wait(30)))
    waiting = pool.submit(abs, 1)
    assert started.wait(30)
    pool.shutdown(wait=False, cancel_futures=True)
    release.set()
    assert running.result(30) == (None, True) and waiting.cancelled()
