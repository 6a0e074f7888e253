"""A fitted model with a sample of rows: what every picture of it is drawn from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamlda.analysis.evaluation import require_model
from streamlda.analysis.significance import anova
from streamlda.engine.applying import Application
from streamlda.engine.class_stats import ClassStats
from streamlda.engine.execution import Execution
from streamlda.engine.passes import Batches, require_labels, run, use_of
from streamlda.engine.sampling import Drawn, Sampler, smallest_by_class
from streamlda.errors import InputError, listing, unknown_name
from streamlda.features.bases.basis import Basis
from streamlda.features.blocks import Block
from streamlda.features.encoding import Encoding
from streamlda.models.answers.predictors import LinearPredictor, Predictor
from streamlda.report.plot.canvas import Palette
from streamlda.report.plot.class_scatter import ClassScatter, Points
from streamlda.rows.batch import Batch
from streamlda.sources.read import as_source
from streamlda.sources.source import Source
from streamlda.stats.labels import Coded, locate
from streamlda.stats.moments import Floats, Indices, Moments

MOST_ROWS = 5_000

# Limits on what a pass holds. Each worker has its own copies of a value while it merges them.
_MOST_HELD, _MOST_VALUES, _BYTES_A_VALUE = 50_000, 8_000_000, 64
_SPARSE_WIDTH = 200
_MAPPED = "This model keeps no statistics of its input features"


@dataclass(frozen=True)
class ClassSampler(Sampler):
    """Takes equally many rows of each `coloured` class of a model, and a few of every other."""

    predictor: Predictor
    coloured: Indices
    others_size: int

    @classmethod
    def of(
        cls, predictor: Predictor, coloured: Indices, source: Source, execution: Execution
    ) -> "ClassSampler":
        require_labels(source)
        count, others = len(predictor.classes), len(predictor.classes) - len(coloured)
        width = _SPARSE_WIDTH if source.is_sparse else max(source.n_features, 1)
        room = min(_MOST_HELD, min(_MOST_VALUES, execution.budget // _BYTES_A_VALUE) // width)
        share = MOST_ROWS // 2 if others else MOST_ROWS
        size = max(min(share // len(coloured), room // count), 1)
        few, use = max(share // max(others, 1), 1), use_of(predictor.encoding)
        return cls(size, 0, True, predictor, coloured, few, use=use, hashes=True)

    def reduce(self, batches: Batches) -> Drawn:
        classes = self.predictor.classes
        return super().reduce(Batches(_numbered(classes, batch) for batch in batches))

    def sample(self, drawn: Drawn) -> "Sample | None":
        """Return the result of a pass as a sample, unless no row has one of the classes."""
        if drawn is None:
            return None
        batch, keys = drawn
        assert batch.y is not None
        class_index = batch.y.decoded()
        is_kept = np.isin(class_index, self.coloured)
        is_kept[smallest_by_class(batch.y.codes, keys, self.others_size)] = True
        if not len(kept := np.flatnonzero(is_kept & (class_index >= 0))):
            return None
        batch = batch.take(kept)
        weights = np.ones(len(batch)) if batch.weights is None else batch.weights
        return Sample(batch, self.predictor, class_index[kept], weights)


@dataclass(frozen=True)
class Sample:
    """Rows with the index of each one's class among the model's, and its weight."""

    batch: Batch
    predictor: Predictor
    class_index: Indices
    weights: Floats

    def __len__(self) -> int:
        return len(self.batch)

    @property
    def encoding(self) -> Encoding:
        return self.predictor.encoding

    def thinned(self, most: int) -> "Sample":
        if len(self) <= most:
            return self
        kept = np.sort(np.random.default_rng(0).permutation(len(self))[:most])
        parts = self.batch.take(kept), self.predictor, self.class_index[kept], self.weights[kept]
        return Sample(*parts)

    def apply(self, method: Callable[[Block], NDArray], width: int = 0) -> NDArray:
        """Return a method of the predictor, applied to every row."""
        # The sample over-weights rare classes, so its share of unseen levels is not reported.
        application = Application(self.encoding, method, width or self.predictor.width)
        return application.answer(self.batch, Batches(()))

    def project(self, matrix: Floats) -> Floats:
        """Return (X − the training average) @ matrix."""
        centre = self.encoding.centre
        return self.apply(lambda block: block.project(centre, matrix))

    def back_project(self, values: Floats) -> Floats:
        """Return (X − the training average)ᵀ @ values."""
        blocks, centre = self.encoding.blocks(self.batch), self.encoding.centre
        return np.asarray(sum(block.back_project(centre, values[at]) for at, block in blocks))

    def features(self, index: Indices) -> Floats:
        """Return some features as dense columns."""
        selector = np.zeros((len(self.encoding.centre), len(index)))
        selector[index, range(len(index))] = 1
        return self.project(selector) + self.encoding.centre[index]

    def scatter(self, coordinates: Floats) -> ClassScatter:
        """Return the classes in some coordinates of these rows."""
        points = Points(coordinates, self.class_index, self.weights)
        return ClassScatter.measured(points, len(self.predictor.classes))

    def weighed_as(self, sizes: Floats) -> Floats:
        """Return row weights under which each class that is present has its given size."""
        held = np.bincount(self.class_index, self.weights, len(sizes))
        return self.weights * sizes[self.class_index] / held[self.class_index]


def _numbered(classes: NDArray, batch: Batch) -> Batch:
    """Label rows by class index. Unknown labels, of which there may be any number, share −1."""
    if batch.y is None or not len(batch):
        return batch
    return replace(batch, y=Coded.from_dictionary(batch.y.codes, locate(batch.y.values, classes)))


class MomentsFrom(Enum):
    """Where the covariances of a few features come from, in order of preference."""

    TRAINING = auto()
    SAMPLE = auto()
    # With neither, the features are taken as uncorrelated within a class.
    VARIANCES = auto()


def optional_source(X: Any, y: Any) -> Source | None:
    if X is None and y is not None:
        raise InputError("y was given without X. Give both, a source, or neither.")
    return None if X is None else as_source(X, y)


@dataclass(frozen=True)
class PlotData:
    """A model, its statistics and colours, and a sample if rows were given.

    "Features" here are those that the model reads, before any kernel or block mapping.
    """

    model: Any
    predictor: Predictor
    stats: ClassStats
    palette: Palette
    sample: Sample | None = None

    @classmethod
    def of(
        cls, model: Any, X: Any = None, y: Any = None, classes: Iterable[Any] | None = None
    ) -> "PlotData":
        require_model(model, "A plot")
        predictor, stats = model.predictor(), model.stats_
        data = cls(model, predictor, stats, Palette.of(stats.classes, stats.counts, classes))
        source = optional_source(X, y)
        return data if source is None else data.with_rows(source, Execution(model.n_jobs))

    def with_rows(self, source: Source, execution: Execution) -> "PlotData":
        sampler = ClassSampler.of(self.predictor, self.palette.shown, source, execution)
        if (sample := sampler.sample(run(source, sampler, execution).result)) is None:
            raise InputError(
                f"{source.name}: no row has one of the model's classes "
                f"({listing(self.predictor.classes)}). "
                "Check that the label is the column it was fitted on."
            )
        return replace(self, sample=sample)

    @property
    def n_classes(self) -> int:
        return len(self.predictor.classes)

    @property
    def n_directions(self) -> int:
        """The number of directions along which the class means differ; 0 if it does not project."""
        if self.predictor.linear is None:
            return 0
        return int(np.count_nonzero(self.predictor.linear.directions.eigenvalues))

    def linear(self) -> LinearPredictor:
        if self.predictor.linear is None:
            raise InputError(
                f"{self.model.name} has no discriminant directions to plot. "
                "Use plot.regions or plot.histograms, or fit LDA."
            )
        if not self.n_directions:
            raise InputError("The class means coincide, so there is no direction to plot.")
        return self.predictor.linear

    def rows(self, reason: str) -> Sample:
        if self.sample is None:
            raise InputError(f"{reason}, so it needs rows. Pass X and y, or a source.")
        return self.sample

    def along_directions(self, index: Sequence[int]) -> ClassScatter:
        """Return the classes along some of Fisher's directions, counted from 0."""
        predictor, chosen = replace(self.linear(), n_components=max(index) + 1), list(index)
        if self.sample is not None:
            return self.sample.scatter(self.sample.apply(predictor.project)[:, chosen])
        covariances = np.tile(np.eye(len(chosen)), (self.n_classes, 1, 1))
        return ClassScatter(predictor.directions.positions[:, chosen], covariances)

    def direction_name(self, index: int) -> str:
        values = self.linear().directions.eigenvalues
        share = f" ({values[index] / values.sum():.1%} of the separation)"
        return f"LD{index + 1}{share if self.n_directions > 1 else ''}"

    @property
    def encoding(self) -> Encoding:
        return self.predictor.encoding

    @property
    def basis(self) -> Basis | None:
        return self.predictor.mapping

    @cached_property
    def names(self) -> list[str]:
        encoding = self.encoding
        names = encoding.layout.names
        return names if encoding.subset is None else [names[j] for j in encoding.subset]

    def feature_index(self, feature: int | str) -> int:
        name = feature
        if isinstance(feature, int | np.integer) and self._trained is not None:
            known = self.stats.feature_names
            name = known[feature] if 0 <= feature < len(known) else feature
        elif isinstance(feature, int | np.integer) and 0 <= feature < len(self.names):
            return int(feature)
        if name not in self.names:
            raise unknown_name("feature", name, self.names, "In this model")
        return self.names.index(str(name))

    @cached_property
    def _trained(self) -> Indices | None:
        """Where the features are among those of the statistics; None if those are of a mapping."""
        encoding, layout = self.encoding, self.stats.layout
        if self.basis is not None:
            return None
        if not layout.named:
            return np.arange(layout.n_features) if encoding.subset is None else encoding.subset
        return np.array([layout.positions[feature] for feature in encoding.layout.features])

    @property
    def knows_features(self) -> bool:
        """Whether the statistics, or else the sample, can rank the features."""
        return self.basis is None or (
            self.sample is not None and len(set(self.sample.class_index)) > 1
        )

    def moments(self, index: Indices) -> tuple[Moments, MomentsFrom]:
        """Return the moments of a few features with their covariances, and where they are from."""
        if self._trained is not None:
            moments = self.stats.moments.select(self._trained[index])
            if moments.keeps != "diagonal":
                detail = "per_class" if moments.kept is not None else moments.keeps
                return moments.as_products(detail), MomentsFrom.TRAINING
            if self.sample is None:
                products = moments.squares[:, :, None] * np.eye(len(index))
                return replace(moments, keeps="per_class", products=products), MomentsFrom.VARIANCES
        sample = self.rows(_MAPPED)
        stats = ClassStats(per_class=True)
        stats.partial_fit(
            sample.features(index), sample.class_index, sample.weighed_as(self.stats.counts)
        )
        return self._of_all_classes(stats), MomentsFrom.SAMPLE

    def _of_all_classes(self, stats: ClassStats) -> Moments:
        order = np.full(self.n_classes, -1)
        order[stats.classes] = np.arange(len(stats.classes))
        return stats.moments.with_classes(order)

    @cached_property
    def fisher_scores(self) -> Floats:
        """Each feature's between-class over its within-class scatter; NaN if it is constant."""
        stats, index = self.stats, self._trained
        if index is None:
            sample, index = self.rows(_MAPPED), np.arange(len(self.names))
            stats, weights = ClassStats(diagonal=True), sample.weighed_as(self.stats.counts)
            for at, block in self.encoding.blocks(sample.batch, len(index)):
                stats.partial_fit(
                    block.centred(self.encoding.centre), sample.class_index[at], weights[at]
                )
        scores = anova(stats).fisher_scores
        return np.where((scores > 0) | stats.moments.squares.any(axis=0), scores, np.nan)[index]

    @cached_property
    def is_level(self) -> NDArray[np.bool_]:
        """Whether each feature is a category's level or a missing flag."""
        layout = self.encoding.layout
        if not layout.named:
            return np.zeros(len(self.names), bool)
        return np.array([feature.role != "value" for feature in layout.features])

    def best_features(self, count: int) -> Indices:
        """Return features that vary, best first; numbers before levels, which plot as stripes."""
        scores = self.fisher_scores
        order = np.lexsort((-scores, self.is_level))
        return order[~np.isnan(scores[order])][:count]

    def along_features(self, index: Indices) -> ClassScatter:
        """Return the classes along some features, in their own units."""
        if self.sample is not None:
            return self.sample.scatter(self.sample.features(index))
        moments = self.moments(index)[0]
        return ClassScatter(moments.means, class_covariances(moments))


def class_covariances(moments: Moments) -> Floats:
    """Return each class's covariance if it is held, or else the pooled one for each."""
    if moments.keeps == "per_class":
        weights = np.where(moments.weights > 0, moments.weights, 1)
        return moments.class_scatter() / weights[:, None, None]
    return np.tile(moments.scatter() / moments.weights.sum(), (moments.n_classes, 1, 1))
