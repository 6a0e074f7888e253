"""The kernel for dense rows: order by class, centre in cache-sized blocks, multiply."""

import math

import numpy as np
from numpy.typing import NDArray

from streamlda.stats.columns import Columns, column_table, plain
from streamlda.stats.moments import Floats, Indices, Keeps, KeptRows, Moments, two_sum

# Rows are put in order of class this many bytes at a time, so that they are fetched only once.
WINDOW_BYTES = 1 << 19

# Centring on a row, not the mean, costs digits if that row is an outlier. Past this ratio of the
# squares about the row to those about the mean, the batch is done again about the mean.
CANCELLATION = 1e3


def n_matrices(keeps: Keeps, n_classes: int) -> int:
    return {"diagonal": 0, "pooled": 1, "per_class": n_classes}[keeps]


def reduce_dense(
    X: NDArray | Columns, codes: Indices, n_classes: int, weights: Floats | None, keeps: Keeps
) -> Moments:
    """Return the moments of X, in which every class 0 ≤ code < `n_classes` has some weight.

    A NaN, an infinity or an overflow shows as a value in `squares` that is not finite.
    """
    from streamlda.stats.compiled import BLOCK, add_dense, mirror_less

    (count, width), (table, _alive) = X.shape, column_table(X)
    matrices = n_matrices(keeps, n_classes)
    blocks = max(WINDOW_BYTES * count // (X.nbytes + 8 * count), n_classes) // BLOCK
    window = min(max(blocks, matrices, 1) * BLOCK, count)
    given = table, plain(codes, np.uint32), plain(weights, float), window
    block = aligned_zeros(width + 3, BLOCK + 8)
    # A row of the class as its origin makes a constant column exactly zero.
    origins = np.full((width, n_classes), np.nan)
    with np.errstate(invalid="ignore", over="ignore"):
        for _ in range(2):
            rows, totals = np.zeros(n_classes, np.int64), np.zeros(n_classes)
            sums, raw = np.zeros((2, width, n_classes))
            upper = np.zeros((matrices, width + 3, width + 3))
            add_dense(*given, block, origins, rows, totals, sums, raw, upper)
            pull = sums / np.sqrt(totals)
            squares = np.maximum(raw - pull**2, 0)
            origins, residues = two_sum(origins, sums / totals)
            lost = raw - CANCELLATION * squares
            if not ((lost if keeps == "per_class" else lost.sum(axis=1)) > 0).any():
                break
        products = None
        if keeps != "diagonal":
            products = (
                pull @ pull.T
                if keeps == "pooled"
                else np.einsum("ik,jk->kij", pull, pull, order="C")
            )
            for half, whole in zip(upper, products.reshape(matrices, width, width), strict=True):
                mirror_less(half, whole)
    means, residues, squares = (np.ascontiguousarray(a.T) for a in (origins, residues, squares))
    return Moments(keeps, rows, totals, means, residues, squares, products)


def aligned_zeros(*shape: int) -> Floats:
    """Return zeros that start on a cache line, as a vector load across two takes twice as long."""
    spare = np.zeros(math.prod(shape) + 8)
    start = -spare.ctypes.data % 64 // 8
    return spare[start : start + len(spare) - 8].reshape(shape)


def keep_rows(moments: Moments, X: NDArray, codes: Indices, weights: Floats | None) -> KeptRows:
    """Return X minus its class means, which stands in for the products of wide data."""
    deviations = np.subtract(X, moments.means[codes], order="C")
    deviations -= moments.residues[codes]
    return KeptRows(
        deviations, codes.astype(np.intp), np.ones(len(X)) if weights is None else weights
    )
