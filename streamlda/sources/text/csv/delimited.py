"""Parse blocks of CSV, TSV and other delimited text."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from streamlda.errors import InputError, quoted
from streamlda.rows.arrow_columns import CATEGORY, whole
from streamlda.rows.batch import Batch, ReadLog, Skip
from streamlda.rows.names import require_names
from streamlda.rows.origin import RowOrigin
from streamlda.rows.values import FALSE_WORDS, TRUE_WORDS, trimmed
from streamlda.sources.scan import Scan
from streamlda.sources.text.blocks import Position, TextBlock
from streamlda.sources.text.cells.conversion import MISSING_VALUE, Style, convert
from streamlda.sources.text.cells.inference import (
    InferredColumn,
    agreed_options,
    infer_columns,
    schema_field,
)
from streamlda.sources.text.csv.header import Header, find_header, is_value
from streamlda.sources.text.csv.screening import (
    Lines,
    escape_advice,
    reject_totals,
    repeated_headers,
    screen,
    words_for_totals,
)
from streamlda.sources.text.line_format import LineFormat, RowFilter, TextSample
from streamlda.sources.text.options import WHITESPACE
from streamlda.sources.text.records import (
    Bytes,
    Dialect,
    Records,
    as_mask,
    holds,
    runs_of_lines,
    view,
)


def _cases(words: tuple[str, ...]) -> list[str]:
    return sorted({case for word in words for case in (word, word.upper(), word.title())})


_SPELLINGS = {
    "null_values": [*_cases(MISSING_VALUE), "NaN"],
    "true_values": _cases(TRUE_WORDS),
    "false_values": _cases(FALSE_WORDS),
}
# Arrow builds an index of the spellings for each column of each block, which wide files feel.
_FEW_SPELLINGS = {"null_values": ["", "NA", "NaN", "nan"]}
_MANY_COLUMNS = 500
_INDEX_WARNING = "the first column has no name, so it is taken for a row index and left out"


@dataclass(frozen=True)
class Namesake:
    """A field `at` whose header is that of the field `first`. It `is_copy` if their cells agree."""

    at: int
    first: int
    is_copy: bool


@dataclass(frozen=True)
class Delimited(LineFormat):
    """A CSV file or the like.

    Attributes
    ----------
    names : one for each field, and empty for a field that is no column.
    totals : the words such as Total that no row of data in the sample has.
    warnings : what the user should hear of the header and the sample.
    """

    header: Header
    names: tuple[str, ...]
    columns: tuple[InferredColumn, ...]
    namesakes: tuple[Namesake, ...]
    totals: frozenset[str]
    warnings: tuple[str, ...]

    @classmethod
    def sniff(cls, sample: TextSample) -> Self:
        """Any text is delimited, if only as one column."""
        header = find_header(sample.text, sample.name, sample.options)
        dialect, rows = header.dialect, sample.text[header.offset :]
        records = Records.split(dialect.squeezed(view(rows)), dialect)
        keep = (records.widths() == len(header.names)) & ~records.unclosed()
        keep[repeated_headers(records, header)] = False
        fields = dict.fromkeys(range(len(header.names)), pa.string())
        cells = list(_read(records.joined(keep), header, fields).values())
        columns = infer_columns(cells, sample.options, dialect.delimiter)
        names, namesakes = _column_names(header, columns, cells)
        warnings = [_INDEX_WARNING] * (not names[0] and not pa.types.is_null(columns[0].type))
        if _has_escaped_quotes(rows, dialect):
            warnings.append(f"some quotes follow a backslash. {escape_advice(dialect.quote)}")
        texts = [c for c, column in zip(cells, columns, strict=True) if column.type == pa.string()]
        if sample.goes_on:
            # One text in a sample may be a dirty cell, so it does not settle a column.
            columns = [replace(c, type=pa.null()) if c.lone else c for c in columns]
        return cls(
            sample.options,
            Position(sample.start.offset + header.offset, sample.start.line + header.n_lines),
            header,
            names,
            tuple(columns),
            namesakes,
            words_for_totals(texts, most=not sample.goes_on) if len(records) > 2 else frozenset(),
            tuple(warnings),
        )

    @property
    def dialect(self) -> Dialect:
        return self.header.dialect

    def detected(self) -> dict[str, str]:
        styles = agreed_options(column.style for column in self.columns)
        delimiter = WHITESPACE if self.dialect.aligned else self.dialect.delimiter
        return styles | ({"delimiter": delimiter} if len(self.names) > 1 else {})

    def schema(self) -> pa.Schema:
        return self._schema

    @cached_property
    def _schema(self) -> pa.Schema:
        """Files that are alike share one description, and so this."""
        pairs = zip(self.names, self.columns, strict=True)
        return pa.schema(schema_field(name, c.type, c.style) for name, c in pairs if name)

    def parser(self, name: str, scan: Scan) -> "DelimitedParser":
        positions = {column: at for at, column in enumerate(self.names) if column}
        found = require_names(list(scan.types), list(positions), name)
        fields = {wanted: positions[found[wanted]] for wanted in scan.types}
        # Columns that are only copied to the output, as text, can do no harm.
        used = {at for wanted, at in fields.items() if scan.types[wanted] != pa.string()}
        label, warnings = fields.get(scan.label or ""), list(self.warnings)
        for namesake in self.namesakes:
            if used >= {namesake.first, namesake.at}:
                first, later = (quoted(self.names[at]) for at in (namesake.first, namesake.at))
                problem = f"2 columns are called {first}, and the later is known as {later}"
                if namesake.is_copy or label in (namesake.first, namesake.at):
                    raise InputError(
                        f"{name}: {problem}. To keep one, leave out the other, as with --exclude"
                        f" {later} (exclude= in Python)."
                    )
                warnings.append(problem)
        return DelimitedParser(self, fields, scan, tuple(warnings))


def _column_names(
    header: Header, columns: list[InferredColumn], cells: list[pa.Array]
) -> tuple[tuple[str, ...], tuple[Namesake, ...]]:
    """Name each field. One with no name is called by its position, and a second x is x.1."""
    names, namesakes, firsts, taken = [], [], dict[str, int](), set(header.names)
    repeats: Counter[str] = Counter()
    for at, (name, column) in enumerate(zip(header.names, columns, strict=True)):
        if not name:
            names.append(f"column_{at + 1}" if at and not pa.types.is_null(column.type) else "")
        elif (first := firsts.setdefault(name, at)) == at:
            names.append(name)
        else:
            repeats[name] += 1
            while f"{name}.{repeats[name]}" in taken:
                repeats[name] += 1
            names.append(f"{name}.{repeats[name]}")
            namesakes.append(Namesake(at, first, trimmed(cells[at]).equals(trimmed(cells[first]))))
    return tuple(names), tuple(namesakes)


def _has_escaped_quotes(rows: bytes, dialect: Dialect) -> bool:
    """Whether a quote after a backslash is followed by text, which a closing quote cannot be."""
    if dialect.escape or dialect.quote != '"' or b'\\"' not in rows:
        return False
    return bool(re.search(rb'\\"[^"\r\n%s]' % re.escape(dialect.delimiter.encode()), rows))


@dataclass
class DelimitedParser:
    """Reads the requested columns, which are at the positions in `fields`."""

    file: Delimited
    fields: dict[str, int]
    scan: Scan
    warnings: tuple[str, ...]
    # The whole-number fields in which a block has held more than int32. It changes only the speed.
    wide: frozenset[int] = frozenset()

    @property
    def growth(self) -> float:
        """Decoded bytes for each byte of text, at most: a digit and its delimiter become eight."""
        return 4

    def parse(self, block: TextBlock, origin: RowOrigin) -> Batch:
        file, codes = self.file, self.file.dialect.squeezed(view(block.data))
        cells, row_filter = self._cells(codes, block, origin)
        rows = np.flatnonzero(row_filter.keep)
        label = self.fields.get(self.scan.label or "")
        if block.is_last and file.totals and not self.scan.every_row:
            reject_totals(codes, file.header, file.totals, label, row_filter)
        columns = {}
        for name, at in self.fields.items():
            columns[name] = cells[at]
            if cells[at].type in (pa.string(), CATEGORY):
                columns[name] = row_filter.column(name, cells[at], rows, file.columns[at].style)
        written = {name: _as_written(cells[self.fields[name]]) for name in self.scan.as_written}
        if self._spare is not None:
            filled = as_mask(pc.not_equal(trimmed(cells[self._spare]), ""))
            row_filter.reject(
                rows[filled], lambda _: (None, "there is a value after the last column.")
            )
        if origin.positions(1)[0] == 0:
            if file.header.n_titles:
                row_filter.skipped[Skip.ABOVE_HEADER] = file.header.n_titles
            for warning in self.warnings:
                row_filter.warn(warning)
        batch = row_filter.batch(columns, written, rows)
        is_open = not block.terminated and chr(codes[-1]) != file.dialect.quote
        if is_open and label == len(file.names) - 1 and row_filter.keep[-1]:
            cut = batch.X[self.scan.label][-1].as_py()
            return batch.logged(
                ReadLog(cut_labels=() if cut is None else ((str(cut), origin.name),))
            )
        return batch

    def _cells(
        self, codes: Bytes, block: TextBlock, origin: RowOrigin
    ) -> tuple[dict[int, pa.Array], RowFilter]:
        """Return the cells of the records that can be split, and the account of them all."""
        file, records = self.file, None
        if block.simple:
            row_filter = RowFilter(origin, block.n_lines, file.options, self.scan)
        else:
            lines = Lines(codes, file.header, file.columns)
            # A user who names the quote vouches for it.
            doubts = file.options.quote is None
            records = Records.split(codes, file.dialect, lines.are_rows if doubts else None)
            row_filter = RowFilter(
                origin.take(records.lines), len(records), file.options, self.scan
            )
            if doubts:
                lines.warn_of_swallowed_rows(records, block.n_lines, row_filter)
        # Most blocks have nothing to set aside, and then Arrow's reader is check enough.
        may_be_clean = self._notices_headers and (records is None or records.is_tidy)
        cells = self._read_typed(pa.py_buffer(codes), block.quoted) if may_be_clean else None
        if cells is not None and not self._may_hold_empty_rows(cells):
            return cells, row_filter
        records = Records.split(codes, file.dialect) if records is None else records
        screen(records, file.header, file.names, row_filter)
        text = records.joined(row_filter.keep)
        if not (may_be_clean and row_filter.keep.all()):
            cells = self._read_typed(text, block.quoted)
        return cells or _read(text, file.header, self._text_types, block.quoted), row_filter

    @cached_property
    def _decimal(self) -> str | None:
        """The decimal mark for Arrow's reader, or None if each fraction needs a closer look."""
        styles = [column.style for column in self.file.columns]
        shown = {style.decimal for style in styles}
        unshown = None if any(style.points_unclear for style in styles) else "."
        return next((mark for mark in ",." if mark in shown), unshown)

    @cached_property
    def _spare(self) -> int | None:
        """The empty field that a delimiter at the end of every row makes."""
        names = self.file.names
        return len(names) - 1 if len(names) > 1 and not names[-1] else None

    @cached_property
    def _text_types(self) -> dict[int, pa.DataType]:
        types = {} if self._spare is None else {self._spare: pa.string()}
        for name, at in self.fields.items():
            types[at] = CATEGORY if self.scan.types[name] == CATEGORY else pa.string()
        return types

    @cached_property
    def _direct_types(self) -> dict[int, pa.DataType]:
        """The columns that Arrow's reader converts just as `cells.convert` would."""
        types = {}
        for name, at in self.fields.items():
            kind, style = self.scan.types[name], self.file.columns[at].style
            decimal = None if style.points_unclear else style.decimal or "."
            plain = decimal == self._decimal and not (style.boolean or style.unit)
            direct = kind == pa.bool_() or (kind == pa.float64() and plain)
            if direct and name not in self.scan.as_written:
                types[at] = kind
        return types

    @cached_property
    def _whole_fields(self) -> frozenset[int]:
        floats = (at for at, kind in self._direct_types.items() if kind == pa.float64())
        return frozenset(at for at in floats if self.file.columns[at].type == pa.int64())

    @cached_property
    def _notices_headers(self) -> bool:
        """Whether a repeated header is sure to make the typed parse fail."""
        readable = {*MISSING_VALUE, *TRUE_WORDS, *FALSE_WORDS, "inf", "infinity"}
        readable.update(map(str.lower, self.file.options.na_values or ()))
        names = (self.file.header.names[at] for at in self._direct_types)
        return any(not is_value(name) and name.lower() not in readable for name in names)

    def _read_typed(self, text: pa.Buffer, has_quotes: bool) -> dict[int, pa.Array] | None:
        """Return the cells as Arrow's reader converts them, or None if one is beyond it."""
        # Arrow parses int32 a quarter faster than float64, but would take 0x1F for one.
        integers = self._whole_fields
        integers = frozenset() if not integers or _may_hold_hex(text) else integers
        for narrow in dict.fromkeys([integers - self.wide, frozenset()]):
            types = self._text_types | self._direct_types | dict.fromkeys(narrow, pa.int32())
            with suppress(pa.ArrowInvalid):
                cells = _read(
                    text,
                    self.file.header,
                    types,
                    has_quotes,
                    self._decimal,
                    self.file.options.na_values,
                )
                break
        else:
            return None
        # A block's types follow from its values alone, whichever blocks other threads have seen.
        for at in integers - narrow:
            try:
                cells[at] = cells[at].cast(pa.int32())
            except pa.ArrowInvalid:
                self.wide |= {at}
        if self.scan.plan.views:
            return cells
        return cells | {at: cells[at].cast(pa.float64(), safe=False) for at in integers}

    def _may_hold_empty_rows(self, cells: dict[int, pa.Array]) -> bool:
        typed = [cells[at] for at in self._direct_types]
        if not all(column.null_count for column in typed):
            return False
        return bool(np.logical_and.reduce([as_mask(column.is_null()) for column in typed]).any())


