"""Bounded random samples of a source: uniform, by class, or with equal shares of the classes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamlda.engine.execution import Execution, release_freed_memory
from streamlda.engine.passes import Batches, Reducer, T, run, use_of
from streamlda.errors import InputError
from streamlda.features.encoder import (
    counted_rows,
    weighted_rows,
)
from streamlda.features.encoding import Encoding
from streamlda.features.numbers import check_numbers
from streamlda.features.options import Features
from streamlda.rows.arrow_columns import holds_text
from streamlda.rows.batch import Batch
from streamlda.rows.concatenation import join
from streamlda.sources.partitions import Plan
from streamlda.sources.scan import Use
from streamlda.sources.source import Source
from streamlda.stats.moments import Floats, Indices

LEAST_PER_CLASS = 16
# A score is held for each row and class of a balanced sample, so many classes make it shorter.
MOST_SCORES, LEAST_SHARE = 1 << 21, 8
# Its classes have equal parts of this many bytes of text, so long texts make it shorter too.
MOST_TEXT = 48 << 20
_BATCH_BYTES = 8 << 20
# These keep a sample independent of a holdout or of folds with the same seed.
_STREAM, _BALANCED_STREAM = 7919, 104729

Drawn = tuple[Batch, Floats] | None


@dataclass(frozen=True)
class Sampler(Reducer[Drawn]):
    """Keeps the rows with the smallest hashes, so the sample does not depend on the chunking."""

    size: int
    seed: int
    per_class: bool

    def reduce(self, batches: Batches) -> Drawn:
        held: Drawn = None
        waiting: list[Drawn] = []
        for batch in batches:
            if len(batch := weighted_rows(batch)):
                keys = batch.hashes(self.seed + _STREAM, by_group=False)
                waiting.append(self._smallest(batch, keys, self._ceilings(held, batch)))
            # Each merge copies the rows held, so wait until as many again have come.
            if sum(len(drawn[1]) for drawn in waiting if drawn) >= (len(held[1]) if held else 1):
                held, waiting = self.merge(held, *waiting), []
        return self.merge(held, *waiting)

    def merge(self, *samples: Drawn) -> Drawn:
        drawn = [sample for sample in samples if sample is not None and len(sample[1])]
        if len(drawn) < 2:
            return drawn[0] if drawn else None
        batches, keys = zip(*drawn, strict=True)
        return self._smallest(join(list(batches), self.use.features.timezone), np.concatenate(keys))

    def _ceilings(self, held: Drawn, batch: Batch) -> Floats | float:
        """Return for each row a hash above which it cannot displace a row that is held."""
        if held is None:
            return 1.0
        labels, keys = held[0].y, held[1]
        if not self.per_class or labels is None or batch.y is None:
            return 1.0 if len(keys) < self.size else float(keys.max())
        largest = np.zeros(len(labels.values))
        np.maximum.at(largest, labels.codes, keys)
        largest[np.bincount(labels.codes, minlength=len(largest)) < self.size] = 1
        known = dict(zip(labels.values.tolist(), largest.tolist(), strict=True))
        own = np.array([known.get(label, 1.0) for label in batch.y.values.tolist()])
        return own.take(batch.y.codes)

    def _smallest(
        self, batch: Batch, keys: Floats, ceilings: Floats | float = 1.0
    ) -> tuple[Batch, Floats]:
        chosen = np.flatnonzero(keys <= ceilings)
        if not self.per_class or batch.y is None:
            if len(chosen) > self.size:
                chosen = chosen[np.argpartition(keys[chosen], self.size)[: self.size]]
        else:
            chosen = chosen[smallest_by_class(batch.y.codes[chosen], keys[chosen], self.size)]
        chosen.sort()
        return batch.take(chosen), keys[chosen]


def smallest_by_class(codes: Indices, keys: Floats, size: int) -> Indices:
    """Return the `size` rows of each class that have the smallest hashes."""
    counts = np.bincount(codes)
    # Sort only the rows that can be among their class's smallest.
    likely = keys <= ((2 * size + 50) / counts.clip(1)).take(codes)
    short = np.bincount(codes[likely], minlength=len(counts)) < counts.clip(max=size)
    order = np.flatnonzero(likely | short.take(codes))
    order = order[np.argsort(keys[order])]
    order = order[np.argsort(codes[order], kind="stable")]
    ranks = np.arange(len(order)) - np.searchsorted(codes[order], codes[order])
    return order[ranks < size]


@dataclass(frozen=True)
class AlsoSampled(Reducer[tuple[T, Drawn]]):
    """Gives each batch to a reducer that needs no sizing, and then to a sampler."""

    reducer: Reducer[T]
    sampler: Sampler

    @classmethod
    def of(cls, reducer: Reducer[T], sampler: Sampler) -> "AlsoSampled[T]":
        size = reducer.result_bytes
        return cls(reducer, sampler, use=reducer.use, result_bytes=size, hashes=True)

    def reduce(self, batches: Batches) -> tuple[T, Drawn]:
        total = self.reducer.reduce(Batches(()))

        def shared() -> Iterator[Batch]:
            nonlocal total
            for batch in batches:
                own = Batches([batch])
                total = self.reducer.merge(total, self.reducer.reduce(own))
                batches.log += own.log
                yield batch

        drawn = self.sampler.reduce(Batches(shared()))
        return total, drawn

    def merge(self, first: tuple[T, Drawn], second: tuple[T, Drawn]) -> tuple[T, Drawn]:
        return self.reducer.merge(first[0], second[0]), self.sampler.merge(first[1], second[1])


def sample(
    source: Source,
    size: int,
    execution: Execution,
    seed: int = 0,
    per_class: bool = False,
    encoding: Encoding | None = None,
    use: Use | None = None,
) -> Batch:
    """Return up to `size` rows in all, or of each class, in the source's order."""
    sampler = Sampler(size, seed, per_class, use=use or use_of(encoding), hashes=True)
    drawn = run(source, sampler, execution).result
    release_freed_memory()
    if drawn is None:
        raise InputError(f"{source.name}: no row has a label and a weight above zero.")
    return drawn[0]


