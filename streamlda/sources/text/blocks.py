"""Cut a stream of text into blocks of whole records, each with its byte offset and line number."""

import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from streamlda.errors import InputError
from streamlda.sources.text.options import MAX_RECORD_BYTES
from streamlda.sources.text.records import (
    CR,
    LF,
    QUOTE,
    Bytes,
    Dialect,
    find_quotes,
    has_simple_quotes,
    holds,
    last_of,
    line_breaks,
    runs_of_lines,
    view,
)
from streamlda.sources.text.streams import Growing, Readable
from streamlda.stats.moments import Indices


@dataclass(frozen=True)
class Position:
    """The start of a record: its offset in the decompressed text, and its line counted from 1.

    In a log whose fields can change, `heading` is the last line above it that names them. It is
    empty if there is none, and None if it has not been looked for.
    """

    offset: int = 0
    line: int = 1
    heading: bytes | None = None


@dataclass(frozen=True)
class TextBlock:
    """Whole records.

    Attributes
    ----------
    n_lines : the lines in `data`, counting a last one that has no line end.
    simple : every line is one record, and no quote is unclosed or has spaces before it.
    quoted : a field may be in quotes.
    is_last : nothing follows it.
    heading : that of the position after it.
    """

    data: pa.Buffer
    start: Position
    n_lines: int
    simple: bool
    quoted: bool
    is_last: bool = False
    heading: bytes | None = None

    @property
    def stop(self) -> Position:
        offset, line = self.start.offset + self.data.size, self.start.line + self.n_lines
        return Position(offset, line, self.heading)

    @property
    def terminated(self) -> bool:
        return view(self.data)[-1] in (LF, CR)


def cut_blocks(
    stream: Readable, name: str, start: Position, size: int, dialect: Dialect
) -> Iterator[TextBlock]:
    """Yield blocks of about `size` bytes from a stream that stands at `start`.

    A line break inside a quoted field does not end a record. The blocks joined are exactly the
    stream, and only the last can lack a line end.
    """
    size = min(size, MAX_RECORD_BYTES)
    pending, ended = view(b""), False
    growing, held_since = stream if isinstance(stream, Growing) else None, time.monotonic()
    while not ended:
        # Doubling keeps the search for the end of a long record linear.
        wanted = min(max(size, len(pending)), MAX_RECORD_BYTES + 1 - len(pending))
        data = np.empty(len(pending) + wanted, np.uint8)
        data[: len(pending)] = pending
        count = stream.readinto(data[len(pending) :])
        data = data[: len(pending) + count]
        ended = count < wanted if growing is None else not growing.is_open
        if count < wanted:
            data = data.copy()  # A short file's block must not hold the room for a long one.
        full = len(data) > MAX_RECORD_BYTES
        marks = dialect.marks(data)
        quoted = bool(dialect.quote) and holds(marks, QUOTE)
        delimiter = dialect.delimiter if quoted else None
        held_since = held_since if len(pending) else time.monotonic()
        is_late = growing is not None and growing.is_stalled(time.monotonic() - held_since)
        length, n_lines, simple = _whole_records(marks, delimiter, ended, full or is_late)
        pending = data[length:]
        if not (ended or len(pending) or growing):
            pending = view(stream.read(1))
            ended = not len(pending)
        if length:
            block = TextBlock(
                pa.py_buffer(data).slice(0, length), start, n_lines, simple, quoted, ended
            )
            yield block
            start, held_since = block.stop, time.monotonic()
        elif full:
            raise line_too_long(name, start.line)


def with_headings(blocks: Iterable[TextBlock], mark: bytes, heading: bytes) -> Iterator[TextBlock]:
    """Tell each block the last line above it that starts with `mark`, at first `heading`."""
    for block in blocks:
        start, text = replace(block.start, heading=heading), block.data.to_pybytes()
        at = max(text.rfind(end + mark) for end in (b"\n", b"\r")) + 1
        if text.startswith(mark, at):
            heading = text[at:].split(b"\n", 1)[0].split(b"\r", 1)[0]
        yield replace(block, start=start, heading=heading)


def line_too_long(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: the row is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB."
        " Check that this is a CSV or JSON Lines file, with one row on each line."
    )


def end_of_lines(data: Bytes) -> int:
    """Return the length of the whole lines. A final CR may be half of a CRLF, so it waits."""
    length = last_of(data, LF) + 1
    return length + last_of(data[length:-1], CR) + 1


def _whole_records(
    data: Bytes, delimiter: str | None, ended: bool, full: bool
) -> tuple[int, int, bool]:
    """Return the length of the whole records in `data`, their lines, and if they are simple.

    The `delimiter` is None if no field is in quotes.
    """
    length = len(data) if ended else end_of_lines(data)
    if not length:
        return 0, 0, True
    codes = data[:length]
    if (count := _simple_breaks(codes, delimiter)) is not None:
        return length, count + (codes[-1] not in (LF, CR)), True
    assert delimiter
    breaks = line_breaks(codes)
    ends = np.flatnonzero(breaks)
    quotes = find_quotes(codes, delimiter, ends)
    outside = quotes.outside(ends)
    ends = ends[outside]
    if not ended and len(quotes.unclosed):
        # Text still to come may close the last quote, unless its record is already too long.
        last = quotes.unclosed[-1]
        settled = ends[ends < last]
        closer_seen = len(quotes.closes) > 0 and quotes.closes[-1] > last
        if not closer_seen and (len(settled) or not full):
            length = int(settled[-1]) + 1 if len(settled) else 0
            breaks = breaks[:length]
    count = int(np.count_nonzero(breaks))
    untidy = quotes.padding.size or (quotes.unclosed < length).any()
    unterminated = bool(length and not breaks[-1])
    return length, count + unterminated, bool(outside[:count].all() and not untidy)


def _simple_breaks(codes: Bytes, delimiter: str | None) -> int | None:
    """Count the line ends, or return None unless quotes only wrap fields within one line."""
    count = 0
    for lines in runs_of_lines(codes):
        breaks = line_breaks(lines)
        if delimiter and not has_simple_quotes(lines, delimiter, breaks):
            return None
        count += int(np.count_nonzero(breaks))
    return count


def as_utf8(data: pa.Buffer) -> tuple[pa.Buffer, Indices]:
    """Return the text with ASCII's SUB for each byte that is not UTF-8, and where those are."""
    offsets = pa.py_buffer(np.array([0, data.size], np.int32))
    try:
        # ASCII is far quicker to recognise.
        if view(data).max(initial=0) > 127:
            pa.Array.from_buffers(pa.string(), 1, [None, offsets, data]).validate(full=True)
    except pa.ArrowInvalid:
        text = data.to_pybytes().decode(errors="surrogateescape")
        mended = re.sub("[\udc80-\udcff]", "\x1a", text).encode()
        return pa.py_buffer(mended), np.flatnonzero(view(mended) != view(data))
    return data, np.empty(0, np.intp)


def lines_at(data: pa.Buffer, offsets: Indices) -> Indices:
    """Return the lines, counted from zero, that hold the bytes at these offsets."""
    return np.unique(np.searchsorted(np.flatnonzero(line_breaks(view(data))), offsets))
