"""Tell each column's type, decimal mark and date order from a sample of its cells."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamlda.rows.values import MISSING_TEXT, is_missing_text, trimmed
from streamlda.sources.text.cells import conversion, dates
from streamlda.sources.text.cells.conversion import MISSING_VALUE, Style, is_one_of
from streamlda.sources.text.options import TextOptions
from streamlda.sources.text.records import Mask, as_mask, matches
from streamlda.stats.moments import Indices


class Shape(IntEnum):
    """What one cell looks like."""

    MISSING = 0
    WHOLE = 1
    CODE = 2  # 007, or more digits than an integer holds
    NUMBER = 3  # 1e5, the same with either decimal mark
    POINT = 4  # 1.5
    COMMA = 5  # 1,5
    POINT_OR_THOUSANDS = 6  # 1.234
    COMMA_OR_THOUSANDS = 7  # 1,234
    DATE = 8
    TIME = 9
    TRUE_OR_FALSE = 10
    YES_OR_NO = 11
    YES_LETTER = 12
    NO_LETTER = 13
    CLOCK = 14  # 13:05:09, with no date
    EARLY_CLOCK = 15  # 00:05:09 or 03:30
    TEXT = 16


NUMERIC = slice(Shape.WHOLE, Shape.DATE)
_WORDS = {
    **dict.fromkeys(MISSING_VALUE, Shape.MISSING),
    **dict.fromkeys(["true", "false"], Shape.TRUE_OR_FALSE),
    **dict.fromkeys(["yes", "no"], Shape.YES_OR_NO),
    **dict.fromkeys("ty", Shape.YES_LETTER),
    **dict.fromkeys("fn", Shape.NO_LETTER),
}
_TIMES = {
    dates.DATE: Shape.DATE,
    dates.DATE_AND_TIME: Shape.TIME,
    dates.CLOCK: Shape.CLOCK,
    dates.EARLY_CLOCK: Shape.EARLY_CLOCK,
}


_CODES_KEY, _QUOTED_KEY, _UNIT_KEY = b"streamlda.codes", b"streamlda.quoted", b"streamlda.unit"
# Letters count only if they are a known unit: 4G, 720p and 1st are categories.
_CURRENCY = (
    r"(?:[A-Z]{1,2})?\$|[¢£¥฿₠-₿]|kr\.?|zł|Kč|Ft|Rs\.?|Rp|RM|元|円|USD|EUR|GBP|CHF|JPY|CAD|AUD|NZD"
    r"|CNY|INR|KRW|SGD|HKD|SEK|NOK|DKK|PLN|CZK|HUF|RUB|TRY|BRL|MXN|ZAR|AED"
)
_MEASURE = (
    r"°[CF]?|[mµun]?s|secs?|seconds|mins?|minutes|hrs?|hours|days|[kcmµn]?m[²³]?|mi|miles|ft|sq ?ft"
    r"|[kmµ]g|lbs?|oz|m[lL]|bytes|[kKMGT]i?B(?:/s)?|[kKMG]?bps|km/h|m/s|mph|rpm|[kM]Wh?|[kMG]?Hz"
    r"|[mk]V|mAh?|dBm?|[hkM]?Pa|m?bar|psi|mmHg|bpm|pp[mb]|kcal"
)
# These are units only after a space.
_LETTER = "[ghVWL]"
_UNIT = rf"{_CURRENCY}|[%‰]|{_MEASURE}"
_FIGURES = "[-+−]?[.,]?[0-9](?:[0-9.,' \u00a0\u202f]*[0-9])?"
_GAP = "[ \u00a0\u202f]?"
_AMOUNT = (
    rf"^[-+−(]?(?:(?P<before>{_CURRENCY}){_GAP} *(?:{_FIGURES}|-)"
    rf"|{_FIGURES}(?:{_GAP}(?P<after>{_UNIT})| (?P<letter>{_LETTER})))\)?$"
)


@dataclass(frozen=True)
class InferredColumn:
    """What a sample shows about one column. If `lone`, its only value is text, perhaps dirty."""

    type: pa.DataType
    style: Style
    lone: bool = False


def schema_field(name: str, kind: pa.DataType, style: Style) -> pa.Field:
    """Return a column's field, with what other files of the source must agree with."""
    shown = {
        _CODES_KEY: "true" * style.codes,
        _QUOTED_KEY: "true" * style.quoted,
        _UNIT_KEY: style.unit,
    }
    return pa.field(name, kind, metadata={key: text for key, text in shown.items() if text} or None)


