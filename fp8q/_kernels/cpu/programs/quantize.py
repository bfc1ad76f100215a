"""The quantizing kernel. For each row of blocks it finds the amaxes, chooses the scales, and then makes the codes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fp8q._dtypes import F32, DType
from fp8q._kernels.config import KernelConfig
from fp8q._kernels.cpu.programs.codec import DTypeInfo, absolute, decode, nearest_code, with_sign
from fp8q._kernels.cpu.programs.jit import inline
from fp8q._kernels.cpu.programs.lanes import (
    Vector,
    as_bits,
    as_floats,
    full,
    load,
    maximum,
    multiply_add,
    prefetch,
    store,
    total,
    where,
)
from fp8q._kernels.cpu.programs.loops import over_blocks
from fp8q._kernels.cpu.programs.measure import (
    ErrorSums,
    Sums,
    add_errors,
    add_to,
    amax_bits,
    amax_code,
    unit_for,
    zero_sums,
)
from fp8q._kernels.cpu.programs.scales import (
    ScaleRule,
    absmax_scale,
    candidate_scale,
    code_limit,
    effective,
    stored_scale,
)
from fp8q._kernels.cpu.sizes import LANES, QUANTIZE_SCRATCH_ROWS
from fp8q._kernels.interface import SEARCH_MARGIN, Bytes, Floats
from fp8q._schemes import WHOLE

# The rows of the scratch array, each with one fp32 for every block of a band.
_START, _HELD, _SCALE, _INVERSE, _LIMIT, _KEPT_BITS, _ERROR, _BEST, _LEAST = range(QUANTIZE_SCRATCH_ROWS)

_F32 = DTypeInfo.of(F32)


class _Band(NamedTuple):
    """One row of blocks."""

    values: Bytes
    columns: int
    block_cols: int
    blocks: int
    multiplier: float
    divisor: float
    scratch: Floats


class _Row(NamedTuple):
    """One row of a band, and all that is needed to make its codes."""

    values: Bytes
    codes: Bytes
    scratch: Floats
    unit: float
    info: DTypeInfo
    rule: ScaleRule


@inline
def _get(band: _Band, row: int, at: int) -> Vector:
    return as_floats(load(band.scratch[row], at, at + LANES, 32))


@inline
def _put(band: _Band, row: int, at: int, floats: Vector) -> None:
    store(band.scratch[row], at, at + LANES, 32, as_bits(floats))


@inline
def _set_scales(band: _Band, at: int, held: Vector, rule: ScaleRule) -> None:
    """Put sixteen scales in the scratch array, along with what is needed to make codes from them."""
    scale = effective(held, band.multiplier, band.divisor, rule)
    _put(band, _HELD, at, held)
    _put(band, _SCALE, at, scale)
    _put(band, _INVERSE, at, full(1.0) / scale)
    _put(band, _LIMIT, at, code_limit(scale, rule))
    kept_bits = where(scale > 0, (1 << rule.codes.bits) - 1, full(0))  # a NaN scale gets codes of zero
    _put(band, _KEPT_BITS, at, as_floats(kept_bits))


@inline
def _find_amaxes(band: _Band, info: DTypeInfo) -> int:
    """Leave each block's amax in the scratch array, and return the largest one's bits."""
    amaxes = band.scratch[_START].view(np.int32)
    whole_blocks, ragged = divmod(band.columns, band.block_cols)
    for at in range(0, band.blocks, LANES):
        _put(band, _START, at, full(0.0))
    for row in band.values:
        for block in range(whole_blocks):
            amaxes[block] = max(amaxes[block], amax_code(row, block * band.block_cols, band.block_cols, info))
        if ragged:
            amaxes[whole_blocks] = max(amaxes[whole_blocks], amax_code(row, band.columns - ragged, ragged, info))
    for at in range(0, band.blocks, LANES):
        _put(band, _START, at, decode(as_bits(_get(band, _START, at)), info))
    return amax_bits(amaxes, band.blocks, _F32)


@inline
def _measure_blocks(band: _Band, importance: Floats, unit: float, info: DTypeInfo, rule: ScaleRule) -> None:
    """Leave each block's weighted squared error, under its current scale, in the scratch array."""
    errors = band.scratch[_ERROR]
    for block in range(band.blocks):
        scale, inverse, limit = band.scratch[_SCALE, block], band.scratch[_INVERSE, block], band.scratch[_LIMIT, block]
        start = block * band.block_cols
        stop = min(start + band.block_cols, band.columns)
        sums = full(0.0)
        for row in band.values:
            for at in range(start, stop, LANES):
                x = decode(load(row, at, stop, info.bits), info)
                miss = (absolute(x) - nearest_code(x, inverse, limit, rule.codes)[0] * scale) * unit
                sums = multiply_add(miss * as_floats(load(importance, at, stop, 32)), miss, sums)
        errors[block] = total(sums)


