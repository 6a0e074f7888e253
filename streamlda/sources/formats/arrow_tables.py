"""Frames of any library as flat Arrow tables."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from streamlda.errors import InputError, printable, quoted
from streamlda.rows.arrow_columns import is_list, whole
from streamlda.rows.batch import Batch
from streamlda.rows.origin import RowOrigin
from streamlda.sources.partitions import BATCH_ROWS, Partition
from streamlda.sources.scan import Scan

_ASIDE = b"streamlda.aside"
_SPARK_VECTOR = ["type", "size", "indices", "values"]


def is_instance(value: object, module: str, name: str) -> bool:
    """Like `isinstance`, without importing a library that the user has not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def as_frame(value: Any) -> Any:
    """Return a pandas frame or an Arrow table, or None if `value` is no table held in memory."""
    if isinstance(value, pa.Table) or is_instance(value, "pandas", "DataFrame"):
        return value
    if isinstance(value, pa.RecordBatch):
        return pa.Table.from_batches([value])
    if not is_instance(value, "polars", "DataFrame"):
        return None
    try:
        return value.to_arrow()
    except pa.ArrowException as error:
        raise InputError(
            f"A column's type has no form in Arrow ({printable(error)}). Cast it or drop it."
        ) from None


def column_names(frame: Any) -> list[str]:
    names = (
        frame.column_names
        if isinstance(frame, pa.Table)
        else list(map(str, frame.columns.tolist()))
    )
    if len(set(names)) < len(names):
        twice = next(name for at, name in enumerate(names) if name in names[:at])
        raise InputError(f"Two columns are named {quoted(twice)}. Give each its own name.")
    return list(names)


def set_aside(column: pa.Field) -> pa.Field:
    """Return a column marked as one that is a feature only if it is named."""
    return column.with_metadata({**(column.metadata or {}), _ASIDE: b""})


def columns_aside(schema: pa.Schema) -> list[str]:
    """Return the columns that are marked so, hold a pandas index or are parts of a vector."""
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    marked = (column.name for column in schema if _ASIDE in (column.metadata or ()))
    parts = (f"{name}.{part}" for name in vector_columns(schema.names) for part in _SPARK_VECTOR)
    return [*marked, *parts, *(name for name in index if isinstance(name, str))]


def vector_columns(names: Sequence[str]) -> set[str]:
    """Return the columns of a flattened table that were made from vectors of Spark ML's."""
    stems = {name.removesuffix(".indices") for name in names if name.endswith(".indices")}
    return stems.intersection(names)


def _is_spark_vector(kind: pa.DataType) -> bool:
    """Whether this is how Spark ML stores a vector, which may be dense or sparse in each row."""
    return (
        pa.types.is_struct(kind)
        and sorted(kind.names) == sorted(_SPARK_VECTOR)
        and is_list(kind.field("values").type)
    )


def flat_schema(schema: pa.Schema) -> pa.Schema:
    if not any(map(pa.types.is_struct, schema.types)):
        return schema
    # `empty_table` fails for some extension types.
    return flattened(pa.Table.from_batches([], schema)).schema


def flattened(table: pa.Table) -> pa.Table:
    """Return a table with each field of a struct column as a column `a.b`.

    A vector of Spark ML's is also a list column under its own name.
    """
    while any(map(pa.types.is_struct, table.schema.types)):
        fields, columns = [], []
        for own, column in zip(table.schema, table.columns, strict=True):
            inner, values = own.flatten(), column.flatten()
            if _is_spark_vector(own.type):
                values = [dense := _dense_vectors(whole(column), own.name), *values]
                inner = [pa.field(own.name, dense.type), *inner]
            fields += inner
            columns += values
        table = pa.table(columns, schema=pa.schema(fields, table.schema.metadata))
    return table


def _dense_vectors(vectors: pa.StructArray, name: str) -> pa.Array:
    """Return Spark ML's vectors as lists. Type 0 is sparse, and a dense one has only values."""
    fields = dict(zip(vectors.type.names, vectors.flatten(), strict=True))
    values = fields["values"].cast(pa.large_list(pa.float64()))
    is_sparse = fields["type"].fill_null(1).to_numpy() == 0
    if not is_sparse.any():
        return values
    counts = values.value_lengths().fill_null(0).to_numpy()
    sizes = np.where(is_sparse, fields["size"].fill_null(0).to_numpy(), counts).astype(np.int64)
    rows = np.repeat(np.arange(len(vectors)), counts)
    places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    indices = fields["indices"].filter(is_sparse)
    listed = indices.flatten().to_numpy(zero_copy_only=False)
    lengths = indices.value_lengths().fill_null(0).to_numpy()
    if (lengths != counts[is_sparse]).any() or not (
        (listed >= 0) & (listed < sizes[rows[is_sparse[rows]]])
    ).all():
        raise InputError(f"Column {quoted(name)} has a sparse vector whose indices do not fit it.")
    places[is_sparse[rows]] = listed
    starts = np.concatenate([[0], np.cumsum(sizes)])
    dense = np.zeros(starts[-1])
    dense[starts[rows] + places] = values.flatten().to_numpy(zero_copy_only=False)
    return pa.LargeListArray.from_arrays(starts, dense, mask=values.is_null())


