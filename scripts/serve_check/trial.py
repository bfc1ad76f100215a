"""One case from start to end: quantize the source, run the output in the engine, and judge the logits."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from enum import Enum
from fnmatch import fnmatchcase
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
from packaging.specifiers import SpecifierSet
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fp8q._schemes import ALL_SCHEMES, NVFP4_W4A4
from scripts.serve_check import engines
from scripts.serve_check.cases import MAX_EVAL_MISS, MIN_DECODED_DB, MIN_DECODED_DB_W4A4, MIN_SOURCE_DB, Case
from scripts.serve_check.reference import Reference, kl_divergence, sqnr_db


class Verdict(Enum):
    PASSED = "passed"
    CAUGHT = "caught"  # a control whose logits were too far off, as they should be
    SKIPPED = "skipped"
    UNCLAIMED_WORKS = "works, though the plan does not say so"
    UNCLAIMED_FAILS = "does not work, as the plan says"
    FAILED = "FAILED"


@dataclass(frozen=True)
class Engine:
    name: str
    python: str  # the interpreter that it is installed for
    options: dict[str, Any]  # keyword arguments for its constructor
    timeout: float  # seconds, for each case

    def fits(self, case: Case) -> bool:
        """Whether the case is meant for the installed version."""
        if self.name != "vllm" or not case.vllm:
            return not case.renamed
        command = [self.python, "-c", "from importlib.metadata import version; print(version('vllm'))"]
        installed = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        return SpecifierSet(case.vllm).contains(installed, prereleases=True)


@dataclass
class Result:
    case: Case
    schemes: list[str] = field(default_factory=list)  # those that the checkpoint uses
    claimed: bool = True  # the plan names the engine
    skipped: str | None = None  # why the engine was not started
    error: str | None = None  # the last error in the log, if quantizing or the engine failed
    ran_on: str | None = None
    source_db: float | None = None
    decoded_db: float | None = None
    kl: float | None = None
    eval_kl: float | None = None  # the served KL of `fp8q eval`, on the same tokens and by the same definition
    unquantized_kl: float = 0.0  # the engine's own rounding error, which `eval` does not have

    @property
    def eval_miss(self) -> float | None:
        """How far `eval` is from the KL that quantizing adds in the engine, as a share of that."""
        if self.kl is None or self.eval_kl is None:
            return None
        added = self.kl - self.unquantized_kl
        return self.eval_kl / added - 1 if added > 0 else inf

    @property
    def close_enough(self) -> bool:
        if self.source_db is None or self.decoded_db is None:
            return False
        bits = min((ALL_SCHEMES[name].codes.bits for name in self.schemes), default=16)
        least_decoded = MIN_DECODED_DB_W4A4 if NVFP4_W4A4.name in self.schemes else MIN_DECODED_DB
        eval_agrees = self.eval_miss is None or abs(self.eval_miss) <= MAX_EVAL_MISS
        return self.source_db >= MIN_SOURCE_DB[bits] and self.decoded_db >= least_decoded and eval_agrees

    @property
    def verdict(self) -> Verdict:
        if self.skipped:
            return Verdict.SKIPPED
        if not self.claimed:
            return Verdict.UNCLAIMED_WORKS if self.close_enough else Verdict.UNCLAIMED_FAILS
        if self.error:
            return Verdict.FAILED  # a control too: only one that runs shows that the limits catch it
        if self.case.damaged:
            return Verdict.FAILED if self.close_enough else Verdict.CAUGHT
        return Verdict.PASSED if self.close_enough else Verdict.FAILED


class Trial:
    def __init__(self, case: Case, reference: Reference, scratch: Path, logs: Path) -> None:
        slug = re.sub(r"[^\w.]+", "-", case.name).strip("-")
        self.case, self.reference, self.result = case, reference, Result(case)
        self.folder, self.log = scratch / slug, logs / f"{slug}.log"
        self.checkpoint = self.folder / "checkpoint" if case.scheme else reference.source

    def run(self, engine: Engine, unclaimed: bool) -> None:
        """Quantize, then run the engine. Each is a process, so that trials can run side by side in threads."""
        self.folder.mkdir()
        self.log.write_text("")
        try:
            if not engine.fits(self.case):
                self.result.skipped = f"it is for vLLM {self.case.vllm}"
                return
            if self.case.scheme:
                self._quantize(engine)
            if self.case.scheme and self.case.scheme not in self.result.schemes:
                self.result.skipped = f"this model's shapes do not fit {self.case.scheme}"
            elif not (self.result.claimed or unclaimed):
                self.result.skipped = f"the plan does not name {engine.name}"
            else:
                self._serve(engine)
        except subprocess.CalledProcessError as error:
            self.result.error = last_error(self.log.read_text(errors="replace")) or f"exit status {error.returncode}"
        except subprocess.TimeoutExpired:
            self.result.error = f"no answer in {engine.timeout:g} s"

    def measure(self) -> Result:
        """Compare the engine's answer with the reference. Not for threads: loading a model changes torch's defaults."""
        result, expected = self.result, self.reference.logprobs
        if result.skipped or result.error:
            return result
        answer = np.load(self.folder / "answer.npz")
        actual = answer["logprobs"]
        decoded = self.reference.decoded_logprobs(self.checkpoint) if self.case.scheme else expected
        result.ran_on = str(answer["ran_on"])
        result.source_db = sqnr_db(expected, actual)
        result.decoded_db = sqnr_db(decoded, actual)
        result.kl = kl_divergence(expected, actual)
        if self.case.checks_eval:
            result.eval_kl = kl_divergence(expected, self.reference.served_logprobs(self.checkpoint))
        return result

    def _quantize(self, engine: Engine) -> None:
        case = self.case
        command = [sys.executable, "-m", "fp8q", "quantize", self.reference.source, "--output", self.checkpoint]
        command += ["--scheme", case.scheme, "--format", case.format, *case.flags, "--no-fsync", "--json"]
        with self.log.open("a") as log:
            plan = json.loads(subprocess.run(command, stdout=subprocess.PIPE, stderr=log, check=True).stdout)
        self.result.schemes = sorted({tensor["scheme"] for tensor in plan["tensors"] if tensor["scheme"]})
        self.result.claimed = engine.name in map(str.lower, plan["engines"])
        if case.damaged:
            multiply_tensors(self.checkpoint, case.damaged, case.damage)

    def _serve(self, engine: Engine) -> None:
        prompts, answer = self.folder / "prompts.npz", self.folder / "answer.npz"
        np.savez(prompts, prompts=self.reference.prompts, candidates=self.reference.candidates)
        options = json.dumps(self.case.engine_options.get(engine.name, {}) | engine.options)
        served = rename_experts(self.checkpoint, self.folder / "renamed") if self.case.renamed else self.checkpoint
        command = [engine.python, engines.__file__, engine.name, served, prompts, answer, options]
        with self.log.open("a") as log:
            subprocess.run(command, stdout=log, stderr=log, timeout=engine.timeout, check=True)


def multiply_tensors(checkpoint: Path, glob: str, factor: float) -> None:
    for shard in checkpoint.glob("*.safetensors"):
        with safe_open(shard, "pt") as opened:
            metadata = opened.metadata()
        tensors = load_file(shard)
        changed = {name: factor * each if fnmatchcase(name, glob) else each.clone() for name, each in tensors.items()}
        save_file(changed, shard, metadata)


def rename_experts(checkpoint: Path, copy: Path) -> Path:
    """Copy a checkpoint, giving its experts' projections Mixtral's names. The config needs no change."""
    old_names = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    projection = re.compile(rf"(\.experts\.\d+\.)({'|'.join(old_names)})")
    shutil.copytree(checkpoint, copy, ignore=shutil.ignore_patterns("*.safetensors", "*.index.json"))
    for shard in checkpoint.glob("*.safetensors"):
        tensors = load_file(shard)
        renamed = {projection.sub(lambda m: m[1] + old_names[m[2]], name): tensors[name] for name in tensors}
        save_file(renamed, copy / shard.name, {"format": "pt"})
    return copy


def last_error(log: str) -> str | None:
    errors = re.findall(r"^(?:[\w.]*(?:Error|Exception)\b|error:).*", log, re.MULTILINE)
    return errors[-1] if errors else None
