"""Carrying out a plan: filling its staged files, all of them or only some."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache, partial
from itertools import chain
from typing import BinaryIO, NamedTuple

import msgspec

from fp8q._checkpoint.folder import Paths
from fp8q._checkpoint.header import Tensor
from fp8q._checkpoint.importance import Importance
from fp8q._executor.actions import Amaxes, CopyRows, FindAmax, QuantizeRows
from fp8q._executor.executor import FILES_AT_ONCE, Executor, waves
from fp8q._executor.job import Job, JobSpec, Result, take_results
from fp8q._executor.smoothing import Smoothing
from fp8q._executor.specs import amax_specs, coded_specs, make_queues, plain_specs, repack_specs
from fp8q._output.checksum import PIECE_BYTES, checksum
from fp8q._output.manifest import Extent
from fp8q._output.staging import StagedFiles
from fp8q._planning.plan import Cast, Copy, Decode, Gptq, Plan, Repack, Round, Smooth, Step
from fp8q._progress import Advance
from fp8q._weights import CUTS, Cut, Quantized, stored_tensors
from fp8q._writing.activation_scales import scale_bytes
from fp8q._writing.journal import Resumable
from fp8q._writing.writeback import Writeback

_CONSTANT_ROLES = {role for role, cut in CUTS.items() if cut is Cut.CONSTANT}


class Written(msgspec.Struct):
    weights: dict[str, Result] = {}
    files: dict[str, Extent] = {}  # shards' headers, and other files
    resumed: int = 0  # the source's bytes that an earlier run had done
    devices: Counter[str] = msgspec.field(default_factory=Counter)  # bytes computed on each
    notices: list[str] = []

    def add(self, other: "Written") -> None:
        self.weights |= other.weights
        self.files |= other.files
        self.resumed += other.resumed
        self.devices += other.devices
        self.notices += [notice for notice in other.notices if notice not in self.notices]


class GivenCodes(NamedTuple):
    """Where calibration has stored the codes of each weight that it rounded, and what it measured."""

    paths: Paths
    weights: dict[str, Quantized]
    activation_amaxes: Mapping[str, float] = {}  # by the name of each stored activation scale


def leading_extent(file: str, content: bytes) -> Extent:
    """The extent of what a file starts with: a shard's header, or all of a document."""
    return Extent(file, file, 0, len(content), PIECE_BYTES, 1, checksum(content))


