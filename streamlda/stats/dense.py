"""The kernel for dense rows: order by class, centre in cache-sized blocks, multiply."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from streamlda.stats.moments import Floats, Indices, Keeps, KeptRows, Moments, two_sum

BLOCK_VALUES = 1 << 17

# Centring on a row, not the mean, costs digits if that row is an outlier. Past this ratio of the
# squares about the row to those about the mean, the batch is done again about the mean.
CANCELLATION = 1e3


def reduce_dense(
    X: NDArray, codes: Indices, n_classes: int, weights: Floats | None, keeps: Keeps
) -> Moments:
    """Return the moments of X, in which every class 0 ≤ code < `n_classes` has some weight.

    A NaN, an infinity or an overflow shows as a value in `squares` that is not finite.
    """
    order = np.argsort(codes, kind="stable")
    ordered = codes.take(order)
    starts = np.searchsorted(ordered, np.arange(n_classes, dtype=codes.dtype))
    rows = np.diff(starts, append=len(codes))
    totals = (rows if weights is None else np.bincount(codes, weights, n_classes)).astype(float)
    roots = None if weights is None else np.sqrt(weights.take(order))
    gather = _gatherer(X, order)
    # A row of the class as its origin makes a constant column exactly zero.
    origins = X[order[starts]].astype(float)
    with np.errstate(invalid="ignore", over="ignore"):
        for _ in range(2):
            sums, raw, products = _sum_blocks(gather, ordered, starts, roots, origins, keeps)
            pull = sums / np.sqrt(totals)[:, None]
            squares = (raw - pull**2).clip(0)
            origins, residues = two_sum(origins, sums / totals[:, None])
            lost = raw - CANCELLATION * squares
            if not ((lost if keeps == "per_class" else lost.sum(axis=0)) > 0).any():
                break
        if products is not None and keeps == "pooled":
            products -= pull.T @ pull
        elif products is not None:
            for product, vector in zip(products, pull, strict=True):
                product -= np.outer(vector, vector)
    return Moments(keeps, rows, totals, origins, residues, squares, products)


def keep_rows(moments: Moments, X: NDArray, codes: Indices, weights: Floats | None) -> KeptRows:
    """Return X minus its class means, which stands in for the products of wide data."""
    deviations = np.subtract(X, moments.means[codes], order="C")
    deviations -= moments.residues[codes]
    return KeptRows(
        deviations, codes.astype(np.intp), np.ones(len(X)) if weights is None else weights
    )


def _gatherer(X: NDArray, order: Indices) -> Callable[[int, int], NDArray]:
    """Return a function that gives a fresh copy of rows `order[start:stop]`, or a view of one."""
    if X.flags.c_contiguous:
        return lambda start, stop: X.take(order[start:stop], axis=0, mode="clip")
    if abs(X.strides[0]) >= abs(X.strides[1]):
        return lambda start, stop: X[order[start:stop]]
    # Column-major: reorder one column at a time, while that column is in cache.
    ordered = X.T.take(order, axis=1, mode="clip").T
    return lambda start, stop: ordered[start:stop]


def _sum_blocks(
    gather: Callable[[int, int], NDArray],
    codes: Indices,
    starts: Indices,
    roots: Floats | None,
    origins: Floats,
    keeps: Keeps,
) -> tuple[Floats, Floats, Floats | None]:
    """Return Σ w r and Σ w r² for each class, and Σ w r rᵀ, where r = x − the class's origin."""
    n_classes, width = origins.shape
    sums, squares = np.zeros_like(origins), np.zeros_like(origins)
    products = np.zeros((n_classes, width, width)) if keeps == "per_class" else None
    step = max(BLOCK_VALUES // max(width, 1), 16 if keeps == "diagonal" else 4096 * (width > 128))
    ones = np.ones(min(step, len(codes)))
    for start, stop in _blocks(starts, len(codes), step, keeps == "per_class"):
        rows = gather(start, stop)
        block = rows.astype(float, copy=not rows.flags.owndata)
        root = ones[: stop - start] if roots is None else roots[start:stop]
        first, last = int(codes[start]), int(codes[stop - 1])
        if first == last:
            subtract_row(block, origins[first])
        else:
            block -= origins.take(codes[start:stop], axis=0)
        if roots is not None:
            block *= root[:, None]
        product = None if keeps == "diagonal" else block.T @ block
        if keeps == "per_class" and products is not None:
            products[first] += product
        elif product is not None:
            products = product.copy() if products is None else np.add(products, product, products)
        if first == last:
            sums[first] += np.dot(root, block)
            squares[first] += (
                np.einsum("ij,ij->j", block, block) if product is None else product.diagonal()
            )
        else:
            edges = (starts[first : last + 1] - start).clip(0)
            sums[first : last + 1] += _run_sums(block, edges, None if roots is None else root)
            squares[first : last + 1] += _run_sums(np.square(block, out=block), edges, None)
    return sums, squares, products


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


def _blocks(starts: Indices, n_rows: int, step: int, one_class: bool) -> Iterator[tuple[int, int]]:
    """Cut rows ordered by class into blocks: one class each, except that small classes share."""
    edges = np.append(starts, n_rows)
    large = np.flatnonzero(np.diff(edges) >= (0 if one_class else min(step // 4, 4096)))
    cuts = sorted({0, n_rows, *edges[large].tolist(), *edges[large + 1].tolist()})
    for start, stop in pairwise(cuts):
        size = math.ceil((stop - start) / math.ceil((stop - start) / step))
        yield from ((at, min(at + size, stop)) for at in range(start, stop, size))


def _run_sums(block: Floats, edges: Indices, factors: Floats | None) -> Floats:
    """Sum the rows of `block`, times `factors`, over the runs that begin at `edges`."""
    if block.size < 1 << 14 or not block.flags.c_contiguous:
        return np.add.reduceat(block if factors is None else block * factors[:, None], edges)
    count = len(block)
    entries = np.ones(count) if factors is None else factors
    runs = (entries, np.arange(count), np.append(edges, count))
    return csr_array(runs, shape=(len(edges), count)) @ block
