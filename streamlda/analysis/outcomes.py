"""The pass that compares a model's answers with the labels, and the measures of its sums."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy import sparse

from streamlda.analysis.roc import Ranking, Sketch, in_order, weight_from
from streamlda.engine.passes import Batches, Reducer
from streamlda.errors import InputError, listing, quoted
from streamlda.features.encoder import class_targets, weighted_rows
from streamlda.models.answers.predictors import Predictor
from streamlda.output.tables import Section, Verbatim, whole_if_possible
from streamlda.rows.batch import Batch
from streamlda.rows.concatenation import regrouped
from streamlda.solve.thresholds import ThresholdRule
from streamlda.solve.variances import EPSILON
from streamlda.stats.moments import Floats, Indices

THRESHOLDS = np.array([0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
RECALLS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
CALIBRATION_BINS = 10

# scikit-learn's cap on the loss of one row. It also keeps the loss of an unseen label finite.
WORST_LOSS = -np.log(EPSILON)

_MOST_UNSEEN = 100_000
_CUTS = np.append(0, THRESHOLDS)
# exp is slow where it underflows, and a wider gap between two scores changes no loss.
_WIDEST_GAP = 100.0
# Fewer do not repay the loading of a compiled loop.
_MANY_SCORES = 1 << 14
# Sorting this many rows at once is quicker than joining the sketches of their batches.
_RANKED_ROWS = 1 << 20


@dataclass(frozen=True)
class Reliability:
    """Predicted probabilities against what happened, in the tenths of 0 to 1 that have rows.

    With two classes the probability is that of the positive class. With more it is that of each
    row's most probable class.

    Attributes
    ----------
    predicted, observed : ndarray of shape (m,)
        The mean probability in each bin, and the share of its rows that are of that class.
    weights : ndarray of shape (m,)
        The weight of each bin's rows.
    """

    predicted: Floats
    observed: Floats
    weights: Floats

    @classmethod
    def of(cls, sums: Floats) -> "Reliability":
        """Return the means of `calibration_sums`."""
        predicted, observed, weights = sums[:, sums[2] > 0]
        return cls(predicted / weights, observed / weights, weights)

    @classmethod
    def of_sketches(cls, sketches: tuple[Sketch, Sketch], mirrored: bool) -> "Reliability":
        """Return the calibration of the class that the sketches rank, or of the other one."""
        sums = np.zeros((3, CALIBRATION_BINS))
        for is_ranked, sketch in enumerate(sketches):
            for run in sketch.runs:
                probabilities = scipy.special.expit(-run.scores if mirrored else run.scores)
                sums += calibration_sums(probabilities, is_ranked != mirrored, run.weights)
        return cls.of(sums)

    @property
    def error(self) -> float | None:
        """The mean gap between `predicted` and `observed`, if there are rows."""
        gaps = abs(self.predicted - self.observed)
        return float(np.average(gaps, weights=self.weights)) if len(gaps) else None

    def chance_error(self, n_rows: int) -> float:
        """Return about the `error` that true probabilities would show on this many rows."""
        shares = self.weights / self.weights.sum()
        variances = (self.predicted * (1 - self.predicted)).clip(0)
        return float(np.sqrt(shares * variances / n_rows).sum())


def calibration_sums(probabilities: Floats, happened: Any, weights: Floats | None) -> Floats:
    """Return the weighted probabilities, the weighted outcomes and the weights, by bin."""
    bins = (probabilities * np.nextafter(CALIBRATION_BINS, 0)).astype(np.intp)
    weighted = probabilities if weights is None else weights * probabilities
    predicted = np.bincount(bins, weighted, CALIBRATION_BINS)
    bins += bins
    bins += happened
    missed, met = np.bincount(bins, weights, 2 * CALIBRATION_BINS).reshape(-1, 2).T
    return np.array([predicted, met, missed + met])


@dataclass(frozen=True)
class Outcomes:
    """Weighted sums over the rows so far.

    Attributes
    ----------
    cells : sparse (K + 1, K), true by predicted class. The last row is for unseen labels.
    unseen : the weight of each label that the model does not know.
    confidence : for more than two classes, the `calibration_sums` of the most probable one.
    sketches : for two, the log odds of the positive class among the other's rows and its own.
    passed : for two, (3, 1 + T) the weight of those rows and of unseen labels, in all and from
        each of the `THRESHOLDS` up.
    """

    cells: Any
    rows: int = 0
    loss: float = 0.0
    unseen: Counter = field(default_factory=Counter)
    confidence: Any = 0
    sketches: tuple[Sketch, Sketch] = (Sketch(), Sketch())
    passed: Any = 0


class _Scored(NamedTuple):
    """One batch's outcomes, less its ranking.

    For two classes, `sides` has the log odds and any weights of the other class's rows, of the
    positive one's, and of those with unseen labels.
    """

    outcomes: Outcomes
    sides: list[tuple[Floats, Floats | None]]


@dataclass(frozen=True)
class OutcomeCounter(Reducer[Outcomes]):
    """Counts a model's outcomes. Of two classes, `positive` is the index of the one to rank."""

    predictor: Predictor
    positive: int = 1
    rule: ThresholdRule | None = None

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self.predictor.classes) + 1, len(self.predictor.classes)

    def reduce(self, batches: Batches) -> Outcomes:
        total = Outcomes(sparse.csr_array(self._shape))
        counted = (batches.logged(weighted_rows(batch)) for batch in batches)
        scored = (self._of_batch(batch, batches) for batch in counted if len(batch))
        for pile in regrouped(scored, _share_of_pile):
            for outcomes, _ in pile:
                total = self.merge(total, outcomes)
            if pile[0].sides:
                total = _with_ranking(total, pile)
        return total

    def merge(self, first: Outcomes, second: Outcomes) -> Outcomes:
        unseen = first.unseen + second.unseen if second.unseen else first.unseen
        if len(unseen) > _MOST_UNSEEN:
            raise InputError(
                f"Over {_MOST_UNSEEN:,} different labels are unknown to the model "
                f"({listing(unseen, 3)}). Check that the label is the column it was fitted on."
            )
        return Outcomes(
            first.cells + second.cells,
            first.rows + second.rows,
            first.loss + second.loss,
            unseen,
            first.confidence + second.confidence,
            (first.sketches[0] + second.sketches[0], first.sketches[1] + second.sketches[1]),
            first.passed + second.passed,
        )

    def _of_batch(self, batch: Batch, batches: Batches) -> _Scored:
        predictor, count, positive = self.predictor, len(batch), self.positive
        n_classes, chooser = len(predictor.classes), self.rule or predictor
        truth, weights = class_targets(batch, predictor.classes, predictor.encoding.decimals)
        chosen, odds = np.empty(count, np.intp), np.empty(count)
        loss, confidence = 0.0, np.zeros((3, CALIBRATION_BINS))
        for rows, block in batches.blocks(predictor.encoding, batch, predictor.width):
            scores = predictor.scores(block)
            given = None if batch.weights is None else weights[rows]
            chosen[rows] = chooser.choose_from(scores)
            if n_classes == 2:
                np.subtract(scores[:, positive], scores[:, 1 - positive], out=odds[rows])
                losses = binary_log_losses(odds[rows], truth[rows], positive)
            else:
                likeliest = chosen[rows] if predictor.costs is None else scores.argmax(axis=1)
                losses, highest = log_losses(scores, truth[rows])
                confidence += calibration_sums(highest, likeliest == truth[rows], given)
            loss += float(losses.sum() if given is None else given @ losses)
        unseen = _unseen_labels(batch, truth, weights)
        if unseen:
            truth = np.where(truth < 0, n_classes, truth)
        cells = _cross_table(truth, chosen, batch.weights, self._shape)
        if n_classes != 2:
            return _Scored(Outcomes(cells, count, loss, unseen, confidence), [])
        sides = [
            (odds[rows], None if batch.weights is None else weights[rows])
            for rows in (np.flatnonzero(truth == k) for k in (1 - positive, positive, 2))
        ]
        return _Scored(Outcomes(cells, count, loss, unseen), sides)


