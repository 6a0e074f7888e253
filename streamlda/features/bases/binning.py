"""Numbers as bins and as tamed values, and a block's variables as codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from streamlda.features.blocks import Block, MixedBlock
from streamlda.stats.layout import Layout
from streamlda.stats.moments import Floats, Indices

FINE_BINS = 255
DAY, WEEK = 86_400, 604_800
# Seconds since 1970, from 1995 to 2065, and the smaller units that they are also written in.
_EPOCH_RANGE, _EPOCH_UNITS = (7.9e8, 3e9), (1, 1e3, 1e6, 1e9)


@dataclass(frozen=True, eq=False, repr=False)
class ScoredLevels:
    """The categories that have too many levels for a feature each.

    Attributes
    ----------
    scores : for each, (levels + 1, S) the numbers that stand for a level, or for an unknown one.
    groups : for each, the feature that each of those has or shares.
    """

    categories: Indices
    scores: list[Floats]
    groups: list[NDArray[np.uint32]]

    @classmethod
    def none(cls) -> "ScoredLevels":
        return cls(np.zeros(0, np.int64), [], [])

    def sizes(self, levels: Indices) -> Indices:
        """Return how many codes each category has before the unknown one, given its levels."""
        sizes = levels.copy()
        sizes[self.categories] = [groups[-1] for groups in self.groups]
        return sizes

    def apply(
        self, numbers: Floats, codes: NDArray[np.uint32]
    ) -> tuple[Floats, NDArray[np.uint32]]:
        """Return the numbers with the scores after them, and the codes, overwritten by groups."""
        parts = [numbers]
        for at, scores, groups in zip(self.categories, self.scores, self.groups, strict=True):
            parts.append(scores.T.take(codes[at], axis=1))
            codes[at] = groups.take(codes[at])
        return np.concatenate(parts) if self.scores else numbers, codes


class Variables:
    """Reads a layout's blocks back as its variables.

    Each text stands as further numbers, which are its words times its matrix in `word_weights`.
    """

    def __init__(self, layout: Layout, word_weights: Sequence[Floats]) -> None:
        count = len(layout.numbers) or layout.width
        self.sizes = np.array([len(v.levels or ()) for v in layout.categories], np.intp)
        flagged = [j for j, variable in enumerate(layout.numbers) if variable.fill is not None]
        self._flagged, self.n_numbers = np.array(flagged, np.intp), count
        self._word_weights = word_weights
        self._word_edges = list(accumulate(map(len, word_weights), initial=len(flagged)))
        self._starts = (self._word_edges[-1] + self.sizes.cumsum() - self.sizes).astype(np.int32)
        self._categories = np.arange(len(self.sizes)).repeat(self.sizes)

    def of(self, block: Block) -> tuple[Floats, NDArray[np.uint32]]:
        """Return the numbers (m, n) with NaN for gaps, and each category's codes (c, n).

        A level that the layout lacks gets the code after the last.
        """
        if isinstance(block, MixedBlock):
            dense, levels, (rows, flags) = block.numbers, block.levels, block.flags
            texts = [words for words, _ in block.words]
        else:
            dense = block.numbers.toarray() if sparse.issparse(block.numbers) else block.numbers
            texts = [dense[:, self.n_numbers :][:, a:b] for a, b in pairwise(self._word_edges)]
            dense, is_set = dense[:, : self.n_numbers], dense[:, self.n_numbers :] == 1
            rows, flags = np.nonzero(is_set[:, : len(self._flagged)])
            levels = np.full((len(self.sizes), len(block)), -1)
            first = self._word_edges[-1]
            having, found = np.nonzero(is_set[:, first:])
            levels[self._categories[found], having] = first + found
        numbers = np.array(dense.T, float, order="C")
        numbers[self._flagged[flags], rows] = np.nan
        if texts:
            pairs = zip(texts, self._word_weights, strict=True)
            numbers = np.vstack([numbers, *((words @ matrix).T for words, matrix in pairs)])
            numbers = np.ascontiguousarray(numbers)
        # A negative number wraps round to a very large one.
        codes = (levels - self._starts[:, None]).astype(np.uint32)
        np.minimum(codes, self.sizes.astype(np.uint32)[:, None], out=codes)
        return numbers, codes


@dataclass(frozen=True, eq=False, repr=False)
class Binning:
    """The input's numbers, and after them the time of day and of week of any that are epoch times.

    Attributes
    ----------
    clocks, periods : the number that each such time is the remainder of, and the divisor.
    edges : for each, the sorted values between its fine bins. One more bin holds the gaps.
    limits : (2, m) the fences at which its plain value is clipped.
    origin, scale : the mean of that, and 1 / its standard deviation, or 0 if it is constant.
    """

    clocks: Indices
    periods: Floats
    edges: list[Floats]
    limits: Floats
    origin: Floats
    scale: Floats

    @classmethod
    def of(cls, numbers: Floats, weights: Floats, n_scores: int = 0) -> "Binning":
        """Return the binning of a sample (m, n). Its last `n_scores` numbers have no outliers."""
        found = [(j, period) for j, values in enumerate(numbers) for period in _periods(values)]
        clocks = np.array([j for j, _ in found], np.int64)
        periods = np.array([period for _, period in found], float)
        edges, measures = [], []
        for j, values in enumerate(_with_times(numbers, clocks, periods)):
            seen = ~np.isnan(values)
            distinct, owners = np.unique(values[seen], return_inverse=True)
            shares = np.bincount(owners, weights[seen]) / weights[seen].sum()
            edges.append(_edges(distinct, shares))
            is_score = len(numbers) - n_scores <= j < len(numbers)
            measures.append((_whole_measures if is_score else _measures)(distinct, shares))
        low, high, origin, scale = np.reshape(measures, (-1, 4)).T
        return cls(clocks, periods, edges, np.array([low, high]), origin.copy(), scale.copy())

    @property
    def sources(self) -> Indices:
        """The input number behind each of its numbers."""
        return np.append(np.arange(len(self.edges) - len(self.clocks)), self.clocks)

    def apply(self, numbers: Floats, bins: NDArray[np.uint32], plain: Floats) -> None:
        """Write the fine bins and the standardised values (m, n). A gap's value is zero."""
        from streamlda.features.lookup_loops import find_bins

        numbers = _with_times(numbers, self.clocks, self.periods)
        find_bins(numbers, *self._tables, bins)
        np.clip(numbers, *self.limits[:, :, None], out=plain)
        plain -= self.origin[:, None]
        plain *= self.scale[:, None]
        plain[np.isnan(plain)] = 0

    @cached_property
    def _tables(self) -> tuple[Floats, NDArray[np.uint32]]:
        padded = np.full((len(self.edges), FINE_BINS), np.inf)
        for row, edges in zip(padded, self.edges, strict=True):
            row[: len(edges)] = edges
        return padded, np.array([len(edges) + 1 for edges in self.edges], np.uint32)


