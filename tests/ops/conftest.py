from functools import lru_cache

import pytest

from fp8q._ops import eager, internals, library


def pretend_gpu(monkeypatch, launch):
    """Send CPU tensors through the GPU's code, with `launch(plan, pointers)` in place of the driver."""
    from fp8q._ops import cuda

    class Gpu:
        multiprocessors = 1

        def prepare(self, plan, pointers):
            nulls = [0] * (len(plan.variant.pointers) - pointers)
            return lambda stream, addresses: launch(plan, [*addresses, *nulls])

    monkeypatch.setattr(cuda, "find_gpu", lambda index: Gpu())
    monkeypatch.setattr(internals, "current_device", lambda: 0)
    monkeypatch.setattr(internals, "current_stream", lambda index: 0)
    monkeypatch.setattr(library, "_backend", lambda is_cuda: cuda)
    monkeypatch.setattr(eager, "_entry", lru_cache(eager._entry.__wrapped__))


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Where to put tensors. With "interpreter" they stay on the CPU, and the GPU's code runs on them."""
    if request.param != "interpreter":
        return request.param
    pytest.importorskip("triton")
    from tests.kernels.interpreter import interpret

    pretend_gpu(monkeypatch, interpret)
    return "cpu"
