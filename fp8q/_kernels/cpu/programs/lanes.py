"""Sixteen-lane vectors for Numba.

Numba's own vectorizer gives up on blocks of 16 or 32 and on float reductions, so the kernels use explicit vectors.
LLVM lowers these to AVX-512, AVX2 or NEON. A scalar beside a vector is broadcast; `>>` does not extend the sign.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fp8q._kernels.cpu.sizes import LANES

_I32 = ir.IntType(32)

Vector = Any  # exists only inside compiled code


class _Lanes(types.Type):
    def __init__(self, scalar: types.Type) -> None:
        self.scalar = scalar
        super().__init__(f"lanes({scalar})")


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.scalar).get_value_type(), LANES))


_FLOATS, _INTS, _MASK = _Lanes(types.float32), _Lanes(types.int32), _Lanes(types.boolean)
_SHORTS = _Lanes(types.int16)


def _shuffle(builder: ir.IRBuilder, first: ir.Value, order: Any, second: ir.Value = None) -> ir.Value:
    return builder.shuffle_vector(first, second or first, ir.Constant(ir.VectorType(_I32, len(order)), list(order)))


def _splat(builder: ir.IRBuilder, scalar: ir.Value, count: int = LANES) -> ir.Value:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, _I32(0))
    return _shuffle(builder, single, [0] * count)


def _operands(context: Any, builder: ir.IRBuilder, kinds: Any, values: Any, kind: _Lanes) -> list[ir.Value]:
    return [
        value if isinstance(given, _Lanes) else _splat(builder, context.cast(builder, value, given, kind.scalar))
        for given, value in zip(kinds, values, strict=True)
    ]


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value, **options: Any) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments, **options)


def _define(operation: Callable[..., Any], emit: Callable[..., ir.Value], result: _Lanes | None = None) -> None:
    """Teach Numba a binary operator whose left side is a vector."""

    @type_callable(operation)
    def infer(context: Any) -> Any:
        return lambda left, right: (result or left) if isinstance(left, _Lanes) else None

    @lower_builtin(operation, _Lanes, _Lanes)
    @lower_builtin(operation, _Lanes, types.Number)
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        kind = signature.args[0]
        return emit(builder, kind == _FLOATS, *_operands(context, builder, signature.args, values, kind))


def _arithmetic(for_floats: str, for_ints: str) -> Callable[..., ir.Value]:
    return lambda builder, floats, a, b: getattr(builder, for_floats if floats else for_ints)(a, b)


def _comparison(sign: str) -> Callable[..., ir.Value]:
    return lambda builder, floats, a, b: (builder.fcmp_ordered if floats else builder.icmp_signed)(sign, a, b)


def _pick(sign: str) -> Callable[..., ir.Value]:
    return lambda builder, floats, a, b: builder.select(_comparison(sign)(builder, floats, a, b), a, b)


def minimum(a: Vector, b: Any) -> Vector:
    """The smaller of each pair of lanes. It is `b` where either is NaN, which is one instruction on x86."""


def maximum(a: Vector, b: Any) -> Vector:
    """The larger of each pair of lanes, and `b` where either is NaN."""


_define(operator.add, _arithmetic("fadd", "add"))
_define(operator.sub, _arithmetic("fsub", "sub"))
_define(operator.mul, _arithmetic("fmul", "mul"))
_define(operator.truediv, _arithmetic("fdiv", ""))
_define(operator.and_, _arithmetic("", "and_"))
_define(operator.or_, _arithmetic("", "or_"))
_define(operator.lshift, _arithmetic("", "shl"))
_define(operator.rshift, _arithmetic("", "lshr"))
_define(operator.lt, _comparison("<"), _MASK)
_define(operator.gt, _comparison(">"), _MASK)
_define(operator.ge, _comparison(">="), _MASK)
_define(operator.eq, _comparison("=="), _MASK)
_define(minimum, _pick("<"))
_define(maximum, _pick(">"))


def _unary(result: types.Type, emit: Callable[..., ir.Value]) -> Any:
    @intrinsic
    def operation(typing: Any, value: Any) -> Any:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            return emit(builder, values[0], context.get_value_type(result))

        return result(value), lower

    return operation


as_bits = _unary(_INTS, lambda builder, x, kind: builder.bitcast(x, kind))
as_floats = _unary(_FLOATS, lambda builder, x, kind: builder.bitcast(x, kind))
to_floats = _unary(_FLOATS, lambda builder, x, kind: builder.sitofp(x, kind))
largest = _unary(types.int32, lambda builder, x, kind: _call(builder, "llvm.vector.reduce.smax.v16i32", kind, x))
to_shorts = _unary(_SHORTS, lambda builder, x, kind: builder.trunc(x, kind))
largest_short = _unary(types.uint16, lambda builder, x, kind: _call(builder, "llvm.vector.reduce.umax.v16i16", kind, x))
total = _unary(
    types.float32,
    lambda builder, x, kind: _call(builder, "llvm.vector.reduce.fadd.v16f32", kind, kind(0), x, fastmath=["reassoc"]),
)


@intrinsic
def full(typing: Any, scalar: Any) -> Any:
    kind = _FLOATS if isinstance(scalar, types.Float) else _INTS
    return kind(scalar), lambda context, builder, sig, values: _operands(context, builder, sig.args, values, kind)[0]


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.select(*_operands(context, builder, signature.args, values, otherwise))

    return otherwise(mask, chosen, otherwise), lower


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, fused where the CPU can. It rounds alike on every CPU only if a * b is exact."""
    return a(a, b, c), lambda _, builder, sig, values: _call(builder, "llvm.fmuladd.v16f32", values[0].type, *values)


