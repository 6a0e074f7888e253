"""A CSV, TSV, JSON Lines or log file as a table."""

import copy
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self

import pyarrow as pa

from streamlda.errors import InputError
from streamlda.rows.batch import ReadLog
from streamlda.rows.names import folded_name
from streamlda.rows.receipt import Receipt
from streamlda.sources.files import File
from streamlda.sources.formats.base import FileTable, ending_with
from streamlda.sources.incremental.log_resume import (
    LONGEST_START,
    RunningChecksum,
    finished_lines,
    known_starts,
    opening_receipt,
    unfinished_start,
)
from streamlda.sources.partitions import Partition, Plan
from streamlda.sources.scan import ReadOptions, Scan, Use, lacking
from streamlda.sources.text.blocks import Position, TextBlock, cut_blocks
from streamlda.sources.text.cells.inference import unit_of
from streamlda.sources.text.options import TextOptions
from streamlda.sources.text.reader import Head, Reader, read_head
from streamlda.sources.text.records import NO_QUOTES
from streamlda.sources.text.streams import Readable, Replay, TextStream, decoding, open_stream

_BATCHES_IN_A_RANGE = 4


class TextTable(FileTable):
    """Its content tells its format, and how it is compressed."""

    typed = False
    suffixes = (
        *("csv", "tsv", "tab", "psv", "txt", "log", "dat", "json", "jsonl", "ndjson"),
        *("gz", "zst", "zstd", "bz2", "zip"),
    )

    def __init__(self, file: File, options: TextOptions) -> None:
        super().__init__(file)
        self._options = options
        self._head: Head | None = None

    @classmethod
    def open(cls, file: File, options: ReadOptions, text: TextOptions) -> "TextTable":
        return TextPipe(file, text) if file.is_stream else TextFile(file, text)

    def prepared(self, use: Use) -> Self:
        options = self._options.like(use.reading)
        if options == self._options:
            return self
        alike = copy.copy(self)
        alike._options, alike._head = options, None
        return alike

    def units(self) -> dict[str, str]:
        """Return the sign or unit of each column whose numbers carry one."""
        return {folded_name(f.name): unit for f in self.schema() if (unit := unit_of(f))}

    @property
    def is_open(self) -> bool:
        found = self._known_head().format
        return found is not None and not found.has_fixed_columns

    def may_hold(self, column: str) -> bool:
        """Whether it has a column, or may turn out to: only a header names them all."""
        return self.is_open or not lacking([column], self.schema().names)

    def schema(self) -> pa.Schema:
        """Return the columns that the start of the file shows; none for an empty file."""
        head = self._known_head()
        return head.format.schema() if head.format else pa.schema([])

    def detected(self) -> dict[str, str]:
        """Return the options that the start of the file has settled."""
        head = self._known_head()
        return head.format.detected() if head.format else {}

    def _known_head(self) -> Head:
        if self._head is None:
            with decoding(self.file, self._options):
                self._head = self._read_head()
        return self._head

    def _read_head(self) -> Head:
        raise NotImplementedError

    def _reader(self, scan: Scan) -> Reader | None:
        head = self._known_head()
        if head.format is None:
            return None
        if head.format.has_fixed_columns:
            found = scan.match(self.schema().names, self.name)
            if len(found) < len(scan.types):
                as_written = tuple(name for name in scan.as_written if name in found)
                scan = replace(scan, types={n: scan.types[n] for n in found}, as_written=as_written)
        else:
            scan.require_expected(self.schema().names, self.name)
        return Reader(self.file, head.format, scan, head.format.parser(self.name, scan))


