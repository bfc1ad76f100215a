"""However the work is cut up, the bytes are the reference's."""

import math
import os
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8q
from fp8q._checkpoint.header import Tensor, lay_out
from fp8q._dtypes import BF16, F16, F32
from fp8q._executor import executor
from fp8q._kernels.config import KernelConfig
from fp8q._kernels.cpu.backend import CpuKernels
from fp8q._kernels.interface import Context
from fp8q._output import checksum
from fp8q._schemes import SCHEMES, find_scheme
from tests import reference
from tests.models import contents, llama, noise, raw, save, stored

DTYPES = {torch.bfloat16: BF16, torch.float16: F16, torch.float32: F32}
SIDES = st.integers(1, 300)


def expected(weight, scheme):
    """The codes and scales as `native` stores them, and the values that they stand for."""
    matrix = weight.T if scheme.transposed else weight
    held_as = DTYPES[weight.dtype] if scheme.narrow_scales else F32
    config = KernelConfig(scheme.codes, scheme.block, scheme.scales, False, held_as, DTYPES[weight.dtype].ceiling)
    amax = matrix.float().abs().max()
    context = Context(amax.item(), divisor=(reference.f32(2688) / amax).item() if scheme.has_global_scale else 1)
    codes, scales = reference.quantize(matrix, config, context)
    values = reference.dequantize(codes, scales, config, matrix.shape[1], context)
    scales = scales.to(weight.dtype) if scheme.narrow_scales else scales
    return codes, reference.swizzle(scales) if scheme.swizzled else scales, values.T if scheme.transposed else values


@pytest.mark.parametrize("name", SCHEMES)
@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    specs=st.lists(st.tuples(SIDES, SIDES, st.sampled_from(list(DTYPES))), min_size=1, max_size=4),
    copies=st.integers(1, 3),
    shards=st.integers(1, 6),
    buffer=st.integers(1, 300_000),
    piece=st.integers(1, 50_000),
    cores=st.integers(1, 5),
)
def test_any_shapes_shards_chunks_and_workers_give_the_references_bytes(
    name, specs, copies, shards, buffer, piece, cores
):
    specs = specs * copies  # like tensors share kernel calls
    tensors = {f"layers.{n}.fc.weight": noise(*shape, seed=n, dtype=dtype) for n, (*shape, dtype) in enumerate(specs)}
    size = 48 if name == "fp8-group" else None
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(checksum, "_PIECE_WEIGHTS", piece),
        mock.patch.multiple(executor, _MAX_BUFFER=buffer, _MIN_BUFFER=buffer // 2 + 1, usable_cores=lambda: cores),
    ):
        source = save(Path(scratch, "model"), tensors, None, min(shards, len(tensors)))
        result = fp8q.quantize(source, scheme=name, group_size=size, rules={"*": name}, fsync=False)
        on_disk, loaded = stored(result.output), fp8q.load(result.output, torch.float32)
        verified = fp8q.verify(result.output, min_sqnr=5)
    assert verified.ok
    for report in (*result.tensors, *verified.tensors):
        weight = tensors[report.name]
        codes, scales, values = expected(weight, find_scheme(name, size))
        assert raw(on_disk[f"{report.name}_codes"]) == raw(codes)
        assert raw(on_disk[f"{report.name}_scale"]) == raw(scales)
        assert torch.equal(loaded[report.name], values)
        assert (report.sqnr_db or math.inf) == pytest.approx(reference.sqnr_db(weight, values), abs=1e-3)
        assert report.max_abs_error == (weight.float() - values).abs().max().item()


@pytest.mark.parametrize("scheme", ["fp8-row", "fp8-tensor", "fp8-block", "mxfp8-swizzled", "int8-col-t", "nvfp4"])
def test_the_memory_limit_bounds_the_buffers_and_changes_no_byte(tmp_path, scheme):
    source = save(tmp_path / "model", {"model.layers.0.mlp.fc.weight": noise(4224, 2048), "big": noise(2**22)})
    fp8q.quantize(source, tmp_path / "roomy", scheme=scheme, fsync=False)
    fp8q.verify(tmp_path / "roomy")
    tracemalloc.start()
    fp8q.quantize(source, tmp_path / "tight", scheme=scheme, fsync=False, max_memory="4MB")
    assert fp8q.verify(tmp_path / "tight", max_memory="4MB").ok
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5.5e6
    assert contents(tmp_path / "tight") == contents(tmp_path / "roomy")


