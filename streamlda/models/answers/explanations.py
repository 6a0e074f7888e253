"""Each row's log odds, split among the input columns."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamlda.errors import InputError, unknown_name
from streamlda.features.bases.clustering import dense
from streamlda.features.blocks import Block, Contrast
from streamlda.models.answers.predictors import LinearPredictor, as_records
from streamlda.output.tables import ROWS, Result, Section
from streamlda.rows.names import match_names
from streamlda.sources.formats.cubes import is_cube
from streamlda.stats.moments import Floats, Indices

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Result):
    """The log odds of `toward` over `against`, which are ``base + values.sum(axis=1)``.

    Attributes
    ----------
    columns : list of str
        The input columns.
    values : ndarray of shape (n, columns)
        How far each column moved the log odds from those of the average training row.
    base : ndarray of shape (n,)
        The log odds of the average training row.
    toward, against : ndarray of shape (n,)
        Of two classes, always the second and the first. Of more, the predicted class and the most
        probable other one.
    words : dict of ndarray of shape (n,)
        For each text column, the word in each row that pushes hardest the way that the column
        does, or None if no word does.
    """

    columns: list[str]
    values: Floats
    base: Floats
    toward: NDArray
    against: NDArray
    words: dict[str, NDArray[np.object_]]

    def sections(self, limit: int | None = ROWS) -> list[Section]:
        if not isinstance(self.values, np.ndarray):
            # Showing a lazy result must not compute it.
            facts = {"columns": len(self.columns), "shape": str(self.values.shape)}
            return [Section.of_facts("Explanation", facts)]
        headings, values = self._by_heading(limit)
        note = "Each column's share of the log odds of toward over against."
        if limit is not None and len(self.columns) > limit:
            note += f" These are the first {limit:,} of {len(self.columns):,} columns."
        table = Section.of("Explanation", dict(enumerate(values)), limit, note=note)
        return [replace(table, columns=headings)]

    def to_pandas(self, table: str | None = None) -> "pandas.DataFrame":
        """Return toward, against, base, each column's share and each text's word, for every row."""
        import pandas

        if table not in (None, "explanation"):
            raise unknown_name("table", table, ["explanation"])
        if is_cube(self.values):
            raise InputError("This explains a cube. Use its values.to_dataframe().")
        headings, values = self._by_heading(None)
        return pandas.DataFrame(dict(enumerate(values))).set_axis(headings, axis=1)

    def _by_heading(self, limit: int | None) -> tuple[tuple[str, ...], list[NDArray]]:
        """The headings are no keys, as a column may be called "base"."""
        words = (f"{column} word" for column in self.words)
        firsts = map(np.asarray, (self.toward, self.against, self.base))
        values = [*firsts, *np.asarray(self.values).T[:limit], *self.words.values()]
        return ("toward", "against", "base", *self.columns[:limit], *words), values


class WordPushes(NamedTuple):
    """Each word's share of the rows, the class that it favours, and by how much.

    `strengths` ranks them, counting how many rows have each.
    """

    shares: Floats
    toward: Indices
    sizes: Floats
    strengths: Floats


@dataclass(frozen=True, eq=False)
class Explainer:
    """Explains blocks of rows by the model's input `columns`, and by `word_weights` if any."""

    predictor: LinearPredictor
    columns: list[str]
    word_weights: Floats | None = None

    @cached_property
    def texts(self) -> list[int]:
        """Where in `columns` the texts are whose words can be named."""
        texts = () if self.word_weights is None else self.predictor.encoding.layout.texts
        return [self.columns.index(text.column) for text in texts]

    @cached_property
    def positions(self) -> Indices:
        """Where in `columns` the predictor's own are, as it may read only some."""
        position = {column: at for at, column in enumerate(self.columns)}
        return np.array([position[name] for name in self.predictor.encoding.layout.columns])

    @property
    def width(self) -> int:
        return 3 * max(self.predictor.width, len(self.columns))

    def __call__(self, block: Block) -> NDArray[np.void]:
        """Return each row's part of an `Explanation`, with its classes by position."""
        predictor, rows = self.predictor, np.arange(len(block))
        raw = predictor.raw_scores(block)
        scores = predictor.calibrated(raw.copy())
        toward, against = self._rivals(scores)
        shares = predictor.contributions(block, Contrast(predictor.rule.weights.T, toward, against))
        log_odds = scores[rows, toward] - scores[rows, against]
        if predictor.calibration is not None:
            # Calibration bends the log odds, so every share takes its mean slope over the way.
            moved = shares.sum(axis=1)
            raw[rows, toward] -= moved
            start = predictor.calibrated(raw)
            with np.errstate(divide="ignore", invalid="ignore"):
                slope = (log_odds - start[rows, toward] + start[rows, against]) / moved
            shares *= np.where(np.isfinite(slope) & (slope >= 0), slope, 1)[:, None]
        values = np.zeros((len(rows), len(self.columns)))
        values[:, self.positions] = shares
        base = log_odds - shares.sum(axis=1)
        parts = {"values": values, "base": base, "toward": toward, "against": against}
        if self.texts:
            toward, against, _ = np.broadcast_arrays(toward, against, rows)
            signs = np.sign(values[:, self.texts])
            parts["words"] = self._strongest_words(block, toward, against, signs)
        return as_records(len(rows), **parts)

    def _strongest_words(
        self, block: Block, toward: Indices, against: Indices, signs: Floats
    ) -> Indices:
        """Return the feature of each row and text whose word pushes most as `signs` do, or −1."""
        assert self.word_weights is not None
        found = np.full(signs.shape, -1)
        for j, (words, own) in enumerate(block.texts):
            rows = np.repeat(np.arange(len(block)), np.diff(words.indptr))
            features = own.take(words.indices)
            pushes = self.word_weights[features, toward[rows]]
            pushes = (pushes - self.word_weights[features, against[rows]]) * signs[rows, j]
            most = np.zeros(len(block))
            np.maximum.at(most, rows, pushes)
            best = (pushes == most[rows]) & (pushes > 0)
            np.maximum.at(found[:, j], rows[best], features[best])
        return found

    def word_pushes(self) -> WordPushes:
        assert self.word_weights is not None
        encoding = self.predictor.encoding
        words = np.array(encoding.layout.words)
        weights, shares = self.word_weights[words], encoding.centre[words]
        # Against the mean of the other classes, which for two classes is the log odds.
        pushes = (weights.max(axis=1) - weights.mean(axis=1)) / (1 - 1 / weights.shape[1])
        strengths = pushes * np.sqrt((shares * (1 - shares)).clip(0))
        return WordPushes(shares, weights.argmax(axis=1), pushes, strengths)

    def labelled(self, block: Block) -> NDArray[np.void]:
        """Return the same records with the labels of the two classes."""
        found, classes = self(block), self.predictor.classes
        labels = {name: classes[found[name]] for name in ("toward", "against")}
        return as_records(
            len(found), **{name: found[name] for name in found.dtype.names or ()} | labels
        )

    def cells(self, X: Any, column: int, rows: Indices) -> pa.Array:
        """Return some rows of one of the `columns`, as a batch holds them."""
        if not isinstance(X, pa.Table):
            return pa.array(dense(X[rows[:, None], [column]]).ravel())
        name = self.columns[column]
        if self.predictor.encoding.layout.named:
            found = match_names([name], X.column_names).get(name)
        else:
            found = X.column_names[column] if X.num_columns == len(self.columns) else None
        return pa.nulls(len(rows)) if found is None else X[found].take(rows).combine_chunks()

    def _rivals(self, scores: Floats) -> tuple[Indices, Indices]:
        """Return the two classes to compare, for each row or once for all of them."""
        if scores.shape[1] == 2:
            return np.array([1]), np.array([0])
        chosen = self.predictor.choose_from(scores)
        others = np.nan_to_num(scores)
        others[np.arange(len(others)), chosen] = -np.inf
        return chosen, others.argmax(axis=1)
