"""A GPU that starts and then cannot run the kernels, behind a stand-in for the CUDA driver's library."""

import ctypes
import functools
import json
import logging
import os
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import fp8q
from fp8q._cli.main import main
from fp8q._dtypes import BF16
from fp8q._executor import devices
from fp8q._kernels import device_choice
from fp8q._kernels.cuda import cache, driver, gpu, plans, stream
from tests.models import contents

pytest.importorskip("triton")


class Driver:
    """One sm_90 GPU whose calls succeed and do nothing, except those in `failing`."""

    def __init__(self):
        self.version, self.failing = 13000, set()
        self.functions = {name: lambda *given, name=name: self._call(name, *given) for name in driver._PARAMETERS}

    def _call(self, name, first=None, *rest):
        if name in self.failing:
            return 200
        results = defaultdict(lambda: 1, cuDriverGetVersion=self.version)
        if name == "cuDeviceGetAttribute":
            results[name] = 9 if rest[0] == gpu._MAJOR else 0
        if hasattr(first, "_obj"):  # passed by reference, to receive the result
            first._obj.value = results[name]
        return 0


@pytest.fixture
def cuda(monkeypatch, tmp_path_factory):
    pretend = Driver()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(driver, "_functions", lambda prototype: pretend.functions)
    monkeypatch.setattr(gpu, "_gpus", {})
    monkeypatch.setattr(cache, "_compile", lambda variant, arch: bytes(64))
    monkeypatch.setattr(cache, "_ask_version", lambda arch: b"13.4")
    monkeypatch.setattr(device_choice, "_has_driver", lambda: True)
    monkeypatch.setattr(devices, "_PATIENCE_SECONDS", 60)
    monkeypatch.setattr("fp8q._kernels.cuda.stream._release", lambda *handle: None)  # it may run after the test
    return pretend


def assert_the_cpu_took_over(source, tmp_path, cause, **options):
    expected = contents(fp8q.quantize(source, tmp_path / "cpu", device="cpu", **options).output)
    done = fp8q.quantize(source, tmp_path / "auto", **options)
    assert list(done.devices) == ["cpu"] and contents(done.output) == expected
    checked = fp8q.verify(done.output)
    assert checked.ok
    for result in (done, checked):
        (notice,) = [notice for notice in result.notices if "The CPU took over" in notice]
        assert cause in notice


@pytest.mark.parametrize(
    "call",
    ["cuInit", "cuMemHostRegister_v2", "cuMemAlloc_v2", "cuModuleLoadData", "cuLaunchKernelEx", "cuEventSynchronize"],
)
def test_auto_goes_on_with_the_cpu_whichever_call_fails(source, tmp_path, cuda, call):
    cuda.failing = {call}
    assert_the_cpu_took_over(source, tmp_path, call)
    with pytest.raises(fp8q.DeviceError, match=call):
        fp8q.quantize(source, tmp_path / "cuda", device="cuda")


@pytest.mark.parametrize("options", [{"scheme": "fp8-tensor"}, {"scales": "search"}], ids=["two passes", "search"])
def test_auto_goes_on_with_the_cpu_when_a_kernel_does_not_compile(source, tmp_path, cuda, monkeypatch, options):
    monkeypatch.setattr(cache, "_compile", mock.Mock(side_effect=fp8q.DeviceError("Triton cannot compile.")))
    assert_the_cpu_took_over(source, tmp_path, "Triton cannot compile", **options)


def test_waiting_threads_share_a_failed_compilation_and_a_later_call_tries_again(cuda, monkeypatch):
    def fail_slowly(variant, arch):
        time.sleep(0.5)
        raise fp8q.DeviceError("Triton cannot compile.")

    monkeypatch.setattr(cache, "_compile", compiler := mock.Mock(side_effect=fail_slowly))
    launch = functools.partial(gpu.find_gpu(0).launch, plans.amax(BF16, 16), 0, [0, 0])
    with ThreadPoolExecutor(4) as pool:
        launches = [pool.submit(launch) for _ in range(4)]
    assert all(isinstance(future.exception(), fp8q.DeviceError) for future in launches)
    assert compiler.call_count < 4
    monkeypatch.setattr(cache, "_compile", lambda variant, arch: bytes(64))
    launch()


def test_a_driver_older_than_the_compiler_is_named_before_anything_is_staged(source, tmp_path, cuda):
    cuda.version = 12080
    with pytest.raises(fp8q.DeviceError, match=r"driver is too old: it supports CUDA 12\.8, .* with CUDA 13\.4"):
        fp8q.quantize(source, device="cuda")
    assert os.listdir(tmp_path) == ["model"]
    assert_the_cpu_took_over(source, tmp_path, "driver is too old")


def test_calibration_stays_off_a_gpu_that_only_torch_can_use(language_model, text, tmp_path, cuda, monkeypatch):
    monkeypatch.setattr("fp8q._calibration.preparation.find_device", lambda name: torch.device("cuda", 0))
    cuda.failing = {"cuModuleLoadData"}
    options = {"scheme": "fp8-row", "text": text, "dry_run": True}
    planned = fp8q.quantize(language_model, tmp_path / "out", **options)
    assert planned.calibration.device == "cpu" and "cuModuleLoadData" in " ".join(planned.notices)
    with pytest.raises(fp8q.DeviceError, match="cuModuleLoadData"):
        fp8q.quantize(language_model, tmp_path / "out", device="cuda", **options)


def test_pinned_memory_is_still_mapped_when_the_driver_lets_go_of_it(cuda, monkeypatch):
    seen, queue = [], stream.Stream(0)
    monkeypatch.setattr(
        stream, "_release", lambda gpu, name, address: seen.append((name, ctypes.string_at(address, 1)))
    )
    view = queue.pinned(10_000)[:100]
    view[0] = 7
    assert not seen
    del view
    assert seen == [("cuMemHostUnregister", b"\x07")]


def test_an_older_driver_of_the_same_major_release_will_do(cuda):
    devices.Devices("cuda").start()
    assert gpu._gpus[0].arch == 90


def test_what_the_compiler_prints_stays_out_of_the_json(source, cuda, monkeypatch, capsys):
    def fail(variant, arch):
        print("please share the reproducer above")
        raise fp8q.DeviceError("Triton cannot compile.")

    monkeypatch.setattr(cache, "_compile", fail)
    monkeypatch.setattr("logging.Logger.addHandler", lambda *handler: None)  # the command's own would outlive the test
    monkeypatch.setattr(logging.getLogger("fp8q"), "propagate", True)
    assert main(["quantize", str(source), "--json"]) == 0
    assert list(json.loads(capsys.readouterr().out)["devices"]) == ["cpu"]


@pytest.mark.parametrize(("content", "installed"), [(None, False), (b"not a library", True)])
def test_a_broken_driver_is_not_taken_for_a_missing_one(tmp_path, monkeypatch, content, installed):
    if content:
        (tmp_path / "libcuda.so.1").write_bytes(content)
    monkeypatch.setattr(device_choice, "_DRIVER", str(tmp_path / "libcuda.so.1"))
    assert device_choice._has_driver() == installed