def with_fields_as_columns(frame: Any) -> Any:
    """Return `flattened` of an Arrow table, or the like of a pandas frame that holds dicts."""
    if isinstance(frame, pa.Table):
        return flattened(frame)
    pandas = sys.modules["pandas"]
    for at, kind in reversed(list(enumerate(frame.dtypes.tolist()))):
        if kind.type not in (np.object_, dict):
            continue
        values = frame.iloc[:, at].array
        if not isinstance(next((v for v in values[:1000] if not _is_null(v)), None), dict):
            continue
        try:
            fields = flattened(pa.table({str(frame.columns[at]): pa.array(frame.iloc[:, at])}))
        except pa.ArrowException:
            continue  # It is refused only if it is read.
        columns = fields.to_pandas(types_mapper=pandas.ArrowDtype).set_axis(frame.index)
        frame = pandas.concat([frame.iloc[:, :at], columns, frame.iloc[:, at + 1 :]], axis=1)
    return frame


def _is_null(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas.isna(value) is True if pandas else value is None or value != value


def rows_of(frame: Any, start: int, stop: int, origin: RowOrigin) -> pa.Table:
    """Return some rows of a pandas frame or an Arrow table as an Arrow table."""
    return without_views(_as_table(frame, start, stop, origin))


def _as_table(frame: Any, start: int, stop: int, origin: RowOrigin) -> pa.Table:
    if stop - start < len(frame):
        frame = frame[start:stop] if isinstance(frame, pa.Table) else frame.iloc[start:stop]
    if isinstance(frame, pa.Table):
        return frame
    if (numbers := uniform_table(frame)) is not None:
        return numbers
    columns = (from_series(series, name, origin) for name, series in frame.items())
    return pa.table(list(columns), names=column_names(frame))


def uniform_table(frame: Any) -> pa.Table | None:
    """Return a pandas frame whose columns are all of one NumPy type of number, or else None."""
    kinds = set() if isinstance(frame, pa.Table) else set(frame.dtypes.tolist())
    only = kinds.pop() if len(kinds) == 1 else None
    if not (isinstance(only, np.dtype) and only.kind in "biuf" and only.itemsize <= 8):
        return None
    return pa.Table.from_arrays(list(map(pa.array, frame.to_numpy().T)), column_names(frame))


def without_views(table: pa.Table) -> pa.Table:
    """Return the table with Polars' kind of text cast to the kind that Arrow can pick rows from."""
    for at, kind in enumerate(table.schema.types):
        if not pa.types.is_primitive(kind) and (plain := _without_views(kind)) != kind:
            table = table.set_column(at, table.field(at).name, table[at].cast(plain))
    return table


def _without_views(kind: pa.DataType) -> pa.DataType:
    if is_list(kind) and (item := _without_views(kind.value_type)) != kind.value_type:
        return pa.large_list(item)
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    return pa.large_string() if pa.types.is_string_view(kind) else kind


def _as_arrow(series: Any) -> pa.Array:
    if is_instance(series.dtype, "pandas", "SparseDtype"):
        return pa.array(series.sparse.to_dense())
    values = pa.array(series, from_pandas=True)
    if pa.types.is_dictionary(values.type) and isinstance(values.type.value_type, pa.ExtensionType):
        # Intervals, as `pandas.cut` makes them, and periods are known by their spelling.
        return pa.array(series.cat.rename_categories(str))
    return values


def from_series(series: Any, name: object, origin: RowOrigin) -> pa.Array:
    try:
        return _as_arrow(series)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        present = [(row, value) for row, value in enumerate(series) if not _is_null(value)]
        is_text = [isinstance(value, str) for _, value in present]
        if all(is_text) or not any(is_text):
            raise origin.error(0, name, f"cannot be read: {printable(error, 200)}.") from None
        row, odd = present[is_text.index(2 * sum(is_text) < len(is_text))]
        problem = f"{odd!r} stands in a column of mixed text and other values."
        raise origin.error(
            row, name, f"{printable(problem, 200)} Give the column one type."
        ) from None


def type_of(series: Any) -> pa.DataType:
    """A column that cannot be converted is refused only if it is read."""
    try:
        return _as_arrow(series).type
    except (pa.ArrowException, OverflowError, TypeError):
        return pa.null()


def selected(table: pa.Table, found: Mapping[str, str]) -> pa.Table:
    """Return the columns that `Scan.match` found, under the names that were wanted."""
    if table.column_names == list(found):
        return table
    return table.select(list(found.values())).rename_columns(list(found))


def narrowed(frame: Any, scan: Scan, where: str) -> Any:
    """Return just the wanted columns of a pandas frame or an Arrow table."""
    if isinstance(frame, pa.Table):
        frame = flattened(frame)
        return selected(frame, scan.match(column_names(frame), where))
    present = column_names(frame)
    found = scan.match(present, where)
    if present == list(found):
        return frame
    position = {name: at for at, name in enumerate(present)}
    return frame.iloc[:, [position[name] for name in found.values()]].set_axis(list(found), axis=1)


def decoded_partition(
    frame: Any,
    origin: RowOrigin,
    size: int,
    step: int = BATCH_ROWS,
    beside: Mapping[str, pa.Array] | None = None,
) -> Partition:
    """Return rows that are already in memory, with the columns of `beside` after their own."""
    return Partition(partial(_in_batches, frame, origin, step, beside or {}), size, size)


def _in_batches(
    frame: Any, origin: RowOrigin, step: int, beside: Mapping[str, pa.Array]
) -> Iterator[Batch]:
    for start in range(0, max(len(frame), 1), step):
        table = _as_table(frame, start, start + step, origin.after(start))
        for name, column in beside.items():
            table = table.append_column(name, column.slice(start, step))
        yield Batch(without_views(table), origin=origin.after(start))
