"""What each kind of column becomes: in a batch, as one Python value, and in SQL.

A new kind is a member of `Family`, a subclass of `Column` in `_COLUMNS`, and a line of `kind_of`.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time
from functools import cached_property
from itertools import product
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from streamlda.features import sql
from streamlda.features.options import Features
from streamlda.features.words import STEPS, Bags, capitals, words_of
from streamlda.rows.arrow_columns import (
    CATEGORY,
    hours_since_monday,
    is_list,
    is_number,
    is_text,
    require_single_values,
)
from streamlda.rows.hashing import mix, text_keys
from streamlda.rows.origin import RowOrigin
from streamlda.rows.values import (
    FALSE_WORDS,
    TRUE_WORDS,
    NaValues,
    UnusualValueError,
    as_clock,
    as_float,
    text_codes,
    value_text,
    ways_to_write,
)
from streamlda.stats.layout import (
    BOOLEAN,
    EMPTY,
    NUMBER,
    OTHER,
    TEXT,
    WORDS,
    Family,
    Kind,
    Variable,
)
from streamlda.stats.moments import Indices

WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")

Levels = Sequence[str | None]


class Category(NamedTuple):
    """Codes into `levels`, which may be unsorted, repeated or unused. None is the missing level."""

    name: str
    codes: Indices
    levels: list[str | None]


@dataclass(frozen=True)
class Column(ABC):
    """A table column of a known kind, under the user's choices.

    Attributes
    ----------
    read_as : the type to which a text file's cells are parsed.
    """

    name: str
    kind: Kind
    features: Features

    read_as: ClassVar[pa.DataType]

    @abstractmethod
    def describe(self, variables: Sequence[Variable]) -> str:
        """Return in a few words what the column became, or why it gives no features."""


class NumberColumn(Column):
    """One number in each row, which is a feature after `clip` and `log`."""

    read_as = pa.float64()

    def transform(self, values: NDArray) -> None:
        """Apply `clip` and `log` in place."""
        if limits := self.features.limits.get(self.name):
            values.clip(*limits, out=values)
        if self.name in self.features.log:
            np.copysign(np.log1p(abs(values)), values, out=values)

    def numbers_of(self, cell: object, na_numbers: Sequence[float]) -> Sequence[float]:
        """Return one cell's numbers after `transform`, with NaN for a gap."""
        if not self.kind.width:
            numbers = [as_float(cell, na_numbers)]
        elif isinstance(cell, list | tuple | np.ndarray) and np.shape(cell) == (self.kind.width,):
            numbers = [as_float(item, ()) for item in cell]
        else:
            raise UnusualValueError
        if not self._is_transformed:
            return numbers
        self.transform(values := np.array(numbers))
        return values.tolist()

    @cached_property
    def _is_transformed(self) -> bool:
        return self.name in self.features.limits or self.name in self.features.log

    def sql_number(self, cell: str, item: int, na_numbers: Sequence[float]) -> str:
        """Return a cell, or an item of it, as a float that is NULL for a gap."""
        value = sql.double(f"{cell}[{item + 1}]" if self.kind.width else cell)
        gaps = [math.nan, *([] if self.name in self.features.limits else [math.inf, -math.inf])]
        for gap in [*gaps, *(() if self.kind.width else na_numbers)]:
            value = f"NULLIF({value}, {sql.number(gap)})"
        return value

    def sql_transformed(self, value: str) -> str:
        if limits := self.features.limits.get(self.name):
            value = sql.clipped(value, *limits)
        return sql.signed_log(value) if self.name in self.features.log else value

    def describe(self, variables: Sequence[Variable]) -> str:
        steps = {
            self._contents(len(variables)): True,
            "clipped": self.name in self.features.limits,
            "log": self.name in self.features.log,
            "missing flag": any(variable.fill is not None for variable in variables),
        }
        return ", ".join(step for step, is_taken in steps.items() if is_taken)

    def _contents(self, count: int) -> str:
        return str(self.kind.family)


