"""The map that turns the regularised within-class covariance into the identity."""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from streamlda.errors import InputError
from streamlda.solve.components import principal_axes, projected
from streamlda.solve.singular import Completion, complete, definite_cholesky, sound_cholesky
from streamlda.solve.variances import Variances, add_to_diagonal
from streamlda.stats.moments import Floats, Indices

# With less of a unit variance on the diagonal than this, Woodbury's identity cancels to noise.
LEAST_ADDED = 1e-10


@dataclass(frozen=True)
class Whitening:
    """A linear map W with Wᵀ Σ W = I on the directions in use, held as steps that may be absent.

    A row x becomes z = (x @ basis) * scale, then z − z Hᵀ mixing H, then z L⁻ᵀ.

    Attributes
    ----------
    scale : (p,) standardising multipliers, 0 for a constant feature.
    basis : (d, p) principal axes.
    directions, mixing : H, (q, p), and a (q, q) matrix. With no mixing, H is orthonormal and is
        projected out. With it, H is made of training rows.
    factor : (p, p) the lower Cholesky factor L.
    """

    scale: Floats
    basis: Floats | None = None
    directions: Floats | None = None
    mixing: Floats | None = None
    factor: Floats | None = None

    @property
    def holds_rows(self) -> bool:
        return self.mixing is not None

    def apply(self, rows: Floats) -> Floats:
        """Return rows @ W, whose squared lengths are the Mahalanobis distances of centred rows."""
        rows = (rows if self.basis is None else rows @ self.basis) * self.scale
        rows = self._deflated(rows, self.mixing)
        return rows if self.factor is None else self._solved(rows, "N")

    def pull_back(self, whitened: Floats) -> Floats:
        """Return whitened @ Wᵀ, so that pull_back(apply(x)) = x Σ⁻¹."""
        rows = whitened if self.factor is None else self._solved(whitened, "T")
        rows = self._deflated(rows, None if self.mixing is None else self.mixing.T) * self.scale
        return rows if self.basis is None else rows @ self.basis.T

    def condition_number(self) -> float:
        """Return the ratio of the extreme eigenvalues of the standardised covariance."""
        if self.factor is not None:
            return condition_number(self.factor)
        if self.mixing is None or self.directions is None:
            return 1.0
        return float(
            1 + scipy.linalg.eigvalsh(self.directions @ self.directions.T, check_finite=False)[-1]
        )

    def _deflated(self, rows: Floats, mixing: Floats | None) -> Floats:
        if self.directions is None:
            return rows
        along = rows @ self.directions.T
        return rows - (along if mixing is None else along @ mixing) @ self.directions

    def _solved(self, rows: Floats, trans: str) -> Floats:
        # LAPACK's solver wakes OpenBLAS's threads for any size, and they then spin for 0.1 s.
        solved = scipy.linalg.blas.dtrsm(1, self.factor, rows.T, lower=True, trans_a=trans == "T")
        return solved.T.reshape(rows.shape)


@dataclass(frozen=True)
class Findings:
    """What whitening found out about the features.

    Attributes
    ----------
    rank : the number of independent directions in use.
    dropped : features that are constant, or combinations of earlier ones.
    leaks : features that separate classes, alone or together, and never vary inside one.
    """

    rank: int
    dropped: Indices
    leaks: Indices

    @classmethod
    def of(cls, variances: Variances, completion: Completion | None = None) -> "Findings":
        rank = int(np.count_nonzero(variances.total))
        dropped, leaks = np.flatnonzero(~variances.varying), np.flatnonzero(variances.separating)
        if completion is None:
            return cls(rank, dropped, leaks)
        # With too few rows every feature is a combination of others, which says nothing of it.
        if variances.n_rows > rank:
            dropped = np.union1d(dropped, completion.dependent())
        rank -= len(completion.empty)
        if variances.n_rows - variances.moments.n_classes >= rank:
            leaks = np.union1d(leaks, completion.leaks())
        return cls(rank, dropped, leaks)

    def in_features_of(self, variances: Variances) -> "Findings":
        """Return findings on principal components as findings on the features behind them."""
        return replace(Findings.of(variances), rank=self.rank)


