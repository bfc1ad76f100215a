"""Whole commands on a GPU give the CPU's bytes."""

import os

import pytest

import fp8q
from fp8q._schemes import SCHEMES
from tests.models import contents, llama, noise, run, save

pytestmark = pytest.mark.gpu


@pytest.fixture
def source(tmp_path):
    large = {"model.layers.2.mlp.down_proj.weight": noise(4224, 2304)}
    return save(tmp_path / "model", llama(hidden=576, mlp=1536) | large, shards=3)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantize_verify_and_dequantize(source, tmp_path, scheme):
    for device, name in (("cpu", "cpu"), ("cuda", "cuda:0")):
        made = fp8q.quantize(source, tmp_path / device, scheme=scheme, device=device, fsync=False)
        assert list(made.devices) == [name]
        checked = fp8q.verify(made.output, device=device, max_memory="20MB")
        assert checked.ok and checked.sqnr_db == pytest.approx(made.sqnr_db, abs=1e-4)
        fp8q.dequantize(tmp_path / "cpu", tmp_path / f"{device}-back", device=device, fsync=False)
    for suffix in ("", "-back"):
        on_cpu, on_gpu = (contents(tmp_path / f"{device}{suffix}") for device in ("cpu", "cuda"))
        assert [name for name in on_cpu if on_cpu[name] != on_gpu[name]] in ([], ["fp8q-manifest.json"])


def test_a_search_runs_on_one_device(source):
    result = fp8q.quantize(source, scales="search", fsync=False)
    assert list(result.devices) == ["cuda:0"] and fp8q.verify(result.output).ok


def test_a_hidden_gpu_is_an_error_for_cuda_and_a_notice_for_auto(source, tmp_path):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    failed = run("quantize", source, "--device", "cuda", "-q", env=hidden)
    assert failed.returncode == 2 and "CUDA_VISIBLE_DEVICES" in failed.stderr
    assert os.listdir(tmp_path) == ["model"]
    done = run("quantize", source, env=hidden)
    assert done.returncode == 0 and "device     cpu\n" in done.stdout and "The CPU took over" in done.stderr
