"""How well a score ranks two classes: ROC, AUC, KS and thresholds from sketches of bounded size."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy

from streamlda.errors import InputError
from streamlda.solve.thresholds import Threshold
from streamlda.stats.moments import Floats, Indices

# Thinning to this many quantiles moves no rank by more than 1 / (2 QUANTILES) of the weight.
QUANTILES = 1 << 16
_ROC_POINTS = 512
# Sums of weights that differ by less than this share of the total are equal.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Run:
    """Distinct sorted scores with their weights, which stand for `rows` rows.

    The weight on either side of any score is off by at most `error`. The extremes are exact.
    """

    scores: Floats
    weights: Floats
    rows: int
    error: float = 0.0

    @classmethod
    def of(cls, scores: Floats, weights: Floats | None, rows: int, error: float = 0.0) -> "Run":
        """Return the run of sorted scores."""
        starts = _starts(scores)
        if weights is None:
            return cls(scores[starts], np.diff(starts, append=len(scores)) * 1.0, rows, error)
        if len(starts) == len(scores):
            return cls(scores, weights, rows, error)
        return cls(scores[starts], np.add.reduceat(weights, starts), rows, error)

    @classmethod
    def joined(cls, runs: "list[Run] | tuple[Run, ...]") -> "Run":
        scores = np.concatenate([run.scores for run in runs])
        weights = np.concatenate([run.weights for run in runs])
        rows, error = sum(run.rows for run in runs), sum(run.error for run in runs)
        return cls.of(*in_order(scores, weights), rows, error)

    def thinned(self, quantiles: int) -> "Run":
        """Keep evenly spaced quantiles. They go by rank, so the scale of the scores is nothing."""
        if len(self.scores) <= quantiles:
            return self
        below = np.cumsum(self.weights)
        step = below[-1] / (quantiles - 2)
        steps = np.diff(np.rint(below / step), prepend=0)
        is_kept = steps > 0
        is_kept[[0, -1]] = True
        kept = np.flatnonzero(is_kept)
        return Run(self.scores[kept], steps[kept] * step, self.rows, self.error + step / 2)

    def negated(self) -> "Run":
        return Run(-self.scores[::-1], self.weights[::-1], self.rows, self.error)


def in_order(scores: Floats, weights: Floats | None) -> tuple[Floats, Floats | None]:
    if weights is None:
        return np.sort(scores), None
    order = np.argsort(scores, kind="stable")
    return scores[order], weights[order]


def weight_from(scores: Floats, weights: Floats | None, cuts: Floats) -> Floats:
    """Return the weight of the sorted scores at or above each of a few rising cuts."""
    starts = np.searchsorted(scores, cuts)
    if weights is None:
        return len(scores) - starts.astype(float)
    return np.cumsum([part.sum() for part in np.split(weights, starts)[:0:-1]])[::-1]


def _starts(scores: Floats) -> Indices:
    """Return where each distinct value starts among sorted scores."""
    return np.flatnonzero(np.append(True, scores[1:] != scores[:-1])[: len(scores)])


@dataclass(frozen=True)
class Sketch:
    """One class's scores. Only runs of like size join, so a row is thinned log n times at most."""

    runs: tuple[Run, ...] = ()
    quantiles: int = QUANTILES

    @classmethod
    def of(cls, scores: Floats, weights: Floats | None, quantiles: int = QUANTILES) -> "Sketch":
        return cls.of_sorted(*in_order(scores, weights), quantiles)

    @classmethod
    def of_sorted(
        cls, scores: Floats, weights: Floats | None, quantiles: int = QUANTILES
    ) -> "Sketch":
        rows, error = len(scores), 0.0
        if weights is None and np.count_nonzero(scores[1:] != scores[:-1]) >= quantiles:
            # As `thinned`, but with equal weights each quantile's place is known.
            step = rows / (quantiles - 2)
            places = (np.arange(0.5, quantiles - 2) * step).astype(np.intp)
            scores, error = scores[np.r_[0, places, rows - 1]], step / 2
            weights = np.pad(np.full(len(places), step), 1)
        run = Run.of(scores, weights, rows, error).thinned(quantiles)
        return cls((run,) if rows else (), quantiles)

    def __add__(self, other: "Sketch") -> "Sketch":
        runs, quantiles = list(self.runs), min(self.quantiles, other.quantiles)
        for run in other.runs:
            runs.append(run)
            while len(runs) > 1 and runs[-2].rows < 2 * runs[-1].rows:
                runs[-2:] = [Run.joined(runs[-2:]).thinned(quantiles)]
        return Sketch(tuple(runs), quantiles)


@dataclass(frozen=True)
class Roc:
    """Points of the ROC curve from (0, 0) to (1, 1), evenly spaced along it.

    Attributes
    ----------
    false_positive_rate, true_positive_rate : ndarray of shape (m,)
        The coordinates of each point.
    log_odds : ndarray of shape (m,)
        Rows with at least these log odds of the positive class are flagged.
    """

    false_positive_rate: Floats
    true_positive_rate: Floats
    log_odds: Floats

    @property
    def thresholds(self) -> Floats:
        """`log_odds` as probabilities."""
        return scipy.special.expit(self.log_odds)

    def __repr__(self) -> str:
        return f"<Roc of {len(self.log_odds):,} points>"


