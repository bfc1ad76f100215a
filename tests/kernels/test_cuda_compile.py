"""Compiling the GPU kernels, and refusing a GPU that cannot run them. None of it needs a GPU."""

import sys
from itertools import product

import pytest
import torch

from fp8q._dtypes import BF16, E4M3, E5M2, F16, F32, INT8
from fp8q._errors import DeviceError
from fp8q._kernels.config import KernelConfig
from fp8q._kernels.cuda import cache, gpu, plans
from fp8q._kernels.cuda.launch import Factors, Pages
from fp8q._kernels.cuda.tiling import Matrices
from fp8q._ops.options import fp4_config
from fp8q._schemes import FP8_BLOCK, FP8_GROUP, FP8_ROW, FP8_TENSOR, INT4_GROUP, MXFP4, MXFP8, NVFP4, SCHEMES, WHOLE

pytest.importorskip("triton")

from fp8q._kernels.cuda.compiler import compile_variant

MATRIX = Matrices(BF16, 4096, 4096)


def for_ops(scheme, matrices=MATRIX):
    return plans.quantize(matrices, KernelConfig(scheme.codes, scheme.block, scheme.scales), Factors(), pdl=True)


def for_checkpoints(scheme, matrices=MATRIX):
    config = KernelConfig(
        scheme.codes, scheme.block, scheme.scales, held_as=BF16, ceiling=BF16.ceiling, search_range=scheme.search_range
    )
    return plans.quantize(matrices, config, Factors(), measure=True)


LAUNCHES = {
    "groups": for_ops(FP8_GROUP),
    "mxfp8-swizzled": for_ops(MXFP8, MATRIX._replace(dtype=F16, swizzled=True)),
    "tensor": for_ops(FP8_TENSOR._replace(codes=E5M2), MATRIX._replace(dtype=F32)),
    "searched-blocks": for_checkpoints(FP8_BLOCK),
    "searched-nvfp4": for_checkpoints(NVFP4),
    "nvfp4-in-memory": plans.quantize(MATRIX, KernelConfig(NVFP4.codes, NVFP4.block, NVFP4.scales), None, pdl=True),
    "nvfp4": plans.quantize_fp4(MATRIX._replace(swizzled=True), fp4_config(NVFP4, torch.bfloat16), True, True),
    "searched-int4": for_checkpoints(INT4_GROUP),
    "columns": plans.columns(MATRIX, KernelConfig(INT8, (1, WHOLE)), 132, pdl=True)[0],
    "amax": plans.amax(BF16, 4096, pdl=True),
    "dequantize": plans.dequantize(MATRIX, KernelConfig(E4M3, MXFP8.block, MXFP8.scales)),
    "compare": plans.dequantize(MATRIX, KernelConfig(NVFP4.codes, NVFP4.block), measure=True),
    "feedback": plans.feedback(for_checkpoints(NVFP4).variant.spec.config, 16, 1, 4096, 4096, range(8)),
    "page-table": plans.page_table(1, Pages(1, 1), (32, 32, 64)),
}
# Other settings of the same programs, which one architecture is enough for.
ON_HOPPER = {
    "swizzle": plans.swizzle(130, 9, False),
    "mxfp4": plans.quantize_fp4(MATRIX, fp4_config(MXFP4, torch.bfloat16)),
    "dequantize-mxfp4": plans.dequantize(MATRIX, KernelConfig(MXFP4.codes, MXFP4.block, MXFP4.scales)),
    "dequantize-nvfp4": plans.dequantize(MATRIX, fp4_config(NVFP4, torch.bfloat16), divides=True, pdl=True),
    "dequantize-e8m0-blocks": plans.dequantize(MATRIX, KernelConfig(E4M3, FP8_BLOCK.block, MXFP8.scales)),
}


@pytest.mark.parametrize(("name", "arch"), [*product(LAUNCHES, [80, 89, 90, 100]), *product(ON_HOPPER, [90])])
def test_compiles_to_exact_arithmetic_and_wide_loads(name, arch):
    variant = (LAUNCHES | ON_HOPPER)[name].variant
    ptx = compile_variant(variant, arch).asm["ptx"]
    for inexact in (".ftz", ".approx", "div.full", "cvt.rn.satfinite.e4m3x2.f16"):
        assert inexact not in ptx
    assert (".v4.b32" in ptx) or not variant.aligned
    assert ("griddepcontrol.wait" in ptx) == (variant.spec.pdl and arch >= 90)


@pytest.mark.parametrize("scheme", [FP8_GROUP, FP8_ROW, FP8_BLOCK], ids=lambda scheme: scheme.name)
def test_the_passes_share_one_read_of_the_values(scheme):
    variant = for_ops(scheme).variant
    assert compile_variant(variant, 90).asm["ttgir"].count("tt.load") == 1


def test_the_solver_sums_each_row_within_a_thread():
    """In another layout the results are the same, but each column costs dozens of shuffles."""
    ptx = compile_variant(LAUNCHES["feedback"].variant, 90).asm["ptx"]
    assert ptx.count("shfl.sync") < 32


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=list(SCHEMES))
def test_a_model_needs_one_variant(scheme):
    shapes = [(rows, columns) for rows in (1, 7, 2048) for columns in (32, 576, 4096, 11008, 53248)]
    assert len({for_checkpoints(scheme, Matrices(BF16, *shape)).variant for shape in shapes}) == 1


def pretend_driver(monkeypatch, major):
    monkeypatch.setattr(gpu, "call", lambda *_: None)
    monkeypatch.setattr(gpu, "fetch", lambda name, *given: major if given[:1] == (gpu._MAJOR,) else 1)


def test_an_old_gpu_and_a_bad_index_are_explained(monkeypatch):
    pretend_driver(monkeypatch, major=7)
    with pytest.raises(DeviceError, match="cuda:0 is sm_71, and the kernels need sm_80"):
        gpu.Gpu(0)
    with pytest.raises(DeviceError, match="There is no GPU cuda:1"):
        gpu.Gpu(1)


def test_a_missing_triton_is_explained(monkeypatch):
    pretend_driver(monkeypatch, major=9)
    monkeypatch.setitem(sys.modules, "triton", None)
    cache.toolchain.cache_clear()
    with pytest.raises(DeviceError, match="need Triton"):
        gpu.Gpu(0)
