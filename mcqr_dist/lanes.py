"""Sixteen single-precision numbers at once, for kernels whose loops are too short for LLVM to vectorise by itself.

LLVM maps them to whatever vectors the processor has. These functions exist only inside kernels, and check no bounds.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

WIDTH = 16
_VECTOR, _PLACES = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(ir.IntType(32), WIDTH)
_intrinsic: Callable[..., Any] = intrinsic  # Numba's annotations count an argument that callers do not pass


class _Lanes(types.Type):
    pass


_LANES = _Lanes("Lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _pure(result: types.Type, *takes: types.Type) -> Callable[[Callable[..., ir.Value]], Any]:
    """Makes a function for kernels out of one that writes its instructions."""

    def define(emit: Callable[..., ir.Value]) -> Any:
        typed = result(*takes), lambda context, builder, _, given: emit(builder, *given)
        return _intrinsic([lambda _, a: typed, lambda _, a, b: typed, lambda _, a, b, c: typed][len(takes) - 1])

    return define


def _spread(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    first = builder.insert_element(_VECTOR(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _PLACES(None))


def _larger(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _folded(builder: ir.IRBuilder, values: ir.Value, join: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
    """Join the two halves until one number is left."""
    while half := values.type.count // 2:
        places = ir.VectorType(ir.IntType(32), half)
        values = join(*(builder.shuffle_vector(values, values, places([*range(at, at + half)])) for at in (0, half)))
    return builder.extract_element(values, ir.IntType(32)(0))


def _address(context: Any, builder: ir.IRBuilder, kind: types.Array, array: ir.Value, at: ir.Value) -> ir.Value:
    start = context.make_array(kind)(context, builder, array).data
    return builder.gep(builder.bitcast(start, _VECTOR.as_pointer()), [at])


@_intrinsic
def load(_: object, array: types.Array, at: types.Integer) -> object:
    """Run number `at` of a contiguous array of float32."""

    def emit(context: Any, builder: ir.IRBuilder, _: object, given: list[ir.Value]) -> ir.Value:
        return builder.load(_address(context, builder, array, *given), align=4)

    return _LANES(array, types.intp), emit


@_intrinsic
def store(_: object, array: types.Array, at: types.Integer, values: _Lanes) -> object:
    def emit(context: Any, builder: ir.IRBuilder, _: object, given: list[ir.Value]) -> None:
        builder.store(given[2], _address(context, builder, array, *given[:2]), align=4)

    return types.none(array, types.intp, values), emit


spread = _pure(_LANES, types.float32)(_spread)
larger = _pure(_LANES, _LANES, _LANES)(_larger)


@_pure(_LANES, _LANES, _LANES, types.float32)
def plus_times(builder: ir.IRBuilder, start: ir.Value, values: ir.Value, factor: ir.Value) -> ir.Value:
    return builder.fadd(start, builder.fmul(values, _spread(builder, factor), flags=["contract"]), flags=["contract"])


@_pure(_LANES, _LANES, _LANES, types.float32)
def plus_excess(builder: ir.IRBuilder, start: ir.Value, values: ir.Value, cut: ir.Value) -> ir.Value:
    """start + max(values - cut, 0)."""
    return builder.fadd(start, _larger(builder, builder.fsub(values, _spread(builder, cut)), _VECTOR(None)))


@_pure(types.float32, _LANES)
def largest(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    return _folded(builder, values, lambda left, right: _larger(builder, left, right))


@_pure(types.float32, _LANES)
def total(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    return _folded(builder, values, builder.fadd)


@_pure(types.int64, _LANES, types.float32)
def above(builder: ir.IRBuilder, values: ir.Value, cut: ir.Value) -> ir.Value:
    """A bit for each lane that exceeds the cut."""
    flags = builder.fcmp_ordered(">", values, _spread(builder, cut))
    return builder.zext(builder.bitcast(flags, ir.IntType(WIDTH)), ir.IntType(64))


@_pure(types.int64, types.int64)
def count_bits(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.ctpop(bits)


@_pure(types.int64, types.int64)
def lowest_bit(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """Its place, or 64 if there is none."""
    return builder.cttz(bits, ir.IntType(1)(0))


@_pure(types.int64, types.int64)
def highest_bit(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """Its place, or -1 if there is none."""
    return builder.sub(bits.type(63), builder.ctlz(bits, ir.IntType(1)(0)))
