"""The line reader that all text formats share: it finds a file's format, and parses its blocks."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from streamlda.errors import InputError
from streamlda.rows.arrow_columns import whole
from streamlda.rows.batch import Batch, ReadLog, Skip
from streamlda.rows.origin import RowOrigin
from streamlda.rows.values import trimmed
from streamlda.sources.files import File
from streamlda.sources.formats.base import Table
from streamlda.sources.scan import Scan
from streamlda.sources.text.blocks import (
    Position,
    TextBlock,
    as_utf8,
    cut_blocks,
    end_of_lines,
    line_too_long,
    lines_at,
    with_headings,
)
from streamlda.sources.text.cells.conversion import MISSING_VALUE, is_one_of
from streamlda.sources.text.cells.inference import infer_columns
from streamlda.sources.text.csv.delimited import Delimited
from streamlda.sources.text.jsonl.json_lines import JsonLines
from streamlda.sources.text.line_format import LineFormat, LineParser, TextSample
from streamlda.sources.text.options import (
    ENCODING_ADVICE,
    MAX_RECORD_BYTES,
    SAMPLE_BYTES,
    TextOptions,
)
from streamlda.sources.text.records import Records, view
from streamlda.sources.text.streams import Readable, TextStream, decoding, open_stream

_SAMPLE_LINES = 8
_SMALLEST_BLOCK = 64
_LARGEST_BLOCK = 6 << 20
_ENOUGH_VALUES = 10_000
# A sample in which more of the lines than this are not UTF-8 is in another encoding, not damaged.
_STRAY_SHARE = 0.01
_DAMAGE_WARNING = (
    "some lines are not UTF-8 text, and are skipped as bad rows. If the file has another"
    " encoding, name it with --encoding"
)

_NOT_UTF8 = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "UTF-32 text. Pass --encoding utf-32 (encoding= in Python)",
    rb"\xff\xfe|\xfe\xff": "UTF-16 text. Pass --encoding utf-16 (encoding= in Python)",
    rb"(?s)(?=.{0,256}\0).{257}ustar[\0 ]": "a tar archive. Unpack it and give the folder",
    rb"MATLAB \d\.\d MAT-file": "a MATLAB file. Pass the arrays of scipy.io.loadmat to fit(X, y)",
    rb"\x89HDF\r\n": "an HDF5 file. Give its path, unpacked and with a name that ends in .h5",
    rb"CDF[\x01\x02\x05]": (
        "a netCDF file. In Python, pass xarray.open_dataset(path, chunks={}), or save it as Zarr"
    ),
    rb"(?s)ORC.{0,64}[\0-\x08]": (
        "an ORC file. Pass pyarrow.dataset.dataset(path, format='orc') to read(), or convert it"
        " to Parquet"
    ),
    rb"SQLite format 3\0": (
        "a SQLite database. Export a table with `sqlite3 -csv -header`, or pass the frame of"
        " pandas.read_sql to read()"
    ),
    rb"\xd0\xcf\x11\xe0": "an Excel workbook or another Office file. Save the sheet as CSV",
    rb"Obj\x01": "an Avro file. Convert it to Parquet",
}


@dataclass(frozen=True)
class Head:
    """A file's format, which is None if it has no text, and where its first row starts."""

    format: LineFormat | None
    start: Position


def read_head(stream: Readable, name: str, options: TextOptions) -> tuple[Head, bytes]:
    """Return what the start of a stream shows, and the bytes that were taken from it."""
    taken, ended = _take_sample(stream)
    for signature, what in _NOT_UTF8.items():
        if re.match(signature, taken):
            raise InputError(f"{name}: this is {what}.")
    skip = len(codecs.BOM_UTF8) * taken.startswith(codecs.BOM_UTF8)
    sample = taken[skip : len(taken) if ended else end_of_lines(view(taken))]
    if not sample.strip():
        if ended:
            return Head(None, Position(len(taken))), taken
        raise line_too_long(name, len(sample.splitlines()) + 1)
    text, damaged = as_utf8(pa.py_buffer(sample))
    if len(damaged):
        lines, sample = lines_at(text, damaged), text.to_pybytes()
        if len(lines) > max(1, _STRAY_SHARE * len(sample.splitlines())):
            raise _not_utf8(name, lines[0] + 1)
        if options.on_bad_rows == "error":
            raise _not_utf8(name, lines[0] + 1, may_skip=True)
    if b"\0" in sample[:8]:
        raise InputError(
            f"{name}, line 1: this is not {options.encoding or 'UTF-8'} text. {ENCODING_ADVICE}"
        )
    top = TextSample(name, sample, Position(skip), not ended, options)
    found = next(filter(None, (kind.sniff(top) for kind in _formats(top))))
    if len(damaged) and skip + damaged[0] < found.start.offset:
        raise _not_utf8(name, lines[0] + 1)
    return _shared(Head(found, found.start)), taken


def _not_utf8(name: str, line: int, may_skip: bool = False) -> InputError:
    skipping = " If only a few lines are damaged, pass --on-bad-rows skip." * may_skip
    return InputError(f"{name}, line {line}: this is not UTF-8 text. {ENCODING_ADVICE}{skipping}")


