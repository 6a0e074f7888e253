"""Plots of the classes in a plane or on a line: projections, log odds and decision regions."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from streamlda.errors import InputError
from streamlda.features.blocks import Block
from streamlda.models.answers.predictors import LinearPredictor, Predictor
from streamlda.report.plot.canvas import (
    INK,
    LITERAL,
    Axes,
    axes,
    counted,
    legend,
    matplotlib,
    new_axes,
    short,
)
from streamlda.report.plot.class_scatter import ClassScatter, draw, draw_histograms
from streamlda.report.plot.plot_data import PlotData, Sample
from streamlda.solve.covariance_options import bad_option, is_number
from streamlda.solve.decisions import log_priors
from streamlda.solve.thresholds import Threshold, as_threshold, class_index
from streamlda.stats.moments import Floats, Indices

_SUBSPACE, _POWER_STEPS = 16, 6
# A costly model gets a coarser grid, so that it takes about this many multiplications.
_WORK, _COARSEST, _FINEST = 4e8, 40, 200
_STEP_VALUES = 1 << 20
_OF_A_SAMPLE = "This plot finds the principal components of a sample"

Chooser = Callable[[Floats], Indices]


def projection(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    directions: Sequence[int] | None = None,
    classes: Iterable[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the classes along Fisher's directions, each with an ellipse that holds 95% of it.

    One direction, as for two classes, gives histograms.

    Parameters
    ----------
    model : estimator
        A fitted model that projects.
    X, y : array, table or Source, optional
        Rows and labels, as for `fit`. Without them each class is drawn as the model assumes it.
    directions : sequence of int, optional
        One or two directions, counted from 1. The first two by default.
    classes : list, optional
        Up to 12 classes to colour. By default all, or the 8 largest of more than 12.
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
    >>> sl.plot.projection(sl.LDA().fit(X, y), X, y).get_xlabel()
    'LD1 (99.1% of the separation)'
    """
    return draw_projection(PlotData.of(model, X, y, classes), ax, directions)


def draw_projection(
    data: PlotData, ax: Axes | None, directions: Sequence[int] | None = None, key: bool = True
) -> Axes:
    data.linear()
    known = range(1, data.n_directions + 1)
    chosen = list(known[:2]) if directions is None else np.atleast_1d(directions).tolist()
    if len(chosen) not in (1, 2) or any(number not in known for number in chosen):
        raise bad_option("directions", directions, f"one or two numbers from 1 to {len(known)}")
    index = [int(number) - 1 for number in chosen]
    ax = axes(ax)
    draw(ax, data.along_directions(index), data.palette, key)
    for axis, j in zip((ax.xaxis, ax.yaxis), index, strict=False):
        axis.set_label_text(data.direction_name(j), **LITERAL)
    return ax


