"""How a fitted model sees new rows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from streamlda.errors import InputError
from streamlda.features.blocks import FEW_COLUMNS, Block, MixedBlock, Unseen
from streamlda.features.encoder import as_record_batch, missing_error
from streamlda.features.kinds import columns_of, kind_of, texts_of
from streamlda.features.numbers import (
    LONG,
    NumberColumns,
    array_as_table,
    check_numbers,
    nan_filled,
    number_variables,
    surely_usable,
    with_columns,
)
from streamlda.features.options import Features
from streamlda.features.words import Bags
from streamlda.rows.arrow_columns import holds_text
from streamlda.rows.batch import Batch
from streamlda.rows.names import positions_by_name, require_names
from streamlda.rows.origin import RowOrigin
from streamlda.stats.kernel.column_views import Columns, translate
from streamlda.stats.layout import TEXT, Feature, Kind, Layout
from streamlda.stats.moments import Floats, Indices
from streamlda.stats.spelling import loosely

# Smaller blocks would stay in a faster cache, but threads would then wait for Python's lock.
BLOCK_VALUES = 1 << 19


@dataclass(frozen=True)
class Encoding:
    """Turns batches into blocks of a fixed set of features.

    Attributes
    ----------
    centre : the training average of each feature, which stands in for unseen values.
    subset : for arrays, the columns to keep of the `layout.width` that arrive.
    reading : the options with which the fit read its files, as `Source.reading` gave them.
    decimals : how the fit's labels were padded, as in `Classes`.
    """

    features: Features
    layout: Layout
    centre: Floats
    subset: Indices | None = None
    reading: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    decimals: int | None = field(default=None, kw_only=True)

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        """The table columns that the features are made from, with their kinds."""
        return {name: kind for name, kind in self.layout.kinds.items() if kind.is_used}

    def select(self, features: Iterable[int]) -> "Encoding":
        """Return the encoding of some features, which reads only their columns from a table."""
        index = np.fromiter(features, np.intp)
        if not self.layout.named:
            subset = index if self.subset is None else self.subset[index]
            return replace(self, centre=self.centre[index], subset=subset)
        return Encoding(
            self.features, self.layout.select(index), self.centre[index], reading=self.reading
        )

    def blocks(self, batch: Batch, width: int = 0) -> Iterator[tuple[slice, Block]]:
        """Yield checked blocks small enough that rows of `width` numbers stay in cache."""
        X = batch.X
        if not self._is_in_order(batch):
            yield from self._matched_blocks(batch, width)
            return
        if isinstance(X, pa.Table) and not self.layout.named:
            X = self._table_as_array(batch)
        elif not isinstance(X, pa.Table) and not self._takes_arrays:
            self._check_width(X.shape[1], len(self.layout.kinds))
            X = array_as_table(X, list(self.layout.kinds))
        if isinstance(X, pa.Table):
            yield from self._table_blocks(replace(batch, X=X), width)
            return
        self._check_width(X.shape[1], self.layout.n_features)
        is_sparse = type(X) is not np.ndarray and sparse.issparse(X)
        stored = X.nnz // max(len(batch), 1) if is_sparse else len(self.centre)
        names = batch.columns if self.subset is None else self.subset
        for rows in _slices(len(batch), max(width, stored), len(self.centre)):
            numbers = X[rows] if self.subset is None else X[rows][:, self.subset]
            numbers = nan_filled(numbers, self.centre) if self._fills_arrays else numbers
            check_numbers(numbers, batch.origin.after(rows.start), names)
            yield rows, Block(numbers)

    def takes_as_it_is(self, batch: Batch) -> bool:
        """Whether a batch holds a matrix whose columns are the features."""
        is_matrix = not isinstance(batch.X, pa.Table)
        return is_matrix and self._takes_arrays and self._is_in_order(batch)

    @cached_property
    def _columns(self) -> tuple[str, ...]:
        return tuple(self.layout.kinds)

    def _is_in_order(self, batch: Batch) -> bool:
        """Columns are taken as they come unless both sides have names."""
        return batch.columns is None or self._columns in ((), batch.columns)

    def _matched_blocks(self, batch: Batch, width: int) -> Iterator[tuple[slice, Block]]:
        """Put a matrix's columns in the model's order. One that is absent counts as the average."""
        index, absent = positions_by_name(self._columns, batch.columns)
        fills = self.centre[absent] if self._takes_arrays else np.full(len(absent), np.nan)
        X = batch.X
        stored = X.nnz // max(len(batch), 1) if sparse.issparse(X) else X.shape[1]
        for rows in _slices(len(batch), stored + len(absent), len(index)):
            numbers = with_columns(X[rows], fills)[:, index]
            own = Batch(numbers, origin=batch.origin.after(rows.start), columns=self._columns)
            for part, block in self.blocks(own, width):
                yield slice(rows.start + part.start, rows.start + part.stop), block

    @property
    def _fills_arrays(self) -> bool:
        """Every row gets a prediction, also one that a fit would have dropped."""
        return self.features.missing == "drop"

    @cached_property
    def _takes_arrays(self) -> bool:
        return not self.layout.named or (self.layout.is_plain and not self.features.changes_numbers)

    def _check_width(self, found: int, expected: int) -> None:
        if found != expected:
            raise InputError(
                f"X has {found} features, but streamlda is expecting {expected} features as input."
            )

    def _table_as_array(self, batch: Batch) -> NDArray:
        """A model fitted on an array knows no names, so it takes a table's columns in order."""
        schema = batch.X.schema
        kinds = {field.name: kind_of(field.name, field.type, self.features) for field in schema}
        columns = NumberColumns(schema, kinds, self.features)
        return columns.stack(as_record_batch(batch.X), batch.origin)[0]

    @cached_property
    def _slots(self) -> "_Slots":
        return _Slots(self)

    def _table_blocks(self, batch: Batch, width: int) -> Iterator[tuple[slice, Block]]:
        if not len(batch):
            return
        slots, table = self._slots, batch.X
        if table.column_names != slots.columns:
            found = require_names(slots.columns, table.column_names, batch.origin.name)
            table = table.select(list(found.values())).rename_columns(slots.columns)
        rows = as_record_batch(table)
        columns = NumberColumns(rows.schema, slots.numeric, slots.features)
        levels = slots.level_columns(rows, batch)
        texts = slots.bags(rows, batch)
        is_long = len(batch) >= _long_rows(batch) and 0 < width <= FEW_COLUMNS
        if is_long and slots.may_lie_in_place and (lying := columns.in_place(rows, batch.origin)):
            yield slice(0, len(batch)), slots.block_in_place(*lying, levels, batch.origin)
            return
        stored = len(slots.number_names) + len(levels) + sum(bags.most_words for bags in texts)
        for part in _slices(len(batch), max(width, stored), len(self.centre)):
            origin = batch.origin.after(part.start)
            numbers = columns.stack(rows[part], origin)[0][:, slots.stacked_at]
            holes: dict[int, Indices] = {}
            missing = None if surely_usable(numbers) else self._missing(numbers, origin)
            if missing is not None:
                numbers = np.where(missing, slots.fills, numbers)
                flagged = np.flatnonzero(missing.any(axis=0) & (slots.flag_slots >= 0))
                holes = {j: np.flatnonzero(missing[:, j]) for j in flagged.tolist()}
            words = [bags.rows(part) for bags in texts]
            yield part, slots.block(numbers[:, slots.used], holes, levels[:, part], words)

    def _missing(self, numbers: NDArray, origin: RowOrigin) -> NDArray[np.bool_] | None:
        """Return which numbers are missing, if any is, and refuse what cannot be used."""
        names = self._slots.number_names
        check_numbers(numbers, origin, names, allow_nan=True)
        if not (missing := np.isnan(numbers)).any():
            return None
        if self.features.missing == "error":
            row, column = divmod(int(missing.argmax()), missing.shape[1])
            raise missing_error(origin, row, names[column])
        return missing


