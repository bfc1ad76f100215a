import pytest

from fp8q._ops import library


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Where to put tensors. With "interpreter" they stay on the CPU, and the GPU's code runs on them."""
    if request.param != "interpreter":
        return request.param
    pytest.importorskip("triton")
    from fp8q._ops import cuda
    from tests.kernels.interpreter import interpret

    def run(launch, *tensors):
        interpret(launch, cuda._pointers(launch, tensors))

    monkeypatch.setattr(cuda, "run", run)
    monkeypatch.setattr(library, "_backend", lambda is_cuda: cuda)
    return "cpu"
