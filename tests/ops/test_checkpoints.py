"""The dequantizers on the tensors of a written checkpoint, against what `fp8q.load` gives."""

from functools import cache, partial

import pytest
import torch

import fp8q
from fp8q import ops
from tests.models import llama, save, stored
from tests.ops.cases import assert_same

WEIGHT = "model.layers.0.mlp.down_proj.weight"
BF16, E8M0 = torch.bfloat16, torch.float8_e8m0fnu
linear_mxfp8 = partial(ops.dequantize_mxfp8, swizzled=False)


def modelopt_blocks(codes, scales, dtype):
    return ops.dequantize_blocks(codes, scales[:, 0, :, 0], dtype=dtype)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """For a scheme and a format: the output's tensors, and the weight as it loads."""
    folder = tmp_path_factory.mktemp("checkpoints")
    model = save(folder / "model", llama(layers=1, hidden=256, mlp=128))

    @cache
    def write(scheme, format):
        output = folder / f"{scheme}-{format}"
        fp8q.quantize(model, output, scheme=scheme, format=format, device="cpu")
        return stored(output), fp8q.load(output)[WEIGHT]

    return write


@pytest.mark.parametrize(
    ("scheme", "format", "dequantize", "suffixes", "held_as"),
    [
        ("fp8-row", "compressed-tensors", ops.dequantize_rows, ["", "_scale"], BF16),
        ("fp8-block", "compressed-tensors", ops.dequantize_blocks, ["", "_scale"], BF16),
        ("fp8-block", "modelopt", modelopt_blocks, ["", "_scale"], torch.float32),
        ("fp8-tensor", "compressed-tensors", ops.dequantize_tensor, ["", "_scale"], BF16),
        ("mxfp8", "compressed-tensors", linear_mxfp8, ["", "_scale"], E8M0),
        ("mxfp8", "fp8", partial(ops.dequantize_groups, group_size=32), ["", "_scale_inv"], E8M0),
        ("mxfp8-swizzled", "native", ops.dequantize_mxfp8, ["_codes", "_scale"], E8M0),
        ("mxfp4", "compressed-tensors", ops.dequantize_mxfp4, ["_packed", "_scale"], E8M0),
    ],
)
def test_scales_as_the_file_and_as_a_loader_hold_them(device, written, scheme, format, dequantize, suffixes, held_as):
    tensors, loaded = written(scheme, format)
    codes, in_file = (tensors[WEIGHT + suffix].to(device) for suffix in suffixes)
    in_loader = in_file.view(E8M0) if held_as == E8M0 else in_file.to(held_as)
    for scales in (in_file, in_loader):
        assert_same([dequantize(codes, scales, dtype=BF16)], [loaded])