@dataclass(frozen=True)
class SubsetEncoding(Encoding):
    """Reads only its own columns of a table. An array has no names, so it must still be whole."""

    whole: Encoding = field(kw_only=True)

    @classmethod
    def of(cls, whole: Encoding, features: Indices) -> "SubsetEncoding":
        part = whole.select(features)
        return cls(part.features, part.layout, part.centre, part.subset, whole=whole)

    def blocks(self, batch: Batch, width: int = 0) -> Iterator[tuple[slice, Block]]:
        X, columns = batch.X, self.whole.layout.kinds
        if not isinstance(X, pa.Table) and not (columns and batch.columns):
            self._check_width(X.shape[1], len(columns) or self.whole.layout.n_features)
            check_numbers(
                X, batch.origin, allow_nan=self._fills_arrays or not self.whole._takes_arrays
            )
            if columns:
                position = {name: j for j, name in enumerate(columns)}
                batch = replace(batch, X=X[:, [position[name] for name in self.layout.kinds]])
        return super().blocks(batch, width)


def _long_rows(batch: Batch) -> int:
    """Return the length of a table that repays compiled loops, which its labels have loaded."""
    return 1 << 16 if batch.y is None else LONG


def _slices(count: int, width: int, n_features: int) -> Iterator[slice]:
    # With many features, each block must be long enough to pay for reading the model's matrices.
    step = max(BLOCK_VALUES // max(width, 1), min(512, n_features, (1 << 22) // max(width, 1)), 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


class _Slots:
    """Where each variable of a table goes among the features."""

    IGNORED, UNSEEN, UNSEEN_GAP = -1, -2, -3

    def __init__(self, encoding: Encoding) -> None:
        layout, self.average = encoding.layout, encoding.centre
        self.columns = list(encoding.kinds)
        self.features = encoding.features.naming(self.columns)
        number_columns, self.categorical = columns_of(encoding.kinds, self.features)
        self.numeric = {column.name: column.kind for column in number_columns}
        self.number_names = [variable.name for variable in layout.numbers]
        widths = {name: kind.width for name, kind in self.numeric.items() if kind.width}
        stacked = {v.name: j for j, v in enumerate(number_variables(self.numeric, widths))}
        whole = len(stacked) == len(self.number_names)
        self.stacked_at = slice(None) if whole else [stacked[name] for name in self.number_names]
        values, flags = (
            np.array(
                [layout.positions.get(Feature(n, role), -1) for n in self.number_names], np.intp
            )
            for role in ("value", "flag")
        )
        self.fills = np.array(
            [
                self.average[at] if v.fill is None else v.fill
                for at, v in zip(values, layout.numbers, strict=True)
            ]
        )
        self.used = slice(None) if (values >= 0).all() else values >= 0
        self.dense_at = values[self.used]
        self.sparse_at = np.setdiff1d(np.arange(layout.n_features), self.dense_at)
        # Index −1, a feature that was not selected, finds the IGNORED at the end.
        slot = np.full(layout.n_features + 1, self.IGNORED, np.int32)
        slot[self.sparse_at] = np.arange(len(self.sparse_at))
        self.flag_slots = slot[flags]
        self.level_slots = {
            v.name: {None: self.UNSEEN_GAP}
            | {
                level: int(slot[layout.positions.get(Feature(v.name, "level", level), -1)])
                for level in v.levels or ()
            }
            for v in layout.categories
        }
        self.texts = texts_of(encoding.kinds, self.features)
        self.word_slots: dict[str, dict[str | None, int]] = {c.name: {} for c in self.texts}
        for j, (name, role, word) in enumerate(layout.features if self.texts else ()):
            if role == "word":
                self.word_slots[name][word] = int(slot[j])
        groups = layout.groups() if layout.categories else {}
        self.level_features = [
            (v.column, groups.get(v.name, np.zeros(0, np.intp))) for v in layout.categories
        ]
        is_dense = np.array_equal(self.dense_at, np.arange(layout.n_features))
        self.is_plain = is_dense and not self.texts
        self.may_lie_in_place = whole and len(self.dense_at) == len(values) and not self.texts

    @cached_property
    def _loose_slots(self) -> dict[str, dict[str, int]]:
        """The slots by what a frame keeps of a level's text, where that is one level's alone."""
        found = {}
        for name, slots in self.level_slots.items():
            pairs = [(loosely(level), slot) for level, slot in slots.items() if level]
            counts = Counter(value for value, _ in pairs)
            found[name] = {value: slot for value, slot in pairs if counts[value] == 1}
        return found

    def level_columns(self, rows: pa.RecordBatch, batch: Batch) -> Indices:
        """Return, for each category and row, the slot of its level."""
        result = np.empty((len(self.level_slots), len(rows)), np.int32)
        filling = iter(result)
        for column in self.categorical:
            cells, known = rows[column.name], self.level_slots.get(column.name, {})
            # A word such as NA is a level if the fit was told to keep it.
            words = tuple(word for word in batch.na_values if word not in known)
            for name, codes, levels in column.categories(cells, batch.origin, words):
                slots = self.level_slots[name]
                lookup = [slots.get(level, self.UNSEEN) for level in levels]
                if column.kind == TEXT and self.UNSEEN in lookup and not holds_text(cells.type):
                    loose = self._loose_slots[name]
                    lookup = [
                        loose.get(loosely(level), slot) if level and slot == self.UNSEEN else slot
                        for level, slot in zip(levels, lookup, strict=True)
                    ]
                translate(codes, np.array(lookup, np.int32), next(filling), _long_rows(batch))
        return result

    @cached_property
    def _vocabularies(self) -> list[tuple[pa.Array, Indices]]:
        """The words of each text, and their slots."""
        return [
            (pa.array([*slots], pa.large_string()), np.array([*slots.values()], np.int32))
            for slots in self.word_slots.values()
        ]

    def bags(self, rows: pa.RecordBatch, batch: Batch) -> list[Bags]:
        """Return the known words of each text."""
        return [
            column.bags(rows[column.name], batch.origin, batch.na_values).among(words)
            for column, (words, _) in zip(self.texts, self._vocabularies, strict=True)
        ]

    def block_in_place(
        self, numbers: Columns, holes: dict[int, Indices], levels: Indices, origin: RowOrigin
    ) -> Block:
        """Return the block of what `NumberColumns.in_place` gave. Only gaps make a copy."""
        if holes and self.features.missing == "error":
            row, column = min((int(rows[0]), j) for j, rows in holes.items())
            raise missing_error(origin, row, self.number_names[column])
        arrays = [a.astype(float) if j in holes else a for j, a in enumerate(numbers.arrays)]
        for j, rows in holes.items():
            arrays[j][rows] = self.fills[j]
        return self.block(Columns(arrays), holes, levels)

    def block(
        self, numbers: Any, holes: dict[int, Indices], levels: Indices, texts: Sequence[Any] = ()
    ) -> Block:
        """Return the block of filled numbers, slots of levels, and matrices of rows by words."""
        if self.is_plain:
            return Block(numbers)
        flagged = [j for j in holes if self.flag_slots[j] >= 0]
        rows = np.concatenate([np.zeros(0, np.intp), *(holes[j] for j in flagged)])
        flags = rows, self.flag_slots[flagged].repeat([len(holes[j]) for j in flagged])
        words = [(own, at) for own, (_, at) in zip(texts, self._vocabularies, strict=True)]
        unseen = [
            Unseen(column, np.flatnonzero(row <= self.UNSEEN), at, int((row == self.UNSEEN).sum()))
            for row, (column, at) in zip(levels, self.level_features, strict=True)
            if row.min() <= self.UNSEEN
        ]
        return MixedBlock(
            numbers,
            self.dense_at,
            self.sparse_at,
            levels,
            flags,
            unseen,
            self.average,
            words,
        )
