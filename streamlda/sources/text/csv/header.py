"""Find the delimiter and the header of delimited text."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, pairwise

import numpy as np

from streamlda.errors import InputError
from streamlda.rows.names import folded_name
from streamlda.sources.text.cells.conversion import MISSING_VALUE
from streamlda.sources.text.options import LOG_ADVICE, MAX_COLUMNS, WHITESPACE, TextOptions
from streamlda.sources.text.records import Dialect, Records, view

# Commas come last because they also turn up inside numbers and names.
_DELIMITERS = "\t;|,"
# A tab beside another delimiter is padding.
_PARTING_TAB = re.compile(rb"(?:^|[^,;| \t]) *+\t[ \t]*+(?![,;|])")
_LINE_END = re.compile(rb"\r\n|\r|\n|\Z")
_GLANCE_BYTES = 1 << 16
_GLANCE_RECORDS = 200
_TITLE_RECORDS = 50
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?")
_VALUE = re.compile(r"[-+]?[.,]?\d[-+\d.,:/ eETZ]*")


@dataclass(frozen=True)
class Header:
    """The top of a delimited file.

    Attributes
    ----------
    names : one for each field of a row; empty for a field that has no name.
    offset, n_lines : the bytes and lines above the first row.
    n_titles : the records above the header that hold any text.
    """

    dialect: Dialect
    names: tuple[str, ...]
    offset: int
    n_lines: int
    n_titles: int = 0


def is_value(field: str) -> bool:
    """Whether a field looks like a number or a date, which a column's name seldom does."""
    return _VALUE.fullmatch(field) is not None


def find_header(sample: bytes, name: str, options: TextOptions) -> Header:
    """Find the header in whole lines from the start of a file that has some text."""
    hint = re.match(rb'"?sep=([^\w"\r\n\x80-\xff])"?[,;\t]*(?:\r\n|\r|\n)(?=\s*\S)', sample)
    if hint:
        told = options.with_given(delimiter=options.given("delimiter") or hint[1].decode())
        header = find_header(sample[hint.end() :], name, told)
        return replace(header, offset=header.offset + hint.end(), n_lines=header.n_lines + 1)
    glance = _first_lines(sample)
    readings = [_read_with(glance, mark, options) for mark in _delimiters(glance, options)]
    names = options.names
    if names and options.recalled("names") and any(r.has_header_of(names) for r in readings):
        names = None
    most = max(reading.share for reading in readings)
    best = max(readings, key=lambda reading: reading.merit(most, names))
    if not options.given("delimiter") and _is_spaced(best, glance, options):
        raise InputError(
            f"{name}: its columns seem to be parted by spaces. Pass --delimiter ' ' (delimiter= in"
            f" Python), or --delimiter , if it has only one column. {LOG_ADVICE}"
        )
    if best.width > MAX_COLUMNS:
        raise InputError(
            f"{name}: its rows have {best.width:,} columns, and the limit for text is"
            f" {MAX_COLUMNS:,}. Store data this wide as Parquet, Zarr or .npy."
        )
    return best.header(name) if names is None else best.without_header(name, names)


def _delimiters(glance: bytes, options: TextOptions) -> list[str]:
    """Return the delimiters to try. Of two that do equally well, the earlier is taken."""
    if given := options.given("delimiter"):
        return [given]
    possible = _DELIMITERS if _PARTING_TAB.search(glance) else _DELIMITERS[1:]
    found = [options.delimiter, *(mark for mark in possible if mark.encode() in glance)]
    return list(dict.fromkeys(filter(None, found))) or [","]


def _read_with(glance: bytes, delimiter: str, options: TextOptions) -> "_Reading":
    # How a model's files were quoted says nothing of a file with another delimiter.
    is_alike = options.delimiter in (None, delimiter)
    quote = options.quote if is_alike else options.given("quote")
    escape = options.escape if is_alike else options.given("escape")
    dialect = Dialect(delimiter, '"' if quote is None else quote, escape or "")
    if delimiter not in (" ", WHITESPACE):
        return _Reading(glance, dialect)
    aligned = _Reading(glance, replace(dialect, delimiter=" ", aligned=True))
    if delimiter == WHITESPACE:
        return aligned
    # Two spaces are padding or an empty cell between them, whichever gives rows of one width.
    single = _Reading(glance, dialect)
    if options.names and single.share == 1 and single.width == len(options.names):
        return single
    return max(single, aligned, key=lambda reading: (reading.share, -reading.width))


