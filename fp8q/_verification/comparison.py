"""An output's weights against its source's, as both are on disk."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from math import inf

from fp8q._executor.actions import CompareBytes
from fp8q._executor.executor import Advance, Executor, waves
from fp8q._executor.job import JobSpec, WeightResult, take_results
from fp8q._executor.smoothing import Smoothing
from fp8q._executor.specs import Pair, coded_specs, make_jobs, plain_specs
from fp8q._formats.reading import Model
from fp8q._kernels.interface import ErrorStats
from fp8q._output.manifest import Extent, Manifest
from fp8q._output.manifest_reading import recorded_smoothing
from fp8q._planning.plan import Gptq, Repack
from fp8q._results import TensorReport
from fp8q._text import counted, listed
from fp8q._verification.conversion import changed_weights, has_same_values
from fp8q._verification.figures import report
from fp8q._verification.independence import judge_independence
from fp8q._verification.measuring import Examine, FindingsLog
from fp8q._verification.pairing import Pairing, pair_weights
from fp8q._verification.rescaling import Rescaling
from fp8q._verification.verdicts import Judge
from fp8q._weights import Quantized, stored_tensors

_UNRELATED_DB = 6.0  # 4 bits give over 10 dB by any method, and another model's weights about -3
_MAYBE_SMOOTHED = (
    "If this checkpoint was smoothed, its norms and the weights around them differ from the source's on purpose, and "
    "only an fp8q manifest tells by how much. Without one, use fp8q eval to check it."
)


class Comparison:
    """Call `measure`, then `judge` and `reports`. With no source or no readable output, it compares nothing."""

    def __init__(self, source: Model | None, output: Model | None, manifest: Manifest | None) -> None:
        self._source, self._output, self._manifest = source, output, manifest
        self._pairing = pair_weights(source, output, manifest) if source and output else Pairing()
        self._pairs = self._pairing.pairs
        # A requantized model may be compared with the unquantized one, of which its manifest says nothing.
        made_from_source = source and manifest and manifest.options.get("source_format") == source.format_name
        self._entries = {entry.name: entry for entry in manifest.tensors} if manifest and made_from_source else {}
        self._smoothing = self._find_smoothing(bool(made_from_source))
        self._methods = self._entries
        if manifest and not made_from_source:
            # Only calibration smooths, and repacked codes may have come from it too.
            maybe_calibrated = (e for e in manifest.tensors if manifest.source_smoothing or e.method == Repack.name)
            self._methods = {entry.name: entry._replace(method=Gptq.name) for entry in maybe_calibrated}
        self._foreign = output.reader if output and not manifest else None
        self._rescaling = Rescaling(method) if self._foreign and (method := self._foreign.rescaled_by) else None
        self._log = FindingsLog()
        self._results: dict[str, WeightResult] = {}
        self.notices = self._pairing.notices
        self.size = sum(original.size for original, _ in self._pairs)

    @property
    def extents(self) -> set[Extent]:
        """The output's bytes that were read, with their checksums."""
        return {extent for result in self._results.values() for extent in result.extents}

    @property
    def total(self) -> ErrorStats:
        """The error of all the quantized weights."""
        quantized = (weight for _, weight in self._pairs if isinstance(weight, Quantized))
        return ErrorStats.total(self._results[weight.name].stats for weight in quantized)

    @property
    def only_changed_format(self) -> bool:
        """Whether the source is quantized too, and has the same values."""
        return bool(self._source and self._source.quantized) and has_same_values(self.total)

    @property
    def is_with_itself(self) -> bool:
        """Whether the source is the output itself, or a copy of it in any form."""
        assert self._source and self._output
        problems, _ = judge_independence(self._source, self._output, self._manifest, self._pairs, self.total)
        return bool(problems)

    def measure(self, executor: Executor, advance: Advance) -> None:
        if self._source is None:
            return
        by_file = defaultdict(list)
        for pair in sorted(self._pairs, key=lambda pair: stored_tensors(pair.source)[0].offset):
            by_file[pair.source.file].append(pair)
        if any(isinstance(weight, Quantized) for pair in self._pairs for weight in pair):
            executor.devices.start()
        with self._source.checkpoint.folder.fetching(sorted(by_file)):
            for wave in waves(sorted(by_file)):
                queues = [make_jobs(by_file[name], self._specs) for name in wave]
                executor.run(queues, advance)
                for queue in queues:
                    self._results.update(take_results(queue))

    def judge(self, min_sqnr: float | None, damaged: set[str]) -> list[str]:
        """Return the problems, and add to `notices`. `damaged` names the tensors that failed their checksums."""
        if not (self._source and self._output):
            return []
        problems, notices = judge_independence(self._source, self._output, self._manifest, self._pairs, self.total)
        if problems:
            return problems
        if changed := self.changed_in_source():
            problems.append(
                f"The source has changed since this output was made from it, in {counted(len(changed), 'tensor')}: "
                f"{listed(changed)}. Those were not compared; pass the original with --source."
            )
        else:
            problems += self._pairing.problems
        judge, rescaled = Judge(min_sqnr, self._foreign), []
        inexact = set() if self._entries else set(changed_weights(self._pairs, self._results))
        for _, weight in self._pairs:
            name, stats = weight.name, self._results[weight.name].stats
            if name in changed:
                continue
            if isinstance(weight, Quantized):
                if problem := judge.problem(weight, stats, self._log.findings(name), self._methods.get(name)):
                    problems.append(problem)
                elif name in inexact:
                    problems.append(f"{name} has other values than the source's, though most weights have the same.")
            elif stats.mismatches and self._rescaling and self._rescaling.may_change(weight):
                rescaled.append(name)
            elif stats.mismatches and name not in damaged:
                problems.append(f"{name} is not quantized, yet differs from the source's.")
        if self._rescaling:
            folders = self._source.checkpoint.folder, self._output.checkpoint.folder
            problems += self._rescaling.problems(self._pairs, rescaled, *folders)
            notices.append(self._rescaling.notice(rescaled))
        self.notices += [*notices, *judge.notices()]
        vectors = (weight for _, weight in self._pairs if len(weight.shape) == 1)
        if not (self._manifest or self._rescaling) and any(
            self._results[weight.name].stats.mismatches for weight in vectors
        ):
            self.notices.append(_MAYBE_SMOOTHED)
        return problems

    def doubts_about_source(self) -> list[str]:
        """Signs that the output was not made from this source, which need no manifest."""
        assert self._source and self._output
        problems, notices = judge_independence(self._source, self._output, self._manifest, self._pairs, self.total)
        signs = self._pairing.problems[:1] if self._source.quantized or self._output.quantized else []
        if (sqnr_db := self.total.sqnr_db) is not None and sqnr_db < _UNRELATED_DB:
            signs.append(f"Their weights differ by more than rounding explains: the SQNR is {sqnr_db:.1f} dB.")
        label = self._source.checkpoint.folder.label
        return problems + notices + [f"{label} may not be the model that was quantized. {sign}" for sign in signs]

    def reports(self) -> tuple[list[TensorReport], list[TensorReport]]:
        """The quantized weights, lowest SQNR first, and the kept ones."""
        reasons = {entry.name: entry.reason for entry in self._manifest.tensors} if self._manifest else {}
        quantized: list[TensorReport] = []
        kept: list[TensorReport] = []
        for original, weight in self._pairs:
            tensor = report(original, weight, reasons.get(original.name), self._results[weight.name].stats)
            if entry := self._entries.get(original.name):
                method = entry.method or ("round" if tensor.scheme else None)  # older manifests name none
                tensor = replace(tensor, method=method, output_error=entry.output_error)
            (quantized if tensor.scheme else kept).append(tensor)
        quantized.sort(key=lambda tensor: inf if tensor.sqnr_db is None else tensor.sqnr_db)
        return quantized, kept

    def _specs(self, pair: Pair) -> Iterable[JobSpec]:
        assert self._source and self._output
        origin, paths, weight = self._source.checkpoint.folder, self._output.checkpoint.folder, pair.target
        if isinstance(weight, Quantized):
            calibrated = bool(self._foreign and self._foreign.method)
            action = partial(Examine, weight.encoding, log=self._log, rescaling=self._rescaling, calibrated=calibrated)
            return self._smoothing.in_parts(coded_specs(origin, pair.source, paths, weight, action), weight)
        return self._smoothing.in_bytes(plain_specs(origin, pair.source, paths, weight, CompareBytes()), pair.source)

    def _find_smoothing(self, made_from_source: bool) -> Smoothing:
        """The folds that lie between the source and the output. An earlier model than the recorded source has more."""
        if not (self._source and self._manifest):
            return Smoothing()
        folds = self._manifest.smoothing
        if self._manifest.source_smoothing and not made_from_source:
            applied = recorded_smoothing(self._source.checkpoint.folder)
            folds = folds + [fold for fold in self._manifest.source_smoothing if fold not in applied]
        shapes = {weight.name: weight.shape for weight in self._pairing.originals} if folds else {}
        return Smoothing(fold for fold in folds if fold.fits(shapes))  # any other source is reported as such

    def changed_in_source(self) -> dict[str, None]:
        """The names of the source's weights that are not as the manifest recorded them, in order."""
        if not self._entries:
            return {}
        now = {weight.name: (weight.dtype, weight.shape) for weight in self._pairing.originals}
        then = {name: (entry.dtype, entry.shape) for name, entry in self._entries.items()}
        changed = [name for name in now | then if now.get(name) != then.get(name)]
        for name, entry in self._entries.items():
            result = self._results.get(name)
            if result is None or result.source_checksum == entry.source_checksum:
                continue
            # The source's pieces follow the output's layout, so its checksum says nothing if that is not as recorded.
            if {extent.layout for extent in result.extents} <= {extent.layout for extent in entry.stored}:
                changed.append(name)
        return dict.fromkeys(changed)
