"""The kernel caches save time when they are sound, and cost only time when they are not."""

import ctypes
import errno
import math
import os
import platform
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from llvmlite import binding as llvm

from fp8q._dtypes import BF16
from fp8q._errors import DeviceError
from fp8q._kernels import cache_files
from fp8q._kernels.cpu import cache as cpu_cache
from fp8q._kernels.cpu import compiler, linker
from fp8q._kernels.cpu.kernel import Kernel
from fp8q._kernels.cuda import cache, plans

AMAX = plans.amax(BF16, 16).variant


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    cache_files.warn_uncached.cache_clear()


def multiplying(factor):
    def multiply(values):
        return int(values[0]) * factor

    return multiply


def counting():
    return lambda matrix: matrix.size


def describing():
    def describe(matrix, pair, found):
        (first, second), (rows, columns) = pair, matrix.shape
        if first < 0:
            raise ValueError("negative")
        item = np.int64(matrix[1, 2])
        for place, value in enumerate((matrix.size, matrix.itemsize, rows, columns, item, first, second[0])):
            found[place] = value

    return describe


def needing_numba():
    return lambda values: int(math.gamma(values[0]))  # Numba has a helper of its own for this


def returning_a_float():
    return lambda values: values[0] / 2


@pytest.fixture(autouse=True)
def example_kernels(monkeypatch):
    monkeypatch.setitem(sys.modules, "fp8q._kernels.cpu.programs.example", sys.modules[__name__])


def run_on_cpu(factor=3, dtype=np.float32):
    """Run a kernel as a new process would. Returns its result, and whether it came from the cache."""
    with mock.patch.object(compiler, "compile_kernel", wraps=compiler.compile_kernel) as compiling:
        return Kernel("example.multiplying", (factor,))(np.array([7], dtype)), not compiling.called


def cpu_entries(folder):
    return list(folder.glob("fp8q-kernels-*/*"))


def test_each_constant_and_signature_has_its_own_cpu_entry():
    for cached in (False, True):
        assert run_on_cpu(3) == (21, cached)
        assert run_on_cpu(5) == (35, cached)
        assert run_on_cpu(3, np.int64) == (21, cached)


def test_arrays_of_one_type_share_a_cpu_entry_whatever_their_shapes(tmp_path):
    kernel = Kernel("example.counting", ())
    assert [kernel(np.ones(shape)) for shape in ((2, 3), (1, 3), (0, 3))] == [6, 3, 0]
    assert len(cpu_entries(tmp_path)) == 1


def test_another_processor_setting_or_source_has_its_own_cpu_entries(tmp_path, monkeypatch):
    info = tmp_path / "cpuinfo"
    monkeypatch.setattr(cpu_cache, "_CPU_INFO", info)

    def describe(model=85, flags="avx2", megahertz=2000):
        core = f"vendor_id\t: Some\ncpu family\t: 6\nmodel\t\t: {model}\ncpu MHz\t\t: {megahertz}\nflags\t\t: {flags}\n"
        info.write_text(f"{core}\n{core}")

    describe(megahertz=3000)
    digests = [cpu_cache.toolchain.__wrapped__()]
    describe()
    assert cpu_cache.toolchain.__wrapped__() == digests[0]
    for change in (
        lambda: describe(model=106),
        lambda: describe(flags="avx2 avx512f"),
        lambda: monkeypatch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": {"found": ["emulated"]}}),
        lambda: info.write_text("processor\t: 0\nFeatures\t: fp asimd\n"),  # not x86, so LLVM is asked
        lambda: monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap(avx2=False)),
        lambda: (info.unlink(), monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "another")),
        lambda: monkeypatch.setenv("NUMBA_CPU_NAME", "generic"),
        lambda: monkeypatch.setattr(
            Path, "read_bytes", lambda path, read=Path.read_bytes: read(path) + b"#" * (path.name == "lanes.py")
        ),
    ):
        change()
        digests.append(cpu_cache.toolchain.__wrapped__())
    assert len(set(digests)) == len(digests)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="LLVM links every file here")