def covering_sample(source: Source, size: int, use: Use, execution: Execution, seed: int) -> Batch:
    """Return `size` uniform rows, and up to as many again of the classes that those under-serve.

    Without the second pass, a column that varies only in a rare class would look constant.
    """
    source = source.map(partial(usable_rows, use.features))
    rows = sample(source, size, execution, seed, use=use)
    if len(rows) < size or source.n_rows == size:
        return rows
    others = sample(source, LEAST_PER_CLASS, execution, seed, per_class=True, use=use)
    assert rows.y is not None and others.y is not None
    classes = others.y.values
    counts = np.bincount(rows.y.positions_in(classes), minlength=len(classes))
    # A class's smallest hashes are in both samples, so the second stands in for the first.
    rare = np.flatnonzero(counts < LEAST_PER_CLASS)
    rare = rare[np.argsort(counts[rare], kind="stable")][: size // LEAST_PER_CLASS]
    if not len(rare):
        return rows
    common = np.flatnonzero(~np.isin(rows.y.positions_in(classes), rare))
    added = others.take(np.flatnonzero(np.isin(others.y.codes, rare)))
    return join([rows.take(common), added], use.features.timezone)


def usable_rows(features: Features, batch: Batch) -> Batch:
    """Check an array's rows before they are drawn, while an error can still say where they are."""
    batch = counted_rows(batch, features)
    if not isinstance(batch.X, pa.Table):
        check_numbers(batch.X, batch.origin, allow_nan=features.changes_numbers)
    return batch


class BalancedSample(NamedTuple):
    """Rows in the source's order.

    Attributes
    ----------
    rates : (K,) the share that was drawn of each class of `rows.y.values`.
    groups : a number in [0, 1) for each row's group, if the source has groups.
    """

    rows: Batch
    rates: Floats
    groups: Floats | None


class _Piece(NamedTuple):
    rows: Batch
    keys: Floats
    groups: Floats | None
    lengths: Indices

    def take(self, index: Indices) -> "_Piece":
        groups = None if self.groups is None else self.groups[index]
        return _Piece(self.rows.take(index), self.keys[index], groups, self.lengths[index])


def equal_share(sizes: Indices, total: int) -> int:
    """Return the largest limit on each size, up to the largest size, that keeps within `total`."""
    sizes = np.sort(sizes)
    shares = (total - (np.cumsum(sizes) - sizes)) // np.arange(len(sizes), 0, -1)
    return int(min(shares.max(initial=0), sizes.max(initial=0)))


@dataclass(frozen=True)
class _BalancedSampler(Reducer[list[_Piece]]):
    """Keeps each class's rows of smallest hash, so the sample does not depend on the chunking.

    `ceilings` are hashes that some part of the rows has shown to be too large for a class. Workers
    that share them copy fewer rows, and the result is the same without them.
    """

    size: int
    seed: int
    ceilings: dict[Any, float] = field(default_factory=dict)

    def plan(self, source: Source, execution: Execution) -> Plan:
        plan = super().plan(source, execution)
        # The first batches are copied whole, and a merge is too cheap to repay long ones.
        return replace(plan, batch_bytes=min(plan.batch_bytes, _BATCH_BYTES))

    def reduce(self, batches: Batches) -> list[_Piece]:
        held: list[_Piece] = []
        for batch in map(weighted_rows, batches):
            if not len(batch):
                continue
            assert batch.y is not None
            keys = batch.hashes(self.seed + _BALANCED_STREAM, by_group=False)
            ceilings = np.array(
                [self.ceilings.get(label, 1.0) for label in batch.y.values.tolist()]
            )
            chosen = np.flatnonzero(keys <= ceilings.take(batch.y.codes))
            groups = None if batch.groups is None else batch.hashes(self.seed + _BALANCED_STREAM)
            if len(chosen):
                # Joining decodes text, or a few rows would keep the dictionaries of their batch.
                rows = join([batch.take(chosen)], self.use.features.timezone)
                groups = None if groups is None else groups[chosen]
                held = self.merge(held, [_Piece(rows, keys[chosen], groups, _text_lengths(rows))])
        return held

    def merge(self, first: list[_Piece], second: list[_Piece]) -> list[_Piece]:
        pieces = first + second
        count, text = sum(len(p.keys) for p in pieces), sum(p.lengths.sum() for p in pieces)
        if count <= 1.5 * self.size and text <= 1.5 * MOST_TEXT:
            return pieces
        return [self.thinned(pieces, spare=1)[0]]

    def thinned(self, pieces: list[_Piece], spare: int) -> tuple[_Piece, Floats]:
        """Return each class's share and `spare` rows more, and the first hash past each share.

        One spare row shows later merges that the class has more than its share.
        """
        batches, keys, groups, lengths = zip(*pieces, strict=True)
        rows = join(list(batches), self.use.features.timezone)
        joined = None if groups[0] is None else np.concatenate(groups)
        whole = _Piece(rows, np.concatenate(keys), joined, np.concatenate(lengths))
        assert rows.y is not None
        codes, counts = rows.y.codes, np.bincount(rows.y.codes)
        total = min(self.size, MOST_SCORES // len(counts))
        order, starts = np.argsort(codes + whole.keys), np.cumsum(counts) - counts
        text = np.append(0, whole.lengths[order].cumsum())
        fitting = np.searchsorted(text, text[starts] + MOST_TEXT // len(counts), "right")
        shares = np.minimum(equal_share(counts, total), fitting - 1 - starts).clip(LEAST_SHARE)
        excess = np.arange(len(order)) - np.repeat(starts + shares, counts)
        rates = np.ones(len(counts))
        rates[counts > shares] = whole.keys[order[excess == 0]]
        for label, rate in zip(rows.y.values.tolist(), rates.tolist(), strict=True):
            self.ceilings[label] = min(rate, self.ceilings.get(label, 1.0))
        return whole.take(np.sort(order[excess < spare])), rates


def _text_lengths(rows: Batch) -> Indices:
    """Return the bytes of text in each row."""
    lengths = np.zeros(len(rows), np.int64)
    for column in rows.X.columns if isinstance(rows.X, pa.Table) else ():
        if holds_text(column.type):
            lengths += pc.binary_length(column).fill_null(0).to_numpy()
    return lengths


def balanced_sample(
    source: Source, size: int, use: Use, execution: Execution, seed: int
) -> BalancedSample | None:
    """Return about `size` rows, with the whole of each rare class, or None if there are no rows."""
    sampler = _BalancedSampler(size, seed, use=use, hashes=True)
    pieces = run(source, sampler, replace(execution, checkpoint=None)).result
    if not pieces:
        return None
    (rows, _, groups, _), rates = sampler.thinned(pieces, spare=0)
    del pieces
    release_freed_memory()
    return BalancedSample(rows, rates, groups)
