"""`evaluate`: how well a fitted model classifies labelled rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy import sparse

from streamlda.analysis.advice import Quality, neglects_rare, quality_advice
from streamlda.analysis.outcomes import (
    WORST_LOSS,
    OutcomeCounter,
    Outcomes,
    Reliability,
    accuracies,
    probability_table,
    ratio,
    recall_table,
)
from streamlda.analysis.roc import Ranking, Roc
from streamlda.engine.class_stats import ClassStats
from streamlda.engine.execution import Execution
from streamlda.engine.passes import require_labels, run, use_of
from streamlda.errors import InputError, listing, printable, quoted
from streamlda.models.framework.discriminant import Discriminant
from streamlda.output.tables import (
    ROWS,
    Result,
    Section,
    Verbatim,
    cell_text,
    label_texts,
    plain,
    whole_if_possible,
)
from streamlda.rows.batch import ReadLog, Skip
from streamlda.solve.covariance_options import bad_option, is_number
from streamlda.solve.thresholds import (
    Threshold,
    ThresholdRule,
    as_threshold,
    names_class,
    positive_index,
    rarer_index,
    require_two_classes,
)
from streamlda.sources.read import as_source
from streamlda.sources.source import Source
from streamlda.stats.moments import Floats

# The most classes for which the whole confusion matrix is printed, and put into JSON.
_PRINTED, _SERIALISED = 12, 1000


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation(Result):
    """The quality of a model on some rows. Counts and rates honour the rows' weights.

    Attributes
    ----------
    classes : ndarray of shape (K,)
        The model's classes, which order every array here.
    n_rows : int
        The rows scored.
    skipped : dict of str to int
        The rows passed over, by reason.
    accuracy, baseline : float
        The share predicted right, and what always answering the commonest class would get.
    balanced_accuracy : float
        The mean recall of the labels that occur.
    log_loss, baseline_log_loss : float
        The mean of −log P(true class), at most 36.04 a row as in scikit-learn, and what giving
        every row the classes' shares would get.
    calibration : Reliability
        Predicted probabilities against what happened.
    calibration_error : float or None
        The mean gap between those two.
    support, precision, recall : ndarray of shape (K,)
        By class. A rate with nothing to divide by is 0.
    unseen : dict
        The count of each label that the model does not know. Those rows are errors.
    unseen_levels : dict of str to float
        By column, the share of the rows with a level that the model never saw.
    positive : object or None
        Of two classes, the one that printing and `threshold_for` describe: the one named, or else
        the rarer in training.
    threshold : Threshold or None
        The threshold that made the predictions, if one was given.
    auc, ks : float or None
        For two classes that both occur.
    ks_threshold : Threshold or None
        Where the KS gap is widest. Like `roc` and `thresholds`, it is about the class that was
        named, or else the second class.
    roc : Roc or None
        Points of the ROC curve.
    thresholds : Section or None
        The result of flagging the class from each of 14 probabilities up.
    recall_thresholds : Section or None
        The thresholds on `positive` that reach round recalls, each with the option to use.
    advice : tuple of str
        What deserves attention.
    sparse_confusion : scipy.sparse.csr_array
        `confusion`, for very many classes.
    """

    classes: NDArray
    n_rows: int
    skipped: dict[str, int]
    accuracy: float
    baseline: float
    balanced_accuracy: float
    log_loss: float
    baseline_log_loss: float
    calibration: Reliability
    calibration_error: float | None
    support: NDArray
    precision: Floats
    recall: Floats
    unseen: dict[Any, float]
    unseen_levels: dict[str, float]
    positive: Any
    threshold: Threshold | None
    auc: float | None
    ks: float | None
    ks_threshold: Threshold | None
    roc: Roc | None
    thresholds: Section | None
    recall_thresholds: Section | None
    advice: tuple[str, ...]
    sparse_confusion: sparse.csr_array = field(repr=False)
    ranking: Ranking | None = field(repr=False)
    neglects_rare: bool = field(repr=False)

    @cached_property
    def confusion(self) -> NDArray:
        """(K, K) counts, with a row for each true class and a column for each predicted one."""
        return self.sparse_confusion.toarray()

    @property
    def positive_index(self) -> int:
        """The position of `positive` in `classes`."""
        require_two_classes(self.classes, "A positive class")
        return self.classes.tolist().index(self.positive)

    @property
    def finding(self) -> str:
        """One sentence on how much of the positive class is found, or "" for more classes."""
        if len(self.classes) != 2 or not self.support[own := self.positive_index]:
            return ""
        false_alarms, found = (cell_text(self.confusion[k, own].item()) for k in (1 - own, own))
        return (
            f"Finds {_percent(self.recall[own])} of {quoted(self.positive)} ({found} of "
            f"{cell_text(self.support[own].item())}), with {false_alarms} false "
            f"alarm{'s' * (false_alarms != '1')}; always guessing "
            f"{quoted(self.classes[self.support.argmax()])} gets {_percent(self.baseline)} right."
        )

    def threshold_for(
        self,
        *,
        recall: float | None = None,
        precision: float | None = None,
        false_positive_rate: float | None = None,
    ) -> Threshold:
        """Find the threshold on the probability of `positive` that meets one target on these rows.

        Parameters
        ----------
        recall : float, optional
            The least share of the positive rows to flag, with as few false alarms as can be.
        precision : float, optional
            The least share of flags that must be right, while finding as many as can be.
        false_positive_rate : float, optional
            The greatest share of the other class to flag, while finding as many as can be.

        Returns
        -------
        Threshold
            A float that knows its class, for `evaluate(threshold=)`. Its `flag` is the option for
            the command line.

        Examples
        --------
        >>> from streamlda import LDA
        >>> X, y = [[1.0], [2.0], [3.0], [6.0], [4.0], [7.0]], ["ok"] * 4 + ["late"] * 2
        >>> model = LDA().fit(X, y)
        >>> threshold = evaluate(model, X, y).threshold_for(recall=1)
        >>> threshold.flag
        '--threshold late=0.2'
        >>> evaluate(model, X, y, threshold=threshold).confusion.tolist()
        [[2, 0], [1, 3]]
        """
        require_two_classes(self.classes, "A threshold")
        if (ranking := self.ranking) is None:
            absent = listing(self.classes[self.support == 0])
            raise InputError(f"A threshold needs rows of both classes, and none is {absent}.")
        targets = [
            ("recall", recall, ranking.at_recall),
            ("precision", precision, ranking.at_precision),
            ("false_positive_rate", false_positive_rate, ranking.at_false_positive_rate),
        ]
        if len(given := [target for target in targets if target[1] is not None]) != 1:
            raise InputError("Give one of recall, precision and false_positive_rate.")
        name, target, find = given[0]
        if target is None or not is_number(target, 0, 1):
            raise bad_option(name, target, "a share from 0 to 1")
        return find(target).threshold

    def is_held_out_from(self, stats: ClassStats) -> bool:
        """Whether these rows are one side of a split, and as many as `stats` left out."""
        # Equal counts tell the other side of this split from that of another share or seed.
        count = self.n_rows + self.skipped.get(Skip.ZERO_WEIGHT, 0)
        held_out = stats.tally.skipped.get(Skip.HELD_OUT)
        return Skip.USED_FOR_TRAINING in self.skipped and held_out == count

    def sections(self, limit: int | None = ROWS) -> list[Section]:
        names, ranking = label_texts(self.classes), self.ranking
        levels = list(self.unseen_levels.items())[:limit]
        facts = {
            "rows": self.n_rows,
            **{f"skipped: {reason}": count for reason, count in self.skipped.items()},
            "unseen labels": sum(self.unseen.values()) or None,
            **{f"share of unseen levels: {printable(column, 40)}": s for column, s in levels},
            "predicted with": None if self.threshold is None else Verbatim(self.threshold.flag),
            "accuracy": self.accuracy,
            "majority baseline": self.baseline,
            "balanced accuracy": self.balanced_accuracy,
            "log loss": self.log_loss,
            "log loss of a constant": self.baseline_log_loss,
            "calibration error": self.calibration_error,
            "AUC": self.auc,
            "KS": self.ks,
            "KS threshold": None if ranking is None else Verbatim(ranking.ks_cut.threshold.flag),
        }
        rates = {"support": self.support, "precision": self.precision, "recall": self.recall}
        is_cut = limit is not None and len(names) > limit
        order = np.lexsort((-self.support, self.recall, self.support == 0)) if is_cut else None
        note = "The lowest recall comes first." * is_cut
        found = [
            Section.of_facts("Quality", facts, self.finding),
            Section.of("Quality by class", {"class": names} | rates, limit, order, note),
            self._confusion_table(names) if len(names) <= _PRINTED else self.mistakes(limit),
            self.recall_thresholds,
            Section.of_paragraphs("Advice", self.advice),
        ]
        return [section for section in found if section is not None and section.rows]

    def to_json(self) -> dict[str, Any]:
        """Return plain JSON values. Above 1,000 classes, `confusion` is None."""
        is_small = len(self.classes) <= _SERIALISED
        return super().to_json() | {"confusion": plain(self.confusion) if is_small else None}

    def _confusion_table(self, names: list[str]) -> Section:
        rows = zip(names, self.confusion.tolist(), strict=True)
        headings = ("true \\ predicted", *names)
        return Section("confusion", "Confusion", headings, tuple((n, *row) for n, row in rows))

    def mistakes(self, limit: int | None = ROWS) -> Section:
        """Return the pairs of a true and a wrongly predicted class, commonest first."""
        cells, texts = self.sparse_confusion.tocoo(), np.array(label_texts(self.classes), object)
        wrong = cells.row != cells.col
        counts = cells.data[wrong]
        columns = {"true": texts[cells.row[wrong]], "predicted": texts[cells.col[wrong]]}
        order = np.argsort(-counts, kind="stable")
        return Section.of("Commonest mistakes", columns | {"count": counts}, limit, order)


def evaluate(
    model: Discriminant,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    positive: Any = None,
    threshold: float | str | Mapping[Any, float] | None = None,
    n_jobs: int | None = None,
    memory: int | str | None = None,
    progress: bool = False,
    client: Any = None,
) -> Evaluation:
    """Measure a fitted model on labelled rows, in one pass and flat memory.

    Parameters
    ----------
    model : estimator
        A fitted streamlda model.
    X, y, sample_weight
        Any input that `fit` takes. `source.split(share)` holds rows out.
    positive : label, optional
        Of two classes, the one that every two-class figure is about.
    threshold : float, str or dict, optional
        Predict a class from this probability up, whatever the costs. A number is about `positive`,
        or else the second class. `"late=0.1"`, `{"late": 0.1}` and the result of
        `Evaluation.threshold_for` name their own class, which is then the default for `positive`.
    n_jobs, memory, progress, client
        As in `accumulate`. `n_jobs` defaults to the model's.

    Returns
    -------
    Evaluation
        The measures, which print as tables.

    Examples
    --------
    >>> from streamlda import LDA
    >>> model = LDA().fit([[1.0], [2.0], [3.0], [7.0], [8.0], [9.0]], list("aaabbb"))
    >>> evaluate(model, [[0.0], [4.0], [6.0], [9.0]], list("aaab")).confusion.tolist()
    [[2, 1], [0, 1]]
    """
    require_model(model, "evaluate")
    counter, shown = outcome_counter(model, positive, threshold)
    source, jobs = as_source(X, y, sample_weight), model.n_jobs if n_jobs is None else n_jobs
    require_labels(source)
    outcomes, log = run(source, counter, Execution(jobs, memory, progress, None, client))
    return evaluation_of(model, source, counter, outcomes, log, shown)


def outcome_counter(
    model: Discriminant, positive: Any, threshold: float | str | Mapping[Any, float] | None
) -> tuple[OutcomeCounter, int]:
    """Return the reducer of `evaluate`, and the index of the class that its result describes."""
    predictor, rule = model.predictor(), None
    classes = predictor.classes
    shown = positive_index(positive, classes, rarer_index(model.stats_.counts))
    ranked = 1 if positive is None else shown
    if threshold is not None:
        rule = ThresholdRule(as_threshold(threshold, classes, ranked), classes)
        if positive is None and names_class(threshold):
            shown = ranked = rule.index
    return OutcomeCounter(predictor, ranked, rule, use=use_of(predictor.encoding)), shown


def require_model(model: object, caller: str) -> None:
    if not isinstance(model, Discriminant):
        given = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise InputError(f"{caller} takes a streamlda model, such as LDA(), not {given}.")


def _percent(share: float) -> str:
    """Keep a share that is neither none nor all from reading as either."""
    places = next((p for p in range(7) if 0 < round(100 * share, p) < 100), 0)
    return f"{share:.{places}%}"


def evaluation_of(
    model: Discriminant,
    source: Source,
    counter: OutcomeCounter,
    outcomes: Outcomes,
    log: ReadLog,
    positive: int,
) -> Evaluation:
    if not outcomes.rows:
        reasons = ", ".join(f"{why}: {n:,}" for why, n in log.skipped.items())
        cure = " No row or group fell in the holdout. With so few, cross-validate instead."
        raise InputError(
            f"{source.name}: there are no rows to evaluate ({reasons or 'empty'})."
            + cure * (Skip.USED_FOR_TRAINING in log.skipped)
        )
    classes, cells = counter.predictor.classes, outcomes.cells.copy()
    cells.data = whole_if_possible(cells.data)
    total, right, support = cells.sum(), cells.diagonal(), cells.sum(axis=1)[:-1]
    unseen = whole_if_possible(np.array(list(outcomes.unseen.values())))
    accuracy, balanced = accuracies(np.pad(right, (0, len(unseen))), np.append(support, unseen))
    labels, is_binary = classes.tolist(), len(classes) == 2
    counted = shown = Ranking.of(*outcomes.sketches, labels[counter.positive])
    if counted is not None and positive != counter.positive:
        shown = counted.mirrored(labels[positive])
    if is_binary:
        calibration = Reliability.of_sketches(outcomes.sketches, positive != counter.positive)
    else:
        calibration = Reliability.of(outcomes.confidence)
    entropy = scipy.special.entr(support / (support.sum() or 1)).sum()
    quality = Quality(
        n_rows=outcomes.rows,
        accuracy=float(accuracy),
        baseline=float(support.max() / total),
        log_loss=float(outcomes.loss / total),
        baseline_log_loss=float((entropy * support.sum() + WORST_LOSS * unseen.sum()) / total),
        calibration=calibration,
        support=support,
        recall=ratio(right, support),
        unseen=dict(zip(outcomes.unseen, unseen.tolist(), strict=True)),
        threshold=None if counter.rule is None else counter.rule.threshold,
        auc=None if counted is None else counted.auc,
    )
    return Evaluation(
        **quality._asdict(),
        classes=classes,
        skipped={str(why): count for why, count in log.skipped.items()},
        balanced_accuracy=float(balanced),
        calibration_error=calibration.error,
        precision=ratio(right, cells.sum(axis=0)),
        unseen_levels=log.unseen_shares,
        positive=labels[positive] if is_binary else None,
        ks=None if counted is None else counted.ks,
        ks_threshold=None if counted is None else counted.ks_threshold,
        roc=None if counted is None else counted.roc,
        thresholds=probability_table(outcomes, labels[counter.positive]) if is_binary else None,
        recall_thresholds=None if shown is None else recall_table(shown),
        advice=quality_advice(quality, model),
        sparse_confusion=cells[:-1],
        ranking=shown,
        neglects_rare=neglects_rare(quality, model),
    )
