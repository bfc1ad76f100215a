"""The comfyui format, against a decoder that shares no code with fp8q."""

import json

import pytest
import torch

import fp8q
from tests.formats.tiny import quantize, sqnr
from tests.models import noise, save, stored

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
DENOISER = {
    "img_in.weight": (128, 64),
    "double_blocks.0.img_attn.qkv.weight": (160, 96),
    "double_blocks.0.img_attn.norm.query_norm.scale": (32,),
    "double_blocks.0.img_mlp.0.weight": (256, 128),
    "single_blocks.0.linear1.weight": (72, 100),
    "final_layer.linear.weight": (64, 128),
    "text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.q.weight": (128, 128),
}


@pytest.fixture
def denoiser(tmp_path):
    tensors = {name: noise(*shape, seed=seed) for seed, (name, shape) in enumerate(DENOISER.items())}
    return save(tmp_path / "model", tensors, config=None)


def unswizzled(scales, rows, columns):
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    return scales.flatten()[(r // 128 * -(-columns // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4]


def decode(tensors, module):
    kind = json.loads(bytes(tensors[f"{module}.comfy_quant"].tolist()))["format"]
    codes, scales = tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"]
    if kind == "nvfp4":
        codes = E2M1[torch.stack([codes >> 4, codes & 15], -1).flatten(1).long()]
        scales = unswizzled(scales.float(), len(codes), codes.shape[1] // 16) * tensors[f"{module}.weight_scale_2"]
        scales = scales.repeat_interleave(16, 1)
    elif kind == "mxfp8":
        scales = 2.0 ** (unswizzled(scales.float(), len(codes), codes.shape[1] // 32).repeat_interleave(32, 1) - 127)
    else:
        assert codes.dtype == {"float8_e4m3fn": torch.float8_e4m3fn, "int8_tensorwise": torch.int8}[kind]
    return codes.float() * scales


@pytest.mark.parametrize(("scheme", "count"), [("fp8-tensor", 3), ("int8-row", 3), ("mxfp8", 2), ("nvfp4", 2)])
def test_an_independent_decoder_agrees(denoiser, scheme, count):
    result = quantize(denoiser, scheme=scheme, format="comfyui")
    tensors, restored = stored(result.output), fp8q.load(result.output, dtype=torch.float32)
    names = [tensor.name for tensor in result.tensors if tensor.scheme]
    assert len(names) == count and result.engines == ["ComfyUI"]
    for name in names:
        assert torch.equal(decode(tensors, name.removesuffix(".weight")), restored[name])
        assert sqnr(stored(denoiser)[name], restored[name]) > 19
    assert fp8q.verify(result.output, device="cpu").problems == []


def test_rotated_weights_are_refused_by_name(tmp_path):
    marker = json.dumps({"format": "int8_tensorwise", "convrot": True}).encode()
    tensors = {
        "blocks.0.fc.weight": torch.ones(64, 64, dtype=torch.int8),
        "blocks.0.fc.weight_scale": torch.ones(64, 1),
        "blocks.0.fc.comfy_quant": torch.tensor(list(marker), dtype=torch.uint8),
    }
    with pytest.raises(fp8q.Error, match=r"rotated .* blocks\.0\.fc\.weight, which fp8q does not read"):
        fp8q.load(save(tmp_path, tensors, config=None))


def test_one_file_becomes_native_by_default(denoiser, tmp_path):
    result = fp8q.quantize(denoiser / "model.safetensors", tmp_path / "output", fsync=False, device="cpu")
    assert result.format == "native" and any("--format comfyui" in notice for notice in result.notices)


def test_a_pipeline_names_its_component_which_keeps_its_file_names(tmp_path):
    tensors = {"transformer_blocks.0.attn.to_out.0.weight": noise(128, 128), "x_embedder.weight": noise(128, 64)}
    component = save(tmp_path / "flux/transformer", tensors, {"_class_name": "FluxTransformer2DModel"})
    (component / "model.safetensors").rename(component / "diffusion_pytorch_model.safetensors")
    (tmp_path / "flux/model_index.json").write_text("{}")
    with pytest.raises(fp8q.Error, match=r"pipeline.*transformer"):
        quantize(tmp_path / "flux")
    result = fp8q.quantize(component, tmp_path / "output", fsync=False, device="cpu")
    assert {tensor.name: tensor.scheme for tensor in result.tensors} == dict(
        zip(tensors, ["fp8-row", None], strict=True)
    )
    assert (tmp_path / "output/diffusion_pytorch_model.safetensors").exists()
