"""Time fp8q.ops on one GPU beside a device copy and torch.compile, and print the tables in Markdown."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8q import ops

SHAPES = [(4096, 4096), (14336, 4096), (8192, 28672)]
DECODE_SHAPES = [(1, 7168), (16, 7168), (128, 7168)]
VALUES = 2**29  # in the inputs of one replay: far more than the L2 cache holds
REPLAYS = 25


def in_torch(x: Tensor, block_rows: int | None, block_cols: int | None, pow2: bool = False) -> tuple[Tensor, Tensor]:
    """FP8 quantization as one would write it for torch.compile. None is a whole side."""
    blocks = x.unflatten(1, (-1, block_cols or x.shape[1])).unflatten(0, (-1, block_rows or x.shape[0])).float()
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-30) / 448
    if pow2:
        scales = torch.exp2(torch.ceil(torch.log2(scales)))
    return (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn).reshape(x.shape), scales


def columns_in_torch(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(0).float() / 127
    return (x / scales).round().to(torch.int8).T.contiguous(), scales


class Kernel(NamedTuple):
    quantize: Callable[[Tensor], Any]
    dequantize: Callable[..., Tensor]
    formula: Callable[[Tensor], Any] | None = None
    bytes_each: float = 3  # read and written for an element, leaving out the scales


@cache
def fixed_global_scale() -> Tensor:
    """About what the inputs' amax would give. The first call comes before any graph is captured."""
    return torch.tensor(2e4, device="cuda")


KERNELS = {
    "FP8 1×128": Kernel(ops.quantize_groups, ops.dequantize_groups, lambda x: in_torch(x, 1, 128)),
    "FP8 1×128, column-major scales": Kernel(
        partial(ops.quantize_groups, scale_layout="column"), ops.dequantize_groups
    ),
    "FP8 128×128": Kernel(ops.quantize_blocks, ops.dequantize_blocks, lambda x: in_torch(x, 128, 128)),
    "FP8 rows": Kernel(ops.quantize_rows, ops.dequantize_rows, lambda x: in_torch(x, 1, None)),
    "MXFP8, linear scales": Kernel(
        partial(ops.quantize_mxfp8, swizzled=False),
        partial(ops.dequantize_mxfp8, swizzled=False),
        lambda x: in_torch(x, 1, 32, pow2=True),
    ),
    "MXFP8, swizzled scales": Kernel(ops.quantize_mxfp8, ops.dequantize_mxfp8),
    "int8 columns, transposed": Kernel(
        ops.quantize_columns_transposed, ops.dequantize_columns_transposed, columns_in_torch
    ),
    "FP8 per tensor": Kernel(ops.quantize_tensor, ops.dequantize_tensor, lambda x: in_torch(x, None, None)),
    "MXFP4": Kernel(ops.quantize_mxfp4, ops.dequantize_mxfp4, bytes_each=2.5),
    "NVFP4, linear scales": Kernel(
        partial(ops.quantize_nvfp4, swizzled=False), partial(ops.dequantize_nvfp4, swizzled=False), bytes_each=2.5
    ),
    "NVFP4, swizzled scales": Kernel(ops.quantize_nvfp4, ops.dequantize_nvfp4, bytes_each=2.5),
    "NVFP4, swizzled scales, given global scale": Kernel(
        lambda x: ops.quantize_nvfp4(x, fixed_global_scale()), ops.dequantize_nvfp4, bytes_each=2.5
    ),
}


def make_inputs(shape: tuple[int, int], count: int) -> list[tuple[Tensor]]:
    return [(0.02 * torch.randn(shape, dtype=torch.bfloat16, device="cuda"),) for _ in range(count)]


def graph_seconds(function: Callable[..., Any], calls: Sequence[tuple[Tensor, ...]]) -> float:
    """The GPU's time for one call: the median over replays of a graph that makes all of them."""
    function(*calls[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [function(*arguments) for arguments in calls]  # kept, so that each call writes its own memory
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / 1e3 / len(results)


def host_seconds(function: Callable[[Tensor], Any], x: Tensor, calls: int = 200) -> float:
    """The CPU's time for one eager call."""
    rounds = []
    for _ in range(REPLAYS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function(x)
        rounds.append(time.perf_counter() - start)
    return statistics.median(rounds) / calls


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_header(title: str, *cells: str) -> None:
    print(f"\n{title}\n")
    print_row("kernel", *cells)
    print_row("---", *["---:"] * len(cells))


def report_bandwidth(kernels: dict[str, Kernel]) -> None:
    inputs = [make_inputs(shape, VALUES // (shape[0] * shape[1])) for shape in SHAPES]

    def rates(function: Callable[..., Any], bytes_each: float, sets: Sequence[Any] = inputs) -> list[float]:
        seconds = (graph_seconds(function, calls) for calls in sets)
        return [bytes_each * rows * columns / each / 1e9 for (rows, columns), each in zip(SHAPES, seconds, strict=True)]

    copy = rates(torch.clone, bytes_each=4)

    def share(figures: list[float]) -> str:
        return f"{statistics.mean(figure / most for figure, most in zip(figures, copy, strict=True)):.2f}"

    shapes = (f"{rows}×{columns}" for rows, columns in SHAPES)
    print_header("GB/s, and shares of the copy's rate", *shapes, "share", "torch.compile", "dequantize")
    print_row("copy", *(f"{figure:.0f}" for figure in copy), share(copy), "", "")
    for name, kernel in kernels.items():
        torch.compiler.reset()
        ours = rates(kernel.quantize, kernel.bytes_each)
        formula = torch.compile(kernel.formula, dynamic=False) if kernel.formula else None
        compiled = share(rates(formula, kernel.bytes_each)) if formula else ""
        coded = [[kernel.quantize(x) for (x,) in calls] for calls in inputs]
        inverse = rates(partial(kernel.dequantize, dtype=torch.bfloat16), kernel.bytes_each, coded)
        print_row(name, *(f"{figure:.0f}" for figure in ours), share(ours), compiled, share(inverse))


def report_latency(kernels: dict[str, Kernel]) -> None:
    inputs = [make_inputs(shape, 50) for shape in DECODE_SHAPES]
    print_header("Microseconds a call", *(f"{rows}×{columns}" for rows, columns in DECODE_SHAPES), "eager, on the host")
    for name, kernel in kernels.items():
        times = [graph_seconds(kernel.quantize, calls) for calls in inputs]
        times.append(host_seconds(kernel.quantize, *inputs[1][0]))
        print_row(name, *(f"{seconds * 1e6:.1f}" for seconds in times))


def chosen_kernels() -> dict[str, Kernel]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="TEXT", help="time only the rows whose names contain one of these")
    texts = parser.parse_args().rows or [""]
    for text in texts:
        if not any(text.lower() in name.lower() for name in KERNELS):
            parser.error(f"No row's name contains {text!r}. The rows are: {'; '.join(KERNELS)}.")
    return {name: kernel for name, kernel in KERNELS.items() if any(text.lower() in name.lower() for text in texts)}


def main() -> None:
    kernels = chosen_kernels()
    if not torch.cuda.is_available():
        print("The kernel benchmark needs a CUDA GPU, and there is none.", file=sys.stderr)
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    report_bandwidth(kernels)
    report_latency(kernels)


if __name__ == "__main__":
    main()
