"""`summary`: what a model was fitted on, what it found, and what deserves attention."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamlda.analysis.advice import advice, has_cheap_box_m
from streamlda.analysis.evaluation import Evaluation
from streamlda.analysis.loadings import Coefficients, basis_columns, top_columns, top_words
from streamlda.analysis.scatter import as_class_stats
from streamlda.analysis.significance import Canonical, anova, box_m, eigenvalue_columns
from streamlda.engine.class_stats import ClassStats
from streamlda.errors import InputError
from streamlda.features.kinds import column_of
from streamlda.models.framework.diagnostics import is_solvable
from streamlda.models.framework.discriminant import Discriminant
from streamlda.output.tables import ROWS, Result, Section, label_texts, plain
from streamlda.rows.batch import Skip
from streamlda.solve.covariance_options import check_count
from streamlda.stats.layout import NUMBER, Layout, Variable
from streamlda.stats.moments import WIDE

# The most arithmetic that the multivariate tests may take: about a second's.
_CHEAP = 2e10


@dataclass(frozen=True, repr=False)
class Summary(Result):
    """Tables that describe a model. `summary["classes"]` is the one with that key.

    The keys, in order, are data, classes, columns, regularisation, top_words, discriminants,
    canonical_correlations, top_columns, top_features, manova, box_m, those of an `Evaluation`, and
    advice. A table that does not apply is absent.
    """

    tables: tuple[Section, ...]

    @property
    def advice(self) -> list[str]:
        return [text for (text,) in self["advice"].rows] if "advice" in self else []

    def sections(self, limit: int | None = ROWS) -> tuple[Section, ...]:
        """Return the tables, which have the limit that `summary` was given."""
        return self.tables

    def to_json(self) -> dict[str, Any]:
        """Return each table by its key, as its title, columns, rows, omitted count and note."""
        return {table.key: plain(table) for table in self.tables}

    def __iter__(self) -> Iterator[str]:
        return (table.key for table in self.tables)

    def __getitem__(self, key: str) -> Section:
        return {table.key: table for table in self.tables}[key]


def summary(
    model: Discriminant | ClassStats,
    evaluation: Evaluation | None = None,
    *,
    brief: bool = False,
    limit: int | None = ROWS,
) -> Summary:
    """Describe a fitted model or statistics, reading no rows.

    Parameters
    ----------
    model : estimator or ClassStats
        What to describe.
    evaluation : Evaluation, optional
        From `evaluate`, to add its tables and its advice.
    brief : bool
        Give only the data, classes, columns, quality and advice, which cost next to nothing.
    limit : int or None
        The most rows in a table, or None for all.

    Returns
    -------
    Summary
        The tables, which print together and can be taken by key.

    Examples
    --------
    >>> import streamlda as sl
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> list(sl.summary(sl.LDA().fit(X, y), brief=True))
    ['data', 'classes', 'columns']
    """
    stats = as_class_stats(model)
    check_count("limit", limit)
    if not isinstance(evaluation, Evaluation | None):
        raise InputError(f"evaluation must come from evaluate, not be {type(evaluation).__name__}.")
    # A shard with one class has no solution, but can still say what it holds.
    fitted = None if isinstance(model, ClassStats) else model
    solved = fitted if is_solvable(stats) else None
    tables, notes = [_data(fitted, stats)], []
    if stats.n_rows:
        tables += [_classes(stats, solved, limit), _columns(stats, solved, limit)]
    if is_solvable(stats):
        notes += advice(stats, solved, imbalance=not _settles_imbalance(evaluation))
        if not brief:
            tables += [] if solved is None else [_regularisation(solved)]
            tables += _words(solved, limit) + _findings(stats, solved, limit)
    if evaluation is not None:
        left_out = ("advice", "thresholds") if brief else ("advice",)
        tables += [table for table in evaluation.sections(limit) if table.key not in left_out]
        notes += evaluation.advice
    tables.append(Section.of_paragraphs("Advice", notes))
    return Summary(tuple(table for table in tables if table.rows))


def _settles_imbalance(evaluation: Evaluation | None) -> bool:
    """Whether it says that rare classes are neglected, or shows that they are not."""
    if evaluation is None:
        return False
    return evaluation.neglects_rare or bool((evaluation.recall >= 0.5).all())


def _data(model: Discriminant | None, stats: ClassStats) -> Section:
    is_mapped = model is not None and model.mapping is not None
    is_calibrated = model is not None and is_solvable(stats) and model.predictor().calibration
    skipped = dict(stats.tally.skipped)
    held = skipped.pop(Skip.HELD_OUT, None)
    weight = float(stats.counts.sum()) if stats.n_rows else 0
    facts = {
        "model": "ClassStats" if model is None else model.name,
        "calibrated": "yes" if is_calibrated else None,
        "label": stats.reading.get("label"),
        "weights": stats.reading.get("weight"),
        "rows used": stats.n_rows,
        "total weight": None if weight == stats.n_rows else weight,
        "rows held out": held,
        **{f"skipped: {reason}": count for reason, count in skipped.items()},
        "classes": len(stats.classes),
        "basis features" if is_mapped else "features": stats.n_features,
    }
    note = "The model left out the rows that were held out, and learnt nothing from them."
    return Section.of_facts("Data", facts, note if held else "")


def _classes(stats: ClassStats, model: Discriminant | None, limit: int | None) -> Section:
    rows, weights = stats.moments.rows, stats.counts
    columns = {
        "class": label_texts(stats.classes),
        "rows": rows,
        "weight": None if np.array_equal(rows, weights) else weights,
        "share": weights / weights.sum(),
        "prior": None if model is None else model.priors_,
    }
    if limit is None or len(rows) <= limit:
        return Section.of("Classes", columns, limit)
    note = f"The largest come first. The smallest has {rows.min():,} of the rows."
    return Section.of("Classes", columns, limit, np.argsort(-weights, kind="stable"), note)


def _regularisation(model: Discriminant) -> Section:
    facts = model.regularisation() | {"independent features": model.rank_}
    return Section.of_facts("Regularisation", facts)


def _words(model: Discriminant | None, limit: int | None) -> list[Section]:
    explainer = None if model is None or model.linear is None else model.linear.explainer()
    return [top_words(explainer, limit)] if explainer and explainer.texts else []


def _findings(stats: ClassStats, model: Discriminant | None, limit: int | None) -> list[Section]:
    linear = None if model is None else model.linear
    if linear is not None and linear.mapping is not None:
        # The features of a basis are not the user's, and were fitted to these same rows.
        directions = Section.of("Discriminants", eigenvalue_columns(linear.eigenvalues_), limit)
        return [directions, *basis_columns(linear, linear.mapping, limit)]
    canonical, tables = _canonical(stats), []
    own = None if linear is None else linear.eigenvalues_
    tests = None if canonical is None else canonical.correlations()
    # Regularisation and priors change a model's directions. The tests are of the textbook ones.
    is_textbook = tests is not None and (own is None or _are_same(own, tests.eigenvalues))
    if own is not None and not is_textbook:
        tables.append(Section.of("Discriminants", eigenvalue_columns(own), limit))
    if tests is not None:
        title = "Discriminants" if is_textbook else "Canonical correlations"
        tables += tests.sections(limit, title)
    scalings = None if linear is None else linear.scalings_
    if scalings is None and canonical is not None:
        scalings = canonical.directions.scalings
    each = anova(stats)
    columns = {"feature": each.features, "F": each.F, "p": each.p}
    if scalings is not None:
        columns |= Coefficients.of(stats.statistics, scalings[:, :2]).columns()
        priors = stats.counts / stats.counts.sum() if linear is None else linear.priors_
        rank = None if linear is None else linear.reduced_rank
        tables.append(top_columns(stats.statistics, scalings[:, :rank], priors, limit))
    order = each.order
    if model is not None and (support := model.selection) is not None:
        order = order[np.argsort(~support[order], kind="stable")]
    tables.append(Section.of("Top features", columns, limit, order))
    if canonical is not None:
        tables += canonical.manova().sections()
    elif stats.keeps != "diagonal" and each.F.any():
        note = "MANOVA is left out: the features are too many for the rows, or for a quick answer."
        tables[-1] = replace(tables[-1], note=note)
    if has_cheap_box_m(stats.moments):
        with suppress(InputError):
            tables += box_m(stats).sections()
    return tables


def _canonical(stats: ClassStats) -> Canonical | None:
    """Return the textbook discriminants if they exist and are cheap."""
    size, n_classes = stats.n_features, len(stats.classes)
    if stats.keeps == "diagonal" or size >= WIDE or size**2 * (size + 4 * n_classes) > _CHEAP:
        return None
    try:
        return Canonical.of(stats.moments)
    except InputError:
        return None


def _are_same(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-6, atol=0)


def _columns(stats: ClassStats, model: Discriminant | None, limit: int | None) -> Section:
    """Return a row for each column. If they do not all fit, the ordinary ones come last."""
    # Such a model's statistics are those of its basis, which counts no missing values.
    mapping = None if model is None else model.mapping
    is_mapped = mapping is not None
    encoding = stats.encoding if mapping is None else mapping.encoding
    layout, features, moments = encoding.layout, encoding.features, stats.moments
    is_constant = moments.total_variances() == 0
    dropped = set(() if model is None else model.dropped_features_)
    is_dropped = np.array([name in dropped for name in layout.names], bool)
    selection = None if model is None else model.selection
    support = np.ones(layout.n_features, bool) if selection is None else selection
    variables, members = _by_column(layout)
    kinds = layout.kinds or dict.fromkeys(members, NUMBER)
    became, counts, interest = [], [], []
    for column, kind in kinds.items():
        own, count, is_unselected = members[column], 0, False
        text = column_of(column, kind, features).describe(variables[column])
        if not kind.is_used:
            pass
        elif not is_mapped and is_constant[own].all():
            text = "left out: constant"
        elif is_dropped[own].all():
            text = f"left out: {'constant or ' * is_mapped}a combination of earlier columns"
        elif is_unselected := not support[own].any():
            text = "left out: not selected"
        else:
            count = int(support[own].sum())
        is_plain = kind == NUMBER and column not in features.limits and column not in features.log
        became.append(text)
        counts.append(count)
        interest.append((is_unselected, count > 0, not stats.tally.missing.get(column), is_plain))
    missing = [stats.tally.missing.get(column, 0) for column in kinds]
    is_cut = limit is not None and len(kinds) > limit
    order = sorted(range(len(kinds)), key=interest.__getitem__) if is_cut else None
    columns = {"column": list(kinds), "became": became, "features": counts}
    return Section.of(
        "Columns", columns | {"missing": None if is_mapped else missing}, limit, order
    )


def _by_column(layout: Layout) -> tuple[dict[str, list[Variable]], dict[str, list[int]]]:
    """Return each column's variables, and the indices of its features."""
    variables, members = defaultdict(list), defaultdict(list)
    for variable in layout.variables:
        variables[variable.column].append(variable)
    owner = {variable.name: variable.column for variable in layout.variables}
    for at, feature in enumerate(layout.features):
        members[owner.get(feature.variable, feature.variable)].append(at)
    return variables, members
