"""Solved models as frozen arrays that turn blocks of rows into answers. Workers get these."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from streamlda.errors import InputError
from streamlda.features.bases.basis import Basis
from streamlda.features.blocks import Block, Contrast
from streamlda.features.encoding import Encoding
from streamlda.solve.calibration import Calibration
from streamlda.solve.covariance_options import bad_option, is_count
from streamlda.solve.decisions import log_posteriors, log_priors, posteriors
from streamlda.solve.linear import Directions, LinearRule, LinearSolution, reduced_rule
from streamlda.solve.quadratic import QuadraticSolution
from streamlda.solve.screening import LinearScreen, Screened, first_largest
from streamlda.stats.moments import Floats, Indices

# Fewer rows do not repay the set-up of a screen.
_MANY_ROWS = 200
# NumPy is slow along short rows, so the scores of this few classes are held class by class.
_FEW_CLASSES = 32
# With a class mean this far from zero, as a squared distance, uncentred products lose digits.
_CANCELS = 1e5


@dataclass(frozen=True, eq=False, repr=False)
class Predictor(ABC):
    """What every fitted model can do with a block of encoded rows.

    Attributes
    ----------
    encoding : turns a batch into the blocks that the methods take.
    costs : (K, K) the cost of predicting class j for a row of class i, or None.
    mapping : turns those blocks into the features that were solved, or None if they are the same.
    calibration : turns raw scores into those that the model answers with, if they differ.
    """

    classes: NDArray
    encoding: Encoding
    priors: Floats
    costs: Floats | None
    mapping: Basis | None = field(default=None, kw_only=True)
    calibration: Calibration | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {len(self.classes):,} classes>"

    @property
    @abstractmethod
    def width(self) -> int:
        """The most numbers held for one row at a time, which sets the size of a block."""

    @property
    def linear(self) -> "LinearPredictor | None":
        """The same predictor, if it is linear in its features and so has directions."""
        return None

    @property
    def pooling(self) -> Floats | None:
        """(K,) the share of the pooled covariance in each class's, if classes have their own."""
        return None

    @property
    def unstable_classes(self) -> NDArray:
        """The classes whose own covariance is nearly singular."""
        return self.classes[:0]

    @abstractmethod
    def raw_scores(self, block: Block) -> Floats:
        """Return fresh Gaussian log posteriors, up to a constant for each row: (n, K)."""

    @abstractmethod
    def mahalanobis(self, block: Block) -> Floats:
        """Return the squared distance from each class mean: (n, K)."""

    def calibrated(self, raw_scores: Floats) -> Floats:
        """Return the scores that the model answers with. It may overwrite the raw ones."""
        if self.calibration is None:
            return raw_scores
        return self.calibration.under(self.priors, raw_scores)

    def scores(self, block: Block) -> Floats:
        """Return fresh log posteriors, up to a constant for each row: (n, K)."""
        return self.calibrated(self.raw_scores(block))

    def proba(self, block: Block) -> Floats:
        return posteriors(self.scores(block))

    def log_proba(self, block: Block) -> Floats:
        return log_posteriors(self.scores(block))

    def decision(self, block: Block) -> Floats:
        """Return the scores, or for two classes the log odds of the second."""
        return self.decision_from(self.scores(block))

    def decision_from(self, scores: Floats) -> Floats:
        return scores[:, 1] - scores[:, 0] if len(self.classes) == 2 else scores

    def choose(self, block: Block) -> Indices:
        """Return the index of the class of least expected cost. The first wins a tie."""
        is_plain = self.costs is None and self.calibration is None
        screened = self._screen(block) if is_plain and len(block) >= _MANY_ROWS else None
        if screened is None:
            return self.choose_from(self.scores(block))
        chosen, doubtful = screened
        if len(doubtful):
            chosen[doubtful] = self.choose_from(self.scores(Block(block.numbers[doubtful])))
        return chosen

    def choose_from(self, scores: Floats) -> Indices:
        """Return `choose` for scores that are already at hand."""
        if self.costs is None:
            return first_largest(scores)
        return (posteriors(scores.copy()) @ self.costs).argmin(axis=1)

    def labels(self, block: Block) -> NDArray:
        return self.classes.take(self.choose(block))

    def nearest(self, block: Block) -> Floats:
        """Return the squared distance from the nearest class mean: (n,)."""
        return self.mahalanobis(block).min(axis=1)

    def top(self, block: Block, k: int) -> NDArray[np.void]:
        """Return the `label` and `proba` of the k most probable classes, best first: (n, k)."""
        found = self.top_from(self.scores(block), k)
        return as_records(found.shape, label=self.classes[found["position"]], proba=found["proba"])

    def top_from(self, scores: Floats, k: int) -> NDArray[np.void]:
        """Return `top` for scores that are already at hand, with a `position` for each label."""
        count = len(self.classes)
        if not (is_count(k) and k <= count):
            raise bad_option("k", k, f"a whole number from 1 to the model's {count:,} classes")
        # Scores still differ where probabilities have rounded to zero.
        best = largest_in_rows(scores, k)
        proba = np.take_along_axis(posteriors(scores.copy()), best, axis=1)
        return as_records(best.shape, position=best, proba=proba)

    def _screen(self, block: Block) -> Screened | None:
        """Return the leading classes by a quicker route, if there is one for this block."""
        return None