class BooleanColumn(NumberColumn):
    read_as = pa.bool_()

    def sql_number(self, cell: str, item: int, na_numbers: Sequence[float]) -> str:
        # PostgreSQL has no cast from a boolean to a float.
        text = f"LOWER(CAST({cell} AS VARCHAR))"
        words = [*product(TRUE_WORDS, ["'1'"]), *product(FALSE_WORDS, ["'0'"])]
        return super().sql_number(sql.case(text, words, f"NULLIF({text}, '')"), item, na_numbers)


class ListColumn(NumberColumn):
    read_as = pa.list_(pa.float64())

    def _contents(self, count: int) -> str:
        return f"list of {count:,} numbers"


class CategoricalColumn(Column):
    """A column that stands for categories, each of which has a feature for every level."""

    read_as = CATEGORY
    has_subquery: ClassVar[bool] = False

    @property
    def most_levels(self) -> int | None:
        """The number of levels past which the column is left out."""
        return None

    @abstractmethod
    def categories(
        self, cells: pa.Array, origin: RowOrigin, na_values: NaValues, limit: int | None = None
    ) -> list[Category]:
        """Return the cells' categories. Past `limit` values, these may come with no levels."""

    def levels_of(self, cell: object, na_values: NaValues) -> Sequence[str | None]:
        """Return one cell's level in each category."""
        return [value_text(cell, self._is_code, na_values, self.features.spelling)]

    @property
    def _is_code(self) -> bool:
        return True

    def sql_value(self, cell: str) -> str:
        """Return what `sql_codes` needs of a cell."""
        return sql.trimmed(cell)

    def sql_codes(self, value: str, known: Sequence[Levels], na_values: NaValues) -> list[str]:
        """Return the place from 1 of each category's level among its `known` ones, or the next."""
        [levels] = known
        codes = {level: code for code, level in enumerate(levels, 1)}
        texts = [text for level in levels if level for text in ways_to_write(level)]
        written = {
            text: codes.get(level, len(levels) + 1)
            for text in ["", *na_values, *texts]
            if (level := self.levels_of(text, na_values)[0]) in codes or level is None
        }
        return [sql.case(value, written.items(), self._sql_other(value, codes))]

    def _sql_other(self, value: str, codes: Mapping[str | None, int]) -> str:
        return str(len(codes) + 1)


class TextColumn(CategoricalColumn):
    """Each value is a level."""

    @property
    def most_levels(self) -> int:
        return self.features.max_categories

    @property
    def _is_code(self) -> bool:
        return self.name in self.features.categorical

    def categories(
        self, cells: pa.Array, origin: RowOrigin, na_values: NaValues, limit: int | None = None
    ) -> list[Category]:
        require_single_values(cells, self.name, origin)
        coded = text_codes(
            cells, self._is_code, limit, na_values=na_values, spelling=self.features.spelling
        )
        return [Category(self.name, *coded)]

    def describe(self, variables: Sequence[Variable]) -> str:
        count = len(variables[0].levels or ())
        return f"one-hot, {count:,} level{'s' * (count != 1)}"


class HashedColumn(CategoricalColumn):
    """Each value falls in one of a fixed number of buckets."""

    has_subquery = True

    def categories(
        self, cells: pa.Array, origin: RowOrigin, na_values: NaValues, limit: int | None = None
    ) -> list[Category]:
        require_single_values(cells, self.name, origin)
        codes, texts = text_codes(cells, na_values=na_values, spelling=self.features.spelling)
        return [Category(self.name, codes, self._levels(texts))]

    def levels_of(self, cell: object, na_values: NaValues) -> Sequence[str | None]:
        return self._levels(super().levels_of(cell, na_values))

    def _levels(self, texts: Sequence[str | None]) -> list[str | None]:
        size = self.features.buckets[self.name]
        buckets = (mix(text_keys(texts)) % np.uint64(size)).astype(np.intp)
        pairs = zip(texts, buckets.tolist(), strict=True)
        return [text if text is None or text in self._frequent else f"#{at}" for text, at in pairs]

    def _sql_other(self, value: str, codes: Mapping[str | None, int]) -> str:
        size = self.features.buckets[self.name]
        by_bucket = (codes.get(f"#{at}", len(codes) + 1) for at in range(size))
        bucket = sql.bucket(sql.spelled(value), size)
        return f"(ARRAY[{', '.join(map(str, by_bucket))}])[{bucket} + 1]"

    @cached_property
    def _frequent(self) -> frozenset[str]:
        return frozenset((self.features.frequent or {}).get(self.name, ()))

    def describe(self, variables: Sequence[Variable]) -> str:
        levels = variables[0].levels or ()
        named = len(self._frequent.intersection(levels))
        if named == len(levels):
            return f"{named:,} levels"
        hashed = f"hashed into {len(levels) - named:,} buckets"
        return f"{named:,} frequent levels, the rest {hashed}" if named else hashed


