"""What each feature has to do with each discriminant, free of units."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlda.analysis.scatter import statistics_of, variances_of, within_times
from streamlda.analysis.significance import Canonical
from streamlda.engine.class_stats import ClassStats
from streamlda.features.bases.basis import Basis
from streamlda.features.bases.column_groups import BlockBasis
from streamlda.features.bases.flexible import FlexibleBasis
from streamlda.models.answers.explanations import Explainer
from streamlda.models.flexible.column_effects import ColumnEffects, column_effects
from streamlda.models.framework.discriminant import Discriminant
from streamlda.models.framework.linear import LinearDiscriminant
from streamlda.output.tables import ROWS, Result, Section, label_texts
from streamlda.solve.variances import reciprocal_root
from streamlda.stats.layout import Feature, Layout
from streamlda.stats.moments import Floats
from streamlda.stats.statistics import Statistics

_SHOWN, _TOP_COLUMNS = 2, 10


@dataclass(frozen=True, repr=False, eq=False)
class Coefficients(Result):
    """Two views of the discriminants.

    Attributes
    ----------
    features : list of str
        The names, which order the rows.
    standardised : ndarray of shape (d, m)
        The weights of features scaled to unit variance within a class, for scores that have unit
        variance there too. They say what a feature adds beside the others.
    structure : ndarray of shape (d, m) or None
        Each feature's correlation with each score within a class, which says what the score
        resembles. None for statistics that hold variances only.
    """

    features: list[str]
    standardised: Floats
    structure: Floats | None

    @classmethod
    def of(cls, statistics: Statistics, scalings: Floats) -> "Coefficients":
        moments = statistics.moments
        variances = variances_of(moments)
        standardised = scalings * np.sqrt(variances.within)[:, None]
        if moments.keeps == "diagonal":
            unit = reciprocal_root((standardised**2).sum(axis=0))
            return cls(statistics.layout.names, standardised * unit, None)
        covariances = within_times(moments, scalings) / variances.divisor
        unit = reciprocal_root(np.einsum("dm,dm->m", scalings, covariances).clip(0))
        structure = covariances * unit * reciprocal_root(variances.within)[:, None]
        return cls(statistics.layout.names, standardised * unit, structure.clip(-1, 1))

    def columns(self, count: int | None = _SHOWN) -> dict[str, Floats]:
        """Return the leading directions by heading."""
        views = {"standardised": self.standardised, "structure": self.structure}
        return {
            f"ld{j + 1} {name}": view[:, j]
            for j in range(self.standardised.shape[1])[:count]
            for name, view in views.items()
            if view is not None
        }

    def sections(self, limit: int | None = ROWS) -> list[Section]:
        order = np.argsort(-np.abs(self.standardised[:, :1]).sum(axis=1), kind="stable")
        columns = {"feature": self.features} | self.columns(limit and _SHOWN)
        return [Section.of("Coefficients", columns, limit, order)]


def top_columns(
    statistics: Statistics, scalings: Floats, priors: Floats, limit: int | None
) -> Section:
    """Rank the input columns by their share of the separation along `scalings`.

    A column's share is what it adds, on average, to the score of a row's own class (Pratt's
    measure). The shares add up to 1, and one is negative if its column serves to correct another.
    """
    moments = statistics.moments
    features = _Features(
        statistics.layout, moments.centred_means()[0], moments.total_variances() ** 0.5
    )
    gaps = moments.centred_means(priors)[1]
    return _top_columns(features, statistics.classes, gaps, scalings, priors, limit)


class _Features(NamedTuple):
    layout: Layout
    means: Floats
    deviations: Floats


def _top_columns(
    inputs: _Features,
    classes: NDArray,
    gaps: Floats,
    scalings: Floats,
    priors: Floats,
    limit: int | None,
) -> Section:
    layout, frequencies, deviations = inputs
    weights = gaps @ scalings @ scalings.T
    separation = (priors @ (weights * gaps)) @ layout.feature_columns

    # Only differences matter: between classes, and between the levels of one category.
    weights -= weights.mean(axis=0)
    for members in layout.groups().values() if layout.categories else ():
        if layout.features[members[0]].role == "level":
            weights[:, members] -= (weights[:, members] @ frequencies[members])[:, None]
    pushes = weights.max(axis=0) * deviations
    owners = layout.feature_columns.indices
    strongest = dict(zip(owners[order := np.argsort(pushes, kind="stable")], order, strict=True))
    used = [column for column in sorted(strongest) if separation[column]]
    names, features = [layout.columns[column] for column in used], [strongest[c] for c in used]
    conditions = [_condition(layout.features[j], c) for j, c in zip(features, names, strict=True)]
    toward = weights[:, features].argmax(axis=0)
    return _ranked(ColumnEffects(names, separation[used], conditions, toward), classes, limit)


def basis_columns(model: LinearDiscriminant, basis: Basis, limit: int | None) -> list[Section]:
    """Return the like of `top_columns` for a model with a basis, if the basis has what it needs."""
    if isinstance(basis, BlockBasis) and basis.deviations is not None:
        # Blocks are linear, so the model is linear in its input too.
        inputs = _Features(basis.encoding.layout, basis.average, basis.deviations)
        gaps = basis.input_gaps(model.stats_.moments.centred_means(model.priors_)[1])
        scalings = basis.matrix @ model.scalings_[:, : model.reduced_rank]
        return [_top_columns(inputs, model.classes_, gaps, scalings, model.priors_, limit)]
    if not isinstance(basis, FlexibleBasis):
        return []
    effects = column_effects(basis, model.stats_.moments, model.explainer())
    return [_ranked(effects, model.classes_, limit)]


def _ranked(effects: ColumnEffects, classes: NDArray, limit: int | None) -> Section:
    shares = effects.separations / (abs(effects.separations.sum()) or 1)
    table = {
        "column": effects.columns,
        "share": shares,
        "when": effects.conditions,
        "pushes toward": label_texts(classes[effects.toward]),
    }
    ranks = np.argsort(-np.abs(shares), kind="stable")
    note = "Each column's share of the separation, and its strongest push beside the others."
    return Section.of("Top columns", table, limit and min(limit, _TOP_COLUMNS), ranks, note)


def top_words(explainer: Explainer, limit: int | None) -> Section:
    """Return the words that move the scores most, counting how many rows have them."""
    predictor = explainer.predictor
    layout = predictor.encoding.layout
    words = np.array(layout.words)
    shares, toward, pushes, strengths = explainer.word_pushes()
    table = {
        "feature": [str(layout.features[j]) for j in words],
        "share of rows": shares,
        "pushes toward": label_texts(predictor.classes[toward]),
        "by": pushes,
    }
    ranks = np.argsort(-strengths, kind="stable")
    return Section.of("Top words", table, limit, ranks)


def _condition(feature: Feature, column: str) -> str:
    if feature.role != "value":
        return str(feature)
    return "higher" if feature.variable == column else f"{feature} is higher"


def coefficients(stats: ClassStats | Discriminant) -> Coefficients:
    """Give standardised and structure coefficients.

    Parameters
    ----------
    stats : ClassStats or estimator
        A fitted model gives its own directions if it has any. Otherwise they are the textbook ones.

    Returns
    -------
    Coefficients
        A row for each feature and a column for each direction.

    Examples
    --------
    >>> import streamlda as sl
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> abs(sl.coefficients(sl.LDA().fit(X, y)).structure[:, 0]).round(2).tolist()
    [0.22, 0.12, 0.71, 0.63]
    """
    statistics = statistics_of(stats)
    if not isinstance(stats, ClassStats) and stats.linear is not None:
        return Coefficients.of(statistics, stats.linear.scalings_)
    return Coefficients.of(statistics, Canonical.of(statistics.moments).directions.scalings)
