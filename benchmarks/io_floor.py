"""The least that any quantizer must do: read a model, and write 9/16 as many bytes. `io_floor.py IN OUT [sync]`."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHUNK, WRITTEN = 16 * 2**20, 9 * 2**20
THREADS = min(8, os.cpu_count() or 1)


def move(chunks: list[tuple[int, int, int]]) -> None:
    buffer = memoryview(bytearray(CHUNK))
    for number, source, target in chunks:
        size = os.preadv(source, [buffer], number * CHUNK)
        os.pwrite(target, buffer[: size * WRITTEN // CHUNK], number * WRITTEN)


def main(source: Path, output: Path, sync: bool) -> None:
    output.mkdir()
    chunks, targets = [], []
    for path in source.glob("*.safetensors"):
        targets.append(os.open(output / path.name, os.O_WRONLY | os.O_CREAT))
        descriptor = os.open(path, os.O_RDONLY)
        chunks += [(number, descriptor, targets[-1]) for number in range(path.stat().st_size // CHUNK + 1)]
    chunks.sort()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(move, [chunks[first::THREADS] for first in range(THREADS)]))
        list(pool.map(os.fsync, targets if sync else []))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:] == ["sync"])
