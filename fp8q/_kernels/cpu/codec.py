"""Conversions between fp32 lanes and any element type, from the type's bit counts alone."""

from typing import NamedTuple

from fp8q._elements import Element
from fp8q._kernels.cpu.jit import inline
from fp8q._kernels.cpu.lanes import Vector, as_bits, as_floats, maximum, minimum, to_floats, where

MAGNITUDE, EXPONENT, NAN = 0x7FFFFFFF, 0x7F800000, 0x7FC00000


class Grid(NamedTuple):
    """An element type as the numbers that a conversion needs."""

    bits: int
    dropped: int  # how many of fp32's mantissa bits it lacks
    least_normal: int  # as fp32 bits; an integer type is all subnormal
    least_step: float
    top: float
    truncated: bool  # it is the upper bits of an fp32
    integer: bool
    negative_zero: bool

    @staticmethod
    def of(element: Element) -> "Grid":
        integer = element.exponent_bits == 0
        exponent = element.mantissa_bits if integer else 1 - element.bias
        return Grid(
            bits=element.bits,
            dropped=23 - element.mantissa_bits,
            least_normal=(127 + exponent) << 23,
            least_step=2.0 ** (exponent - element.mantissa_bits),
            top=element.top,
            truncated=element.exponent_bits == 8,
            integer=integer,
            negative_zero=element.negative_zero,
        )


@inline
def absolute(x: Vector) -> Vector:
    return as_floats(as_bits(x) & MAGNITUDE)


@inline
def nearest(size: Vector, grid: Grid) -> tuple[Vector, Vector]:
    """The grid's value nearest to a magnitude, ties to even, and its code."""
    binade = maximum(as_bits(size) & EXPONENT, grid.least_normal)
    # At this magnitude fp32's own spacing is the grid's, so the addition does the rounding.
    magic = binade + (grid.dropped << 23)
    shifted = size + as_floats(magic)
    return shifted - as_floats(magic), as_bits(shifted) - magic + ((binade - grid.least_normal) >> grid.dropped)


@inline
def with_sign(code: Vector, signed: Vector, grid: Grid) -> Vector:
    """A magnitude's code, given the sign of the floats in `signed`."""
    if grid.integer:
        return where(as_bits(signed) < 0, code * -1, code)
    coded = code | as_bits(signed) >> 31 << (grid.bits - 1)
    return coded if grid.negative_zero else where(code == 0, code, coded)


@inline
def decode(code: Vector, grid: Grid) -> Vector:
    if grid.truncated:
        return as_floats(code << grid.dropped)
    sign = 1 << (grid.bits - 1)
    if grid.integer:
        return to_floats((code & (sign - 1)) - (code & sign))
    size = code & (sign - 1)
    normal = (size << grid.dropped) + (grid.least_normal - (1 << 23))
    normal = where(as_floats(normal) > grid.top, normal | EXPONENT, normal)
    bits = where(size < 1 << (23 - grid.dropped), as_bits(to_floats(size) * grid.least_step), normal)
    if not grid.negative_zero:
        bits = where(code == sign, NAN, bits)
    return as_floats(bits | (code & sign) << (32 - grid.bits))


@inline
def narrow(x: Vector, grid: Grid) -> Vector:
    """fp32 as the bits of bf16, fp16 or fp32. Finite values stay finite."""
    size = as_bits(x) & MAGNITUDE
    held = minimum(as_floats(size), grid.top)
    if not grid.truncated:
        code = nearest(held, grid)[1]
    elif grid.dropped:
        code = (as_bits(held) + (as_bits(held) >> grid.dropped & 1) + ((1 << (grid.dropped - 1)) - 1)) >> grid.dropped
    else:
        code = as_bits(held)
    return with_sign(where(size < EXPONENT, code, size >> grid.dropped & ((1 << (grid.bits - 1)) - 1)), x, grid)


@inline
def round_up(size: Vector, grid: Grid) -> Vector:
    if grid.truncated:
        spare = (1 << grid.dropped) - 1
        return as_floats((as_bits(size) + spare) & ~spare)
    value, code = nearest(size, grid)
    return where(value < size, decode(code + 1, grid), value)
