"""Time whole fp8q processes against the I/O floor, and against llm-compressor if it is installed.

Each figure is the best wall time of the repeats, with that run's CPU time and peak resident memory. Compare figures of
one run. The device is `auto` unless a label names one.
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import random_model

import fp8q
from fp8q._schemes import SCHEMES

FP8Q = [sys.executable, "-m", "fp8q"]
FLOOR = [sys.executable, Path(__file__).with_name("io_floor.py")]
PEER_PRESETS = {"fp8-row": "FP8_DYNAMIC", "fp8-block": "FP8_BLOCK", "mxfp8": "MXFP8"}
PEER = """
import pathlib, sys, time
from llmcompressor import model_free_ptq

model, output, preset, device, seconds = sys.argv[1:]
start = time.perf_counter()
model_free_ptq(model, output, preset, ignore=["lm_head", "model.embed_tokens"], max_workers=4, device=device)
pathlib.Path(seconds).write_text(str(time.perf_counter() - start))
"""


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float

    def show(self, label: str, remark: str = "") -> None:
        figures = f"{self.seconds:7.2f} s{self.cpu_seconds:7.2f} s of CPU{self.gigabytes:7.2f} GB"
        print(f"{label:<52}{figures}{remark}", flush=True)


class Bench:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments, self.scratch, self.output = arguments, scratch, scratch / "output"
        self.devices = ["cpu", "cuda", "auto"] if shutil.which("nvidia-smi") else ["cpu"]
        hidden = arguments.hidden
        shapes = random_model.llama(arguments.layers, hidden, mlp=hidden * 7 // 2, kv=hidden // 4)
        self.model = random_model.write(scratch / "model", shapes)
        self.tiny = random_model.write(scratch / "tiny", random_model.llama(1, 256, 512, 128), shards=1)

    def time(self, label: str, command: list, before: Callable[[], None] | None = None, repeats: int = 0) -> None:
        min(self.run(command, before) for _ in range(repeats or self.arguments.repeats)).show(label)

    def compare(self, commands: dict[str, list], repeats: int) -> None:
        """Time each command against the first. They take turns, so that all see the same changes in the machine."""
        rounds = [[self.run(command) for command in commands.values()] for _ in range(repeats)]
        runs = dict(zip(commands, zip(*rounds, strict=True), strict=True))
        (label, baseline), *others = runs.items()
        min(baseline).show(label)
        for label, ours in others:
            best = min(ours).seconds / min(baseline).seconds
            ratios = [run.seconds / other.seconds for run, other in zip(ours, baseline, strict=True)]
            min(ours).show(label, f"{best:7.2f} times ({min(ratios):.2f} to {max(ratios):.2f} by round)")

    def run(self, command: list, before: Callable[[], None] | None = None) -> Run:
        (before or self.clear)()
        with tempfile.TemporaryFile() as log:
            start = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
            seconds = time.perf_counter() - start
            if status:
                log.seek(0)
                sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read()[-2000:].decode(errors='replace')}")
        return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6)

    def clear(self) -> None:
        shutil.rmtree(self.output, ignore_errors=True)
        os.sync()

    def evict(self) -> None:
        self.clear()
        for path in self.model.iterdir():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def quantize(self, *flags: str, model: Path | None = None) -> list:
        return [*FP8Q, "quantize", model or self.model, "-o", self.output, *flags]

    def first(self) -> None:
        """What the first run after installing pays for compiling, and what every run pays for starting."""
        with tempfile.TemporaryDirectory() as cache:
            empty = [
                "env",
                f"NUMBA_CACHE_DIR={cache}/numba",
                f"TRITON_CACHE_DIR={cache}/triton",
                f"XDG_CACHE_HOME={cache}",
            ]
            for device in self.devices[:2]:
                for run in ("first", "second"):
                    self.time(
                        f"tiny model, {device}, {run} run",
                        [*empty, *self.quantize("--device", device, model=self.tiny)],
                        repeats=1,
                    )
        self.time("--help", [*FP8Q, "--help"])

    def ratios(self) -> None:
        """On the CPU: a tiny model against importing numpy, a large one against the floor, and small tensors."""
        repeats, side = self.arguments.repeats, self.arguments.hidden
        on_cpu = partial(self.quantize, "--device", "cpu")
        unsynced = partial(on_cpu, "--no-fsync")
        tiny = on_cpu(model=self.tiny)
        self.run(tiny)  # compiles the kernel
        # Short runs vary more, so they get more repeats.
        self.compare({"importing numpy": [sys.executable, "-c", "import numpy"], "tiny model": tiny}, 3 * repeats)
        self.compare({"floor": [*FLOOR, self.model, self.output], "fp8-row": unsynced()}, repeats)
        count = 20_000 * side**2 // 4096**2
        cases = {
            f"20 tensors of {side}×{side}": random_model.experts(20, (side, side)),
            f"{count} tensors of 128×128, experts": random_model.experts(count, (128, 128)),
            f"{count} tensors of 128×128, dense": random_model.dense(count, (128, 128)),
        }
        models = {label: random_model.write(self.scratch / label, shapes) for label, shapes in cases.items()}
        self.compare({label: unsynced(model=model) for label, model in models.items()}, repeats)
        self.compare({f"{label}, synced": on_cpu(model=model) for label, model in models.items()}, repeats)
        for model in models.values():
            shutil.rmtree(model)

    def race(self) -> None:
        floor, repeats = [*FLOOR, self.model, self.output], self.arguments.repeats
        for scheme in self.arguments.schemes:
            unsynced = {
                device: partial(self.quantize, "-s", scheme, "--device", device, "--no-fsync")
                for device in self.devices
            }
            for command in unsynced.values():
                self.run(command(model=self.tiny))  # compiles the kernel
            self.compare({"floor": floor} | {f"{scheme}, {name}": each() for name, each in unsynced.items()}, repeats)
            self.time(f"{scheme}, verify", [*FP8Q, "verify", self.output], before=os.sync)
            self.compare({"floor, synced": [*floor, "sync"], f"{scheme}, synced": self.quantize("-s", scheme)}, repeats)

    def peer(self) -> None:
        python, device = self.arguments.peer_python, self.devices[:2][-1]
        # This import also brings its files into the page cache.
        if subprocess.run([python, "-c", "import llmcompressor"], capture_output=True).returncode:
            return print("llm-compressor: not run, since it is not installed")
        seconds = self.scratch / "seconds"
        for scheme in self.arguments.schemes:
            label, preset = f"llm-compressor, {scheme}, {device}", PEER_PRESETS[scheme]
            self.time(label, [python, "-c", PEER, self.model, self.output, preset, device, seconds], repeats=1)
            print(f"{label + ', without imports':<52}{float(seconds.read_text()):7.2f} s", flush=True)
        return None

    def schemes(self) -> None:
        for scheme in (name for name in SCHEMES if name not in self.arguments.schemes):
            self.time(scheme, self.quantize("-s", scheme, "--no-fsync"))

    def search(self) -> None:
        for scheme in ("fp8-row", "nvfp4"):
            self.time(f"{scheme}, search", self.quantize("-s", scheme, "--scales", "search", "--no-fsync"))

    def cold(self) -> None:
        self.time("cold cache: floor, synced", [*FLOOR, self.model, self.output, "sync"], self.evict, repeats=1)
        self.time("cold cache: fp8-row, synced", self.quantize(), self.evict, repeats=1)

    def scaling(self) -> None:
        """Ten times the bytes, ten times the tensors, and the same bytes in ever smaller tensors."""
        cases = {f"{n} layers": random_model.llama(n) for n in (2, 20)}
        for count, side in ((64, 4096), (4096, 512), (16384, 256), (20, 4096), (20000, 128), (2000, 128)):
            cases[f"{count} tensors of {side}×{side}"] = random_model.experts(count, (side, side))
        for label, shapes in cases.items():
            model = random_model.write(self.scratch / "scaled", shapes)
            self.time(label, self.quantize("--no-fsync", model=model))
            shutil.rmtree(model)
        huge = random_model.write(self.scratch / "huge", random_model.experts(100_000, (2048, 3328)), 163, sparse=True)
        self.time("dry run: 100,000 tensors in 163 shards", self.quantize("--dry-run", model=huge))


PARTS = ("first", "ratios", "race", "peer", "schemes", "search", "cold", "scaling")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32 if shutil.which("nvidia-smi") else 4, help="0.5 GB each")
    parser.add_argument("--hidden", type=int, default=4096, help="the hidden size; the other sides follow it")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--schemes", nargs="+", choices=PEER_PRESETS, default=["fp8-row"], help="for race and peer")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has llm-compressor")
    arguments = parser.parse_args()
    compileall.compile_dir(Path(fp8q.__file__).parent, quiet=2)  # as `pip install` does
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments, Path(scratch))
        for part in arguments.parts:
            print(f"\n{part}")
            getattr(bench, part)()


if __name__ == "__main__":
    main()
