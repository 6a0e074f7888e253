"""Finding the best class in cheaper arithmetic, with a proof for each row that it is the best.

A dot product of d terms is off by at most (d + 2) u |x| |w|, where u is the unit of rounding. A row
whose leader is ahead by more than such errors has the leader that float64 would find. The others
are marked as doubtful, to be scored again in full.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamlda.solve.linear import LinearRule, LinearSolution
from streamlda.stats.moments import Floats, Indices

# The leading class of each row, and the rows where that is not certain.
Screened: TypeAlias = tuple[Indices, Indices]

# With error bounds above this share of the scores' spread, too many rows would be scored twice.
_USEFUL = 0.03
# Shorter rows share one bound, because their own norms would cost as much as their scores.
_LONG_ROW = 128
# Stands in for the −∞ of a prior of zero, which a matrix product may turn into NaN.
_NEVER = -1e30


def _relative_slack(n_terms: int, dtype: type) -> float:
    """Return the error of a leader and its rival together, per unit of |x| |w|. eps is 2u."""
    return (n_terms + 4) * float(np.finfo(dtype).eps)


def leaders(scores: NDArray, slack: NDArray | float) -> Screened:
    """Return the best of (K, n) scores, doubtful where a second class is within `slack` of it.

    Every step runs along the rows, which for few classes is far quicker than `argmax`.
    """
    close = np.empty(scores.shape, np.float32)
    np.greater_equal(scores, scores.max(axis=0) - slack, out=close, casting="unsafe")
    tally = np.ones((2, len(scores)), np.float32)
    tally[1] = np.arange(len(scores))
    count, index = tally @ close
    return index.astype(np.intp), np.flatnonzero(count != 1)


def first_largest(scores: NDArray) -> NDArray:
    """Return `scores.argmax(axis=1)`, a column at a time where there are a few long ones."""
    if scores.shape[1] == 2:
        return (scores[:, 1] > scores[:, 0]).astype(np.intp)
    if not (scores.flags.f_contiguous and len(scores) >= 4096 and scores.shape[1] <= 16):
        return scores.argmax(axis=1)
    best, chosen = scores[:, 0].copy(), np.zeros(len(scores), np.uint8)
    for k, column in enumerate(scores.T[1:], 1):
        np.maximum(chosen, (column > best) * np.uint8(k), out=chosen)
        np.maximum(best, column, out=best)
    return chosen.astype(np.intp)


def are_first(scores: NDArray, truth: Indices) -> NDArray[np.bool_]:
    """Return `scores.argmax(axis=1) == truth` for (m, K, n) scores. Sorted classes are quickest."""
    right = np.zeros(scores[:, 0].shape, bool)
    for k, rows in _class_runs(truth):
        own = scores[:, k, None, rows]
        right[:, rows] = (scores[:, :k, rows] < own).all(axis=1)
        right[:, rows] &= (scores[:, k + 1 :, rows] <= own).all(axis=1)
    return right


def _class_runs(truth: Indices) -> Iterator[tuple[int, slice]]:
    """Yield each run of rows of one known class."""
    edges = np.flatnonzero(truth[1:] != truth[:-1]) + 1
    for start, stop in pairwise([0, *edges.tolist(), len(truth)]):
        if truth[start] >= 0:
            yield int(truth[start]), slice(start, stop)


class LinearScreen:
    """A linear rule for rows as they stand: not centred, and in the given precision."""

    def __init__(self, rule: LinearRule, solution: LinearSolution, dtype: type) -> None:
        centre = solution.centre
        self._widest = _USEFUL * np.linalg.norm(solution.whitened_means, axis=1).max()
        # A finfo cannot be unpickled, so only its numbers are kept.
        limits: np.finfo = np.finfo(dtype)
        self._tiny = limits.tiny
        offsets = rule.offsets - centre @ rule.weights
        with np.errstate(over="ignore"):
            self._weights: NDArray = np.ascontiguousarray(rule.weights.T, dtype)
            self._offsets: NDArray = offsets.astype(dtype)[:, None]
            longest = np.linalg.norm(rule.weights, axis=0).max()
        self._per_length = _relative_slack(len(centre), dtype) * float(longest)
        largest = float(np.abs(offsets[np.isfinite(offsets)]).max())
        self._constant = 4 * float(limits.eps) * largest + (len(centre) + 4) * float(
            np.finfo(float).eps * np.linalg.norm(centre) * longest
        )

    def __call__(self, rows: NDArray) -> Screened | None:
        """Return the leaders, or None if this precision is too coarse for these rows."""
        rows = rows.astype(self._weights.dtype, copy=False)
        with np.errstate(over="ignore", invalid="ignore"):
            if rows.shape[1] >= _LONG_ROW:
                squares = np.einsum("nd,nd->n", rows, rows)
            else:
                squares = np.dot(flat := rows.ravel("K"), flat)
            lengths = np.sqrt(squares + rows.size * self._tiny)
            slack = lengths * self._per_length + self._constant
            if not slack.sum() < self._widest * slack.size:
                return None
            scores = self._weights @ rows.T
            scores += self._offsets
            return leaders(scores, slack)


class StackedScreen:
    """Several linear rules in one float32 product, to tell whether each picks a row's own class.

    `weights` is (d, m K), with the K classes of each of the m rules together.
    """

    def __init__(self, centre: Floats, weights: Floats, offsets: Floats, n_rules: int) -> None:
        tiny = float(np.finfo(np.float32).tiny)
        with np.errstate(all="ignore"):
            self._origin, self._n_rules = centre.astype(np.float32), n_rules
            moved = offsets + (self._origin - centre) @ weights
            matrix = np.column_stack([weights.T, moved.clip(_NEVER)])
            largest = np.abs(matrix[np.isfinite(offsets)]).max(axis=0)
            # The offset, and the rounding of each row as it is centred, count as further terms.
            bounds = largest * _relative_slack(len(centre) + 4, np.float32) + tiny
            # Values too small for float32 are lost outright.
            bounds[-1] += largest.sum() * tiny
            self._matrix, self._bounds = matrix.astype(np.float32), bounds.astype(np.float32)

    def __call__(self, numbers: NDArray, truth: Indices) -> tuple[NDArray[np.bool_], Indices]:
        """Return whether each rule is right, (m, n), and the rows where that is not certain."""
        with np.errstate(all="ignore"):
            rows = np.empty((len(numbers), len(self._origin) + 1), np.float32)
            np.subtract(numbers, self._origin, out=rows[:, :-1], casting="same_kind")
            rows[:, -1] = 1
            scores = (self._matrix @ rows.T).reshape(self._n_rules, -1, len(rows))
            margins = np.full((len(scores), len(rows)), -np.inf, np.float32)
            for k, run in _class_runs(truth):
                margins[:, run] = scores[:, k, run]
                scores[:, k, run] = -np.inf
            margins -= scores.max(axis=1)
            right, slack = margins > 0, np.abs(rows, out=rows) @ self._bounds
            return right, np.flatnonzero(~(np.abs(margins, out=margins).min(axis=0) > slack))
