"""Carrying out a plan: filling its staged files, all of them or only some."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from fp8q._checkpoint.checksum import PIECE_BYTES, checksum
from fp8q._checkpoint.header import Tensor
from fp8q._checkpoint.importance import Importance
from fp8q._checkpoint.manifest import Extent
from fp8q._checkpoint.staging import Parts
from fp8q._checkpoint.weights import Encoding, Quantized, stored_tensors
from fp8q._engine.batches import Batch
from fp8q._engine.coded import shared_context
from fp8q._engine.engine import FILES_AT_ONCE, Engine, waves
from fp8q._engine.job import Done, Job, Routine
from fp8q._engine.journal import Journal
from fp8q._engine.outcome import Outcome, take_outcomes
from fp8q._engine.routines import coded_routines, make_jobs, peak_routines, plain_routines
from fp8q._engine.work import Quantizing, quantize
from fp8q._engine.writeback import Writeback
from fp8q._kernels.interface import Context
from fp8q._planning.plan import Plan, Step
from fp8q._planning.sets import fused_name

Peaks = dict[tuple[str, int], float]  # by fused set and expert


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
        for step in plan.steps:
            self._steps[step.target.file].append(step)
        self._scans = _scans(plan.steps)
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
        steps = (step for name in names for step in self._steps[name])
        unlike = {(s.source.shape, s.source.dtype, type(s.source), s.recipe, s.inputs_last): s for s in steps}
        engine.require(make_jobs(unlike.values(), partial(self._routines, {})))
        engine.devices.start(one_device=self.plan.searches)

    def write(self, names: Sequence[str], engine: Engine) -> Written:
        written = Written()
        with closing(Writeback(self.parts)) as writeback:
            # A shard that is still being downloaded would hold up every other in its wave.
            for wave in waves(names, 1 if self._origin.remote else FILES_AT_ONCE):
                for name in wave:
                    self._create(name)
                routines = partial(self._routines, self._find_peaks(wave, engine, writeback))
                queues = [make_jobs(self._steps[name], routines) for name in wave]
                written.resumed += self._run(wave, queues, engine, writeback)
                for name, queue in zip(wave, queues, strict=True):
                    self._seal(name, dict(take_outcomes(queue)), written)
                    writeback.finished(name)
            writeback.wait()
        return written

    def _reading_steps(self, names: Iterable[str]) -> Iterable[Step]:
        return (step for name in names for step in self._steps[name] + self._scans.get(name, []))

    def _find_peaks(self, wave: Sequence[str], engine: Engine, writeback: Writeback) -> Peaks:
        names = [name for name in wave if name in self._scans]
        queues = [make_jobs(self._scans[name], lambda step: peak_routines(self._origin, step.source)) for name in names]
        self._run(names, queues, engine, writeback)
        peaks: Peaks = defaultdict(float)
        for job in chain(*queues):
            key = fused_name(job.target.name), job.routine.number
            peaks[key] = max(peaks[key], *(done.deviation.worst for done in job.done.values()))
        return peaks

    def _routines(self, peaks: Peaks, step: Step) -> Iterable[Routine]:
        source, target = step.source, step.target
        if isinstance(target, Tensor):
            return plain_routines(self._origin, source, self.parts, target)
        assert step.recipe
        importance = self.importance if step.inputs_last else None
        how = Quantizing(target.encoding, step.recipe, partial(_contexts, target.encoding, peaks, importance))
        return coded_routines(self._origin, source, self.parts, target, partial(quantize, how), writes=True)

    def _run(self, names: Sequence[str], queues: list[list[Job]], engine: Engine, writeback: Writeback) -> int:
        """Returns how much an earlier run had done."""
        with ExitStack() as stack:
            journals = [stack.enter_context(closing(Journal(self.parts, name))) for name in names]
            restored = sum(journal.restore(jobs, engine) for journal, jobs in zip(journals, queues, strict=True))
            engine.advance(restored)

            def record(queue: int, batch: Batch, results: list[list[Done]], size: int) -> None:
                journals[queue].append(batch, results)
                writeback.wrote(names[queue], size)

            engine.run(queues, record)
        return restored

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
                if isinstance(step.target, Quantized) and (marker := step.target.modules[0].marker):
                    file.seek(marker.offset)
                    file.write(step.marker)
                    outcome, extent = (
                        done[step.target.name],
                        constant_extent(marker.name, name, marker.offset, step.marker),
                    )
                    done[step.target.name] = outcome._replace(extents=(*outcome.extents, extent))
            file.seek(0)
            file.write(self._headers[name])
        written.weights |= done
        written.files[name] = constant_extent(name, name, 0, self._headers[name])


def _scans(steps: list[Step]) -> dict[str, list[Step]]:
    """For each file that needs peaks, every member of the fused sets that it has a part of."""
    members: dict[str, list[Step]] = defaultdict(list)
    sets: dict[str, dict[str, None]] = defaultdict(dict)
    for step in steps:
        if isinstance(step.target, Quantized) and step.target.encoding.scheme.needs_peak:
            members[fused := fused_name(step.target.name)].append(step)
            sets[step.target.file][fused] = None
    return {file: [step for fused in names for step in members[fused]] for file, names in sets.items()}


def _contexts(
    encoding: Encoding, peaks: Peaks, importance: Importance | None, names: list[str], expert: int
) -> list[Context]:
    contexts = [Context()] * len(names)
    if encoding.scheme.needs_peak:
        contexts = [shared_context(encoding, peaks[fused_name(name), expert]) for name in names]
    if importance:
        return [c._replace(importance=importance.columns(n, expert)) for c, n in zip(contexts, names, strict=True)]
    return contexts
