"""Vectors and pointers for Numba, which has neither.

A vector is ``LANES`` float32 values: two hardware registers on x86, four on Arm. LLVM picks the instructions. Nothing
here reorders arithmetic, so a kernel's bits follow from the order its source gives.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from polystage.platforms.cpu.jit import Compiled, by_types, routine

Vector: TypeAlias = Any
Pointer: TypeAlias = Any

_FEATURES = numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
LANES = 32 if "+avx512f" in _FEATURES else 16

# Element types for ``pointer``. Numba has no 16-bit floats, so integers of that size stand for them.
F32, I64 = np.float32(0), np.int64(0)
BF16, F16 = np.uint16(0), np.int16(0)
U8 = np.uint8(0)
# The kinds of code that ``decode`` reads, as the packing of that name defines them.
CODES = {"fp8": U8, "int8": np.int8(0), "int4": np.uint32(0), "mxfp4": np.int32(0)}

_I8, _I32 = ir.IntType(8), ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_I32, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Vector")


vector = _VectorType()
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def primitive(define: Callable[..., Any]) -> Compiled:
    """An operation given as a function from argument types to a signature and an LLVM emitter."""
    return intrinsic(prefer_literal=True)(define)


def _fixed(signature: Any) -> Callable[[Callable[..., Any]], Compiled]:
    """An operation of one signature, given as ``emit(builder, *values)``."""

    def decorate(emit: Callable[..., Any]) -> Compiled:
        def lower(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
            result = emit(builder, *values)
            return context.get_dummy_value() if result is None else result

        arities: list[Callable[..., Any]] = [
            lambda _, a: (signature, lower),
            lambda _, a, b: (signature, lower),
            lambda _, a, b, c: (signature, lower),
        ]
        return intrinsic(arities[len(signature.args) - 1])

    return decorate


def _llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


def _shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: Any) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def emit_splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, _I32(0))
    return _shuffle(builder, single, single, [0] * LANES)


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return _llvm(builder, f"fmuladd.v{LANES}f32", _FLOATS, a, b, c)


def _first(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """A mask of the first ``count`` lanes."""
    return builder.icmp_signed("<", _INTS(list(range(LANES))), emit_splat(builder, builder.trunc(count, _I32)))


def _read(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


# Pointers


@primitive
def pointer(_: Any, address: Any, element: Any) -> Any:
    """``address`` as a pointer to values of the type of ``element``."""
    kind = types.CPointer(element)
    return kind(types.int64, element), lambda c, builder, _, args: builder.inttoptr(args[0], c.get_value_type(kind))


@primitive
def address_of(_: Any, place: Any) -> Any:
    return types.int64(place), lambda _, builder, __, args: builder.ptrtoint(args[0], ir.IntType(64))


@primitive
def stack(_: Any, count: Any, element: Any) -> Any:
    """Room for ``count`` values, a constant, that lasts until the calling function returns."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, __: Any) -> ir.Value:
        room = cgutils.alloca_once(builder, context.get_data_type(element), size=count.literal_value)
        room.align = 64
        return room

    return types.CPointer(element)(count, element), emit


def _operator(symbol: Any, left: Any, right: Any, emit: Callable[..., Any]) -> None:
    """Give ``a <symbol> b`` a meaning, of the type of ``a``, for operands of these two classes of type."""
    type_callable(symbol)(lambda _: lambda a, b: a if isinstance(a, left) and isinstance(b, right) else None)
    lower_builtin(symbol, left, right)(lambda _, builder, __, args: emit(builder, *args))


_operator(operator.add, types.CPointer, types.Integer, lambda builder, place, count: builder.gep(place, [count]))


