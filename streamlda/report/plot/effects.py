"""Effect curves: what an input column adds to the log odds, against the column's own values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from streamlda.errors import InputError, unknown_name
from streamlda.features.blocks import Block, Contrast
from streamlda.models.answers.explanations import Explainer
from streamlda.report.plot.canvas import (
    GREY,
    Axes,
    axes,
    distinct,
    label_axes,
    legend,
    matplotlib,
    name_ticks,
    short,
)
from streamlda.report.plot.plot_data import PlotData, Sample
from streamlda.rows.arrow_columns import arrow_zone, as_numbers, zone_of
from streamlda.rows.origin import RowOrigin
from streamlda.solve.thresholds import positive_index, rarer_index
from streamlda.stats.layout import Family
from streamlda.stats.moments import Floats, Indices

_MOST_BINS, _ROWS_A_BIN, _MOST_LEVELS, _MOST_LINES = 24, 15, 10, 4
# Wide rows are explained in dense blocks, so fewer are taken: this many values in all.
_MOST_VALUES, _FEWEST_ROWS = 20_000_000, 100
_WEEKDAYS = np.array(["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"])


@dataclass(frozen=True)
class Bins:
    """Rows grouped by a column's value.

    Attributes
    ----------
    name : what the axis shows.
    positions : each bin's number or time, or its level or word as text.
    members : (bins, n) the rows in each. Only words share rows.
    """

    name: str
    positions: NDArray
    members: NDArray[np.bool_]

    @classmethod
    def of_numbers(cls, name: str, values: Floats) -> "Bins":
        """Return a bin for each of a few values, or else bins of about equally many rows."""
        known, codes = np.isfinite(values), np.full(len(values), -1)
        numbers = values[known]
        keys: NDArray = numbers
        if len(np.unique(numbers)) > _MOST_BINS:
            count = int(np.clip(len(numbers) // _ROWS_A_BIN, 3, _MOST_BINS))
            keys = np.searchsorted(np.quantile(numbers, np.arange(1, count) / count), numbers)
        codes[known] = own = np.unique(keys, return_inverse=True)[1]
        middles = np.bincount(own, numbers) / np.bincount(own)
        return cls(name, middles, codes == np.arange(len(middles))[:, None])

    @classmethod
    def of_levels(cls, name: str, cells: pa.Array) -> "Bins":
        """Return a bin for each of the commonest levels."""
        coded = cells.cast(pa.string()).fill_null("(missing)").dictionary_encode()
        codes, levels = coded.indices.to_numpy(), np.array(coded.dictionary.to_pylist())
        order = np.argsort(-np.bincount(codes), kind="stable")[:_MOST_LEVELS]
        name += f"\nthe {_MOST_LEVELS} commonest" * (len(levels) > _MOST_LEVELS)
        return cls(name, levels[order], codes == order[:, None])

    @classmethod
    def of_words(cls, column: str, sample: Sample, values: Floats, weights: Floats) -> "Bins":
        """Return a bin for each of the words that account for most of the (lines, n) values."""
        layout = sample.encoding.layout
        at = [text.column for text in layout.texts].index(column)
        parts = [block.texts[at] for _, block in sample.encoding.blocks(sample.batch)]
        having, features = sparse.vstack([rows for rows, _ in parts], "csc").T, parts[0][1]
        seen = np.flatnonzero(totals := having @ weights)
        squares = ((having @ (values * weights).T)[seen] ** 2).sum(axis=1) / totals[seen]
        order = seen[np.argsort(-squares, kind="stable")[:_MOST_LEVELS]]
        words = np.array([layout.features[j].level for j in features[order]], str)
        return cls(f"{short(column, 24)}\nrows with the word", words, having[order].toarray() > 0)

    def means(self, values: Floats, weights: Floats) -> Floats:
        """Return the weighted mean of (lines, n) values in each bin: (lines, bins)."""
        members = self.members * weights
        return values @ members.T / members.sum(axis=1)

    def unexplained(self, values: Floats, weights: Floats) -> float:
        """Return the weighted squares of the values about their bins' means."""
        gaps = values - self.means(values, weights) @ self.members
        return float((gaps**2).sum(axis=0) @ (weights * self.members.any(axis=0)))


