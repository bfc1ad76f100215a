"""The quantizing kernel. It takes one band of blocks at a time: maxima, scales, an optional search, then codes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fp8q._dtypes import E4M3, E8M0, F32, DType
from fp8q._kernels.cpu.codec import EXPONENT, NAN, DTypeInfo, absolute, decode, nearest, round_up, with_sign
from fp8q._kernels.cpu.jit import inline, specialised
from fp8q._kernels.cpu.lanes import (
    LANES,
    Vector,
    as_bits,
    as_floats,
    full,
    load,
    maximum,
    minimum,
    multiply_add,
    store,
    swap_pairs,
    total,
    where,
)
from fp8q._kernels.cpu.measure import Sums, add_errors, add_to, amax_bits, unit_for, zero_sums
from fp8q._kernels.interface import SCALE_FLOOR, SEARCH_MARGIN, Bytes, Floats, KernelConfig
from fp8q._schemes import WHOLE

# The rows of the scratch array, each with one fp32 for every block of a band.
SCRATCH_ROWS = 8
_START, _HELD, _SCALE, _INVERSE, _LIMIT, _ERROR, _BEST, _LEAST = range(SCRATCH_ROWS)

_E4M3, _E8M0, _F32 = DTypeInfo.of(E4M3), DTypeInfo.of(E8M0), DTypeInfo.of(F32)


class _Constants(NamedTuple):
    values: DTypeInfo
    codes: DTypeInfo
    held_as: DTypeInfo
    pow2: bool
    e4m3_scales: bool
    scale_bits: int
    ceiling: float


class _Band(NamedTuple):
    values: Bytes
    columns: int
    width: int  # of a block
    blocks: int
    multiplier: float
    divisor: float
    scratch: Floats


@inline
def _get(band: _Band, row: int, at: int) -> Vector:
    return as_floats(load(band.scratch[row], at, at + LANES, 32))


@inline
def _put(band: _Band, row: int, at: int, floats: Vector) -> None:
    store(band.scratch[row], at, at + LANES, 32, as_bits(floats))


@inline
def _adopt(band: _Band, at: int, wanted: Vector, c: _Constants) -> None:
    """Round sixteen wanted scales to what the reader will hold, and derive what making codes needs."""
    if c.e4m3_scales:
        held = nearest(minimum(maximum(wanted, _E4M3.least_step), _E4M3.qmax), _E4M3)[0]
    else:
        held = maximum(wanted, SCALE_FLOOR)
        if c.pow2:
            held = where(held > _E8M0.least_step / 2, round_up(held, _E8M0), full(_E8M0.least_step / 2))
        held = round_up(held, c.held_as)
    held = as_floats(where(as_bits(absolute(wanted)) < EXPONENT, as_bits(held), full(NAN)))
    scale = held * band.multiplier / band.divisor if c.e4m3_scales else held
    limit = full(c.codes.qmax)
    if c.ceiling < np.inf:
        limit, code = nearest(minimum(full(c.ceiling) / scale, limit), c.codes)
        limit = where(limit * scale > c.ceiling, decode(code - 1, c.codes), limit)
    _put(band, _HELD, at, held)
    _put(band, _SCALE, at, scale)
    _put(band, _INVERSE, at, full(1.0) / scale)
    _put(band, _LIMIT, at, limit)


@inline
def _find_maxima(band: _Band, c: _Constants) -> int:
    """Leave each block's amax in the scratch array, and return the largest one's bits."""
    maxima = band.scratch[_START].view(np.int32)
    for at in range(0, band.blocks, LANES):
        _put(band, _START, at, full(0.0))
    for row in band.values:
        for block in range(band.blocks):
            start = block * band.width
            maxima[block] = max(maxima[block], amax_bits(row, start, min(start + band.width, band.columns), c.values))
    return amax_bits(maxima, 0, band.blocks, _F32)


@inline
def _measure_blocks(band: _Band, importance: Floats, unit: float, c: _Constants) -> None:
    errors = band.scratch[_ERROR]
    for block in range(band.blocks):
        scale, inverse, limit = band.scratch[_SCALE, block], band.scratch[_INVERSE, block], band.scratch[_LIMIT, block]
        start = block * band.width
        stop = min(start + band.width, band.columns)
        sums = full(0.0)
        for row in band.values:
            for at in range(start, stop, LANES):
                size = absolute(decode(load(row, at, stop, c.values.bits), c.values))
                miss = (size - nearest(minimum(size * inverse, limit), c.codes)[0] * scale) * unit
                sums = multiply_add(miss * as_floats(load(importance, at, stop, 32)), miss, sums)
        errors[block] = total(sums)


@inline
def _search(band: _Band, importance: Floats, unit: float, search_range: Any, c: _Constants) -> None:
    first, last, stride = search_range
    # Step zero goes first, to set the mark that the others must beat; its own turn on the ladder is skipped.
    for turn in range(first - 1, last + 1):
        if turn == 0:
            continue
        step = turn if turn >= first else 0
        for at in range(0, band.blocks, LANES):
            _adopt(band, at, as_floats(maximum(as_bits(_get(band, _START, at)) + step * stride, 0)), c)
        _measure_blocks(band, importance, unit, c)
        for at in range(0, band.blocks, LANES):
            held, error = _get(band, _HELD, at), _get(band, _ERROR, at)
            if step:
                better = error < _get(band, _LEAST, at)
                held, error = where(better, held, _get(band, _BEST, at)), where(better, error, _get(band, _LEAST, at))
            _put(band, _BEST, at, held)
            _put(band, _LEAST, at, error if step else error * SEARCH_MARGIN)
    for at in range(0, band.blocks, LANES):
        _adopt(band, at, _get(band, _BEST, at), c)


@inline
def _store_scales(band: _Band, scales: Bytes, c: _Constants) -> None:
    for at in range(0, band.blocks, LANES):
        held = _get(band, _HELD, at)
        if c.e4m3_scales:
            stored = where(held > 0, nearest(held, _E4M3)[1], full(0x7F))
        else:
            stored = as_bits(held) >> (23 if c.scale_bits == 8 else 0)
        store(scales, at, band.blocks, c.scale_bits, stored)


@specialised
def quantize_kernel(dtype: DType, config: KernelConfig) -> Callable[..., Any]:
    c = _Constants(
        values=DTypeInfo.of(dtype),
        codes=DTypeInfo.of(config.codes),
        held_as=DTypeInfo.of(config.held_as),
        pow2=config.pow2 or config.scales == E8M0,
        e4m3_scales=config.scales == E4M3,
        scale_bits=config.scales.bits,
        ceiling=config.ceiling,
    )
    block_rows, block_cols = config.block
    whole, swap = config.block == (WHOLE, WHOLE), config.high_nibble_first
    searching, search_range = (
        config.search_range.first < config.search_range.last,
        (*config.search_range[:2], config.search_range.stride),
    )

    def quantize(values: Bytes, codes: Bytes, scales: Bytes, contexts: Any, scratch: Floats, sums: Sums) -> None:
        factors, importance = contexts
        rows, columns = values.shape[1], values.shape[2] * 8 // c.values.bits
        height, width = block_rows or rows, block_cols or columns
        for matrix, down in np.ndindex(len(values), -(-rows // height)):
            amax, multiplier, divisor, eps = factors[matrix]
            top, blocks = down * height, -(-columns // width)
            band = _Band(values[matrix, top : top + height], columns, width, blocks, multiplier, divisor, scratch)
            if whole:
                _put(band, _START, 0, full(amax))
            unit = unit_for(scratch[_START].view(np.int32)[0] if whole else _find_maxima(band, c))
            for at in range(0, band.blocks, LANES):
                wanted = maximum(full(eps), _get(band, _START, at)) / c.codes.qmax
                _adopt(band, at, wanted * divisor / multiplier if c.e4m3_scales else wanted, c)
                _put(band, _START, at, _get(band, _HELD, at))
            if searching:
                _search(band, importance[matrix], unit, search_range, c)
            _store_scales(band, scales[matrix, down], c)
            for row in range(len(band.values)):
                add_to(sums[matrix], _encode_row(band, band.values[row], codes[matrix, top + row], unit, swap, c), unit)

    return quantize


@inline
def _encode_row(band: _Band, values: Bytes, codes: Bytes, unit: float, swap: bool, c: _Constants) -> Any:
    sums = zero_sums()
    for block in range(band.blocks):
        scale, inverse, limit = band.scratch[_SCALE, block], band.scratch[_INVERSE, block], band.scratch[_LIMIT, block]
        usable = -1 if scale > 0 else 0
        start = block * band.width
        stop = min(start + band.width, band.columns)
        for at in range(start, stop, LANES):
            x = decode(load(values, at, stop, c.values.bits), c.values)
            rounded, code = nearest(minimum(absolute(x) * inverse, limit), c.codes)
            code = with_sign(code, x, c.codes) & usable
            store(codes, at, stop, c.codes.bits, swap_pairs(code) if swap else code)
            sums = add_errors(sums, absolute(x), rounded * scale, unit)
    return sums
