"""The scale search: for each block, find the scale in the search range with the least squared error."""

from typing import NamedTuple

import triton
import triton.language as tl

from fp8q._kernels.cuda.launch import Factors, Shape, Spec
from fp8q._kernels.cuda.programs.codec import nearest_magnitude
from fp8q._kernels.cuda.programs.scales import candidate_scale, code_limit, effective, reciprocal
from fp8q._kernels.cuda.programs.tiles import Blocks, count_steps, find_elements, load_values
from fp8q._kernels.interface import SEARCH_MARGIN

_MARGIN = tl.constexpr(SEARCH_MARGIN)


class Searched(NamedTuple):
    """The blocks whose scales are searched, and where their values and importance are."""

    values: tl.tensor
    importance: tl.tensor
    blocks: Blocks
    shape: Shape


@triton.jit
def _errors(searched: Searched, scale: tl.tensor, unit: tl.tensor, spec: Spec) -> tl.tensor:
    values, importance, blocks, shape = searched
    inverse = reciprocal(scale, spec.config)
    limit = code_limit(scale, spec.config)
    errors = tl.zeros((scale.shape[0], spec.tile.height * spec.tile.width), tl.float32)
    for step in range(count_steps(shape, spec)):
        elements = find_elements(blocks, step, shape, spec)
        x = load_values(values, elements, shape, spec).to(tl.float32)
        miss = (tl.abs(x) - nearest_magnitude(x * inverse, limit, spec.config.codes) * scale) * unit
        errors = tl.fma(
            miss * tl.load(importance + elements.column, elements.column < shape.columns, 0.0), miss, errors
        )
    return tl.sum(errors, 1, keep_dims=True)


@triton.jit
def search(searched: Searched, start: tl.tensor, factors: Factors, spec: Spec) -> tl.tensor:
    config: tl.constexpr = spec.config
    scale = effective(start, factors, config)
    unit = reciprocal(scale, config)  # errors are counted in codes, so that fp32 can square them at any magnitude
    best, least = start, _errors(searched, scale, unit, spec) * _MARGIN
    for step in range(config.search_range.first, config.search_range.last + 1):
        held = candidate_scale(start, step, config)
        errors = _errors(searched, effective(held, factors, config), unit, spec)
        best, least = tl.where(errors < least, held, best), tl.where(errors < least, errors, least)
    return best
