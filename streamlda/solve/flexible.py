"""What all the rows add to a model of a sample: penalised least squares on its residuals.

LDA is least squares on class indicators Y. With a pilot model's probabilities P among the features,
the same statistics give Xᵀ(Y − P), which is the gradient of the pilot's log loss on every row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from streamlda.solve.decisions import log_priors
from streamlda.solve.linear import LinearRule, LinearSolution
from streamlda.stats.moments import Floats, Indices, Moments

# No one feature may cut a class's odds to less than this share of what the pilot gave.
_LEAST_RATIO = 0.15
# Rows have drifted if the pilot's squared errors exceed those that it expects by this share, and
# by this many standard errors.
_DRIFT_SHARE, _DRIFT_ERRORS = 0.25, 6


@dataclass(frozen=True)
class FlexibleSolution(LinearSolution):
    """Fisher's directions in the basis, with a rule of its own.

    Attributes
    ----------
    weights, offsets : (x − centre) @ weights + offsets + log(priors) is the log posterior.
    """

    weights: Floats
    offsets: Floats

    def rule(self, priors: Floats) -> LinearRule:
        return LinearRule(self.weights, self.offsets + log_priors(priors))


def correction(
    moments: Moments,
    expected: Indices,
    rates: Floats,
    declined: Floats,
    numbers: Indices,
    levels: Sequence[Indices],
) -> tuple[Floats, Floats]:
    """Return the weights (d, K) and offsets (K,) to add to the pilot's scores of centred rows.

    Parameters
    ----------
    expected : (K,) the features that hold the pilot's probability of each class.
    rates : (K,) a class's typical probability where it is in doubt. A change of δ in that
        probability is one of log(1 + δ / rate) in its score.
    declined : (d, K) Xᵀ(Y − P) of the pilot's own sample, which its penalties chose to leave.
    numbers, levels : the plain features to correct, and the indicators of each variable.
    """
    n_rows, total = int(moments.rows.sum()), moments.weights.sum()
    shares, (centre, means) = moments.weights / total, moments.centred_means()
    between = means * np.sqrt(shares)[:, None]
    covariance = moments.scatter() / total + between.T @ between
    with_labels = means.T * shares
    with_residuals = with_labels - covariance[:, expected]
    # The residuals of rows that the pilot saw are too small, so its own doubt is a floor.
    noise = np.maximum(*_squared_errors(moments, expected)).clip(1e-12) / n_rows

    variances, effects = np.diag(covariance), np.zeros(len(centre))
    groups = [group[variances[group] > 1e-14] for group in (numbers, *levels)]
    # Trees were grown to fit the sample's noise, so that must not count as evidence again. The
    # rows here may not include the sample, so take off only as much of it as they show.
    at = np.concatenate(groups)
    scaled = declined[at] / variances[at, None] / noise
    if (size := np.vdot(scaled, declined[at]) / total) > 0:
        with_residuals -= (
            np.clip(np.vdot(scaled, with_residuals[at]) / size, 0, 1) * declined / total
        )
    for group in groups:
        effects[group] = effect_variance(with_residuals[group], variances[group], noise)
    used = np.flatnonzero(effects)
    changes = np.zeros_like(with_residuals)
    if len(used):
        system = covariance[np.ix_(used, used)]
        system[np.diag_indices(len(used))] += 1 / effects[used] + 1e-9
        factor = cho_factor(system, overwrite_a=True, check_finite=False)
        changes[used] = cho_solve(factor, with_residuals[used], check_finite=False) / rates

    weights = _as_log_ratio(changes)
    weights[numbers] = changes[numbers]
    return weights, _as_log_ratio((shares - centre[expected]) / rates) + centre @ (
        weights - changes
    )


def _squared_errors(moments: Moments, expected: Indices) -> tuple[Floats, Floats]:
    """Return the variance of each class's residuals Y − P, and what the pilot expects it to be."""
    shares, (centre, gaps) = moments.weights / moments.weights.sum(), moments.centred_means()
    mean, variance = centre[expected], moments.total_variances()[expected]
    with_label = shares * gaps[np.arange(len(shares)), expected]
    return shares * (1 - shares) - 2 * with_label + variance, mean * (1 - mean) - variance


def has_drifted(moments: Moments, expected: Indices) -> bool:
    """Whether the pilot is wrong on these rows far more than on rows like its sample."""
    observed, foreseen = (float(errors.sum()) for errors in _squared_errors(moments, expected))
    # A row's squared error is at most 2, so its variance is at most twice its mean.
    chance = np.sqrt(2 * max(observed, 0) / moments.rows.sum())
    return bool(observed - foreseen > max(_DRIFT_SHARE * foreseen, _DRIFT_ERRORS * chance))


def effect_variance(with_residuals: Floats, variances: Floats, noise: Floats) -> float:
    """Return the variance of a group's true coefficients, in units of the noise: 1 / its ridge.

    Each feature's squared z-score has mean 1 + that variance × its own. The estimate gives up two
    standard errors, so it is zero for a group whose residuals could be chance.
    """
    squares = (with_residuals**2 / noise).mean(axis=1) / variances
    excess = (squares - 1).sum() - 2 * np.sqrt(2 * len(squares))
    return float(excess / variances.sum()) if excess > 0 else 0.0


def _as_log_ratio(changes: Floats) -> Floats:
    return np.log(np.maximum(1 + changes, _LEAST_RATIO))
