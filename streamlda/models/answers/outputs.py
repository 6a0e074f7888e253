"""A model's answers for a batch, as the table that goes into an output file."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamlda.engine.applying import Application
from streamlda.engine.passes import Batches, EachBatch, use_of
from streamlda.errors import InputError
from streamlda.features.blocks import Block
from streamlda.models.answers.explanations import Explainer
from streamlda.models.answers.predictors import as_records, largest_in_rows
from streamlda.rows.batch import Batch
from streamlda.solve.decisions import posteriors
from streamlda.solve.thresholds import ThresholdRule, as_threshold, positive_index


@dataclass(frozen=True)
class Output(ABC):
    predictor: Any

    @abstractmethod
    def _answer(self, block: Block) -> NDArray: ...

    @abstractmethod
    def _columns(self, answers: NDArray, X: Any) -> dict[str, Any]: ...

    @cached_property
    def _application(self) -> Application:
        return Application(self.predictor.encoding, self._answer, self._working_width)

    @property
    def width(self) -> int:
        """The size of one row's answers, counted in 8-byte numbers."""
        empty = self._application.empty()
        return math.ceil(math.prod(empty.shape[1:]) * empty.itemsize / 8)

    @property
    def _working_width(self) -> int:
        return self.predictor.width

    def reducer(self) -> EachBatch[pa.Table]:
        """Return the reducer that gives each batch's kept columns and answers."""
        use = use_of(self.predictor.encoding, labelled=False)
        return EachBatch(self._table, self.width, use=use)

    def _table(self, batch: Batch, batches: Batches) -> pa.Table:
        kept = pa.table({}) if batch.extra is None else batch.extra
        columns = self._columns(self._application.answer(batch, batches), batch.X)
        names = [*kept.column_names, *columns]
        return pa.table([*kept.columns, *columns.values()], names=names)

    def empty(self, keep: Sequence[str]) -> pa.Table:
        kept = {name: pa.array([], pa.string()) for name in keep}
        return pa.table(kept | self._columns(self._application.empty(), pa.table({})))


@dataclass(frozen=True)
class Predictions(Output):
    """A column `prediction`, and those that the options ask for.

    Attributes
    ----------
    proba : `proba_<class>` for each class.
    threshold : chooses a class from this probability up, as `as_threshold` reads it.
    positive : of two classes, the one that a bare threshold, `score` and the reasons' effects are
        about. The second by default.
    scores : `score`, the log odds of one of two classes, or `score_<class>` for each.
    distance : `distance`, the squared Mahalanobis distance from the nearest class mean.
    top : `top<i>` and `top<i>_proba` for this many classes.
    reasons : gives the columns of each row's strongest reasons.
    """

    proba: bool = False
    threshold: float | str | None = None
    positive: str | None = None
    scores: bool = False
    distance: bool = False
    top: int | None = None
    reasons: "Reasons | None" = None

    def __post_init__(self) -> None:
        count = len(self.predictor.classes)
        if self.top is not None and self.top > count:
            raise InputError(f"--top is {self.top:,}, but this model has only {count:,} classes.")
        # Refuse a bad class or threshold before any row is read.
        _ = self._positive, self._rule

    @cached_property
    def _positive(self) -> int:
        return positive_index(self.positive, self.predictor.classes, default=1)

    @property
    def _sign(self) -> int:
        """Turns the log odds of the second class into those of the positive one."""
        return 1 if self._positive else -1

    @cached_property
    def _rule(self) -> ThresholdRule | None:
        if self.threshold is None:
            return None
        classes = self.predictor.classes
        return ThresholdRule(as_threshold(self.threshold, classes, self._positive), classes)

    @property
    def _working_width(self) -> int:
        whitened = len(self.predictor.encoding.centre) if self.distance else 0
        explained = 0 if self.reasons is None else self.reasons.explainer.width
        return max(self.predictor.width, whitened, explained)

    def _answer(self, block: Block) -> NDArray[np.void]:
        predictor, parts = self.predictor, {}
        if self.proba or self.scores or self.top or self.threshold is not None:
            scores = predictor.scores(block)
            parts["chosen"] = (self._rule or predictor).choose_from(scores)
            if self.scores:
                parts["scores"] = predictor.decision_from(scores) * self._sign
            if self.top:
                parts["top"] = predictor.top_from(scores, self.top)
            if self.proba:
                parts["proba"] = posteriors(scores)
        else:
            parts["chosen"] = predictor.choose(block)
        if self.distance:
            parts["distance"] = predictor.nearest(block)
        if self.reasons is not None:
            parts["reasons"] = self.reasons.of(block)
        return as_records(len(block), **parts)

    def _labels(self, positions: NDArray, mask: NDArray | None = None) -> pa.Array:
        return pa.DictionaryArray.from_arrays(positions.astype(np.int32), self._classes, mask)

    @cached_property
    def _classes(self) -> pa.Array:
        return pa.array(self.predictor.classes)

    def _by_class(self, prefix: str, values: NDArray) -> dict[str, NDArray]:
        names = (f"{prefix}_{label}" for label in self.predictor.classes.tolist())
        return dict(zip(names, values.T, strict=True))

    def _columns(self, answers: NDArray, X: Any) -> dict[str, Any]:
        columns = {"prediction": self._labels(answers["chosen"])}
        if self.proba:
            columns |= self._by_class("proba", answers["proba"])
        if self.scores:
            scores = answers["scores"]
            columns |= {"score": scores} if scores.ndim == 1 else self._by_class("score", scores)
        if self.distance:
            columns["distance"] = answers["distance"]
        for rank, top in enumerate(answers["top"].T if self.top else (), 1):
            columns[f"top{rank}"] = self._labels(top["position"])
            columns[f"top{rank}_proba"] = top["proba"]
        if self.reasons is not None:
            for rank, reason in enumerate(answers["reasons"].T, 1):
                is_idle = reason["effect"] == 0
                names, cells = self.reasons.described(X, reason, is_idle)
                columns[f"reason{rank}"], columns[f"reason{rank}_value"] = names, cells
                columns[f"reason{rank}_effect"] = reason["effect"] * self._sign
                columns[f"reason{rank}_toward"] = self._labels(reason["toward"], is_idle)
        return columns