@dataclass(frozen=True)
class Effect:
    """A column's mean share of the log odds in each of its bins, (classes, bins)."""

    column: str
    bins: Bins
    means: Floats
    labels: list[Any]
    colours: list[str]


def effect(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    column: str | None = None,
    positive: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot what a column adds to the log odds, against its values, levels or words.

    Of two classes, each point is a mean of the values of `explain`. Of more, there is a line for
    each of the four classes that the column moves most, against the average class and before any
    calibration. A time is shown by date, weekday or hour, whichever says most about its effect.

    Parameters
    ----------
    model : estimator
        A fitted model that has `explain`.
    X, y : array, table or Source
        Rows and labels, as for `fit`.
    column : str, optional
        An input column. By default the one that adds most to the score of a row's own class.
    positive : label, optional
        Of two classes, the one whose log odds to show. The rarer by default.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. A new figure by default.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> import streamlda as sl
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> sl.plot.effect(sl.LDA().fit(X, y), X, y).get_xlabel()
    'x2'
    """
    data = PlotData.of(model, X, y)
    own = positive_index(positive, data.predictor.classes, rarer_index(data.stats.counts))
    if not (found := top_effects(data, 1, own, [] if column is None else [column])):
        raise InputError(
            "An effect curve needs a column of numbers, levels, words or times that varies in "
            "these rows."
        )
    return draw_effect(found[0], ax)


def top_effects(
    data: PlotData, count: int, positive: int, columns: Sequence[str] = ()
) -> list[Effect]:
    """Return the effects of up to `count` of the `columns`, or else of the strongest."""
    predictor, sample = data.linear(), data.rows("This plot averages over rows")
    explainer = Explainer(predictor, predictor.encoding.layout.columns)
    classes = np.array([positive]) if data.n_classes == 2 else data.palette.shown
    sample = sample.thinned(max(_MOST_VALUES // (explainer.width * len(classes)), _FEWEST_ROWS))
    weights, inputs = sample.weighed_as(data.stats.counts), data.model.explainer()
    if unknown := [name for name in columns if name not in explainer.columns]:
        raise unknown_name("column", unknown[0], explainer.columns, "In this model")
    if columns:
        chosen = np.array([explainer.columns.index(name) for name in columns])
    else:
        # A few more, as some columns have no curve.
        chosen = _strongest(explainer, sample, weights)[: 2 * count + 4]
    shares = sample.apply(partial(_shares, explainer, classes, chosen), explainer.width)
    effects = []
    for at, values in zip(chosen, shares.transpose(2, 1, 0), strict=True):
        name = explainer.columns[at]
        if any(text.column == name for text in sample.encoding.layout.texts):
            choices = [Bins.of_words(name, sample, values, weights)]
        else:
            cells = inputs.cells(sample.batch.X, inputs.positions[at], np.arange(len(sample)))
            choices = [bins for bins in _binnings(data, name, cells) if len(bins.positions) > 1]
        if not (choices := [bins for bins in choices if bins.members.any()]):
            continue
        bins = choices[np.argmin([bins.unexplained(values, weights) for bins in choices])]
        means = bins.means(values, weights)
        lines = np.sort(np.argsort(-np.ptp(means, axis=1), kind="stable")[:_MOST_LINES])
        labels, colours = (
            [each[k] for k in classes[lines]]
            for each in (data.palette.labels, data.palette.colours)
        )
        effects.append(Effect(name, bins, means[lines], labels, colours))
    return effects[:count]


def _class_weights(explainer: Explainer) -> Floats:
    """Return each class's weights less those of the average class: (K, features)."""
    weights = explainer.predictor.rule.weights.T
    return weights - explainer.predictor.priors @ weights


def _strongest(explainer: Explainer, sample: Sample, weights: Floats) -> Indices:
    """Rank the columns that have a share by Pratt's measure, as `top_columns` does."""
    own, totals = _class_weights(explainer), np.zeros(len(explainer.columns))
    for rows, block in sample.encoding.blocks(sample.batch, explainer.width):
        contrast = Contrast.picking(own, sample.class_index[rows])
        totals += weights[rows] @ explainer.predictor.contributions(block, contrast)
    return np.argsort(-np.abs(totals), kind="stable")[: np.count_nonzero(totals)]


def _shares(explainer: Explainer, classes: Indices, columns: Indices, block: Block) -> Floats:
    """Return some columns' shares of some classes' log odds: (n, classes, columns)."""
    predictor = explainer.predictor
    if len(predictor.classes) == 2:
        return explainer(block)["values"][:, None, columns] * (1 if classes[0] else -1)
    each = (Contrast.picking(_class_weights(explainer), k) for k in classes[:, None])
    return np.stack([predictor.contributions(block, own)[:, columns] for own in each], axis=1)


def _binnings(data: PlotData, column: str, cells: pa.Array) -> list[Bins]:
    """Return the ways to lay out a column along an axis. Lists have none."""
    kind, name = data.encoding.layout.kinds.get(column), short(column, 24)
    family = Family.NUMBER if kind is None else kind.family
    if family == Family.NUMBER:
        return [Bins.of_numbers(name, _numbers(as_numbers(cells, column, RowOrigin("X"))))]
    if family in (Family.BOOLEAN, Family.TEXT, Family.HASHED):
        return [Bins.of_levels(name, cells)]
    if pa.types.is_time(cells.type):
        return [Bins.of_numbers(f"{name}: hour", _numbers(pc.hour(cells)))]
    if not (pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)):
        return []
    zone = zone_of(cells.type) and (data.encoding.features.timezone or cells.type.tz)
    times = cells.cast(pa.timestamp("ms", zone and arrow_zone(zone)), safe=False)
    dates = Bins.of_numbers(name, _numbers(times.cast(pa.int64())))
    days = Bins.of_numbers(f"{name}: weekday", _numbers(pc.day_of_week(times)))
    hours = Bins.of_numbers(f"{name}: hour" + f" ({zone})" * bool(zone), _numbers(pc.hour(times)))
    return [
        replace(dates, positions=dates.positions.astype("datetime64[ms]")),
        replace(days, positions=_WEEKDAYS[days.positions.astype(int)]),
        hours,
    ]


