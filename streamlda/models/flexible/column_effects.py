"""What each input column does in a `FlexibleLDA`, on all the rows behind its statistics.

Statistics hold the sum of the trees, which belongs to no one column. So the sample is used to split
that sum into a curve for each variable, which any rows can weigh, and a rest of interactions.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlda.features.bases.binning import DAY, WEEK
from streamlda.features.bases.flexible import FlexibleBasis, cut_texts
from streamlda.models.answers.explanations import Explainer
from streamlda.stats.layout import BOOLEAN, Feature
from streamlda.stats.moments import Floats, Indices, Moments


class ColumnEffect(NamedTuple):
    """What a column adds on average to the score of a row's own class, and its strongest push."""

    column: str
    separation: float
    when: str
    toward: int


class _Push(NamedTuple):
    strength: float
    when: str
    toward: int


def additive_part(
    basis: FlexibleBasis, dense: Floats, fine: NDArray[np.uint32], labels: Indices, weights: Floats
) -> tuple[Floats, Floats]:
    """Return the basis's `tree_curves` and `interactions`, from rows that `fine_codes` gave."""
    (found, leaves), n_classes = basis.coded(dense, fine), len(basis.classes)
    weights, parts = weights / weights.sum(), basis.parts
    curves, rests = np.zeros((basis.size, n_classes)), np.zeros(len(fine))
    plain = np.setdiff1d(np.arange(len(basis.binning.edges)), basis.binned)
    values = dense[plain] - (dense[plain] @ weights)[:, None]
    variances = (values**2 @ weights).clip(1e-300)
    for k in np.unique(basis.forest.targets):
        credits = np.zeros(fine.shape)
        basis.forest.add_credits(leaves, np.eye(n_classes)[np.full(len(labels), k)], credits)
        credits -= (credits @ weights)[:, None]
        curves[plain, k] = (values * credits[plain]) @ weights / variances
        credits[plain] -= curves[plain, k, None] * values
        for at, own, codes in zip(parts.levels, basis.coded_variables, found.codes, strict=False):
            size = at.stop - at.start
            totals = np.bincount(codes, weights, size).clip(1e-300)
            curves[at, k] = np.bincount(codes, weights * credits[own], size) / totals
            credits[own] -= curves[at, k][codes]
        rests += credits @ (weights * (labels == k))
    interactions = np.zeros(len(basis.encoding.layout.columns))
    np.add.at(interactions, basis.owners, rests)
    return curves, interactions


def column_effects(
    basis: FlexibleBasis, moments: Moments, explainer: Explainer
) -> list[ColumnEffect]:
    """Return the effects of the columns that have any, by Pratt's measure."""
    parts, variables = basis.parts, basis.feature_variables
    shares, (centre, gaps) = moments.weights / moments.weights.sum(), moments.centred_means()
    gaps[:, moments.total_variances() == 0] = 0
    weights = explainer.predictor.rule.weights
    weights = weights + basis.tree_curves @ weights[parts.trees]
    weights -= (weights @ shares)[:, None]
    owners = np.where(variables < 0, -1, basis.owners[variables])
    separation = basis.interactions.copy()
    np.add.at(separation, owners[owners >= 0], (shares @ (gaps * weights.T))[owners >= 0])
    for tree, at in zip(basis.crossed, parts.levels[len(basis.coded_variables) :], strict=True):
        used, credit = basis.forest.credit(tree, weights[at])
        np.add.at(
            separation, basis.owners[used], np.einsum("k,kl,lvk->v", shares, gaps[:, at], credit)
        )

    # Each feature's covariance with what its own column adds to each class's score.
    covariances, scatter = np.zeros_like(weights), moments.scatter()
    for column in np.flatnonzero(separation).tolist():
        own = np.flatnonzero(owners == column)
        between = gaps[:, own].T * shares @ gaps[:, own]
        covariances[own] = (scatter[np.ix_(own, own)] / moments.weights.sum() + between) @ weights[
            own
        ]
    # A push toward a class counts for less if few rows are of that class.
    covariances *= np.sqrt(shares)
    best = _word_pushes(explainer)
    for variable, push in _pushes(basis, covariances, centre):
        column = int(basis.owners[variable])
        best[column] = max(best.get(column, push), push)
    names = basis.encoding.layout.columns
    return [
        ColumnEffect(names[column], float(separation[column]), push.when, push.toward)
        for column, push in sorted(best.items())
        if separation[column]
    ]


