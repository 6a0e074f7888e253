"""The kernel for mostly zero features: sparse columns, missing flags and category levels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from streamlda.stats.moments import Floats, Indices, Moments


def flag_matrix(holes: Sequence[Indices], count: int) -> Any:
    """Return the sparse (count, len(holes)) matrix with ones at the given rows of each column."""
    edges = np.cumsum([0, *map(len, holes)])
    entries = (np.ones(edges[-1]), np.concatenate(holes), edges)
    return sparse.csc_array(entries, shape=(count, len(holes)))


def one_hot(codes: Sequence[Indices], sizes: list[int], count: int) -> Any:
    """Return the categories as one CSR matrix with a column for each level."""
    columns = np.empty((len(codes), count), np.int32)
    for row, code, offset in zip(columns, codes, np.cumsum([0, *sizes]), strict=False):
        np.add(code, offset, out=row, casting="unsafe")
    edges = np.arange(count + 1, dtype=np.int32) * np.int32(len(codes))
    return sparse.csr_array((np.ones(columns.size), columns.T.ravel(), edges), (count, sum(sizes)))


@dataclass(frozen=True)
class Thin:
    """Mostly zero features: the columns of a sparse matrix, then the levels of categories."""

    loose: Any
    codes: tuple[Indices, ...]
    sizes: list[int]

    def matrix(self) -> Any:
        return sparse.hstack([self.loose, one_hot(self.codes, self.sizes, self.loose.shape[0])])

    def take(self, rows: Indices) -> "Thin":
        return Thin(self.loose[rows], tuple(code[rows] for code in self.codes), self.sizes)

    def class_sums(
        self, labels: Indices, n_classes: int, weights: Floats | None
    ) -> tuple[Floats, Floats]:
        """Return Σ w x and Σ w x² for each class."""
        entries = self.loose.tocoo()
        cells = labels.take(entries.row).astype(np.intp) * entries.shape[1] + entries.col
        terms = entries.data if weights is None else entries.data * weights.take(entries.row)
        sums, squares = (
            np.bincount(cells, values, n_classes * entries.shape[1]).reshape(n_classes, -1)
            for values in (terms, terms * entries.data)
        )
        counts = [
            _cross_table(labels, n_classes, code, size, weights)
            for code, size in zip(self.codes, self.sizes, strict=True)
        ]
        return np.hstack([sums, *counts], dtype=float), np.hstack([squares, *counts], dtype=float)

    def products(self, residuals: Floats, weights: Floats | None) -> tuple[Floats, Floats]:
        """Return Σ w x rᵀ with the dense `residuals` r, and Σ w x xᵀ but for its diagonal."""
        count, first = self.loose.shape
        levels = one_hot(self.codes, self.sizes, count)
        weighted = self.loose.T if weights is None else self.loose.T.multiply(weights).tocsr()
        edges = np.cumsum([first, *self.sizes])
        gram = np.zeros((edges[-1], edges[-1]))
        if first:
            gram[:first, :first] = (weighted @ self.loose).toarray()
            gram[:first, first:] = (weighted @ levels).toarray()
            gram[first:, :first] = gram[:first, first:].T
        # Two categories meet in a table of counts, so the cost follows columns, not levels.
        for a, b in combinations(range(len(self.codes)), 2):
            table = _cross_table(
                self.codes[a], self.sizes[a], self.codes[b], self.sizes[b], weights
            )
            gram[edges[a] : edges[a + 1], edges[b] : edges[b + 1]] = table
            gram[edges[b] : edges[b + 1], edges[a] : edges[a + 1]] = table.T
        if weights is not None:
            levels.data = np.repeat(weights, len(self.codes))
        return np.vstack([weighted @ residuals, levels.T @ residuals]), gram


def _cross_table(
    a: Indices, a_size: int, b: Indices, b_size: int, weights: Floats | None
) -> NDArray:
    cells = np.multiply(a, b_size, dtype=np.min_scalar_type(-a_size * b_size - 1), casting="unsafe")
    np.add(cells, b, out=cells, casting="unsafe")
    return np.bincount(cells, weights, a_size * b_size).reshape(a_size, b_size)


def with_thin(
    moments: Moments, dense: NDArray, thin: Thin, labels: Indices, weights: Floats | None
) -> Moments:
    """Extend the moments of the dense features with the mostly zero ones, never densified."""
    sums, raw = thin.class_sums(labels, moments.n_classes, weights)
    means = sums / moments.weights[:, None]
    squares = raw - sums * means
    # Uncentred sums leave rounding where a feature is constant within a class.
    squares[np.isfinite(raw) & (squares <= 1e-12 * raw)] = 0

    def scatter(own: Floats, classes: slice, rows: Indices | None) -> Floats:
        at = slice(None) if rows is None else rows
        residuals = moments.means.take(labels[at], axis=0)
        np.subtract(dense[at], residuals, out=residuals)
        part = thin if rows is None else thin.take(rows)
        cross, gram = part.products(residuals, None if weights is None else weights[at])
        cross -= sums[classes].T @ moments.residues[classes]
        pull = sums[classes] / np.sqrt(moments.weights[classes])[:, None]
        gram -= pull.T @ pull
        diagonal = squares[classes].sum(axis=0)
        np.fill_diagonal(gram, diagonal)
        # A level that nearly every row has cancels to noise. Its products are minus the others'.
        for low, high in pairwise(np.cumsum([thin.loose.shape[1], *thin.sizes])):
            top = low + sums[classes, low:high].sum(axis=0).argmax()
            cross[top] = gram[top] = gram[:, top] = 0
            cross[top] = -cross[low:high].sum(axis=0)
            gram[top] = gram[:, top] = -gram[low:high].sum(axis=0)
            gram[top, top] = -gram[top, low:high].sum()
        constant = diagonal == 0
        cross[constant] = gram[constant] = gram[:, constant] = 0
        return np.block([[own, cross.T], [cross, gram]]) if len(own) else gram

    products = moments.products
    if products is not None and products.ndim == 2:
        products = scatter(products, slice(None), None)
    elif products is not None:
        members = np.split(np.argsort(labels, kind="stable"), np.cumsum(moments.rows)[:-1])
        products = np.stack(
            [scatter(products[k], slice(k, k + 1), m) for k, m in enumerate(members)]
        )
    return replace(
        moments,
        means=np.hstack([moments.means, means]),
        residues=np.hstack([moments.residues, np.zeros_like(means)]),
        squares=np.hstack([moments.squares, squares]),
        products=products,
    )
