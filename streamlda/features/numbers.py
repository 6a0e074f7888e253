"""A table's numeric columns as one matrix, and the check that numbers are usable."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from streamlda.features.kinds import NumberColumn, item_names
from streamlda.features.options import Features
from streamlda.rows.arrow_columns import as_numbers, list_matrix, null_rows, stored_values
from streamlda.rows.origin import RowOrigin
from streamlda.stats.kernel.column_views import Columns
from streamlda.stats.layout import NUMBER, Family, Kind, Variable
from streamlda.stats.moments import Floats, Indices

# Sums of the squares of larger numbers can overflow.
LARGEST = 1e140

# From this many rows up, handling each column where it lies beats copying all into a matrix.
LONG = 8192

_READY = {pa.from_numpy_dtype(np.dtype(code)): np.dtype(code) for code in "bBhHiIlLqQfd"}


class NumberColumns:
    """Stacks the numeric columns of tables that share a schema. Missing values become NaN."""

    def __init__(self, schema: pa.Schema, kinds: Mapping[str, Kind], features: Features) -> None:
        self._columns = columns = [NumberColumn(*pair, features) for pair in kinds.items()]
        self.names = [column.name for column in columns]
        self._lists = {
            j: column.kind.width or None
            for j, column in enumerate(columns)
            if column.kind.family == Family.LIST
        }
        self._is_transformed = bool(features.limits or features.log)
        types = dict(zip(schema.names, schema.types, strict=True))
        self._awkward = [
            j for j, name in enumerate(kinds) if types[name] not in _READY and j not in self._lists
        ]
        self._is_whole_table = self.names == schema.names

    def stack(self, rows: pa.RecordBatch, origin: RowOrigin) -> tuple[NDArray, dict[str, int]]:
        """Return the matrix, after `clip` and `log`, and the width of each list column."""
        if not self.names:
            return np.empty((len(rows), 0)), {}
        rows = self._typed(rows, origin)
        pieces, widths, start = [], {}, 0
        for j in [*self._lists, len(self.names)]:
            if j > start:
                run = rows.select(range(start, j)) if self._lists else rows
                pieces.append(run.to_tensor(null_to_nan=True, row_major=False).to_numpy())
            if j in self._lists:
                pieces.append(list_matrix(rows.column(j), self.names[j], origin, self._lists[j]))
                widths[self.names[j]] = pieces[-1].shape[1]
            start = j + 1
        matrix = pieces[0] if len(pieces) == 1 else np.hstack(pieces)
        return self._transformed(matrix, widths), widths

    def read(
        self, rows: pa.RecordBatch, origin: RowOrigin, trusting: bool
    ) -> tuple[Any, dict[int, Indices], dict[str, int]]:
        """Return the numbers, the rows missing in each column, and the widths of lists.

        If `trusting`, long columns are taken to be finite wherever they are not null.
        """
        if len(rows) >= LONG and (found := self.in_place(rows, origin, trusting)):
            return *found, {}
        matrix, widths = self.stack(rows, origin)
        if surely_usable(matrix):
            return matrix, {}, widths
        names = [variable.name for variable in number_variables(self.names, widths)]
        check_numbers(matrix, origin, names, allow_nan=True)
        missing = np.isnan(matrix)
        holes: dict[int, Indices] = {
            j: np.flatnonzero(missing[:, j]) for j in np.flatnonzero(missing.any(axis=0)).tolist()
        }
        return matrix, holes, widths

    def in_place(
        self, rows: pa.RecordBatch, origin: RowOrigin, trusting: bool = False
    ) -> tuple[Columns, dict[int, Indices]] | None:
        """Return the columns as they lie, and their null rows, unless they need a closer look."""
        if not self.names or self._lists or self._is_transformed:
            return None
        columns = [_values_and_holes(column) for column in self._typed(rows, origin).columns]
        if not (trusting or all(surely_usable(values) for values, _ in columns)):
            return None
        holes = {j: gaps for j, (_, gaps) in enumerate(columns) if gaps is not None}
        return Columns([values for values, _ in columns]), holes

    def _typed(self, rows: pa.RecordBatch, origin: RowOrigin) -> pa.RecordBatch:
        rows = rows if self._is_whole_table else rows.select(self.names)
        if not self._awkward:
            return rows
        columns = rows.columns
        for j in self._awkward:
            columns[j] = as_numbers(columns[j], self.names[j], origin)
        return pa.record_batch(columns, names=self.names)

    def _transformed(self, matrix: NDArray, widths: dict[str, int]) -> NDArray:
        if not self._is_transformed:
            return matrix
        matrix, start = matrix.astype(float), 0
        for column in self._columns:
            part = matrix[:, start : start + widths.get(column.name, 1)]
            column.transform(part)
            start += part.shape[1]
        return matrix


def _values_and_holes(column: pa.Array) -> tuple[NDArray, Indices | None]:
    values = stored_values(column, _READY[column.type])
    return values, null_rows(column) if column.null_count else None


def number_variables(columns: Iterable[str], widths: dict[str, int]) -> list[Variable]:
    """Return what each column of the stacked matrix is."""
    return [
        Variable(part, name)
        for name in columns
        for part in item_names(name, Kind(Family.LIST, widths[name]) if name in widths else NUMBER)
    ]


def array_as_table(X: Any, names: Sequence[str]) -> pa.Table:
    X = X.toarray() if sparse.issparse(X) else X
    return pa.table(list(np.ascontiguousarray(X.T)), names=list(names))


def rows_with_nan(X: Any) -> NDArray[np.bool_]:
    found = np.zeros(X.shape[0], bool)
    if sparse.issparse(X):
        found[np.searchsorted(X.indptr, np.flatnonzero(np.isnan(X.data)), "right") - 1] = True
    elif not surely_usable(X):
        np.isnan(X).any(axis=1, out=found)
    return found


def with_columns(X: Any, constants: Floats) -> Any:
    """Return a dense or CSR matrix with a further column for each constant."""
    if not len(constants):
        return X
    added = np.tile(constants, (X.shape[0], 1))
    if sparse.issparse(X):
        return sparse.hstack([X, sparse.csr_array(added)], "csr")
    return np.hstack([X, added])


def nan_filled(X: Any, fills: Floats) -> Any:
    """Return a dense or CSR matrix with each column's fill in place of NaN."""
    if surely_usable(X.data if sparse.issparse(X) else X):
        return X
    if not sparse.issparse(X):
        return np.where(np.isnan(X), fills, X)
    values = np.where(np.isnan(X.data), fills[X.indices], X.data)
    return sparse.csr_array((values, X.indices, X.indptr), X.shape)


