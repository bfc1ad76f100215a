"""Time `fp8q.quantize_tensors` on a random model with Llama-3-8B's shapes, beside a copy of the same weights."""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import random_model
import torch

import fp8q
from fp8q._checkpoint.checkpoint import open_folder, read_checkpoint
from fp8q._checkpoint.header import Shard, Tensor, lay_out
from fp8q._formats.reading import read_model
from fp8q._planning.choices import parse_choices
from fp8q._planning.quantization import plan_quantization

CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
PASSES = 15


def write_headers(folder: Path, shards: list[Shard], documents: dict[str, bytes]) -> Path:
    """A checkpoint whose data is a hole in a sparse file, since only its headers are read."""
    folder.mkdir()
    for shard in shards:
        (folder / shard.name).write_bytes(shard.header)
        os.truncate(folder / shard.name, shard.size)
    for name, content in documents.items():
        (folder / name).write_bytes(content)
    return folder


def make_release(folder: Path, source: Path, scheme: str) -> Path:
    options = {"scheme": scheme, "format": "fp8" if scheme == "fp8-block" else "auto"}
    plan = plan_quantization(read_model(read_checkpoint(open_folder(source))), parse_choices(options))
    return write_headers(folder, plan.shards, plan.documents)


def milliseconds(work: Callable[[], object]) -> tuple[float, float]:
    """Until the call returns, and until the device has finished. The results are kept, as an engine would."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    results = work()
    returned = time.perf_counter()
    wait()
    finished = time.perf_counter()
    del results
    return 1000 * (returned - start), 1000 * (finished - start)


def print_row(label: str, work: Callable[[], object]) -> None:
    first = milliseconds(work)[1]
    on_host, whole = zip(*(milliseconds(work) for _ in range(PASSES)), strict=True)
    figures = first, whole[0], statistics.median(whole), statistics.median(on_host)
    print(f"| {label} |", " | ".join(f"{figure:.1f}" for figure in figures), "|", flush=True)
    torch.cuda.empty_cache()


def quantized(weights: dict[str, torch.Tensor], release: Path) -> list[tuple[str, torch.Tensor]]:
    return list(fp8q.quantize_tensors(weights.items(), like=release))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemes", nargs="*", default=["fp8-block"], metavar="SCHEME")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--hidden", type=int, default=4096)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    modules = random_model.llama(options.layers, options.hidden, options.hidden * 7 // 2, options.hidden // 4)
    shapes = {f"{module}.weight": shape for module, shape in modules.items()}
    empty = partial(torch.empty, dtype=torch.bfloat16, device=device)
    weights = {name: empty(shape).normal_(std=0.02) for name, shape in shapes.items()}
    linears = [tensor for name, tensor in weights.items() if "_proj" in name]

    size = sum(tensor.nbytes for tensor in linears) / 1e9
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, {size:.1f} GB in {len(linears)} linears\n")
    print("| milliseconds | first pass | second pass | median | median on the host |\n| --- |" + " ---: |" * 4)
    print_row("copy of the linears", lambda: [tensor.clone() for tensor in linears])
    with tempfile.TemporaryDirectory(prefix="fp8q-") as scratch:
        shard = lay_out("model.safetensors", [Tensor(name, "BF16", shape) for name, shape in shapes.items()], {})
        source = write_headers(Path(scratch, "source"), [shard], {"config.json": json.dumps(CONFIG).encode()})
        for scheme in dict.fromkeys(options.schemes):
            release = make_release(Path(scratch, scheme), source, scheme)
            print_row(f"`{scheme}`", partial(quantized, weights, release))


if __name__ == "__main__":
    main()