def _is_spaced(best: "_Reading", glance: bytes, options: TextOptions) -> bool:
    """Whether spaces make a table of a file whose first line has no other delimiter."""
    if best.widths[best.filled[0]] > 1 or b" " not in glance:
        return False
    spaced = _read_with(glance, " ", options)
    if spaced.share < 2 / 3 or spaced.share <= best.share or len(spaced.rows) < 2:
        return False
    columns = spaced.columns_below(spaced.rows[0])
    has_numbers = any(2 * _count(_NUMBER, cells) > len(cells) for _, cells in columns)
    return has_numbers or (best.width == 1 and spaced.share == 1 and spaced.width > 2)


def _count(pattern: re.Pattern[str], cells: Sequence[str]) -> int:
    return sum(pattern.fullmatch(cell) is not None for cell in cells)


def _first_lines(sample: bytes) -> bytes:
    """Return enough whole lines to judge by, however long they are."""
    if len(sample) <= _GLANCE_BYTES:
        return sample
    lines = re.match(rb"\s*(?:[^\r\n]*[\r\n]*){1,%d}" % _GLANCE_RECORDS, sample)
    return lines[0] if lines else sample


class _Reading:
    """The first records of a file, as one delimiter would split them."""

    def __init__(self, text: bytes, dialect: Dialect) -> None:
        self.text, self.dialect = text, dialect
        self.records = Records.split(dialect.squeezed(view(text)), dialect)
        self.widths, self.fields = self.records.widths(), cache(self.records.fields)
        content = np.ones(256, bool)
        content[list(b' \t\r\n"' + dialect.delimiter.encode())] = False
        filled = np.logical_or.reduceat(content[self.records.marks], self.records.bounds[:-1])
        self.filled: list[int] = np.flatnonzero(filled)[:_GLANCE_RECORDS].tolist() or [0]
        tally = Counter(self.widths[self.filled].tolist())
        # Titles can outnumber the rows of a short table, and they seldom hold a delimiter.
        self.width = max(
            tally, key=lambda width: (width > 1 and tally[width] > 1, tally[width], width > 1)
        )
        self.share = tally[self.width] / len(self.filled) if self.width > 1 else 0.0
        self.rows = [index for index in self.filled if self.widths[index] == self.width]

    def merit(self, most: float, names: Sequence[str] | None) -> tuple[bool, bool, bool, int]:
        """Rank this reading, given the largest share of records to which any gives one width."""
        usual = self.share >= 0.8 * most
        if names is not None:
            fitting = self.width == len(names)
        else:
            fitting = self.width <= MAX_COLUMNS and not is_value(self.fields(self.rows[0])[0])
        perfect = self.share == 1
        return usual, fitting, perfect, 0 if perfect else self.width

    def has_header_of(self, names: Sequence[str]) -> bool:
        """Whether one of the first records mostly holds these names."""
        known = set(map(folded_name, names))
        records = map(self.fields, self.filled[:_TITLE_RECORDS])
        return any(2 * len(known & set(map(folded_name, r))) > len(r) for r in records)

    def without_header(self, name: str, names: tuple[str, ...]) -> Header:
        spare = self.width == len(names) + 1 and self._ends_empty(self.rows)
        if self.width != len(names) and not spare and len(names) not in self.widths:
            raise InputError(
                f"{name}: --names (names= in Python) gives {len(names):,} names, but the rows have"
                f" {self.width:,} fields. Give one name for each, or set --delimiter."
            )
        return Header(self.dialect, names + ("",) * spare, 0, 0)

    def header(self, name: str) -> Header:
        index = self._first_full_row()
        above = [other for other in self.filled if other < index]
        is_short = bool(above) and self.widths[above[-1]] == self.width - 1
        before = after = 0
        if is_short and self._ends_empty(self.rows):
            index, after = above.pop(), 1
        elif is_short and self._starts_row_names(above[-1], index):
            index, before = above.pop(), 1
        elif self._is_data(index):
            if not above or self._is_data(above[-1]) or self.widths[above[-1]] < self.width / 2:
                raise InputError(
                    f"{name}, line {self.records.lines[index] + 1}: the first row holds values,"
                    " not column names. If the file has no header, name its columns with"
                    f" --names a,b,c (names= in Python). {LOG_ADVICE}"
                )
            # This header disagrees with its rows, and reading them will say so.
            index = above.pop()
        if self.records.unclosed()[index]:
            line = self.records.lines[index] + 1
            raise InputError(
                f"{name}, line {line}: a quote in the header is never closed. If quotes are plain"
                ' text in this file, pass --quote none (quote="" in Python).'
            )
        n_lines = len(self.records.codes[: self.records.bounds[index + 1]].tobytes().splitlines())
        # Aligned text has been squeezed, so only its lines are those of the file.
        offset = max(end.end() for end in islice(_LINE_END.finditer(self.text), n_lines))
        names = ("",) * before + tuple(self.fields(index)) + ("",) * after
        return Header(self.dialect, names, offset, n_lines, len(above))

    def _starts_row_names(self, header: int, index: int) -> bool:
        """Whether rows from `index` on each start with a name of their own, as R writes them."""
        firsts = [self.fields(row)[0] for row in self.rows if row >= index]
        has_values = any(map(is_value, self.fields(index))) and not self._heads_values(index)
        is_row = self._is_data(index) or self._recurs(index) or (has_values and header == 0)
        if self._is_data(header) or not is_row:
            return False
        fractions = [first for first in firsts if re.fullmatch(r"[-+]?\d*[.,]\d+", first)]
        return len(set(firsts)) == len(firsts) > 2 * len(fractions)

    def _ends_empty(self, rows: list[int]) -> bool:
        return all(
            self.records.text(row).rstrip(" ").endswith(self.dialect.delimiter) for row in rows
        )

    def _first_full_row(self) -> int:
        """Pass over titles, which a spreadsheet pads with empty cells to the table's width."""
        worded = self.rows[0]
        for index in self.rows[:_TITLE_RECORDS]:
            fields = self.fields(index)
            if self._is_sentence(index):
                continue
            if all(fields[1:]) or sum(map(bool, fields)) > max(2, self.width / 2):
                # If that is data already, the header was one of the rows with gaps.
                return worded if index != worded and self._is_data(index) else index
            if not any(map(is_value, fields)):
                worded = index
        return self.rows[0]

    def columns_below(self, index: int) -> list[tuple[str, list[str]]]:
        """Return each field of a record, with the cells that the next rows have under it."""
        below = [self.fields(row) for row in self.rows[:_TITLE_RECORDS] if row > index]
        return [
            (field, [row[at] for row in below if at < len(row)])
            for at, field in enumerate(self.fields(index))
        ]

    def _words(self, index: int) -> list[tuple[str, list[str]]]:
        return [pair for pair in self.columns_below(index) if pair[0] and not is_value(pair[0])]

    def _recurs(self, index: int) -> bool:
        """Whether a word of this record is also a cell under it, which a name seldom is."""
        return any(word in cells for word, cells in self._words(index))

    def _heads_values(self, index: int) -> bool:
        """Whether a word of this record stands above numbers or dates, as a name does."""
        return any(
            word.lower() not in MISSING_VALUE and 2 * _count(_VALUE, cells) > len(cells)
            for word, cells in self._words(index)
        )

    def _is_sentence(self, index: int) -> bool:
        """Whether this is a title that happens to have a row's number of commas."""
        spaced = self.dialect.delimiter + " "
        below = next((row for row in self.rows if row > index), None)
        if below is None or not 0 < self.records.text(index).count(spaced) == self.width - 1:
            return False
        if spaced in self.records.text(below) or any(map(is_value, self.fields(below))):
            return False
        return self._heads_values(below) and not self._recurs(below)

    def _is_data(self, index: int) -> bool:
        """Whether a record is like the rows below it, rather than names for them."""
        values = list(filter(is_value, self.fields(index)))
        if not values:
            return False
        if not self._words(index) or self._recurs(index):
            return True
        # Years, wavelengths and positions make good names, and they come in order.
        ordered = len(values) > 1 and all((len(a), a) < (len(b), b) for a, b in pairwise(values))
        return not (self._heads_values(index) or ordered)
