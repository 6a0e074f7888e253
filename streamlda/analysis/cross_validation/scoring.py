"""The second pass of cross-validation: every setting's model scores the rows it did not see."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from streamlda.analysis.cross_validation.folds import Folds, sorted_into
from streamlda.analysis.outcomes import binary_log_losses, log_losses
from streamlda.analysis.roc import Ranking, Sketch
from streamlda.engine.execution import Execution
from streamlda.engine.passes import Batches, Sum, run
from streamlda.errors import InputError
from streamlda.features.bases.basis import Basis
from streamlda.features.blocks import Block
from streamlda.features.encoder import class_targets, counted_rows, weighted_rows
from streamlda.features.encoding import Encoding
from streamlda.features.options import Features
from streamlda.models.answers.predictors import LinearPredictor, Predictor
from streamlda.rows.batch import Batch
from streamlda.solve.screening import StackedScreen, are_first
from streamlda.sources.scan import Use
from streamlda.sources.source import Source
from streamlda.stats.moments import Floats, Indices

# The most scores held at once.
_MOST_SCORES = 5 << 18
# Every setting has its own sketches, so they are smaller than those of an evaluation.
_QUANTILES = 1 << 14
_SKETCH_BYTES = 3 * 16 * _QUANTILES


class Scores(NamedTuple):
    """For each of a scorer's m settings and n rows: whether it was right, and its log loss.

    `lost` counts the rows that are errors for want of a model of their class. `losses`, and the
    second class's `log_odds` against the first, are there only if scored in full.
    """

    right: NDArray[np.bool_]
    lost: int
    losses: Floats | None = None
    log_odds: Floats | None = None


class Scorer(Protocol):
    """The models of some `settings`, which are indices into the grid, for one fold."""

    @property
    def settings(self) -> list[int]: ...
    @property
    def classes(self) -> NDArray: ...
    @property
    def encoding(self) -> Encoding: ...
    @property
    def width(self) -> int: ...

    def __call__(self, block: Block, truth: Indices, weights: Floats, in_full: bool) -> Scores:
        """Score rows whose classes are `truth`, or −1. Rows in order of class are quickest."""


@dataclass(frozen=True, eq=False)
class SingleScorer:
    """Any one model."""

    settings: list[int]
    predictor: Predictor

    @property
    def classes(self) -> NDArray:
        return self.predictor.classes

    @property
    def encoding(self) -> Encoding:
        return self.predictor.encoding

    @property
    def width(self) -> int:
        return self.predictor.width

    def __call__(self, block: Block, truth: Indices, weights: Floats, in_full: bool) -> Scores:
        if not in_full:
            return Scores((self.predictor.choose(block) == truth)[None], _lost(truth))
        return self.compared(self.predictor.scores(block), truth, _lost(truth))

    def compared(self, scores: Floats, truth: Indices, lost: int) -> Scores:
        right = self.predictor.choose_from(scores) == truth
        log_odds = scores[:, 1] - scores[:, 0]
        return Scores(right[None], lost, log_losses(scores, truth)[0][None], log_odds[None])


@dataclass(frozen=True, eq=False)
class StackedScorer:
    """Linear rules on the same features.

    Attributes
    ----------
    mapping : the basis that the encoded rows pass through first, if there is one.
    weights, offsets : (d, m K) and (m K,), with the K classes of one setting together.
    """

    settings: list[int]
    classes: NDArray
    encoding: Encoding
    mapping: Basis | None
    centre: Floats
    weights: Floats
    offsets: Floats

    @classmethod
    def of(cls, setting: int, predictor: LinearPredictor) -> "StackedScorer":
        known = predictor.classes, predictor.encoding, predictor.mapping, predictor.solution.centre
        return cls([setting], *known, predictor.rule.weights, predictor.rule.offsets)

    @classmethod
    def joined(cls, stacks: "list[StackedScorer]") -> "StackedScorer":
        return replace(
            stacks[0],
            settings=[setting for stack in stacks for setting in stack.settings],
            weights=np.ascontiguousarray(np.hstack([stack.weights for stack in stacks])),
            offsets=np.concatenate([stack.offsets for stack in stacks]),
        )

    def joins(self, other: "StackedScorer") -> bool:
        """Whether both see a row as the same centred features."""
        ours, theirs = self.encoding, other.encoding
        arrays = [
            (side.centre, side.classes, side.encoding.centre, side.encoding.subset)
            for side in (self, other)
        ]
        return (
            self.mapping is other.mapping
            and (ours.features, ours.layout) == (theirs.features, theirs.layout)
            and all(map(np.array_equal, *arrays))
        )

    @property
    def width(self) -> int:
        # Most scores are float32, so twice as many fit.
        return max(len(self.offsets) // 2, 0 if self.mapping is None else self.mapping.width)

    def __call__(self, block: Block, truth: Indices, weights: Floats, in_full: bool) -> Scores:
        block = block if self.mapping is None else self.mapping.block(block)
        if in_full or type(block) is not Block or not isinstance(block.numbers, np.ndarray):
            return self._scored(block, truth, in_full)
        right, doubtful = self._screen(block.numbers, truth)
        if len(doubtful):
            again = self._scored(Block(block.numbers[doubtful]), truth[doubtful])
            right[:, doubtful] = again.right
        return Scores(right, _lost(truth))

    def _scored(self, block: Block, truth: Indices, in_full: bool = False) -> Scores:
        if len(self.classes) == 2:
            return self._scored_by_odds(block, truth, in_full)
        scores = block.project(self.centre, self.weights)
        scores += self.offsets
        count = len(self.settings)
        if scores.flags.f_contiguous and not in_full:
            return Scores(are_first(scores.T.reshape(count, -1, len(block)), truth), _lost(truth))
        scores = scores.reshape(len(block) * count, -1)
        right = truth == scores.argmax(axis=1).reshape(-1, count).T
        if not in_full:
            return Scores(right, _lost(truth))
        losses = log_losses(scores, truth.repeat(count))[0].reshape(-1, count).T
        return Scores(right, _lost(truth), losses)

    def _scored_by_odds(self, block: Block, truth: Indices, in_full: bool) -> Scores:
        """Two classes need only one score for each setting."""
        log_odds = block.project(self.centre, self.weights[:, 1::2] - self.weights[:, ::2]).T
        log_odds += (self.offsets[1::2] - self.offsets[::2])[:, None]
        right = (log_odds > 0).view(np.int8) == truth.astype(np.int8)
        if not in_full:
            return Scores(right, _lost(truth))
        return Scores(right, _lost(truth), binary_log_losses(log_odds, truth, 1), log_odds)

    @cached_property
    def _screen(self) -> StackedScreen:
        return StackedScreen(self.centre, self.weights, self.offsets, len(self.settings))


def scorer_of(setting: int, predictor: Predictor) -> Scorer:
    """Return a scorer that holds no more of the model than it needs."""
    if predictor.linear is not None and predictor.costs is None and not predictor.calibration:
        return StackedScorer.of(setting, predictor.linear)
    return SingleScorer([setting], predictor)


def stacked(scorers: list[Scorer]) -> list[Scorer]:
    """Return the same scorers, with stacks joined wherever they can be."""
    piles: list[list[StackedScorer]] = []
    for scorer in scorers:
        if not isinstance(scorer, StackedScorer):
            continue
        if pile := next((pile for pile in piles if pile[0].joins(scorer)), None):
            pile.append(scorer)
        else:
            piles.append([scorer])
    return [
        *(scorer for scorer in scorers if not isinstance(scorer, StackedScorer)),
        *map(StackedScorer.joined, piles),
    ]


def _lost(truth: Indices) -> int:
    return int(np.count_nonzero(truth < 0))


@dataclass
class Hits:
    """Weighted sums for G settings, F folds and K classes. Class K is any other label.

    Attributes
    ----------
    right_by_fold, right_by_class : (G, F) and (G, K + 1) the weight predicted right.
    by_fold, by_class : (F,) and (K + 1,) all the weight.
    loss, lost : (G,) the log loss, and the rows that had no model of their class.
    sketches : (G, 2) the log odds among each class's rows, if the AUC is wanted, or else (G, 0).
    """

    right_by_fold: Floats
    right_by_class: Floats
    by_fold: Floats
    by_class: Floats
    loss: Floats
    lost: Floats
    sketches: NDArray[np.object_]

    def __add__(self, other: "Hits") -> "Hits":
        return Hits(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def aucs(self) -> Floats:
        rankings = (Ranking.of(*pair) for pair in self.sketches)
        return np.array([np.nan if ranking is None else ranking.auc for ranking in rankings])


@dataclass(frozen=True)
class Scoring:
    """The scorers of each fold. With no `folds` there is one list, which leaves out each row."""

    scorers: list[list[Scorer]]
    folds: Folds | None
    n_settings: int
    classes: NDArray
    features: Features
    scoring: str

    def run(self, source: Source, execution: Execution) -> Hits:
        # A fold's model may use a column that has too many categories in all the rows together.
        encodings = (scorer.encoding for fold in self.scorers for scorer in fold)
        kinds = {name: kind for encoding in encodings for name, kind in encoding.kinds.items()}
        size = 8 * (self.n_settings + 1) * (len(self.classes) + len(self.scorers))
        size += self.n_settings * self._n_sketches * _SKETCH_BYTES
        use = Use(self.features, kinds or None)
        reducer = Sum(self.reduce, use=use, result_bytes=size, hashes=True, views=True)
        return run(source, reducer, execution).result

    @property
    def _n_sketches(self) -> int:
        return 2 * (self.scoring == "auc")

    def reduce(self, batches: Batches) -> Hits:
        count, sizes = self.n_settings, (len(self.scorers), len(self.classes) + 1)
        shapes = [*((count, size) for size in sizes), *((size,) for size in (*sizes, count, count))]
        sketches = np.full((count, self._n_sketches), Sketch())
        hits = Hits(*[*map(np.zeros, shapes), sketches])
        step = max(_MOST_SCORES // count, 1)
        for batch in batches:
            batch = weighted_rows(batch) if self.folds else training_rows(batch, self.features)
            if not len(batch):
                continue
            assert batch.y is not None
            folds = self.folds.of_batch(batch) if self.folds else np.zeros(len(batch), np.intp)
            for fold, rows in sorted_into(batch, folds, batch.y.codes, step):
                self._score(rows, fold, hits, batches)
        return hits

    def _score(self, batch: Batch, fold: int, hits: Hits, batches: Batches) -> None:
        """Add the scores on rows of one fold, which are in order of class."""
        assert batch.y is not None
        owners, weights = class_targets(batch, self.classes)
        codes = batch.y.codes
        starts = np.searchsorted(codes, np.arange(len(batch.y.values), dtype=codes.dtype))
        present, in_full = owners[starts], self.scoring in ("log_loss", "auc")
        np.add.at(hits.by_class, present, np.add.reduceat(weights, starts))
        hits.by_fold[fold] += weights.sum()
        for scorer in self.scorers[fold]:
            truth, settings = batch.y.positions_in(scorer.classes), np.array(scorer.settings)
            right, lost = np.empty((len(settings), len(batch)), bool), 0
            log_odds = np.empty((len(settings), len(batch) * bool(self._n_sketches)))
            for rows, block in batches.blocks(scorer.encoding, batch, scorer.width):
                scores = scorer(block, truth[rows], weights[rows], in_full)
                right[:, rows], lost = scores.right, lost + scores.lost
                if scores.losses is not None:
                    hits.loss[settings] += scores.losses @ weights[rows]
                if self._n_sketches:
                    log_odds[:, rows] = scores.log_odds
            for k in range(self._n_sketches):
                own = np.flatnonzero(owners == k)
                given = None if batch.weights is None else weights[own]
                for setting, odds in zip(settings, log_odds, strict=True):
                    hits.sketches[setting, k] += Sketch.of(odds[own], given, _QUANTILES)
            if batch.weights is None:
                sums = np.add.reduceat(right.view(np.uint8), starts, axis=1, dtype=np.uint32)
            else:
                sums = np.add.reduceat(right * weights, starts, axis=1)
            hits.right_by_class[np.ix_(settings, present)] += sums
            hits.right_by_fold[settings, fold] += sums.sum(axis=1)
            hits.lost[settings] += lost


def training_rows(batch: Batch, features: Features) -> Batch:
    """Return the rows that a fit counts, which are the ones that can be left out."""
    if batch.groups is not None:
        raise InputError(
            'folds="loo" leaves out one row, so the rest of its group would give it away. '
            "To leave out one group at a time, set folds to the number of groups."
        )
    return counted_rows(batch, features)
