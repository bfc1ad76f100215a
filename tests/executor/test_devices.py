"""The choice of device, with the CPU's kernels standing in for a GPU that is slow to start, or broken."""

import os
import threading

import pytest

import fp8q
from fp8q._executor import devices, executor
from fp8q._kernels import device_choice
from fp8q._kernels.cpu.backend import CpuKernels
from fp8q._kernels.cuda import backend
from fp8q._output import checksum
from fp8q._writing.journal import Journal
from tests.models import contents


@pytest.fixture
def ready(monkeypatch):
    """Set it to let the GPU finish starting."""
    event = threading.Event()

    class Pretend(CpuKernels):
        def __init__(self, index):
            if index:
                raise fp8q.DeviceError(f"There is no GPU cuda:{index}.")
            assert event.wait(60)
            self.device = "cuda:0"

    monkeypatch.setattr(backend, "CudaKernels", Pretend)
    monkeypatch.setattr(device_choice, "_has_driver", lambda: True)
    monkeypatch.setattr(devices, "_check_gpu", lambda index: None)
    monkeypatch.setattr(devices, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(checksum, "_PIECE_WEIGHTS", 4096)
    monkeypatch.setattr(executor, "_MIN_BUFFER", 20_000)
    monkeypatch.setattr(executor, "_MAX_BUFFER", 20_000)
    yield event
    event.set()


def test_auto_lets_the_cpu_begin_and_the_gpu_take_over(source, tmp_path, ready, monkeypatch):
    fp8q.quantize(source, tmp_path / "cpu", device="cpu")
    append = Journal.append

    def append_and_wake(journal, batch, results):
        append(journal, batch, results)
        if any(group.spec.needs_kernels for group in batch):
            ready.set()

    monkeypatch.setattr(Journal, "append", append_and_wake)
    assert set(fp8q.quantize(source, tmp_path / "auto").devices) == {"cpu", "cuda:0"}
    assert contents(tmp_path / "auto") == contents(tmp_path / "cpu")


def test_auto_does_not_wait_for_a_gpu_that_never_comes(source, ready):
    assert list(fp8q.quantize(source).devices) == ["cpu"]


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"scales": "search"}])
def test_cuda_and_a_search_wait_for_the_gpu(source, ready, options):
    threading.Timer(0.3, ready.set).start()
    assert list(fp8q.quantize(source, **options).devices) == ["cuda:0"]


def test_a_gpu_that_cannot_start_leaves_nothing_behind(source, tmp_path, ready):
    with pytest.raises(fp8q.DeviceError, match="no GPU cuda:3"):
        fp8q.quantize(source, device="cuda:3")
    assert os.listdir(tmp_path) == ["model"]