def surely_usable(values: NDArray) -> bool:
    """Whether every value is finite and small enough. Quick, and now and then wrongly False."""
    if values.dtype.kind != "f":
        return True
    flat = values.ravel(order="K")
    if flat.dtype.itemsize == 2:
        return bool(np.isfinite(flat).all())
    return bool(float(np.vdot(flat, flat)) < LARGEST**2)


def check_numbers(X: Any, origin: RowOrigin, names: Any = None, allow_nan: bool = False) -> None:
    """Raise for the first value that is NaN, infinite or too large, with its row and column."""
    values = X if type(X) is np.ndarray else X.data if sparse.issparse(X) else np.asarray(X)
    if surely_usable(values):
        return
    largest = np.float64(LARGEST)
    if allow_nan and not any(abs(f.reduce(values, None)) > largest for f in (np.fmin, np.fmax)):
        return
    bad = abs(values) > largest if allow_nan else ~(abs(values) <= largest)
    if not bad.any():
        return
    first = int(bad.argmax())
    if sparse.issparse(X):
        row, column = int(np.searchsorted(X.indptr, first, "right")) - 1, int(X.indices[first])
    else:
        row, column = divmod(first, X.shape[1])
    value = values.flat[first]
    if np.isnan(value):
        problem = (
            'the value is NaN. Remove it, or choose "flag" or "drop" for missing values '
            "(--missing, or Features(missing=...) in Python)."
        )
    elif np.isinf(value):
        problem = (
            f"the value is {value} (infinity). Fix it, or pass --on-bad-rows missing or skip, "
            "--na-values inf, or --clip."
        )
    else:
        problem = f"{value:g} is too large to square; the limit is {LARGEST:g}. Rescale it."
    raise origin.error(row, column if names is None else names[column], problem)
