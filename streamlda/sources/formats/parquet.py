"""Parquet files, cut into runs of row groups and decoded a batch at a time."""

import math
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from streamlda.errors import MemoryLimitError, size_text
from streamlda.rows.arrow_columns import CATEGORY, is_list, is_text, stored_values
from streamlda.rows.batch import Batch, ReadLog, Skip
from streamlda.rows.concatenation import regrouped
from streamlda.rows.names import match_names
from streamlda.rows.origin import RowOrigin
from streamlda.sources.files import File
from streamlda.sources.formats.arrow_tables import flat_schema, flattened, selected, without_views
from streamlda.sources.formats.base import FileTable
from streamlda.sources.partitions import (
    BATCH_COPIES,
    BATCH_ROWS,
    Partition,
    batch_rows,
)
from streamlda.sources.scan import Scan, Use
from streamlda.sources.where.parser import Condition
from streamlda.stats.layout import Family, Kind
from streamlda.stats.moments import Indices

if TYPE_CHECKING:
    import pyarrow.parquet as pq

# A file this small is one partition, so its footer is read once, by the worker.
SMALL_FILE = 1 << 20
# A row group of more batches than this is decoded in one thread and reduced in the others.
GIANT = 48
# An open column holds about this much: a page as stored, the page unpacked, and its dictionary.
COLUMN_BYTES = 5 << 19
# Where the open columns take more than this, all workers share one reader.
OWN_READER_BYTES = 100 << 20
# Writers look at the size of a page only after this many values.
_PAGE_VALUES = 1024
_SAMPLED_ROWS = 1000

_ARROW_SCHEMA = b"ARROW:schema"
# Arrow cannot decode these into a dictionary.
_DELTA_ENCODINGS = {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}
_LEVELS = (Family.TEXT, Family.CROWDED)


@contextmanager
def _opener(file: File) -> "Iterator[Callable[..., pq.ParquetFile]]":
    """Open a file once, for as many readers as are made of it."""
    import pyarrow.parquet as pq

    with file.reading("Parquet (is it cut short or damaged?)"), file.open(True) as stored:
        yield partial(
            pq.ParquetFile,
            stored,
            # With the defaults, a whole row group is buffered and memory grows with its size.
            pre_buffer=False,
            buffer_size=1 << (21 if file.is_remote else 16),
            page_checksum_verification=True,
            # Nanoseconds end in the year 2262.
            coerce_int96_timestamp_unit="us",
        )


