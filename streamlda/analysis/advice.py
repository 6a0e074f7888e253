"""Advice that statistics, or an evaluation, have earned. Each check is far cheaper than a fit."""

import difflib
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy.linalg import cho_solve

from streamlda.analysis.outcomes import Reliability
from streamlda.analysis.scatter import variances_of
from streamlda.analysis.significance import box_m
from streamlda.engine.class_stats import ClassStats
from streamlda.errors import InputError, listing, quoted
from streamlda.models.answers.predictors import LinearPredictor
from streamlda.models.framework.diagnostics import feature_names, leak_names
from streamlda.models.framework.discriminant import Discriminant
from streamlda.solve.quadratic import ILL_CONDITIONED
from streamlda.solve.thresholds import Threshold
from streamlda.solve.variances import Variances
from streamlda.solve.whitening import Whitening
from streamlda.stats.moments import Floats, Indices, Moments

# The largest class over the smallest.
_IMBALANCED = 10
# A feature whose between-class variance is this many times its within-class one.
_TOO_GOOD = 1000
# What a row says of its class, in nats. Two means 0.6 deviations apart give about this much, as
# do two variances in the ratio 2.5.
_TELLING = 0.05
# Fewer rows give no idea of a variance.
_ENOUGH_ROWS = 10
# A class of this many rows at most may be a misspelling, unless there are many such classes.
_STRAY_ROWS, _MOST_STRAYS = 2, 20
# A model must remove this share of the errors of guessing to count as better.
_BETTER = 0.05
# A calibration error that matters, and an AUC that shows that the scores hold something.
_MISCALIBRATED, _RANKS = 0.05, 0.6
# Under this AUC, no priors or threshold would help.
_SOME_SIGNAL = 0.55


class Quality(NamedTuple):
    """The measures of an `Evaluation` that its advice depends on."""

    n_rows: int
    accuracy: float
    baseline: float
    log_loss: float
    baseline_log_loss: float
    calibration: Reliability
    support: NDArray
    recall: Floats
    unseen: dict[Any, float]
    threshold: Threshold | None
    auc: float | None


def advice(stats: ClassStats, model: Discriminant | None, imbalance: bool = True) -> list[str]:
    """Return what deserves attention in statistics of two classes or more, and in their model."""
    variances = variances_of(stats.moments)
    return [
        *_leaks(stats, variances, model),
        *_stray_labels(stats),
        *(_imbalance(stats, model) if imbalance else ()),
        *_equal_means(stats, variances, model),
        *(() if model is None else _instability(stats, model)),
    ]


def has_cheap_box_m(moments: Moments) -> bool:
    work = moments.n_classes * (moments.n_features**3 + 1e6)
    return moments.keeps == "per_class" and work <= 1e9


def _leaks(stats: ClassStats, variances: Variances, model: Discriminant | None) -> Iterator[str]:
    suspects = [] if model is None else list(model.leaking_features_)
    if model is None or model.mapping is None:
        is_exact = np.isin(stats.layout.names, suspects)
        suspects = leak_names(stats.statistics, np.flatnonzero(is_exact)) if suspects else []
        if variances.n_rows - variances.moments.n_classes >= _ENOUGH_ROWS:
            is_near = variances.total > _TOO_GOOD * variances.within
            suspects += feature_names(stats.layout, np.flatnonzero(is_near & ~is_exact))
    if suspects:
        yield (
            f"Likely leak of the label: {listing(dict.fromkeys(suspects))} can separate classes "
            "while hardly varying inside one. If that is unknown when predicting, leave it out "
            "with --exclude."
        )


def _stray_labels(stats: ClassStats) -> Iterator[str]:
    sizes = zip(stats.classes.tolist(), stats.moments.rows.tolist(), strict=True)
    rows = {label: count for label, count in sizes if isinstance(label, str)}
    strays = [label for label, count in rows.items() if count <= _STRAY_ROWS]
    if not 0 < len(strays) <= _MOST_STRAYS:
        return
    common = {label.casefold(): label for label, count in rows.items() if count > 2 * _STRAY_ROWS}
    found = []
    for label in strays:
        # Codes such as E501 and E502 are alike by design.
        digits = re.findall(r"\d", label)
        alike = (text for text in common if re.findall(r"\d", text) == digits)
        if near := difflib.get_close_matches(label.casefold()[:200], list(alike), 1, 0.75):
            size = "1 row" if rows[label] == 1 else f"{rows[label]:.0f} rows"
            found.append(f"{quoted(label)} ({size}) nearly spells {quoted(common[near[0]])}")
    if found:
        yield (
            f"A class may be a misspelling: {'; '.join(found)}. Correct such labels, or leave "
            "their rows out with --where."
        )


