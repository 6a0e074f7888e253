"""Leave-one-out for LDA and QDA in closed form.

Without a row of weight w in class k, at r from its mean, the class's scatter loses w f r rᵀ and
the row is f r from the new mean, where f = nₖ / (nₖ − w). Each covariance becomes
(Σ − a r rᵀ) / s, whose inverse and determinant follow from Sherman and Morrison's formula. The
priors, the encoding and whatever regularisation added to the scatter are held fixed.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from streamlda.analysis.cross_validation.scoring import Scores, SingleScorer, training_rows
from streamlda.analysis.evaluation import require_model
from streamlda.engine.execution import Execution
from streamlda.engine.passes import Batches, EachBatch, require_labels, run, use_of
from streamlda.errors import InputError
from streamlda.features.blocks import Block
from streamlda.features.encoder import class_targets
from streamlda.models.answers.predictors import LinearPredictor, QuadraticPredictor
from streamlda.models.framework.discriminant import Discriminant
from streamlda.rows.batch import Batch
from streamlda.solve.covariance_options import CovarianceOptions
from streamlda.solve.decisions import log_priors, posteriors
from streamlda.solve.quadratic import unexplained_by
from streamlda.solve.variances import Variances
from streamlda.sources.read import as_source
from streamlda.stats.moments import Floats, Indices

if TYPE_CHECKING:
    from streamlda.models.lda import LDACore
    from streamlda.models.qda import QDACore

# A row that leaves less than this share of the variance along some direction was all of it.
_SINGULAR = 1e-8
_INSTEAD = "Use a number of folds."
_OTHER_ROWS = (
    "Leave-one-out needs exactly the rows, labels and weights that the model was fitted on."
)


class _Removal(NamedTuple):
    """Each row's f, and the a and s of each covariance: (n, K) for QDA and (n, 1) for LDA."""

    stretch: Floats
    pull: Floats
    shrink: Floats


