"""Vector registers for Numba, and the one matrix product that the compiled loops share."""

import logging
import operator
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import caching, cgutils, codegen, options

from streamlda.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])

# The float64 numbers in a register. A tile is TILE × PANEL sums, which fill twelve registers.
LANES = 8 if "+avx512f" in codegen.get_host_cpu_features() else 4
TILE, PANEL = 4, 3 * LANES

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_ORDER = ir.VectorType(ir.IntType(32), LANES)
# Without its runtime Numba cannot allocate, but skips an atomic count at each use of an array.
# The option is private to Numba, and may go; the loops are as correct without it.
_OPTIONS: Any = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_OPTIONS |= {"_nrt": False} if hasattr(options.DefaultOptions, "_nrt") else {}

# Callers leave out an intrinsic's first argument, which its annotations cannot say.
intrinsic: Callable[[Any], Any] = extending.intrinsic


class _LoopCache(caching.FunctionCache):
    """Numba's cache on disk, but quicker to load, proof against damage, and open about a miss."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Setting up the compiler is a fifth of a small job, and code with no runtime needs none of
        # it. Numba holds its compiler's lock here, so no other thread sees the change.
        refresh = target_context.refresh
        target_context.refresh = (lambda: None) if "_nrt" in _OPTIONS else refresh
        try:
            loaded = super().load_overload(sig, target_context)
        except (EOFError, pickle.UnpicklingError):
            # Numba does not sync its files, so a power cut can leave them cut short.
            self.flush()
            loaded = None
        finally:
            del target_context.refresh
        if loaded is None:
            _announce_compiling()
        return loaded


@cache
def _announce_compiling() -> None:
    logging.getLogger("streamlda").warning(
        "streamlda is compiling its loops for this processor. Each takes a few seconds, once."
    )


def compiled(function: Function, **more_options: Any) -> Function:
    """Compile a loop that Python calls, on first use, and cache it on disk."""
    # Numba notices changes only to the loop's own file, and fails on an index that names a type of
    # buffer that is gone. So changes to this file and to the buffers go into the cached name.
    shared = Path(__file__).read_bytes() + Path(__file__).with_name("buffers.py").read_bytes()
    function.__qualname__ += f"_{LANES}_{zlib.crc32(shared):x}"
    loop = numba.njit(**_OPTIONS | more_options)(function)
    if loop is function:
        raise InputError(
            "NUMBA_DISABLE_JIT is set, but streamlda's loops run only when compiled. Unset it."
        )
    with suppress(RuntimeError):  # No folder can be written to.
        loop._cache = _LoopCache(function)
    return cast(Function, loop)


def routine(function: Any, variant: str) -> Any:
    """Compile a function of whole numbers now, for a loop to `call` by its `address`."""
    function.__qualname__ = f"{function.__name__}_{variant}"
    arguments = (types.int64,) * function.__code__.co_argcount
    loop = compiled(function, no_cfunc_wrapper=False)
    loop.compile(arguments)
    return types.CompileResultWAP(loop.overloads[arguments])


def inner(function: Function) -> Function:
    """Compile a part of such a loop."""
    return cast(Function, extending.register_jitable(forceinline=True, **_OPTIONS)(function))


class _Lanes(types.Type):
    """LANES float64 numbers, with +, − and *."""


_LANES = _Lanes("Lanes")
extending.register_model(_Lanes)(partial(extending.models.PrimitiveModel, be_type=_VECTOR))


def _define(operation: Any, instruction: str) -> None:
    @extending.type_callable(operation)
    def typing(context: Any) -> Any:
        return lambda a, b: _LANES if a == b == _LANES else None

    @extending.lower_builtin(operation, _Lanes, _Lanes)
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments, flags=["contract"])


for _pair in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul")):
    _define(*_pair)


@intrinsic
def address(typing: Any, array: Any, index: Any) -> Any:
    """Return the address of `array[index]`, where the index is a tuple with nothing negative."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = zip(cgutils.unpack_tuple(builder, arguments[1]), index, strict=True)
        at = [context.cast(builder, value, kind, types.intp) for value, kind in parts]
        held = context.make_array(array)(context, builder, arguments[0])
        pointer = cgutils.get_item_pointer(context, builder, array, held, at)
        return builder.ptrtoint(pointer, ir.IntType(64))

    return types.int64(array, index), emit


@intrinsic
def call(typing: Any, at: Any, numbers: Any) -> Any:
    """Call the `routine` at an address with a tuple of whole numbers."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        given = cgutils.unpack_tuple(builder, arguments[1])
        kind = ir.FunctionType(cgutils.voidptr_t, [value.type for value in given])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), given)

    return types.none(types.int64, numbers), emit


def _fetch(builder: Any, at: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(at, kind.as_pointer()), align=1)


@intrinsic
def read(typing: Any, at: Any, kind: Any) -> Any:
    """Return the number of type `kind` at an address, so that one loop serves every array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _fetch(builder, arguments[0], context.get_data_type(kind.instance_type))

    return kind.instance_type(types.int64, kind), emit


