"""Fuzz the parsers of files that come from strangers. `python -m scripts.fuzz_parsers TARGET [SECONDS]`.

A header must be read as the safetensors library reads it, or refused. An index, config or manifest goes through
whole commands, which must give a result or refuse the input.
"""

import json
import logging
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import fp8q
from tests.checkpoint.judge import read_alike
from tests.checkpoint.test_header import HEADER
from tests.models import llama, save

FILES = {"index": "model.safetensors.index.json", "config": "config.json", "manifest": "fp8q-manifest.json"}
VALUES = [
    None,
    True,
    0,
    -1,
    1,
    3,
    2**31,
    2**64,
    10**400,
    0.5,
    1e999,
    "",
    "\0",
    "\ud800",
    "..",
    "../x",
    "/x",
    "re:(",
    [],
    {},
    [[]],
]
TOKENS = [
    b"-0",
    b"1e3",
    b"null",
    b"\\u0000",
    b"\\ud800",
    b"\xff",
    b"\xef\xbb\xbf",
    b"NaN",
    b" ",
    b"\0",
    *map(str.encode, '{}[]",:0'),
]


def mutate_bytes(data: bytes, generator: random.Random) -> bytes:
    at, elsewhere = generator.randrange(len(data) + 1), generator.randrange(len(data) + 1)
    added = generator.choice([b"", generator.randbytes(1), generator.choice(TOKENS), data[elsewhere : elsewhere + 40]])
    return data[:at] + added + data[at + generator.choice([0, 1, 1, 2, 8, 40]) :]


def mutate_value(data: bytes, generator: random.Random) -> bytes:
    """Replace or drop one value, so that the text stays JSON and gets past the first check."""
    nodes: list[Any] = [document := json.loads(data)]
    places = []
    for node in nodes:
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            nodes += [node[key]] if isinstance(node[key], dict | list) else []
    (node, key), (other, other_key) = generator.choice(places), generator.choice(places)
    node[key] = json.loads(json.dumps(generator.choice([other[other_key], generator.choice(VALUES)])))
    if generator.random() < 0.15:
        del node[key]
    return json.dumps(document).encode()


def mutate(data: bytes, generator: random.Random) -> bytes:
    for _ in range(generator.randint(1, 3)):
        with suppress(ValueError, IndexError, TypeError):  # it is no longer JSON
            data = generator.choice([mutate_bytes, mutate_value, mutate_value])(data, generator)
    return data


def try_header(folder: Path, generator: random.Random) -> bool:
    header = mutate(HEADER.encode(), generator)
    data = len(header).to_bytes(8, "little") + header + bytes(range(16))
    (folder / "x.safetensors").write_bytes(mutate_bytes(data, generator) if generator.random() < 0.1 else data)
    return read_alike(folder / "x.safetensors")


def try_commands(folder: Path) -> bool:
    accepted = False
    for command in (fp8q.verify, fp8q.inspect, lambda path: fp8q.quantize(path, scheme="mxfp4", dry_run=True)):
        with suppress(fp8q.CheckpointError, fp8q.UsageError):  # any other Error is a bug here
            accepted |= bool(getattr(command(folder), "ok", False))
    return accepted


def main(scratch: Path, target: str, seconds: float) -> None:
    logging.getLogger("fp8q").setLevel(logging.ERROR)
    source = save(scratch / "model", llama(1, 128, 128), shards=2)
    output = Path(fp8q.quantize(source, rules={"*o_proj": "mxfp8"}, fsync=False).output)
    seed = (output / FILES[target]).read_bytes() if target in FILES else b""
    generator, counts, deadline = random.Random(0), Counter(), time.monotonic() + seconds
    while time.monotonic() < deadline:
        if target == "header":
            counts[try_header(scratch, generator)] += 1
            continue
        (output / FILES[target]).write_bytes(data := mutate(seed, generator))
        try:
            counts[try_commands(output)] += 1
        except Exception:
            print(data)
            raise
    print(
        f"{target}: {counts.total():,} inputs, {counts[True]:,} accepted, {counts[False]:,} refused, no other outcome"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), sys.argv[1], float(sys.argv[2]) if sys.argv[2:] else 180)
