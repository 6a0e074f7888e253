"""Kernel values against a fixed set of centres: the Nyström basis."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from streamlda.errors import InputError
from streamlda.features.bases.basis import Basis, encoding_fields
from streamlda.features.bases.clustering import cluster_centres, dense, squared_lengths
from streamlda.features.blocks import Block, Contrast
from streamlda.features.encoding import Encoding
from streamlda.features.numbers import surely_usable
from streamlda.rows.batch import Batch
from streamlda.solve.variances import reciprocal_root
from streamlda.stats.moments import Floats, Moments

KERNELS = ("rbf", "poly")

# A centre is left out if the others reproduce all but this share of its squared length.
# What it adds has about that variance, and normalising magnifies rounding by the reciprocal, so
# the share must be well above the square root of float64's precision.
_REDUNDANT = 1e-6
# Over a shorter step than this, a kernel's tangent is nearer its secant than rounding allows.
_SECANT = 1e-8
# A large normal sample spans about this many standard deviations.
_SPAN = 8
# Rows of a multiple of this many numbers share slots in the cache, unless a line is added to each.
_ALIASING, _PADDING = 256, 8
# If this share of the rows at either end doubles a feature's range, they do not set its unit.
_OUTLIERS = 0.002


@dataclass(frozen=True)
class Kernel:
    """exp(−γ |u − v|²) or (γ u·v + coef0)^degree. A γ of None is yet to be taken from rows."""

    name: str
    gamma: float | None
    degree: int
    coef0: float
    standardise: bool


@dataclass(frozen=True, eq=False, repr=False)
class KernelBasis(Basis):
    """The kernel between u = (x − origin) * scale and each of the `centres`, (m, d)."""

    kernel: Kernel
    origin: Floats
    scale: Floats
    centres: Floats

    @property
    def size(self) -> int:
        return len(self.centres)

    @property
    def _padded(self) -> Floats:
        """The centres, then some zeros: BLAS is slow to write rows that share cache slots."""
        return np.pad(self.centres, [(0, _PADDING * (self.size % _ALIASING == 0)), (0, 0)])

    @cached_property
    def _columns(self) -> Floats:
        return np.ascontiguousarray((self._padded * self.scale).T)

    @cached_property
    def _lengths(self) -> Floats:
        return squared_lengths(self._padded)

    @cached_property
    def _origin_products(self) -> Floats:
        return self.origin @ self._columns

    def apply(self, block: Block) -> Floats:
        rows, squares = block.numbers, self.scale**2
        if sparse.issparse(rows):
            rows = rows.astype(float, copy=False)
            products = rows @ self._columns - self._origin_products
            lengths = rows.multiply(rows) @ squares - 2 * (rows @ (self.origin * squares))
            lengths += self.origin**2 @ squares
        else:
            rows = block.centred(self.origin)
            products = rows @ self._columns
            lengths = np.square(rows, out=rows) @ squares
        return self._values(products, lengths)[:, : self.size]

    def contributions(self, block: Block, contrast: Contrast, centre: Floats) -> Floats:
        """Split each kernel value's change from the average row as its argument's change splits.

        The argument, |u − v|² or u·v, is a sum over the features. The slope of the secant carries
        each term to the kernel value, so the shares add up exactly (DeepLIFT's rescale rule).
        """
        gamma, degree, weights = self.kernel.gamma, self.kernel.degree, contrast.at()
        assert gamma is not None
        start = (self.average - self.origin) * self.scale
        steps = block.centred(self.average) * self.scale
        before = self.apply(Block(self.average[None]))
        if self.kernel.name == "rbf":
            gaps, tangents = 2 * (start - self.centres), -gamma * before
            squares = steps**2
        else:
            inner = gamma * self.centres @ start + self.kernel.coef0
            gaps, tangents = self.centres, degree * gamma * inner ** (degree - 1)
            squares = np.zeros((len(steps), 1))
        changes = steps @ gaps.T + squares.sum(axis=1, keepdims=True)
        slopes = np.broadcast_to(tangents, changes.shape).copy()
        is_apart = np.abs(gamma * changes) > _SECANT
        np.divide(self.apply(block) - before, changes, out=slopes, where=is_apart)
        slopes *= weights
        shares = steps * (slopes @ gaps) + squares * slopes.sum(axis=1, keepdims=True)
        return shares @ self.encoding.layout.feature_columns

    def gram(self) -> Floats:
        """Return the kernel between the centres, (m, m)."""
        return self._values(self.centres @ self.centres.T, self._lengths[: self.size])

    def _values(self, products: Floats, lengths: Floats) -> Floats:
        """Turn the products u·v into kernel values, given each row's |u|²."""
        gamma = self.kernel.gamma
        assert gamma is not None
        if self.kernel.name == "rbf":
            products -= self._lengths[: products.shape[1]] / 2
            products -= lengths[:, None] / 2
            products *= 2 * gamma
            return np.exp(np.minimum(products, 0, out=products), out=products)
        products *= gamma
        products += self.kernel.coef0
        values = products.copy()
        with np.errstate(over="ignore"):
            for _ in range(self.kernel.degree - 1):
                values *= products
            if not surely_usable(values):
                raise InputError(
                    f"The polynomial kernel of degree {self.kernel.degree} overflows on these "
                    "rows. Use a lower degree or gamma, or clip the columns."
                )
        return values


def kernel_basis(
    kernel: Kernel, rows: Batch, encoding: Encoding, moments: Moments, count: int | None, seed: int
) -> KernelBasis:
    """Return a basis of up to `count` cluster centres of the rows, or with None of the rows.

    `moments` are those of the same rows. They set the units, and γ if the kernel has none.
    """
    centre, variances = moments.centred_means()[0], moments.total_variances()
    points, shift = _encoded(rows, encoding)
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    scale = np.ones(len(centre))
    if kernel.standardise:
        spans = (dense(points.max(axis=0)) - dense(points.min(axis=0))).ravel()
        for j, values in _clipped_columns(points, spans, variances) if count else ():
            mean = np.average(values, weights=weights)
            points[:, j], spans[j] = values - mean, np.ptp(values)
            variances[j] = np.average(points[:, j] ** 2, weights=weights)
            shift[j] = centre[j] = shift[j] + mean
        scale = _unit_scale(variances, spans, encoding)
    if kernel.gamma is None:
        kernel = replace(kernel, gamma=1 / (float(variances @ scale**2) or 1.0))
    points = points @ sparse.diags_array(scale) if sparse.issparse(points) else points * scale
    if count is None:
        centres = dense(points)
    else:
        # A table's columns come in the order of whichever file was read first.
        layout = encoding.layout
        ranks = np.argsort(np.argsort(layout.names)) if layout.named else np.arange(len(centre))
        centres = cluster_centres(points, weights, count, seed, ranks)
    # Only the polynomial kernel depends on where zero is.
    origin = centre if kernel.standardise or kernel.name == "rbf" else np.zeros_like(centre)
    centres += (shift - origin) * scale
    basis = KernelBasis(*encoding_fields(encoding), kernel, origin, scale, centres)
    return replace(basis, centres=centres[_independent(basis.gram())])


def _encoded(rows: Batch, encoding: Encoding) -> tuple[Any, Floats]:
    """Return the encoded rows less a shift, and the shift. Sparse rows stay sparse."""
    if sparse.issparse(rows.X) and encoding.takes_as_it_is(rows):
        return sparse.csr_array(rows.X, dtype=float), np.zeros_like(encoding.centre)
    points = np.empty((len(rows), len(encoding.centre)))
    for part, block in encoding.blocks(rows, len(encoding.centre)):
        points[part] = block.centred(encoding.centre)
    return points, encoding.centre.copy()


def _clipped_columns(points: Any, spans: Floats, variances: Floats) -> Iterator[tuple[int, Floats]]:
    """Yield each feature whose range is mostly that of a few outliers, with those clipped."""
    count = points.shape[0]
    few = math.ceil(_OUTLIERS * count)
    if sparse.issparse(points) or count < 20 * few:
        return
    for j in np.flatnonzero(spans**2 > min(_SPAN**2, count / 2) * variances).tolist():
        low, lower, upper, high = np.sort(points[:, j])[[few, count // 4, -count // 4, -1 - few]]
        # In a feature that seldom varies, the rare values are all that it has to tell.
        if lower < upper and high - low < spans[j] / 2:
            yield j, points[:, j].clip(low, high)


def _unit_scale(variances: Floats, spans: Floats, encoding: Encoding) -> Floats:
    """Return 1 / each feature's standard deviation, but bounded for features that seldom vary.

    A corner pixel or a rare level has a tiny deviation, and dividing by it would throw the few rows
    that differ there far from every centre.
    """
    units = np.maximum(variances, (spans / _SPAN) ** 2)
    if encoding.layout.named:
        units[[feature.role != "value" for feature in encoding.layout.features]] = 0.25
    return reciprocal_root(units) * (variances > 0)


def _independent(gram: Floats) -> Any:
    """Return the centres that add something to the span, each the farthest from those before."""
    scale = reciprocal_root(gram.diagonal())
    gram *= scale
    gram *= scale[:, None]
    # An exact tie, so that rounding does not choose the first pivot.
    np.fill_diagonal(gram, scale > 0)
    _, pivots, rank, _ = lapack.dpstrf(gram.T, tol=_REDUNDANT, lower=1, overwrite_a=1)
    if not rank:
        raise InputError("The kernel is zero at every centre. Use a positive coef0, or other rows.")
    return pivots[:rank] - 1