def _numbers(cells: pa.Array) -> Floats:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def draw_effect(effect: Effect, ax: Axes | None) -> Axes:
    ax, positions, count = axes(ax), effect.bins.positions, len(effect.labels)
    amount = "added to the log odds" + f"\nof {short(effect.labels[0], 20)}" * (count == 1)
    if positions.dtype.kind == "U":
        height = 0.8 / count
        for at, (means, colour) in enumerate(zip(effect.means, effect.colours, strict=True)):
            ax.barh(np.arange(len(means)) + (at + 0.5) * height - 0.4, means, height, color=colour)
        ax.axvline(0, color=GREY, linewidth=0.8)
        name_ticks(ax.yaxis, positions.tolist(), 18, size="small")
        ax.invert_yaxis()
        label_axes(ax, amount, effect.bins.name)
    else:
        for means, colour in zip(effect.means, effect.colours, strict=True):
            ax.plot(positions, means, color=colour, marker=".", linewidth=1.6)
        ax.axhline(0, color=GREY, linewidth=0.8)
        if positions.dtype.kind == "M":
            dates = matplotlib("dates")
            ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=7))
            ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
        label_axes(ax, effect.bins.name, amount)
    if count > 1:
        legend(ax, zip(distinct(effect.labels), effect.colours, strict=True), beside=True)
    return ax
