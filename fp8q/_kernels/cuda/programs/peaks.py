"""The largest magnitude in each span of a flat array."""

import triton
import triton.language as tl

from fp8q._kernels.cuda.launch import Spans, Spec
from fp8q._kernels.cuda.programs.codec import larger
from fp8q._kernels.cuda.programs.tiles import await_inputs


@triton.jit
def peaks(values: tl.tensor, found: tl.tensor, spans: Spans, spec: Spec) -> None:
    # Last span first, so that the array's start is still in the cache for the pass that makes codes.
    start = (tl.num_programs(0) - 1 - tl.program_id(0)) * spans.span
    sizes = tl.zeros((spec.tile.wide,), tl.float32)
    await_inputs(spec)
    for step in range(0, spans.span, spec.tile.wide):
        offsets = start + step + tl.arange(0, spec.tile.wide)
        sizes = larger(sizes, tl.abs(tl.load(values + offsets, offsets < spans.count, 0.0).to(tl.float32)))
    tl.store(found + tl.program_id(0), tl.reduce(sizes, 0, larger))
