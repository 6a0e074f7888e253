"""Cache-sized blocks of encoded rows, and the products that models take of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from streamlda.stats.design import Design
from streamlda.stats.kernel.column_views import Columns
from streamlda.stats.labels import Coded
from streamlda.stats.layout import Layout
from streamlda.stats.moments import Floats, Indices

FEW_COLUMNS = 32


def subtract_row(block: Floats, row: Floats) -> None:
    """Subtract `row` from every row of `block`, in place."""
    repeats = 512 // max(len(row), 1)
    whole = len(block) - len(block) % max(repeats, 1)
    if repeats < 8 or not block.size or whole < 16 * repeats or not block.flags.c_contiguous:
        block -= row
        return
    # NumPy pays for each short row it loops over, so join several into one long row.
    joined = block[:whole].reshape(-1, repeats * len(row))
    joined -= np.tile(row, repeats)
    block[whole:] -= row


class Unseen(NamedTuple):
    """The rows in which a column has a level that training never saw, and that level's features.

    `novel` counts those of the rows in which the level is a value, and not the lack of one.
    """

    column: str
    rows: Indices
    features: Indices
    novel: int


class Contrast(NamedTuple):
    """Each row's weights, as weights[toward] − weights[against]. One pair may serve all rows."""

    weights: Floats
    toward: Indices
    against: Indices

    @classmethod
    def picking(cls, weights: Floats, chosen: Indices) -> "Contrast":
        """Return the contrast that gives each row weights[chosen]."""
        return cls(np.pad(weights, [(0, 1), (0, 0)]), chosen, np.full_like(chosen, len(weights)))

    def of(self, by_class: Floats) -> Floats:
        """Return the same difference of anything that has a row for each row of `weights`."""
        return by_class.take(self.toward, axis=0) - by_class.take(self.against, axis=0)

    def at(self, features: Any = slice(None)) -> Floats:
        """Return the weights of some features: (n, m), or (1, m) if all rows have the same."""
        return self.of(self.weights[:, features])

    def each(self, features: Indices, rows: Any = slice(None)) -> Floats:
        """Return the weight of one feature in each of some rows."""
        rows = rows if len(self.toward) > 1 else 0
        return (
            self.weights[self.toward[rows], features] - self.weights[self.against[rows], features]
        )


@dataclass(frozen=True)
class Block:
    """A few rows whose features are those of a dense array, a CSR matrix or `Columns`."""

    numbers: Any

    def __len__(self) -> int:
        return int(self.numbers.shape[0])

    @property
    def unseen_levels(self) -> Mapping[str, int]:
        """How many rows have a level that training never saw, by column."""
        return {}

    @property
    def texts(self) -> list[tuple[sparse.csr_array, Indices]]:
        """For each text that was read as such, its rows by words, and those words' features."""
        return []

    def centred(self, centre: Floats) -> Floats:
        """Return X − centre as a new dense array."""
        if sparse.issparse(self.numbers):
            return self.numbers.toarray() - centre
        if isinstance(self.numbers, Columns):
            block = np.empty(self.numbers.shape, order="F")
            for column, mean, out in zip(self.numbers.filled(), centre, block.T, strict=True):
                np.subtract(column, mean, out=out, dtype=float)
            return block
        has_long_runs = self.numbers.shape[1] >= 64 or len(self) < 512 or self._is_by_column
        if self.numbers.dtype == np.float64 and has_long_runs:
            return self.numbers - centre
        block = self.numbers.astype(float)
        subtract_row(block, centre)
        return block

    def project(self, centre: Floats, matrix: Floats) -> Floats:
        """Return (X − centre) @ matrix."""
        if sparse.issparse(self.numbers):
            return self.numbers @ matrix - centre @ matrix
        if isinstance(self.numbers, Columns) and matrix.ndim == 2:
            from streamlda.solve.prediction_loops import projected

            return projected(self.numbers, centre, matrix)
        rows = self.centred(centre)
        is_by_column = rows.strides[0] < rows.strides[1]
        return (matrix.T @ rows.T).T if is_by_column and self._is_few(matrix) else rows @ matrix

    @property
    def _is_by_column(self) -> bool:
        return bool(self.numbers.strides[0] < self.numbers.strides[1])

    @staticmethod
    def _is_few(matrix: Floats) -> bool:
        """Whether a product with this matrix is best made one long column at a time."""
        return matrix.ndim == 2 and matrix.shape[1] <= FEW_COLUMNS

    def shares(self, centre: Floats, contrast: Contrast, owners: sparse.csr_array) -> Floats:
        """Return ((X − centre) × weights) @ owners, in which each feature has one owner."""
        shares = self.centred(centre)
        shares *= contrast.at()
        return shares @ owners

    def back_project(self, centre: Floats, values: Floats) -> Floats:
        """Return (X − centre)ᵀ @ values."""
        if sparse.issparse(self.numbers):
            return self.numbers.T @ values - np.multiply.outer(centre, values.sum(axis=0))
        return self.centred(centre).T @ values