def _imbalance(stats: ClassStats, model: Discriminant | None) -> Iterator[str]:
    counts = stats.counts
    chosen = () if model is None else (model.priors, model.class_weight, model.costs)
    is_default = all(value is None or str(value) == "proportions" for value in chosen)
    if is_default and counts.max() >= _IMBALANCED * counts.min():
        largest, smallest = stats.classes[[counts.argmax(), counts.argmin()]]
        yield (
            f"The classes are imbalanced: {quoted(largest)} is {counts.max() / counts.min():,.0f} "
            f"times as common as {quoted(smallest)}, so rare classes may seldom be predicted. If "
            'they matter as much, fit with --priors uniform (priors="uniform" in Python).'
        )


def _equal_means(
    stats: ClassStats, variances: Variances, model: Discriminant | None
) -> Iterator[str]:
    """Compare what the means and the spreads say of the class, each less what chance gives."""
    moments = stats.moments
    if model is not None and (model.mapping is not None or model.linear is None):
        return
    large = moments.rows >= _ENOUGH_ROWS
    if large.sum() < 2:
        return
    inside = variances.within > 0
    means = variances.centred_means[:, inside] / np.sqrt(variances.within[inside])
    size = inside.sum()
    if model is not None and (predictor := _linear_in_every_feature(model)):
        means, size = predictor.solution.whitened_means, model.rank_
    by_chance = size * (1 / moments.rows[large]).mean() * (1 - 1 / large.sum())
    # Classes count evenly, or a rare one that stands well apart would seem to coincide.
    from_means = 0.5 * (means[large].var(axis=0).sum() - by_chance)
    if from_means > _TELLING or variances.separating.any():
        return
    # The variance of a flag or a level follows from its mean.
    numbers = np.array([feature.role == "value" for feature in stats.layout.features])
    numbers &= (moments.squares[large] > 0).all(axis=0)
    rows = moments.rows[large]
    freedom = rows - 1
    by_class = (
        moments.squares[large][:, numbers] * (rows / freedom / moments.weights[large])[:, None]
    )
    bartlett = freedom @ np.log((freedom @ by_class / freedom.sum()) / by_class)
    tests = [(bartlett.sum(), (len(rows) - 1) * numbers.sum())] if numbers.any() else []
    if has_cheap_box_m(moments):
        # With too few rows for Box's M, the variances alone decide.
        with suppress(InputError):
            tests.append(((box := box_m(stats)).chi2, box.df))
    enough = max(_TELLING, 4 * from_means) * 2 * len(rows) / (1 / rows).mean()
    if any(chi2 > scipy.special.chdtri(df, 1e-6) and chi2 - df > enough for chi2, df in tests):
        yield (
            "The class means nearly coincide but the covariances differ, which a linear model "
            "cannot use. Fit QDA (--model qda)."
        )


def _instability(stats: ClassStats, model: Discriminant) -> Iterator[str]:
    unstable, cure = model.predictor().unstable_classes, "Fit with --shrinkage auto."
    if len(unstable):
        yield (
            f"A direction is unstable: class {listing(unstable)} "
            f"hardly varies along it, so a small change in a row can swing its prediction. {cure}"
        )
    if (predictor := _linear_in_every_feature(model)) is None:
        return
    whitening = predictor.solution.whitening
    is_plain = not any(model.regularisation()[n] for n in ("shrinkage", "ridge", "covariance"))
    if is_plain and stats.n_rows - len(stats.classes) < 2 * model.rank_:
        yield (
            f"The directions are unstable: {stats.n_rows:,} rows are too few to estimate the "
            f"covariance of {model.rank_:,} independent features. {cure}"
        )
    # A leak has next to no variance inside a class either, and has had its own advice.
    elif not model.leaking_features_ and len(culprits := _nearly_dependent(whitening)):
        yield (
            f"A direction is unstable: {listing(feature_names(stats.layout, culprits))} are "
            "nearly dependent, so their coefficients are large and cancel, and rounding a "
            "value can swing a prediction. Leave one out, or fit with --shrinkage auto."
        )


def _linear_in_every_feature(model: Discriminant) -> LinearPredictor | None:
    return model.predictor().linear if model.mapping is None and model.selection is None else None


