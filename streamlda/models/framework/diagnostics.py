"""What a solver found, in the words of the user's own columns and classes."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from scipy import sparse

from streamlda.engine.class_stats import ClassStats
from streamlda.errors import InputError, listing, warn
from streamlda.solve.shrinkage import Shrinkage
from streamlda.solve.whitening import Findings
from streamlda.stats.layout import Layout
from streamlda.stats.moments import Indices
from streamlda.stats.statistics import Statistics


def is_solvable(stats: ClassStats) -> bool:
    return 2 <= len(stats.classes) < stats.n_rows


def check_classes(stats: ClassStats) -> None:
    """Refuse labels that leave nothing to tell apart, or nothing to learn a class from."""
    classes, n_rows = stats.classes, stats.n_rows
    if len(classes) < 2:
        found = f"only one class, {listing(classes)}" if len(classes) else "no class"
        raise InputError(
            f"The rows so far hold {found}. A model needs two or more: check the label column, "
            "or add rows of another class with partial_fit or merge."
        )
    if len(classes) == n_rows:
        raise InputError(
            f"Each of the {n_rows:,} rows has a label of its own ({listing(classes, 3)}), so the "
            "label looks continuous or like an identifier. Choose a column of classes, or bin it."
        )


def dropped_names(layout: Layout, dropped: Indices) -> list[str]:
    """Return the names of dropped features, except those that encoding makes redundant.

    One level of every category depends on the others, and columns that go missing together
    share a flag. A category counts only if none of its levels is left.
    """
    gone = set(dropped.tolist())
    features = layout.features if gone else []
    in_use = {feature.variable for j, feature in enumerate(features) if j not in gone}
    return [
        str(feature)
        for feature in (features[j] for j in dropped)
        if feature.role == "value" or (feature.role == "level" and feature.variable not in in_use)
    ]


def feature_names(layout: Layout, features: Iterable[int]) -> list[str]:
    return [str(layout.features[j]) for j in features]


def leak_names(statistics: Statistics, leaks: Indices) -> list[str]:
    """Return what to look at for a leak: a category's name where many of its levels take part.

    Columns that follow from a leaking one take part too, so if some leak alone, name only those.
    """
    from scipy.sparse.csgraph import connected_components

    layout, moments = statistics.layout, statistics.moments
    groups, involved = layout.groups(), defaultdict(list)
    for j in leaks:
        involved[layout.features[j].variable].append(j)

    def leaks_alone(variable: str) -> bool:
        if layout.features[involved[variable][0]].role != "level":
            return not moments.squares[:, involved[variable]].any(axis=0).all()
        # Some classes share no level with the others.
        seen = sparse.csr_array(moments.means[:, groups[variable]] > 0)
        return bool(connected_components(sparse.block_array([[None, seen], [seen.T, None]]))[0] > 1)

    return [
        name
        for variable in list(filter(leaks_alone, involved)) or involved
        for name in (
            feature_names(layout, involved[variable]) if len(involved[variable]) < 3 else [variable]
        )
    ]


def warn_of_leaks(names: list[str]) -> None:
    if names:
        warn(
            f"Likely leak of the label: {listing(names)} can separate classes without ever varying "
            "inside one. The model relies on this, so exclude it if it is unknown when predicting."
        )


def report(statistics: Statistics, shrinkage: Shrinkage, findings: Findings) -> None:
    """Warn of anything that makes the model other than the textbook one."""
    moments = statistics.moments
    if shrinkage.by_default:
        warn(
            f"{np.sum(moments.rows):,} rows in {moments.n_classes:,} classes are too few to "
            f"estimate the covariance of {moments.n_features:,} features, so the model uses "
            f'shrinkage="auto" ({shrinkage.amount:.3g}). Pass that to silence this warning, or '
            "shrinkage=0 for the textbook model."
        )
    if len(findings.leaks):
        warn_of_leaks(leak_names(statistics, findings.leaks))
    if not findings.rank:
        warn("Every feature is constant, so the model predicts from the priors alone.")