@dataclass(frozen=True)
class MixedBlock(Block):
    """Rows with dense numbers at the features `dense_at`, and the other features kept sparse.

    Attributes
    ----------
    levels : (categories, n) where in `sparse_at` each row's level is, or a negative number.
    flags : the rows that have a missing flag set, and where in `sparse_at` it is.
    unseen : these rows count as `average` in the features of that category.
    words : for each text, the CSR matrix of rows by its words, and where in `sparse_at` those are.
    """

    dense_at: Indices
    sparse_at: Indices
    levels: Indices
    flags: tuple[Indices, Indices]
    unseen: Sequence[Unseen]
    average: Floats
    words: Sequence[tuple[sparse.csr_array, Indices]] = ()

    @cached_property
    def sparse_part(self) -> sparse.csr_array:
        """The features at `sparse_at`."""
        slots, shape = np.ascontiguousarray(self.levels.T).ravel(), (len(self), len(self.sparse_at))
        edges = np.arange(len(self) + 1, dtype=np.int32) * np.int32(len(self.levels))
        sparse_part = sparse.csr_array(((slots >= 0).astype(float), slots.clip(0), edges), shape)
        if count := len(self.flags[0]):
            sparse_part += sparse.csr_array((np.ones(count), self.flags), shape)
        for own, at in self.words:
            sparse_part += sparse.csr_array((own.data, at.take(own.indices), own.indptr), shape)
        return sparse_part

    @property
    def texts(self) -> list[tuple[sparse.csr_array, Indices]]:
        return [(words, self.sparse_at[slots]) for words, slots in self.words]

    @property
    def unseen_levels(self) -> Mapping[str, int]:
        counts: dict[str, int] = {}
        for column, _, _, novel in self.unseen:
            if novel:
                counts[column] = max(counts.get(column, 0), novel)
        return counts

    def centred(self, centre: Floats) -> Floats:
        block = np.empty((len(self), len(centre)))
        block[:, self.dense_at] = self.numbers
        block[:, self.sparse_at] = self.sparse_part.toarray()
        for _, rows, features, _ in self.unseen:
            block[np.ix_(rows, features)] = self.average[features]
        block -= centre
        return block

    def project(self, centre: Floats, matrix: Floats) -> Floats:
        result = Block(self.numbers).project(centre[self.dense_at], matrix[self.dense_at])
        table = matrix[self.sparse_at]
        if self.words or not (self._is_few(matrix) or isinstance(self.numbers, Columns)):
            result += Block(self.sparse_part).project(centre[self.sparse_at], table)
        else:
            result -= centre[self.sparse_at] @ table
            # A level that is no feature has a negative position, which finds one of these zeros.
            padded = np.pad(table.T, [(0, 0), (0, -self.levels.min(initial=0))])
            if isinstance(self.numbers, Columns):
                from streamlda.features.lookup_loops import add_level_values

                starts = np.zeros(len(self.levels), np.int64)
                add_level_values(self.levels, starts, padded, result.T)
            else:
                for levels in self.levels.astype(np.intp):
                    for sums, values in zip(result.T, padded, strict=True):
                        sums += values.take(levels)
            np.add.at(result, self.flags[0], table[self.flags[1]])
        for _, rows, features, _ in self.unseen:
            result[rows] += self.average[features] @ matrix[features]
        return result

    def shares(self, centre: Floats, contrast: Contrast, owners: sparse.csr_array) -> Floats:
        dense, at, entries = self.dense_at, self.sparse_at, self.sparse_part
        own = contrast._replace(weights=contrast.weights[:, dense])
        result = Block(self.numbers).shares(centre[dense], own, owners[dense])
        result -= contrast.of((contrast.weights[:, at] * centre[at]) @ owners[at])
        rows, features = np.arange(len(self)).repeat(np.diff(entries.indptr)), at[entries.indices]
        cells = rows * result.shape[1] + owners.indices[features]
        pushes = entries.data * contrast.each(features, rows)
        result += np.bincount(cells, pushes, result.size).reshape(result.shape)
        for unseen in self.unseen:
            levels = unseen.features
            means = (contrast.weights[:, levels] * self.average[levels]) @ owners[levels]
            result[unseen.rows] += np.broadcast_to(contrast.of(means), result.shape)[unseen.rows]
        return result

    def back_project(self, centre: Floats, values: Floats) -> Floats:
        result = np.empty((len(centre), *values.shape[1:]))
        for part, at in ((self.numbers, self.dense_at), (self.sparse_part, self.sparse_at)):
            result[at] = Block(part).back_project(centre[at], values)
        for _, rows, features, _ in self.unseen:
            result[features] += np.multiply.outer(self.average[features], values[rows].sum(axis=0))
        return result


