"""`ClassStats`: the statistics that users hold, add rows to, combine and save."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamlda import archive
from streamlda.engine.accumulate import column_warnings, with_source, with_unseen
from streamlda.engine.accumulator import Accumulator, Tally, pack, require_memory, unpack
from streamlda.engine.checkpoint import Packed
from streamlda.engine.execution import Execution
from streamlda.engine.passes import require_labels
from streamlda.errors import InputError, listing, quoted, warn
from streamlda.features.encoder import Encoder
from streamlda.features.encoding import Encoding
from streamlda.features.options import Features, as_features
from streamlda.output.locking import SavedFile, taking_turns
from streamlda.output.tables import ROWS, Section, Tabular, label_texts
from streamlda.rows.names import match_names
from streamlda.sources.incremental.ledger import Ledger
from streamlda.sources.read import as_source
from streamlda.sources.source import Source
from streamlda.stats.layout import Family, Kind, Layout
from streamlda.stats.moments import Floats, Keeps, Moments
from streamlda.stats.statistics import Statistics
from streamlda.storage import PathLike


def _frozen(values: NDArray) -> NDArray:
    view = values.view()
    view.flags.writeable = False
    return view


class ClassStats(Tabular):
    """Per-class counts, means and centred sums of outer products, which merge exactly.

    Parameters
    ----------
    per_class : bool
        Keep a scatter matrix for each class, as QDA needs, and not just their sum.
    diagonal : bool
        Keep variances only, in O(Kd) memory.
    features : Features, optional
        How table columns become numbers.

    Attributes
    ----------
    classes : ndarray of shape (K,)
        The labels seen, sorted.
    feature_names : list of str
        The d features, after encoding.
    n_rows, n_features : int
        The rows that counted, and d.
    counts : ndarray of shape (K,)
        Each class's total weight.
    means, sums : ndarray of shape (K, d)
        Of each class, weighted.
    scatter : ndarray of shape (d, d)
        The within-class sum of centred outer products.
    class_scatter : ndarray of shape (K, d, d)
        The same for each class, with `per_class`.
    outer_products : ndarray
        The sum of outer products about zero, for each class with `per_class`.

    Examples
    --------
    >>> monday = ClassStats().partial_fit([[0.0], [2.0]], ["a", "a"])
    >>> tuesday = ClassStats().partial_fit([[4.0], [7.0]], ["a", "b"])
    >>> (monday + tuesday).means.tolist()
    [[2.0], [7.0]]
    """

    # NumPy scalars must defer to __rmul__.
    __array_ufunc__ = None
    loaded_from: SavedFile | None = None

    def __init__(
        self, per_class: bool = False, *, diagonal: bool = False, features: Features | None = None
    ) -> None:
        if per_class and diagonal:
            raise InputError("Choose per_class or diagonal: variances are always kept per class.")
        keeps: Keeps = "per_class" if per_class else "diagonal" if diagonal else "pooled"
        self._state = Accumulator(keeps, Encoder(as_features(features)))

    @classmethod
    def of(cls, state: Accumulator) -> Self:
        stats = cls.__new__(cls)
        stats._state = state
        return stats

    @classmethod
    def keeping(cls, keeps: Keeps, features: Features | None = None) -> Self:
        """Return statistics of no rows, with the detail that a model's `keeps` names."""
        return cls.of(Accumulator(keeps, Encoder(as_features(features))))

    def copy(self) -> Self:
        copied = self.of(self._state)
        copied.loaded_from = self.loaded_from
        return copied

    def holding(self, statistics: Statistics) -> Self:
        """Return a copy with `statistics` in place of its own."""
        return self.of(self._state.holding(statistics))

    def __getstate__(self) -> dict[str, Accumulator]:
        return {"_state": self._state.settled()}

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        execution: Execution | None = None,
    ) -> Self:
        """Add rows, in place. If they are refused, nothing changes.

        Parameters
        ----------
        X, y, sample_weight
            As in `accumulate`.

        Returns
        -------
        self
            The statistics with the rows added.
        """
        source, before = as_source(X, y, sample_weight), self._learning_state()
        require_labels(source)
        execution = execution or Execution()
        if source.is_small and execution.checkpoint is None:
            source = source.prepared(before.learning_use)
            batch = source.only_batch()
            after = before.add(batch, execution, borrowed=True)
            if before.layout is None and "units" in (reading := source.reading()):
                after = replace(after, ledger=after.ledger.read_as(reading))
            return self._become(after, [*batch.log.warnings])
        return self._become(*with_source(before, source, execution))

    def update(self, source: Source, *, execution: Execution | None = None) -> Self:
        """Add the rows of a source's files that these statistics have not seen, in place.

        A file is known by its content: a log that grew is read from where it stopped, and one that
        was renamed or compressed is not read again. If the update is refused, nothing changes.

        Parameters
        ----------
        source : Source
            Files from `read`, which may include those already seen.

        Returns
        -------
        self
            The statistics with the rows added.
        """
        before = self._learning_state()
        return self._become(*with_unseen(before, as_source(source), execution or Execution()))

    def _learning_state(self) -> Accumulator:
        if self.features.needs_sample:
            raise InputError(
                "clip needs limits that are fixed before the first chunk. Use fit, or give the "
                "limits: those of a fitted model are in model.stats_.features."
            )
        return self._state

    def _become(self, after: Accumulator, messages: list[str]) -> Self:
        if after.layout is not self._state.layout:
            old = column_warnings(self._state.layout, self.features)
            messages += [m for m in column_warnings(after.layout, self.features) if m not in old]
        for message in messages:
            warn(message)
        return self._take(after)

    def _take(self, state: Accumulator) -> Self:
        self._state = state
        if self.loaded_from is not None:
            self.loaded_from = self.loaded_from._replace(updated=True)
        return self

    def merge(self, *others: "ClassStats") -> Self:
        """Combine the rows of several statistics, changing none of them.

        Parameters
        ----------
        *others : ClassStats
            Their classes and columns are matched by name.

        Returns
        -------
        ClassStats
            The statistics of all the rows, as ``self + other`` gives them.
        """
        total, partial_columns = self._state, list[str]()
        for other in others:
            self._check_joinable(other)
            total.ledger.require_apart(other.ledger)
            theirs = other._state
            new, lacked = total.absent_columns(theirs), theirs.absent_columns(total)
            total = total.with_empty(new).merge(theirs.with_empty(lacked), Execution())
            partial_columns += new + lacked
        names = listing(dict.fromkeys(partial_columns))
        message = f"Only some of the files have {names}. In the others the values count as missing."
        return self.copy()._become(total, [message] if partial_columns else [])

    def _check_joinable(self, other: object) -> None:
        if not isinstance(other, ClassStats):
            raise InputError(f"Statistics combine with statistics, not {type(other).__name__}.")
        if self.n_rows and other.n_rows:
            self.features.check_joins(other.features, (side.layout for side in (self, other)))
            _require_one_clock(self, other)
            _require_one_clock(other, self)

    def __add__(self, other: "ClassStats") -> Self:
        return self.merge(other) if isinstance(other, ClassStats) else NotImplemented

    def __sub__(self, other: "ClassStats") -> Self:
        """Return the statistics without the rows of `other`, unless that would be inexact."""
        if not isinstance(other, ClassStats):
            return NotImplemented
        self._check_joinable(other)
        ledger = self.ledger.without(other.ledger)
        left = self._state.without(other._state, Execution())
        return self.copy()._take(replace(left, ledger=ledger))

    def __radd__(self, other: object) -> Self:
        return self.copy() if isinstance(other, int) and other == 0 else NotImplemented

    def __mul__(self, factor: float) -> Self:
        """Return the statistics with every row's weight multiplied by `factor`."""
        if not isinstance(factor, Real):
            return NotImplemented
        if not 0 < factor < np.inf:
            raise InputError(f"Statistics can be scaled only by a positive number, not {factor}.")
        if not self.n_rows:
            return self.copy()
        weights = self.moments.weights
        largest = float(max(weights.sum(), self.moments.squares.sum()))
        if not (float(weights.sum()) * float(factor) > 1e-290 and largest * float(factor) < np.inf):
            raise InputError(
                f"Scaling by {factor:g} would take the weights, which add up to "
                f"{weights.sum():g}, out of the range of float64."
            )
        peaks = {name: peak * float(factor) for name, peak in self._state.peaks.items()}
        assert self._state.reduced is not None
        scaled = self._state.holding(self._state.reduced.reweighted(float(factor)))
        return self.copy()._take(replace(scaled, peaks=peaks))

    __rmul__ = __mul__

    def select(self, features: Iterable[int | str] | NDArray) -> Self:
        """Narrow the statistics to some features, reading no rows.

        Parameters
        ----------
        features : list of int or str, or mask
            The features by position or by name. A column's name stands for all its features.

        Returns
        -------
        ClassStats
            New statistics of those features.

        Examples
        --------
        >>> stats = ClassStats().partial_fit([[0.0, 1.0], [2.0, 5.0]], ["a", "a"])
        >>> stats.select([1]).means.tolist()
        [[3.0]]
        """
        return self.holding(self.statistics.select(self.layout.find(features)))

    def pack(self, keep_rows: bool = False) -> Packed:
        """Return a JSON header and arrays. Wide statistics that hold rows keep only variances."""
        if self.n_rows and self.moments.kept is not None and not keep_rows:
            return pack(self._as_products("diagonal"))
        return pack(self._state)

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: dict[str, NDArray]) -> Self:
        return cls.of(unpack(header, arrays))

    def _as_products(self, keeps: Keeps) -> Accumulator:
        return self._state.holding(
            replace(self.statistics, moments=self.moments.as_products(keeps))
        )

    def save(
        self,
        path: PathLike,
        *,
        keep_rows: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the statistics to one file, atomically.

        Parameters
        ----------
        path : str or path
            A local path or an fsspec URL. `load` reads it back.
        keep_rows : bool
            Whether wide statistics, which are held as centred rows, are saved as those. Otherwise
            they become the much larger matrix of their products.
        storage_options : dict, optional
            Passed to fsspec for a URL, and never saved.
        """
        state = self._state
        if self.n_rows and self.moments.kept is not None and not keep_rows:
            try:
                require_memory(
                    Execution(), self.keeps, len(self.classes), self.layout.n_features, None
                )
            except InputError as error:
                raise InputError(
                    f"{error} Or save the centred rows, with keep_rows=True."
                ) from None
            state = self._as_products(self.keeps)
        header, arrays = pack(state)
        with self.saving(path, storage_options):
            archive.write(path, header | {"kind": "ClassStats"}, arrays, storage_options)

    @contextmanager
    def saving(self, path: PathLike, options: Mapping[str, Any] | None) -> Iterator[None]:
        """Keep an update from being saved over another one of the file that both loaded."""
        if self.loaded_from is None or not self.loaded_from.is_at(path):
            yield
            return
        with taking_turns(path):
            if self.loaded_from.updated:
                self.loaded_from.require_unchanged(path, options)
            yield
            self.loaded_from = SavedFile.at(path, options)

    @property
    def accumulator(self) -> Accumulator:
        """The immutable value that holds the rows so far. `of` is the way back."""
        return self._state

    @property
    def statistics(self) -> Statistics:
        state = self._state
        if state.waiting:
            self._state = state = state.settled()
        if state.usable is None:
            raise InputError("These statistics hold no rows yet.")
        return state.usable

    @property
    def moments(self) -> Moments:
        return self.statistics.moments

    @property
    def layout(self) -> Layout:
        return self.statistics.layout

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.features, self.layout, self.moments.centred_means()[0])

    @property
    def features(self) -> Features:
        """The encoding choices, with what a first pass has fixed. Give them to other shards."""
        return self._state.encoder.features

    @property
    def keeps(self) -> Keeps:
        return self._state.keeps

    @property
    def per_class(self) -> bool:
        return self.keeps == "per_class"

    @property
    def tally(self) -> Tally:
        return self._state.tally

    @property
    def reading(self) -> dict[str, Any]:
        """The options of `read` with which the latest rows were read."""
        return dict(self._state.ledger.reading)

    @property
    def ledger(self) -> Ledger:
        return self._state.ledger

    @property
    def nbytes(self) -> int:
        return self._state.nbytes

    @property
    def n_rows(self) -> int:
        return self._state.n_rows

    @property
    def n_features(self) -> int:
        return 0 if (layout := self._state.usable_layout) is None else layout.n_features

    @property
    def classes(self) -> NDArray:
        """The labels seen, sorted."""
        return _frozen(self._state.classes)

    @property
    def feature_names(self) -> list[str]:
        return self.layout.names

    @property
    def counts(self) -> Floats:
        """Each class's total weight: its number of rows, if there are no weights."""
        return _frozen(self.moments.weights)

    @property
    def means(self) -> Floats:
        return _frozen(self.moments.means)

    @property
    def scatter(self) -> Floats:
        """Σ w (x − class mean)(x − class mean)ᵀ over all rows, (d, d)."""
        return _frozen(self.moments.scatter())

    @property
    def class_scatter(self) -> Floats:
        """The scatter of each class, (K, d, d). It needs `per_class`."""
        return _frozen(self.moments.class_scatter())

    @property
    def sums(self) -> Floats:
        """Σ w x for each class, (K, d)."""
        return self.means * self.counts[:, None]

    @property
    def outer_products(self) -> Floats:
        """Σ w x xᵀ, not centred: (K, d, d) with `per_class`, or else (d, d) over all rows."""
        if self.per_class:
            return self.class_scatter + self.sums[:, :, None] * self.means[:, None, :]
        return self.scatter + self.sums.T @ self.means

    def sections(self, limit: int | None = ROWS) -> list[Section]:
        """Return the sizes, and each class's count and means of up to `limit` features."""
        facts = {"rows": self.n_rows, "features": self.n_features, "classes": len(self.classes)}
        sizes = Section.of_facts("Statistics", facts | {"keeps": self.keeps.replace("_", " ")})
        if not self.n_rows:
            return [sizes]
        names = self.feature_names[:limit]
        values = [label_texts(self.classes), self.counts, *self.means[:, :limit].T]
        note = f"These are the first {len(names):,} features." * (len(names) < self.n_features)
        means = Section.of("Means", dict(enumerate(values)), limit, note=note)
        # A feature may be called "class", so the headings are no keys.
        return [sizes, replace(means, columns=("class", "count", *names))]

    def __repr__(self) -> str:
        return (
            f"<ClassStats: {self.n_rows:,} rows, {self.n_features:,} features, "
            f"{len(self.classes):,} classes ({listing(self.classes, 5)}), "
            f"{self.keeps.replace('_', ' ')}>"
        )


def _require_one_clock(old: ClassStats, new: ClassStats) -> None:
    """The first release took Parquet's INT96 times as they are stored, whatever the `timezone`."""
    if new.features.is_first_edition or not old.features.is_first_edition:
        return
    if old.features.timezone in (None, "UTC") or all(r.is_text for r in old.ledger.receipts):
        return
    for column, own in match_names(list(new.layout.kinds), list(old.layout.kinds)).items():
        if new.layout.kinds[column].zone and old.layout.kinds[own] == Kind(Family.TIMESTAMP):
            raise InputError(
                f"One side comes from a release that left Spark's times in UTC, so the hours of "
                f"{quoted(column)} may not line up. Give the new shards its `features` (--like on "
                "the command line), or fit its rows again."
            )