@dataclass(frozen=True, eq=False)
class LeftOut(SingleScorer):
    """A model that scores each of its own training rows as if it had not seen that row.

    Attributes
    ----------
    factors : (K,) the class weights.
    pooling : (K,) each class's share of the pooled covariance, or None for LDA.
    diagonals : (K, d) the regularised variances of a diagonal model, or None.
    shared : (d,) the features whose covariance QDA's classes share, or None.
    remainder : with `shared` and full covariances, the map of `unexplained_by`.
    """

    variances: Variances
    factors: Floats
    shrinkage: float
    pooling: Floats | None
    diagonals: Floats | None
    shared: NDArray[np.bool_] | None
    remainder: Floats | None

    @classmethod
    def of(cls, setting: int, model: Discriminant) -> "LeftOut":
        require_closed_form(model)
        predictor, (statistics, factors) = model.predictor(), model.weighted_statistics()
        # Only variances are read from here on, so workers need not be sent the products.
        moments = statistics.moments.as_products("diagonal")
        variances, diagonals = Variances.of(moments, CovarianceOptions(ddof=model.ddof)), None
        if model.keeps() == "diagonal":
            diagonals = np.broadcast_to(
                cast("LDACore | QDACore", model).covariance_, moments.means.shape
            )
        elif predictor.linear is not None and predictor.linear.solution.whitening is None:
            raise InputError(f'folds="loo" needs a covariance that this model lacks. {_INSTEAD}')
        elif not (model.shrinkage_ or model.regularisation()["ridge"]) and (
            variances.n_rows - len(factors) <= model.rank_
        ):
            raise InputError(
                f"With {variances.n_rows:,} rows for {model.rank_:,} independent features, leaving "
                "out any row makes the covariance singular. Use shrinkage, or a number of folds."
            )
        shared = predictor.solution.shared if isinstance(predictor, QuadraticPredictor) else None
        remainder = None
        if shared is not None and diagonals is None:
            remainder = unexplained_by(statistics.moments.scatter(), shared)
        covariances = model.shrinkage_, predictor.pooling, diagonals, shared, remainder
        return cls([setting], predictor, variances, factors, *covariances)

    @property
    def width(self) -> int:
        return 4 * max(self.predictor.width, len(self.variances.centre))

    def __call__(self, block: Block, truth: Indices, weights: Floats, in_full: bool) -> Scores:
        scores, lost = self.scores(block, truth.clip(0), weights)
        return self.compared(scores, truth, int(lost.sum()))

    def scores(self, block: Block, truth: Indices, weights: Floats) -> tuple[Floats, NDArray]:
        """Return log posteriors up to a row constant, and the rows that take their class along."""
        rows, weights = block.centred(self.variances.centre), weights * self.factors[truth]
        lost = self.variances.moments.rows[truth] == 1
        removal = self._removal(truth, weights, lost)
        if self.diagonals is not None:
            deviances, singular = self._diagonal(rows, truth, removal, weights)
        elif self.remainder is not None:
            deviances, singular = self._quadratic_in_numbers(rows, truth, removal)
        elif self.pooling is not None:
            deviances, singular = self._quadratic(rows, truth, removal)
        else:
            deviances, singular = self._linear(rows, truth, removal), np.zeros_like(lost)
        lost |= singular
        scores = log_priors(self.predictor.priors) - 0.5 * deviances
        scores[lost, truth[lost]] = -np.inf
        return scores, lost

    def _removal(self, truth: Indices, weights: Floats, alone: NDArray) -> _Removal:
        totals, ddof = self.variances.moments.weights[truth], self.variances.options.ddof
        stretch = np.divide(totals, totals - weights, out=np.zeros(len(truth)), where=~alone)
        # What one unit of scatter adds to each covariance.
        unit = np.full((len(truth), 1), 1 / self.variances.divisor)
        if self.pooling is not None:
            unit, own = unit * self.pooling, 1 - self.pooling[truth]
            own = np.divide(own, totals - ddof, out=np.zeros_like(own), where=totals > ddof)
            unit[np.arange(len(truth)), truth] += own * ~alone
        pull = unit * ((1 - self.shrinkage) * weights * stretch)[:, None]
        shrink = 1 - unit * (weights - ddof * alone)[:, None]
        return _Removal(stretch, pull, shrink.clip(_SINGULAR))

    def _linear(self, rows: Floats, truth: Indices, removal: _Removal) -> Floats:
        assert isinstance(self.predictor, LinearPredictor)
        whitening, means = self.predictor.solution.whitening, self.predictor.solution.whitened_means
        assert whitening is not None
        rows = whitening.apply(rows)
        residuals = rows - means[truth]

        def gaps_along(vectors: Floats, at: Any = slice(None)) -> Floats:
            """Return (row − each class's mean without it) · vector."""
            products = np.einsum("np,np->n", rows[at], vectors)[:, None] - vectors @ means.T
            own = np.einsum("np,np->n", residuals[at], vectors) * removal.stretch[at]
            products[np.arange(len(vectors)), truth[at]] = own
            return products

        along, lengths = gaps_along(residuals), np.einsum("np,np->n", residuals, residuals)
        gaps = rows @ (-2 * means.T) + np.einsum("kp,kp->k", means, means)
        gaps += np.einsum("np,np->n", rows, rows)[:, None]
        gaps[np.arange(len(rows)), truth] = lengths * removal.stretch**2
        left = 1 - removal.pull * lengths[:, None]
        distances = gaps + removal.pull * along**2 / left.clip(_SINGULAR)
        if len(at := np.flatnonzero(left < _SINGULAR)):
            # Only this row varies along Σ⁻¹r. A refit would project that direction out, in
            # standardised units, or give it 1/n of its total variance if class means differ there.
            away = whitening.apply(whitening.pull_back(residuals[at]) * self.variances.within)
            shares = self.variances.moments.weights / self.variances.moments.weights.sum()
            middle = (along[at] @ shares)[:, None]
            steps = middle / np.einsum("np,np->n", away, residuals[at])[:, None]
            between = ((along[at] - middle) ** 2 @ shares)[:, None]
            leaks = between > _SINGULAR * middle**2
            floored = self.variances.n_rows * along[at] ** 2 / np.where(leaks, between, 1)
            distances[at] = gaps[at] + np.where(leaks, floored, -2 * steps * gaps_along(away, at))
        return distances * removal.shrink

    def _quadratic(self, rows: Floats, truth: Indices, removal: _Removal) -> tuple[Floats, NDArray]:
        assert isinstance(self.predictor, QuadraticPredictor)
        solution, own = self.predictor.solution, (np.arange(len(rows)), truth)
        gaps = solution.distances(rows)
        lengths, along = np.zeros_like(gaps), np.zeros_like(gaps)
        if solution.pooling.any():
            # Distances from the row, its class mean and its mirror image give both inner products.
            present, index = np.unique(truth, return_inverse=True)
            means = self.variances.centred_means[present]
            middle = solution.distances(means)[index]
            mirrored = solution.distances(2 * means[index] - rows)
            lengths = (gaps + mirrored) / 2 - middle
            along = lengths + (gaps - mirrored) / 4
        lengths[own], along[own] = gaps[own], gaps[own] * removal.stretch
        gaps[own] *= removal.stretch**2
        left = (1 - removal.pull * lengths).clip(_SINGULAR)
        volumes = np.log(left) - solution.findings.rank * np.log(removal.shrink)
        distances = (gaps + removal.pull * along**2 / left) * removal.shrink
        return distances + volumes + solution.log_determinants, left[own] == _SINGULAR

    def _quadratic_in_numbers(
        self, rows: Floats, truth: Indices, removal: _Removal
    ) -> tuple[Floats, NDArray]:
        """The row leaves its class's mean and own covariance. What classes share is held fixed."""
        assert isinstance(self.predictor, QuadraticPredictor)
        assert self.shared is not None and self.remainder is not None
        solution, own = self.predictor.solution, (np.arange(len(rows)), truth)
        unexplained = self.variances.centred_means[truth]
        unexplained[:, ~self.shared] += (rows - unexplained) @ self.remainder
        distances, lengths = solution.distances(rows), solution.distances(unexplained)[own]
        left, shrink = (1 - removal.pull[own] * lengths).clip(_SINGULAR), removal.shrink[own]
        n_numbers = np.count_nonzero(self.variances.varying & ~self.shared)
        distances[own] += lengths * (shrink / left - 1)
        distances[own] *= removal.stretch**2
        distances[own] += np.log(left) - min(n_numbers, solution.findings.rank) * np.log(shrink)
        return distances + solution.log_determinants, left == _SINGULAR

    def _diagonal(
        self, rows: Floats, truth: Indices, removal: _Removal, weights: Floats
    ) -> tuple[Floats, NDArray]:
        assert self.diagonals is not None
        variances, varying = self.variances, self.variances.varying
        rows, means = rows[:, varying], variances.centred_means[:, varying]
        residuals = rows - means[truth]
        squares = residuals**2
        # A feature that varies in this row alone would be constant in a refit.
        share = (weights * removal.stretch)[:, None] * squares / variances.divisor
        counts = share <= (1 - _SINGULAR) * variances.within[varying]
        shape = len(rows), len(means)
        pull, shrink = (np.broadcast_to(each, shape) for each in (removal.pull, removal.shrink))
        deviances, singular = np.empty(shape), np.zeros(len(rows), bool)
        is_own = True if self.shared is None else ~self.shared[varying]
        for k, diagonal in enumerate(self.diagonals[:, varying]):
            own = truth == k
            gaps = np.where(own[:, None], residuals * removal.stretch[:, None], rows - means[k])
            left = (1 - is_own * pull[:, [k]] * squares / diagonal).clip(_SINGULAR)
            singular |= own & (counts & (left == _SINGULAR)).any(axis=1)
            left *= diagonal / np.where(is_own, shrink[:, [k]], 1)
            deviances[:, k] = (gaps**2 / left + np.log(left)).sum(axis=1, where=counts)
        return deviances, singular


