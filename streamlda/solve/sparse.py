"""Sparse discriminants: group-lasso optimal scoring along a path of penalties.

Regressing orthonormal class scores on the standardised features needs only their total
correlation R and their standardised between-class factor C. The penalty on each feature's row of
coefficients does not change when the scores are rotated, so one convex problem gives every
direction.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from scipy.special import chdtri

from streamlda.errors import InputError
from streamlda.solve.components import variances_along
from streamlda.solve.covariance_options import CovarianceOptions
from streamlda.solve.group_lasso import descend, row_lengths
from streamlda.solve.linear import LinearSolution, solve_along
from streamlda.solve.shrinkage import Shrinkage
from streamlda.solve.variances import Variances, add_to_diagonal, reciprocal_root
from streamlda.stats.moments import Floats, Indices

MOST_SELECTED, MOST_BY_DEFAULT = 4096, 1000

# Each penalty is this share of the one before, down to a small share of the first.
_STEP, _FLOOR = 0.8, 1e-4
# What a step gains from a feature that entered by chance, in shares of 1/n of the residual.
_CHANCE_GAIN = 1.0
# The default stops below the noise: a missed feature costs more accuracy than a false one.
_NEAR = 0.7
_HALVINGS = 20
_TOLERANCE = 1e-11


@dataclass(frozen=True)
class SparseSolution(LinearSolution):
    """A linear solution whose coefficients are zero outside `support`.

    Attributes
    ----------
    alpha : the penalty in use.
    support : the features in use.
    strengths : (d,) |Bⱼ|, the length of each feature's standardised coefficients.
    path : (steps, 2) each penalty that was tried, falling, and its number of features.
    """

    alpha: float
    support: Indices
    strengths: Floats
    path: Floats

    def on(self, features: Indices) -> LinearSolution:
        """Return the same discriminant of the given features, which must cover the support."""
        whitening = self.whitening
        if whitening is not None and len(features) < len(self.centre):
            assert whitening.basis is not None
            whitening = replace(whitening, basis=whitening.basis[features])
        centre, coefficients = self.centre[features], self.coefficients[:, features]
        return LinearSolution(
            centre, self.whitened_means, coefficients, whitening, self.shrinkage, self.findings
        )


class Point(NamedTuple):
    """The solution at one penalty: the features in use, their rows of B, and all of C − RB."""

    alpha: float
    support: Indices
    weights: Floats
    pull: Floats


class Passes(Protocol):
    """The pooled scatter Sw, where the statistics lack it. Each call is a pass over the rows."""

    def scatter(self, vectors: Floats) -> Floats: ...

    def scatter_among(self, features: Indices) -> Floats: ...


Enough: TypeAlias = Callable[[Point, Point], bool]


class Scoring:
    """The regression. R = (1 − γ) S + diag(δ) + CCᵀ is formed only for the features in play."""

    def __init__(self, variances: Variances, shrinkage: float, passes: Passes | None) -> None:
        self.scale = reciprocal_root(variances.total)
        self.targets = np.ascontiguousarray((variances.between * self.scale).T)
        self.largest_alpha = float(row_lengths(self.targets).max())
        self.sizes: dict[float, int] = {}
        self._diagonal = variances.added(variances.within, shrinkage) * self.scale**2
        self._rows = self._matrix = None
        shrunk = self.scale * np.sqrt(1 - shrinkage)
        self._passes = passes
        self._inside = (shrunk * (variances.within > 0) / np.sqrt(variances.divisor))[:, None]
        if variances.options.diagonal:
            self._diagonal += variances.within * shrunk**2
        elif variances.moments.kept is not None:
            self._rows = variances.standardised_rows(shrunk)
        elif passes is None:
            self._matrix = variances.standardised(shrunk).T

    def within(self, features: Indices) -> Floats:
        """Return the regularised within-class part of R for some features."""
        if self._matrix is not None:
            block = self._matrix[np.ix_(features, features)]
        elif self._rows is not None:
            columns = self._rows[:, features]
            block = columns.T @ columns
        elif self._passes is not None and len(features):
            inside = self._inside[features]
            block = self._passes.scatter_among(features) * inside * inside.T
        else:
            block = np.zeros((len(features), len(features)))
        return add_to_diagonal(block, self._diagonal[features])

    def _pull(self, support: Indices, weights: Floats) -> Floats:
        """Return C − RB for every feature."""
        pull = self.targets - self.targets @ (self.targets[support].T @ weights)
        pull[support] -= self._diagonal[support, None] * weights
        if self._matrix is not None:
            pull -= self._matrix[support].T @ weights
        elif self._rows is not None:
            pull -= self._rows.T @ (self._rows[:, support] @ weights)
        elif self._passes is not None:
            vectors = np.zeros_like(pull)
            vectors[support] = weights * self._inside[support]
            pull -= self._passes.scatter(vectors) * self._inside
        return pull

    def unexplained(self, point: Point) -> float:
        """Return the share of the class scores' variance that the regression leaves."""
        both = self.targets[point.support] + point.pull[point.support]
        return max(1 - float(np.vdot(point.weights, both)) / (self.targets.shape[1] - 1), 0.0)

    def start(self) -> Point:
        return Point(self.largest_alpha, np.zeros(0, np.intp), self.targets[:0], self.targets)

    def solve(self, alpha: float, point: Point, most: int) -> Point:
        """Return the solution at `alpha`, starting from `point`.

        The working set grows by the features that pull hardest until none is left to enter. It
        gives up, with more than `most` features, once the solution is plainly larger than that.
        """
        is_solved = False
        while len(point.support) <= most + 16 + most // 4:
            excess = row_lengths(point.pull) - alpha
            excess[point.support] = 0
            entering = np.flatnonzero(excess > 2 * _TOLERANCE * self.largest_alpha)
            if is_solved and not len(entering):
                self.sizes[alpha] = len(point.support)
                break
            strongest = np.argsort(-excess[entering], kind="stable")[: 16 + len(point.support) // 2]
            point = self.solve_among(np.union1d(point.support, entering[strongest]), alpha, point)
            is_solved = True
        return point

    def solve_among(self, features: Indices, alpha: float, point: Point) -> Point:
        """Return the solution on sorted `features` alone, which cover those of `point`."""
        targets = self.targets[features]
        start = np.zeros_like(targets)
        start[np.searchsorted(features, point.support)] = point.weights
        gram = self.within(features)
        gram += targets @ targets.T
        weights = descend(gram, targets, alpha, start, _TOLERANCE * self.largest_alpha)
        used = weights.any(axis=1)
        support, weights = features[used], weights[used]
        return Point(alpha, support, weights, self._pull(support, weights))

    def path(self, lowest: float, most: int) -> Iterator[Point]:
        """Yield the solutions down to the penalty `lowest`, each the start of the next."""
        point = self.start()
        while point.alpha > lowest:
            yield (point := self.solve(max(point.alpha * _STEP, lowest), point, most))


def unpenalised(variances: Variances, plain: LinearSolution) -> SparseSolution:
    """Return plain LDA as the end of the path, where every feature is in play."""
    size = variances.moments.n_features
    strengths = row_lengths(plain.coefficients.T) * np.sqrt(variances.total)
    support, path = np.arange(size), np.array([[0.0, size]])
    return SparseSolution(**vars(plain), alpha=0.0, support=support, strengths=strengths, path=path)


def solve_sparse(
    variances: Variances,
    shrinkage: Shrinkage,
    alpha: float | None = None,
    max_features: int | None = None,
    passes: Passes | None = None,
) -> SparseSolution:
    """Return the discriminant along the penalised directions."""
    scoring = Scoring(variances, shrinkage.amount, passes)
    if alpha is not None:
        point = _at_alpha(scoring, alpha)
    elif max_features is not None:
        point = _at_most(scoring, max_features)
    else:
        point = _at_most(scoring, MOST_BY_DEFAULT, _noise_rule(variances, shrinkage, scoring))
    linear = _discriminant(variances, scoring, point)
    leaks = np.intersect1d(linear.findings.leaks, point.support)
    linear = replace(linear, shrinkage=shrinkage, findings=replace(linear.findings, leaks=leaks))
    strengths = np.zeros(variances.moments.n_features)
    strengths[point.support] = row_lengths(point.weights)
    path = np.array(sorted(scoring.sizes.items(), reverse=True)).reshape(-1, 2)
    return SparseSolution(
        **vars(linear), alpha=point.alpha, support=point.support, strengths=strengths, path=path
    )


def _noise_rule(variances: Variances, shrinkage: Shrinkage, scoring: Scoring) -> Enough:
    """Return the test that a penalty is small enough, so that a smaller one would fit noise.

    For a feature with no signal, n |Cⱼ|² is χ² on K − 1 degrees of freedom. The penalty must be
    near what one of d such features reaches, and the last step must have gained no more than
    its features would by chance.
    """
    n_rows = shrinkage.distinct_rows or variances.n_rows
    chance = 0.5 / (int(np.count_nonzero(variances.total)) or 1)
    level = _NEAR * np.sqrt(chdtri(variances.moments.n_classes - 1, chance) / n_rows)

    def is_enough(last: Point, point: Point) -> bool:
        before, now = scoring.unexplained(last), scoring.unexplained(point)
        is_settled = before - now <= _CHANCE_GAIN * now * len(point.support) / n_rows
        return point.alpha <= level * np.sqrt(now) and is_settled

    return is_enough


def _at_alpha(scoring: Scoring, alpha: float) -> Point:
    point = scoring.start()._replace(alpha=alpha)
    for point in scoring.path(alpha, MOST_SELECTED):
        if len(point.support) > MOST_SELECTED:
            raise InputError(
                f"alpha={alpha:g} selects more than {MOST_SELECTED:,} features, the limit. "
                f"Use an alpha above {point.alpha:.3g}, or max_features, or LDA."
            )
    return point


def _at_most(scoring: Scoring, most: int, is_enough: Enough | None = None) -> Point:
    """Follow the path until it holds `most` features, or the penalty is small enough."""
    last = scoring.start()
    for point in scoring.path(scoring.largest_alpha * _FLOOR, most):
        if len(point.support) > most:
            return _between(scoring, last, point, most)
        if is_enough is not None and is_enough(last, point):
            return point
        last = point
    return last


def _between(scoring: Scoring, few: Point, many: Point, most: int) -> Point:
    """Bisect for about the least penalty that keeps to `most` features."""
    for _ in range(_HALVINGS):
        if len(few.support) == most and many.alpha > 0.99 * few.alpha:
            break
        middle = scoring.solve(float(np.sqrt(few.alpha * many.alpha)), few, most)
        few, many = (middle, many) if len(middle.support) <= most else (few, middle)
    if len(few.support):
        return few
    # More than `most` features tie for first place, as copies of a column do.
    return scoring.solve_among(many.support[:most], many.alpha * _STEP, few)


def _discriminant(variances: Variances, scoring: Scoring, point: Point) -> LinearSolution:
    """Return LDA on the span of the directions, with the regularised covariance along them."""
    moments, support = variances.moments, point.support
    axes = np.zeros((0, 1))
    if len(support):
        axes, sizes, _ = np.linalg.svd(point.weights, full_matrices=False)
        axes = axes[:, : min(np.count_nonzero(sizes > 1e-9 * sizes[0]), moments.n_classes - 1)]
    basis = np.zeros((moments.n_features, axes.shape[1]))
    basis[support] = axes * scoring.scale[support, None]
    products = axes.T @ scoring.within(support) @ axes * variances.divisor
    narrow = variances_along(
        variances, basis, products, CovarianceOptions(ddof=variances.options.ddof)
    )
    return solve_along(variances, basis, narrow, Shrinkage(0.0))