def _as_written(cells: pa.Array) -> pa.Array:
    return convert(cells.cast(pa.string()), pa.string(), Style(), None).values


def _read(
    text: pa.Buffer,
    header: Header,
    types: dict[int, pa.DataType],
    has_quotes: bool = True,
    decimal: str | None = ".",
    na_values: tuple[str, ...] | None = None,
) -> dict[int, pa.Array]:
    """Return one value for each record, blank ones too, in the fields that `types` lists."""
    if not text.size or not types:
        return {at: pa.array([], kind) for at, kind in types.items()}
    brief = len(types) > _MANY_COLUMNS or all(map(pa.types.is_string, types.values()))
    spellings, dialect = _FEW_SPELLINGS if brief else _SPELLINGS, header.dialect
    text = dialect.with_lone_escapes_doubled(text)
    table = csv.read_csv(
        pa.BufferReader(text),
        csv.ReadOptions(
            use_threads=False,
            block_size=text.size + 1,
            column_names=list(map(str, range(len(header.names)))),
        ),
        csv.ParseOptions(
            delimiter=dialect.delimiter,
            escape_char=dialect.escape or False,
            quote_char=(has_quotes and dialect.quote) or False,  # Arrow is quicker with none.
            newlines_in_values=True,
            ignore_empty_lines=False,
        ),
        csv.ConvertOptions(
            check_utf8=False,
            column_types={str(at): kind for at, kind in types.items()},
            include_columns=list(map(str, types)),
            # Arrow cannot be told that there is no decimal mark, but no number holds a line end.
            decimal_point=decimal or "\n",
            **spellings | {"null_values": [*spellings["null_values"], *(na_values or ())]},
        ),
    )
    return dict(zip(types, map(whole, table.columns), strict=True))


def _may_hold_hex(text: pa.Buffer) -> bool:
    """Whether the byte before some x or X is a 0."""
    codes = view(text)
    return any(
        ((part[1:] == x) & (part[:-1] == ord("0"))).any()
        for x in b"xX"
        if holds(codes, x)
        for part in runs_of_lines(codes)
    )
