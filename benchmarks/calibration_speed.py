"""Seconds a layer and host memory of `quantize --calibrate`, beside llm-compressor's GPTQ if that is installed.

The models are random, with the shapes of Llama-3-8B or Qwen3-30B-A3B, and the text is 128 windows of 2,048 random
tokens. Each tool runs at two depths, and the time of a layer is the difference over the layers between. So start-up is
left out, and fp8q's reading and writing of the layer are counted. llm-compressor is given its model in memory.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import random_model
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 4096
COMMON = {"vocab_size": VOCABULARY, "dtype": "bfloat16", "max_position_embeddings": 8192, "tie_word_embeddings": False}
LLAMA = COMMON | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
MODELS: dict[str, dict[str, Any]] = {
    "llama-8b": LLAMA | {
        "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": COMMON | {
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "hidden_size": 2048, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "norm_topk_prob": True,
    },
    "tiny": LLAMA | {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1},
}  # fmt: skip

# The most accurate of its recipes that were tried on nvfp4. It prints the seconds that calibrating took.
PEER = """
import sys, time, torch, transformers
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from torch.utils.data import DataLoader

folder, windows, length = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="w0")
tokens = torch.randint(model.config.vocab_size, (windows, length))
text = DataLoader([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in tokens], batch_size=8)
scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
scheme.weights = scheme.weights.model_copy(update={"observer": "nvfp4_expanded_imatrix"})
recipe = GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head", "re:.*mlp.gate$"])
start = time.perf_counter()
oneshot(model=model, processor=tokenizer, dataset=text, recipe=recipe)
print(time.perf_counter() - start)
"""


def shapes_of(config: dict[str, Any], layers: int) -> random_model.Shapes:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head = config.get("head_dim", hidden // heads)
    keys = (config["num_key_value_heads"] * head, hidden)
    attention = {"q_proj": (heads * head, hidden), "k_proj": keys, "v_proj": keys, "o_proj": (hidden, heads * head)}
    layer: random_model.Shapes = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {f"self_attn.{name}": shape for name, shape in attention.items()}
    mlps, width = ["mlp"], config.get("moe_intermediate_size") or config["intermediate_size"]
    if experts := config.get("num_experts"):
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,), "mlp.gate": (experts, hidden)}
        mlps = [f"mlp.experts.{number}" for number in range(experts)]
    projections = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    layer |= {f"{mlp}.{name}": shape for mlp in mlps for name, shape in projections.items()}
    inner = {f"model.layers.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    table = (VOCABULARY, hidden)
    return {"model.embed_tokens": table, **inner, "model.norm": (hidden,), "lm_head": table}


def write_model(folder: Path, config: dict[str, Any], layers: int) -> Path:
    random_model.write(folder, shapes_of(config, layers), shards=min(layers, 4))
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder


def run(command: list[Any]) -> tuple[str, float]:
    """What the command printed, and its peak resident memory in GB."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        _, status, usage = os.wait4(subprocess.Popen(list(map(str, command)), stdout=output, stderr=log).pid, 0)
        output.seek(0)
        log.seek(0)
        if status:
            sys.exit(log.read()[-3000:])
        return output.read(), usage.ru_maxrss / 1e6


def time_fp8q(model: Path, text: Path, arguments: argparse.Namespace) -> tuple[float, float]:
    command = [sys.executable, "-m", "fp8q", "quantize", model, "-s", "nvfp4", "--text", text, "--json", "--no-fsync"]
    command += ["--max-tokens", arguments.windows * arguments.length, "--sequence-length", arguments.length]
    printed, memory = run([*command, "-o", text.with_name("output"), "--overwrite"])
    return json.loads(printed)["seconds"], memory


def time_peer(model: Path, text: Path, arguments: argparse.Namespace) -> tuple[float, float]:
    printed, memory = run([sys.executable, "-c", PEER, model, arguments.windows, arguments.length])
    return float(printed.split()[-1]), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="llama-8b", choices=MODELS)
    parser.add_argument("--layers", type=int, nargs=2, default=(8, 32), help="fp8q's two depths")
    parser.add_argument("--peer-layers", type=int, nargs="*", default=(1, 3), help="the peer's; give none to skip it")
    parser.add_argument("--windows", type=int, default=128)
    parser.add_argument("--length", type=int, default=2048)
    arguments = parser.parse_args()
    # fp8q compiles its kernels in a first run, which is not counted.
    tools = [("fp8q", time_fp8q, [1, *arguments.layers])]
    if arguments.peer_layers and find_spec("llmcompressor"):
        tools.append(("llm-compressor", time_peer, arguments.peer_layers))
    else:
        print("llm-compressor: not run")
    with tempfile.TemporaryDirectory() as scratch:
        words = np.random.default_rng(0).integers(VOCABULARY, size=arguments.windows * arguments.length + 1)
        (text := Path(scratch, "text.txt")).write_text(" ".join(f"w{word}" for word in words))
        for tool, measure, depths in tools:
            seconds = []
            for layers in depths:
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    model = write_model(Path(folder, "model"), MODELS[arguments.model], layers)
                    taken, memory = measure(model, text, arguments)
                seconds.append(taken)
                print(f"{tool:<16}{layers:3} layers {taken:8.1f} s {memory:6.1f} GB on the host", flush=True)
            if len(depths) > 1:
                print(f"{tool:<16}{(seconds[-1] - seconds[-2]) / (depths[-1] - depths[-2]):.2f} s a layer", flush=True)


if __name__ == "__main__":
    main()
