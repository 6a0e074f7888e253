"""Linear discriminants: the whitened class means, then the rule and directions for given priors."""

from dataclasses import dataclass, replace

import numpy as np

from streamlda.solve.components import reduced
from streamlda.solve.covariance_options import CovarianceOptions
from streamlda.solve.decisions import log_priors
from streamlda.solve.shrinkage import FourthMoment, Shrinkage, choose_shrinkage
from streamlda.solve.variances import EPSILON, Variances, add_to_diagonal
from streamlda.solve.whitening import Findings, Whitening, whiten
from streamlda.stats.moments import Floats, Moments

# Up to this size an SVD is quick. It keeps weak directions that the Gram matrix would round away.
_SMALL = 128


@dataclass(frozen=True)
class Directions:
    """Fisher's directions, strongest first.

    Attributes
    ----------
    scalings : (d, m) V, with Vᵀ Σ V = I and Vᵀ Sb V = diag(eigenvalues). A direction along which
        the class means do not differ is left as zeros.
    eigenvalues : (m,) between-class over within-class variance.
    origin : (m,) where the prior-weighted mean falls: (x − centre) @ V − origin is the projection.
    positions : (K, m) the projected class means.
    """

    scalings: Floats
    eigenvalues: Floats
    origin: Floats
    positions: Floats


@dataclass(frozen=True)
class LinearRule:
    """(x − centre) @ weights + offsets is the log posterior, up to a constant for each row."""

    weights: Floats
    offsets: Floats


@dataclass(frozen=True)
class LinearSolution:
    """Everything about a linear discriminant that does not depend on the priors.

    Attributes
    ----------
    centre : (d,) the overall mean.
    whitened_means : (K, p) (means − centre) @ W, where W Wᵀ = Σ⁻¹.
    coefficients : (K, d) (means − centre) @ Σ⁻¹.
    whitening : W, or None where it is not at hand. Only Mahalanobis distances need it.
    """

    centre: Floats
    whitened_means: Floats
    coefficients: Floats
    whitening: Whitening | None
    shrinkage: Shrinkage
    findings: Findings

    @property
    def n_directions(self) -> int:
        return min(len(self.coefficients) - 1, self.findings.rank)

    def rule(self, priors: Floats) -> LinearRule:
        """Return Bayes' rule, with scores measured from the prior-weighted mean."""
        middle = priors @ self.whitened_means
        means = self.whitened_means - middle
        offsets = log_priors(priors) - 0.5 * np.einsum("kp,kp->k", means, means) - means @ middle
        # A sparse product would copy weights of any other order for each block.
        weights = np.ascontiguousarray((self.coefficients - priors @ self.coefficients).T)
        return LinearRule(weights, offsets)

    def directions(self, priors: Floats) -> Directions:
        """Return the eigenvectors of Σ⁻¹Sb, where Sb weighs the class means by `priors`.

        Each points so that the first class away from the middle is on its negative side. That
        does not depend on the units or the order of the features.
        """
        middle, roots = priors @ self.whitened_means, np.sqrt(priors)[:, None]
        means = self.whitened_means - middle
        # Past _SMALL the vectors come from the Gram matrix, so its rounding costs nothing more.
        gram = means @ means.T if _SMALL < len(means) <= means.shape[1] else None
        if gram is None:
            classes, spreads = _leading_left_vectors(roots * means, self.n_directions)
        else:
            classes, spreads = _leading_eigenvectors(roots * gram * roots.T, self.n_directions)
        mixture = roots * np.divide(classes, spreads, out=np.zeros_like(classes), where=spreads > 0)
        positions = means @ (means.T @ mixture) if gram is None else gram @ mixture
        away = np.abs(positions) > 1e-6 * np.abs(positions).max(axis=0)
        signs = np.where(positions[away.argmax(axis=0), np.arange(len(spreads))] > 0, -1.0, 1.0)
        scalings = (self.coefficients - priors @ self.coefficients).T @ (mixture * signs)
        return Directions(scalings, spreads**2, means @ middle @ mixture * signs, positions * signs)


def solve_linear(
    moments: Moments, options: CovarianceOptions, fourth_moment: FourthMoment | None = None
) -> LinearSolution:
    """Return the linear discriminant of the moments. See `choose_shrinkage` for `fourth_moment`."""
    variances = Variances.of(moments, options)
    basis, narrow = reduced(variances)
    return solve_along(variances, basis, narrow, choose_shrinkage(narrow, fourth_moment, basis))


def solve_along(
    variances: Variances, basis: Floats | None, narrow: Variances, shrinkage: Shrinkage
) -> LinearSolution:
    """Return the discriminant of `narrow`, the variances of rows @ basis, as one of the rows."""
    whitening, findings = whiten(narrow, shrinkage.amount)
    if basis is not None:
        whitening, findings = replace(whitening, basis=basis), findings.in_features_of(variances)
    whitened = whitening.apply(variances.centred_means)
    coefficients = whitening.pull_back(whitened)
    return LinearSolution(variances.centre, whitened, coefficients, whitening, shrinkage, findings)


def reduced_rule(directions: Directions, priors: Floats, rank: int) -> LinearRule:
    """Return Bayes' rule in the space of the first `rank` directions."""
    positions, origin = directions.positions[:, :rank], directions.origin[:rank]
    offsets = log_priors(priors) - 0.5 * (positions**2).sum(axis=1) - positions @ origin
    return LinearRule(directions.scalings[:, :rank] @ positions.T, offsets)


def pair_log_ratios(first: Floats, second: Floats, eigenvalues: Floats) -> Floats:
    """Return log p(u, v | one class) − log p(u) p(v) for the rows u of `first` and v of `second`.

    They are centred projections, so the covariance is I within a class and diag(λ) between them.
    Along each direction, a pair's sum then has the variance 2 + 4λ, and its difference 2.
    """
    apart, together = 1 + eigenvalues, 1 + 2 * eigenvalues
    sums = (first + second) ** 2 @ (eigenvalues / (4 * apart * together))
    differences = (first - second) ** 2 @ (eigenvalues / (4 * apart))
    return sums - differences + np.log(apart / np.sqrt(together)).sum()


def pooled_covariance(moments: Moments, options: CovarianceOptions, shrinkage: float) -> Floats:
    """Return (1 − γ) S + diag(δ) in the units of the data: (d, d), or (d,) if diagonal."""
    variances = reduced(Variances.of(moments, options))[1]
    added = variances.added(variances.within, shrinkage)
    if options.diagonal:
        return (1 - shrinkage) * variances.within + added
    return add_to_diagonal(
        variances.moments.scatter() * ((1 - shrinkage) / variances.divisor), added
    )


def _leading_left_vectors(matrix: Floats, count: int) -> tuple[Floats, Floats]:
    """Return the leading left singular vectors and values, with 0 for values lost in rounding."""
    if min(matrix.shape) <= _SMALL:
        vectors, values, _ = np.linalg.svd(matrix, full_matrices=False)
        return vectors[:, :count], values[:count] * (values[:count] > 1e-11 * values[0])
    vectors, values = _leading_eigenvectors(matrix.T @ matrix, count)
    return matrix @ vectors / np.where(values > 0, values, 1), values


def _leading_eigenvectors(gram: Floats, count: int) -> tuple[Floats, Floats]:
    """Return the leading eigenvectors and the roots of their eigenvalues, or 0 for rounding."""
    squares, vectors = np.linalg.eigh(gram)
    squares, vectors = squares[::-1][:count], np.ascontiguousarray(vectors[:, ::-1][:, :count])
    return vectors, np.sqrt(squares * (squares > len(gram) * EPSILON * squares.max(initial=0)))
