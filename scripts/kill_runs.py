"""Kill real runs at random moments, and check that nothing is lost. `python -m scripts.kill_runs [KILLS]`.

Each run is a fork of this process, so that the moments fall in fp8q's own work and not in Python's start-up.
"""

import logging
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import fp8q
from tests.models import contents, llama, save


def start(source: Path, output: Path, scheme: str) -> int:
    if pid := os.fork():
        return pid
    try:
        fp8q.quantize(source, output, scheme=scheme, overwrite=True, max_memory="6MB", device="cpu")
        os._exit(0)
    except BaseException as error:
        print(repr(error), flush=True)
        os._exit(1)


def main(scratch: Path, kills: int) -> None:
    logging.getLogger("fp8q").setLevel(logging.ERROR)
    source, output = save(scratch / "model", llama(3, 512, 2048), shards=3), scratch / "out"
    before, schemes = contents(source), ("fp8-row", "nvfp4", "int8-col-t")
    whole = {s: contents(fp8q.quantize(source, scratch / s, scheme=s, device="cpu").output) for s in schemes}
    generator, seen, old, seconds = random.Random(0), Counter(), {}, 0.2
    while seen.total() < kills:
        scheme = generator.choice([s for s in schemes if whole[s] != old])
        status = signal.SIGKILL
        while status:  # the same command, until a run gets through
            pid = start(source, output, scheme)
            time.sleep(generator.uniform(0, seconds))
            os.kill(pid, signal.SIGKILL)
            status = os.waitpid(pid, 0)[1]
            assert status in (0, signal.SIGKILL), "a run failed"
            seconds *= 1.03 if status else 0.9  # keeps the moments spread over a whole run
            states = {"absent": {}, "new": whole[scheme]} | ({"old": old} if old else {})
            (state,) = (name for name, files in states.items() if files == contents(output))
            seen[state] += bool(status)
        assert state == "new" and not list(scratch.glob(".*")) and contents(source) == before
        old = whole[scheme]
        if generator.random() < 0.3:
            old = {}
            shutil.rmtree(output)
    print(f"{seen.total()} kills, nothing lost. OUTPUT afterwards: {dict(seen)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 1000)
