"""The error that rounding would give each set of weights, measured in one read of the source. Nothing is written."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import frexp, ldexp

from fp8q._checkpoint.folder import Folder
from fp8q._executor import packing
from fp8q._executor.actions import Action, Chunk, finite_amaxes
from fp8q._executor.executor import Executor
from fp8q._executor.job import JobSpec
from fp8q._executor.specs import coded_specs, make_jobs
from fp8q._kernels.config import KernelConfig
from fp8q._kernels.interface import ErrorStats, Kernels
from fp8q._planning.plan import Round, Step
from fp8q._progress import Advance
from fp8q._schemes import NO_SEARCH
from fp8q._weights import Encoding, Part, Quantized, stored_tensors

_LARGEST_EXPONENT = 127  # of fp32


@dataclass(frozen=True)
class TryRounding(Action):
    """Round to the nearest code in the worker's buffer, only to learn the error."""

    name, needs_kernels, is_trial = "try rounding", True, True

    encoding: Encoding
    config: KernelConfig
    part: Part

    def __call__(self, kernels: Kernels, chunk: Chunk) -> list[ErrorStats]:
        # Any power of two as the global scale gives the same codes, so neither a first pass nor the chunks matter.
        exponents = [frexp(amax)[1] for amax in finite_amaxes(kernels, chunk)]
        contexts = packing.shared_contexts(self.encoding, [ldexp(1, min(e, _LARGEST_EXPONENT)) for e in exponents])
        scales = packing.scales_buffer(chunk.stored, self.part, self.encoding)
        return kernels.quantize(chunk.values, self.config, contexts, chunk.stored["codes"], scales)


def relative_errors(
    source: Folder, sets: Mapping[str, list[Step]], executor: Executor, advance: Advance
) -> dict[str, float]:
    """Σ(w − ŵ)² / Σw² for each set, under absmax scales. A set of zeros is left out."""

    def specs(step: Step) -> Iterator[JobSpec]:
        assert isinstance(step.target, Quantized) and isinstance(step.method, Round)
        action = partial(TryRounding, step.target.encoding, step.method.config._replace(search_range=NO_SEARCH))
        return coded_specs(source, step.source, source, step.target, action)

    steps = [step for members in sets.values() for step in members]
    files = sorted({tensor.file for step in steps for tensor in stored_tensors(step.source)})
    jobs = make_jobs(sorted(steps, key=lambda step: step.source.file), specs)
    executor.devices.start()
    with source.fetching(files):
        executor.run([jobs], advance)
    set_of = {step.source.name: name for name, members in sets.items() for step in members}
    pieces: dict[str, list[ErrorStats]] = {name: [] for name in sets}
    for job in jobs:
        pieces[set_of[job.source.name]] += [piece.stats for piece in job.done.values()]
    totals = {name: ErrorStats.total(stats) for name, stats in pieces.items()}
    return {name: total.noise / total.signal for name, total in totals.items() if total.signal and total.finite}