@dataclass(frozen=True)
class CodedBlock(Block):
    """Rows of a fixed layout with no gaps: its numbers, then one level of each of its categories.

    Statistics take such rows as they are, so a batch may hold them as its X.

    Attributes
    ----------
    codes : (categories, n) each row's index into the category's levels.
    """

    codes: NDArray[np.uint32]
    layout: Layout

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.layout.n_features

    def design(self, labels: Coded, weights: Floats | None) -> Design:
        return Design(self.layout, self.numbers, labels, weights, codes=tuple(self.codes))

    def times(self, matrix: Floats) -> Floats:
        """Return X @ matrix, laid out column by column."""
        from streamlda.features.lookup_loops import add_level_values

        result = matrix[: self.numbers.shape[1]].T @ self.numbers.T
        add_level_values(self.codes, self._starts, np.ascontiguousarray(matrix.T), result)
        return result.T

    def transposed_times(self, values: Floats) -> Floats:
        """Return Xᵀ @ values."""
        from streamlda.features.lookup_loops import sum_by_level

        result = np.zeros((values.shape[1], self.layout.n_features))
        result[:, : self.numbers.shape[1]] = values.T @ self.numbers
        sum_by_level(self.codes, self._starts, np.ascontiguousarray(values.T), result)
        return result.T

    def gram(self, weights: Floats) -> Floats:
        """Return Xᵀ diag(weights) X, for positive weights."""
        one_class = Coded(np.zeros(len(self), np.uint32), np.zeros(1))
        moments = self.design(one_class, weights).reduce("pooled", may_keep_rows=False).moments
        return moments.scatter() + moments.weights * moments.means.T @ moments.means

    def centred(self, centre: Floats) -> Floats:
        block = np.zeros(self.shape)
        block[:, : self.numbers.shape[1]] = self.numbers
        block[np.arange(len(self)), self.codes + self._starts[:, None]] = 1
        block -= centre
        return block

    def project(self, centre: Floats, matrix: Floats) -> Floats:
        return self.times(matrix) - centre @ matrix

    def back_project(self, centre: Floats, values: Floats) -> Floats:
        return self.transposed_times(values) - np.multiply.outer(centre, values.sum(axis=0))

    @cached_property
    def _starts(self) -> Indices:
        sizes = [len(variable.levels or ()) for variable in self.layout.categories]
        return np.cumsum([self.numbers.shape[1], *sizes], dtype=np.int64)[:-1]