@pytest.mark.parametrize(
    ("body", "code_model", "needs_llvm"),
    [
        ("%r = load i64, ptr getelementptr (i64, ptr @table, i64 1)", "large", False),
        ("%r = call i64 @atol(ptr @text)", "large", False),
        ("%r = load i64, ptr getelementptr (i64, ptr @table, i64 1)", "small", True),  # a relative address
        ("store i64 42, ptr @variable\n %r = load volatile i64, ptr @variable", "large", True),
    ],
    ids=["constant", "C function", "other relocation", "variable"],
)
def test_llvm_links_only_the_files_that_need_it(body, code_model, needs_llvm):
    module = llvm.parse_assembly(f"""
        @table = internal constant [2 x i64] [i64 7, i64 42]
        @text = internal constant [3 x i8] c"42\\00"
        @variable = internal global i64 1
        declare i64 @atol(ptr)
        define i64 @other() nounwind {{ ret i64 0 }}
        define i64 @answer() nounwind {{ {body}\n ret i64 %r }}""")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    relocation = "static" if code_model == "large" else "pic"
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, reloc=relocation, codemodel=code_model)
    with mock.patch.object(linker, "_link_with_llvm", wraps=linker._link_with_llvm) as with_llvm:
        address = linker.link(machine.emit_object(module), "answer")
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(address)() == 42
    assert with_llvm.called == needs_llvm


def test_machine_code_gets_its_arguments_and_reports_an_exception(caplog):
    kernel, matrix = Kernel("example.describing", ()), np.arange(48, dtype=np.int16).reshape(6, 8)
    for view in (matrix, matrix[::-2, 1::2]):
        found = np.zeros(7, np.int64)
        kernel(view, (2**40, np.array([9])), found)
        assert found.tolist() == [view.size, 2, *view.shape, view[1, 2], 2**40, 9]
    with pytest.raises(RuntimeError, match="raised an exception"):
        kernel(matrix, (-1, np.array([9])), found)
    assert not caplog.messages


@pytest.mark.parametrize(("name", "expected"), [("needing_numba", 24), ("returning_a_float", 2.5)])
def test_numba_runs_a_kernel_whose_machine_code_cannot_be_used(tmp_path, caplog, name, expected):
    assert Kernel(f"example.{name}", ())(np.array([5.0])) == expected
    assert "not cached" in caplog.text and not cpu_entries(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        mock.patch("numba.core.codegen.CPUCodeLibrary.serialize_using_object_code", None),
        mock.patch.object(compiler, "_WORD", "i32"),
    ],
    ids=["private method", "calling convention"],
)
def test_a_numba_that_has_changed_costs_only_time(tmp_path, caplog, change):
    with change:
        assert run_on_cpu() == (21, False)
    assert "not cached" in caplog.text and not cpu_entries(tmp_path)


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: data[:256] + bytes(256) + data[512:],
    "one bit": lambda data: data[:400] + bytes([data[400] ^ 1]) + data[401:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cpu_entry_is_replaced(tmp_path, damage, caplog):
    run_on_cpu()
    (entry,) = cpu_entries(tmp_path)
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert [run_on_cpu(), run_on_cpu()] == [(21, False), (21, True)]
    assert not caplog.messages


def test_another_kernels_entry_is_not_run(tmp_path):
    run_on_cpu(3)
    (entry,) = cpu_entries(tmp_path)
    run_on_cpu(5)
    (other,) = set(cpu_entries(tmp_path)) - {entry}
    other.replace(entry)
    assert [run_on_cpu(3), run_on_cpu(3)] == [(21, False), (21, True)]


def test_a_full_disk_costs_one_warning_and_leaves_no_part_of_a_file(tmp_path, monkeypatch, caplog):
    def fill_up(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert [run_on_cpu(3), run_on_cpu(5)] == [(21, False), (35, False)]
    (warning,) = caplog.messages
    assert str(tmp_path) in warning and "No space left" in warning
    assert not cpu_entries(tmp_path)


def test_a_read_only_package_caches_in_the_users_folder_or_nowhere(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("NUMBA_CACHE_DIR")
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    assert [run_on_cpu(), run_on_cpu()] == [(21, False), (21, True)]
    assert cpu_entries(tmp_path / "fp8q") and not caplog.messages
    monkeypatch.setattr("platformdirs.user_cache_path", mock.Mock(side_effect=RuntimeError))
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