def _formats(sample: TextSample) -> Iterator[type[LineFormat]]:
    """A file is in the first of these that knows its sample."""
    if sample.options.format or sample.options.pattern or not sample.starts_a_table:
        from streamlda.sources.text.logs.log_file import LogFile

        yield LogFile
    yield from (JsonLines, Delimited)


@lru_cache(maxsize=32)
def _shared(head: Head) -> Head:
    """Return an equal head seen earlier, so that thousands of like files keep one copy."""
    return head


def _take_sample(stream: Readable) -> tuple[bytes, bool]:
    """Read the sample, and more if its lines are very long. Tell whether the stream ended."""
    taken, size = b"", SAMPLE_BYTES
    while True:
        taken += stream.read(size - len(taken))
        if len(taken) < size:
            return taken, True
        if size > MAX_RECORD_BYTES or re.match(
            rb"(?:[^\r\n]*+[\r\n]++){%d}" % _SAMPLE_LINES, taken
        ):
            return taken, False
        size = min(2 * size, MAX_RECORD_BYTES + 1)


@dataclass(frozen=True)
class Reader:
    """How to cut and parse one file for one scan."""

    file: File
    format: LineFormat
    scan: Scan
    parser: LineParser

    @property
    def start(self) -> Position:
        return self.format.start

    @property
    def options(self) -> TextOptions:
        return self.format.options

    def blocks(self, text: Readable, start: Position) -> Iterator[TextBlock]:
        """Cut text that stands at `start`."""
        size = int(self.scan.plan.batch_bytes / self.parser.growth)
        size = min(max(size, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        with decoding(self.file, self.options):
            blocks = cut_blocks(text, self.file.name, start, size, self.format.dialect)
            mark = self.format.heading
            yield from with_headings(blocks, mark, start.heading or b"") if mark else blocks

    def advance(self, stream: TextStream, start: Position) -> Position:
        """Move a stream that was just opened to `start`, and return that with its heading."""
        offset = start.offset
        if self.format.heading and start.heading is None:
            above, heading = _Range(stream.text, offset, self.file.name), None
            for block in self.blocks(above, Position()):
                heading = block.heading
            return replace(start, heading=heading or b"")
        with decoding(self.file, self.options):
            if stream.verbatim:
                stream.stored.seek(offset)
            else:
                for done in range(0, offset, _LARGEST_BLOCK):
                    stream.text.read(min(_LARGEST_BLOCK, offset - done))
        return start

    def parse(self, block: TextBlock) -> Batch:
        name, first = self.file.name, self.start.line
        origin = RowOrigin(name, block.start.line - first, "line", first)
        text, damaged = as_utf8(block.data)
        if not len(damaged):
            return self.parser.parse(block, origin)
        lines = lines_at(text, damaged)
        if self.options.on_bad_rows == "error":
            raise _not_utf8(name, block.start.line + lines[0], may_skip=True)
        # A row is known by its first line, and a quoted field may run over several.
        records = Records.split(view(text), self.format.dialect)
        firsts = records.lines[np.searchsorted(records.bounds, damaged, "right") - 1]
        batch = self.parser.parse(replace(block, data=text), origin)
        is_damaged = np.isin(batch.origin.positions(len(batch)) - origin.rows, [*lines, *firsts])
        return batch.where(~is_damaged, Skip.BAD_ROW).logged(ReadLog(warnings=(_DAMAGE_WARNING,)))

    def read_block(self, block: TextBlock) -> Iterator[Batch]:
        return map(self.parse, [block])

    def read_range(self, start: Position, stop: int) -> Iterator[Batch]:
        """Open the file, and yield the records from `start` to the offset `stop`."""
        with open_stream(self.file, self.options) as stream:
            start = self.advance(stream, start)
            text = _Range(stream.text, stop - start.offset, self.file.name)
            for block in self.blocks(text, start):
                yield self.parse(replace(block, is_last=block.stop.offset == self.file.size))


class _Range(io.RawIOBase):
    def __init__(self, text: Readable, size: int, name: str) -> None:
        self._text, self._left, self._name = text, size, name

    def readinto(self, room: Any, /) -> int:
        size = min(len(room), self._left)
        if self._text.readinto(memoryview(room)[:size]) < size:
            raise InputError(f"{self._name}: the file became shorter while it was being read.")
        self._left -= size
        return size


def late_type(tables: Iterable[Table], column: str, options: TextOptions) -> pa.DataType:
    """Return the type that a sample of the column's first values would have given it."""
    scan = Scan({column: pa.string()})
    values = pa.array([], pa.string())
    for batch in chain.from_iterable(table.batches(scan) for table in tables):
        cells = trimmed(whole(batch.X[column]).drop_null())
        missing = (*MISSING_VALUE, *map(str.lower, options.na_values or ()))
        values = pa.concat_arrays([values, cells.filter(~is_one_of(cells, missing))])
        if len(values) >= _ENOUGH_VALUES:
            break
    [found] = infer_columns([values], options)
    return found.type