def _share_of_pile(scored: _Scored) -> float:
    """A short batch counts for more than its rows, as it holds a table of its own."""
    return max(scored.outcomes.rows / _RANKED_ROWS, 1 / 64) if scored.sides else 1


def _with_ranking(total: Outcomes, pile: list[_Scored]) -> Outcomes:
    sketches, passed, cuts = [], [], scipy.special.logit(_CUTS)
    for parts in zip(*(scored.sides for scored in pile), strict=True):
        odds, weights = np.concatenate([own for own, _ in parts]), None
        if any(given is not None for _, given in parts):
            weights = np.concatenate([np.ones(len(own)) if w is None else w for own, w in parts])
        odds, weights = in_order(odds, weights)
        sketches.append(Sketch.of_sorted(odds, weights))
        passed.append(weight_from(odds, weights, cuts))
    joined = total.sketches[0] + sketches[0], total.sketches[1] + sketches[1]
    return replace(total, sketches=joined, passed=total.passed + np.array(passed))


def log_losses(scores: Floats, truth: Indices) -> tuple[Floats, Floats]:
    """Return each row's −log P(true class), where −1 is unseen, and its highest probability.

    The scores are overwritten.
    """
    scores -= scores.max(axis=1, keepdims=True)
    # A flat index is several times quicker than a pair of them.
    order: Literal["C", "F"] = "F" if scores.flags.f_contiguous else "C"
    down, across = (1, len(scores)) if order == "F" else (scores.shape[1], 1)
    losses = scores.ravel(order).take(np.arange(0, down * len(scores), down) + across * truth)
    totals = _exponentials(scores).sum(axis=1)
    np.minimum(np.subtract(np.log(totals), losses, out=losses), WORST_LOSS, out=losses)
    losses[truth < 0] = WORST_LOSS
    return losses, np.reciprocal(totals, out=totals)