def require_closed_form(model: Discriminant) -> None:
    require_model(model, "Leave-one-out")
    if not model.leaves_one_out:
        raise InputError(f'folds="loo" is for LDA and QDA, not {model.name}. {_INSTEAD}')
    if model.linear is not None and model.linear.reduced_rank is not None:
        raise InputError(f'folds="loo" has no closed form with reduced_rank. {_INSTEAD}')
    if model.calibrate:
        raise InputError(f'folds="loo" has no closed form with calibrate. {_INSTEAD}')


def leave_one_out_proba(
    model: Discriminant, X: Any, y: Any = None, sample_weight: Any = None
) -> Floats:
    """Give each training row's posteriors from the model of all the other rows.

    Parameters
    ----------
    model : LDA or QDA
        A fitted model.
    X, y, sample_weight
        What it was fitted on. Rows that the fit skipped give no row here.

    Returns
    -------
    ndarray of shape (n, K)
        A column for each class.

    Examples
    --------
    >>> import streamlda as sl
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> int((sl.leave_one_out_proba(sl.LDA().fit(X, y), X, y).argmax(axis=1) != y).sum())
    3
    """
    scorer, source = LeftOut.of(0, model), as_source(X, y, sample_weight)
    require_labels(source)
    each = EachBatch(partial(_posteriors, scorer), len(scorer.classes), use=use_of(scorer.encoding))
    parts = run(source, each, Execution(model.n_jobs)).result
    found, totals = [proba for proba, _ in parts], sum(weights for _, weights in parts)
    if not np.allclose(totals, model.stats_.counts, rtol=1e-9, atol=0):
        raise InputError(_OTHER_ROWS)
    return np.concatenate(found)


def _posteriors(scorer: LeftOut, batch: Batch, batches: Batches) -> tuple[Floats, NDArray]:
    batch = training_rows(batch, scorer.encoding.features)
    proba = np.empty((len(batch), len(scorer.classes)))
    if not len(batch):
        return proba, proba.sum(axis=0)
    truth, weights = class_targets(batch, scorer.classes)
    if truth.min() < 0:
        raise InputError(_OTHER_ROWS)
    for rows, block in batches.blocks(scorer.encoding, batch, scorer.width):
        proba[rows] = posteriors(scorer.scores(block, truth[rows], weights[rows])[0])
    return proba, np.bincount(truth, weights, len(scorer.classes))