def histograms(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    threshold: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the log odds of a two-class model for each class, with the decision threshold.

    Parameters
    ----------
    model : estimator
        A model fitted to two classes.
    X, y : array, table or Source, optional
        Rows and labels, as for `fit`. Without them a linear model shows the Gaussians it assumes.
    threshold : float, optional
        The probability of the second class at which to draw the line, or a result of
        `threshold_for`. By default the model's own: 0.5, unless it has `costs`.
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
    >>> sl.plot.histograms(sl.LDA().fit(X, y == 2), threshold=0.9).get_xlabel()
    'log odds of True'
    """
    if threshold is not None and not (is_number(threshold, 0) and 0 < threshold < 1):
        raise bad_option("threshold", threshold, "a probability between 0 and 1")
    data = PlotData.of(model, X, y)
    given = None if threshold is None else as_threshold(threshold, data.predictor.classes)
    positive = 1 if given is None else class_index(given.label, data.predictor.classes, "threshold")
    return draw_log_odds(data, ax, given, positive)


def draw_log_odds(
    data: PlotData, ax: Axes | None, threshold: Threshold | None = None, positive: int = 1
) -> Axes:
    """Draw the log odds of the class at `positive`, with the model's threshold or the one given."""
    predictor, palette = data.predictor, data.palette
    if data.n_classes != 2:
        raise InputError(
            f"histograms is for two classes, and the model has {data.n_classes:,}. "
            "Use plot.projection(..., directions=[1])."
        )
    if not predictor.priors.all():
        raise InputError("One class has a prior of zero, so the log odds are infinite.")
    sign = 1 if positive else -1
    scatter, entries = _log_odds(data, sign), list[tuple[str, Any]](palette.key())
    cut = _own_cut(predictor)
    if threshold is not None:
        is_second = class_index(threshold.label, predictor.classes, "threshold")
        cut = threshold.log_odds * (1 if is_second else -1)
    cut = cut * sign if cut is not None and np.isfinite(cut) else None
    ax = axes(ax)
    draw_histograms(ax, scatter, palette, including=cut)
    if cut is not None:
        line = ax.axvline(cut, color=INK, linestyle="--", linewidth=1.2)
        entries.append((f"threshold: P = {expit(cut):.3g}", line))
    ax.set_xlabel(f"log odds of {short(palette.labels[positive])}", **LITERAL)
    legend(ax, entries, "upper right")
    return ax


def _log_odds(data: PlotData, sign: int) -> ClassScatter:
    predictor = data.predictor
    if data.sample is None and data.n_directions:
        # Classes D apart have log odds that are Gaussian with means ∓D²/2 and variance D².
        square = float(np.ptp(data.linear().directions.positions[:, 0])) ** 2
        means = np.diff(np.log(predictor.priors)) + np.array([[-square], [square]]) / 2
        return ClassScatter(sign * means, np.full((2, 1, 1), square))
    sample = data.rows("This model's log odds do not follow from its statistics")
    return sample.scatter(sign * sample.apply(predictor.decision)[:, None])


def _own_cut(predictor: Predictor) -> float | None:
    """Return the log odds at which the decision changes, or None if it never does."""
    if predictor.costs is None:
        return 0.0
    false_alarm, miss = (predictor.costs[k, 1 - k] - predictor.costs[k, k] for k in (0, 1))
    return float(np.log(false_alarm / miss)) if false_alarm * miss > 0 else None


def lda_and_pca(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    classes: Iterable[Any] | None = None,
    ax: Axes | Sequence[Axes] | None = None,
) -> Axes | Sequence[Axes]:
    """Plot the rows along Fisher's directions, and beside that along as many principal components.

    The components are those of the features as they are, unscaled.

    Parameters
    ----------
    model : estimator
        A fitted model that projects.
    X, y : array, table or Source
        Rows and labels, as for `fit`.
    classes : list, optional
        Up to 12 classes to colour. By default all, or the 8 largest of more than 12.
    ax : matplotlib.axes.Axes or a pair of them, optional
        A pair of axes, or one to divide in two. A new pair by default.

    Returns
    -------
    matplotlib.axes.Axes or a pair of them
        `ax`, or the new pair.

    Examples
    --------
    >>> import streamlda as sl
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> [ax.get_title() for ax in sl.plot.lda_and_pca(sl.LDA().fit(X, y), X, y)]
    ['LDA', 'PCA']
    """
    return draw_lda_and_pca(PlotData.of(model, X, y, classes), ax)


def draw_lda_and_pca(data: PlotData, ax: Any) -> Axes | Sequence[Axes]:
    data.linear()
    data.rows(_OF_A_SAMPLE)
    ax = new_axes(2, (10, 4.2)) if ax is None else ax
    if isinstance(ax, matplotlib("axes").Axes):
        ax.set_axis_off()
        left, right = (ax.inset_axes((start, 0, 0.42, 1)) for start in (0, 0.58))
    elif len(ax) == 2:
        left, right = ax
    else:
        raise InputError(f"ax must be one set of axes or a pair, not {len(ax)}.")
    draw_projection(data, left, key=False).set_title("LDA", size="medium")
    draw_pca(data, right).set_title("PCA", size="medium")
    return ax


def draw_pca(data: PlotData, ax: Axes) -> Axes:
    sample = data.rows(_OF_A_SAMPLE)
    weights = sample.weighed_as(data.stats.counts)
    points = _principal_scores(sample, weights, min(data.n_directions, len(data.names), 2))
    draw(axes(ax), sample.scatter(points), data.palette)
    for axis, j in zip((ax.xaxis, ax.yaxis), range(points.shape[1]), strict=False):
        axis.set_label_text(f"PC{j + 1}")
    return ax


def _principal_scores(sample: Sample, weights: Floats, count: int) -> Floats:
    """Return the leading component scores by subspace iteration, so sparse rows stay sparse."""
    shares, width = weights / weights.sum(), len(sample.encoding.centre)

    def scores(basis: Floats) -> Floats:
        projected = sample.project(basis)
        return projected - shares @ projected

    basis = np.random.default_rng(0).normal(size=(width, min(width, _SUBSPACE)))
    for _ in range(_POWER_STEPS):
        basis = np.linalg.qr(sample.back_project(shares[:, None] * scores(basis)))[0]
    projected = scores(basis)
    rotation = np.linalg.eigh((projected.T * shares) @ projected)[1][:, ::-1]
    return projected @ rotation[:, :count]


def regions(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    features: Sequence[int | str] | None = None,
    classes: Iterable[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Shade a plane by the class that the model chooses there, under the classes themselves.

    A plane cannot show more than two directions or features, so beyond that a row may be drawn in
    one region and be classified in another. The label of the axis then says so.

    Parameters
    ----------
    model : estimator
        Any fitted model.
    X, y : array, table or Source, optional
        Rows and labels, as for `fit`. Without them the classes come from the statistics.
    features : sequence of int or str, optional
        One or two features by name or index; the rest are held at their averages. By default the
        plane of a model's two features, or else that of its first two directions, or else that of
        its two best features.
    classes : list, optional
        Up to 12 classes to colour. By default all, or the 8 largest of more than 12.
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
    >>> sl.plot.regions(sl.QDA().fit(X, y), features=[2, 3]).get_ylabel()
    'x3'
    """
    return draw_regions(PlotData.of(model, X, y, classes), ax, features)


def draw_regions(
    data: PlotData, ax: Axes | None, features: Sequence[int | str] | None = None
) -> Axes:
    predictor, width, count = data.predictor, len(data.names), data.n_directions
    if features is None and width > 2 and count >= 2:
        scatter, choose = data.along_directions([0, 1]), _nearest_mean(data.linear())
        names, cost = [data.direction_name(j) for j in (0, 1)], 10 * data.n_classes
        remark, held = f"\nregions of these 2 of {count:,} directions" * (count > 2), cost
    else:
        index = _plane(data, features)
        scatter, choose = data.along_features(index), _whole_model(data, index)
        names, rest = [short(data.names[j], 40) for j in index], width - len(index)
        remark = f"\n{counted(rest, 'other feature')} held at the average" * (rest > 0)
        each = width if predictor.linear is None else 1
        cost = (width + 10) * max(data.n_classes * each, predictor.width, 10)
        held = max(width, predictor.width)
    ax = axes(ax)
    draw(ax, scatter, data.palette)
    for axis, name in zip((ax.xaxis, ax.yaxis), [names[0] + remark, *names[1:]], strict=False):
        axis.set_label_text(name, **LITERAL)
    side = int(np.clip(np.sqrt(_WORK / cost), _COARSEST, _FINEST))
    size = (side, side) if len(names) == 2 else (_FINEST, 1)
    _shade(ax, choose, size, max(_STEP_VALUES // held, 1), data.palette.colours)
    return ax


def _plane(data: PlotData, features: Sequence[int | str] | None) -> Indices:
    if features is None:
        if not len(best := data.best_features(2)):
            raise InputError("Every feature is constant, so there is no plane to plot.")
        return np.sort(best) if len(data.names) == 2 else best
    chosen = [features] if isinstance(features, str | int) else list(features)
    index = [data.feature_index(feature) for feature in chosen]
    if len(index) not in (1, 2) or len(set(index)) < len(index):
        raise bad_option("features", features, "one feature or two different ones")
    return np.array(index)


def _nearest_mean(predictor: LinearPredictor) -> Chooser:
    """Return the rule of the first two directions, as `reduced_rank=2` would give it."""
    positions = predictor.directions.positions[:, : min(predictor.reduced_rank or 2, 2)]
    offsets = log_priors(predictor.priors) - (positions**2).sum(axis=1) / 2
    used = positions.T
    return lambda points: predictor.choose_from(points[:, : len(used)] @ used + offsets)


def _whole_model(data: PlotData, index: Indices) -> Chooser:
    def choose(points: Floats) -> Indices:
        rows = np.tile(data.encoding.centre, (len(points), 1))
        rows[:, index] = points[:, : len(index)]
        return data.predictor.choose(Block(rows))

    return choose


def _shade(ax: Axes, choose: Chooser, size: tuple[int, int], step: int, colours: list[str]) -> None:
    extent = (*ax.get_xlim(), *ax.get_ylim())
    across, up = (
        low + (np.arange(count) + 0.5) * (high - low) / count
        for (low, high), count in zip((extent[:2], extent[2:]), size, strict=True)
    )
    points = np.stack(np.meshgrid(across, up), axis=-1).reshape(-1, 2)
    parts = [choose(points[start : start + step]) for start in range(0, len(points), step)]
    chosen = np.concatenate(parts).reshape(len(up), len(across))
    image = matplotlib("colors").to_rgba_array(colours, alpha=0.17)[chosen]
    if min(size) == _FINEST:
        # A faint border tells apart neighbours that are both grey.
        border = (chosen[1:, 1:] != chosen[:-1, 1:]) | (chosen[1:, 1:] != chosen[1:, :-1])
        image[1:, 1:, 3][border] = 0.5
    ax.imshow(image, extent=extent, origin="lower", aspect="auto", zorder=0, interpolation="none")
