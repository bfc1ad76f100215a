"""Time fp8q.ops on one GPU beside a device copy, torch.compile and vLLM, and print the tables in Markdown."""

import argparse
import importlib.util
import statistics
import sys
import timeit
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8q import compat, ops

SHAPES = [(4096, 4096), (14336, 4096), (8192, 28672)]
DECODE_SHAPES = [(1, 7168), (16, 7168), (128, 7168)]
VALUES = 2**29  # in the inputs of one replay: far more than the L2 cache holds
REPLAYS = 25
NEW_ROWS = range(129, 257)  # batch sizes that no other table uses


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
    scale_type: torch.dtype | None = None  # as a checkpoint holds them; only the dequantizer takes such scales

    def encode(self, x: Tensor) -> tuple[Tensor, ...]:
        """The dequantizer's arguments."""
        codes, scales, *rest = self.quantize(x)
        return codes, scales.to(self.scale_type or scales.dtype), *rest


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
    "NVFP4, linear scales, given global scale": Kernel(
        lambda x: ops.quantize_nvfp4(x, fixed_global_scale(), swizzled=False),
        partial(ops.dequantize_nvfp4, swizzled=False),
        bytes_each=2.5,
    ),
    "NVFP4, swizzled scales, given global scale": Kernel(
        lambda x: ops.quantize_nvfp4(x, fixed_global_scale()), ops.dequantize_nvfp4, bytes_each=2.5
    ),
    "NVFP4, swizzled scales, own global scale": Kernel(ops.quantize_nvfp4, ops.dequantize_nvfp4, bytes_each=2.5),
}
KERNELS |= {
    f"{name}, {label} scales": KERNELS[name]._replace(scale_type=scale_type)
    for name in ("FP8 1×128", "FP8 128×128", "FP8 rows")
    for label, scale_type in {"bf16": torch.bfloat16, "E8M0": torch.float8_e8m0fnu}.items()
}


def vllm_ops() -> dict[str, Callable[[Tensor], Any]]:
    """vLLM's own ops for the rows that it has, if it is installed."""
    if not importlib.util.find_spec("vllm"):
        return {}
    from vllm._custom_ops import scaled_fp8_quant
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    groups = partial(per_token_group_quant_fp8, group_size=128, use_ue8m0=False)
    return {
        "FP8 1×128": groups,
        "FP8 1×128, column-major scales": partial(groups, column_major_scales=True),
        "FP8 rows": partial(scaled_fp8_quant, use_per_token_if_dynamic=True),
        "FP8 per tensor": scaled_fp8_quant,
    }


def compat_calls(x: Tensor) -> dict[str, Callable[[], Any]]:
    """Each quantizer of `fp8q.compat` as a call on x, under the name of the row that it belongs with."""
    return {
        "FP8 1×128": partial(compat.act_quant, x),
        "FP8 1×128, column-major scales": partial(
            compat.fp8_per_token_group_quant_triton, x, 128, column_major_scales=True
        ),
        "FP8 rows": partial(compat.sgl_per_token_quant_fp8, x, *ops.quantize_rows(x)),
        "MXFP8, swizzled scales": partial(compat.mxfp8_quantize, x),
        "int8 columns, transposed": partial(compat.quantize_columnwise_and_transpose, x),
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


def host_seconds(functions: Sequence[Callable[[], Any]], calls: int = 200) -> list[float]:
    """The CPU's time for one eager call of each. They take turns, because the machine's speed drifts."""
    rounds: list[list[float]] = [[] for _ in functions]
    for _ in range(REPLAYS):
        for function, times in zip(functions, rounds, strict=True):
            torch.cuda.synchronize()
            times.append(timeit.timeit(function, number=calls))
    return [statistics.median(times) / calls for times in rounds]


def first_call_seconds(function: Callable[[Tensor], Any]) -> float:
    """The CPU's time for an eager call on a shape that it has not seen."""
    [(x,)] = make_inputs((NEW_ROWS.stop, DECODE_SHAPES[0][1]), 1)
    return statistics.median(timeit.timeit(partial(function, x[:rows]), number=1) for rows in NEW_ROWS)


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.1f}"


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_header(title: str, *cells: str) -> None:
    print(f"\n{title}\n")
    print_row("kernel", *cells)
    print_row("---", *["---:"] * len(cells))