class Writer:
    """Fills a plan's staged files. It holds no open file or thread between calls, so it can go to another machine."""

    def __init__(
        self, plan: Plan, staged: StagedFiles, importance: Importance | None = None, given: GivenCodes | None = None
    ) -> None:
        self._given, self._smoothing = given, Smoothing(plan.folds)
        self.plan, self.staged, self.importance = plan, staged, importance
        self._origin, self._sizes = plan.source.folder, plan.sizes
        self._headers = {shard.name: shard.header for shard in plan.shards}
        self._steps: dict[str, list[Step]] = defaultdict(list)
        for step in plan.steps:
            self._steps[step.target.file].append(step)
        self._scans, self._fused_sets = _scans(plan.steps)
        self._amaxes: Amaxes = {}  # of the files that are being written
        self._queues: dict[str, list[Job]] = {}  # the jobs that `prepare` has made, by file
        for name in plan.source.extras:
            whole = Tensor(name, "U8", (self._sizes[name],), name)
            self._steps[name].append(Step(whole, whole, Copy()))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_queues": {}}  # another machine makes only the jobs of its own files

    @property
    def files(self) -> list[str]:
        return list(self._steps)

    def progress_bytes(self, names: Iterable[str]) -> int:
        return sum(step.source.size for step in self._reading_steps(names))

    def sources(self, names: Iterable[str]) -> list[str]:
        """The source's files that these are made from, in the order in which they are needed."""
        return list(dict.fromkeys(t.file for step in self._reading_steps(names) for t in stored_tensors(step.source)))

    def prepare(self, executor: Executor) -> None:
        """Refuse at once what the executor could not do, and let it start its device."""
        self._queues = self._make_queues(self._steps)
        executor.require(chain(*self._queues.values()))
        executor.devices.start(one_device=self.plan.searches)

    def write(self, names: Sequence[str], executor: Executor, advance: Advance) -> Written:
        written, unwritten = Written(), self._queues or self._make_queues(names)
        with closing(Writeback(self.staged)) as writeback:
            resumable = Resumable(executor, self.staged, writeback, advance)
            # A shard that is still being downloaded would hold up every other in its wave.
            for wave in waves(names, 1 if self._origin.remote else FILES_AT_ONCE):
                for name in wave:
                    self._create(name)
                self._find_amaxes(wave, resumable)
                queues = {name: unwritten.pop(name) for name in wave}
                written.resumed += resumable.run(queues)
                for name, queue in queues.items():
                    self._seal(name, dict(take_results(queue)), written)
                    writeback.finished(name)
            writeback.wait()
        return written

    def _make_queues(self, names: Iterable[str]) -> dict[str, list[Job]]:
        given = self._given.weights if self._given else None
        return make_queues({name: self._steps[name] for name in names}, self._specs, given)

    def _reading_steps(self, names: Iterable[str]) -> Iterable[Step]:
        return (step for name in names for step in self._steps[name] + self._scans.get(name, []))

    def _find_amaxes(self, wave: Sequence[str], resumable: Resumable) -> None:
        """Fill `_amaxes` for these files, in a first pass over the weights that need one."""

        def specs(step: Step) -> Iterable[JobSpec]:
            return self._smoothing.in_matrices(amax_specs(self._origin, step.source), step.source)

        queues = make_queues({name: self._scans[name] for name in wave if name in self._scans}, specs)
        resumable.run(queues)
        jobs = list(chain(*queues.values()))
        keys = [(self._fused_sets[job.target.name], job.spec.matrix) for job in jobs]
        shared = dict.fromkeys(keys, 0.0)
        for job, key in zip(jobs, keys, strict=True):
            for piece in job.done.values():
                shared[key] = max(shared[key], FindAmax.amax_in(piece.stats))
        self._amaxes.clear()
        self._amaxes |= {(job.target.name, job.spec.matrix): shared[key] for job, key in zip(jobs, keys, strict=True)}

    def _specs(self, step: Step) -> Iterable[JobSpec]:
        origin, staged, smoothing = self._origin, self.staged, self._smoothing
        match step:
            case Step(source, Tensor() as target, Copy() | Cast() | Decode()):
                return plain_specs(origin, source, staged, target, CopyRows())
            case Step(source, Tensor() as target, Smooth()):
                return smoothing.in_bytes(plain_specs(origin, source, staged, target, CopyRows()), source)
            case Step(source, Quantized() as target, Round(config)):
                # Importance is by input, and a transposed scheme's columns are outputs.
                importance = None if target.encoding.scheme.transposed else self.importance
                quantize = partial(QuantizeRows, target.encoding, config, self._amaxes, importance)
                return smoothing.in_parts(coded_specs(origin, source, staged, target, quantize), target)
            case Step(Quantized() as source, Quantized() as target, Repack()):
                return repack_specs(origin, source, staged, target, origin, source)
            case Step(source, Quantized() as target, Gptq()) if given := self._given:
                specs = repack_specs(origin, source, staged, target, given.paths, given.weights[target.name])
                return smoothing.in_parts(specs, target)
        raise AssertionError(f"{step.target.name} cannot be made by the method {step.method.name}")

    def _create(self, name: str) -> None:
        with open(self.staged.path(name), "ab") as file:
            os.ftruncate(file.fileno(), self._sizes[name])

    def _seal(self, name: str, done: dict[str, Result], written: Written) -> None:
        """Write a shard's constant tensors and, last of all, its header: until then it is no safetensors file."""
        if name not in self._headers:
            written.files[name] = done[name].extents[0]
            return
        constants, checksum_of = [], cache(checksum)  # most are the same few bytes
        for step in filter(_has_constants, self._steps[name]):
            for tensor, content in self._constants(step):
                constants.append((tensor.offset, content))
                extent = Extent(tensor.name, name, tensor.offset, len(content), PIECE_BYTES, 1, checksum_of(content))
                done[step.target.name].extents += (extent,)
        with open(self.staged.path(name), "r+b") as file:
            _write_at(file, [*sorted(constants), (0, self._headers[name])])
        written.weights |= done
        written.files[name] = leading_extent(name, self._headers[name])

    def _constants(self, step: Step) -> Iterator[tuple[Tensor, bytes]]:
        """A step's stored tensors that do not follow from its source's values."""
        for scale in step.scales:
            yield scale.tensor, scale_bytes(scale, self._given.activation_amaxes if self._given else {}, self._origin)
        if not isinstance(weight := step.target, Quantized):
            return
        assert self.plan.format
        for role in weight.modules[0].tensors:
            if role in _CONSTANT_ROLES:
                content = self.plan.format.constant(role, weight)
                for module in weight.modules:
                    yield module.tensors[role], content


def _write_at(file: BinaryIO, contents: list[tuple[int, bytes]]) -> None:
    """Write each content at its offset. Neighbours share a system call, since only a seek flushes the buffer."""
    end = None
    for offset, content in contents:
        if offset != end:
            file.seek(offset)
        end = offset + file.write(content)


def _has_constants(step: Step) -> bool:
    roles = step.target.modules[0].tensors if isinstance(step.target, Quantized) else ()
    return bool(step.scales) or not _CONSTANT_ROLES.isdisjoint(roles)


def _scans(steps: list[Step]) -> tuple[dict[str, list[Step]], dict[str, str]]:
    """For each file, the weights whose amax it needs: every member of the fused sets that it has a part of.

    Also returns the fused set of each of those weights, by its name.
    """
    set_of: dict[str, str] = {}
    members: dict[str, list[Step]] = defaultdict(list)
    sets: dict[str, dict[str, None]] = defaultdict(dict)
    for step in steps:
        if isinstance(step.target, Quantized) and step.target.encoding.scheme.needs_amax:
            fused = set_of[step.target.name] = step.fused_set
            members[fused].append(step)
            if isinstance(step.method, Round):
                sets[step.target.file][fused] = None
    return {file: [step for fused in names for step in members[fused]] for file, names in sets.items()}, set_of