@dataclass(frozen=True, eq=False, repr=False)
class LinearPredictor(Predictor):
    """A linear discriminant with its priors. `rule` and `directions` hold its arrays."""

    solution: LinearSolution
    n_components: int
    reduced_rank: int | None = None

    @property
    def width(self) -> int:
        return len(self.classes)

    @property
    def linear(self) -> "LinearPredictor":
        return self

    @cached_property
    def directions(self) -> Directions:
        return self.solution.directions(self.priors)

    @cached_property
    def rule(self) -> LinearRule:
        if self.reduced_rank is None:
            return self.solution.rule(self.priors)
        return reduced_rule(self.directions, self.priors, self.reduced_rank)

    @cached_property
    def _projection(self) -> tuple[Floats, Floats]:
        """The leading directions, with zeros for any asked for beyond the rank of the data."""
        count, directions = self.n_components, self.directions
        short = max(count - len(directions.origin), 0)
        scalings = np.pad(directions.scalings[:, :count], [(0, 0), (0, short)])
        return scalings, np.pad(directions.origin[:count], (0, short))

    def raw_scores(self, block: Block) -> Floats:
        scores = block.project(self.solution.centre, self.rule.weights)
        if len(self.classes) <= _FEW_CLASSES:
            scores = np.asfortranarray(scores)
        scores += self.rule.offsets
        return scores

    @cached_property
    def _single_screen(self) -> LinearScreen:
        return LinearScreen(self.rule, self.solution, np.float32)

    @cached_property
    def _double_screen(self) -> LinearScreen:
        return LinearScreen(self.rule, self.solution, np.float64)

    def _screen(self, block: Block) -> Screened | None:
        if not _is_dense(block):
            return None
        rows = block.numbers
        screened = self._single_screen(rows) if np.can_cast(rows.dtype, np.float32) else None
        return screened or self._double_screen(rows)

    def project(self, block: Block) -> Floats:
        """Return the rows along Fisher's directions: (n, n_components)."""
        scalings, origin = self._projection
        projected = block.project(self.solution.centre, scalings)
        projected -= origin
        return projected

    def contributions(self, block: Block, contrast: Contrast) -> Floats:
        """Return each column's share of the centred row times its weights: (n, columns)."""
        owners, subset = self.encoding.layout.feature_columns, self.encoding.subset
        owners = owners if subset is None else owners[subset]
        return block.shares(self.solution.centre, contrast, owners)

    def mahalanobis(self, block: Block) -> Floats:
        whitening, means = self.solution.whitening, self.solution.whitened_means
        if whitening is None:
            raise InputError(
                "Mahalanobis distances need the whole covariance, which this model does not hold. "
                "A model of few wide rows keeps it if saved with keep_rows=True. One of very many "
                "sparse columns never forms it: use distances between the rows of transform."
            )
        rows = whitening.apply(block.centred(self.solution.centre))
        distances = rows @ (-2 * means.T)
        distances += np.einsum("np,np->n", rows, rows)[:, None]
        distances += np.einsum("kp,kp->k", means, means)
        return distances.clip(0)


