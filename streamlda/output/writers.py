"""Stream tables to Parquet, CSV, JSON Lines or Zarr. An output appears only when it is complete."""

import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from streamlda.errors import InputError, listing, printable, quoted
from streamlda.output.destinations import (
    STANDARD_OUTPUT,
    output_format,
    require_replaceable_store,
)
from streamlda.output.text import Sink, write_csv, write_json_lines
from streamlda.rows.arrow_columns import is_text
from streamlda.rows.concatenation import regrouped
from streamlda.storage import Options, PathLike, failing_clearly, replacing, replacing_folder

# A Parquet row group or a Zarr chunk ends at whichever of these comes first.
_GROUP_ROWS = 1 << 20
_GROUP_BYTES = 16 << 20
# Past this many pieces, their bookkeeping outweighs their rows.
_MAX_PIECES = 256
# Tables are cut to this share of a group, which is the most by which one can overflow.
_SLICES = 16
# What some system, or Zarr itself, does not take in the name of a folder.
_UNFIT_IN_A_NAME = re.compile(
    r'[\x00-\x1f\x7f<>:"/\\|?*%]|^\.|[. ]$|^_(?=_)'
    r"|^(?=(zarr\.json|(con|prn|aux|nul|com\d|lpt\d)(\..*)?)$).",
    re.IGNORECASE,
)


class LateFractionError(InputError):
    """A column that was begun as whole numbers has a value that only a float can hold."""

    def __init__(self, column: str, stored: pa.DataType) -> None:
        super().__init__(
            f"Output column {quoted(column)} is stored as {stored}, but a later row has a "
            "fraction or a gap. Give it one type, or write CSV."
        )
        self.column = column


def with_floats(table: pa.Table, names: Iterable[str]) -> pa.Table:
    """Return the table with these columns as floats, if that loses no digits."""
    for name in names:
        field = pa.field(name, pa.float64())
        table = table.set_column(
            table.column_names.index(name), field, _converted(table[name], field)
        )
    return table


def write_tables(
    tables: Iterable[pa.Table],
    path: PathLike,
    storage_options: Options = None,
    text_format: str | None = None,
) -> int:
    """Write tables with the same columns, one after another, in flat memory.

    Parameters
    ----------
    tables : the rows, in order. Pass an empty table to get the columns of an empty result.
    path : a local path or URL ending in .parquet, .zarr, or .csv, .tsv or .jsonl with or without
        .gz, or "-" for standard output.
    storage_options : passed to fsspec for a URL.
    text_format : "csv", which is the default, "tsv" or "jsonl", for standard output.

    Returns
    -------
    The number of rows written.
    """
    kind = output_format(path, text_format)
    tables = _same_columns(tables)
    if os.fspath(path) == STANDARD_OUTPUT:
        with failing_clearly("written", "standard output"):
            sys.stdout.flush()
            return _write_text(_flushing(tables, sys.stdout.buffer), sys.stdout.buffer, kind)
    if kind == ".zarr":
        with replacing_store(path, storage_options) as folder:
            return _write_zarr(tables, folder)
    with replacing(path, storage_options) as file:
        if kind == ".parquet":
            return _write_parquet(tables, file)
        if not kind.endswith(".gz"):
            return _write_text(tables, file, kind)
        import gzip

        # Higher levels take several times as long to save a tenth.
        with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed:
            return _write_text(tables, packed, kind.removesuffix(".gz"))


def _write_text(tables: Iterable[pa.Table], file: Sink, kind: str) -> int:
    if kind != ".jsonl":
        return write_csv(tables, file, "\t" if kind == ".tsv" else ",")
    return write_json_lines(tables, file)


def _flushing(tables: Iterable[pa.Table], file: Sink) -> Iterator[pa.Table]:
    """Send each table on before the next is asked for, which may take hours on a quiet pipe."""
    for table in tables:
        yield table
        file.flush()


@contextmanager
def replacing_store(path: PathLike, storage_options: Options) -> Iterator[str]:
    """Yield a local folder that becomes the Zarr store at `path` once it is complete."""
    require_replaceable_store(path, storage_options)
    with replacing_folder(path, storage_options) as folder:
        yield folder
        # The job may have run for hours since the first look.
        require_replaceable_store(path, storage_options)


