"""Mostly zero features: sparse columns, missing flags and category levels.

They are never densified. A row costs the square of its entries, so the time follows the columns
and not their levels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from streamlda.stats.columns import Columns, plain
from streamlda.stats.moments import Floats, Indices, Moments
from streamlda.stats.sums import ThinRows, ThinSums

_TYPES = ("i8", "u8", "u8", "u4", "f8", "u4", "f8")
NO_ROWS = ThinRows(*(np.zeros(0, kind) for kind in _TYPES))


def flag_matrix(holes: Sequence[Indices], count: int) -> Any:
    """Return the sparse (count, len(holes)) matrix with ones at the given rows of each column."""
    edges = np.cumsum([0, *map(len, holes)])
    entries = (np.ones(edges[-1]), np.concatenate(holes), edges)
    return sparse.csc_array(entries, shape=(count, len(holes)))


@dataclass(frozen=True)
class Thin:
    """The columns of a sparse matrix, then the levels of categories with contiguous codes."""

    loose: Any
    codes: tuple[NDArray[np.uint32], ...]
    sizes: list[int]

    @property
    def edges(self) -> list[int]:
        """Where each category's levels start among the features, and where the last ones end."""
        return list(accumulate([self.loose.shape[1], *self.sizes]))

    def rows(self, beside: NDArray | Columns) -> ThinRows:
        """Return them for the compiled loop. The matrix flags any holes that `beside` has."""
        loose, holes = self.loose.tocsr(), beside.holes if isinstance(beside, Columns) else {}
        addresses = [code.ctypes.data for code in self.codes]
        parts = addresses, self.edges[:-1], loose.indptr, loose.indices, loose.data
        return ThinRows(
            *map(plain, (*parts, [*holes], [fill for _, fill in holes.values()]), _TYPES)
        )

    def dense(self) -> Floats:
        full = np.pad(self.loose.toarray(), [(0, 0), (0, sum(self.sizes))])
        for code, offset in zip(self.codes, self.edges, strict=False):
            full[np.arange(len(full)), code + offset] = 1
        return full


def with_thin(moments: Moments, shifts: Floats, edges: list[int], found: ThinSums) -> Moments:
    """Extend the moments of the dense features, whose means are `shifts` from their origins."""
    sums, raw, cross, gram = found
    (matrices, panels, size, lanes), width = cross.shape, moments.n_features
    cross = cross.swapaxes(1, 2).reshape(matrices, size, panels * lanes)[:, :, :width]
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
            cross[at] -= sums[own].T @ shifts[own]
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
