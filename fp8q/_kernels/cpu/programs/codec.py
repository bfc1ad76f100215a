"""Conversions between fp32 lanes and any dtype, from the type's bit counts alone."""

from typing import Any, NamedTuple

from fp8q._dtypes import DType
from fp8q._kernels.cpu.programs.jit import inline
from fp8q._kernels.cpu.programs.lanes import (
    Vector,
    as_bits,
    as_floats,
    full,
    maximum,
    minimum,
    multiply_add,
    to_floats,
    where,
)

MAGNITUDE, EXPONENT, NAN = 0x7FFFFFFF, 0x7F800000, 0x7FC00000


class DTypeInfo(NamedTuple):
    """The numbers that a conversion needs of a `DType`, in a form that Numba can compile in."""

    bits: int
    dropped: int  # how many of fp32's mantissa bits it lacks
    least_normal: int  # as fp32 bits; an integer type is all subnormal
    least_step: float
    magic: float  # 2**dropped, with the difference between the two types' exponent biases in its lowest bits
    qmin: float
    qmax: float
    truncated: bool  # it is the upper bits of an fp32
    integer: bool
    negative_zero: bool

    @staticmethod
    def of(dtype: DType) -> "DTypeInfo":
        integer = dtype.exponent_bits == 0
        exponent = dtype.mantissa_bits if integer else 1 - dtype.bias
        dropped = 23 - dtype.mantissa_bits
        rebias = -((127 + exponent) << dtype.mantissa_bits) % 2**dtype.bits
        return DTypeInfo(
            bits=dtype.bits,
            dropped=dropped,
            least_normal=(127 + exponent) << 23,
            least_step=2.0 ** (exponent - dtype.mantissa_bits),
            magic=2.0**dropped * (1 + rebias / 2**23),
            qmin=dtype.qmin,
            qmax=dtype.qmax,
            truncated=dtype.exponent_bits == 8,
            integer=integer,
            negative_zero=dtype.negative_zero,
        )


@inline
def absolute(x: Vector) -> Vector:
    return as_floats(as_bits(x) & MAGNITUDE)


@inline
def nearest(magnitude: Vector, info: DTypeInfo) -> tuple[Vector, Vector]:
    """The type's value nearest to each magnitude, ties to even, and that value's code."""
    binade = full(info.least_normal) if info.integer else maximum(as_bits(magnitude) & EXPONENT, info.least_normal)
    # Near binade * magic, fp32's own spacing is the type's, so the addition does the rounding.
    shifted = multiply_add(as_floats(binade), full(info.magic), magnitude)
    value = multiply_add(as_floats(binade), full(-info.magic), shifted)
    # The lowest bits of `shifted` count the type's steps, and those of `magic` correct the exponent's bias.
    code = as_bits(shifted) + (binade >> info.dropped)
    return value, code & ((1 << info.bits) - 1)


@inline
def nearest_code(x: Vector, inverse: Any, limit: Any, info: DTypeInfo) -> tuple[Vector, Vector]:
    """The magnitude of the code nearest to `x * inverse`, at most `limit`: as a value, and as bits without a sign."""
    magnitude = minimum(absolute(x) * inverse, limit)
    if info.qmin < -info.qmax:
        magnitude = where(x < 0, magnitude, minimum(magnitude, info.qmax))
    return nearest(magnitude, info)


@inline
def with_sign(code: Vector, signed: Vector, info: DTypeInfo) -> Vector:
    """A magnitude's code, given the sign of the floats in `signed`."""
    if info.integer:
        return where(as_bits(signed) < 0, code * -1, code)
    coded = code | as_bits(signed) >> 31 << (info.bits - 1)
    return coded if info.negative_zero else where(code == 0, code, coded)


@inline
def decode(code: Vector, info: DTypeInfo) -> Vector:
    """The fp32 value of each zero-extended code."""
    if info.truncated:
        return as_floats(code << info.dropped)
    sign = 1 << (info.bits - 1)
    if info.integer:
        return to_floats((code & (sign - 1)) - (code & sign))
    magnitude = code & (sign - 1)
    normal = as_floats((magnitude << info.dropped) + (info.least_normal - (1 << 23)))
    # A subnormal code has no leading one. Its value is below `normal`, and for any other code this is not.
    subnormal = multiply_add(normal, full(2.0), as_floats(full(info.least_normal)) * -1.0)
    bits = as_bits(minimum(normal, subnormal))
    bits = where(normal > info.qmax, bits | EXPONENT, bits)
    if not info.negative_zero:
        bits = where(code == sign, NAN, bits)
    return as_floats(bits | (code & sign) << (32 - info.bits))


@inline
def narrow(x: Vector, info: DTypeInfo) -> Vector:
    """fp32 as the bits of bf16, fp16 or fp32. Finite values stay finite."""
    magnitude = as_bits(x) & MAGNITUDE
    held = minimum(as_floats(magnitude), info.qmax)
    if not info.truncated:
        code = nearest(held, info)[1]
    elif info.dropped:
        code = (as_bits(held) + (as_bits(held) >> info.dropped & 1) + ((1 << (info.dropped - 1)) - 1)) >> info.dropped
    else:
        code = as_bits(held)
    not_finite = magnitude >> info.dropped & ((1 << (info.bits - 1)) - 1)
    return with_sign(where(magnitude < EXPONENT, code, not_finite), x, info)


@inline
def round_up(magnitude: Vector, info: DTypeInfo) -> Vector:
    """The least value of the type that is not below each magnitude."""
    if info.truncated:
        spare = (1 << info.dropped) - 1
        return as_floats((as_bits(magnitude) + spare) & ~spare)
    value, code = nearest(magnitude, info)
    return where(value < magnitude, decode(code + 1, info), value)