def whiten(variances: Variances, shrinkage: float) -> tuple[Whitening, Findings]:
    """Return the whitening of (1 − γ) S + diag(δ), by the cheapest route that the moments allow."""
    added = variances.added(variances.within, shrinkage)
    scale = variances.scale((1 - shrinkage) * variances.within + added)
    if variances.options.diagonal or shrinkage == 1 or not scale.any():
        return Whitening(scale), Findings.of(variances)
    if variances.moments.kept is None:
        factor, completion = pooled_factor(variances, shrinkage, scale)
        whitening = Whitening(scale, directions=empty_directions(completion), factor=factor)
        return whitening, Findings.of(variances, completion)
    if (added * scale**2)[variances.varying].min() >= LEAST_ADDED:
        return _in_row_space(variances, shrinkage, variances.scale(added)), Findings.of(variances)
    if variances.options.ridge:
        raise InputError(
            f"ridge={variances.options.ridge:g} is too small beside these variances to regularise "
            'more features than rows. Raise it, or use shrinkage="auto".'
        )
    basis = principal_axes(variances, scale) * scale[:, None]
    whitening, findings = whiten(projected(variances, basis, per_class=False), 0.0)
    return replace(whitening, basis=basis), findings.in_features_of(variances)


def pooled_factor(
    variances: Variances, shrinkage: float, scale: Floats
) -> tuple[Floats, Completion | None]:
    """Return the Cholesky factor of the standardised covariance, completed if it is singular."""
    factor = sound_cholesky(regularised(variances, shrinkage, scale))
    if factor is not None:
        return factor, None
    between = variances.between * scale
    completion = complete(regularised(variances, shrinkage, scale), between, variances.n_rows)
    matrix = regularised(variances, shrinkage, scale)
    matrix += (completion.filling.T @ completion.filling).T
    return definite_cholesky(matrix), completion


def regularised(variances: Variances, shrinkage: float, scale: Floats) -> Floats:
    """Return the regularised pooled covariance, standardised, with 1 for each constant feature."""
    matrix = variances.standardised(scale * np.sqrt(1 - shrinkage))
    return add_to_diagonal(
        matrix, variances.added(variances.within, shrinkage) * scale**2 + (scale == 0)
    )


def empty_directions(completion: Completion | None) -> Floats | None:
    return completion.empty if completion is not None and len(completion.empty) else None


def condition_number(factor: Floats) -> float:
    """Return the condition number of L Lᵀ scaled to a unit diagonal."""
    factor = factor / np.linalg.norm(factor, axis=1)[:, None]
    spreads = np.linalg.svd(factor, compute_uv=False)
    return float((spreads[0] / spreads[-1]) ** 2)


def inverse_factor(matrix: Floats) -> Floats:
    """Return L⁻¹ where L Lᵀ = matrix, which must be definite."""
    return scipy.linalg.lapack.dtrtri(definite_cholesky(matrix.copy()), lower=1)[0]


def _in_row_space(variances: Variances, shrinkage: float, scale: Floats) -> Whitening:
    """Whiten I + HᵀH with n × n matrices alone.

    With C Cᵀ = I + H Hᵀ, Andrews' square root W = I − Hᵀ C⁻ᵀ (C + I)⁻¹ H has W Wᵀ = (I + HᵀH)⁻¹.
    """
    rows = variances.standardised_rows(scale * np.sqrt(1 - shrinkage))
    factor = definite_cholesky(add_to_diagonal(rows @ rows.T, 1).T)
    inner = scipy.linalg.lapack.dtrtri(add_to_diagonal(factor.copy(), 1), lower=1)[0]
    mixing = scipy.linalg.solve_triangular(factor, inner, lower=True, trans="T", check_finite=False)
    return Whitening(scale, directions=rows, mixing=mixing)
