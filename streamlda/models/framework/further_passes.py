"""Further passes that a model makes over labelled rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from streamlda.engine.collect import collect
from streamlda.engine.execution import Execution
from streamlda.engine.passes import Batches, Sum, T, run, use_of
from streamlda.errors import InputError
from streamlda.features.blocks import Block
from streamlda.features.encoder import class_targets, counted_rows, weighted_rows
from streamlda.features.encoding import Encoding
from streamlda.models.answers.predictors import Predictor
from streamlda.rows.batch import Batch
from streamlda.solve.decisions import posteriors
from streamlda.solve.linear import LinearSolution
from streamlda.sources.source import MappedSource, Source
from streamlda.stats.moments import Floats, Indices
from streamlda.stats.statistics import Statistics


def accuracy(source: Source, predictor: Predictor, execution: Execution) -> float:
    """Return the weighted share of rows predicted right. A label never seen counts as wrong."""
    count = Sum(partial(_count_right, predictor), use=use_of(predictor.encoding))
    right, total = run(source, count, execution).result
    if not total:
        raise InputError("There are no labelled rows with positive weight to score.")
    return float(right / total)


def _count_right(predictor: Predictor, batches: Batches) -> Floats:
    sums = np.zeros(2)
    for batch in map(weighted_rows, batches):
        truth, weights = class_targets(batch, predictor.classes, predictor.encoding.decimals)
        for rows, block in batches.blocks(predictor.encoding, batch, predictor.width):
            sums += weights[rows] @ (predictor.choose(block) == truth[rows]), weights[rows].sum()
    return sums


@dataclass(frozen=True)
class LabelledRows:
    """Passes over the labelled rows of a source, weighted as `statistics` are."""

    source: Source
    statistics: Statistics
    factors: Floats
    encoding: Encoding
    execution: Execution

    def scatter(self, vectors: Floats) -> Floats:
        """Return Sw @ vectors."""
        centre, means = self.statistics.moments.centred_means()
        reduce = partial(_scatter_times, self._reader, centre, means @ vectors, vectors)
        return self._sum(reduce, vectors.nbytes)

    def scatter_among(self, features: Indices) -> Floats:
        """Return Sw for some of the columns of a sparse matrix."""
        select = partial(_columns, self._reader, features)
        narrow = MappedSource(self.source, select, width=len(features))
        return collect(narrow, "pooled", None, self.execution).moments.scatter()

    def loss(self, solution: LinearSolution) -> float:
        """Return a multiple of the Brier score, which follows the error rate but has no ties."""
        weights = self.statistics.moments.weights
        rule = solution.rule(weights / weights.sum())
        matrix = np.ascontiguousarray(rule.weights)
        reduce = partial(_brier, self._reader, solution.centre, matrix, rule.offsets)
        return self._sum(reduce, 0) / float(weights.sum())

    def fourth_moment(self, basis: Floats | None, scale: Floats) -> float:
        """Return the mean of |((x − class mean) @ basis) * scale|⁴."""
        moments = self.statistics.moments
        reduce = partial(_fourth_powers, self._reader, *moments.centred_means(), basis, scale)
        return self._sum(reduce, 0) / float(moments.weights.sum())

    @property
    def _reader(self) -> "_Reader":
        return _Reader(self.encoding, self.statistics.classes, self.factors)

    def _sum(self, reduce: Callable[[Batches], T], size: int) -> T:
        reducer = Sum(reduce, use=use_of(self.encoding), result_bytes=size)
        return run(self.source, reducer, self.execution).result


@dataclass(frozen=True)
class _Reader:
    encoding: Encoding
    classes: np.ndarray
    factors: Floats

    def __call__(
        self, batches: Batches, dense: bool = False
    ) -> Iterator[tuple[Block, Indices, Floats]]:
        """Yield blocks with their class indices and weights. Other classes' rows weigh nothing.

        With `dense`, each block is small enough to be made dense.
        """
        for batch in (counted_rows(batch, self.encoding.features) for batch in batches):
            owners, weights = self.weighed(batch)
            for rows, block in self._blocks(batch, dense):
                yield block, owners[rows], weights[rows]

    def weighed(self, batch: Batch) -> tuple[Indices, Floats]:
        owners, weights = class_targets(batch, self.classes)
        return owners, weights * self.factors[owners] * (owners >= 0)

    def _blocks(self, batch: Batch, dense: bool) -> Iterator[tuple[slice, Block]]:
        if dense or not (sparse.issparse(batch.X) and self.encoding.takes_as_it_is(batch)):
            yield from self.encoding.blocks(
                batch, len(self.encoding.centre if dense else self.classes)
            )
            return
        # Every block costs a (d, K) array, so it needs about d rows to pay for that.
        step = batch.X.shape[1]
        for rows in (slice(start, start + step) for start in range(0, len(batch), step)):
            yield rows, Block(batch.X if len(batch) <= step else batch.X[rows])


def _columns(read: _Reader, features: Indices, batch: Batch) -> Batch:
    return replace(batch, X=batch.X[:, features], columns=None, weights=read.weighed(batch)[1])


def _scatter_times(
    read: _Reader, centre: Floats, means: Floats, vectors: Floats, batches: Batches
) -> Floats:
    total = np.zeros_like(vectors)
    for block, owners, weights in read(batches):
        residuals = block.project(centre, vectors)
        residuals -= means[owners]
        residuals *= weights[:, None]
        # Over all the rows, a class's residuals sum to zero, so any centre serves on this side.
        total += block.back_project(centre, residuals)
    return total


def _brier(
    read: _Reader, centre: Floats, matrix: Floats, offsets: Floats, batches: Batches
) -> float:
    total = 0.0
    for block, owners, weights in read(batches):
        errors = posteriors(block.project(centre, matrix) + offsets)
        errors[np.arange(len(errors)), owners] -= 1
        total += weights @ np.einsum("nk,nk->n", errors, errors)
    return total


def _fourth_powers(
    read: _Reader,
    centre: Floats,
    means: Floats,
    basis: Floats | None,
    scale: Floats,
    batches: Batches,
) -> float:
    total = 0.0
    for block, owners, weights in read(batches, dense=True):
        residuals = block.centred(centre)
        residuals -= means[owners]
        residuals = (residuals if basis is None else residuals @ basis) * scale
        total += weights @ np.einsum("nd,nd->n", residuals, residuals) ** 2
    return total
