"""Carrying out a plan: filling its staged files, all of them or only some."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial

from fp8q._checkpoint.checksum import PIECE_BYTES, checksum
from fp8q._checkpoint.header import Tensor
from fp8q._checkpoint.importance import Importance
from fp8q._checkpoint.manifest import Extent
from fp8q._checkpoint.staging import Parts
from fp8q._checkpoint.weights import Quantized, stored_tensors
from fp8q._engine.batches import Batch
from fp8q._engine.coded import shared_context
from fp8q._engine.engine import FILES_AT_ONCE, Engine, waves
from fp8q._engine.job import Done, Job, Outcome, outcomes
from fp8q._engine.jobs import coded_jobs, peak_jobs, plain_jobs
from fp8q._engine.journal import Journal
from fp8q._engine.work import Quantizing, quantize
from fp8q._engine.writeback import Writeback
from fp8q._kernels.interface import Context
from fp8q._planning.plan import Plan, Step
from fp8q._planning.sets import fused_name


@dataclass
class Written:
    weights: dict[str, Outcome] = field(default_factory=dict)
    files: dict[str, Extent] = field(default_factory=dict)  # shards' headers, and other files
    resumed: int = 0  # the source's bytes that an earlier run had done
    devices: Counter[str] = field(default_factory=Counter)  # bytes computed on each
    notices: list[str] = field(default_factory=list)

    def add(self, other: "Written") -> None:
        self.weights |= other.weights
        self.files |= other.files
        self.resumed += other.resumed
        self.devices += other.devices
        self.notices += [notice for notice in other.notices if notice not in self.notices]


def constant_extent(name: str, file: str, offset: int, content: bytes) -> Extent:
    return Extent(name, file, offset, len(content), PIECE_BYTES, 1, checksum(content))


class Writer:
    """It holds no open file or thread between calls, so it can be sent to another machine."""

    def __init__(self, plan: Plan, parts: Parts, importance: Importance | None = None) -> None:
        self.plan, self.parts, self.importance = plan, parts, importance
        self._origin, self._sizes = plan.source.folder, plan.sizes
        self._headers = {shard.name: shard.header for shard in plan.shards}
        self._steps: dict[str, list[Step]] = defaultdict(list)
        self._sharing: dict[str, list[Step]] = defaultdict(list)  # by fused set, the steps that need its peak
        for step in plan.steps:
            self._steps[step.target.file].append(step)
            if _needs_peak(step):
                self._sharing[fused_name(step.target.name)].append(step)
        for name in plan.source.extras:
            whole = Tensor(name, "U8", (self._sizes[name],), name)
            self._steps[name].append(Step(whole, whole))

    @property
    def files(self) -> list[str]:
        return list(self._steps)

    def progress_bytes(self, names: Iterable[str]) -> int:
        return sum(step.source.size for step in self._reading_steps(names))

    def sources(self, names: Iterable[str]) -> list[str]:
        """The source's files that these are made from, in the order in which they are needed."""
        return list(dict.fromkeys(t.file for step in self._reading_steps(names) for t in stored_tensors(step.source)))

    def prepare(self, names: Iterable[str], engine: Engine) -> None:
        """Refuse at once what the engine could not do, and let it start its device."""
        steps = [step for name in names for step in self._steps[name]]
        unlike = {(s.source.shape, s.source.dtype, type(s.source), s.recipe, s.inputs_last): s for s in steps}
        engine.require(job for step in unlike.values() for job in self._jobs(step, {}))
        engine.devices.start(one_device=self.plan.searches)

    def write(self, names: Sequence[str], engine: Engine) -> Written:
        written = Written()
        with closing(Writeback(self.parts)) as writeback:
            # A shard that is still being downloaded would hold up every other in its wave.
            for wave in waves(names, 1 if self._origin.remote else FILES_AT_ONCE):
                for name in wave:
                    self._create(name)
                run = partial(self._run, wave, engine, writeback, written)
                scans = [
                    [j for s in self._peak_steps(name) for j in peak_jobs(self._origin, s.source)] for name in wave
                ]
                peaks = _peaks(run(scans))
                done = outcomes(
                    run([[j for step in self._steps[name] for j in self._jobs(step, peaks)] for name in wave])
                )
                for name in wave:
                    self._seal(name, done, written)
                    writeback.finished(name)
            writeback.wait()
        return written

    def _reading_steps(self, names: Iterable[str]) -> Iterable[Step]:
        return (step for name in names for step in self._steps[name] + self._peak_steps(name))

    def _peak_steps(self, name: str) -> list[Step]:
        """Every member of the fused sets that this file has a part of."""
        sets = dict.fromkeys(fused_name(step.target.name) for step in self._steps[name] if _needs_peak(step))
        return [step for key in sets for step in self._sharing[key]]

    def _jobs(self, step: Step, peaks: dict[tuple[str, int], float]) -> Iterable[Job]:
        source, target = step.source, step.target
        if isinstance(target, Tensor):
            return plain_jobs(self._origin, source, self.parts, target)
        assert step.recipe
        how = Quantizing(target, step.recipe, partial(self._context, step, target, peaks))
        return coded_jobs(self._origin, source, self.parts, target, partial(quantize, how), writes=True)

    def _context(self, step: Step, target: Quantized, peaks: dict[tuple[str, int], float], expert: int) -> Context:
        context = (
            shared_context(target.encoding, peaks[fused_name(target.name), expert]) if _needs_peak(step) else Context()
        )
        if self.importance and step.inputs_last:
            return context._replace(importance=self.importance.columns(target.name, expert))
        return context

    def _run(
        self, wave: Sequence[str], engine: Engine, writeback: Writeback, written: Written, queues: list[list[Job]]
    ) -> list[Job]:
        with ExitStack() as stack:
            journals = [stack.enter_context(closing(Journal(self.parts, name))) for name in wave]
            for journal, jobs in zip(journals, queues, strict=True):
                engine.advance(restored := journal.restore(jobs, engine))
                written.resumed += restored if any(job.writes for job in jobs) else 0

            def record(queue: int, batch: Batch, results: list[Done], size: int) -> None:
                journals[queue].append(batch, results)
                writeback.wrote(wave[queue], size)

            engine.run(queues, record)
        return [job for jobs in queues for job in jobs]

    def _create(self, name: str) -> None:
        with open(self.parts.path(name), "ab") as file:
            os.ftruncate(file.fileno(), self._sizes[name])

    def _seal(self, name: str, done: dict[str, Outcome], written: Written) -> None:
        """Write a shard's markers and, last of all, its header: until then it is no safetensors file."""
        if name not in self._headers:
            written.files[name] = done[name].extents[0]
            return
        with open(self.parts.path(name), "r+b") as file:
            for step in self._steps[name]:
                written.weights[step.target.name] = outcome = done[step.target.name]
                if isinstance(step.target, Quantized) and (marker := step.target.modules[0].marker):
                    file.seek(marker.offset)
                    file.write(step.marker)
                    outcome.extents.append(constant_extent(marker.name, name, marker.offset, step.marker))
            file.seek(0)
            file.write(self._headers[name])
        written.files[name] = constant_extent(name, name, 0, self._headers[name])


def _needs_peak(step: Step) -> bool:
    return isinstance(step.target, Quantized) and step.target.encoding.scheme.needs_peak


def _peaks(scans: list[Job]) -> dict[tuple[str, int], float]:
    peaks: dict[tuple[str, int], float] = defaultdict(float)
    for job in scans:
        key = fused_name(job.name), job.number
        peaks[key] = max(peaks[key], *(done.deviation.worst for done in job.done.values()))
    return peaks
