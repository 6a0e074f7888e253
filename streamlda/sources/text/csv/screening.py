"""Set aside the records of delimited text that are not rows of data, and find stray quotes."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamlda.errors import printable, quoted
from streamlda.rows.arrow_columns import is_number
from streamlda.rows.batch import Skip
from streamlda.rows.names import folded_name
from streamlda.rows.values import trimmed
from streamlda.sources.text.cells.conversion import MISSING_VALUE
from streamlda.sources.text.cells.inference import InferredColumn
from streamlda.sources.text.csv.header import Header, is_value
from streamlda.sources.text.line_format import RowFilter
from streamlda.sources.text.records import Bytes, Mask, Records, literal, matches
from streamlda.stats.moments import Indices

# Prose can pass for a few rows by chance, unless each of its lines does.
_SURE_ROWS, _SURE_DELIMITERS = 8, 4
# A regular expression counts up to 1,000 fields, and each one tried is a pass over the block.
_FIELDS_IN_REACH, _FIELDS_TRIED = 1000, 3
_TOTALS = frozenset(
    {"total", "totals", "total:", "grand total", "total result", "subtotal", "sub-total", "sum"}
    | {"sub total", "all", "overall", "summe", "gesamt", "gesamtergebnis", "totaal", "totale"}
)
_TAIL_BYTES = 1 << 16


def screen(records: Records, header: Header, names: Sequence[str], row_filter: RowFilter) -> None:
    """Set aside the records that are empty, repeat the header or cannot be split."""
    dialect, widths = header.dialect, records.widths()
    pair = f"|{literal(dialect.quote * 2)}" if dialect.quote else ""
    empty = matches(records.array(), rf"(?:[\s{literal(dialect.delimiter)}]{pair})*")
    if row_filter.scan.every_row:
        empty &= (widths != len(header.names)) | matches(records.array(), r" *[\r\n]*")
    row_filter.drop(np.flatnonzero(empty), Skip.EMPTY_ROW)
    row_filter.drop(repeated_headers(records, header), Skip.REPEATED_HEADER)
    _refuse_other_headers(records, header, row_filter)

    def open_quote(record: int) -> tuple[str | None, str]:
        assert records.quotes is not None
        start, marks = records.bounds[record], records.quotes.unclosed
        before = records.codes[start : marks[np.searchsorted(marks, start)]].tobytes()
        at = len(dialect.fields(before.decode())) - 1
        column = names[at] if at < len(header.names) else None
        advice = _dialect_advice(records, record)
        if dialect.quote.encode() in records.codes[records.bounds[record + 1] :].tobytes():
            advice += f" If its field does hold rows, pass --quote {shlex.quote(dialect.quote)}."
        return column or None, f"a quote is opened and never closed.{advice}"

    def wrong_width(record: int) -> tuple[str | None, str]:
        found, expected = widths[record], len(header.names)
        column = names[found] if found < expected else None
        return column or None, (
            f"the row has {found:,} field{'s' * int(found != 1)} where the header has"
            f" {expected:,}, split at {quoted(dialect.delimiter)}:"
            f" {quoted(records.text(record))}.{_dialect_advice(records, record)}"
        )

    row_filter.reject(np.flatnonzero(records.unclosed()), open_quote)
    row_filter.reject(np.flatnonzero(widths != len(header.names)), wrong_width)


def _dialect_advice(records: Records, record: int) -> str:
    """Name the option under which a record that cannot be split may be sound."""
    text, dialect = records.text(record), records.dialect
    hidden = [mark for mark in dialect.quote + dialect.delimiter if "\\" + mark in text]
    if hidden and not dialect.escape:
        return f" {escape_advice(hidden[0])}."
    if dialect.quote and any(f.startswith(dialect.quote) for f in text.split(dialect.delimiter)):
        return ' If quotes are plain text in this file, pass --quote none (quote="" in Python).'
    if dialect.quote == '"' and re.search(rf"(?:^|{re.escape(dialect.delimiter)}) *'", text):
        return ' If this file has its fields in single quotes, pass --quote "\'".'
    if dialect.delimiter == " " and not dialect.aligned:
        return " If any run of spaces parts the columns, pass --delimiter whitespace."
    return ""


def escape_advice(mark: str) -> str:
    mark = printable(mark)
    return f"If \\{mark} stands for {mark}, pass --escape '\\' (escape= in Python)"


def _folded(records: Records, record: int) -> list[str]:
    fields = records.dialect.fields(records.text(record).removeprefix("\ufeff"))
    return [folded_name(field) for field in fields if field]


def _starting_with(records: Records, names: list[str]) -> list[int]:
    """Return the records whose first two fields with any text are both among `names`."""
    quote = records.dialect.quote
    name = "|".join(literal(name.replace(quote, quote * 2)) for name in names)
    gap = rf"[\s{literal(quote + records.dialect.delimiter)}]"
    pattern = rf"(?is)(?:\xef\xbb\xbf)?{gap}*(?:{name})(?:{gap}*|{gap}+(?:{name})(?:{gap}.*)?)"
    return np.flatnonzero(matches(records.array(), pattern)).tolist()


def repeated_headers(records: Records, header: Header) -> Indices:
    names = [name for name in header.names if name]
    folded = list(map(folded_name, names))
    return np.array(
        [r for r in _starting_with(records, names[:2]) if _folded(records, r) == folded], int
    )


def _refuse_other_headers(records: Records, header: Header, row_filter: RowFilter) -> None:
    """Stop at a header in another order: skipping it would put values in the wrong columns."""
    names = [name for name in header.names if name]
    if any(map(is_value, names)):
        return
    folded = sorted(map(folded_name, names))
    for record in _starting_with(records, names[:200]):
        if row_filter.keep[record] and sorted(_folded(records, record)) == folded:
            raise row_filter.origin.error(
                record,
                None,
                "the header is repeated with its columns in another order."
                " Split the file at this line and give both parts.",
            )


def words_for_totals(columns: Iterable[pa.Array], most: int) -> frozenset[str]:
    """Return the words such as Total, less those that more than `most` cells show to be levels."""
    cells = pc.ascii_lower(trimmed(pa.concat_arrays([pa.array([], pa.string()), *columns])))
    counts = Counter(cells.filter(pc.is_in(cells, pa.array(_TOTALS, pa.string()))).to_pylist())
    levels = {word for word, count in counts.items() if count > most}
    return _TOTALS - levels if levels else _TOTALS


def reject_totals(
    codes: Bytes, header: Header, totals: frozenset[str], label: int | None, row_filter: RowFilter
) -> None:
    """Reject a file's last rows while their only text is one of `totals`, which no other row has.

    The word must be the row's first cell or its `label`. Anywhere else it may be a rare level.
    """
    dialect = header.dialect
    filler = b" \t" + (dialect.delimiter + dialect.quote).encode()
    mark, padding = literal(dialect.delimiter), rf"[\s{literal(dialect.quote)}]*"
    for back, line in enumerate(reversed(codes[-_TAIL_BYTES:].tobytes().splitlines()), 1):
        if not line.strip(filler):
            continue
        fields = dialect.fields(line.decode(errors="replace"))
        filled = [at for at, field in enumerate(fields) if field.lower() not in MISSING_VALUE]
        words = [at for at in filled if not any(map(str.isdigit, fields[at]))]
        if len(fields) != len(header.names) or len(words) != 1:
            return
        if words[0] not in (filled[0], label) or (word := fields[words[0]]).lower() not in totals:
            return
        cell = rf"(?i)(?:^|{mark}){padding}{literal(word)}{padding}(?:{mark}|$)"
        if pc.match_substring_regex(Records.split(codes, dialect).array(), cell).true_count != 1:
            return
        row_filter.reject(np.array([len(row_filter.keep) - back]), partial(_as_totals, word))


def _as_totals(word: str, record: int) -> tuple[None, str]:
    problem = f"the last row holds {quoted(word)} and numbers, so it is taken for a row of totals."
    return None, problem


@dataclass(frozen=True)
class Lines:
    """The lines of a block, split with no regard to quotes."""

    codes: Bytes
    header: Header
    columns: Sequence[InferredColumn]

    def are_rows(self, first: Indices, last: Indices) -> Mask:
        """Mark the runs of lines, each from `first` to `last`, that are surely rows."""
        breaks, full = last - first, _count(self._full, first, last)
        many = (breaks >= _SURE_ROWS) & (2 * full > breaks)
        few = (full > breaks) & (breaks * (len(self.columns) - 1) >= _SURE_DELIMITERS)
        rows = many | few
        if rows.any():
            typed = _count(self._typed, first, last)
            rows = (many & (typed >= _SURE_ROWS)) | (few & (typed > breaks))
            rows |= few & (not any(is_number(column.type) for column in self.columns))
        if rows.any():
            # A table inside a field shares its first and last lines with the other fields.
            rows &= (self._full[first] & self._full[last]) | ~self._in_one_row(first, last)
        return rows

    def warn_of_swallowed_rows(self, records: Records, n_lines: int, row_filter: RowFilter) -> None:
        """Point out a record in which nearly every line has a row's width."""
        first, spans = records.lines, np.diff(records.lines, append=n_lines)
        suspect = np.flatnonzero(spans > (1 if len(self.columns) > 2 else _SURE_ROWS))
        if len(suspect):
            full = _count(self._full, first[suspect], (first + spans - 1)[suspect])
            suspect = suspect[full >= 0.9 * spans[suspect]]
        for record in suspect[:1].tolist():
            problem = (
                f"a quoted field runs over {spans[record]:,} lines that look like rows, and they"
                " are read as one row. Check for a stray quote, or pass --quote none"
            )
            row_filter.warn(str(row_filter.origin.error(record, None, problem)))

    @cached_property
    def _lines(self) -> Records:
        return Records.split(self.codes, replace(self.header.dialect, quote=""))

    @cached_property
    def _full(self) -> Mask:
        return self._lines.widths() == len(self.columns)

    def _in_one_row(self, first: Indices, last: Indices) -> Mask:
        """Mark the runs that lie within a record of the right width if every quote is believed."""
        records = Records.split(self.codes, self.header.dialect)
        start, stop = np.searchsorted(records.lines, [first, last], "right") - 1
        return (start == stop) & (records.widths()[start] == len(self.columns))

    @cached_property
    def _typed(self) -> Mask:
        """Mark the full lines that have numbers where a row has numbers, and not in its text."""
        kinds = list(enumerate(column.type for column in self.columns[:_FIELDS_IN_REACH]))
        numeric = [at for at, kind in kinds if is_number(kind)][:_FIELDS_TRIED]
        texts = [at for at, kind in kinds if kind == pa.string()][:_FIELDS_TRIED]
        typed = self._full & (2 * sum(map(self._has_number, numeric)) > len(numeric))
        return typed & (sum(map(self._has_number, texts)) == 0)

    def _has_number(self, at: int) -> Mask:
        mark = literal(self.header.dialect.delimiter)
        number = r" *[-+.]?\d[-+.\deE]*" + r"(?:,\d+)?" * (self.header.dialect.delimiter != ",")
        pattern = rf"(?s)(?:[^{mark}]*{mark}){{{at}}}{number}\s*(?:{mark}.*)?"
        return matches(self._lines.array(), pattern)


def _count(marked: Mask, first: Indices, last: Indices) -> Indices:
    lines = np.flatnonzero(marked)
    return np.searchsorted(lines, last, "right") - np.searchsorted(lines, first)