def test_a_tensor_past_two_billion_elements_in_little_memory(tmp_path):
    rows, columns = 65537, 32768
    shard = lay_out("x", [Tensor("layers.0.fc.weight", "BF16", (rows, columns))], {})
    last = noise(1, columns)
    with open(tmp_path / "x.safetensors", "wb") as file:
        file.write(shard.header)
        file.seek(shard.size - 2 * columns)
        file.write(raw(last))
    # ru_maxrss would include what the test process held when it forked.
    script = "import fp8q, sys; fp8q.quantize(sys.argv[1], fsync=False, device='cpu')"
    script += "; print(open('/proc/self/status').read())"
    status = subprocess.check_output([sys.executable, "-c", script, tmp_path / "x.safetensors"], text=True)
    output = tmp_path / "x-fp8-row/x.safetensors"
    with open(output, "rb") as file:
        file.seek(-columns, os.SEEK_END)
        assert file.read() == raw(expected(last, SCHEMES["fp8-row"])[0])
    output.unlink()
    assert int(status.split("VmHWM:")[1].split()[0]) < 700_000


@pytest.mark.parametrize("scheme", ["fp8-row", "int8-col-t"])
def test_short_reads_and_writes_are_completed(source, tmp_path, monkeypatch, scheme):
    fp8q.quantize(source, tmp_path / "whole", scheme=scheme)
    for name in ("preadv", "pwritev"):
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda fd, buffers, at, call=call: call(fd, [buffers[0][:1001]], at))
    fp8q.quantize(source, tmp_path / "short", scheme=scheme)
    assert contents(tmp_path / "short") == contents(tmp_path / "whole")


@pytest.mark.parametrize("scheme", ["fp8-row", "int8-col-t", "nvfp4"])
def test_small_tensors_share_their_reads_writes_and_kernel_calls(tmp_path, scheme):
    source = save(tmp_path / "model", llama(layers=30, hidden=128, mlp=128))
    with (
        mock.patch.object(os, "preadv", wraps=os.preadv) as reads,
        mock.patch.object(os, "pwritev", wraps=os.pwritev) as writes,
        mock.patch.object(CpuKernels, "quantize", autospec=True, side_effect=CpuKernels.quantize) as calls,
    ):
        assert len(fp8q.quantize(source, scheme=scheme, device="cpu").tensors) == 273
    most_reads = 4 + 2 * 30 * SCHEMES[scheme].needs_amax  # a first pass leaves out the norms between the linears
    most_writes = 16 + 2  # two of them try out the file system
    assert 0 < reads.call_count <= most_reads and 0 < writes.call_count <= most_writes
    assert 0 < calls.call_count <= 8


@pytest.mark.parametrize("scheme", ["fp8-row", "fp8-tensor"])
def test_a_nan_among_like_tensors_is_blamed_on_its_own(tmp_path, scheme):
    tensors = llama(layers=6, hidden=128, mlp=128)
    tensors["model.layers.3.mlp.up_proj.weight"][5, 7] = math.nan
    with pytest.raises(fp8q.CheckpointError, match=r"^model\.layers\.3\.mlp\.up_proj\.weight holds NaN"):
        fp8q.quantize(save(tmp_path / "model", tensors), scheme=scheme)


def test_each_further_tensor_takes_little_memory(tmp_path):
    def peak(count):
        tensors = {f"model.layers.{n}.mlp.fc.weight": noise(64, 64, seed=n) for n in range(count)}
        source = save(tmp_path / str(count), tensors)
        tracemalloc.start()
        fp8q.quantize(source, fsync=False, device="cpu", max_memory="1MB")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)  # compiles
    assert peak(2200) - peak(200) < 2000 * 2800