@dataclass(frozen=True, eq=False, repr=False)
class MappedPredictor(LinearPredictor):
    """Takes blocks of the input's features. Its `rule` and `directions` are in the basis's."""

    mapping: Basis = field(kw_only=True)

    @property
    def width(self) -> int:
        return max(super().width, self.mapping.width)

    def raw_scores(self, block: Block) -> Floats:
        return super().raw_scores(self.mapping.block(block))

    def project(self, block: Block) -> Floats:
        return super().project(self.mapping.block(block))

    def mahalanobis(self, block: Block) -> Floats:
        distances = super().mahalanobis(self.mapping.block(block))
        return distances + np.reshape(self.mapping.overshoot(block), (-1, 1))

    def contributions(self, block: Block, contrast: Contrast) -> Floats:
        return self.mapping.contributions(block, contrast, self.solution.centre)

    def _screen(self, block: Block) -> None:
        return None


@dataclass(frozen=True, eq=False, repr=False)
class QuadraticPredictor(Predictor):
    """A quadratic discriminant with its priors."""

    solution: QuadraticSolution

    @property
    def width(self) -> int:
        if (separated := self.solution.in_numbers) is not None:
            return int(separated.projection.shape[1])
        return max(self.solution.metric.width, len(self.solution.centre))

    @property
    def pooling(self) -> Floats:
        return self.solution.pooling

    @property
    def unstable_classes(self) -> NDArray:
        return self.classes[self.solution.unstable]

    @cached_property
    def _offsets(self) -> Floats:
        return log_priors(self.priors) - 0.5 * self.solution.log_determinants

    def raw_scores(self, block: Block) -> Floats:
        if (separated := self.solution.in_numbers) is None:
            scores = self.mahalanobis(block)
        else:
            scores = separated.distances(block.project(self.solution.centre, separated.projection))
        scores *= -0.5
        scores += self._offsets
        return scores

    @cached_property
    def _expanded(self) -> tuple[Floats, Floats, Floats] | None:
        terms = self.solution.expanded()
        return terms if terms is not None and terms[2].max() < _CANCELS else None

    def mahalanobis(self, block: Block) -> Floats:
        if type(block) is Block and sparse.issparse(block.numbers) and self._expanded:
            rows, (squared, linear, constant) = block.numbers.astype(float), self._expanded
            return (rows.multiply(rows) @ squared + rows @ linear + constant).clip(0)
        return self.solution.distances(block.centred(self.solution.centre))


def as_records(shape: int | tuple[int, ...], **fields: NDArray) -> NDArray[np.void]:
    """Return arrays that start with `shape` as one array, so that one pass can give them all."""
    depth = np.size(shape)
    records = np.empty(shape, [(k, v.dtype, v.shape[depth:]) for k, v in fields.items()])
    for name, values in fields.items():
        records[name] = values
    return records


def largest_in_rows(values: Floats, k: int) -> Indices:
    """Return the positions of each row's k largest values, largest first. The first wins a tie."""
    if values.shape[1] <= _FEW_CLASSES:
        return np.argsort(-values, axis=1, kind="stable")[:, :k]
    least = np.partition(values, -k, axis=1)[:, [-k]]
    above, level = values > least, values == least
    level &= level.cumsum(axis=1) <= k - above.sum(axis=1, keepdims=True)
    chosen = np.nonzero(above | level)[1].reshape(-1, k)
    order = np.argsort(-np.take_along_axis(values, chosen, axis=1), axis=1, kind="stable")
    return np.take_along_axis(chosen, order, axis=1)


def _is_dense(block: Block) -> bool:
    """Whether the block is one plain array, whose rows can be taken out as another block."""
    return type(block) is Block and isinstance(block.numbers, np.ndarray)
