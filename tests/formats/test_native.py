import pytest
import torch

import fp8q
from fp8q._schemes import SCHEMES
from tests.formats.tiny import quantize, sqnr
from tests.models import CONFIG, noise, save, stored

UP, DOWN = "model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj"


def stacks(inputs_first):
    """Three experts of very different sizes, so that a scale shared between them would show."""
    sizes = torch.tensor([1, 2**-12, 2**10], dtype=torch.bfloat16)[:, None, None]
    tensors = {UP: noise(3, 272, 136) * sizes, DOWN: noise(3, 136, 136, seed=1) * sizes}
    return {name: stack.mT if inputs_first else stack for name, stack in tensors.items()}


@pytest.mark.parametrize("inputs_first", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_stacks_come_back_expert_by_expert(tmp_path, scheme, inputs_first):
    tensors = stacks(inputs_first)
    result = quantize(save(tmp_path / "model", tensors, CONFIG, shards=2), scheme=scheme, format="native")
    restored = fp8q.load(result.output)
    for name, stack in tensors.items():
        least = 17 if SCHEMES[scheme].codes.bits == 4 else 30
        assert all(least < sqnr(a, b) < 50 for a, b in zip(stack, restored[name], strict=True))
    assert fp8q.verify(result.output, device="cpu").problems == []
    fp8q.dequantize(result.output, tmp_path / "back", fsync=False, device="cpu")
    assert all(torch.equal(tensor, restored[name]) for name, tensor in stored(tmp_path / "back").items())


@pytest.mark.parametrize("inputs_first", [False, True])
def test_a_row_is_an_output_in_either_orientation(tmp_path, inputs_first):
    tensors = stacks(inputs_first)
    written = stored(quantize(save(tmp_path / "model", tensors), format="native").output)
    amaxes = tensors[DOWN].float().abs().amax(1 if inputs_first else 2)
    assert torch.equal(written[f"{DOWN}_scale"][..., 0], amaxes / 448)


@pytest.mark.parametrize(
    ("scheme", "codes", "scales"),
    [
        ("fp8-group", (130, 200), (130, 2)),
        ("mxfp8-swizzled", (130, 200), (256, 8)),
        ("int8-col-t", (200, 130), (200,)),
        ("mxfp4", (130, 100), (130, 7)),
    ],
)
def test_shapes_on_disk(tmp_path, scheme, codes, scales):
    source = save(tmp_path / "model", {"layers.0.fc.weight": noise(130, 200)}, config=None)
    shapes = {name: tensor.shape for name, tensor in stored(quantize(source, scheme=scheme).output).items()}
    assert shapes == {"layers.0.fc.weight_codes": codes, "layers.0.fc.weight_scale": scales}
