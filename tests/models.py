"""Small checkpoints for tests, written and read back by the safetensors library."""

import json
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 96,
    "tie_word_embeddings": False,
}


def noise(*shape, seed=0, dtype=torch.bfloat16):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.02).to(dtype)


def llama(layers=2, hidden=256, mlp=384, dtype=torch.bfloat16, seed=0):
    shapes = {"model.embed_tokens": (96, hidden), "model.norm": (hidden,), "lm_head": (96, hidden)}
    for layer in range(layers):
        inside = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (hidden // 2, hidden),
            "self_attn.v_proj": (hidden // 2, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "mlp.gate_proj": (mlp, hidden),
            "mlp.up_proj": (mlp, hidden),
            "mlp.down_proj": (hidden, mlp),
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in inside.items()}
    return {
        f"{name}.weight": noise(*shape, seed=1000 * seed + number, dtype=dtype)
        for number, (name, shape) in enumerate(shapes.items())
    }


def save(folder, tensors, config=CONFIG, shards=1, metadata=None):
    """Tensors are dealt out in turn, so that fused sets span shards. `config=None` writes none."""
    folder.mkdir(parents=True, exist_ok=True)
    files = (
        [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    weight_map = {name: files[number % shards] for number, name in enumerate(tensors)}
    for file in files:
        inside = {name: tensor.contiguous() for name, tensor in tensors.items() if weight_map[name] == file}
        save_file(inside, folder / file, {"format": "pt"} if metadata is None else metadata)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def stored(folder):
    """Every tensor in a folder, as it is on disk."""
    return {name: t for path in sorted(Path(folder).glob("*.safetensors")) for name, t in load_file(path).items()}


def contents(folder):
    """Every file's bytes, by relative name."""
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def raw(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def run(*arguments, **options):
    """The command line, in a process of its own."""
    command = [sys.executable, "-m", "fp8q", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