@dataclass(frozen=True)
class Reasons:
    """Finds up to `count` columns that moved each row's log odds most, in either direction."""

    explainer: Explainer
    count: int

    def of(self, block: Block) -> NDArray[np.void]:
        """Return the `column`, `name`, `effect` and `toward` of each reason, strongest first."""
        found = self.explainer(block)
        count = min(self.count, len(self.explainer.positions))
        columns = largest_in_rows(np.abs(found["values"]), count)
        effects = np.take_along_axis(found["values"], columns, axis=1)
        toward = np.where(effects > 0, found["toward"][:, None], found["against"][:, None])
        names = columns
        for j, text in enumerate(self.explainer.texts):
            words = found["words"][:, [j]]
            is_word = (columns == text) & (words >= 0)
            names = np.where(is_word, len(self.explainer.columns) + words, names)
        return as_records(columns.shape, column=columns, name=names, effect=effects, toward=toward)

    @cached_property
    def _names(self) -> pa.Array:
        """The columns, and after them the features, such as "message has panic"."""
        explainer = self.explainer
        features = explainer.predictor.encoding.layout.names if explainer.texts else []
        return pa.array([*explainer.columns, *features], pa.string())

    def described(self, X: Any, reasons: NDArray, is_idle: NDArray) -> tuple[pa.Array, pa.Array]:
        """Return the name of each row's reason and its column's value as text, or nulls if idle."""
        columns, names = reasons["column"], pa.array(reasons["name"], mask=is_idle)
        cells, order = [pa.array([], pa.string())], [np.empty(0, np.intp)]
        for column in np.unique(columns):
            rows = np.flatnonzero(columns == column)
            cells.append(_as_text(self.explainer.cells(X, column, rows)))
            order.append(rows)
        positions = pa.array(np.argsort(np.concatenate(order)), mask=is_idle)
        return self._names.take(names), pa.concat_arrays(cells).take(positions)


def _as_text(cells: pa.Array) -> pa.Array:
    if not pa.types.is_nested(cells.type):
        return cells.cast(pa.string())
    return pa.array([cell if cell is None else str(cell) for cell in cells.to_pylist()], "string")


@dataclass(frozen=True)
class Projections(Output):
    """Columns `ld1`, `ld2`, ..."""

    def _answer(self, block: Block) -> NDArray:
        return self.predictor.project(block)

    def _columns(self, answers: NDArray, X: Any) -> dict[str, Any]:
        return {f"ld{number}": column for number, column in enumerate(answers.T, 1)}