def _stored_type(bits: int) -> ir.VectorType:
    return ir.VectorType(ir.IntType(max(bits, 8)), LANES * min(bits, 8) // 8)


def _widen(builder: ir.IRBuilder, stored: ir.Value, bits: int) -> ir.Value:
    wide = builder.zext(stored, ir.VectorType(_I32, stored.type.count))
    if bits > 4:
        return wide
    low, high = builder.and_(wide, wide.type(15)), builder.lshr(wide, wide.type(4))
    return _shuffle(builder, low, [lane // 2 + lane % 2 * LANES // 2 for lane in range(LANES)], high)


def _narrow(builder: ir.IRBuilder, wide: ir.Value, bits: int) -> ir.Value:
    if bits == 4:
        low, high = (_shuffle(builder, wide, range(first, LANES, 2)) for first in (0, 1))
        wide = builder.or_(low, builder.shl(high, high.type(4)))
    return builder.trunc(wide, _stored_type(bits))


def _access(context: Any, builder: ir.IRBuilder, signature: Any, values: Any, emit: Callable[..., None]) -> None:
    """Call `emit(bits, pointer, None)` for a whole vector, or with the count of bytes for the row's ragged end."""
    row, at, stop, bits = values[:4]
    start = builder.bitcast(context.make_array(signature.args[0])(context, builder, row).data, cgutils.voidptr_t)
    count = builder.sub(stop, at)
    for width in (4, 8, 16, 32):  # `bits` is a constant once inlined, so LLVM keeps one of these
        with builder.if_then(builder.icmp_signed("==", bits, bits.type(width))):
            offset = builder.lshr(at, at.type(1)) if width == 4 else builder.mul(at, at.type(width // 8))
            pointer = builder.bitcast(builder.gep(start, [offset]), _stored_type(width).as_pointer())
            with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, ragged):
                with whole:
                    emit(width, pointer, None)
                with ragged:
                    size = builder.add(builder.mul(count, count.type(width)), count.type(7))
                    emit(width, pointer, builder.lshr(size, count.type(3)))


@intrinsic
def load(typing: Any, row: Any, at: Any, stop: Any, bits: Any) -> Any:
    """Items `at` onward of a row of `bits`-wide items, zero-extended. Lanes from `stop` on are zero."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        result = cgutils.alloca_once(builder, context.get_value_type(_INTS))

        def emit(bits: int, pointer: ir.Value, size: ir.Value) -> None:
            if size is not None:
                padded = cgutils.alloca_once_value(builder, _stored_type(bits)(None))
                cgutils.raw_memcpy(builder, padded, pointer, size, 1)
                pointer = padded
            builder.store(_widen(builder, builder.load(pointer, align=1), bits), result)

        _access(context, builder, signature, values, emit)
        return builder.load(result)

    return _INTS(row, types.int64, types.int64, types.int64), lower


@intrinsic
def store(typing: Any, row: Any, at: Any, stop: Any, bits: Any, items: Any) -> Any:
    """The inverse of `load`. Nothing from `stop` on is written."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        def emit(bits: int, pointer: ir.Value, size: ir.Value) -> None:
            stored = _narrow(builder, values[4], bits)
            if size is None:
                builder.store(stored, pointer, align=1)
            else:
                cgutils.raw_memcpy(builder, pointer, cgutils.alloca_once_value(builder, stored), size, 1)

        _access(context, builder, signature, values, emit)

    return types.void(row, types.int64, types.int64, types.int64, _INTS), lower


@intrinsic
def prefetch(typing: Any, row: Any, offset: Any) -> Any:
    """Ask the cache for the line `offset` bytes into a row. The offset may lie past the row's end."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        line = builder.gep(context.make_array(row)(context, builder, values[0]).data, [values[1]])
        read, second_level, data = _I32(0), _I32(2), _I32(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, read, second_level, data)

    return types.void(row, types.int64), lower


@intrinsic
def transpose_square(typing: Any, source: Any, target: Any) -> Any:
    """Write the transpose of one matrix's first 16×16 items to another's. Items within a row must adjoin."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        vector = ir.VectorType(context.get_data_type(source.dtype), LANES).as_pointer()

        def rows(kind: Any, value: ir.Value) -> list[ir.Value]:
            array = context.make_array(kind)(context, builder, value)
            start, stride = builder.bitcast(array.data, cgutils.voidptr_t), builder.extract_value(array.strides, 0)
            offsets = (builder.mul(stride, stride.type(row)) for row in range(LANES))
            return [builder.bitcast(builder.gep(start, [offset]), vector) for offset in offsets]

        half = LANES // 2
        order = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
        square = [builder.load(row, align=1) for row in rows(source, values[0])]
        for _ in range(half.bit_length()):  # each round of interleaving rotates an item's row-and-column bits by one
            pairs = zip(square[:half], square[half:], strict=True)
            square = [_shuffle(builder, a, order[at : at + LANES], b) for a, b in pairs for at in (0, LANES)]
        for row, items in zip(rows(target, values[1]), square, strict=True):
            builder.store(items, row, align=1)

    return types.void(source, target), lower
