"""Calibration on rows that a model did not see, or on so many that it cannot overfit them."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from streamlda.engine.execution import Execution, single_blas_thread
from streamlda.engine.passes import use_of
from streamlda.engine.sampling import balanced_sample
from streamlda.errors import InputError, MemoryLimitError, StreamLDAWarning
from streamlda.features.encoder import class_targets, counted_rows
from streamlda.models.answers.predictors import Predictor
from streamlda.models.framework.repeats import are_counts, patterns_of, written_out
from streamlda.rows.batch import Batch
from streamlda.solve.calibration import RULED_OUT, Calibration, fit_calibration
from streamlda.sources.source import MappedSource, Source
from streamlda.stats.labels import locate
from streamlda.stats.moments import Floats, Indices
from streamlda.stats.statistics import Statistics

# This share of the rows is held out, and then another, until enough have been or the splits end.
HELD_SHARE, MOST_SPLITS, ENOUGH_ROWS = 0.2, 8, 5000
SAMPLE_ROWS = 50_000
# Keeps the splits independent of a user's own, whose seeds are small.
_FIRST_SEED = 15_485
# No row is held out if each class has this many for each number in a mean and a covariance.
ROWS_PER_PARAMETER = 20


class _Scored(NamedTuple):
    scores: Floats
    labels: Indices
    weights: Floats
    has_groups: bool


def held_out_calibration(
    fit: Callable[[Source], Predictor], source: Source, whole: Statistics, execution: Execution
) -> Calibration:
    """Return the calibration of the models that `fit` makes, for a source with these statistics."""
    moments, width = whole.moments, whole.layout.n_features
    shares = moments.weights / moments.weights.sum()

    def scored(train: Source, held: Source, seed: int) -> _Scored | None:
        with warnings.catch_warnings():
            # The fit of all the rows gives the same warnings.
            warnings.simplefilter("ignore", StreamLDAWarning)
            predictor = fit(train)
            known = locate(predictor.classes, whole.classes)
            use, score = use_of(predictor.encoding), partial(_scored, predictor, known, shares)
            rows = MappedSource(held.prepared(use), score, "scores", use, len(shares))
            sample = balanced_sample(rows, SAMPLE_ROWS, use, execution, seed)
        if sample is None:
            return None
        labels, weights = class_targets(sample.rows, predictor.classes)
        seen, has_groups = labels >= 0, sample.groups is not None
        return _Scored(sample.rows.X[seen], known[labels[seen]], weights[seen], has_groups)

    # One outlier can make a refitted model unlike the whole one, so use the whole where it is safe.
    is_ample = moments.rows.min() >= ROWS_PER_PARAMETER * width * (width + 3) / 2
    may_be_counts = moments.rows.sum() < min(moments.weights.sum(), SAMPLE_ROWS)
    own = scored(source, source, _FIRST_SEED) if is_ample or may_be_counts else None
    if own is not None and not own.has_groups:
        if are_counts(patterns_of(own.scores.T.round(9), len(own.labels)), own.labels, own.weights):
            rows, weights = written_out(own.weights, SAMPLE_ROWS)
            return _fitted(own.scores[rows], own.labels[rows], weights, shares)
        if is_ample:
            return _fitted(own.scores, own.labels, own.weights, shares)

    found: list[tuple[Floats, Indices, Floats]] = []
    problem = "no row was held out"
    for seed in range(_FIRST_SEED, _FIRST_SEED + MOST_SPLITS):
        try:
            part = scored(*source.split(HELD_SHARE, seed), seed)
        except MemoryLimitError:
            raise
        except InputError as error:
            problem = str(error)
            continue
        if part is not None:
            found.append(part[:3])
        if sum(len(labels) for _, labels, _ in found) >= ENOUGH_ROWS:
            break
    if not any(len(labels) for _, labels, _ in found):
        raise InputError(
            f"calibrate=True fits the model again with a fifth of the rows held out, but there are "
            f"too few rows or groups for that: {problem}"
        )
    scores, labels, weights = map(np.concatenate, zip(*found, strict=True))
    return _fitted(scores, labels, weights, shares)


def _fitted(scores: Floats, labels: Indices, weights: Floats, shares: Floats) -> Calibration:
    # Its products are small, and NumPy's and SciPy's threads would wait for each other.
    with single_blas_thread():
        return fit_calibration(scores, labels, weights, shares)


def _scored(predictor: Predictor, known: Indices, shares: Floats, batch: Batch) -> Batch:
    """Return the rows with their raw scores, under priors of `shares`, in place of their own X."""
    batch = counted_rows(batch, predictor.encoding.features)
    scores = np.empty((len(batch), len(shares)))
    for rows, block in predictor.encoding.blocks(batch, predictor.width):
        own = predictor.raw_scores(block) + np.log(shares[known] / predictor.priors)
        scores[rows] = own.min(axis=1, keepdims=True) - RULED_OUT
        scores[rows, known] = own
    return replace(batch, X=scores, columns=None)
