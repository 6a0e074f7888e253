"""From a sample to a `FlexibleBasis`: what each column becomes, and the pilot model on that.

The pilot is a blend of boosted trees and softmax models, tuned on rows held from them all.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from streamlda.engine.sampling import BalancedSample
from streamlda.features.bases.basis import encoding_fields
from streamlda.features.bases.binning import Binning, Variables, quantile_cuts
from streamlda.features.bases.flexible import FlexibleBasis
from streamlda.features.bases.forest import LEAVES, Forest
from streamlda.features.blocks import Block, CodedBlock
from streamlda.features.encoding import Encoding
from streamlda.models.flexible.boosting import grow_forest
from streamlda.models.flexible.column_scores import additive_part
from streamlda.models.flexible.free_text import WordModel
from streamlda.models.flexible.many_levels import score_levels
from streamlda.models.framework.repeats import are_counts, patterns_of, without_copies, written_out
from streamlda.solve.softmax import Penalty, blend, log_loss, softmax, tuned_softmax
from streamlda.stats.moments import Floats, Indices

# The pass takes memory by the square of the features, and time by the square of the variables.
MOST_FEATURES, MOST_BINNED, CROSSED_TREES = 1500, 40, 4
BINS, FEWEST_BINS, MOST_BINS = 32, 6, 640
# With fewer rows none can be spared for tuning, and the pilot is a ridge on the plain columns.
FEWEST_ROWS = 64
# Folds are held out in turn until they have this many rows. There are five, or else eight.
HELD_ROWS, _FIVE_FOLD_ROWS = 3000, 2000
# The trees are shared out among the columns on this many rows.
_MEASURED_ROWS = 2000
# A contingency table is written out as about this many rows at most.
_COUNTED_ROWS = 50_000
WORD_FOLDS, LEVEL_FOLDS = 5, 10
# Where held rows say little, the trees' part in the blend grows with the rows toward this, and is
# half of it at this many.
_TREES_PART, _HALF_PART_ROWS = 0.6, 2500
# A sample of up to this many rows also gets a model whose bins are smoothed flat.
_LINEAR_ROWS, _RIGID = 20_000, 1e8


def learn_basis(
    sample: BalancedSample, encoding: Encoding, rooms: dict[str, int], seed: int, workers: int
) -> FlexibleBasis:
    """Return the basis of a sample with two classes or more, which `encoding` describes.

    `rooms` names the columns whose levels are scored, with the number of features that they share.
    """
    sample = _as_independent_rows(sample, encoding)
    rows = sample.rows
    assert rows.y is not None
    labels, classes = rows.y.codes.astype(np.intp), rows.y.values
    given = np.ones(len(rows)) if rows.weights is None else rows.weights
    blocks = [block for _, block in encoding.blocks(rows)]
    texts = _word_models(blocks, sample, given, seed, workers) if encoding.layout.texts else []
    word_weights = [text.weights for text in texts]
    variables = Variables(encoding.layout, word_weights)
    numbers, levels = map(np.hstack, zip(*map(variables.of, blocks), strict=True))
    del blocks
    # Their own rows would make the scores of words and levels look better than new rows find them.
    scored = slice(len(numbers) - sum(len(text.offsets) for text in texts), None)
    many = {
        j: rooms[v.column] for j, v in enumerate(encoding.layout.categories) if v.column in rooms
    }
    dealt = _dealt(labels, sample.groups, seed, LEVEL_FOLDS) if many else labels
    scored_levels, unbiased = score_levels(
        levels, variables.sizes, many, labels, given / given.mean(), dealt
    )
    numbers, own_levels = scored_levels.apply(numbers, levels)
    own_scores, levels = numbers[scored].copy(), own_levels.copy()
    if len(own_scores):
        numbers[scored] = np.vstack([text.unbiased for text in texts] + unbiased)
    # A level beside its score from the other folds would give away the labels of the row's own.
    levels[scored_levels.categories] = 0
    binning = Binning.of(numbers, given, len(own_scores))
    none, unset = np.zeros(0, np.int64), np.zeros(0)
    basis = FlexibleBasis(
        *encoding_fields(encoding),
        binning=binning,
        binned=none,
        bins=[],
        forest=Forest.of([]),
        crossed=none,
        classes=_saveable(classes),
        weights=unset,
        offsets=unset,
        rates=unset,
        declined=unset,
        word_weights=word_weights,
        scored_levels=scored_levels,
        tree_curves=unset,
        interactions=unset,
    )
    dense, fine = basis.binned_variables(numbers, levels)

    folds = _folds(labels, sample.groups, seed)
    # Penalties are measured in rows. With no folds, repeated rows can equal whole weights exactly.
    count = len(rows) if folds else len(np.unique(np.vstack([fine, labels]).T, axis=0))
    weights = given * (count / given.sum())
    if folds:
        basis = _with_bins(basis, fine, labels)
    sizes = (
        [len(edges) + 1 for edges in binning.edges],
        (scored_levels.sizes(variables.sizes) + 1).tolist(),
    )
    grow = partial(grow_forest, fine, *sizes, labels, weights, seed=seed)
    with ThreadPoolExecutor(workers) as pool:
        fitting = pool.submit(_additive, basis, dense.copy(), fine, labels, weights, folds)
        forests = list(pool.map(grow, folds))
        matrices, additive = fitting.result()

    base = np.log(np.bincount(labels, weights) / weights.sum())
    direct = _word_rules(texts, basis, scored.start, base)
    parts = np.array([0.0, 1.0, *[0.0] * len(texts)])
    if folds:
        boosted, held = np.zeros_like(additive[0]), np.any(folds, axis=0)
        for fold, forest in zip(folds, forests, strict=True):
            leaves = forest.leaves(np.ascontiguousarray(fine[:, fold]))
            boosted[:, fold] = forest.scores(leaves, len(classes)) + base[:, None]
        worded = (rule.T @ dense[: len(rule), held] + shift[:, None] for rule, shift in direct)
        scores = np.array([boosted[:, held], *additive[:, :, held], *worded])
        trees = _TREES_PART * len(rows) / (len(rows) + _HALF_PART_ROWS)
        usual = [trees, *_equal_parts(1 - trees, len(matrices)), *_equal_parts(1, len(texts))]
        parts = blend(scores, labels[held], weights[held], base, np.divide(usual, sum(usual)))
    additive_parts, word_parts = np.split(parts[1:], [len(matrices)])
    forest = Forest.of(forests).scaled(parts[0] / max(len(folds), 1))
    crossed = _crossed(forest)
    matrix = np.pad(np.tensordot(additive_parts, matrices, 1), [(0, LEAVES * len(crossed)), (0, 0)])
    # The sample has more than their share of the rare classes.
    offsets = (1 - additive_parts.sum()) * base + matrix[basis.parts.trees.start]
    offsets -= np.log(sample.rates)
    matrix[basis.parts.trees] = np.eye(len(classes))
    for part, (rule, shift) in zip(word_parts, direct, strict=True):
        matrix[: len(rule)] += part * rule
        offsets += part * (shift - base)
    for category in scored_levels.categories:
        unused = basis.parts.levels[len(basis.binned) + category]
        offsets += matrix[unused.start]
        matrix[unused] = 0
    if len(own_scores):
        numbers[scored] = own_scores
        dense, fine = basis.binned_variables(numbers, own_levels)
    basis = replace(basis, forest=forest, crossed=crossed, weights=matrix, offsets=offsets)
    coded = basis.coded(dense, fine)[0]
    scores = coded.times(matrix).T + offsets[:, None]
    residuals = -log_loss(scores + np.log(sample.rates)[:, None], labels, given)[1]
    residuals -= np.outer(residuals.sum(axis=1), given / given.sum())
    rates = _doubtful_rates(softmax(scores), weights / sample.rates[labels])
    few, standing = _measured_rows(labels, weights / sample.rates[labels], seed)
    some = dense.take(few, axis=1), fine.take(few, axis=1), labels[few]
    curves, interactions = additive_part(basis, *some, standing)
    declined = coded.transposed_times(residuals.T).copy()
    return replace(
        basis, rates=rates, declined=declined, tree_curves=curves, interactions=interactions
    )


def _as_independent_rows(sample: BalancedSample, encoding: Encoding) -> BalancedSample:
    """Return the sample with counts written out as rows, and copies folded into weights."""
    rows, layout = sample.rows, encoding.layout
    assert rows.y is not None
    if sample.groups is not None:
        return sample
    # Sums of random whole numbers tell which texts have the same words.
    keys = np.random.default_rng(0).integers(1 << 40, size=(len(layout.words), 1)).astype(float)
    variables = Variables(layout, [keys[: len(text.levels or ())] for text in layout.texts])
    found = (variables.of(block) for _, block in encoding.blocks(rows))
    numbers, levels = map(np.hstack, zip(*found, strict=True))
    patterns, labels = patterns_of([*numbers, *levels], len(rows)), rows.y.codes.astype(np.intp)
    given = np.ones(len(rows)) if rows.weights is None else rows.weights
    if are_counts(patterns, labels, given):
        kept, weights = written_out(given, _COUNTED_ROWS)
    else:
        measured = numbers[: len(numbers) - len(layout.texts)]
        kept, weights = without_copies(patterns, labels, given, measured)
    if len(kept) == len(rows):
        return sample
    return sample._replace(rows=replace(rows.take(kept), weights=weights))


def _word_models(
    blocks: list[Block], sample: BalancedSample, given: Floats, seed: int, workers: int
) -> list[WordModel]:
    assert sample.rows.y is not None
    labels = sample.rows.y.codes.astype(np.intp)
    folds = _dealt(labels, sample.groups, seed, WORD_FOLDS if len(labels) >= FEWEST_ROWS else 1)
    texts = zip(*(block.texts for block in blocks), strict=True)
    matrices = (sparse.vstack([words for words, _ in text], "csr") for text in texts)
    fit = partial(WordModel.fit, labels=labels, weights=given / given.mean(), folds=folds)
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(fit, matrices))


def _word_rules(
    texts: list[WordModel], basis: FlexibleBasis, first: int, base: Floats
) -> list[tuple[Floats, Floats]]:
    """Return each text's own model as weights (m, K) and offsets on the standardised numbers."""
    binning, rules = basis.binning, []
    for text in texts:
        own, classes = (
            slice(first, first + len(text.offsets)),
            np.eye(len(base))[-len(text.offsets) :],
        )
        scale, rule = binning.scale[own, None], np.zeros((len(binning.scale), len(base)))
        np.divide(classes, scale, out=rule[own], where=scale > 0)
        rules.append((rule, (binning.origin[own] + text.offsets) @ classes))
        first = own.stop
    return rules


