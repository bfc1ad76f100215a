"""Random bf16 checkpoints with real models' shapes, written without torch."""

import json
import os
from math import prod
from pathlib import Path

import numpy as np

from fp8q._checkpoint.header import Tensor, lay_out

Shapes = dict[str, tuple[int, ...]]


def llama(layers: int, hidden: int = 4096, mlp: int = 14336, kv: int = 1024) -> Shapes:
    """By default Llama-3-8B's, with the vocabulary in proportion to the layers: half a gigabyte a layer."""
    table = (layers * hidden * 4008 // 4096, hidden)
    layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {f"self_attn.{n}_proj": (rows, hidden) for n, rows in zip("qkvo", (hidden, kv, kv, hidden), strict=True)}
    layer |= {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden), "mlp.down_proj": (hidden, mlp)}
    layers_ = {f"model.layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    return {"model.embed_tokens": table, **layers_, "model.norm": (hidden,), "lm_head": table}


def experts(count: int, shape: tuple[int, int]) -> Shapes:
    """`count` routed experts' matrices, 768 to a layer."""
    leaves = ("gate_proj", "up_proj", "down_proj")
    return {f"model.layers.{n // 768}.mlp.experts.{n % 768 // 3}.{leaves[n % 3]}": shape for n in range(count)}


def dense(count: int, shape: tuple[int, int]) -> Shapes:
    """`count` linears' matrices, seven to a layer as in Llama."""
    leaves = [*(f"self_attn.{n}_proj" for n in "qkvo"), "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    return {f"model.layers.{n // 7}.{leaves[n % 7]}": shape for n in range(count)}


def write(folder: Path, shapes: Shapes, shards: int = 4, sparse: bool = False) -> Path:
    folder.mkdir()
    noise = (np.random.default_rng(0).normal(0, 0.02, 2**23 + 9).astype(np.float32).view(np.uint32) >> 16).astype("<u2")
    total, seen = sum(map(prod, shapes.values())), 0
    groups: list[list[Tensor]] = [[] for _ in range(shards)]
    for name, shape in shapes.items():
        groups[seen * shards // total].append(Tensor(f"{name}.weight", "BF16", shape))
        seen += prod(shape)
    for number, tensors in enumerate(groups, 1):
        shard = lay_out(f"model-{number:05}-of-{shards:05}.safetensors", tensors, {"format": "pt"})
        with open(folder / shard.name, "wb") as file:
            file.write(shard.header)
            while not sparse and file.tell() < shard.size:
                file.write(noise)
            file.truncate(shard.size)
    weight_map = {tensor.name: tensor.file for tensors in groups for tensor in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config | {"num_attention_heads": 32, "num_key_value_heads": 8}))
    os.sync()
    return folder
