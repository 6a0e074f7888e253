"""The top columns of a `FlexibleLDA`: each one's share, and the values that push most."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamlda.features.bases.binning import DAY, WEEK, is_weekly
from streamlda.features.bases.flexible import FlexibleBasis, cut_texts
from streamlda.models.answers.explanations import Explainer
from streamlda.models.flexible.column_scores import ColumnScores
from streamlda.stats.layout import BOOLEAN, Feature
from streamlda.stats.moments import Floats, Indices, Moments


class ColumnEffects(NamedTuple):
    """What some columns add on average to the score of a row's own class, and their top pushes."""

    columns: list[str]
    separations: Floats
    conditions: list[str]
    toward: Indices


class _Push(NamedTuple):
    """The mean effect of some values on a class's score, times the root of their share of rows."""

    strength: float
    when: str
    toward: int


def column_effects(basis: FlexibleBasis, moments: Moments, explainer: Explainer) -> ColumnEffects:
    """Return the effects of the columns that have any, by Pratt's measure."""
    scores = ColumnScores(basis, moments, explainer.predictor.rule.weights)
    separations, best = scores.separations(), _strongest_words(explainer)
    for variable, push in _pushes(scores):
        column = int(basis.owners[variable])
        best[column] = max(best.get(column, push), push)
    used, names = [at for at in sorted(best) if separations[at]], basis.encoding.layout.columns
    return ColumnEffects(
        [names[at] for at in used],
        separations[used],
        [best[at].when for at in used],
        np.array([best[at].toward for at in used], np.intp),
    )


def _strongest_words(explainer: Explainer) -> dict[int, _Push]:
    if not explainer.texts:
        return {}
    layout, words, best = explainer.predictor.encoding.layout, explainer.word_pushes(), {}
    column_of = {text.name: layout.columns.index(text.column) for text in layout.texts}
    for at in np.argsort(words.strengths, kind="stable").tolist():
        word = layout.features[layout.words[at]]
        best[column_of[word.variable]] = _Push(
            words.strengths[at], str(word), int(words.toward[at])
        )
    return best


def _pushes(scores: ColumnScores) -> Iterator[tuple[int, _Push]]:
    """Yield variables with their strongest pushes. The scores of words and levels have none."""
    basis, means = scores.basis, scores.moments.centred_means()[0]
    binning, layout = basis.binning, basis.layout
    is_shown = binning.sources < basis.n_input_numbers
    # A push toward a class counts for less if few rows are of that class.
    by_class = np.sqrt(scores.shares)
    for number in np.setdiff1d(np.flatnonzero(is_shown), basis.binned).tolist():
        name, pushes = layout.numbers[number].name, scores.covariances(np.array([number]))[0]
        sides, high = ("lower", "higher"), 0.5
        if basis.encoding.layout.kinds.get(name) == BOOLEAN:
            sides, high = ("false", "true"), binning.origin[number]
        strengths = np.outer([-np.sqrt(high), np.sqrt(abs(1 - high))], pushes * by_class)
        side, k = divmod(int(strengths.argmax()), len(pushes))
        yield number, _Push(strengths[side, k], f"{name} is {sides[side]}", k)
    coded = zip(basis.coded_variables.tolist(), basis.parts.levels, layout.categories, strict=False)
    for variable, at, category in coded:
        levels, is_binned = category.levels or (), variable < len(binning.edges)
        if is_binned and not is_shown[variable]:
            continue
        # The candidates are runs of levels: each one alone, and any adjacent bins together.
        ordered, each = len(basis.cuts(variable)) + 1 if is_binned else 0, np.arange(len(levels))
        lows, highs = (np.append(ends, each[ordered:]) for ends in np.triu_indices(ordered))
        members = (lows[:, None] <= each) & (each <= highs[:, None])
        roots = np.sqrt((members @ means[at]).clip(1e-12))
        strengths = members @ scores.covariances(np.r_[at]) * by_class / roots[:, None]
        run, k = divmod(int(strengths.argmax()), len(by_class))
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
        span, form = (WEEK, "%a %H:%M UTC") if is_weekly(period) else (DAY, "%H:%M UTC")
        texts = [time.strftime(form, time.gmtime(cut / period * span)) for cut in cuts]
    if first == 0:
        return f"{name} <= {texts[last]}" if last < len(cuts) else f"{name} is not missing"
    if last == len(cuts):
        return f"{name} > {texts[first - 1]}"
    return f"{name} in ({texts[first - 1]}, {texts[last]}]"