def binary_log_losses(log_odds: Floats, truth: Indices, positive: int) -> Floats:
    """Return the losses of `log_losses`, from the log odds of the class at `positive`."""
    losses = _exponentials(log_odds * (1 - 2 * (truth == positive).view(np.int8)))
    np.minimum(np.log1p(losses, out=losses), WORST_LOSS, out=losses)
    np.copyto(losses, WORST_LOSS, where=truth < 0)
    return losses


def _exponentials(gaps: Floats) -> Floats:
    """Return exp of differences between scores, which it may overwrite."""
    if gaps.size < _MANY_SCORES or not gaps.flags.forc:
        return np.exp(gaps.clip(-_WIDEST_GAP, _WIDEST_GAP))
    from streamlda.solve.prediction_loops import exponentiate

    exponentiate(gaps.ravel("K"), _WIDEST_GAP)
    return gaps


def accuracies(right: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the accuracy and the mean recall, from the weight right and in all, (..., labels)."""
    present = weights > 0
    return right.sum(axis=-1) / weights.sum(), (right[..., present] / weights[present]).mean(-1)


def ratio(part: NDArray, whole: NDArray) -> Floats:
    return np.divide(part, whole, out=np.zeros(len(part)), where=whole > 0)


def probability_table(outcomes: Outcomes, label: object) -> Section:
    """Return what flagging the ranked class, `label`, from each of the `THRESHOLDS` gives."""
    totals, called = outcomes.passed[:, :1], outcomes.passed[:, 1:]
    columns = {
        "threshold": THRESHOLDS,
        "flagged": called.sum(axis=0) / totals.sum(),
        "precision": ratio(called[1], called.sum(axis=0)),
        "recall": ratio(called[1], totals[1]),
        "false positive rate": ratio(called[0], totals[0]),
        "accuracy": (called[1] + totals[0] - called[0]) / totals.sum(),
    }
    note = f"A row is flagged when its probability of {quoted(label)} reaches the threshold."
    return Section.of("Thresholds", columns, note=note)


def recall_table(ranking: Ranking) -> Section:
    """Return the cuts that reach each of the `RECALLS`. With ties, one may serve several."""
    cuts = {cut.threshold.flag: cut for cut in map(ranking.at_recall, RECALLS)}
    counts = np.array([(cut.found, cut.false_alarms) for cut in cuts.values()])
    totals = np.array([side.weights.sum() for side in (ranking.positives, ranking.negatives)])
    note = (
        f"Give the option to predict or evaluate, to flag rows as {quoted(ranking.label)}. "
        "It holds under these priors only."
    )
    if not ranking.is_exact:
        error = max(ranking.positives.error, ranking.negatives.error)
        note += f" The counts are within {error + 0.5:,.0f}."
    rows = np.array([ranking.positives.rows, ranking.negatives.rows])
    is_unweighted = np.allclose(totals, rows, rtol=1e-9, atol=0)
    found, false_alarms = whole_if_possible(counts.round() if is_unweighted else counts).T
    columns = {
        "recall": counts[:, 0] / totals[0],
        "found": found,
        "false alarms": false_alarms,
        "precision": ratio(counts[:, 0], counts.sum(axis=1)),
        "flagged": counts.sum(axis=1) / totals.sum(),
        "option": [Verbatim(flag) for flag in cuts],
    }
    return Section.of("Thresholds", columns, note=note)


def _unseen_labels(batch: Batch, truth: Indices, weights: Floats) -> Counter:
    if truth.min() >= 0:
        return Counter()
    assert batch.y is not None
    totals = np.bincount(batch.y.codes, weights * (truth < 0))
    codes = np.flatnonzero(totals)
    return Counter(dict(zip(batch.y.values[codes].tolist(), totals[codes].tolist(), strict=True)))


def _cross_table(
    down: Indices, across: Indices, weights: Floats | None, shape: tuple[int, int]
) -> Any:
    size = shape[0] * shape[1]
    if size > len(down):
        weights = np.ones(len(down)) if weights is None else weights
        return sparse.csr_array((weights, (down, across)), shape)
    cells = np.bincount(down * shape[1] + across, weights, size)
    return sparse.csr_array(cells.reshape(shape), dtype=float)
