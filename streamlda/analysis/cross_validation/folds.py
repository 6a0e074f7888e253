"""Which fold each row is in, and the first pass, which gives the statistics of each fold."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamlda.engine.accumulate import (
    Accumulation,
    column_warnings,
    completed,
    label_warnings,
    skip_warnings,
    without_cut_labels,
)
from streamlda.engine.accumulator import Accumulator
from streamlda.engine.class_stats import ClassStats
from streamlda.engine.execution import Execution, results_held
from streamlda.engine.passes import Batches, Reducer, Sum, run
from streamlda.errors import InputError
from streamlda.features.encoder import Encoder, weighted_rows
from streamlda.features.options import Features
from streamlda.models.framework.diagnostics import check_classes
from streamlda.rows.batch import Batch
from streamlda.sources.partitions import Plan
from streamlda.sources.read import as_source
from streamlda.sources.scan import Use
from streamlda.sources.source import Source
from streamlda.sources.splits import Split
from streamlda.stats.kernel.column_views import stable_order
from streamlda.stats.moments import Indices, Keeps

# A hash would fill the folds badly with no more groups, or rows, than this for each fold, and with
# no more than `_MOST_DEALT` it is affordable to keep them apart until all have been seen.
_FEW, _MOST_DEALT = 8, 4096
_ADVICE = "Use fewer folds or columns, or allow more memory."


def row_keys(batch: Batch, seed: int) -> NDArray[np.int64]:
    """Return each row's hash as a whole number.

    A fold goes by its remainder and a holdout by its size, so the two are independent.
    """
    return (batch.hashes(seed) * 2.0**53).astype(np.int64)


def _remainders(keys: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """NumPy divides by a constant several times as fast as it takes remainders."""
    return keys - keys // count * count


@dataclass(frozen=True)
class Folds:
    """The folds of one cross-validation, by a stable hash of each row's group or position.

    Attributes
    ----------
    count : int
        The number of folds, none of which is empty.
    seed : int
        The seed of the hash.
    remainders : tuple of int
        The fold of each remainder of the hash.
    dealt : tuple of (int, int)
        The fold of each hash, where the groups or rows were so few that they were dealt out.
    """

    count: int
    seed: int
    remainders: tuple[int, ...] = field(repr=False)
    dealt: tuple[tuple[int, int], ...] = field(default=(), repr=False)

    def assign(self, X: Any, y: Any = None, groups: Any = None) -> Indices:
        """Give the fold of each row.

        Parameters
        ----------
        X, y, groups
            The input that was cross-validated.

        Returns
        -------
        ndarray of shape (n,)
            From 0 to `count` − 1.
        """
        source = as_source(X, y, None, groups)
        parts = run(source, Sum(partial(_each_fold, self), hashes=True), Execution()).result
        return np.concatenate([np.empty(0, np.intp), *parts])

    def split(self, source: Source, fold: int) -> tuple[Source, Source]:
        """Give the two sides of one fold.

        Parameters
        ----------
        source : Source
            The source that was cross-validated.
        fold : int
            From 0 to `count` − 1.

        Returns
        -------
        train, test : Source
            The rows that the fold's model was trained on, and those it was scored on.
        """
        if not isinstance(source, Source) or fold not in range(self.count):
            raise InputError(
                f"split takes a source from read, and a fold from 0 to {self.count - 1}. "
                "For arrays, use assign."
            )
        return source.sides(_Fold(self, fold))

    def of_batch(self, batch: Batch) -> Indices:
        keys = row_keys(batch, self.seed)
        folds = np.take(self.remainders, _remainders(keys, len(self.remainders)))
        if self.dealt:
            known, given = np.array(self.dealt).T
            at = np.searchsorted(known, keys).clip(max=len(known) - 1)
            folds = np.where(known[at] == keys, given[at], folds)
        return folds


def sorted_into(
    batch: Batch, codes: Indices, within: Indices | None = None, longest: int | None = None
) -> Iterator[tuple[int, Batch]]:
    """Yield each code that occurs with its rows, which are in the order of `within` if given."""
    counts = np.bincount(codes)
    keys = codes if within is None else codes * (int(within.max()) + 1) + within
    # Taken all at once, each column is fetched from memory only once.
    ordered = replace(batch, extra=None, groups=None).take(stable_order(keys))
    ends, step = np.cumsum(counts).tolist(), longest or len(batch)
    for code in np.flatnonzero(counts).tolist():
        for start in range(ends[code] - counts[code], ends[code], step):
            yield code, ordered.between(start, min(start + step, ends[code]))


@dataclass(frozen=True)
class _Fold(Split):
    folds: Folds
    fold: int

    def holds_out(self, batch: Batch) -> NDArray[np.bool_]:
        return self.folds.of_batch(batch) == self.fold


def _each_fold(folds: Folds, batches: Batches) -> list[Indices]:
    return [folds.of_batch(batch) for batch in batches if len(batch)]


@dataclass(frozen=True)
class _Shares:
    """Accumulations by hash while `are_few`, and then by its remainder."""

    parts: dict[int, Accumulator]
    are_few: bool = True


@dataclass(frozen=True)
class _Sorting(Reducer[_Shares]):
    """What workers need to sort rows into shares and to merge those."""

    empty: Accumulator
    count: int
    seed: int
    execution: Execution

    def sized(self, source: Source, execution: Execution) -> Self:
        one_fold = Accumulation(self.empty, self.execution).sized(source, execution)
        empty, size = one_fold.empty, one_fold.result_bytes
        # Kept rows are shared out among the folds, whereas products are needed for each.
        if empty.has_many_rows or empty.keeps == "diagonal":
            size *= min(self.count, source.n_rows or self.count)
        what = f"The statistics of {self.count:,} folds"
        execution.require(results_held(1) * size, what, _ADVICE)
        return replace(self, empty=empty, result_bytes=size)

    def plan(self, source: Source, execution: Execution) -> Plan:
        return execution.plan(self.result_bytes, views=True, hashes=True, receipts=True)

    def reduce(self, batches: Batches) -> _Shares:
        counted = (batches.logged(weighted_rows(batch)) for batch in batches)
        shares = reduce(self._add, counted, _Shares({}))
        if shares.are_few:
            return shares
        return replace(shares, parts={key: part.settled() for key, part in shares.parts.items()})

    def merge(self, first: _Shares, second: _Shares) -> _Shares:
        if not (second.are_few and self._stay_few(first, second.parts)):
            first, second = self._by_remainder(first), self._by_remainder(second)
        parts = self._joined([*first.parts.items(), *second.parts.items()])
        return _Shares(parts, first.are_few)

    def _add(self, shares: _Shares, batch: Batch) -> _Shares:
        if not len(batch):
            return shares
        keys = row_keys(batch, self.seed)
        # The first rows nearly always settle it, with no sort of the whole batch.
        heads = (keys[: 2 * _FEW * self.count], keys)
        if all(shares.are_few and self._stay_few(shares, np.unique(head)) for head in heads):
            names, codes = np.unique(keys, return_inverse=True)
        else:
            shares, names, codes = self._by_remainder(shares), None, _remainders(keys, self.count)
        parts = dict(shares.parts)
        for code, rows in sorted_into(batch, codes):
            key = code if names is None else int(names[code])
            parts[key] = parts.get(key, self.empty).add(rows, self.execution)
        return _Shares(self._checked(parts), shares.are_few)

    def _stay_few(self, shares: _Shares, keys: Iterable[int]) -> bool:
        most = min(_FEW * self.count, max(_MOST_DEALT, self.count))
        return shares.are_few and len({*shares.parts, *keys}) <= most

    def _by_remainder(self, shares: _Shares) -> _Shares:
        if not shares.are_few:
            return shares
        parts = self._joined((key % self.count, part) for key, part in shares.parts.items())
        return _Shares(parts, are_few=False)

    def _joined(self, items: Iterable[tuple[int, Accumulator]]) -> dict[int, Accumulator]:
        parts: dict[int, Accumulator] = {}
        for key, part in items:
            parts[key] = parts[key].merge(part, self.execution) if key in parts else part
        return self._checked(parts)

    def _checked(self, parts: dict[int, Accumulator]) -> dict[int, Accumulator]:
        size = sum(part.nbytes for part in parts.values() if part.reduced is not None)
        self.execution.require(results_held(1) * size, "The statistics of the folds", _ADVICE)
        return parts


@dataclass(frozen=True)
class FoldStatistics:
    """The statistics of each fold and of all the rows, and the warnings that a fit would give."""

    folds: Folds
    parts: list[Accumulator]
    total: ClassStats
    warnings: list[str]

    def training(self, execution: Execution) -> Iterator[ClassStats]:
        """Yield the sum of the other folds, for each fold in turn.

        Subtracting from the total would leave rounding where a column is constant. Halving takes
        k log k merges.
        """

        def halves(parts: list[Accumulator], outside: list[Accumulator]) -> Iterator[ClassStats]:
            if len(parts) == 1:
                yield ClassStats.of(outside[0])
                return
            first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
            yield from halves(first, [_sum(outside + second, execution)])
            yield from halves(second, [_sum(outside + first, execution)])

        return halves(self.parts, [])


def collect_folds(
    source: Source, keeps: Keeps, features: Features, count: int, seed: int, execution: Execution
) -> FoldStatistics:
    """Return the statistics of up to `count` folds, in one pass."""
    empty, use = Accumulator(keeps, Encoder(features)), Use(features, learning=True)
    sorting = _Sorting(empty, count, seed, execution.on_worker, use=use)
    shares, log = run(source, sorting, execution)
    filled = {key: part for key, part in sorted(shares.parts.items()) if part.n_rows}
    if shares.are_few:
        fold_of = _dealt(filled, count)
        used = min(count, len(filled))
        folds = Folds(used, seed, tuple(range(used)), tuple(sorted(fold_of.items())))
    else:
        fold_of = {key: fold for fold, key in enumerate(filled)}
        folds = Folds(len(filled), seed, tuple(fold_of.get(key, 0) for key in range(count)))
    piles: list[list[Accumulator]] = [[] for _ in range(folds.count)]
    for key, fold in fold_of.items():
        piles[fold].append(filled[key])
    parts = [_sum(pile, execution) for pile in piles]
    emptied = [part for part in shares.parts.values() if not part.n_rows]
    total = completed(_sum([empty, *emptied, *parts], execution), log, source)
    warnings = column_warnings(total.usable_layout, features)
    warnings += label_warnings(total.classes, source) + skip_warnings(total, log)
    stats = ClassStats.of(without_cut_labels(total, log, source.skips_bad_rows))
    check_classes(stats)
    if not stats.n_features:
        raise InputError(f"{source.name}: none of the columns gives a feature.")
    if folds.count < 2:
        raise InputError(
            "All the rows are in one group, so none can be held out. Check the groups."
        )
    return FoldStatistics(folds, parts, stats, warnings)


def _dealt(parts: dict[int, Accumulator], count: int) -> dict[int, int]:
    """Give each group, largest first, to the emptiest fold. Single rows go round by class."""
    sizes, fold_of = np.zeros(min(count, len(parts))), {}
    for key in sorted(parts, key=lambda key: (-parts[key].n_rows, str(parts[key].classes[0]))):
        fold_of[key] = int(sizes.argmin())
        sizes[fold_of[key]] += parts[key].n_rows
    return fold_of


def _sum(parts: Sequence[Accumulator], execution: Execution) -> Accumulator:
    total = reduce(lambda first, second: first.merge(second, execution), parts)
    return replace(total.settled(), has_many_rows=False)
