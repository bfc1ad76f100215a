"""Number types as plain data, so that planning needs no torch and kernels need no branch for each type."""

from typing import NamedTuple


class DType(NamedTuple):
    """A number type. With `exponent_bits == 0` it is a two's complement integer."""

    name: str  # as safetensors spells it
    torch_name: str
    bits: int
    exponent_bits: int
    mantissa_bits: int
    bias: int
    qmax: float  # the largest finite value
    negative_zero: bool = True
    full_range: bool = False  # an integer type whose codes go one further below zero than above it

    @property
    def qmin(self) -> float:
        """The least value that a code takes."""
        return -self.qmax - self.full_range

    @property
    def half_range(self) -> float:
        """The absmax scale is amax divided by this: qmax for a symmetric type, and 7.5 for int4."""
        return (self.qmax - self.qmin) / 2

    @property
    def container(self) -> str:
        """The safetensors dtype that fp8q stores it in. Loaders want E8M0 and 4-bit codes as plain bytes."""
        return "U8" if self.name in ("F4", "I4", "F8_E8M0") else self.name

    @property
    def ceiling(self) -> float:
        """The largest fp32 value that still rounds to a finite value of this float type."""
        exponent = 2**self.exponent_bits - 2 - self.bias
        if self.mantissa_bits == 23:
            return self.qmax
        return self.qmax + 2.0 ** (exponent - self.mantissa_bits - 1) - 2.0 ** (exponent - 23)

    def row_bytes(self, columns: int) -> int:
        """The bytes that a row takes. A packed row of odd length ends in a zero nibble."""
        return (columns * self.bits + 7) // 8


F32 = DType("F32", "float32", 32, 8, 23, 127, (2 - 2.0**-23) * 2.0**127)
BF16 = DType("BF16", "bfloat16", 16, 8, 7, 127, (2 - 2.0**-7) * 2.0**127)
F16 = DType("F16", "float16", 16, 5, 10, 15, 65504.0)

E4M3 = DType("F8_E4M3", "float8_e4m3fn", 8, 4, 3, 7, 448.0)
E4M3FNUZ = DType("F8_E4M3FNUZ", "float8_e4m3fnuz", 8, 4, 3, 8, 240.0, negative_zero=False)
E5M2 = DType("F8_E5M2", "float8_e5m2", 8, 5, 2, 15, 57344.0)
E5M2FNUZ = DType("F8_E5M2FNUZ", "float8_e5m2fnuz", 8, 5, 2, 16, 57344.0, negative_zero=False)
E2M1 = DType("F4", "float4_e2m1fn_x2", 4, 2, 1, 1, 6.0)
INT8 = DType("I8", "int8", 8, 0, 7, 0, 127.0, negative_zero=False)
INT4 = DType("I4", "int4", 4, 0, 3, 0, 7.0, negative_zero=False, full_range=True)

E8M0 = DType("F8_E8M0", "float8_e8m0fnu", 8, 8, 0, 127, 2.0**127, negative_zero=False)

FLOATS = {dtype.name: dtype for dtype in (BF16, F16, F32)}
BYTE_CODES = {dtype.name: dtype for dtype in (E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, INT8)}
