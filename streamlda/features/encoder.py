"""Training rows to a `Design`: each batch describes its own features, and merging unites them."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamlda.errors import InputError, listing, quoted
from streamlda.features.batch import Batch
from streamlda.features.columns import NUMERIC_KINDS, Category, categories, kind_of, whole
from streamlda.features.numbers import (
    NumberColumns,
    array_as_table,
    check_numbers,
    number_variables,
    surely_usable,
)
from streamlda.features.options import Features
from streamlda.stats.design import Design
from streamlda.stats.layout import (
    CROWDED,
    EMPTY,
    UNUSED,
    Layout,
    Variable,
    arranged,
    is_crowded,
    sorted_levels,
)
from streamlda.stats.moments import Indices


@lru_cache(maxsize=64)
def array_layout(width: int) -> Layout:
    return Layout(width=width)


def as_record_batch(table: pa.Table) -> pa.RecordBatch:
    batches = table.to_batches()
    if len(batches) == 1:
        return batches[0]
    return pa.record_batch([whole(column) for column in table.columns], names=table.column_names)


@dataclass(frozen=True)
class _Recipe:
    """What follows from a schema alone."""

    schema: pa.Schema
    features: Features
    kinds: dict[str, str]
    numbers: NumberColumns
    categorical: list[str]
    layout: Layout


class Encoder:
    """Encodes labelled batches. It is safe to share among threads."""

    def __init__(self, features: Features) -> None:
        self.features = features
        self._recipe: _Recipe | None = None

    def __reduce__(self) -> tuple[type, tuple[Features]]:
        return Encoder, (self.features,)

    def encode(self, batch: Batch) -> tuple[Batch, Design | None]:
        """Return the rows that count and their design, or None if no row is left.

        The numbers of an array are not checked here, since the kernel finds bad ones for free.
        """
        if batch.weights is not None:
            batch = batch.where(batch.weights > 0, "zero weight")
        if not len(batch):
            return batch, None
        assert batch.y is not None
        if not isinstance(batch.X, pa.Table):
            layout = array_layout(batch.X.shape[1])
            if not self.features.changes_numbers:
                return batch, Design(layout, batch.X, batch.y, batch.weights)
            return self.encode(replace(batch, X=array_as_table(batch.X, layout.names)))
        recipe, rows = self._recipe_for(batch.X.schema), as_record_batch(batch.X)
        matrix, widths = recipe.numbers.stack(rows, batch.place)
        complete = surely_usable(matrix)
        if complete and not widths and not recipe.categorical:
            return batch, Design(recipe.layout, matrix, batch.y, batch.weights)
        kinds = recipe.kinds | {name: f"list:{n}" if n else EMPTY for name, n in widths.items()}
        variables = number_variables(recipe.numbers.names, widths)
        holes: list[Indices] = []
        if not complete:
            names = [variable.name for variable in variables]
            check_numbers(matrix, batch.place, names, allow_nan=True)
            missing = np.isnan(matrix)
            if self.features.missing != "flag" and missing.any():
                return self.encode(self._without_missing(batch, missing, names))
            matrix, variables, holes = _filled(matrix, missing, variables, kinds)
        codes = []
        for column in recipe.categorical:
            for variable, code in _levelled(rows, column, kinds, recipe.features, batch):
                variables.append(variable)
                codes.append(code)
        layout = arranged(kinds, variables)
        return batch, Design(layout, matrix, batch.y, batch.weights, tuple(holes), tuple(codes))

    def _without_missing(self, batch: Batch, missing: NDArray, names: list[str]) -> Batch:
        if self.features.missing == "error":
            raise missing_error(batch, missing, names)
        return batch.where(missing.sum(axis=1) == 0, "missing number")

    def _recipe_for(self, schema: pa.Schema) -> _Recipe:
        recipe = self._recipe
        if recipe is not None and recipe.schema.equals(schema):
            return recipe
        features = self.features.naming(schema.names, strict=True)
        pairs = zip(schema.names, schema.types, strict=True)
        kinds = {name: kind_of(name, kind, features) for name, kind in pairs}
        numeric = {name: kind for name, kind in kinds.items() if kind in NUMERIC_KINDS}
        categorical = [c for c, kind in kinds.items() if c not in numeric and kind not in UNUSED]
        if wrong := set(categorical) & {*features.log, *features.limits}:
            raise InputError(f"log and clip apply to numbers, not to {listing(sorted(wrong))}.")
        numbers = NumberColumns(schema, numeric, features)
        layout = Layout(kinds, tuple(number_variables(numeric, {})))
        self._recipe = recipe = _Recipe(schema, features, kinds, numbers, categorical, layout)
        return recipe


def missing_error(batch: Batch, missing: NDArray, names: list[str]) -> InputError:
    row, column = divmod(int(missing.argmax()), len(names))
    problem = 'the value is missing. Fix it, or choose "flag" or "drop" for missing values.'
    return batch.place.error(row, names[column], problem)


def _filled(
    matrix: NDArray, missing: NDArray, variables: list[Variable], kinds: dict[str, str]
) -> tuple[NDArray, list[Variable], list[Indices]]:
    """Fill each column's holes with a value seen in it. A column of nothing but holes drops out."""
    if not matrix.flags.writeable:
        matrix = matrix.copy(order="F")
    holes: list[Indices] = []
    kept = {}
    for j, variable in enumerate(variables):
        rows, column = np.flatnonzero(missing[:, j]), matrix[:, j]
        if len(rows) == len(column):
            continue
        if len(rows):
            # A median of a few values: moving the fill from an outlier would cancel digits.
            seen = column[: len(rows) + 9]
            seen = np.sort(seen[seen == seen][:9])
            column[rows] = fill = seen[len(seen) // 2]
            variable = variable._replace(fill=float(fill))
            holes.append(rows)
        kept[j] = variable
    if len(kept) < len(variables):
        present = {variable.column for variable in kept.values()}
        kinds.update({v.column: EMPTY for v in variables if v.column not in present})
        matrix = matrix[:, list(kept)]
    return matrix, list(kept.values()), holes


def _levelled(
    rows: pa.RecordBatch, column: str, kinds: dict[str, str], features: Features, batch: Batch
) -> list[tuple[Variable, Indices]]:
    """Return a column's categories with sorted levels in use, or mark it empty or crowded."""
    limit = features.max_categories if kinds[column] == "text" else None
    # Several spellings can be one level, so only a far larger count settles it unread.
    found = categories(
        rows[column], column, kinds[column], features, batch.place, limit and 4 * limit
    )
    result = []
    for category in found:
        if category.name != column and category.name in kinds:
            raise InputError(f"Column {quoted(category.name)} clashes with a feature. Rename it.")
        levels, codes = _in_use(category) if category.levels else ((), category.codes)
        if not levels or is_crowded(levels, limit) or levels == (None,):
            kinds[column] = EMPTY if levels == (None,) else CROWDED
            return []
        result.append((Variable(category.name, column, levels), codes))
    return result


def _in_use(category: Category) -> tuple[tuple[str | None, ...], Indices]:
    codes = category.codes.astype(np.intp, copy=False)
    used = np.flatnonzero(np.bincount(codes)).tolist()
    levels = sorted_levels(category.levels[at] for at in used)
    index = {level: at for at, level in enumerate(levels)}
    lookup = np.zeros(len(category.levels), np.min_scalar_type(len(levels)))
    lookup[used] = [index[category.levels[at]] for at in used]
    return levels, lookup.take(codes, mode="clip")