def unit_of(field: pa.Field) -> str:
    """Return the sign or unit that a text file writes beside a column's numbers, if any."""
    return str((field.metadata or {}).get(_UNIT_KEY, b"").decode())


def holds_codes(field: pa.Field) -> bool:
    """Whether a text file shows digits with leading zeros, which others may show as numbers."""
    return _CODES_KEY in (field.metadata or {})


def is_quoted(field: pa.Field) -> bool:
    """Whether JSON strings such as "3.10" show that a column's digits are meant as text."""
    return _QUOTED_KEY in (field.metadata or {})


def may_be_amounts(first: Iterable[str]) -> bool:
    """Arrow is slow to compile the pattern of an amount, and two cells rule out most columns."""
    return any(re.match(_AMOUNT, cell.strip()) for cell in first)


def shapes_of(cells: pa.Array) -> Indices:
    """Return the `Shape` of each trimmed cell. Each test sees only what the last one left."""
    words = pc.index_in(pc.ascii_lower(cells), pa.array(list(_WORDS))).fill_null(-1).to_numpy()
    shapes = np.array([*_WORDS.values(), Shape.TEXT])[words]
    left = np.flatnonzero(shapes == Shape.TEXT)
    cells = cells.take(left)

    def settle(found: Mask, shape: int | Indices) -> bool:
        nonlocal cells, left
        if found.any():
            shapes[left[found]] = shape[found] if isinstance(shape, np.ndarray) else shape
            cells, left = cells.filter(~found), left[~found]
        return not len(left)

    done = (
        settle(conversion.canonical_whole(cells), Shape.WHOLE)
        or settle(matches(cells, r"-?(?:\d+\.(?:\d\d?|\d{4,})|0\.\d+)"), Shape.POINT)
        or settle(as_mask(pc.ascii_is_decimal(cells)), Shape.CODE)
        # Words hold no digit, and an IP address can pass for a number with thousands points.
        or settle(matches(cells, r"\D*|\d+(?:\.\d+){3}") & ~_infinite(cells), Shape.TEXT)
    )
    if not done:
        cells = conversion.with_leading_minus(cells)
        point, comma = matches(cells, conversion.WITH_POINT), matches(cells, conversion.WITH_COMMA)
        marked = np.select(
            [~comma, ~point, conversion.contains(cells, "."), conversion.contains(cells, ",")],
            [Shape.POINT, Shape.COMMA, Shape.POINT_OR_THOUSANDS, Shape.COMMA_OR_THOUSANDS],
            Shape.NUMBER,
        )
        done = settle(point | comma, marked)
        for pattern, shape in _TIMES.items():
            done = done or settle(matches(cells, pattern), shape)
    return shapes


def _infinite(cells: pa.Array) -> Mask:
    return is_one_of(cells, ("inf", "-inf", "+inf", "infinity", "-infinity", "+infinity"))


def infer_columns(
    columns: Sequence[pa.Array], options: TextOptions, delimiter: str | None = None
) -> list[InferredColumn]:
    """Describe columns of text. They are judged together because a file has one style."""
    if not columns:
        return []
    sample = _Cells(columns, options.na_values)
    units = sample.units()
    if any(units):
        bare = [
            conversion.without_unit(trimmed(cells), unit) if unit else cells
            for cells, unit in zip(columns, units, strict=True)
        ]
        sample = _Cells(bare, options.na_values)
    types = [
        _type(tally, tally[Shape.CODE] > 0 and sample.has_one_length(index))
        for index, tally in enumerate(sample.tallies)
    ]
    decimals = _decimals(sample, types, options, delimiter)
    day_first, month_first = sample.order_votes()
    orders = _majorities(day_first, month_first, "dmy", "mdy")
    described = []
    for at, (kind, tally) in enumerate(zip(types, sample.tallies, strict=True)):
        style = Style(
            decimal=decimals[at].decimal,
            points_unclear=decimals[at].points_unclear,
            date_order=options.given("date_order") or orders[at] or options.date_order,
            boolean=kind == pa.bool_(),
            codes=kind == pa.string() and 2 * sum(tally[NUMERIC]) >= _present(tally),
            unit=units[at],
            filler=sample.filler(at, options.na_values) if kind == pa.null() else "",
            na_values=options.na_values,
        )
        described.append(
            InferredColumn(
                kind, style, tally[Shape.TEXT] == _present(tally) == 1 and sample.n_written(at) == 1
            )
        )
    return described


