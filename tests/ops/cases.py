"""Each op beside its inverse and what the reference says that it gives."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from fp8q import ops
from fp8q._dtypes import E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0, INT8
from fp8q._kernels.config import KernelConfig
from fp8q._schemes import WHOLE
from tests import reference


def random(shape, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).exp()).to(dtype)


def as_bytes(tensor):
    return tensor.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert torch.equal(as_bytes(got), as_bytes(want))


class Case(NamedTuple):
    quantize: Callable
    dequantize: Callable
    config: KernelConfig
    eps: float = 0.0
    alignment: int = 1
    swizzled: bool = False
    transposed: bool = False

    def expected(self, x):
        """Codes, scales and dequantized values, for x of two or more dimensions."""
        x = x.cpu().mT if self.transposed else x.cpu()
        x = torch.nn.functional.pad(x, (0, -x.shape[-1] % self.alignment))
        whole, width = self.config.block == (WHOLE, WHOLE), x.shape[-1]
        matrices = x.reshape(1, -1, width) if whole else x.reshape(-1, *x.shape[-2:])
        parts = [reference.quantize(matrix, self.config, eps=self.eps) for matrix in matrices]
        values = torch.stack([reference.dequantize(*part, self.config, width) for part in parts]).view(x.shape)
        values = values.clamp(torch.finfo().min, torch.finfo().max).where(values.isfinite(), values)
        codes, scales = (torch.stack(each) for each in zip(*parts, strict=True))
        codes = codes.view(x.shape).view(getattr(torch, self.config.codes.torch_name))
        scales = scales.view(() if whole else (*x.shape[:-2], *scales.shape[1:]))
        if self.swizzled:
            scales = reference.swizzle(scales.flatten(0, -2))
        return (codes, scales[..., 0], values.mT) if self.transposed else (codes, scales, values)


def rows(number_type):
    quantize = partial(ops.quantize_rows, dtype=getattr(torch, number_type.torch_name))
    return Case(quantize, ops.dequantize_rows, KernelConfig(number_type, (1, WHOLE)))


def groups(size, number_type=E4M3, **options):
    quantize = partial(ops.quantize_groups, group_size=size, dtype=getattr(torch, number_type.torch_name), **options)
    config = KernelConfig(number_type, (1, size), pow2=options.get("pow2", False))
    return Case(quantize, partial(ops.dequantize_groups, group_size=size), config, options.get("eps", 0.0))


def blocks(block, pow2=False):
    quantize = partial(ops.quantize_blocks, block=block, pow2=pow2)
    return Case(quantize, partial(ops.dequantize_blocks, block=block), KernelConfig(E4M3, block, pow2=pow2))


def mxfp8(swizzled, alignment=32):
    quantize = partial(ops.quantize_mxfp8, swizzled=swizzled, alignment=alignment)
    dequantize = partial(ops.dequantize_mxfp8, swizzled=swizzled)
    return Case(quantize, dequantize, KernelConfig(E4M3, (1, 32), E8M0), alignment=alignment, swizzled=swizzled)


MAIN = {
    "rows": rows(E4M3),
    "groups-tma": groups(128, scale_layout="column_tma"),
    "blocks": blocks((128, 128)),
    "tensor": Case(ops.quantize_tensor, ops.dequantize_tensor, KernelConfig(E4M3, (WHOLE, WHOLE))),
    "mxfp8-swizzled": mxfp8(swizzled=True),
    "columns": Case(
        ops.quantize_columns_transposed,
        ops.dequantize_columns_transposed,
        KernelConfig(INT8, (1, WHOLE)),
        transposed=True,
    ),
}
CASES = MAIN | {
    "rows-fnuz": rows(E4M3FNUZ),
    "rows-e5m2": rows(E5M2),
    "rows-int8": rows(INT8),
    "groups": groups(128),
    "groups-pow2-eps": groups(128, pow2=True, eps=9.0),
    "groups-7-column": groups(7, E5M2FNUZ, scale_layout="column"),
    "blocks-24x48-pow2": blocks((24, 48), pow2=True),
    "mxfp8-padded": mxfp8(swizzled=False, alignment=128),
}
