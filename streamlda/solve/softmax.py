"""Penalised softmax regression on a sample, in the space whitened by its Gram matrix.

Scores are held class by class, (K, n), as NumPy is slow along short rows.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy import sparse

from streamlda.stats.moments import Floats, Indices

# Whitening makes the first steps nearly Newton's, so few are needed.
STEPS, TOLERANCE = 20, 1e-5
# Where the search for the two penalties starts, and how many steps it may take from there.
_RIDGE, _SMOOTHING, _FURTHEST = 2.0, 100.0, 4
# 1 / the variance of a blend's parts about their usual values.
_PULL = 24.0

Penalty = Callable[[float, float], Floats]


class Rows(Protocol):
    """A matrix X, known by its products."""

    def times(self, matrix: Floats) -> Floats: ...

    def transposed_times(self, values: Floats) -> Floats: ...

    def gram(self, weights: Floats) -> Floats: ...


def softmax(scores: Floats) -> Floats:
    powers = np.exp(scores - scores.max(axis=0))
    return powers / powers.sum(axis=0)


def log_loss(scores: Floats, labels: Indices, weights: Floats) -> tuple[float, Floats]:
    """Return −Σ w log p(label), and its gradient in the scores."""
    own = labels * len(labels) + np.arange(len(labels))
    gradient = np.subtract(scores, scores.max(axis=0), order="C")
    chosen = gradient.take(own)
    totals = np.exp(gradient, out=gradient).sum(axis=0)
    gradient *= weights / totals
    gradient.reshape(-1)[own] -= weights
    return float(weights @ (np.log(totals) - chosen)), gradient


def minimise(
    objective: Callable[[Floats], tuple[float, Floats]],
    start: Floats,
    steps: int,
    tolerance: float,
    lowest: Floats | None = None,
) -> Floats:
    """Return where L-BFGS ends. The objective gives its value and gradient."""
    from scipy import optimize

    bounds = None if lowest is None else optimize.Bounds(lowest, np.inf)
    options = {"maxiter": steps, "ftol": tolerance}
    return optimize.minimize(
        objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    ).x


def whitening_factor(rows: Rows, weights: Floats, penalty: Floats, start: Floats) -> Floats:
    """Return the Cholesky factor of the Hessian at `start`, averaged over the classes."""
    proba = softmax(rows.times(start).T)
    curvature = (proba * (1 - proba)).sum(axis=0) / (len(proba) - 1)
    hessian = rows.gram(weights * curvature + 1e-9) + penalty
    return scipy.linalg.cholesky(hessian.T, lower=True, overwrite_a=True, check_finite=False)


def fit_softmax(
    rows: Rows,
    labels: Indices,
    weights: Floats,
    penalty: sparse.csr_array,
    start: Floats,
    factor: Floats,
) -> Floats:
    """Return the (d, K) matrix W that minimises the log loss of X W, plus tr(Wᵀ penalty W) / 2."""

    def solved(values: Floats, trans: str) -> Floats:
        values = values.reshape(start.shape)
        return scipy.linalg.solve_triangular(
            factor, values, lower=True, trans=trans, check_finite=False
        )

    def objective(step: Floats) -> tuple[float, Floats]:
        matrix = start + solved(step, "T")
        loss, gradient = log_loss(rows.times(matrix).T, labels, weights)
        pull = penalty @ matrix
        whitened = solved(rows.transposed_times(gradient.T) + pull, "N")
        return loss + float(np.vdot(matrix, pull)) / 2, whitened.ravel()

    return start + solved(minimise(objective, np.zeros(start.size), STEPS, TOLERANCE), "T")


def tuned_softmax(
    rows: Rows,
    labels: Indices,
    weights: Floats,
    penalty: Penalty,
    folds: Sequence[NDArray[np.bool_]],
) -> tuple[Floats, Floats]:
    """Return W at the best `penalty(ridge, smoothing)`, and scores (K, n) from fits without them.

    Each of the `folds` marks rows to hold out. The scores of rows in none of them are zero.
    """
    n_classes = int(labels.max()) + 1
    best = np.array([_RIDGE, _SMOOTHING])
    fits = [np.zeros((len(penalty(*best)), n_classes))] * max(len(folds), 1)
    held = np.any(folds, axis=0)

    def attempt(strengths: Floats) -> tuple[float, list[Floats], Floats]:
        matrix, scores = penalty(*strengths), np.zeros((n_classes, len(labels)))
        factor = whitening_factor(rows, weights, matrix, np.mean(fits, axis=0))
        banded = sparse.csr_array(matrix)
        found = [
            fit_softmax(rows, labels, weights * ~fold, banded, start, factor)
            for fold, start in zip(folds, fits, strict=True)
        ]
        for fold, fit in zip(folds, found, strict=True):
            scores[:, fold] = rows.times(fit)[fold].T
        return log_loss(scores, labels, weights * held)[0], found, scores

    scores = np.zeros((n_classes, len(labels)))
    if folds:
        least, fits, scores = attempt(best)
        for factors in (np.array([1.0, 8.0]), np.array([4.0, 1.0])):
            for step in (1 / factors, factors):
                before = best
                for _ in range(_FURTHEST):
                    trial = attempt(best * step)
                    # A simpler model wins a near tie, which the held rows cannot settle.
                    if trial[0] > least - (0.5 if step.min() < 1 else 0.01):
                        break
                    (least, fits, scores), best = trial, best * step
                if best is not before:
                    break
    fit, matrix = np.mean(fits, axis=0), penalty(*best)
    for _ in range(1 if folds else 3):
        factor = whitening_factor(rows, weights, matrix, fit)
        fit = fit_softmax(rows, labels, weights, sparse.csr_array(matrix), fit, factor)
    return fit, scores


def blend(scores: Floats, labels: Indices, weights: Floats, base: Floats, usual: Floats) -> Floats:
    """Return the a ≥ 0 for which base + Σ aⱼ (scoresⱼ − base) has the least log loss.

    `scores` is (models, K, n). A weak pull toward `usual` decides where few rows cannot.
    """
    gains = scores - base[:, None]

    def objective(shares: Floats) -> tuple[float, Floats]:
        loss, gradient = log_loss(np.tensordot(shares, gains, 1) + base[:, None], labels, weights)
        away = shares - usual
        pull = _PULL * away
        return loss + float(pull @ away) / 2, np.tensordot(gains, gradient, 2) + pull

    return minimise(objective, usual, 50, 1e-10, np.zeros(len(usual)))
