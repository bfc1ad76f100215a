"""The largest magnitude in each program's share of a flat array."""

import triton
import triton.language as tl

from fp8q._kernels.cuda.launch import Flat, Spec
from fp8q._kernels.cuda.programs.codec import larger
from fp8q._kernels.cuda.programs.tiles import await_inputs


@triton.jit
def amax(values: tl.tensor, found: tl.tensor, flat: Flat, spec: Spec) -> None:
    width: tl.constexpr = spec.tile.width
    lanes = tl.arange(0, width)
    magnitudes = tl.zeros((width,), values.dtype.element_ty)  # 16-bit maxima go two to a register
    steps = tl.cdiv(flat.size, width)
    await_inputs(spec)
    for step in range(tl.program_id(0), steps, tl.num_programs(0)):
        start = (steps - 1 - step) * width  # backwards, to leave the start in the cache for the pass that makes codes
        x = tl.load(values + start + lanes, lanes < tl.minimum(flat.size - start, width).to(tl.int32), 0.0)
        magnitudes = larger(magnitudes, tl.abs(x)).to(magnitudes.dtype)
    tl.store(found + tl.program_id(0), tl.reduce(magnitudes.to(tl.float32), 0, larger))