def _nearly_dependent(whitening: Whitening | None) -> Indices:
    """Return the features of a direction with next to no variance, by inverse iteration."""
    if whitening is None or whitening.factor is None or whitening.basis is not None:
        return np.empty(0, np.intp)
    vector = np.random.default_rng(0).normal(size=len(whitening.factor))
    for _ in range(4):
        vector /= np.linalg.norm(vector)
        vector = cho_solve((whitening.factor, True), vector, check_finite=False)
    if np.linalg.norm(vector) < ILL_CONDITIONED:
        return np.empty(0, np.intp)
    return np.flatnonzero(np.abs(vector) > 0.1 * np.abs(vector).max())


def quality_advice(quality: Quality, model: Discriminant) -> tuple[str, ...]:
    """Return what deserves attention in a model's results on some rows."""
    return *_unseen(quality), *_weakness(quality, model), *_probabilities(quality, model)


def neglects_rare(quality: Quality, model: Discriminant) -> bool:
    """Whether the model does no better than guessing, and its priors explain that."""
    if not _is_weak(quality, model) or (quality.auc is not None and quality.auc < _SOME_SIGNAL):
        return False
    return bool(model.priors_[quality.support.argmax()] > 1.5 * model.priors_[_worst(quality)])


def _is_weak(quality: Quality, model: Discriminant) -> bool:
    # With costs or a threshold, the user has chosen to give up accuracy.
    if model.costs is not None or quality.threshold is not None:
        return False
    gain = quality.accuracy - quality.baseline
    return bool(np.count_nonzero(quality.support) > 1 and gain <= _BETTER * (1 - quality.baseline))


def _worst(quality: Quality) -> int:
    present = np.flatnonzero(quality.support)
    return int(present[quality.recall[present].argmin()])


def _beats_chance(quality: Quality) -> bool:
    recalls = quality.recall[quality.support > 0]
    chance = 1 / len(recalls)
    return bool(recalls.mean() - chance > _BETTER * (1 - chance))


def _unseen(quality: Quality) -> Iterator[str]:
    if quality.unseen:
        yield (
            f"The model never saw the labels {listing(quality.unseen)}, so their rows count as "
            "errors."
        )


def _weakness(quality: Quality, model: Discriminant) -> Iterator[str]:
    if not _is_weak(quality, model):
        return
    accuracy, baseline, classes = quality.accuracy, quality.baseline, model.classes_
    finding = (
        f"An accuracy of {accuracy:.3f} is {'barely' if accuracy > baseline else 'no'} better than "
        f"the baseline of always answering {quoted(classes[quality.support.argmax()])} "
        f"({baseline:.3f})"
    )
    flexible = "" if model.mapping is not None else "--model flexible (FlexibleLDA in Python)"
    if neglects_rare(quality, model):
        worst = _worst(quality)
        yield (
            f"{finding}, and the recall of {quoted(classes[worst])} is "
            f"{quality.recall[worst]:.3f}. To find the rarer classes, fit with --priors uniform "
            f'(priors="uniform" in Python){", or choose a --threshold" * (len(classes) == 2)}.'
            + f" To learn curves and interactions, try {flexible}."
            * bool(flexible)
        )
    elif not _beats_chance(quality):
        yield f"{finding}. Try other columns{', or ' * bool(flexible)}{flexible}."


def _probabilities(quality: Quality, model: Discriminant) -> Iterator[str]:
    counts, error = model.stats_.counts, quality.calibration.error
    # Priors of the user's own move the probabilities on purpose.
    is_natural = np.allclose(model.priors_, counts / counts.sum(), rtol=0.1, atol=0)
    if error is None or np.count_nonzero(quality.support) < 2 or not is_natural:
        return
    has_signal = _beats_chance(quality) if quality.auc is None else quality.auc > _RANKS
    if model.predictor().calibration or not has_signal:
        return
    if quality.log_loss > quality.baseline_log_loss:
        finding = (
            f"the log loss of {quality.log_loss:.3g} is worse than a constant's "
            f"({quality.baseline_log_loss:.3g}), though the scores tell the classes apart"
        )
    elif error > max(_MISCALIBRATED, 3 * quality.calibration.chance_error(quality.n_rows)):
        finding = f"they differ from what happened by {error:.3f} on average"
    else:
        return
    also = ", or with --model flexible, which also learns curves" * (model.mapping is None)
    yield (
        f"The probabilities are not to be trusted: {finding}. Fit with --calibrate "
        f"(calibrate=True in Python){also}."
    )