class ParquetTable(FileTable):
    suffixes = ("parquet", "parq", "pq")
    magic = (b"PAR1",)

    def __init__(self, file: File, as_stored: bool = False) -> None:
        super().__init__(file)
        self._as_stored = as_stored

    def prepared(self, use: Use) -> "ParquetTable":
        # The shards of a model of the first release must type their columns as it did.
        as_stored = use.features.is_first_edition
        return self if as_stored == self._as_stored else ParquetTable(self.file, as_stored)

    @property
    def n_rows(self) -> int:
        with _opener(self.file) as reader_of:
            return (
                int(reader_of().metadata.num_rows) - int.from_bytes(self.file.deleted).bit_count()
            )

    def schema(self) -> pa.Schema:
        with _opener(self.file) as reader_of:
            parquet = reader_of()
            schema = flat_schema(parquet.schema_arrow)
            if self._as_stored:
                return schema
            meant = _categories(parquet) | _instants(parquet, schema) | _texts(parquet, schema)
        columns = (column.with_type(meant.get(column.name, column.type)) for column in schema)
        return pa.schema(columns, schema.metadata)

    def partitions(self, scan: Scan) -> Iterator[Partition]:
        plan, file_size = scan.plan, self.size or 0
        whole = RowGroups(self.file, scan, as_stored=self._as_stored)
        if file_size <= SMALL_FILE and not plan.one_batch:
            yield Partition(whole.batches, file_size)
            return
        with _opener(self.file) as reader_of:
            parquet = reader_of()
            metadata, reader = parquet.metadata, _choose_reader(parquet, whole)
        own = OWN_READER_BYTES // (4 if plan.heavy else 1)
        step, shared = reader.step, reader.held > min(own, plan.memory)
        room = 2 * plan.memory * plan.workers
        # Arrow's own threads each keep what they free, which about doubles the reader's memory.
        on_all_cores = plan.workers >= pa.cpu_count() and 3 * reader.held < room and not plan.heavy
        if 1.25 * reader.held > room:
            raise MemoryLimitError(
                f"{self.name}: decoding its {len(reader.columns):,} columns takes about "
                f"{size_text(1.25 * reader.held)}, and {size_text(room)} of the memory is left. "
                "Allow more memory, use fewer columns, or write smaller row groups or pages."
            )
        counts = [metadata.row_group(at).num_rows for at in range(metadata.num_row_groups)]
        total = max(sum(counts), 1)
        enough = step if plan.one_batch else min(4 * step, max(total // (2 * plan.workers), step))
        first = start = rows = 0
        for at, count in enumerate(counts, 1):
            rows += count
            if rows < enough and at < len(counts):
                continue
            size = file_size * (start + rows) // total - file_size * start // total
            groups = replace(whole, groups=range(first, at), start=start, reader=reader)
            most = 2 if shared or plan.one_batch or rows == total else GIANT
            if plan.portable:
                yield Partition(groups.batches, size)
            elif rows <= most * step:
                yield Partition(replace(groups, metadata=metadata).batches, size)
            else:
                for batch in replace(groups, metadata=metadata).batches(on_all_cores):
                    share = size * len(batch) // rows
                    yield Partition(partial(iter, [batch]), share, batch.X.get_total_buffer_size())
            first, start, rows = at, start + rows, 0


def _categories(parquet: "pq.ParquetFile") -> dict[str, pa.DataType]:
    """Return the columns that were written as categories. Arrow restores only those of text."""
    written = (parquet.metadata.metadata or {}).get(_ARROW_SCHEMA)
    schema = pa.ipc.read_schema(pa.py_buffer(b64decode(written))) if written else ()
    return {column.name: column.type for column in schema if types.is_dictionary(column.type)}


def _instants(parquet: "pq.ParquetFile", schema: pa.Schema) -> dict[str, pa.DataType]:
    """Return the INT96 times of Spark and Hive, which are in UTC but do not say so."""
    if not any(map(types.is_timestamp, schema.types)):
        return {}
    if _ARROW_SCHEMA in (parquet.metadata.metadata or {}):
        return {}
    leaves = map(parquet.schema.column, range(parquet.metadata.num_columns))
    return {
        leaf.path: pa.timestamp("us", "UTC") for leaf in leaves if leaf.physical_type == "INT96"
    }


def _texts(parquet: "pq.ParquetFile", schema: pa.Schema) -> dict[str, pa.DataType]:
    """Return the columns of bytes that start with text, as Impala and old Hive write it."""
    names = [column.name for column in schema if _is_bytes(column.type)]
    if not (names and parquet.metadata.num_rows):
        return {}
    first = next(parquet.iter_batches(_SAMPLED_ROWS, columns=names, use_threads=False))
    rows, texts = flattened(pa.Table.from_batches([first])), {}
    for name in names:
        with suppress(pa.ArrowInvalid):
            if not pc.any(pc.match_substring(rows[name].cast(pa.string()), "\0")).as_py():
                texts[name] = pa.string()
    return texts


def _is_bytes(kind: pa.DataType) -> bool:
    return bool(types.is_binary(kind) or types.is_large_binary(kind))


@dataclass(frozen=True)
class _Reader:
    """How to decode a file.

    Attributes
    ----------
    columns : the file's spelling of each wanted column that it has.
    dictionaries : those to keep coded, as the file spells them.
    casts : the wanted columns that mean another type than they are stored in.
    step : the rows in a batch.
    held : the bytes that the open columns take.
    has_long_pages : a page of its text takes much of a worker's memory.
    """

    columns: Mapping[str, str]
    dictionaries: list[str]
    casts: Mapping[str, pa.DataType]
    step: int
    held: int
    has_long_pages: bool


def _choose_reader(parquet: "pq.ParquetFile", rows: "RowGroups") -> _Reader:
    scan = rows.scan
    schema, metadata = flat_schema(parquet.schema_arrow), parquet.metadata
    stored = dict(zip(schema.names, schema.types, strict=True))
    found = scan.match(schema.names, rows.file.name)
    wanted = set(found.values())
    texts = {name for name in wanted if is_text(stored[name]) or _is_bytes(stored[name])}
    coded = texts & {own for name, own in found.items() if types.is_dictionary(scan.types[name])}
    lists = tuple(f"{name}." for name in wanted if is_list(stored[name]))
    row_bytes, held, pages = sum(_stored_bytes(stored[name]) for name in wanted - texts), 0, 0
    groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
    groups = [group for group in groups if group.num_rows]
    longest: Any = max(groups, key=lambda group: group.num_rows, default=None)
    for at in range(longest.num_columns if groups else 0):
        leaf = longest.column(at)
        path = leaf.path_in_schema
        if not (path in wanted or path.startswith(lists)):
            continue
        size = leaf.total_compressed_size + leaf.total_uncompressed_size
        held += min(size, COLUMN_BYTES)
        if path in texts:
            chunks = [group.column(at) for group in groups]
            if path in coded and all(map(_stays_coded, chunks)):
                row_bytes += 4
                continue
            coded.discard(path)
            length = max(chunk.total_uncompressed_size // chunk.num_values for chunk in chunks)
            # Finding its levels takes a table of hashes, and copies of the text.
            row_bytes += 16 + 2 * length * (length > 4)
            pages += max(min(size, 3 * _PAGE_VALUES * length) - COLUMN_BYTES, 0)
        elif path not in wanted:
            row_bytes += 16 * leaf.num_values // longest.num_rows
            if path.removesuffix(".size") in wanted and leaf.is_stats_set:
                # A sparse vector of Spark's is read as a dense one of this size.
                row_bytes += 16 * (leaf.statistics.max or 0)
    plan, held = scan.plan, held + pages
    # A worker's memory covers its batches, and its reader has to come out of that.
    room = (2 * plan.memory - min(held, plan.memory * 3 // 2)) // BATCH_COPIES
    # Long batches pay for the merge that follows each, which categories make a large one.
    if plan.views and len(coded) > 1:
        size, most = 3 * plan.batch_bytes, 2 * BATCH_ROWS
    elif plan.views:
        size, most = 2 * plan.batch_bytes, BATCH_ROWS
    else:
        size, most = min(plan.batch_bytes, 100_000 * row_bytes), BATCH_ROWS
    step = batch_rows(replace(plan, batch_bytes=min(size, max(room, 1 << 18))), row_bytes, most)
    instants = _instants(parquet, schema)
    if rows.as_stored:
        # A model of the first release goes on taking the times that it knows as they are stored.
        for name, own in found.items():
            if scan.kinds.get(name) == Kind(Family.TIMESTAMP):
                instants.pop(own, None)
    casts = {
        name: kind
        for name, own in found.items()
        if (kind := _meant_type(name, stored[own], instants.get(own), scan)) is not None
    }
    return _Reader(found, sorted(coded), casts, step, held, 4 * pages > plan.memory)


def _stays_coded(chunk: "pq.ColumnChunkMetaData") -> bool:
    """Whether Arrow can read a column of text as a dictionary that does not grow with its rows.

    It would gather every value of a row group in one, however short the batches are.
    """
    if _DELTA_ENCODINGS.intersection(chunk.encodings):
        return False
    if chunk.total_uncompressed_size <= COLUMN_BYTES + 2 * chunk.num_values:
        return True
    dictionary = chunk.data_page_offset - (chunk.dictionary_page_offset or chunk.data_page_offset)
    return bool(2 * dictionary > chunk.total_compressed_size)


def _meant_type(
    name: str, stored: pa.DataType, instant: pa.DataType | None, scan: Scan
) -> pa.DataType | None:
    """Return the type that the source's schema or the model gives a column, if it is another."""
    kind, wanted = scan.kinds.get(name), scan.types[name]
    if instant is not None:
        return instant
    if _is_bytes(stored):
        if name == scan.label:
            return CATEGORY if scan.label_is_text else None
        if kind is None and name in scan.keep and is_text(wanted):
            return wanted
        return CATEGORY if wanted == CATEGORY and name != scan.group else None
    if kind is not None and kind.family in _LEVELS and types.is_primitive(stored):
        return pa.dictionary(pa.int32(), stored)
    return None


def _cast(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    if types.is_dictionary(kind) and not types.is_dictionary(column.type):
        column = column.dictionary_encode()
    with suppress(pa.ArrowInvalid):  # Bytes that are not text stay bytes.
        column = column.cast(kind)
    return column


@dataclass(frozen=True)
class RowGroups:
    """Some row groups of a file, or all of them, whose first row is at `start`."""

    file: File
    scan: Scan
    groups: range | None = None
    start: int = 0
    metadata: "pq.FileMetaData | None" = None
    # Choosing it looks at every row group, so the partitions of a file are given one choice.
    reader: _Reader | None = None
    as_stored: bool = False

    def batches(self, on_all_cores: bool = False) -> Iterator[Batch]:
        name, scan, metadata, reader = self.file.name, self.scan, self.metadata, self.reader
        with _opener(self.file) as reader_of:
            if metadata is None or reader is None:
                parquet = reader_of()
                metadata, reader = parquet.metadata, reader or _choose_reader(parquet, self)
            groups = range(metadata.num_row_groups) if self.groups is None else self.groups
            columns, start, deleted = list(reader.columns.values()), self.start, self.file.deleted
            parquet = reader_of(metadata=metadata, read_dictionary=reader.dictionaries)
            for wanted, run in _runs(metadata, groups, scan.where):
                if not wanted:
                    count = sum(metadata.row_group(at).num_rows for at in run)
                    log = ReadLog(
                        {Skip.FILTERED: len(self._live(start, count)) if deleted else count}
                    )
                    yield Batch(scan.empty_table(), origin=RowOrigin(name, start), log=log)
                    start += count
                    continue
                pieces = chain.from_iterable(
                    parquet.iter_batches(step, together, columns, use_threads=on_all_cores)
                    for step, together in _steps(metadata, run, reader.step)
                )
                # A dictionary column ends a batch at each row group, however short that is.
                for joined in regrouped(pieces, lambda piece: 4 * len(piece) / reader.step):
                    table = _as_wanted(pa.Table.from_batches(joined), reader)
                    yield self._batch(table, start)
                    start += len(table)
                    if reader.has_long_pages:
                        # The allocator would keep several freed pages for each thread.
                        pa.default_memory_pool().release_unused()

    def _batch(self, table: pa.Table, start: int) -> Batch:
        batch = Batch(table, origin=RowOrigin(self.file.name, start))
        return batch.take(self._live(start, len(table))) if self.file.deleted else batch

    def _live(self, start: int, count: int) -> Indices:
        """Return which of `count` rows from `start` on have not been deleted."""
        bits = np.frombuffer(self.file.deleted[start // 8 : (start + count) // 8 + 1], np.uint8)
        # Rows past the end of a vector are live.
        padded = np.pad(bits, (0, count // 8 + 2 - len(bits)))
        return np.flatnonzero(np.unpackbits(padded)[start % 8 :][:count] == 0)


def _as_wanted(table: pa.Table, reader: _Reader) -> pa.Table:
    for at, kind in enumerate(table.schema.types):
        if types.is_dictionary(kind) or is_text(kind):
            for piece in table[at].chunks:
                _require_sound(piece)
    table = without_views(selected(flattened(table), reader.columns))
    for name, kind in reader.casts.items():
        table = table.set_column(table.column_names.index(name), name, _cast(table[name], kind))
    return table


def _require_sound(column: pa.Array) -> None:
    """Few files have checksums, and the decoder checks neither codes nor UTF-8."""
    if types.is_dictionary(column.type) and len(column):
        # Far quicker than `validate`. Read with no sign, a negative code is too large as well.
        codes = stored_values(column.indices, np.dtype(f"u{column.type.index_type.byte_width}"))
        if codes.max() < len(column.dictionary):
            column = column.dictionary
    column.validate(full=True)


def _stored_bytes(kind: pa.DataType) -> int:
    return max(kind.bit_width // 8, 4) if types.is_primitive(kind) else 16


def _steps(
    metadata: "pq.FileMetaData", groups: list[int], step: int
) -> Iterator[tuple[int, list[int]]]:
    """Yield batch lengths with their row groups. A long group is cut evenly, with no stub."""
    counts = {at: metadata.row_group(at).num_rows for at in groups}
    for is_long, run in groupby(groups, lambda at: counts[at] > step):
        if not is_long:
            yield step, list(run)
            continue
        for at in run:
            n_batches = math.ceil(counts[at] / step)
            yield math.ceil(counts[at] / n_batches), [at]


def _runs(
    metadata: "pq.FileMetaData", groups: range, where: Condition | None
) -> Iterator[tuple[bool, list[int]]]:
    """Yield runs of row groups, with whether their statistics let any row pass `where`."""
    if where is None:
        yield True, list(groups)
        return
    paths = [metadata.schema.column(at).path for at in range(metadata.num_columns)]
    leaves = {name: paths.index(path) for name, path in match_names(where.columns, paths).items()}

    def wanted(at: int) -> bool:
        bounds = {}
        for name, leaf in leaves.items():
            found = metadata.row_group(at).column(leaf).statistics
            # Python has no time in nanoseconds, and none as late as "infinity".
            with suppress(ValueError, OverflowError):
                if found is not None and found.has_min_max and not isinstance(found.min, bytes):
                    bounds[name] = found.min, found.max
        return where.may_match(bounds)

    yield from ((keep, list(run)) for keep, run in groupby(groups, wanted))
