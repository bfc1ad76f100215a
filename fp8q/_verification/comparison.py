"""An output's weights against its source's, as both are on disk."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from math import inf

from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import FLOATS
from fp8q._executor.actions import CompareBytes, MeasureError
from fp8q._executor.executor import Advance, Executor, waves
from fp8q._executor.job import JobSpec, WeightResult, take_results
from fp8q._executor.specs import Pair, coded_specs, make_jobs, plain_specs
from fp8q._formats.reading import Model
from fp8q._kernels.interface import ErrorStats
from fp8q._output.manifest import Extent, Manifest
from fp8q._planning.experts import restack
from fp8q._results import TensorReport
from fp8q._text import counted, listed
from fp8q._verification.figures import least_sqnr_db, report
from fp8q._weights import Quantized, Weight, stored_tensors

# Tools that go through a model class drop buffers that it rebuilds, and may write out a tied head.
_HARMLESS = re.compile(r"(\.inv_freq|\.position_ids|^lm_head\.weight)$")


class Comparison:
    """With no source or no readable output, it compares nothing."""

    def __init__(self, source: Model | None, output: Model | None) -> None:
        self._source, self._output = source, output
        self._originals = restack(source.weights, source.checkpoint.config) if source and output else []
        self._pairs: list[tuple[Weight, Weight]] = []
        self._outcomes: dict[str, WeightResult] = {}
        self._problems: list[str] = []
        self.notices: list[str] = []
        if source and output:
            self._pair(source, output)
        self.size = sum(original.size for original, _ in self._pairs)

    @property
    def extents(self) -> set[Extent]:
        return {extent for outcome in self._outcomes.values() for extent in outcome.extents}

    @property
    def error_stats(self) -> Iterator[ErrorStats]:
        return (self._outcomes[weight.name].stats for _, weight in self._pairs if isinstance(weight, Quantized))

    def measure(self, executor: Executor, advance: Advance) -> None:
        by_file = defaultdict(list)
        for original, weight in sorted(self._pairs, key=lambda pair: stored_tensors(pair[0])[0].offset):
            by_file[original.file].append(Pair(original, weight))
        if any(isinstance(weight, Quantized) for pair in self._pairs for weight in pair):
            executor.devices.start()
        with self._source.checkpoint.folder.fetching(sorted(by_file)) if self._source else nullcontext():
            for wave in waves(sorted(by_file)):
                queues = [make_jobs(by_file[name], self._specs) for name in wave]
                executor.run(queues, advance)
                for queue in queues:
                    self._outcomes.update(take_results(queue))

    def judge(self, min_sqnr: float | None, manifest: Manifest | None, damaged: set[str]) -> list[str]:
        changed = self._changed_in_source(manifest)
        problems = [] if changed else list(self._problems)
        if changed:
            problems.append(
                f"The source has changed since this output was made from it, in {counted(len(changed), 'tensor')}: "
                f"{listed(changed)}. Those were not judged; pass the original with --source."
            )
        for _, weight in self._pairs:
            stats = self._outcomes[weight.name].stats
            if weight.name in changed:
                continue
            if isinstance(weight, Quantized):
                problems += _judge(weight, stats, min_sqnr)
            elif stats.mismatches and weight.name not in damaged:
                problems.append(f"{weight.name} is not quantized, yet differs from the source's.")
        return problems

    def reports(self, manifest: Manifest | None) -> tuple[list[TensorReport], list[TensorReport]]:
        """The quantized weights, worst first, and the kept ones."""
        reasons = {entry.name: entry.reason for entry in manifest.tensors} if manifest else {}
        every = [report(a, b, reasons.get(a.name), self._outcomes[b.name].stats) for a, b in self._pairs]
        quantized = sorted((r for r in every if r.scheme), key=lambda r: inf if r.sqnr_db is None else r.sqnr_db)
        return quantized, [r for r in every if not r.scheme]

    def _pair(self, source: Model, output: Model) -> None:
        originals = {weight.name: weight for weight in self._originals}
        weights = output.weights
        if any(weight.name not in originals for weight in weights):
            weights = restack(weights, output.checkpoint.config, originals)
        for weight in weights:
            if (original := originals.pop(weight.name, None)) is None:
                self._unpaired(weight.name, "is in the output, but not in the source")
                continue
            weight = output.format.unpadded(weight, original) if output.format else weight
            plain = isinstance(weight, Tensor) and isinstance(original, Tensor)
            comparable = weight.dtype == original.dtype if plain else {weight.dtype, original.dtype} <= set(FLOATS)
            if comparable and weight.shape == original.shape:
                self._pairs.append((original, weight))
            else:
                self._problems.append(
                    f"{weight.name} is {weight.dtype} {list(weight.shape)}, "
                    f"but {original.dtype} {list(original.shape)} in the source."
                )
        faulty = {name.rpartition(".")[0] for name in output.faults}
        for name in (name for name in originals if name.rpartition(".")[0] not in faulty):
            self._unpaired(name, "is in the source, but missing from the output")
        if not (source.quantized or output.quantized or output.faults):
            self._problems.append(f"{output.checkpoint.folder.label} holds no quantized weight.")

    def _unpaired(self, name: str, how: str) -> None:
        tied = self._source and self._source.checkpoint.config.document.get("tie_word_embeddings")
        harmless = _HARMLESS.search(name) and (tied or name != "lm_head.weight")
        (self.notices if harmless else self._problems).append(f"{name} {how}.")

    def _specs(self, step: Pair) -> Iterable[JobSpec]:
        assert self._source and self._output
        origin, paths, weight = self._source.checkpoint.folder, self._output.checkpoint.folder, step.target
        if isinstance(weight, Quantized):
            return coded_specs(origin, step.source, paths, weight, partial(MeasureError, weight.encoding))
        return plain_specs(origin, step.source, paths, weight, CompareBytes())

    def _changed_in_source(self, manifest: Manifest | None) -> dict[str, None]:
        if not (manifest and self._source and self._output):
            return {}
        # A model that was requantized may be compared with the unquantized one, which it was not made from.
        if manifest.options.get("source_format") != self._source.format_name:
            return {}
        now = {w.name: (w.dtype, w.shape) for w in self._originals}
        then = {entry.name: (entry.dtype, entry.shape) for entry in manifest.tensors}
        changed = [name for name in now | then if now.get(name) != then.get(name)]
        for entry in manifest.tensors:
            # The source's pieces follow the output's layout, so its checksum says nothing if that is not as recorded.
            if (outcome := self._outcomes.get(entry.name)) and outcome.source_checksum != entry.source_checksum:
                changed += [entry.name] * ({e.layout for e in outcome.extents} <= {e.layout for e in entry.stored})
        return dict.fromkeys(changed)


def _judge(weight: Quantized, stats: ErrorStats, min_sqnr: float | None) -> list[str]:
    usual = least_sqnr_db(weight)
    least = usual if min_sqnr is None else min_sqnr
    if not stats.finite:
        return [f"{weight.name} holds NaN or Inf, once dequantized or in the source."]
    if stats.sqnr_db is not None and stats.sqnr_db < least:
        return [f"{weight.name} has an SQNR of {stats.sqnr_db:.2f} dB, below the least allowed, {least:g} dB."]
    if stats.mismatches and least >= usual:
        return [
            f"{weight.name} has {counted(stats.mismatches, 'value')} further off than rounding can explain: "
            "a scale or a code is wrong."
        ]
    return []
