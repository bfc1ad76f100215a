"""Carrying out a plan: filling its staged files, all of them or only some."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from fp8q._checkpoint.checksum import PIECE_BYTES, checksum
from fp8q._checkpoint.header import Tensor
from fp8q._checkpoint.importance import Importance
from fp8q._checkpoint.manifest import Extent
from fp8q._checkpoint.staging import StagedFiles
from fp8q._checkpoint.weights import Quantized, stored_tensors
from fp8q._engine.engine import FILES_AT_ONCE, Advance, Engine, waves
from fp8q._engine.job import QUANTIZE, Routine
from fp8q._engine.outcome import Outcome, take_outcomes
from fp8q._engine.routines import coded_routines, make_jobs, peak_routines, plain_routines
from fp8q._engine.work import Peaks, Quantizer
from fp8q._planning.plan import Plan, Step
from fp8q._planning.sets import fused_name
from fp8q._writing.journal import Resumable
from fp8q._writing.writeback import Writeback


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

    def __init__(self, plan: Plan, staged: StagedFiles, importance: Importance | None = None) -> None:
        self.plan, self.staged, self.importance = plan, staged, importance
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

    def prepare(self, engine: Engine) -> None:
        """Refuse at once what the engine could not do, and let it start its device."""
        engine.require(make_jobs(chain(*self._steps.values()), partial(self._routines, {})))
        engine.devices.start(one_device=self.plan.searches)

    def write(self, names: Sequence[str], engine: Engine, advance: Advance) -> Written:
        written = Written()
        with closing(Writeback(self.staged)) as writeback:
            resumable = Resumable(engine, self.staged, writeback, advance)
            # A shard that is still being downloaded would hold up every other in its wave.
            for wave in waves(names, 1 if self._origin.remote else FILES_AT_ONCE):
                for name in wave:
                    self._create(name)
                routines = partial(self._routines, self._find_peaks(wave, resumable))
                queues = {name: make_jobs(self._steps[name], routines) for name in wave}
                written.resumed += resumable.run(queues)
                for name, queue in queues.items():
                    self._seal(name, dict(take_outcomes(queue)), written)
                    writeback.finished(name)
            writeback.wait()
        return written

    def _reading_steps(self, names: Iterable[str]) -> Iterable[Step]:
        return (step for name in names for step in self._steps[name] + self._scans.get(name, []))

    def _find_peaks(self, wave: Sequence[str], resumable: Resumable) -> Peaks:
        queues = {
            name: make_jobs(self._scans[name], lambda step: peak_routines(self._origin, step.source))
            for name in wave
            if name in self._scans
        }
        resumable.run(queues)
        peaks: Peaks = defaultdict(float)
        for job in chain(*queues.values()):
            key = fused_name(job.target.name), job.routine.matrix
            peaks[key] = max(peaks[key], *(done.deviation.worst for done in job.done.values()))
        return peaks

    def _routines(self, peaks: Peaks, step: Step) -> Iterable[Routine]:
        source, target = step.source, step.target
        if isinstance(target, Tensor):
            return plain_routines(self._origin, source, self.staged, target)
        assert step.recipe
        quantizer = Quantizer(target.encoding, step.recipe, peaks, self.importance if step.inputs_last else None)
        return coded_routines(self._origin, source, self.staged, target, QUANTIZE, quantizer)

    def _create(self, name: str) -> None:
        with open(self.staged.path(name), "ab") as file:
            os.ftruncate(file.fileno(), self._sizes[name])

    def _seal(self, name: str, done: dict[str, Outcome], written: Written) -> None:
        """Write a shard's markers and, last of all, its header: until then it is no safetensors file."""
        if name not in self._headers:
            written.files[name] = done[name].extents[0]
            return
        with open(self.staged.path(name), "r+b") as file:
            for step in self._steps[name]:
                if isinstance(step.target, Quantized) and (marker := step.target.modules[0].marker):
                    file.seek(marker.offset)
                    file.write(step.marker)
                    outcome = done[step.target.name]
                    extent = constant_extent(marker.name, name, marker.offset, step.marker)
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
