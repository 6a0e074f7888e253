"""One Arrow column as numbers or as codes."""

from bisect import bisect_left
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from streamlda.errors import InputError, printable, quoted
from streamlda.rows.origin import RowOrigin
from streamlda.stats.moments import Indices

TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
CATEGORY = pa.dictionary(pa.int32(), pa.string())


def is_text(kind: pa.DataType) -> bool:
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def holds_text(kind: pa.DataType) -> bool:
    """Whether this is text, or a dictionary of text."""
    return is_text(kind.value_type if types.is_dictionary(kind) else kind)


def is_number(kind: pa.DataType) -> bool:
    is_plain = types.is_floating(kind) or types.is_integer(kind)
    return bool(is_plain or types.is_decimal(kind) or types.is_duration(kind))


def is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def zone_of(kind: pa.DataType) -> str | None:
    return kind.tz if types.is_timestamp(kind) else None


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def stored_values(column: pa.Array, dtype: np.dtype) -> NDArray:
    """Return a view of a column of numbers, with whatever lies under its nulls."""
    return np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize)


def null_rows(column: pa.Array) -> Indices:
    from streamlda.stats.kernel.scans import zero_bits

    valid = np.frombuffer(column.buffers()[0], np.uint8)
    valid.flags.writeable = False
    rows = np.zeros(column.null_count, np.int64)
    zero_bits(valid, column.offset, len(column), rows)
    return rows


def converted(
    column: pa.Array, to: pa.DataType, name: object, origin: RowOrigin, what: str
) -> pa.Array:
    """Cast a column, or raise an error that names the first cell that does not fit."""
    if types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.null_count == len(column):
        return pa.nulls(len(column), to)

    def cast(stop: int) -> pa.Array | None:
        try:
            return column[:stop].cast(to, safe=is_text(column.type))
        except pa.ArrowException:
            return None

    if (result := cast(len(column))) is not None:
        return result
    row = bisect_left(range(len(column)), True, key=lambda at: cast(at + 1) is None)
    raise origin.error(row, name, f"{quoted(column[row].as_py())} is not {what}.")


def as_numbers(column: pa.Array, name: object, origin: RowOrigin) -> pa.Array:
    """Return a column in a type that NumPy can compute with."""
    kind = column.type
    if types.is_integer(kind) or kind in (pa.float32(), pa.float64()):
        return column
    if types.is_boolean(kind):
        return column.cast(pa.uint8())
    if types.is_float16(kind):
        return column.cast(pa.float32())
    if types.is_duration(kind):
        ticks = column.view(pa.int64()).cast(pa.float64(), safe=False)
        return pc.divide(ticks, TICKS_PER_SECOND[kind.unit])
    return converted(column, pa.float64(), name, origin, "a number")


def list_matrix(
    column: pa.Array, name: str, origin: RowOrigin, width: int | None = None
) -> NDArray:
    """Return a list column as rows of equal length. A null list gives a row of NaN."""
    if column.null_count == len(column):
        return np.full((len(column), width or 0), np.nan)
    if not is_list(column.type):
        raise origin.error(0, name, f"expected a list of {width} numbers, found {column.type}.")
    lengths = pc.list_value_length(column).fill_null(-1).to_numpy()
    present = lengths >= 0
    width = int(lengths[present.argmax()]) if width is None else width
    ragged = present & (lengths != width)
    if ragged.any():
        row = int(ragged.argmax())
        remedy = "Leave the column out with --exclude (exclude= in Python)."
        problem = f"this list has length {lengths[row]}, expected {width}. {remedy}"
        raise origin.error(row, name, problem)
    values = as_numbers(column.flatten(), name, origin).to_numpy(zero_copy_only=False)
    if not column.null_count:
        return values.reshape(len(column), width)
    matrix = np.full((len(column), width), np.nan)
    matrix[present] = values.reshape(int(present.sum()), width)
    return matrix


def require_single_values(column: pa.Array, name: str, origin: RowOrigin) -> None:
    if types.is_nested(column.type):
        raise origin.error(
            0, name, f"expected one value in each row, found {printable(column.type)}."
        )


def numpy_text_codes(texts: NDArray) -> tuple[Indices, NDArray]:
    """Return the codes and distinct values of fixed-width text, without decoding any of it."""
    stored = pa.py_buffer(np.ascontiguousarray(texts).view(np.uint8))
    raw = pa.Array.from_buffers(pa.binary(texts.itemsize), len(texts), [None, stored])
    codes, values = dictionary_codes(raw)
    return codes, np.frombuffer(values.buffers()[1], texts.dtype, len(values))


def dictionary_codes(column: pa.Array) -> tuple[Indices, pa.Array]:
    """Return codes and values. A null gets the code one past the last value."""
    if types.is_string_view(column.type):
        column = column.cast(pa.large_string())
    if not types.is_dictionary(column.type):
        column = column.dictionary_encode()
    indices, values = column.indices, column.dictionary
    if indices.null_count:
        indices = indices.cast(pa.int32()).fill_null(len(values))
    return indices.to_numpy(), values


@cache
def arrow_zone(zone: str) -> str:
    """Return a zone as Arrow can compute in it. UTC and offsets need no zone database."""
    if zone in ("UTC", "Etc/UTC"):
        return "+00:00"
    try:
        pc.local_timestamp(pa.scalar(0, pa.timestamp("s", zone)))
    except pa.ArrowInvalid:
        raise InputError(
            f"Arrow cannot find the time zone {quoted(zone)}: this system's zone database lacks "
            "it, or there is none. Install one (the system package tzdata on Linux), or fit with "
            "--timezone UTC."
        ) from None
    return zone


def wall_clock(times: pa.Array, zone: str | None) -> pa.Array:
    """Return instants as the clocks of a zone show them. With no zone, they are in UTC."""
    return pc.local_timestamp(times.cast(pa.timestamp(times.type.unit, zone and arrow_zone(zone))))


def hours_since_monday(column: pa.Array, name: str, zone: str | None, origin: RowOrigin) -> Indices:
    """Return the hour of the week on the wall clock, 0 to 167, or 168 for a null."""
    if types.is_time(column.type):
        column = column.cast(pa.time64("ns")).view(pa.timestamp("ns"))
    elif (
        is_number(column.type)
        and not pc.any(pc.invert(pc.is_null(column, nan_is_null=True))).as_py()
    ):
        column = pa.nulls(len(column), pa.timestamp("s"))
    elif is_number(column.type):
        raise origin.error(0, name, "expected dates or times, found numbers.")
    elif not types.is_timestamp(column.type):
        column = converted(column, pa.timestamp("us"), name, origin, "a date or time")
    unit = column.type.unit
    if column.type.tz and (zone := zone or column.type.tz) != "UTC":
        column = wall_clock(column, zone)
    ticks = column.view(pa.int64())
    ticks = ticks.fill_null(0) if ticks.null_count else ticks
    hours = ticks.to_numpy() // (3600 * TICKS_PER_SECOND[unit])
    hours += 72  # 1970 began on a Thursday.
    # Only the weeks need 64 bits: what the casts cut off cancels in the difference.
    hours = hours.astype(np.int32) - (hours // 168).astype(np.int32) * np.int32(168)
    if column.null_count:
        hours[column.is_null().to_numpy(zero_copy_only=False)] = 168
    return hours