def _same_columns(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    names = None
    for table in tables:
        if names is None:
            names = table.column_names
            if len(set(names)) < len(names):
                twice = sorted({name for name in names if names.count(name) > 1})
                raise InputError(
                    f"The output would have two columns named {listing(twice)}. Keep only one."
                )
        elif table.column_names != names:
            raise InputError(
                f"The output's columns changed from {listing(names)} to "
                f"{listing(table.column_names)}. Every table must have the same ones."
            )
        yield table


def _groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Regroup rows into tables of one schema and of bounded size, however they arrive."""
    pieces = (piece for table in tables for piece in _slices(table))
    runs = regrouped(pieces, lambda piece: max(_SLICES * _share(piece), 1 / _MAX_PIECES))
    parts = (
        part
        for run in runs
        for part in ([_joined(run, None).combine_chunks()] if len(run) > _SLICES else run)
    )
    schema = None
    for run in regrouped(parts, _share):
        group = _joined(run, schema)
        if len(group) or schema is None:
            yield group
        schema = group.schema


def _share(table: pa.Table) -> float:
    return float(max(len(table) / _GROUP_ROWS, table.nbytes / _GROUP_BYTES))


def _slices(table: pa.Table) -> Iterator[pa.Table]:
    step = int(len(table) / max(_SLICES * _share(table), 1)) or 1
    return (table.slice(start, step) for start in range(0, len(table) or 1, step))


def _joined(pieces: list[pa.Table], schema: pa.Schema | None) -> pa.Table:
    if schema is None:
        columns = zip(*(piece.schema.types for piece in pieces), strict=True)
        schema = pa.schema(zip(pieces[0].column_names, map(_stored_type, columns), strict=True))
    return pa.concat_tables(
        piece
        if piece.schema == schema
        else pa.table([_converted(piece[field.name], field) for field in schema], schema=schema)
        for piece in pieces
    ).replace_schema_metadata()


def _stored_type(seen: tuple[pa.DataType, ...]) -> pa.DataType:
    kind = next((kind for kind in seen if not pa.types.is_null(kind)), pa.null())
    if pa.types.is_integer(kind) and any(map(pa.types.is_floating, seen)):
        return pa.float64()
    if pa.types.is_dictionary(kind):
        # Later tables may have more categories than narrow codes can number.
        stays_coded = kind.value_type in (pa.string(), pa.large_string())
        return pa.dictionary(pa.int32(), kind.value_type) if stays_coded else kind.value_type
    return kind


def _converted(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), field.type)])
    try:
        if pa.types.is_dictionary(field.type) and not pa.types.is_dictionary(column.type):
            column = column.cast(field.type.value_type).dictionary_encode()
        converted = column.cast(field.type)
        # Arrow calls it safe to drop the digits of a float.
        narrowed = pa.types.is_floating(column.type) and pa.types.is_floating(field.type)
        if not narrowed or column.type.bit_width <= field.type.bit_width:
            return converted
    except pa.ArrowException:
        if pa.types.is_integer(field.type) and pa.types.is_floating(column.type):
            raise LateFractionError(field.name, field.type) from None
    raise InputError(
        f"Output column {quoted(field.name)} is stored as {printable(field.type)}, which cannot "
        f"hold all its {printable(column.type)} values. Give it one type, or write CSV."
    )


def _write_parquet(tables: Iterable[pa.Table], file: BinaryIO) -> int:
    import pyarrow.parquet as pq

    groups = _groups(tables)
    group = next(groups, pa.table({}))
    # Scores rarely repeat, so a dictionary for them is wasted work.
    repeating = [field.name for field in group.schema if not pa.types.is_floating(field.type)]
    rows = 0
    with pq.ParquetWriter(file, group.schema, use_dictionary=repeating) as writer:
        while group is not None:
            # Parquet falls back to plain values when the dictionary changes inside a row group.
            writer.write_table(group.unify_dictionaries(), row_group_size=2 * _GROUP_ROWS)
            rows += len(group)
            group = next(groups, None)
    return rows


def _write_zarr(tables: Iterable[pa.Table], folder: str) -> int:
    import zarr

    store = zarr.open_group(folder, mode="w")
    arrays: dict[str, zarr.Array] = {}
    rows = 0
    for group in _groups(tables):
        for name, column in zip(group.column_names, group.columns, strict=True):
            as_floats = arrays[name].dtype.kind == "f" if name in arrays else column.null_count
            if as_floats and pa.types.is_integer(column.type):
                # Only a float can be NaN.
                column = _converted(column, pa.field(name, pa.float64()))
            elif column.null_count and pa.types.is_integer(column.type):
                raise LateFractionError(name, column.type)
            values = _zarr_values(name, column)
            if name not in arrays:
                arrays[name] = store.create_array(
                    zarr_name(name, [array.basename for array in arrays.values()]),
                    shape=(0, *values.shape[1:]),
                    chunks=(max(min(len(values), 1 << 17), 1), *values.shape[1:]),
                    dtype=str if values.dtype == object else values.dtype,
                    # Otherwise a chunk of zeros is left out, and looks like one that was lost.
                    config={"write_empty_chunks": True},
                )
            arrays[name].append(values)
        rows += len(group)
    store.attrs["columns"] = {name: array.basename for name, array in arrays.items()}
    return rows


def zarr_name(name: str, taken: list[str]) -> str:
    """Return a name for an array's folder that is valid, and unlike those taken, on any system."""

    def folded(text: str) -> str:
        return unicodedata.normalize("NFD", text.casefold())

    safe = _UNFIT_IN_A_NAME.sub(lambda unfit: f"%{ord(unfit[0]):02X}", name) or "%"
    # Most systems allow 255 bytes.
    safe = safe.encode()[:200].decode(errors="ignore")
    is_free = len(safe) >= len(name) and folded(safe) not in map(folded, taken)
    return safe if is_free else f"{safe}%~{len(taken)}"


def _zarr_values(name: str, column: pa.ChunkedArray) -> np.ndarray:
    """Return a column as an array in which a null is NaN, NaT or empty text."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        # One Python string a category, rather than one a row.
        coded = column.combine_chunks()
        levels = np.append(_zarr_values(name, pa.chunked_array([coded.dictionary])), "")
        return levels[coded.indices.fill_null(-1).to_numpy()]
    if is_text(kind):
        return column.cast(pa.large_string()).fill_null("").to_numpy()
    if pa.types.is_decimal(kind) or pa.types.is_time(kind):
        return _zarr_values(name, column.cast(pa.string()))
    if pa.types.is_null(kind):
        return np.full(len(column), np.nan)
    if pa.types.is_floating(kind) or pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return column.to_numpy()
    if not column.null_count:
        if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
            return column.to_numpy()
        if pa.types.is_fixed_size_list(kind):
            flat = _zarr_values(name, pa.chunked_array([column.combine_chunks().flatten()]))
            return flat.reshape(len(column), kind.list_size, *flat.shape[1:])
    raise InputError(
        f"Output column {quoted(name)} holds {printable(kind)}"
        f"{' with missing values' if column.null_count else ''}, which Zarr cannot. "
        "Write Parquet instead."
    )