def _dealt(labels: Indices, groups: Floats | None, seed: int, parts: int) -> Indices:
    """Return each row's part: of whole groups, or else with a like share of each class."""
    if groups is not None:
        return np.unique(groups, return_inverse=True)[1] % parts
    owners = np.empty(len(labels), np.intp)
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))
    owners[order] = np.arange(len(labels)) % parts
    return owners


def _measured_rows(labels: Indices, weights: Floats, seed: int) -> tuple[Indices, Floats]:
    """Return some rows of each class, however rare, and weights that stand for all the rows."""
    shuffled, counts = np.random.default_rng(seed).permutation(len(labels)), np.bincount(labels)
    by_class = np.split(shuffled[np.argsort(labels[shuffled], kind="stable")], counts.cumsum()[:-1])
    few = np.concatenate([rows[: _MEASURED_ROWS // len(counts) + 1] for rows in by_class])
    factors = np.bincount(labels, weights) / np.bincount(labels[few], weights[few])
    return few, weights[few] * factors[labels[few]]


def _equal_parts(total: float, count: int) -> list[float]:
    return [total / count for _ in range(count)]


def _saveable(classes: NDArray) -> NDArray:
    return classes.astype(str) if classes.dtype == object else classes


def _folds(labels: Indices, groups: Floats | None, seed: int) -> list[NDArray[np.bool_]]:
    """Return the rows to hold out in turn."""
    count = len(labels)
    if count < FEWEST_ROWS:
        return []
    parts = 8 if count > _FIVE_FOLD_ROWS else 5
    owners = _dealt(labels, groups, seed, parts)
    folds: list[NDArray[np.bool_]] = []
    for part in range(parts):
        left = np.bincount(labels[owners != part], minlength=labels.max() + 1)
        fold = (owners == part) & (left > 0)[labels]
        if fold.any() and sum(map(np.count_nonzero, folds)) < HELD_ROWS:
            folds.append(fold)
    return folds


def _with_bins(basis: FlexibleBasis, fine: NDArray[np.uint32], labels: Indices) -> FlexibleBasis:
    """Give bins to the numbers that say most of the class, as many as there is room for."""
    binning, n_classes = basis.binning, len(basis.classes)
    room = min(MOST_FEATURES - basis.size - LEAVES * CROSSED_TREES, MOST_BINS)
    tables = {}
    for number, edges in enumerate(binning.edges):
        size = len(edges) + 2
        table = np.bincount(labels * size + fine[number], minlength=n_classes * size)
        if (
            np.count_nonzero(table.reshape(-1, size).sum(axis=0)) > 2
            or table[size - 1 :: size].any()
        ):
            tables[number] = table.reshape(-1, size)
    count = min(len(tables), MOST_BINNED, max(room // FEWEST_BINS, MOST_BINNED // 4))
    most = int(np.clip(min(room // max(count, 1), len(labels) // 20), FEWEST_BINS, BINS))
    bins = {number: _coarse(table.sum(axis=0), most) for number, table in tables.items()}
    ranked = sorted(tables, key=lambda number: -_association(tables[number], bins[number]))
    binned = np.array(sorted(ranked[:count]), np.int64)
    return replace(basis, binned=binned, bins=[bins[number] for number in binned])


def _coarse(counts: Indices, most: int) -> NDArray[np.uint32]:
    """Return the bin of each fine bin. The last holds the gaps, which have a bin if they occur."""
    cuts = quantile_cuts(counts[:-1] / counts[:-1].sum(), most)
    bins = np.searchsorted(cuts, np.arange(len(counts) - 1))
    return np.append(bins, bins[-1] + (counts[-1] > 0)).astype(np.uint32)


def _association(table: Indices, bins: Indices) -> float:
    """Return Pearson's χ² of classes by bins."""
    observed = table @ np.eye(bins.max() + 1)[bins]
    expected = np.outer(observed.sum(axis=1), observed.sum(axis=0)) / observed.sum()
    return float(((observed - expected) ** 2 / expected.clip(1e-9)).sum())


def _additive(
    basis: FlexibleBasis,
    dense: Floats,
    fine: NDArray[np.uint32],
    labels: Indices,
    weights: Floats,
    folds: list[NDArray[np.bool_]],
) -> tuple[Floats, Floats]:
    """Return the weights (m, d, K) of the additive models, and their scores of the held rows.

    Few rows cannot tell a curve from noise, so there a model of straight lines stands beside it.
    """
    # The basis has no trees yet, so the first of their features can be the intercept.
    rows: CodedBlock = basis.coded(dense, fine)[0]
    dense[basis.parts.trees.start] = 1
    penalties: list[Penalty] = [partial(_penalty, basis)]
    if len(basis.binned) and len(labels) <= _LINEAR_ROWS:
        penalties.append(lambda ridge, _: _penalty(basis, ridge, _RIGID))
    fits = (tuned_softmax(rows, labels, weights, penalty, folds) for penalty in penalties)
    matrices, scores = map(np.array, zip(*fits, strict=True))
    return matrices, scores


def _penalty(basis: FlexibleBasis, ridge: float, smoothing: float) -> Floats:
    """Return a ridge on numbers and levels, and a penalty on the steps between adjacent bins."""
    parts, penalty = basis.parts, np.diag(np.full(basis.size, ridge))
    penalty[parts.trees.start, parts.trees.start] = 1e-3
    for at, bins in zip(parts.levels, basis.bins, strict=False):
        count = int(bins[-2]) + 1
        steps, own = np.diff(np.eye(count), axis=0), slice(at.start, at.start + count)
        # The last term holds their mean at zero, as the intercept has that job.
        penalty[own, own] = smoothing * count / BINS * steps.T @ steps + 1 / count
    return penalty


def _crossed(forest: Forest) -> Indices:
    """Return the trees whose leaves become features: early ones, as those hold the most."""
    return np.unique(np.linspace(0, min(len(forest) - 1, 24), CROSSED_TREES).astype(np.int64))[
        : len(forest)
    ]


def _doubtful_rates(proba: Floats, weights: Floats) -> Floats:
    """Return each class's mean probability, weighted by its variance, or its share if larger."""
    doubt = proba * (1 - proba) * weights + 1e-300
    return np.maximum(
        (doubt * proba).sum(axis=1) / doubt.sum(axis=1), proba @ weights / weights.sum()
    )
