"""`cross_validate`: score a grid of settings on held-out folds, in two passes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from streamlda.analysis.cross_validation.folds import Folds, collect_folds
from streamlda.analysis.cross_validation.grids import (
    Fit,
    Refitting,
    default_grid,
    needs_rows,
    settings_of,
)
from streamlda.analysis.cross_validation.leave_one_out import LeftOut, require_closed_form
from streamlda.analysis.cross_validation.scoring import Hits, Scorer, Scoring, scorer_of
from streamlda.analysis.evaluation import require_model
from streamlda.analysis.outcomes import accuracies
from streamlda.engine.class_stats import ClassStats
from streamlda.engine.collect import collect
from streamlda.engine.execution import Execution
from streamlda.engine.first_passes import after_first_passes
from streamlda.engine.passes import require_labels
from streamlda.errors import InputError, printable, warn
from streamlda.features.options import as_features
from streamlda.models.framework.discriminant import Discriminant
from streamlda.output.tables import Result, Section, whole_if_possible
from streamlda.solve.covariance_options import bad_option, check_choice, is_count, is_number
from streamlda.solve.thresholds import require_two_classes
from streamlda.sources.read import as_source
from streamlda.sources.source import Source
from streamlda.stats.moments import DETAIL, Floats

SCORINGS = ("accuracy", "balanced_accuracy", "log_loss", "auc")
MOST_FOLDS = 10_000
_SHOWN = 30


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation(Result):
    """The held-out quality of each setting, and the best one fitted on all the rows.

    Attributes
    ----------
    accuracy, errors : float
        Of the best setting over all rows: the share right, and the weighted count wrong.
    fold_accuracy : ndarray of shape (folds,)
        Its accuracy in each fold.
    scoring : str
        What chose it.
    parameters : list of str
        The names in the grid.
    table : list of dict
        For each setting its parameters, "accuracy", "accuracy_std" over the folds,
        "balanced_accuracy", and "log_loss" or "auc" if that is the scoring. They are NaN for a
        setting that could not be fitted.
    best_index : int
        The first of the settings with the best score.
    best_params : dict
        Its parameters.
    best_model : estimator
        That setting, fitted on all the rows.
    folds : Folds or None
        Says which fold each row was in. None for leave-one-out.
    """

    accuracy: float
    errors: float
    fold_accuracy: Floats
    scoring: str
    parameters: list[str]
    table: list[dict[str, Any]]
    best_index: int
    best_params: dict[str, Any]
    folds: Folds | None
    best_model: Discriminant = field(repr=False)

    def sections(self, limit: int | None = _SHOWN) -> list[Section]:
        facts = {
            "folds": "leave one out" if self.folds is None else self.folds.count,
            "accuracy": self.accuracy,
            "errors": self.errors,
            "chosen by": self.scoring.replace("_", " ") if len(self.table) > 1 else None,
            **{f"best {name}": _setting_text(value) for name, value in self.best_params.items()},
        }
        columns = {
            name: [_setting_text(row[name]) for row in self.table] for name in self.parameters
        }
        for name in list(self.table[0])[len(columns) :]:
            columns[name.replace("_", " ")] = [row[name] for row in self.table]
        columns["best"] = ["*" * (at == self.best_index) for at in range(len(self.table))]
        is_cut = limit is not None and len(self.table) > limit
        order = _ranked([row[self.scoring] for row in self.table], self.scoring) if is_cut else None
        return [
            Section.of_facts("Cross-validation", facts),
            Section.of("Settings", columns, limit, order, "The best come first." * is_cut),
        ]


def cross_validate(
    model: Discriminant,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    folds: int | str = 5,
    grid: Any = None,
    groups: Any = None,
    seed: int = 0,
    scoring: str = "accuracy",
    n_jobs: int | None = None,
    memory: int | str | None = None,
    progress: bool = False,
    client: Any = None,
) -> CrossValidation:
    """Score every setting of a grid on held-out folds, and fit the best on all the rows.

    One pass accumulates each fold and a second scores every setting. A model that cannot be
    solved from statistics, such as `KernelLDA`, is instead fitted to each fold's training rows.

    Parameters
    ----------
    model : estimator
        Gives the parameters that the grid leaves alone. It is not changed.
    X, y, sample_weight
        Any input that `fit` takes and that can be read twice.
    folds : int or "loo"
        A number, or "loo" for exact leave-one-out with `LDA` or `QDA`.
    grid : dict, list of dict or "default", optional
        A list of values for each parameter.
    groups : array-like or str, optional
        A value for each row, or a column's name. A group's rows stay in one fold. A source takes
        its groups from `read(..., group=...)`.
    seed : int
        Changes the folds.
    scoring : {"accuracy", "balanced_accuracy", "log_loss", "auc"}
        Chooses the best setting. "auc" is for two classes.
    n_jobs, memory, progress, client
        As in `accumulate`. `n_jobs` defaults to the model's.

    Returns
    -------
    CrossValidation
        The score of each setting, and the best one fitted on all the rows.

    Examples
    --------
    >>> from streamlda import LDA
    >>> X = [[1.0], [2.0], [3.0], [7.0], [8.0], [9.0]]
    >>> cross_validate(LDA(), X, list("aaabbb"), folds=3).accuracy
    1.0
    """
    require_model(model, "cross_validate")
    is_loo, is_default = _is_word(folds, "loo"), _is_word(grid, "default")
    _check_options(folds, seed, scoring)
    execution = Execution(
        model.n_jobs if n_jobs is None else n_jobs, memory, progress, None, client
    )
    settings = settings_of(default_grid(model) if is_default else grid, model)
    models = _checked_models(model, settings, is_loo)
    source = as_source(X, y, sample_weight, groups)
    require_labels(source)
    if not source.rereadable:
        raise InputError(f"Cross-validation reads {source.name} twice, so save it to a file first.")
    by_rows = needs_rows(models, source)
    keeps = "diagonal" if by_rows else max((each.keeps() for each in models), key=DETAIL.index)
    features = after_first_passes(as_features(models[0].features), source, execution)
    if is_loo:
        parts, total = None, collect(source, keeps, features, execution)
    else:
        parts = collect_folds(source, keeps, features, int(folds), seed, execution)
        total = parts.total
        for message in [] if by_rows else parts.warnings:
            warn(message)
        if parts.folds.count < int(folds):
            warn(f"The groups, or rows, fill only {parts.folds.count:,} of the {folds:,} folds.")
    if scoring == "auc":
        require_two_classes(total.classes, "Scoring by AUC")
    if is_default:
        settings = settings_of(default_grid(model, total.n_features), model)
        models = _checked_models(model, settings, is_loo)

    refitting = Refitting(models, source, execution)
    fit_all = _fit(source if by_rows else total, execution)
    if parts is None:
        scorers = [refitting.scorers(fit_all, LeftOut.of)]
    else:
        sides: Iterator[Source | ClassStats] = parts.training(execution)
        if by_rows:
            sides = (parts.folds.split(source, fold)[0] for fold in range(parts.folds.count))
        scorers = [refitting.scorers(_fit(side, execution), _scorer) for side in sides]
    _report_failures(refitting.failures, settings, is_loo)
    chosen = None if parts is None else parts.folds
    second = Scoring(scorers, chosen, len(models), total.classes, features, scoring)
    hits = second.run(source, execution)
    return _result(hits, refitting, settings, scoring, chosen, fit_all)


def _is_word(value: Any, word: str) -> bool:
    return isinstance(value, str) and value == word


def _check_options(folds: Any, seed: Any, scoring: Any) -> None:
    if not (_is_word(folds, "loo") or (is_count(folds) and 2 <= folds <= MOST_FOLDS)):
        raise bad_option("folds", folds, f'a whole number from 2 to {MOST_FOLDS:,}, or "loo"')
    if not (isinstance(seed, Integral) and is_number(seed, 0, 2**32)):
        raise bad_option("seed", seed, "a whole number from 0 to 2**32")
    check_choice("scoring", scoring, SCORINGS)


def _checked_models(
    model: Discriminant, settings: list[dict[str, Any]], is_loo: bool
) -> list[Discriminant]:
    """Return a model for each setting, refusing bad parameters before any row is read."""
    models = [model.unfitted(**setting) for setting in settings]
    for each in models:
        each._check()
        if is_loo:
            require_closed_form(each)
    if len({each.linear and each.linear.n_components for each in models}) > 1:
        warn(
            "n_components changes transform and not predict, so its values all score the same. "
            "To classify in fewer dimensions, put reduced_rank in the grid."
        )
    return models


def _fit(rows: Source | ClassStats, execution: Execution) -> Fit:
    if isinstance(rows, ClassStats):
        return lambda model: model.fit_stats(rows)
    return partial(_fit_rows, rows, execution)


def _fit_rows(source: Source, execution: Execution, model: Discriminant) -> Discriminant:
    own, model.n_jobs = model.n_jobs, execution.n_jobs
    with execution.enclosing():
        model.fit(
            source, memory=execution.memory, progress=execution.progress, client=execution.client
        )
    model.n_jobs = own
    return model


def _scorer(setting: int, model: Discriminant) -> Scorer:
    return scorer_of(setting, model.predictor())


def _report_failures(
    failures: dict[int, InputError], settings: list[dict[str, Any]], is_loo: bool
) -> None:
    if not failures:
        return
    first, error = min(failures.items())
    where = "" if is_loo else " to the training rows of a fold"
    if len(failures) == len(settings):
        raise type(error)(f"The model cannot be fitted{where}. {error}")
    warn(
        f"{len(failures):,} of the {len(settings):,} settings cannot be fitted{where}, and score "
        f"NaN. The first is {printable(settings[first], 200)}: {error}"
    )


def _ranked(scores: Any, scoring: str) -> np.ndarray:
    """Return the settings from best to worst, NaN last. Rounding breaks no tie."""
    return np.argsort(np.round(scores, 12) * (1 if scoring == "log_loss" else -1), kind="stable")


def _setting_text(value: Any) -> Any:
    return value if is_number(value) else str(value)


def _result(
    hits: Hits,
    refitting: Refitting,
    settings: list[dict[str, Any]],
    scoring: str,
    folds: Folds | None,
    fit: Fit,
) -> CrossValidation:
    weight, right = hits.by_fold.sum(), hits.right_by_fold.sum(axis=1)
    accuracy, balanced = accuracies(hits.right_by_class, hits.by_class)
    by_fold = hits.right_by_fold / hits.by_fold
    scores = {
        "accuracy": accuracy,
        "accuracy_std": None if folds is None else by_fold.std(axis=1),
        "balanced_accuracy": balanced,
        "log_loss": hits.loss / weight if scoring == "log_loss" else None,
        "auc": hits.aucs() if scoring == "auc" else None,
    }
    failed = np.isin(np.arange(len(settings)), list(refitting.failures))
    known = {k: np.where(failed, np.nan, v).tolist() for k, v in scores.items() if v is not None}
    names = list(dict.fromkeys(name for setting in settings for name in setting))
    table = [
        {name: getattr(model, name) for name in names} | {k: v[at] for k, v in known.items()}
        for at, model in enumerate(refitting.models)
    ]
    best = int(_ranked(known[scoring], scoring)[0])
    if hits.lost[best]:
        warn(
            f"Counted as errors: {hits.lost[best]:,.0f} of the rows, without which too little "
            "was left of their class to model it."
        )
    return CrossValidation(
        accuracy=known["accuracy"][best],
        errors=whole_if_possible(np.array([max(weight - right[best], 0)])).item(),
        fold_accuracy=by_fold[best],
        scoring=scoring,
        parameters=names,
        table=table,
        best_index=best,
        best_params=settings[best],
        folds=folds,
        best_model=fit(refitting.models[best]),
    )