@_fixed(types.void(types.int64))
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Start moving a line into the second-level cache. A bad address is harmless."""
    _llvm(builder, "prefetch.p0", ir.VoidType(), builder.inttoptr(address, cgutils.voidptr_t), *map(_I32, (0, 2, 1)))


# Loads and stores

_FLOAT_POINTER = types.CPointer(types.float32)


@primitive
def load(_: Any, place: Any) -> Any:
    """``LANES`` values, widened to float32. Bytes are codes, as in ``decode``.

    bfloat16 is expected with lanes i and i + LANES / 2 side by side, so that a shift and a mask widen it.
    """

    def emit(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        if place.dtype == types.uint16:
            words = ir.VectorType(_I32, LANES // 2)
            pairs = _read(builder, args[0], words)
            low, high = builder.shl(pairs, words(16)), builder.and_(pairs, words(-65536))
            return builder.bitcast(_shuffle(builder, low, high, range(LANES)), _FLOATS)
        if place.dtype == types.int16:
            return builder.fpext(_read(builder, args[0], ir.VectorType(ir.HalfType(), LANES)), _FLOATS)
        if place.dtype.bitwidth == 8:
            return _widen_bytes(builder, args[0], place.dtype)
        return _read(builder, args[0], _FLOATS)

    return vector(place), emit


def _widen_bytes(builder: ir.IRBuilder, place: ir.Value, code: Any) -> ir.Value:
    codes = _read(builder, place, ir.VectorType(_I8, LANES))
    if code == types.int8:
        return builder.sitofp(codes, _FLOATS)
    shorts = ir.VectorType(ir.IntType(16), LANES)
    halves = builder.and_(builder.shl(builder.sext(codes, shorts), shorts(7)), shorts(~0x4000))
    return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)


def _sixteenths(builder: ir.IRBuilder, words: ir.Value) -> ir.Value:
    """``2**19 + words / 16``, for words below 256: at that size, a float's last bit is worth a sixteenth."""
    return builder.bitcast(builder.or_(words, _INTS((127 + 19) << 23)), _FLOATS)