class Cut(NamedTuple):
    """A threshold, with the weight of the positive and of the negative rows that it flags."""

    threshold: Threshold
    found: float
    false_alarms: float


class _Curve(NamedTuple):
    """Falling cuts, of which the first flags nothing, with the weight that each flags."""

    cuts: Floats
    false: Floats
    true: Floats


@dataclass(frozen=True, eq=False, repr=False)
class Ranking:
    """The log odds of the class `label`, among the other class's rows and among its own."""

    negatives: Run
    positives: Run
    label: Any = None

    @classmethod
    def of(cls, negatives: Sketch, positives: Sketch, label: Any = None) -> "Ranking | None":
        """Return None unless both classes have rows."""
        if not (negatives.runs and positives.runs):
            return None
        return cls(Run.joined(negatives.runs), Run.joined(positives.runs), label)

    def mirrored(self, label: Any) -> "Ranking":
        """Return the ranking with the other class, `label`, as the positive one."""
        return Ranking(self.positives.negated(), self.negatives.negated(), label)

    @property
    def is_exact(self) -> bool:
        return not (self.negatives.error or self.positives.error)

    @cached_property
    def _curve(self) -> _Curve:
        scores = np.append(self.negatives.scores, self.positives.scores)
        order = np.argsort(scores, kind="stable")[::-1]
        scores = scores[order]
        weights = np.append(self.negatives.weights, self.positives.weights)[order]
        own = weights * (order >= len(self.negatives.scores))
        ends = np.append(_starts(scores)[1:], len(scores)) - 1
        false, true = (np.append(0, np.cumsum(side)[ends]) for side in (weights - own, own))
        return _Curve(np.append(np.inf, scores[ends]), false, true)

    def _rates(self) -> tuple[Floats, Floats]:
        _, false, true = self._curve
        return false / false[-1], true / true[-1]

    @cached_property
    def _widest(self) -> int:
        false, true = self._rates()
        return int(np.argmax(np.abs(true - false)))

    @property
    def auc(self) -> float:
        false, true = self._rates()
        return float(np.diff(false) @ (true[1:] + true[:-1]) / 2)

    @property
    def ks(self) -> float:
        false, true = self._rates()
        return float(abs(true[self._widest] - false[self._widest]))

    @property
    def ks_cut(self) -> Cut:
        return self._cut(self._widest)

    @property
    def ks_threshold(self) -> Threshold:
        """The probability of the last row that the widest gap flags, if rounding allows."""
        below, above = self._gap(self._widest)
        close = Threshold.between(max(below, above - 1e-10), above, self.label)
        return close if close.is_probability and np.isfinite(above) else self.ks_cut.threshold

    @property
    def roc(self) -> Roc:
        false, true = self._rates()
        marks = np.searchsorted(false + true, np.linspace(0, 2, _ROC_POINTS))
        # The point before each mark is the other end of any long step that ties make.
        shown = np.unique(np.concatenate([marks, (marks - 1).clip(0), [self._widest]]))
        return Roc(false[shown], true[shown], self._curve.cuts[shown])

    def at_recall(self, recall: float) -> Cut:
        """Return the highest cut that finds at least this share of the positives."""
        true = self._assured.true
        return self._cut(max(int(np.searchsorted(true, (recall - _ROUNDING) * true[-1])), 1))

    def at_false_positive_rate(self, rate: float) -> Cut:
        """Return the cut that finds the most while flagging at most this share of the negatives."""
        false = self._assured.false
        return self._best(false <= (rate + _ROUNDING) * false[-1])

    def at_precision(self, precision: float) -> Cut:
        """Return the cut that finds the most while at least this share of its flags are right."""
        _, false, true = self._assured
        reached = np.divide(true, true + false, out=np.zeros(len(true)), where=true > 0)
        if not (is_enough := reached >= precision - _ROUNDING).any():
            raise InputError(
                f"No threshold reaches a precision of {precision:g} on these rows. "
                f"The best is {reached.max():.4g}."
            )
        return self._best(is_enough)

    @cached_property
    def _assured(self) -> _Curve:
        """The most false alarms and the fewest finds that each cut can give."""
        (cuts, false, true), negatives, positives = self._curve, self.negatives, self.positives
        if self.is_exact:
            return self._curve
        most = np.where(
            cuts > negatives.scores[-1], 0, (false + negatives.error).clip(0, false[-1])
        )
        fewest = np.where(cuts <= positives.scores[0], true[-1], (true - positives.error).clip(0))
        most[0] = fewest[0] = 0
        return _Curve(cuts, most, fewest)

    def _best(self, is_allowed: np.ndarray) -> Cut:
        allowed = np.flatnonzero(is_allowed)
        return self._cut(int(allowed[self._assured.true[allowed].argmax()]))

    def _gap(self, at: int) -> tuple[float, float]:
        """Return the highest score that a cut leaves out, and the lowest that it flags."""
        cuts = self._curve.cuts
        return float(cuts[at + 1]) if at + 1 < len(cuts) else -np.inf, float(cuts[at])

    def _cut(self, at: int) -> Cut:
        threshold = Threshold.between(*self._gap(at), self.label)
        return Cut(threshold, float(self._curve.true[at]), float(self._curve.false[at]))
