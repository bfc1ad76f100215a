"""Fine-tunes, and releases in the layouts that other tools publish. A release's values are never used, so are zeros."""

import json
from pathlib import Path

import torch

import fp8q
from tests.models import CONFIG, llama, noise, raw, save, stored

FP8 = torch.float8_e4m3fn
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
DEEPSEEK = CONFIG | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "num_hidden_layers": 1}
ROUTER_BIAS = "model.layers.0.mlp.gate.e_score_correction_bias"

# fp8q's own outputs as releases: every scheme, and every way of packing one.
OWN = {
    "fp8-row": {},
    "fp8-block": {"scheme": "fp8-block"},
    "ue8m0": {"scheme": "fp8-block", "format": "fp8", "scales": "pow2"},
    "fp8-tensor": {"scheme": "fp8-tensor"},
    "mxfp8": {"scheme": "mxfp8"},
    "int8-row": {"scheme": "int8-row"},
    "mxfp4": {"scheme": "mxfp4"},
    "int4": {"scheme": "int4"},
    "nvfp4": {"scheme": "nvfp4"},
    "mixed": {"scheme": "nvfp4", "rules": ["*.down_proj=fp8-row"], "skip": ["*.o_proj"]},
    "comfyui-nvfp4": {"scheme": "nvfp4", "format": "comfyui"},
    "fp8-group": {"scheme": "fp8-group"},
    "mxfp8-swizzled": {"scheme": "mxfp8-swizzled"},
    "int8-col-t": {"scheme": "int8-col-t"},
}


def quantize(source, output, **options):
    return fp8q.quantize(source, output, fsync=False, device="cpu", **options)


def own_release(folder, name, **sizes):
    base = save(folder / "base", llama(1, **sizes))
    return Path(quantize(base, folder / "release", **OWN[name]).output)


def deepseek(seed=0):
    """One layer, in which 192 and 320 leave partial blocks along either side."""
    shapes = {
        "self_attn.q_a_proj": (128, 256),
        "self_attn.kv_a_proj_with_mqa": (192, 256),
        "self_attn.o_proj": (256, 320),
        "mlp.gate": (2, 256),
        **{f"mlp.experts.{e}.{name}_proj": (128, 256) for e in range(2) for name in ("gate", "up")},
        **{f"mlp.experts.{e}.down_proj": (256, 128) for e in range(2)},
    }
    tensors = {f"model.layers.0.{name}.weight": shape for name, shape in shapes.items()}
    tensors |= {"model.embed_tokens.weight": (96, 256), "lm_head.weight": (96, 256), ROUTER_BIAS: (2,)}
    return {name: noise(*shape, seed=100 * seed + number) for number, (name, shape) in enumerate(tensors.items())}


def publish(folder, tensors, declared, config, stored_as):
    """`stored_as` gives the tensors that stand for a linear's weight, by the ending that follows `.weight`."""
    released = {}
    for name, tensor in tensors.items():
        parts = stored_as(*tensor.shape) if "proj" in name else {"": tensor}
        released |= {name + ending: part for ending, part in parts.items()}
    return save(folder, released, config | {"quantization_config": declared}, shards=2)


def deepseek_release(folder, scale_dtype=torch.float32, **declared):
    def blocks(rows, columns):
        grid = -(-rows // 128), -(-columns // 128)
        return {"": torch.zeros(rows, columns, dtype=FP8), "_scale_inv": torch.zeros(grid, dtype=scale_dtype)}

    return publish(folder, deepseek() | {ROUTER_BIAS: torch.zeros(2)}, BLOCKS | declared, DEEPSEEK, blocks)


def headers(tensors):
    return {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}


def config_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def assert_same_layout(output, release):
    assert headers(stored(output)) == headers(stored(release))
    assert config_of(output).get("quantization_config") == config_of(release)["quantization_config"]
    assert fp8q.verify(output, device="cpu").problems == []


def assert_same_tensors(pairs, expected):
    tensors = dict(pairs := list(pairs))
    assert len(tensors) == len(pairs) and headers(tensors) == headers(expected)
    assert [name for name, tensor in tensors.items() if raw(tensor.cpu()) != raw(expected[name])] == []
