"""Boosted trees from scikit-learn, copied into a `Forest` that predicts without it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from streamlda.features.bases.forest import LEAVES, SPLIT, Forest
from streamlda.stats.moments import Floats, Indices

# Every row passes through every tree, so their number is bounded and their steps are long.
MOST_ROUNDS, MOST_TREES, LEARNING_RATE, PATIENCE = 128, 1024, 0.2, 8
# The fall in log loss that PATIENCE rounds must bring.
LEAST_GAIN = 1e-4
# Newton's first steps overshoot for a class with less than this share of the rows, and later trees
# must undo them. So the leaves' ridge grows as the class shrinks.
_RARE, _MOST_RIDGE = 0.02, 16
# With more classes, each would get too few trees to be of use.
MOST_CLASSES = 64
# A category is split along this many orders of its levels, in which rare levels all tie.
_ORDERINGS, _LEAST_ROWS = 3, 10
# Past this many, and one for every two rows, the trees get only the most telling.
_FEW_ORDERINGS = 128


def grow_forest(
    codes: NDArray[np.uint32],
    bin_counts: list[int],
    level_counts: list[int],
    labels: Indices,
    weights: Floats,
    held: NDArray[np.bool_],
    seed: int,
) -> Forest:
    """Return the trees that help on the `held` rows, grown on the others, which have every class.

    `codes` is (variables, n): fine bins, where the one after the last is a gap, and then levels.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier

    n_classes = int(labels.max()) + 1
    variables, ranks = [], []
    for variable, size in enumerate([*bin_counts, *level_counts]):
        if variable < len(bin_counts):
            own = [np.append(np.arange(float(size)), np.nan)]
        else:
            own = level_orders(codes[variable, ~held], size, labels[~held], n_classes)
        own = [rank for rank in own if _varies(rank.take(codes[variable, ~held]))]
        variables += [variable] * len(own)
        ranks += own
    if not ranks or n_classes > MOST_CLASSES:
        return Forest.of([])
    if len(ranks) > (most := max(_FEW_ORDERINGS, int(np.count_nonzero(~held)) // 2)):
        pairs = zip(variables, ranks, strict=True)
        telling = [_explained(rank.take(codes[j, ~held]), labels[~held]) for j, rank in pairs]
        kept = np.sort(np.argsort(telling, kind="stable")[-most:])
        variables, ranks = [variables[j] for j in kept], [ranks[j] for j in kept]

    def matrix(rows: NDArray[np.bool_]) -> Floats:
        pairs = zip(variables, ranks, strict=True)
        return np.array([rank.take(codes[variable, rows]) for variable, rank in pairs]).T

    per_round = n_classes if n_classes > 2 else 1
    rarest = np.bincount(labels, weights).min() / weights.sum()
    booster = HistGradientBoostingClassifier(
        learning_rate=LEARNING_RATE,
        max_iter=min(MOST_ROUNDS, MOST_TREES // per_round),
        max_leaf_nodes=LEAVES,
        l2_regularization=np.clip(_RARE / rarest, 1, _MOST_RIDGE),
        max_features=0.5 if len(ranks) > 4 else 1.0,
        early_stopping=True,
        n_iter_no_change=PATIENCE,
        tol=LEAST_GAIN,
        random_state=seed % 2**32,
    )
    fitting, checking = (None, None) if np.ptp(weights) == 0 else (weights[~held], weights[held])
    # On one thread the sums, and so the trees, do not depend on the machine's cores.
    with threadpool_limits(1, "openmp"):
        booster.fit(
            matrix(~held),
            labels[~held],
            fitting,
            X_val=matrix(held),
            y_val=labels[held],
            sample_weight_val=checking,
        )
    rounds = int(np.argmax(booster.validation_score_))
    # scikit-learn has no public form of these trees. A test compares our scores with its own.
    trees = [tree.nodes for trees in booster._predictors[:rounds] for tree in trees]
    targets = np.tile(np.arange(n_classes - per_round, n_classes), rounds)
    return as_forest(trees, targets, np.array(variables), ranks)


def level_orders(codes: Indices, size: int, labels: Indices, n_classes: int) -> list[Floats]:
    """Return each level's place along the main axes of the table of levels by classes."""
    table = np.bincount(labels * size + codes, minlength=n_classes * size).reshape(-1, size).T
    counts, shares = table.sum(axis=1, keepdims=True), table.sum(axis=0) / len(labels)
    excess = (table - counts * shares) / (counts + _LEAST_ROWS) / np.sqrt(shares)
    excess[counts[:, 0] < _LEAST_ROWS] = 0
    axes = np.linalg.svd(excess * np.sqrt(counts), full_matrices=False)[2]
    count = min(_ORDERINGS, n_classes - 1, max(np.count_nonzero(counts) - 1, 1))
    return [excess @ axis for axis in axes[:count]]


def as_forest(
    trees: list[Any], targets: Indices, variables: Indices, ranks: list[Floats]
) -> Forest:
    """Return the forest of scikit-learn's arrays of nodes, in which parents come first."""
    values, counts = np.zeros((2, len(trees), LEAVES))
    splits = []
    for tree, nodes in enumerate(trees):
        is_leaf = nodes["is_leaf"].astype(bool)
        leaves, low = nodes[is_leaf], np.cumsum(is_leaf) - is_leaf
        values[tree, : len(leaves)], counts[tree, : len(leaves)] = leaves["value"], leaves["count"]
        high = {0: len(leaves)}
        fields = ["feature_idx", "left", "right", "missing_go_to_left", "num_threshold"]
        for at, node in zip(
            np.flatnonzero(~is_leaf).tolist(), nodes[~is_leaf][fields].tolist(), strict=True
        ):
            ordering, left, right, missing_left, threshold = node
            high[left], high[right] = low[right], high[at]
            splits.append((tree, ordering, low[at], low[right], high[at], missing_left, threshold))
    return Forest(variables, ranks, np.array(splits, SPLIT), targets, values, counts)


def _explained(values: Floats, labels: Indices) -> float:
    """Return the share of the variance that is between classes. A gap counts as the largest."""
    values = np.where(np.isnan(values), np.fmax.reduce(values) + 1, values)
    values -= values.mean()
    return float((np.bincount(labels, values) ** 2 / np.bincount(labels)).sum() / (values @ values))


def _varies(values: Floats) -> bool:
    return bool(np.fmin.reduce(values) < np.fmax.reduce(values) or np.ptp(np.isnan(values) * 1))
