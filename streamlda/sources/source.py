"""`Source`: rows that can be cut into partitions, whatever holds them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any

import pyarrow as pa

from streamlda.errors import InputError
from streamlda.rows.batch import Batch, Skip
from streamlda.sources.partitions import Partition, Plan
from streamlda.sources.scan import Use
from streamlda.sources.splits import Holdout, Split

SMALL_BYTES = 4 << 20
# A table yielded by a loop over a source carries these in its schema's metadata.
WEIGHT_KEY, ZONE_KEY = b"streamlda.weight", b"streamlda.timezone"


class Source(ABC):
    """Lazy rows with their labels. `streamlda.read` makes one.

    Pass it to `fit`, `predict` or `evaluate`, or loop over it: ``for X, y in source``. X is an
    Arrow table, or an array if the source is one, and y is a NumPy array.

    Attributes
    ----------
    name : str
        The input as messages name it, without any secret that its URL holds.
    n_rows : int or None
        The most rows it can give, if that is known without reading them.
    rereadable : bool
        False for a pipe or a stream, which can be read only once.

    Examples
    --------
    >>> import pyarrow as pa
    >>> from streamlda import read
    >>> source = read(pa.table({"ms": [12, 15, 950], "slow": [0, 0, 1]}), label="slow")
    >>> for X, y in source:
    ...     print(X.column_names, y)
    ['ms'] [0 0 1]
    """

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def rereadable(self) -> bool:
        return True

    @property
    def is_from_files(self) -> bool:
        """Whether `name` is the user's own, and not a description such as "the table"."""
        return False

    @property
    def is_sparse(self) -> bool:
        return False

    @property
    def skips_bad_rows(self) -> bool:
        return False

    @property
    @abstractmethod
    def has_labels(self) -> bool: ...

    @property
    @abstractmethod
    def n_rows(self) -> int | None:
        """The most rows it can give, if that is known without reading them."""

    @property
    @abstractmethod
    def n_features(self) -> int:
        """The fewest features it will give."""

    @property
    @abstractmethod
    def size(self) -> int | None:
        """Its size in bytes, for the progress bar."""

    @property
    def is_small(self) -> bool:
        """Whether the rows are in memory and too few to share among threads."""
        return False

    @abstractmethod
    def partitions(self, plan: Plan) -> Iterator[Partition]:
        """Yield the partitions in row order. The same plan always gives the same partitions."""

    @abstractmethod
    def prepared(self, use: Use) -> "Source":
        """Return the source as that use needs it."""

    @abstractmethod
    def signature(self) -> dict[str, Any]:
        """Return what must be unchanged for a checkpoint to be resumed, by name."""

    def reading(self) -> dict[str, Any]:
        """Return the options of `read` that made this source, for a model to remember."""
        return {}

    def settle(self, column: str) -> bool:
        """Look further for the type of a column that has none yet. Return whether it now has."""
        return False

    def with_label(self, label: str, among: Sequence[str]) -> "Source":
        """Return the rows under one of several labels, none of whose columns is a feature."""
        raise InputError(f"{self.name} has no named columns. Give its labels as an array, Y.")

    def with_labels(self, labels: Sequence[str]) -> "Source":
        """Return the same rows and features, with each of those labels in `Batch.labels`."""
        return self.with_label(labels[0], labels)

    @property
    def last_label(self) -> int | None:
        """Which of several labels a text file's line may end in, and so be cut short in."""
        return None

    def lazy_partitions(self, plan: Plan) -> list[Any] | None:
        """Return a Dask collection's partitions as delayed objects, or None for other sources."""
        return None

    def map(self, change: Callable[[Batch], Batch], note: str = "") -> "Source":
        """Return a source whose batches pass through `change`, which `note` identifies."""
        return MappedSource(self, change, note)

    def split(self, share: float, seed: int = 0) -> "tuple[Source, Source]":
        """Hold out some rows, by a stable hash of each one's group or else its position.

        Parameters
        ----------
        share : float
            About this share of the rows is held out.
        seed : int
            Another seed holds out other rows.

        Returns
        -------
        train, test : Source
            The two sides, which are as lazy as this source.

        Examples
        --------
        >>> import pyarrow as pa
        >>> from streamlda import read
        >>> source = read(pa.table({"x": range(1000), "y": [0, 1] * 500}), label="y")
        >>> train, test = (sum(len(y) for _, y in side) for side in source.split(0.2))
        >>> train + test, round(test, -2)
        (1000, 200)
        """
        if not 0 < share < 1:
            raise InputError(f"The share to hold out must be between 0 and 1, not {share!r}.")
        return self.sides(Holdout(share, seed))

    def sides(self, split: Split) -> "tuple[Source, Source]":
        """Return the rows that a split leaves for training, and those that it holds out."""
        return _Side.of(self, split, held=False), _Side.of(self, split, held=True)

    def only_batch(self) -> Batch:
        """Return all the rows of a source that `is_small`."""
        [partition] = self.partitions(Plan(batch_bytes=16 * SMALL_BYTES))
        [batch] = partition.batches()
        return batch

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for partition in self.prepared(Use()).partitions(Plan()):
            for batch in partition.batches():
                if len(batch):
                    yield _with_weights(batch), None if batch.y is None else batch.y.decoded()

    def __repr__(self) -> str:
        return f"<Source {self.name}>"


