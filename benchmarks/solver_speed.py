"""Time the GPTQ solver on one layer of random weights, Cholesky factorizations included, and print a Markdown table."""

import argparse
import time
from typing import NamedTuple

import torch
from torch import Tensor

from fp8q._calibration.gptq import GlobalScale, round_with_feedback
from fp8q._dtypes import BF16, F32
from fp8q._kernels.config import KernelConfig
from fp8q._schemes import find_scheme

# The (matrices, outputs, inputs) of each fused set in a layer.
LAYERS = {
    "Llama-3-8B": [(1, 6144, 4096), (1, 4096, 4096), (1, 28672, 4096), (1, 4096, 14336)],
    "Qwen3-30B-A3B-experts": [(128, 1536, 2048), (128, 2048, 768)],
    "SmolLM2-135M": [(1, 960, 576), (1, 576, 576), (1, 3072, 576), (1, 576, 1536)],
}
SCHEMES = ["nvfp4", "mxfp4", "int4:128", "int4:64", "fp8-row", "fp8-block", "int8-row"]
TOKENS = 2048


class Problem(NamedTuple):
    weight: Tensor
    hessian: Tensor
    drift: Tensor


def make_problem(batch: int, rows: int, columns: int, device: str) -> Problem:
    inputs = torch.randn(batch, TOKENS, columns, device=device)
    inputs += inputs.roll(1, 2)  # so that the columns are correlated
    weight = (0.02 * torch.randn(batch, rows, columns, device=device)).bfloat16()
    return Problem(weight, inputs.mT @ inputs, torch.randn(batch, rows, columns, device=device))


def kernel_config(name: str) -> KernelConfig:
    name, _, group_size = name.partition(":")
    scheme = find_scheme(name, int(group_size) if group_size else None)
    config = KernelConfig(scheme.codes, scheme.block, scheme.scales, search_range=scheme.feedback_search_range)
    return config._replace(held_as=BF16 if scheme.scales == F32 else F32, ceiling=BF16.ceiling)


def seconds(problems: list[Problem], config: KernelConfig) -> float:
    start = time.perf_counter()
    for weight, hessian, drift in problems:
        rounded = round_with_feedback(weight, hessian, config, GlobalScale(divisor=2e4), drift)
    rounded.values[0, 0, 0].item()  # waits for the GPU
    return time.perf_counter() - start


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemes", nargs="*", default=SCHEMES, metavar="SCHEME[:GROUP_SIZE]")
    parser.add_argument("--layer", action="append", choices=LAYERS, help="default: all on a GPU, the last on a CPU")
    options = parser.parse_args()
    names = options.layer or (list(LAYERS) if device == "cuda" else ["SmolLM2-135M"])
    layers = [[make_problem(*shape, device) for shape in LAYERS[name]] for name in names]

    print(torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads")
    print("\n| seconds |", " | ".join(names), "|\n| --- |" + " ---: |" * len(names))
    for scheme in options.schemes:
        config = kernel_config(scheme)
        times = [min(seconds(problems, config) for _ in range(2)) for problems in layers]  # the first run compiles
        print(f"| `{scheme}` |", " | ".join(f"{each:.2f}" for each in times), "|", flush=True)


if __name__ == "__main__":
    main()