@primitive
def _load_exponents(_: Any, place: Any) -> Any:
    def emit(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        exponents = builder.zext(_read(builder, args[0], ir.VectorType(_I8, LANES)), _INTS)
        return builder.bitcast(builder.shl(exponents, _INTS(23)), _FLOATS)

    return vector(place), emit


@by_types
def load_scales(place: Any) -> Any:
    """As ``load``, but a byte is the exponent of a float32."""
    return (lambda place: _load_exponents(place)) if place.dtype == types.uint8 else (lambda place: load(place))


@primitive
def load_zeros(_: Any, address: Any, code: Any) -> Any:
    """``LANES`` zero points as ``decode`` wants them. Nothing is read for a kind of code that has none."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        if code != types.uint32:
            return _FLOATS(0.0)
        zeros = _read(builder, builder.inttoptr(args[0], cgutils.voidptr_t), ir.VectorType(_I8, LANES))
        return _sixteenths(builder, builder.zext(zeros, _INTS))

    return vector(types.int64, code), emit


@primitive
def decode(_: Any, address: Any, code: Any, zeros: Any) -> Any:
    """``LANES`` codes less their zeros, exactly. Floats come out too small by their entry in ``GAINS``.

    Four bits are expected with lane i in the low half of a byte and lane i + LANES / 2 in the high half.
    """

    def emit(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        place = builder.inttoptr(args[0], cgutils.voidptr_t)
        if code == types.int32:
            half, whole = (ir.VectorType(ir.IntType(16), count) for count in (LANES // 2, LANES))
            pairs = builder.zext(_read(builder, place, ir.VectorType(_I8, LANES // 2)), half)
            tops = _shuffle(builder, builder.shl(pairs, half(12)), builder.shl(pairs, half(8)), range(LANES))
            fields = builder.and_(builder.ashr(tops, whole(3)), whole(~0x71FF))
            return builder.fpext(builder.bitcast(fields, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)
        if code == types.uint32:
            words = ir.VectorType(_I32, LANES // 2)
            pairs = builder.zext(_read(builder, place, ir.VectorType(_I8, LANES // 2)), words)
            both = _shuffle(builder, builder.shl(pairs, words(4)), pairs, range(LANES))
            return builder.fsub(_sixteenths(builder, builder.and_(both, _INTS(0xF0))), args[2])
        return _widen_bytes(builder, place, code)

    return vector(types.int64, code, vector), emit


@_fixed(types.void(_FLOAT_POINTER, vector))
def store(builder: ir.IRBuilder, place: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(place, _FLOATS.as_pointer()), align=1)


@_fixed(vector(_FLOAT_POINTER, types.int64, types.float32))
def load_some(builder: ir.IRBuilder, place: ir.Value, count: ir.Value, filler: ir.Value) -> ir.Value:
    """At most ``count`` values, then ``filler``. Memory beyond them is not touched."""
    mask, rest = _first(builder, count), emit_splat(builder, filler)
    return _llvm(builder, f"masked.load.v{LANES}f32.p0", _FLOATS, place, _I32(4), mask, rest)


@routine
def store_some(place: Pointer, count: int, value: Vector) -> None:
    """At most ``count`` lanes. Masked stores are slow on some processors, so a short one goes through the stack."""
    if count >= LANES:
        store(place, value)
    else:
        spill = stack(LANES, F32)
        store(spill, value)
        for lane in range(count):
            place[lane] = spill[lane]


# Arithmetic

splat = _fixed(vector(types.float32))(emit_splat)
fma = _fixed(vector(vector, vector, vector))(emit_fma)
_operator(operator.add, _VectorType, _VectorType, ir.IRBuilder.fadd)
_operator(operator.sub, _VectorType, _VectorType, ir.IRBuilder.fsub)
_operator(operator.mul, _VectorType, _VectorType, ir.IRBuilder.fmul)
_operator(operator.truediv, _VectorType, _VectorType, ir.IRBuilder.fdiv)


@_fixed(vector(vector, vector))
def larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Lane by lane; ``b`` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@_fixed(vector(vector, vector, vector))
def where_at_least(builder: ir.IRBuilder, x: ir.Value, floor: ir.Value, value: ir.Value) -> ir.Value:
    """``value``, but zero in the lanes where ``x`` is below ``floor``."""
    return builder.select(builder.fcmp_ordered("<", x, floor), _FLOATS(0.0), value)


def _fold(builder: ir.IRBuilder, value: ir.Value, join: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
    while (half := value.type.count // 2) > 0:
        value = join(
            _shuffle(builder, value, value, range(half)), _shuffle(builder, value, value, range(half, 2 * half))
        )
    return builder.extract_element(value, _I32(0))


@_fixed(types.float32(vector))
def total(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return _fold(builder, value, builder.fadd)


@_fixed(types.float32(vector))
def largest(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return _fold(builder, value, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@_fixed(vector(vector))
def exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Within two units in the last place. Zero below -87, so that no denormal slows what follows; NaN stays NaN."""

    def constant(value: float) -> ir.Value:
        return _FLOATS(float(np.float32(value)))

    tiny = builder.fcmp_ordered("<", x, constant(-87))
    x = builder.select(builder.fcmp_ordered(">", x, constant(88)), constant(88), x)
    x = builder.select(tiny, constant(0), x)
    # x = n ln 2 + r. Adding 1.5 * 2**23 rounds n and leaves it in the low bits; ln 2 is taken in two parts.
    shifted = emit_fma(builder, x, constant(1 / np.log(2)), constant(1.5 * 2**23))
    n = builder.fsub(shifted, constant(1.5 * 2**23))
    r = emit_fma(builder, n, constant(355 / 512 - np.log(2)), emit_fma(builder, n, constant(-355 / 512), x))
    series = constant(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = emit_fma(builder, series, r, constant(1 / factorial))
    power = builder.shl(builder.add(builder.bitcast(shifted, _INTS), _INTS(127)), _INTS(23))
    return builder.select(tiny, constant(0), builder.fmul(series, builder.bitcast(power, _FLOATS)))