def report_bandwidth(kernels: dict[str, Kernel], compiled: bool) -> None:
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
        coded = [[kernel.encode(x) for (x,) in calls] for calls in inputs]
        inverse = share(rates(partial(kernel.dequantize, dtype=torch.bfloat16), kernel.bytes_each, coded))
        if kernel.scale_type:
            print_row(name, *[""] * len(SHAPES), "", "", inverse)
            continue
        ours, rival = rates(kernel.quantize, kernel.bytes_each), ""
        if compiled and kernel.formula:
            torch.compiler.reset()
            rival = share(rates(torch.compile(kernel.formula, dynamic=False), kernel.bytes_each))
        print_row(name, *(f"{figure:.0f}" for figure in ours), share(ours), rival, inverse)


def report_latency(kernels: dict[str, Kernel]) -> None:
    inputs = [make_inputs(shape, 50) for shape in DECODE_SHAPES]
    print_header("Microseconds a call on the GPU", *(f"{rows}×{columns}" for rows, columns in DECODE_SHAPES))
    for name, kernel in kernels.items():
        print_row(name, *(microseconds(graph_seconds(kernel.quantize, calls)) for calls in inputs))


def report_eager(kernels: dict[str, Kernel]) -> None:
    [(x,)] = make_inputs(DECODE_SHAPES[1], 1)
    forms, rivals = compat_calls(x), vllm_ops()
    columns = ["dequantize", "quantize", "compat", *(["vLLM"] if rivals else [])]
    ratio = ["against vLLM"] if rivals else []
    print_header("Microseconds an eager call on the host", "new shape", *columns, *ratio)
    for name, kernel in kernels.items():
        calls: dict[str, Callable[[], Any]] = {
            "dequantize": partial(kernel.dequantize, *kernel.encode(x), dtype=torch.bfloat16),
            "quantize": partial(kernel.quantize, x),
        }
        if name in forms:
            calls["compat"] = forms[name]
        if name in rivals:
            calls["vLLM"] = partial(rivals[name], x)
        times = dict(zip(calls, host_seconds(list(calls.values())), strict=True))
        cells = [microseconds(times[column]) if column in times else "" for column in columns]
        if rivals:
            cells.append(f"{times['quantize'] / times['vLLM']:.2f}" if name in rivals else "")
        print_row(name, microseconds(first_call_seconds(kernel.quantize)), *cells)


def parse_arguments() -> tuple[dict[str, Kernel], bool]:
    """The rows to time, and whether to time torch.compile too."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="TEXT", help="time only the rows whose names contain one of these")
    parser.add_argument("--torch-compile", action="store_true", help="also time torch.compile, which is slow to start")
    options = parser.parse_args()
    texts = options.rows or [""]
    for text in texts:
        if not any(text.lower() in name.lower() for name in KERNELS):
            parser.error(f"No row's name contains {text!r}. The rows are: {'; '.join(KERNELS)}.")
    names = [name for name in KERNELS if any(text.lower() in name.lower() for text in texts)]
    return {name: KERNELS[name] for name in names}, options.torch_compile


def main() -> None:
    kernels, compiled = parse_arguments()
    if not torch.cuda.is_available():
        print("The kernel benchmark needs a CUDA GPU, and there is none.", file=sys.stderr)
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    report_bandwidth(kernels, compiled)
    quantizers = {name: kernel for name, kernel in kernels.items() if not kernel.scale_type}
    report_eager(quantizers)
    report_latency(quantizers)


if __name__ == "__main__":
    main()
