"""A CSV, TSV or JSON Lines file as a table."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import pyarrow as pa

from streamlda.errors import InputError, quoted
from streamlda.sources.location import Location
from streamlda.sources.tables import Request, Table, TablePart, TextOptions
from streamlda.sources.text.head import Head, read_head
from streamlda.sources.text.parts import BlockPart, RangePart, Reader
from streamlda.sources.text.streams import Readable, Replay, decoding, open_stream

_BATCHES_IN_A_RANGE = 4
_DELIMITER_NAMES = {"\\t": "\t", "tab": "\t"}


def open_text(location: Location, options: TextOptions) -> Table:
    """Return a text file as a table, without reading it.

    Its content tells whether it is delimited or JSON Lines, and how it is compressed.
    """
    options = _checked(options)
    return TextPipe(location, options) if location.is_stream else TextFile(location, options)


def _checked(options: TextOptions) -> TextOptions:
    delimiter = _DELIMITER_NAMES.get(options.delimiter or "", options.delimiter)
    if delimiter is not None and (
        len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0'
    ):
        raise InputError(
            f"The delimiter must be one ASCII character, or tab, not {quoted(delimiter)}."
        )
    choices = {"decimal": ".,", "date_order": ("dmy", "mdy"), "on_bad_rows": ("error", "skip")}
    for option, (one, other) in choices.items():
        value = getattr(options, option)
        if value not in (one, other, getattr(TextOptions, option)):
            raise InputError(f'{option} must be "{one}" or "{other}", not {quoted(value)}.')
    names = None if options.names is None else tuple(options.names)
    return replace(options, delimiter=delimiter, names=names)


class _Text:
    def __init__(self, location: Location, options: TextOptions) -> None:
        self._location, self._options = location, options
        self._head: Head | None = None

    @property
    def name(self) -> str:
        return self._location.name

    @property
    def size(self) -> int | None:
        return self._location.size

    @property
    def rereadable(self) -> bool:
        return not self._location.is_stream

    def schema(self) -> pa.Schema:
        """Return the columns that the start of the file shows; none for an empty file."""
        head = self._known_head()
        return head.format.schema() if head.format else pa.schema([])

    def _known_head(self) -> Head:
        if self._head is None:
            with decoding(self._location, self._options.encoding):
                self._head = self._read_head()
        return self._head

    def _read_head(self) -> Head:
        raise NotImplementedError

    def _reader(self, request: Request) -> Reader | None:
        head = self._known_head()
        if head.format is None:
            return None
        return Reader(self._location, head.start, head.format.parser(self.name, request))


class TextFile(_Text):
    """A file that can be opened again. Between passes it holds no data and no handle."""

    def _read_head(self) -> Head:
        with open_stream(self._location, self._options.encoding) as stream:
            return read_head(stream.text, self.name, self._options)[0]

    def parts(self, request: Request) -> Iterator[TablePart]:
        reader = self._reader(request)
        if reader is None:
            return
        with open_stream(self._location, self._options.encoding) as stream:
            if request.plan.portable and not stream.verbatim:
                yield RangePart(reader, reader.start, None, self.size or 0)
                return
            reader.advance(stream, reader.start.offset)
            if request.plan.portable:
                yield from _ranges(reader, stream.text, request)
                return
            done = 0
            for block in reader.blocks(stream.text, reader.start):
                reached = block.stop.offset if stream.verbatim else stream.stored.tell()
                yield BlockPart(reader, block, reached - done)
                done = reached


def _ranges(reader: Reader, text: Readable, request: Request) -> Iterator[RangePart]:
    """Yield byte ranges. Only a scan can tell where records end and which lines they are on."""
    start = stop = reader.start
    done = 0
    for block in reader.blocks(text, start):
        stop = block.stop
        if stop.offset - start.offset >= _BATCHES_IN_A_RANGE * request.plan.batch_bytes:
            yield RangePart(reader, start, stop.offset, stop.offset - done)
            start, done = stop, stop.offset
    if stop != start:
        yield RangePart(reader, start, stop.offset, stop.offset - done)


class TextPipe(_Text):
    """Standard input or a pipe. It stays open, with its sample, until its one pass."""

    _unread: tuple[Readable, ExitStack] | None = None

    def _read_head(self) -> Head:
        with ExitStack() as stack:
            stream = stack.enter_context(open_stream(self._location, self._options.encoding))
            head, taken = read_head(stream.text, self.name, self._options)
            self._unread = Replay(taken[head.start.offset :], stream.text), stack.pop_all()
        return head

    def parts(self, request: Request) -> Iterator[TablePart]:
        reader = self._reader(request)
        if self._unread is None:
            raise InputError(f"{self.name} can be read only once. Save it to a file first.")
        (text, stack), self._unread = self._unread, None
        with stack:
            if reader is not None:
                for block in reader.blocks(text, reader.start):
                    yield BlockPart(reader, block, block.data.size)
