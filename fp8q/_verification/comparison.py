"""An output's weights against its source's, as both are on disk."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from math import inf

from fp8q._checkpoint.header import Tensor
from fp8q._executor.actions import CompareBytes
from fp8q._executor.executor import Executor, waves
from fp8q._executor.job import JobSpec, Result, take_results
from fp8q._executor.specs import Pair, coded_specs, make_jobs, plain_specs
from fp8q._formats.reading import Model
from fp8q._kernels.interface import ErrorStats
from fp8q._output.manifest import Extent, Manifest
from fp8q._planning.plan import Round
from fp8q._progress import Advance
from fp8q._results import TensorReport
from fp8q._text import counted, listed
from fp8q._verification.conversion import changed_weights, has_same_values
from fp8q._verification.figures import report
from fp8q._verification.independence import judge_independence
from fp8q._verification.measuring import Examine, FindingsLog
from fp8q._verification.pairing import pair_weights
from fp8q._verification.provenance import Provenance
from fp8q._verification.rescaling import Rescaling, may_be_rescaled
from fp8q._verification.weight_checks import Judge, looks_calibrated
from fp8q._weights import Quantized, stored_tensors

_UNRELATED_DB = 6.0  # 4 bits give over 10 dB by any method, and another model's weights about -3


class Comparison:
    """Call `measure` first. Everything else is about what that found."""

    def __init__(self, source: Model, output: Model, manifest: Manifest | None) -> None:
        self.source, self.output, self.manifest = source, output, manifest
        self.provenance = Provenance(source, output, manifest)
        self._pairing = pair_weights(source, output, manifest, self.provenance.is_foreign)
        self._pairs = self._pairing.pairs
        self._quantized = [weight for _, weight in self._pairs if isinstance(weight, Quantized)]
        self._smoothing = self.provenance.smoothing(self._pairing.originals)
        self._rescaling: Rescaling | None = None
        self._rescaling_problems: list[str] = []
        self._log = FindingsLog()
        self._results: dict[str, Result] = {}
        self.size = sum(original.size for original, _ in self._pairs)

    @property
    def extents(self) -> set[Extent]:
        """The output's bytes that were read, with their checksums."""
        return {extent for result in self._results.values() for extent in result.extents}

    @property
    def total(self) -> ErrorStats:
        """The error of all the quantized weights."""
        return ErrorStats.total(self._results[weight.name].stats for weight in self._quantized)

    @property
    def only_changed_format(self) -> bool:
        """Whether the source is quantized too, and has the same values."""
        return bool(self.source.quantized) and has_same_values(self.total)

    @property
    def is_with_itself(self) -> bool:
        """Whether the source is the output itself, or a copy of it in any form."""
        problems, _ = self._independence()
        return bool(problems)

    def measure(self, executor: Executor, advance: Advance) -> None:
        """Read every weight. One pass is enough, unless there is a doubt whether another tool rescaled them."""
        rescaling = None
        if self.provenance.may_be_rescaled:
            rescaling = Rescaling(self.provenance.rescaled_by, self.source, self.output, self._pairs)
        is_likely = rescaling is not None and rescaling.is_likely()
        self._read(executor, advance, rescaling if is_likely else None)
        if rescaling and not is_likely and self._weight_problems(self._judge(min_sqnr=None)):
            self._read(executor, None, rescaling)
        if self._rescaling and not self._rescaling.is_certain:  # the fitted factors would only hide damage
            self._read(executor, None, None)

    def _read(self, executor: Executor, advance: Advance | None, rescaling: Rescaling | None) -> None:
        self._rescaling, self._log = rescaling, FindingsLog()
        by_file = defaultdict(list)
        for pair in sorted(self._pairs, key=lambda pair: stored_tensors(pair.source)[0].offset):
            by_file[pair.source.file].append(pair)
        if any(isinstance(weight, Quantized) for pair in self._pairs for weight in pair):
            executor.devices.start()
        with self.source.checkpoint.folder.fetching(sorted(by_file)):
            for wave in waves(sorted(by_file)):
                queues = [make_jobs(by_file[name], self._specs) for name in wave]
                executor.run(queues, advance)
                for queue in queues:
                    self._results.update(take_results(queue))
        self._rescaling_problems = list(rescaling.problems(set(self._rescaled()))) if rescaling else []

    def judge(self, min_sqnr: float | None, damaged: set[str]) -> tuple[list[str], list[str]]:
        """The problems and the notices. `damaged` names the tensors that failed their checksums."""
        problems, notices = self._independence()
        if problems:
            return problems, self._pairing.notices
        if changed := self.changed_in_source():
            problems.append(
                f"The source has changed since this output was made from it, in {counted(len(changed), 'tensor')}: "
                f"{listed(changed)}. Those were not compared; pass the original with --source."
            )
        else:
            problems += self._pairing.problems
        judge, rescaled = self._judge(min_sqnr), self._rescaled()
        problems += [problem for name, problem in self._weight_problems(judge).items() if name not in changed]
        explained = {*changed, *damaged, *rescaled}
        unexplained = (tensor.name for tensor in self._differing() if tensor.name not in explained)
        problems += [f"{name} is not quantized, yet differs from the source's." for name in unexplained]
        if self._rescaling:
            notices.append(self._rescaling.notice(rescaled))
        return problems + self._rescaling_problems, [*self._pairing.notices, *notices, *judge.notices()]

    def _independence(self) -> tuple[list[str], list[str]]:
        return judge_independence(self.source, self.output, self.manifest, self._pairs, self.total)

    def _judge(self, min_sqnr: float | None) -> Judge:
        names = [weight.name for weight in self._quantized]
        calibrated = sum(looks_calibrated(self._results[name].stats, self._log.findings(name)) for name in names)
        is_calibrated = 2 * calibrated > len(names)
        return Judge(min_sqnr, self.provenance.declared_method, is_calibrated, is_rescaled=self._rescaling is not None)

    def _weight_problems(self, judge: Judge) -> dict[str, str]:
        """The first problem of each quantized weight that has any, by the weight's name."""
        inexact = set() if self.provenance.entries else set(changed_weights(self._pairs, self._results))
        problems = {}
        for weight in self._quantized:
            name, stats = weight.name, self._results[weight.name].stats
            if problem := judge.problem(weight, stats, self._log.findings(name), self.provenance.record(name)):
                problems[name] = problem
            elif name in inexact:
                problems[name] = f"{name} has other values than the source's, though most weights have the same."
        return problems

    def _differing(self) -> list[Tensor]:
        """The unquantized tensors that are not the source's."""
        kept = (weight for _, weight in self._pairs if isinstance(weight, Tensor))
        return [tensor for tensor in kept if self._results[tensor.name].stats.mismatches]

    def _rescaled(self) -> list[str]:
        """The unquantized tensors that differ from the source's, and that rescaling may have changed."""
        return [tensor.name for tensor in self._differing() if may_be_rescaled(tensor)] if self._rescaling else []

    def doubts_about_source(self) -> list[str]:
        """Signs that the output was not made from this source, which need no manifest."""
        problems, notices = self._independence()
        signs = self._pairing.problems[:1] if self.source.quantized or self.output.quantized else []
        if (sqnr_db := self.total.sqnr_db) is not None and sqnr_db < _UNRELATED_DB:
            signs.append(f"Their weights differ by more than rounding explains: the SQNR is {sqnr_db:.1f} dB.")
        label = self.source.checkpoint.folder.label
        return problems + notices + [f"{label} may not be the model that was quantized. {sign}" for sign in signs]

    def reports(self) -> tuple[list[TensorReport], list[TensorReport]]:
        """The quantized weights, lowest SQNR first, and the kept ones."""
        quantized: list[TensorReport] = []
        kept: list[TensorReport] = []
        for original, weight in self._pairs:
            tensor = report(original, weight, self.provenance.reason(original.name), self._results[weight.name].stats)
            if entry := self.provenance.entries.get(original.name):
                method = entry.method or (Round.name if tensor.scheme else None)  # older manifests name none
                tensor = replace(tensor, method=method, output_error=entry.output_error)
            (quantized if tensor.scheme else kept).append(tensor)
        quantized.sort(key=lambda tensor: inf if tensor.sqnr_db is None else tensor.sqnr_db)
        return quantized, kept

    def _specs(self, pair: Pair) -> Iterable[JobSpec]:
        origin, paths, weight = self.source.checkpoint.folder, self.output.checkpoint.folder, pair.target
        if isinstance(weight, Quantized):
            calibrated = self.provenance.declared_method is not None
            action = partial(Examine, weight.encoding, log=self._log, rescaling=self._rescaling, calibrated=calibrated)
            return self._smoothing.in_parts(coded_specs(origin, pair.source, paths, weight, action), weight)
        return self._smoothing.in_bytes(plain_specs(origin, pair.source, paths, weight, CompareBytes()), pair.source)

    def changed_in_source(self) -> dict[str, None]:
        """The names of the source's weights that are not as the manifest recorded them, in order."""
        entries = self.provenance.entries
        if not entries:
            return {}
        now = {weight.name: (weight.dtype, weight.shape) for weight in self._pairing.originals}
        then = {name: (entry.dtype, entry.shape) for name, entry in entries.items()}
        changed = [name for name in now | then if now.get(name) != then.get(name)]
        for name, entry in entries.items():
            result = self._results.get(name)
            if result is None or result.source_checksum == entry.source_checksum:
                continue
            # The source's pieces follow the output's layout, so its checksum says nothing if that is not as recorded.
            if {extent.layout for extent in result.extents} <= {extent.layout for extent in entry.stored}:
                changed.append(name)
        return dict.fromkeys(changed)
