"""The kernel caches save time when they are sound, and cost only time when they are not."""

import errno
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numba
import numpy as np
import pytest

from fp8q._dtypes import BF16
from fp8q._errors import DeviceError
from fp8q._kernels import cache_files
from fp8q._kernels.cpu.jit import specialised
from fp8q._kernels.cuda import cache, plans

AMAX = plans.amax(BF16, 16).variant


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    cache_files.warn_uncached.cache_clear()


def multiplying(factor):
    def multiply(values):
        return values[0] * factor

    return multiply


def run_on_cpu(factor=3, dtype=np.float32):
    """Run a kernel as a new process would. Returns its result, and whether it came from the cache."""
    kernel = specialised(multiplying)(factor)
    return kernel(np.array([7], dtype)), bool(kernel.stats.cache_hits)


def test_each_constant_and_signature_has_its_own_cpu_entry():
    for cached in (False, True):
        assert run_on_cpu(3) == (21, cached)
        assert run_on_cpu(5) == (35, cached)
        assert run_on_cpu(3, np.int64) == (21, cached)


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: data[:1024] + bytes(1024) + data[2048:],
    "one bit": lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cpu_entry_is_replaced(tmp_path, damage, caplog):
    run_on_cpu()
    (entry,) = tmp_path.rglob("*.nbc")
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert [run_on_cpu(), run_on_cpu()] == [(21, False), (21, True)]
    assert not caplog.messages


def test_a_full_disk_costs_one_warning_and_leaves_no_part_of_a_file(tmp_path, monkeypatch, caplog):
    def fill_up(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert [run_on_cpu(3), run_on_cpu(5)] == [(21, False), (35, False)]
    (warning,) = caplog.messages
    assert str(tmp_path) in warning and "No space left" in warning
    assert not list(tmp_path.rglob("*.nbc"))


def test_the_cpu_needs_no_writable_folder(monkeypatch, caplog):
    monkeypatch.setattr("tempfile.TemporaryFile", mock.Mock(side_effect=PermissionError))  # how Numba tries a folder
    assert run_on_cpu() == (21, False)
    assert "NUMBA_CACHE_DIR" in caplog.text


class TestGpu:
    @pytest.fixture(autouse=True)
    def triton(self):
        pytest.importorskip("triton")

    def test_a_cached_kernel_imports_no_compiler_and_a_damaged_one_is_replaced(self, tmp_path):
        binary, version = cache.find_binary(AMAX, 90), cache.compiler_version(90)
        (entry,) = tmp_path.glob("fp8q/cuda/amax-sm90-*")
        entry.write_bytes(DAMAGE["zeroed"](entry.read_bytes()))
        assert cache.find_binary(AMAX, 90) == binary
        script = (
            "import sys; from fp8q._dtypes import BF16; from fp8q._kernels.cuda import backend, cache, plans;"
            "print(len(cache.find_binary(plans.amax(BF16, 16).variant, 90).cubin), cache.compiler_version(90));"
            "print(*{'torch', 'triton'} & set(sys.modules))"
        )
        printed = subprocess.check_output([sys.executable, "-c", script], text=True)
        assert printed.split() == [str(len(binary.cubin)), version]

    def test_compiling_needs_no_writable_cache_and_leaves_tritons_settings(self, monkeypatch, caplog):
        from triton import knobs

        monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)  # not even root can make a folder in it
        monkeypatch.setenv("TRITON_CACHE_DIR", os.devnull)
        assert cache.find_binary(AMAX, 90).cubin.startswith(b"\x7fELF")
        assert f"{os.devnull}/fp8q/cuda cannot be written" in caplog.text
        assert knobs.cache.dir == os.environ["TRITON_CACHE_DIR"] == os.devnull

    def test_a_forgotten_interpreter_is_explained(self, monkeypatch):
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        with pytest.raises(DeviceError, match="TRITON_INTERPRET is set"):
            cache.find_binary(AMAX, 90)

    @pytest.mark.parametrize(
        ("error", "message"),
        [(RuntimeError("pass\nfailed"), r"sm_90 \(pass failed\)"), (OSError("disk full"), "disk full.*TMPDIR")],
    )
    def test_a_failed_compilation_is_explained(self, monkeypatch, error, message):
        monkeypatch.setattr("triton.compile", mock.Mock(side_effect=error))
        with pytest.raises(DeviceError, match=message):
            cache.find_binary(AMAX, 90)
