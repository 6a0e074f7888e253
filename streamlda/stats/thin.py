"""The kernel for mostly zero features: sparse columns, missing flags and category levels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from streamlda.stats.columns import Columns, column_table, plain
from streamlda.stats.dense import aligned_zeros, n_matrices
from streamlda.stats.moments import Floats, Indices, Moments


def flag_matrix(holes: Sequence[Indices], count: int) -> Any:
    """Return the sparse (count, len(holes)) matrix with ones at the given rows of each column."""
    edges = np.cumsum([0, *map(len, holes)])
    entries = (np.ones(edges[-1]), np.concatenate(holes), edges)
    return sparse.csc_array(entries, shape=(count, len(holes)))


@dataclass(frozen=True)
class Thin:
    """Mostly zero features: the columns of a sparse matrix, then the levels of categories."""

    loose: Any
    codes: tuple[Indices, ...]
    sizes: list[int]

    @property
    def edges(self) -> list[int]:
        """Where each category's levels start among the features, and where the last ones end."""
        return np.cumsum([self.loose.shape[1], *self.sizes]).tolist()

    def levels(self) -> NDArray[np.uint32]:
        """Return the feature that is 1, for each category and row."""
        levels = np.empty((len(self.codes), self.loose.shape[0]), np.uint32)
        for row, code, offset in zip(levels, self.codes, self.edges, strict=False):
            np.add(code, np.uint32(offset), out=row, casting="unsafe")
        return levels

    def dense(self) -> Floats:
        full = np.pad(self.loose.toarray(), [(0, 0), (0, sum(self.sizes))])
        full[np.arange(len(full)), self.levels()] = 1
        return full


def with_thin(
    moments: Moments, dense: NDArray | Columns, thin: Thin, labels: Indices, weights: Floats | None
) -> Moments:
    """Extend the moments of the dense features with the mostly zero ones, never densified.

    A row costs the square of its entries, so the time follows the columns and not their levels.
    """
    from streamlda.stats.compiled import BLOCK, LANES, add_thin

    (n_classes, width), edges, loose = moments.means.shape, thin.edges, thin.loose.tocsr()
    matrices, size = n_matrices(moments.keeps, n_classes), edges[-1]
    sums, raw = np.zeros((2, n_classes, size))
    padded = math.ceil(width / LANES) * LANES
    cross, gram = aligned_zeros(matrices, size, padded), np.zeros((matrices, size, size))
    table, _alive = column_table(dense)
    rows = table, plain(labels, np.uint32), plain(weights, float), moments.means, thin.levels()
    entries = (
        plain(loose.indptr, np.uint64),
        plain(loose.indices, np.uint32),
        plain(loose.data, float),
    )
    add_thin(*rows, *entries, aligned_zeros(BLOCK // 2, padded), sums, raw, cross, gram)
    cross = cross[:, :, :width]
    raw[:, edges[0] :] = sums[:, edges[0] :]
    means = sums / moments.weights[:, None]
    squares = raw - sums * means
    # Uncentred sums leave rounding where a feature is constant within a class.
    constant = np.isfinite(raw) & (squares <= 1e-12 * raw)
    squares[constant] = 0
    means[:, edges[0] :][constant[:, edges[0] :] & (sums[:, edges[0] :] > 0)] = 1

    products = None
    if moments.products is not None:
        products = np.empty((matrices, width + size, width + size))
        products[:, :width, :width] = moments.products
        for at, whole in enumerate(products):
            own = slice(at, at + 1) if moments.keeps == "per_class" else slice(None)
            cross[at] -= sums[own].T @ moments.residues[own]
            whole[width:, :width], whole[:width, width:] = cross[at], cross[at].T
            pull = sums[own] / np.sqrt(moments.weights[own])[:, None]
            np.add(gram[at], gram[at].T, out=whole[width:, width:])
            whole[width:, width:] -= np.matmul(pull.T, pull, out=gram[at])
            _make_exact(whole, width, edges, sums[own].sum(axis=0), squares[own].sum(axis=0))
        products = products if moments.keeps == "per_class" else products[0]
    return replace(
        moments,
        means=np.hstack([moments.means, means]),
        residues=np.hstack([moments.residues, np.zeros_like(means)]),
        squares=np.hstack([moments.squares, squares]),
        products=products,
    )


def _make_exact(
    scatter: Floats, first: int, edges: list[int], sums: Floats, squares: Floats
) -> None:
    """Set the diagonal of the thin features, which start at `first`, and what is known exactly."""
    np.fill_diagonal(scatter[first:, first:], squares)
    # A level that nearly every row has cancels to noise. Its products are minus the others'.
    for low, high in pairwise(edges):
        top, levels = first + low + sums[low:high].argmax(), slice(first + low, first + high)
        scatter[top] = scatter[:, top] = 0
        scatter[top] = scatter[:, top] = -scatter[levels].sum(axis=0)
        scatter[top, top] = -scatter[top, levels].sum()
    constant = first + np.flatnonzero(squares == 0)
    scatter[constant] = scatter[:, constant] = 0
