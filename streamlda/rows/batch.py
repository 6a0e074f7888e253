"""Rows as a source delivers them, with the log of what happened on their way."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamlda.rows.hashing import Salt, text_keys, uniform
from streamlda.rows.origin import RowOrigin
from streamlda.rows.receipt import Receipt
from streamlda.rows.targets import LabelColumn
from streamlda.rows.values import MISSING_TEXT, SPELLING, NaValues, text_codes
from streamlda.stats.labels import Coded
from streamlda.stats.moments import Floats, Indices

MOST_WARNINGS = 20


class Skip(StrEnum):
    """Why rows were passed over. The values are shown to users and saved with models."""

    ABOVE_HEADER = "line above the header"
    REPEATED_HEADER = "repeated header"
    DIRECTIVE = "header line"
    EMPTY_ROW = "empty row"
    BAD_ROW = "bad row"
    FILTERED = "filtered out"
    NO_LABEL = "no label"
    NO_DATA = "no data"
    ZERO_WEIGHT = "zero weight"
    MISSING_NUMBER = "missing number"
    HELD_OUT = "held out"
    USED_FOR_TRAINING = "used for training"


@dataclass(frozen=True)
class ReadLog:
    """What happened while rows were read. Logs add up, and an empty one is false.

    Attributes
    ----------
    skipped : how many rows were passed over, by reason.
    warnings : messages for the user, each once.
    receipts : the files that have been read to their end.
    cut_labels : the label and the file of each last line that had no line end.
    bad_labels : how many of the rows that were skipped for a bad cell had each label.
    encoded_rows, unseen_levels : the rows that a fitted model encoded, and by column how many of
        those had a level that it never saw.
    late_columns : fields that lines have, and that the start of no file has shown.
    """

    skipped: Mapping[Skip, int] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    receipts: tuple[Receipt, ...] = ()
    cut_labels: tuple[tuple[str, str], ...] = ()
    bad_labels: Mapping[str, int] = field(default_factory=dict)
    encoded_rows: int = 0
    unseen_levels: Mapping[str, int] = field(default_factory=dict)
    late_columns: tuple[str, ...] = ()

    @property
    def unseen_shares(self) -> dict[str, float]:
        """`unseen_levels` as shares of the rows, largest first."""
        counts = Counter(self.unseen_levels).most_common()
        return {column: count / self.encoded_rows for column, count in counts}

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __add__(self, other: "ReadLog") -> "ReadLog":
        if not (self and other):
            return self or other
        return ReadLog(
            dict(Counter(self.skipped) + Counter(other.skipped)),
            tuple(dict.fromkeys(self.warnings + other.warnings))[:MOST_WARNINGS],
            self.receipts + other.receipts,
            tuple(dict(other.cut_labels + self.cut_labels).items()),
            dict(Counter(self.bad_labels) + Counter(other.bad_labels)),
            self.encoded_rows + other.encoded_rows,
            dict(Counter(self.unseen_levels) + Counter(other.unseen_levels)),
            tuple(dict.fromkeys(self.late_columns + other.late_columns))[:MOST_WARNINGS],
        )


@dataclass(frozen=True)
class Batch:
    """Some rows of a source. A batch with no rows may still carry a log.

    Attributes
    ----------
    X : a 2-D array, a CSR matrix, or an Arrow table. A format yields every column that it was
        asked for here, and its source leaves only the features.
    origin : where each row came from, for errors and for hashes of its position.
    extra : columns that are copied to the output. A format yields `Scan.as_written` here.
    groups : each row's group, which splits and folds keep together.
    log : what happened since the batch before. Whoever splits a batch must count it once.
    salt : tells apart rows at the same position in different files.
    na_values : the words that stand for a missing level or group.
    columns : the names of a matrix's columns, if they have any. They then match by name.
    labels : in place of y, several labels, each of which can become y.
    """

    X: Any
    y: Coded | None = None
    weights: Floats | None = None
    origin: RowOrigin = RowOrigin("X")  # noqa: RUF009
    extra: pa.Table | None = None
    groups: pa.Array | None = None
    log: ReadLog = ReadLog()
    salt: Salt = Salt()  # noqa: RUF009
    na_values: NaValues = MISSING_TEXT
    columns: tuple[str, ...] | None = None
    labels: tuple[LabelColumn, ...] = ()

    def __len__(self) -> int:
        return int(self.X.shape[0])

    def take(self, index: Indices, reason: Skip | None = None) -> "Batch":
        """Return the rows at `index`. With a `reason`, count the others as skipped."""
        log = self.log
        if reason is not None and len(index) < len(self):
            log += ReadLog({reason: len(self) - len(index)})
        return replace(
            self,
            X=_take(self.X, index),
            y=None if self.y is None else self.y.take(index),
            weights=None if self.weights is None else self.weights[index],
            origin=self.origin.take(index),
            extra=None if self.extra is None else self.extra.take(index),
            groups=None if self.groups is None else self.groups.take(index),
            log=log,
            labels=tuple(label.take(index) for label in self.labels),
        )

    def between(self, start: int, stop: int) -> "Batch":
        """Return a view of some rows' features, labels and weights."""
        rows = slice(start, stop)
        return Batch(
            self.X[rows],
            None if self.y is None else self.y.take(rows),
            None if self.weights is None else self.weights[rows],
            self.origin.after(start),
            salt=self.salt,
            na_values=self.na_values,
            columns=self.columns,
        )

    def where(self, keep: np.ndarray, reason: Skip) -> "Batch":
        return self if keep.all() else self.take(np.flatnonzero(keep), reason)

    def labelled_by(self, label: LabelColumn) -> "Batch":
        """Return the rows that have this label, with it as y."""
        if label.missing is None:
            return replace(self, y=label.coded(self.origin))
        present = np.flatnonzero(~label.missing)
        return self.take(present, Skip.NO_LABEL).labelled_by(label.take(present))

    def logged(self, log: ReadLog) -> "Batch":
        """Return the same rows, with `log` added to theirs."""
        return replace(self, log=self.log + log) if log else self

    def hashes(self, seed: int = 0, by_group: bool = True, edition: int = SPELLING) -> Floats:
        """Return a stable number in [0, 1) for each row, from its group or else its position."""
        if self.groups is None or not by_group:
            return self.salt.hashes(self.origin.positions(len(self)), seed, edition)
        codes, texts = text_codes(self.groups, na_values=self.na_values, spelling=edition)
        hashes = uniform(text_keys(texts), seed).take(codes)
        # The first edition took all the rows with no group for one group.
        alone = np.flatnonzero(np.array([text is None and edition > 1 for text in texts])[codes])
        hashes[alone] = self.salt.hashes(self.origin.positions(len(self))[alone], seed, edition)
        return hashes


def _take(X: Any, index: Indices) -> Any:
    if isinstance(X, np.ndarray) and X.flags.c_contiguous:
        return X.take(index, axis=0)
    # Arrow would check the same index again for every column.
    return pc.take(X, index, boundscheck=False) if isinstance(X, pa.Table) else X[index]