# The level that each hour of the week has in each part of a time.
_TIME_LEVELS = {
    "hour": [*map(str, range(24))] * 7,
    "weekday": [day for day in WEEKDAYS for _ in range(24)],
}
_SQL_FIELDS: dict[str, tuple[str, dict[str | None, int]]] = {
    "hour": ("HOUR", {str(hour): hour for hour in range(24)}),
    "weekday": ("ISODOW", {day: number for number, day in enumerate(WEEKDAYS, 1)}),
}


class TimestampColumn(CategoricalColumn):
    """A moment, known by its `parts` on the wall clock."""

    read_as = pa.timestamp("us")
    value_type: ClassVar[type] = date
    parts: ClassVar[tuple[str, ...]] = ("hour", "weekday")

    def categories(
        self, cells: pa.Array, origin: RowOrigin, na_values: NaValues, limit: int | None = None
    ) -> list[Category]:
        require_single_values(cells, self.name, origin)
        hours = hours_since_monday(cells, self.name, self._zone, origin)
        return [Category(f"{self.name}.{p}", hours, [*_TIME_LEVELS[p], None]) for p in self.parts]

    @property
    def _zone(self) -> str | None:
        return self.kind.zone or self.features.timezone

    def levels_of(self, cell: object, na_values: NaValues) -> Sequence[str | None]:
        if (clock := as_clock(cell, self._zone, self.value_type)) is None:
            return [None] * len(self.parts)
        return [_TIME_LEVELS[part][24 * clock.weekday() + clock.hour] for part in self.parts]

    def sql_value(self, cell: str) -> str:
        return sql.wall_clock(cell, self._zone)

    def sql_codes(self, value: str, known: Sequence[Levels], na_values: NaValues) -> list[str]:
        found = []
        for part, levels in zip(self.parts, known, strict=True):
            field, numbered = _SQL_FIELDS[part]
            number = f"COALESCE(CAST(EXTRACT({field} FROM {value}) AS INTEGER), -1)"
            codes = [(numbered.get(level, -1), code) for code, level in enumerate(levels, 1)]
            found.append(sql.case(number, codes, len(levels) + 1))
        return found

    def describe(self, variables: Sequence[Variable]) -> str:
        return f"{self.kind.family}, one-hot by {' and '.join(self.parts)}"


class DateColumn(TimestampColumn):
    read_as = pa.date32()
    parts = ("weekday",)


class TimeColumn(TimestampColumn):
    read_as = pa.time64("us")
    value_type = time
    parts = ("hour",)

    def sql_value(self, cell: str) -> str:
        return f"CAST({cell} AS TIME)"


class WordsColumn(Column):
    """Free text, with a feature for each word that is 1 in the rows that have it."""

    read_as = CATEGORY

    def bags(self, cells: pa.Array, origin: RowOrigin, na_values: NaValues) -> Bags:
        require_single_values(cells, self.name, origin)
        return Bags.of(cells, na_values)

    def words_of(self, cell: object, na_values: NaValues) -> set[str]:
        text = value_text(cell, True, na_values)
        return words_of(cell if isinstance(cell, str) else text) if text else set()

    def sql_words(self, cell: str, vocabulary: Iterable[str], na_values: NaValues) -> str:
        """Return a text in which each of a cell's words stands between spaces."""
        upper, lower = map(sql.literal, capitals(vocabulary))
        text = f"'  ' || TRANSLATE(CAST({cell} AS VARCHAR), {upper}, {lower}) || '  '"
        for pattern, replacement in STEPS:
            text = (
                f"REGEXP_REPLACE({text}, {sql.literal(pattern)}, {sql.literal(replacement)}, 'g')"
            )
        return sql.case(sql.trimmed(cell), product(["", *na_values], ["''"]), text)

    def describe(self, variables: Sequence[Variable]) -> str:
        return f"text, {len(variables[0].levels or ()):,} words"