class TextFile(TextTable):
    """A file that can be opened again. Between passes it holds no data and no handle."""

    # For an update: what has been read already, the classes known, and where to stop.
    _read: Receipt | None = None
    _labels: Collection[str] | None = None
    _stop: int | None = None

    @property
    def offset(self) -> int:
        return 0 if self._read is None else self._read.length

    def _opened(self) -> AbstractContextManager[TextStream]:
        return open_stream(self.file, self._options)

    def _read_head(self) -> Head:
        with self._opened() as stream:
            return read_head(stream.text, self.name, self._options)[0]

    def following(
        self, read: Receipt | None, labels: Collection[str] | None = None, stop: int | None = None
    ) -> Self:
        """Return the table of the rows that come after `read`, up to the offset `stop`.

        Given the `labels` that are known, it leaves out a last line that is plainly unfinished.
        """
        rest = copy.copy(self)
        rest._read, rest._labels, rest._stop = read, labels, stop
        return rest

    def from_start(self) -> Self:
        whole = copy.copy(self)
        whole._read = None
        return whole

    def unfinished_start(self) -> bytes | None:
        """Return its text, if its writer has yet to end the header or the first object."""
        if self._options.names or (self.size or 0) > LONGEST_START:
            return None
        with self._opened() as stream, decoding(self.file, self._options):
            return unfinished_start(stream.text)

    def opening_receipt(self) -> Receipt | None:
        """Return the receipt for everything above the first row, or None for an empty file."""
        head = self._known_head()
        with self._opened() as stream, decoding(self.file, self._options):
            return opening_receipt(self.file, stream.text, head.start) if head.format else None

    def _sealed(self, read: Receipt) -> Receipt:
        """A short log that grew while it was read may have been opened in its first row."""
        now = None if read.head or self.file.is_as_listed() else self.opening_receipt()
        return replace(read, first=now.first, head=now.head) if now else read

    def whole_receipt(self, opening: Receipt) -> Receipt:
        with self._opened() as stream, decoding(self.file, self._options):
            checksum = RunningChecksum(replace(opening, length=0, digest="0"))
            deque(
                checksum.follow(cut_blocks(stream.text, self.name, Position(), 1 << 20, NO_QUOTES)),
                0,
            )
        return checksum.receipt

    def known_starts(
        self, opening: Receipt, receipts: Sequence[Receipt]
    ) -> list[tuple[Receipt, Receipt]]:
        with self._opened() as stream, decoding(self.file, self._options):
            return known_starts(opening, stream.text, receipts)

    def signature(self) -> Any:
        return [self.file.size, self.file.stamp, self.offset]

    def partitions(self, scan: Scan) -> Iterator[Partition]:
        reader, read, plan = self._reader(scan), self._read, scan.plan
        if reader is None:
            return
        start = reader.start if read is None else Position(read.length, read.line)
        if self._stop is not None:
            yield Partition(partial(reader.read_range, start, self._stop))
            return
        warnings: list[str] = []
        with self._opened() as stream:
            if plan.portable and not stream.verbatim:
                yield self.as_one_partition(scan)
                return
            start = reader.advance(stream, start)
            blocks = reader.blocks(stream.text, start)
            if self._labels is not None:
                blocks = finished_lines(blocks, reader, self._labels, warnings)
            opening = (read or self.opening_receipt()) if plan.receipts else None
            checksum = opening and RunningChecksum(opening)
            blocks = checksum.follow(blocks) if checksum else blocks
            if plan.portable:
                partitions = _ranges(reader, blocks, start, plan)
            else:
                partitions = _read_blocks(reader, blocks, stream)

            def ending() -> ReadLog:
                if not checksum or checksum.receipt.length <= reader.start.offset:
                    return ReadLog()
                return ReadLog(warnings=tuple(warnings), receipts=(self._sealed(checksum.receipt),))

            yield from ending_with(partitions, ending, scan) if checksum else partitions


def _read_blocks(
    reader: Reader, blocks: Iterable[TextBlock], stream: TextStream
) -> Iterator[Partition]:
    done = 0
    for block in blocks:
        reached = block.stop.offset if stream.verbatim else stream.stored.tell()
        read = partial(reader.read_block, block)
        yield Partition(read, reached - done, held_bytes=block.data.size)
        done = reached


def _ranges(
    reader: Reader, blocks: Iterable[TextBlock], start: Position, plan: Plan
) -> Iterator[Partition]:
    """Yield byte ranges. Only a scan can tell where records end and which lines they are on."""
    stop, done = start, 0
    for block in blocks:
        stop = block.stop
        if stop.offset - start.offset >= _BATCHES_IN_A_RANGE * plan.batch_bytes:
            yield Partition(partial(reader.read_range, start, stop.offset), stop.offset - done)
            start, done = stop, stop.offset
    if stop != start:
        yield Partition(partial(reader.read_range, start, stop.offset), stop.offset - done)


class TextPipe(TextTable):
    """Standard input or a pipe. It stays open, with its sample, until its one pass."""

    _unread: tuple[Readable, ExitStack] | None = None

    def prepared(self, use: Use) -> Self:
        """There can be no second table of a pipe, and its sample cannot be taken again."""
        if self._head is None:
            self._options = self._options.like(use.reading)
        return self

    def _read_head(self) -> Head:
        with ExitStack() as stack:
            stream = stack.enter_context(open_stream(self.file, self._options))
            return self._keep_open(stream.text, stack)

    def _keep_open(self, text: Readable, stack: ExitStack) -> Head:
        head, taken = read_head(text, self.name, self._options)
        self._unread = Replay(taken[head.start.offset :], text), stack.pop_all()
        return head

    def partitions(self, scan: Scan) -> Iterator[Partition]:
        reader = self._reader(scan)
        if self._unread is None:
            raise InputError(f"{self.name} can be read only once. Save it to a file first.")
        (text, stack), self._unread = self._unread, None
        with stack:
            if reader is not None:
                for block in reader.blocks(text, reader.start):
                    yield self._partition(reader, block)

    def _partition(self, reader: Reader, block: TextBlock) -> Partition:
        size = block.data.size
        return Partition(partial(reader.read_block, block), size, held_bytes=size)