def _as_floats(builder: Any, values: Any, number: Any) -> Any:
    if number == types.int64 and LANES == 4:
        # AVX2 cannot convert these. Each half is exact as the low bits of a large power of two.
        words = values.type
        low = builder.or_(builder.and_(values, words(2**32 - 1)), words(0x4330 << 48))
        high = builder.xor(builder.lshr(values, words(32)), words(0x4530 << 48 | 1 << 31))
        high = builder.fsub(builder.bitcast(high, _VECTOR), _VECTOR(2.0**84 + 2.0**63 + 2.0**52))
        return builder.fadd(high, builder.bitcast(low, _VECTOR))
    if number in types.integer_domain:
        return (builder.sitofp if number.signed else builder.uitofp)(values, _VECTOR)
    return builder.fpext(values, _VECTOR)


def _joined(builder: Any, numbers: list[Any]) -> Any:
    values = ir.VectorType(numbers[0].type, LANES)(ir.Undefined)
    for lane, number in enumerate(numbers):
        values = builder.insert_element(values, number, ir.IntType(32)(lane))
    return values


@intrinsic
def load_as(typing: Any, at: Any, kind: Any) -> Any:
    """Return the LANES numbers of type `kind` at an address, as float64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(context.get_data_type(kind.instance_type), LANES)
        return _as_floats(builder, _fetch(builder, arguments[0], vector), kind.instance_type)

    return _LANES(types.int64, kind), emit


@intrinsic
def load_across(typing: Any, starts: Any, offset: Any, kind: Any) -> Any:
    """Like `load_as`, for the numbers `offset` past each of the LANES addresses at `starts`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        numbers, word = [], ir.IntType(64)
        for lane in range(LANES):
            start = _fetch(builder, builder.add(arguments[0], word(8 * lane)), word)
            at = builder.add(start, arguments[1])
            numbers.append(_fetch(builder, at, context.get_data_type(kind.instance_type)))
        return _as_floats(builder, _joined(builder, numbers), kind.instance_type)

    return _LANES(types.int64, types.int64, kind), emit


@intrinsic
def store_turned(typing: Any, at: Any, step: Any, starts: Any, offset: Any, kind: Any) -> Any:
    """Store what `load_across` gives for LANES neighbouring offsets, `step` bytes apart."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        at, step, starts, offset, _ = arguments
        word, vector = ir.IntType(64), ir.VectorType(context.get_data_type(number), LANES)
        rows = []
        for lane in range(LANES):
            start = _fetch(builder, builder.add(starts, word(8 * lane)), word)
            values = _fetch(builder, builder.add(start, offset), vector)
            rows.append(_as_floats(builder, values, number))
        # Each round swaps one bit of the row's number with the same bit of the lane's.
        for bit in (1 << power for power in range(LANES.bit_length() - 1)):
            rows = [
                builder.shuffle_vector(
                    rows[row & ~bit],
                    rows[row | bit],
                    _ORDER(
                        [(n & ~bit) + (row & bit) + LANES * bool(n & bit) for n in range(LANES)]
                    ),
                )
                for row in range(LANES)
            ]
        for values in rows:
            builder.store(values, builder.inttoptr(at, _VECTOR.as_pointer()), align=1)
            at = builder.add(at, step)

    number = kind.instance_type
    return types.none(*[types.int64] * 4, kind), emit


@inner
def load(at: int) -> Any:
    return load_as(at, np.float64)


@intrinsic
def store(typing: Any, at: Any, values: Any) -> Any:
    """Write a vector, or one number as float64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        at, values = arguments
        builder.store(values, builder.inttoptr(at, values.type.as_pointer()), align=1)

    return types.none(types.int64, _LANES if values == _LANES else types.float64), emit


@intrinsic
def repeated(typing: Any, value: Any) -> Any:
    """Return one number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _joined(builder, [arguments[0]] * LANES)

    return _LANES(types.float64), emit


@intrinsic
def prefetch(typing: Any, at: Any) -> Any:
    """Start to bring an address into the cache. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [builder.inttoptr(arguments[0], kind.args[0]), *map(word, (0, 2, 1))])

    return types.none(types.int64), emit


@intrinsic
def trailing_zeros(typing: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit


@inner
def add_to(at: int, values: Any) -> None:
    store(at, load(at) + values)


@inner
def tile(a: int, step: int, b: int, count: int, vectors: int) -> Any:
    """Return AᵀB as TILE rows of three vectors, of which the first `vectors` are computed.

    A has `count` rows of TILE numbers, `step` bytes apart. B has as many rows, of PANEL numbers.
    """
    zero = repeated(0.0)
    s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = s30 = s31 = s32 = zero
    for _ in range(count):
        b0 = load(b)
        b1 = load(b + 8 * LANES) if vectors > 1 else zero
        b2 = load(b + 16 * LANES) if vectors > 2 else zero
        # One number of A at a time, as there are only sixteen registers.
        x = repeated(read(a, np.float64))
        s00, s01, s02 = s00 + x * b0, s01 + x * b1, s02 + x * b2
        x = repeated(read(a + 8, np.float64))
        s10, s11, s12 = s10 + x * b0, s11 + x * b1, s12 + x * b2
        x = repeated(read(a + 16, np.float64))
        s20, s21, s22 = s20 + x * b0, s21 + x * b1, s22 + x * b2
        x = repeated(read(a + 24, np.float64))
        s30, s31, s32 = s30 + x * b0, s31 + x * b1, s32 + x * b2
        a, b = a + step, b + 8 * PANEL
    return (s00, s01, s02), (s10, s11, s12), (s20, s21, s22), (s30, s31, s32)
