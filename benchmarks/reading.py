"""How fast fp8q reads other tools' layouts, beside block FP8, in CPU seconds.

Each checkpoint has one MLP of random weights, in the page cache. The figures are the least of several runs in one
process, so they leave out imports and compiling. The tests' own code writes the layouts:

    PYTHONPATH=. python benchmarks/reading.py
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import fp8q
from tests.formats import layouts
from tests.models import CONFIG, noise, save

BASELINE = "fp8-block"
GPT_OSS = CONFIG | {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}


def save_calibrated(folder: Path, weights: dict[str, torch.Tensor], layout: layouts.Layout) -> None:
    """Noise moves many codes off the nearest one, as GPTQ does, which gives `verify` more to look at."""
    moved = {name: weight + noise(*weight.shape, seed=9) / 10 for name, weight in weights.items()}
    layouts.save_as(folder, moved, layout)


WRITERS = {
    BASELINE: partial(layouts.save_as, layout=layouts.FP8_BLOCKS),
    **{name: partial(layouts.save_as, layout=layout) for name, layout in layouts.LAYOUTS.items()},
    "gptq-calibrated": partial(save_calibrated, layout=layouts.gptq()),
    "gptq-calibrated-desc_act": partial(save_calibrated, layout=layouts.gptq(desc_act=True)),
    "mistral": layouts.save_as_mistral,
    "older-comfyui": layouts.save_as_older_comfyui,
    "gpt-oss": partial(layouts.save_as_gpt_oss, config=GPT_OSS),
    "static-stacks": partial(layouts.save_as_static_stacks, config=CONFIG),
}


def commands(quantized: Path, source: Path, output: Path, device: str) -> dict[str, Callable[[], object]]:
    options = {"device": device, "fsync": False, "overwrite": True}

    def verify() -> None:
        assert fp8q.verify(quantized, source, device=device).problems == []

    return {
        "dequantize": lambda: fp8q.dequantize(quantized, output, **options),
        "load": lambda: fp8q.load(quantized),
        "verify": verify,
        "quantize": lambda: fp8q.quantize(quantized, output, scheme="mxfp8", format="native", **options),
    }


def cpu_seconds(command: Callable[[], object]) -> float:
    started = time.process_time()
    command()
    return time.process_time() - started


def compare(command: Callable[[], object], baseline: Callable[[], object], repeats: int) -> str:
    """The two take turns, so that a machine whose speed drifts treats them alike."""
    runs = [(cpu_seconds(command), cpu_seconds(baseline)) for _ in range(repeats)]
    seconds, baseline_seconds = map(min, zip(*runs, strict=True))
    return f"{seconds:.3f} ({baseline_seconds / seconds:.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layouts", nargs="*", default=list(WRITERS), help=f"any of: {', '.join(WRITERS)}")
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--mlp", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    logging.disable(logging.WARNING)  # the notices

    hidden, mlp, layer = args.hidden, args.mlp, "model.layers.0.mlp"
    shapes = {"gate_proj": (mlp, hidden), "up_proj": (mlp, hidden), "down_proj": (hidden, mlp)}
    linears = {f"{layer}.{name}.weight": noise(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    side = round((hidden * mlp / 2) ** 0.5 / 64) * 64  # as many weights in two experts, which gives gpt-oss's 2880
    shapes = {"gate_up_proj": (2, side, 2 * side), "down_proj": (2, side, side)}
    stacks = {f"{layer}.experts.{name}": noise(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    outputs_first = {name: stack.mT.contiguous() for name, stack in stacks.items()}
    models = {"gpt-oss": (stacks, GPT_OSS), "static-stacks": (outputs_first, CONFIG)}

    def prepare(name: str, folder: Path) -> dict[str, Callable[[], object]]:
        weights, config = models.get(name, (linears, CONFIG))
        WRITERS[name](folder / "quantized", weights)
        return commands(folder / "quantized", save(folder / "source", weights, config), folder / "output", args.device)

    print(f"CPU seconds for {3 * hidden * mlp / 1e6:.0f} million weights, and the speed as a share of {BASELINE}'s")
    print("| layout | dequantize | load | verify | quantize |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as kept:
        baseline = prepare(BASELINE, Path(kept))
        for name in args.layouts:
            with tempfile.TemporaryDirectory() as scratch:
                own = prepare(name, Path(scratch))
                cells = [compare(own[verb], baseline[verb], args.repeats) for verb in own]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