@inline
def _search(band: _Band, importance: Floats, unit: float, info: DTypeInfo, rule: ScaleRule) -> None:
    # Step zero goes first, to set the error that the others must beat, and is skipped when its turn comes.
    for turn in range(rule.first_step - 1, rule.last_step + 1):
        if turn == 0:
            continue
        step = turn if turn >= rule.first_step else 0
        for at in range(0, band.blocks, LANES):
            _set_scales(band, at, candidate_scale(_get(band, _START, at), step, rule), rule)
        _measure_blocks(band, importance, unit, info, rule)
        for at in range(0, band.blocks, LANES):
            held, error = _get(band, _HELD, at), _get(band, _ERROR, at)
            if step:
                better = error < _get(band, _LEAST, at)
                held = where(better, held, _get(band, _BEST, at))
                error = where(better, error, _get(band, _LEAST, at))
            _put(band, _BEST, at, held)
            _put(band, _LEAST, at, error if step else error * SEARCH_MARGIN)
    for at in range(0, band.blocks, LANES):
        _set_scales(band, at, _get(band, _BEST, at), rule)


@over_blocks
def _encode(at: int, stop: int, sums: ErrorSums, given: tuple[_Row, int]) -> ErrorSums:
    """Make the codes, and sum their errors."""
    row, block = given
    info, rule, unit = row.info, row.rule, row.unit
    scale, inverse, limit = row.scratch[_SCALE, block], row.scratch[_INVERSE, block], row.scratch[_LIMIT, block]
    kept_bits = as_bits(full(row.scratch[_KEPT_BITS, block]))
    prefetch(row.values, len(row.values) + at * (info.bits // 8))  # the next row
    x = decode(load(row.values, at, stop, info.bits), info)
    rounded, code = nearest_code(x, inverse, limit, rule.codes)
    store(row.codes, at, stop, rule.codes.bits, with_sign(code, x, rule.codes) & kept_bits)
    return add_errors(sums, absolute(x), rounded * scale, unit)


def quantize_kernel(dtype: DType, config: KernelConfig) -> Callable[..., Any]:
    info, rule = DTypeInfo.of(dtype), ScaleRule.of(config)
    block = config.block
    whole = block == (WHOLE, WHOLE)

    def quantize(values: Bytes, codes: Bytes, scales: Bytes, contexts: Any, scratch: Floats, sums: Sums) -> None:
        factors, importance, row_length = contexts  # a row of `values` may be several short rows, joined
        rows, columns = values.shape[1], values.shape[2] * 8 // info.bits
        block_rows, block_cols = block[0] or rows, block[1] or row_length
        blocks = -(-columns // block_cols)
        for matrix, down in np.ndindex(len(values), -(-rows // block_rows)):
            amax, multiplier, divisor, eps = factors[matrix]
            first_row = down * block_rows
            band_values = values[matrix, first_row : first_row + block_rows]
            band = _Band(band_values, columns, block_cols, blocks, multiplier, divisor, scratch)
            if whole:
                _put(band, _START, 0, full(amax))
            unit = unit_for(scratch[_START].view(np.int32)[0] if whole else _find_amaxes(band, info))
            for at in range(0, blocks, LANES):
                held = absmax_scale(maximum(full(eps), _get(band, _START, at)), multiplier, divisor, rule)
                _set_scales(band, at, held, rule)
                _put(band, _START, at, held)
            if rule.first_step < rule.last_step:
                _search(band, importance[matrix], unit, info, rule)
            for at in range(0, blocks, LANES):
                store(scales[matrix, down], at, blocks, rule.scale_bits, stored_scale(_get(band, _HELD, at), rule))
            for number in range(len(band_values)):
                row = _Row(band_values[number], codes[matrix, first_row + number], scratch, unit, info, rule)
                # Each short row's error is summed on its own, so that the total does not depend on how they are joined.
                for start in range(0, columns, row_length):
                    row_sums = _encode(start, start + row_length, block_cols, zero_sums(), row)
                    add_to(sums[matrix], row_sums, unit)

    return quantize