def _with_weights(batch: Batch) -> Any:
    """A loop hands on only X and y, so the weights travel inside X."""
    if batch.weights is None or not isinstance(batch.X, pa.Table):
        return batch.X
    table = batch.X.append_column(WEIGHT_KEY.decode(), pa.array(batch.weights))
    return table.replace_schema_metadata({**(table.schema.metadata or {}), WEIGHT_KEY: b""})


@dataclass(frozen=True, repr=False)
class MappedSource(Source):
    """Another source's batches, changed. With `use`, the inner source is always read that way."""

    inner: Source
    change: Callable[[Batch], Batch]
    note: str = ""
    use: Use | None = None
    width: int | None = None

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def rereadable(self) -> bool:
        return self.inner.rereadable

    @property
    def is_from_files(self) -> bool:
        return self.inner.is_from_files

    @property
    def is_sparse(self) -> bool:
        return self.width is None and self.inner.is_sparse

    @property
    def skips_bad_rows(self) -> bool:
        return self.inner.skips_bad_rows

    @property
    def has_labels(self) -> bool:
        return self.inner.has_labels

    @property
    def n_rows(self) -> int | None:
        return self.inner.n_rows

    @property
    def n_features(self) -> int:
        return self.inner.n_features if self.width is None else self.width

    @property
    def size(self) -> int | None:
        return self.inner.size

    def prepared(self, use: Use) -> Source:
        own = use if self.use is None else replace(self.use, reading=use.reading)
        return replace(self, inner=self.inner.prepared(own))

    def settle(self, column: str) -> bool:
        return self.inner.settle(column)

    def with_label(self, label: str, among: Sequence[str]) -> Source:
        return replace(self, inner=self.inner.with_label(label, among))

    def with_labels(self, labels: Sequence[str]) -> Source:
        return replace(self, inner=self.inner.with_labels(labels))

    @property
    def last_label(self) -> int | None:
        return self.inner.last_label

    def _inner_plan(self, plan: Plan) -> Plan:
        return plan if self.width is None else plan.widened(self.inner.n_features, self.width)

    def partitions(self, plan: Plan) -> Iterator[Partition]:
        return map(methodcaller("map", self.change), self.inner.partitions(self._inner_plan(plan)))

    def lazy_partitions(self, plan: Plan) -> list[Any] | None:
        parts = self.inner.lazy_partitions(self._inner_plan(plan))
        return None if parts is None else wrap_lazily(parts, Partition.map, self.change)

    def reading(self) -> dict[str, Any]:
        return self.inner.reading()

    def signature(self) -> dict[str, Any]:
        inner = self.inner.signature()
        return inner | {"selection of rows": [*inner.get("selection of rows", []), self.note]}


@dataclass(frozen=True, repr=False, kw_only=True)
class _Side(MappedSource):
    split_by: Split
    held: bool

    @classmethod
    def of(cls, source: Source, split: Split, held: bool) -> "_Side":
        change = partial(_side_of, split, held)
        return cls(source, change, f"{split} {held}", split_by=split, held=held)

    def prepared(self, use: Use) -> Source:
        return self.of(self.inner.prepared(use), self.split_by.prepared(use), self.held)

    def _inner_plan(self, plan: Plan) -> Plan:
        return self.split_by.planned(plan)

    def reading(self) -> dict[str, Any]:
        return self.inner.reading() | self.split_by.reading(self.held)


def _side_of(split: Split, held: bool, batch: Batch) -> Batch:
    out = split.holds_out(batch)
    return batch.where(out, Skip.USED_FOR_TRAINING) if held else batch.where(~out, Skip.HELD_OUT)


@dataclass(frozen=True)
class Opaque:
    """A call that Dask neither looks into nor copies for each task."""

    function: Callable[..., Any]
    extra: tuple[Any, ...] = ()

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments, *self.extra)


def wrap_lazily(parts: list[Any], function: Callable[..., Any], *extra: Any) -> list[Any]:
    """Return `function(part, *extra)` for each delayed part, still delayed."""
    from dask import delayed

    call = delayed(Opaque(function, extra), pure=False)
    return [call(part) for part in parts]


def computed(parts: list[Any], plan: Plan) -> Iterator[Partition]:
    """Yield delayed partitions in order, a few at a time."""
    import dask

    for start in range(0, len(parts), plan.workers):
        yield from dask.compute(*parts[start : start + plan.workers])