def agreed_options(styles: Iterable[Style]) -> dict[str, str]:
    """Return the decimal mark and the date order, each if the columns that show one agree."""
    shown = [{"decimal": style.decimal, "date_order": style.date_order} for style in set(styles)]
    found = {name: {one[name] for one in shown} - {None} for name in ("decimal", "date_order")}
    return {name: str(values.pop()) for name, values in found.items() if len(values) == 1}


class _Cells:
    """The distinct cells of some columns. One array keeps Arrow's calls few at any width."""

    def __init__(self, columns: Sequence[pa.Array], na_values: tuple[str, ...] | None) -> None:
        coded = pa.concat_arrays(columns).fill_null("").dictionary_encode()
        lengths = [len(column) for column in columns]
        self.cells, self._codes = trimmed(coded.dictionary), coded.indices.to_numpy()
        self._owners = np.repeat(np.arange(len(columns)), lengths)
        self._bounds = np.cumsum([0, *lengths])
        self._shapes = shapes_of(self.cells)
        if na_values:
            self._shapes[as_mask(pc.is_in(self.cells, pa.array(na_values)))] = Shape.MISSING
        slots = self._owners * len(Shape) + self._shapes[self._codes]
        counts = np.bincount(slots, minlength=len(columns) * len(Shape))
        self.tallies: list[list[int]] = counts.reshape(len(columns), len(Shape)).tolist()

    def _count(self, marked: Mask) -> list[int]:
        """Return how many of each column's cells are marked."""
        return np.bincount(self._owners[marked[self._codes]], minlength=len(self.tallies)).tolist()

    def _own(self, column: int, first: Shape, last: Shape) -> Indices:
        """Return a column's cells whose shapes lie in a range."""
        own = self._codes[self._bounds[column] : self._bounds[column + 1]]
        found = self._shapes[own]
        return own[(found >= first) & (found <= last)]

    def n_written(self, column: int) -> int:
        """Count the cells that would not be missing in a column of text."""
        cells = self.cells.take(self._own(column, Shape.MISSING, Shape.TEXT))
        return int(is_missing_text(cells).false_count)

    def filler(self, column: int, na_values: tuple[str, ...] | None) -> str:
        """Return a cell that is missing here, and would be a level in a column of text."""
        cells = self.cells.take(np.unique(self._own(column, Shape.MISSING, Shape.MISSING)))
        missing = ("", *(MISSING_TEXT if na_values is None else na_values))
        return min(set(cells.to_pylist()).difference(missing), default="")

    def has_one_length(self, column: int) -> bool:
        digits = self.cells.take(self._own(column, Shape.WHOLE, Shape.CODE))
        return len(pc.binary_length(digits).unique()) == 1

    def ungrouped(self) -> list[int]:
        """Count each column's whole numbers that are long enough to have had a thousands mark."""
        return self._count(matches(self.cells, r"-?\d{4,}"))

    def order_votes(self) -> list[list[int]]:
        """Count each column's dates that must be day first, and those that must be month first."""
        dated = (self._shapes == Shape.DATE) | (self._shapes == Shape.TIME)
        if not dated.any():
            return [[0] * len(self.tallies)] * 2
        votes = np.zeros((2, len(dated)), bool)
        votes[:, dated] = dates.order_votes(self.cells.filter(dated))
        return list(map(self._count, votes))

    def units(self) -> list[str]:
        """Return the unit of each column in which every cell but a dirty one has the same."""
        units = [""] * len(self.tallies)
        for at, tally in enumerate(self.tallies):
            present, plain = _present(tally), sum(tally[NUMERIC])
            dirty = int(present >= 10)
            if tally[Shape.TEXT] <= plain or present - tally[Shape.TEXT] - plain > dirty:
                continue
            own = self._own(at, Shape.TEXT, Shape.TEXT)
            if not may_be_amounts(self.cells[code].as_py() for code in own[:2].tolist()):
                continue
            found = pc.extract_regex(self.cells.take(own), _AMOUNT)
            signs = {sign for side in found.flatten() for sign in side.unique().to_pylist() if sign}
            if len(signs) == 1 and present - len(found.drop_null()) - plain <= dirty:
                units[at] = signs.pop()
        return units