class EmptyColumn(Column):
    read_as = pa.null()

    def describe(self, variables: Sequence[Variable]) -> str:
        return "left out: it has no values"


class CrowdedColumn(Column):
    read_as = CATEGORY

    def describe(self, variables: Sequence[Variable]) -> str:
        return f"left out: more than {self.features.max_categories:,} categories"


class UniqueColumn(CrowdedColumn):
    def describe(self, variables: Sequence[Variable]) -> str:
        return "left out: each row has a value of its own"


class OtherColumn(Column):
    read_as = pa.string()

    def describe(self, variables: Sequence[Variable]) -> str:
        return "left out: its type has no encoding"


_COLUMNS: dict[Family, type[Column]] = {
    Family.NUMBER: NumberColumn,
    Family.BOOLEAN: BooleanColumn,
    Family.LIST: ListColumn,
    Family.TEXT: TextColumn,
    Family.HASHED: HashedColumn,
    Family.WORDS: WordsColumn,
    Family.TIMESTAMP: TimestampColumn,
    Family.DATE: DateColumn,
    Family.TIME: TimeColumn,
    Family.EMPTY: EmptyColumn,
    Family.CROWDED: CrowdedColumn,
    Family.UNIQUE: UniqueColumn,
    Family.OTHER: OtherColumn,
}


def kind_of(name: str, stored: pa.DataType, features: Features) -> Kind:
    """Return the kind of a column of this type. A list's width comes later, from its rows."""
    if types.is_null(stored):
        return EMPTY
    if types.is_nested(stored):
        item = stored.value_type if is_list(stored) else pa.null()
        return Kind(Family.LIST) if is_number(item) or types.is_boolean(item) else OTHER
    if name in features.text:
        return WORDS
    if name in features.buckets:
        return Kind(Family.HASHED)
    if name in features.categorical:
        return TEXT
    if is_number(stored):
        return NUMBER
    if is_text(stored) or types.is_dictionary(stored):
        return TEXT
    if types.is_timestamp(stored):
        zone = stored.tz and re.sub("^([+]00:00|Etc/UTC|Z)$", "UTC", features.timezone or stored.tz)
        return Kind(Family.TIMESTAMP, zone=zone)
    for kind, check in (
        (BOOLEAN, types.is_boolean),
        (Kind(Family.DATE), types.is_date),
        (Kind(Family.TIME), types.is_time),
    ):
        if check(stored):
            return kind
    return OTHER


def column_of(name: str, kind: Kind, features: Features) -> Column:
    return _COLUMNS[kind.family](name, kind, features)


def columns_of(
    kinds: Mapping[str, Kind], features: Features
) -> tuple[list[NumberColumn], list[CategoricalColumn]]:
    """Return the columns that give numbers, and those that give levels."""
    columns = [column_of(name, kind, features) for name, kind in kinds.items()]
    return (
        [column for column in columns if isinstance(column, NumberColumn)],
        [column for column in columns if isinstance(column, CategoricalColumn)],
    )


def texts_of(kinds: Mapping[str, Kind], features: Features) -> list[WordsColumn]:
    """Return the columns that give words."""
    return [WordsColumn(name, kind, features) for name, kind in kinds.items() if kind == WORDS]


def read_as(kind: Kind) -> pa.DataType:
    """Return the type to which a text file's cells are parsed, for a column of this kind."""
    return _COLUMNS[kind.family].read_as


def item_names(name: str, kind: Kind) -> list[str]:
    """Return the names of a list column's items, or else the column's own name."""
    return [f"{name}[{j}]" for j in range(kind.width)] if kind.family == Family.LIST else [name]
