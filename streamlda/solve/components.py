"""Principal components from the statistics, and the statistics along those or other axes."""

from dataclasses import replace
from numbers import Integral

import numpy as np
import scipy

from streamlda.errors import InputError
from streamlda.solve.covariance_options import CovarianceOptions
from streamlda.solve.singular import definite_cholesky
from streamlda.solve.variances import EPSILON, Variances
from streamlda.stats.moments import Floats, Moments


def principal_axes(variances: Variances, scale: Floats, wanted: float | None = None) -> Floats:
    """Return the leading axes of the total covariance of the features times `scale`, (d, p).

    `wanted` is a count, a share of the variance, or None for all. Axes along which nothing varies
    are left out.
    """
    n_features = variances.moments.n_features
    count = int(wanted) if isinstance(wanted, Integral) else None
    if count is not None and count > n_features:
        raise InputError(f"n_pca is {count:,}, but there are only {n_features:,} feature(s).")
    rows = None if variances.moments.kept is None else variances.total_rows(scale)
    matrix = variances.total_covariance(scale) if rows is None else (rows @ rows.T).T
    size = len(matrix)
    leading = (size - count, size - 1) if count is not None and 4 * count < size else None
    eigenvalues, axes = scipy.linalg.eigh(
        matrix, subset_by_index=leading, overwrite_a=True, check_finite=False
    )
    eigenvalues, axes = eigenvalues[::-1], axes[:, ::-1]
    real = max(np.count_nonzero(eigenvalues > eigenvalues[0] * EPSILON * max(size, 16)), 1)
    if count is None and wanted is not None and wanted < 1:
        count = (
            int(np.searchsorted(np.cumsum(eigenvalues), wanted * eigenvalues.sum(), "right")) + 1
        )
    axes = axes[:, : min(real, count or real)]
    if rows is not None:
        axes = np.linalg.qr(rows.T @ axes)[0]
    return axes * variances.varying[:, None]


def projected(variances: Variances, basis: Floats, per_class: bool) -> Variances:
    """Return the variances of (rows − centre) @ basis, whose products are never kept rows."""
    moments = variances.moments
    if moments.kept is not None:
        kept = replace(moments.kept, deviations=moments.kept.deviations @ basis)
        narrow = replace(moments, kept=kept)
        products = narrow.class_scatter() if per_class else narrow.scatter()
    else:
        products = basis.T @ (moments.class_scatter() if per_class else moments.scatter()) @ basis
    means = variances.centred_means @ basis
    squares = np.einsum("...ii->...i", products).clip(0)
    if not per_class:
        # Only their sum is known, and only their sum is read.
        squares = np.outer(moments.weights / moments.weights.sum(), squares)
    # A rotation leaves rounding where there was an exact zero.
    total = squares.sum(axis=0) + moments.weights @ means**2
    squares[:, squares.sum(axis=0) <= 64 * EPSILON * total] = 0
    keeps = "per_class" if per_class else "pooled"
    zeros = np.zeros_like(means)
    narrow = Moments(keeps, moments.rows, moments.weights, means, zeros, squares, products)  # type: ignore[arg-type]
    return Variances.of(narrow, replace(variances.options, n_pca=None, words=()))


def variances_along(
    variances: Variances, basis: Floats, scatter: Floats, options: CovarianceOptions
) -> Variances:
    """Return the variances of (rows − centre) @ basis, given their within-class scatter."""
    rows, weights, means = (
        variances.moments.rows,
        variances.moments.weights,
        variances.centred_means @ basis,
    )
    # Only the sum of the classes' squares is known, and only their sum is read.
    squares = np.outer(weights / weights.sum(), scatter.diagonal().clip(0))
    return Variances.of(
        Moments("pooled", rows, weights, means, 0 * means, squares, scatter), options
    )


def normalised(variances: Variances, gram: Floats) -> tuple[Floats, Variances]:
    """Return W with Wᵀ gram W = I, and the variances along it. `gram` is overwritten.

    For kernel values, this gives the statistics of Nyström's features without mapping any row.
    """
    factor = definite_cholesky(gram.T)
    scatter = scipy.linalg.lapack.dsygst(variances.moments.scatter().T, factor, lower=1)[0].T
    for j in range(len(scatter)):
        scatter[j, :j] = scatter[:j, j]
    basis = scipy.linalg.lapack.dtrtri(factor, lower=1, overwrite_c=1)[0].T
    return basis, variances_along(variances, basis, scatter, variances.options)


def reduced(variances: Variances, per_class: bool = False) -> tuple[Floats | None, Variances]:
    """Return the axes that `n_pca` asks for and the variances along them, or None and the same."""
    if variances.options.n_pca is None:
        return None, variances
    basis = principal_axes(variances, np.ones_like(variances.total), variances.options.n_pca)
    return basis, projected(variances, basis, per_class)