def _word_pushes(explainer: Explainer) -> dict[int, _Push]:
    """Return the strongest word of each text."""
    if not explainer.texts:
        return {}
    layout = explainer.predictor.encoding.layout
    _, toward, _, strengths = explainer.word_pushes()
    column_of = {text.name: layout.columns.index(text.column) for text in layout.texts}
    best = {}
    for at in np.argsort(strengths, kind="stable").tolist():
        word = layout.features[layout.words[at]]
        best[column_of[word.variable]] = _Push(np.inf, str(word), int(toward[at]))
    return best


def _pushes(
    basis: FlexibleBasis, covariances: Floats, means: Floats
) -> Iterator[tuple[int, _Push]]:
    """Yield each variable with its strongest push. The scores of words and levels have none."""
    inputs, binning, layout = basis.encoding.layout, basis.binning, basis.layout
    is_shown = binning.sources < (len(inputs.numbers) or inputs.width)
    for number in np.setdiff1d(np.flatnonzero(is_shown), basis.binned).tolist():
        name, k = layout.numbers[number].name, int(covariances[number].argmax())
        side = "true" if inputs.kinds.get(name) == BOOLEAN else "higher"
        yield number, _Push(covariances[number, k], f"{name} is {side}", k)
    coded = zip(basis.coded_variables.tolist(), basis.parts.levels, layout.categories, strict=False)
    for variable, at, category in coded:
        levels, is_binned = category.levels or (), variable < len(binning.edges)
        if is_binned and not is_shown[variable]:
            continue
        # The candidates are runs of levels: each one alone, and any adjacent bins together.
        ordered = len(basis.cuts(variable)) + 1 if is_binned else 0
        alone = np.arange(ordered, len(levels))
        lows, highs = (np.append(ends, alone) for ends in np.triu_indices(ordered))
        members = (lows[:, None] <= np.arange(len(levels))) & (
            np.arange(len(levels)) <= highs[:, None]
        )
        strengths = members @ covariances[at] / np.sqrt((members @ means[at]).clip(1e-12))[:, None]
        run, k = map(int, np.unravel_index(strengths.argmax(), strengths.shape))
        if lows[run] < ordered:
            when = _range_text(basis, variable, lows[run], highs[run])
        else:
            name = layout.numbers[variable].name if is_binned else category.name
            when = str(Feature(name, "level", levels[lows[run]]))
        yield variable, _Push(strengths[run, k], when, k)


def _range_text(basis: FlexibleBasis, number: int, first: int, last: int) -> str:
    """Describe the bins of a number from `first` to `last`."""
    name, cuts, binning = basis.layout.numbers[number].name, basis.cuts(number), basis.binning
    texts = cut_texts(cuts)
    if (clock := number - len(binning.edges) + len(binning.clocks)) >= 0:
        period = binning.periods[clock]
        span, form = (WEEK, "%a %H:%M UTC") if period / DAY % 7 == 0 else (DAY, "%H:%M UTC")
        texts = [time.strftime(form, time.gmtime(cut / period * span)) for cut in cuts]
    if first == 0:
        return f"{name} <= {texts[last]}" if last < len(cuts) else f"{name} is not missing"
    if last == len(cuts):
        return f"{name} > {texts[first - 1]}"
    return f"{name} in ({texts[first - 1]}, {texts[last]}]"