def _present(tally: list[int]) -> int:
    return sum(tally) - tally[Shape.MISSING]


def _type(tally: list[int], one_length: bool) -> pa.DataType:
    """Return the type that at least half of the cells have, so that a dirty cell stands out."""
    present = _present(tally)
    if not present:
        return pa.null()
    numeric, codes = sum(tally[NUMERIC]), tally[Shape.CODE]
    if 2 * numeric >= present:
        only_digits = tally[Shape.WHOLE] + codes == numeric
        if only_digits and (one_length or codes >= max(2, numeric / 10)):
            return pa.string()
        return pa.int64() if tally[Shape.WHOLE] == numeric else pa.float64()
    if 2 * (tally[Shape.DATE] + tally[Shape.TIME]) >= present:
        return dates.TIMESTAMP if tally[Shape.TIME] else pa.date32()
    if 2 * tally[Shape.TRUE_OR_FALSE] >= present:
        return pa.bool_()
    # Durations look alike, but most are short or some are longer than a day.
    clock, early = tally[Shape.CLOCK], tally[Shape.EARLY_CLOCK]
    if clock > early and present - clock - early <= (present >= 10):
        return dates.TIME_OF_DAY
    # Yes, no and maybe are categories, and so are F and M.
    answers = tally[Shape.TRUE_OR_FALSE] + tally[Shape.YES_OR_NO]
    if tally[Shape.YES_LETTER] and tally[Shape.NO_LETTER]:
        answers += tally[Shape.YES_LETTER] + tally[Shape.NO_LETTER]
    return pa.bool_() if present - answers <= (present >= 10) else pa.string()


def _decimals(
    sample: _Cells, types: list[pa.DataType], options: TextOptions, delimiter: str | None
) -> list[Style]:
    """Return styles that hold each column's decimal mark: the user's, the file's or the fit's."""
    if given := options.given("decimal"):
        return [Style(given)] * len(types)
    tallies = [
        tally if kind in (pa.int64(), pa.float64()) else [0] * len(Shape)
        for tally, kind in zip(sample.tallies, types, strict=True)
    ]
    commas = [tally[Shape.COMMA] for tally in tallies]
    shown = _majorities([tally[Shape.POINT] for tally in tallies], commas, ".", ",")
    # Another delimiter than the fit's means another program, and perhaps another country.
    recalled = (
        options.decimal if delimiter is None or options.delimiter in (None, delimiter) else None
    )
    is_tabular = delimiter not in (None, ",", ";") and None in shown
    ungrouped = sample.ungrouped() if is_tabular else []
    lone_comma, styles = sum(commas) == 1, []
    for at, (tally, decimal) in enumerate(zip(tallies, shown, strict=True)):
        if decimal:
            # One dirty cell must not multiply a column by a thousand.
            unclear = decimal == "," != recalled and lone_comma and tally[Shape.POINT_OR_THOUSANDS]
        elif recalled:
            decimal, unclear = recalled, False
        else:
            # Semicolons come from the countries that write 950 and 1.050, and tabs from all.
            may_group = delimiter == ";" or (is_tabular and not ungrouped[at])
            unclear = options.decimal == "," or (may_group and tally[Shape.WHOLE])
        styles.append(Style(points_unclear=True) if unclear else Style(decimal))
    return styles


def _majorities(
    first_votes: list[int], second_votes: list[int], first: str, second: str
) -> list[str | None]:
    """Give each column its own majority, or else the choice on which the others agree."""
    votes = zip(first_votes, second_votes, strict=True)
    own = [None if a == b else first if a > b else second for a, b in votes]
    seen = set(own) - {None}
    shared = seen.pop() if len(seen) == 1 else None
    return [choice or shared for choice in own]