def quantile_cuts(shares: Floats, count: int) -> Indices:
    """Return the values after which to cut, for at most `count` runs of about equal share."""
    if len(shares) <= count:
        return np.arange(len(shares) - 1)
    # A value that many rows have counts as two bins at most, which leaves bins for the rest.
    reached = np.cumsum(shares.clip(max=2 / count))
    cuts = np.searchsorted(reached, reached[-1] * (np.arange(1, count) / count - 1e-9))
    return np.unique(cuts.clip(max=len(shares) - 2))


def _edges(distinct: Floats, shares: Floats) -> Floats:
    cuts = quantile_cuts(shares, FINE_BINS)
    # Between neighbouring floats the middle rounds to either, and must not be the upper.
    low, high = distinct[cuts], distinct[cuts + 1]
    return np.minimum(low + (high - low) / 2, np.nextafter(high, low))


def _whole_measures(distinct: Floats, shares: Floats) -> tuple[float, float, float, float]:
    """Return `_measures` with the fences at the extremes."""
    mean = float(shares @ distinct)
    deviation = float(np.sqrt(shares @ (distinct - mean) ** 2))
    return distinct[0], distinct[-1], mean, 1 / deviation if deviation > 1e-9 else 0


def _measures(distinct: Floats, shares: Floats) -> tuple[float, float, float, float]:
    """Return the fences, and the mean and 1 / the standard deviation of the values inside them."""
    low, high = distinct[np.searchsorted(np.cumsum(shares), [0.01, 0.99])]
    low, high = (low, high) if low < high else distinct[[0, -1]]
    if high - low <= 8 * np.spacing(abs(low)):
        return low, high, low, 0.0
    values = distinct.clip(low - (high - low), high + (high - low)) - low
    mean = shares @ values
    deviation = np.sqrt(shares @ ((values - mean) / (high - low)) ** 2) * (high - low)
    return low - (high - low), high + (high - low), low + float(mean), 1 / float(deviation)


def _periods(values: Floats) -> list[float]:
    """Return a day and a week in the values' unit, if they look like times that span several."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    units = [u for u in _EPOCH_UNITS if _EPOCH_RANGE[0] * u < low and high < _EPOCH_RANGE[1] * u]
    return [u * period for u in units for period in (DAY, WEEK) if high - low > 2 * u * period]


def is_weekly(period: float) -> bool:
    """Whether one of the `_periods` is a week. Their units are powers of ten."""
    return period / DAY % 7 == 0


def _with_times(numbers: Floats, clocks: Indices, periods: Floats) -> Floats:
    if not len(clocks):
        return numbers
    times, periods = numbers[clocks], periods[:, None]
    return np.concatenate([numbers, times - np.floor(times / periods) * periods])
