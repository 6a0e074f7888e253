"""Squared Mahalanobis distances from K classes that each have their own covariance.

Each metric takes standardised rows, (n, p), and gives (n, K).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from streamlda.solve.whitening import condition_number
from streamlda.stats.moments import Floats

# The whitened coordinates of one product: few enough to stay in cache with their rows.
_PANEL = 192


@dataclass(frozen=True)
class DiagonalMetric:
    """Σₖ⁻¹ = diag(scales[k])²."""

    means: Floats
    scales: Floats

    @property
    def width(self) -> int:
        """The most numbers held for one row at a time."""
        return max(self.means.shape)

    def distances(self, rows: Floats) -> Floats:
        distances = np.empty((len(self.means), len(rows)))
        gaps = np.empty_like(rows)
        for k, (mean, scale) in enumerate(zip(self.means, self.scales, strict=True)):
            np.subtract(rows, mean, out=gaps)
            np.matmul(np.square(gaps, out=gaps), scale**2, out=distances[k])
        return distances.T

    def condition_numbers(self) -> Floats:
        return np.ones(len(self.means))


@dataclass(frozen=True)
class FullMetric:
    """Σₖ⁻¹ = inverses[k]ᵀ inverses[k], each lower triangular."""

    means: Floats
    inverses: Floats

    @property
    def width(self) -> int:
        return max(*self.means.shape, min(self.means.size, _PANEL))

    @cached_property
    def _panels(self) -> list[tuple[slice, int, Floats]]:
        """Stacks of the same rows of several classes' inverses, cut off where the zeros begin.

        That skips up to half of the arithmetic. A first column subtracts the class mean.
        """
        n_classes, size = self.means.shape
        height = min(size, max(16, size // 8))
        together = max(_PANEL // height, 1)
        shifts = -(self.inverses @ self.means[:, :, None])
        panels = []
        for first in range(0, n_classes, together):
            classes = slice(first, first + together)
            for top in range(0, size, height):
                end = min(top + height, size)
                parts = shifts[classes, top:end], self.inverses[classes, top:end, :end]
                panels.append((classes, end - top, np.concatenate(parts, 2).reshape(-1, end + 1)))
        return panels

    @cached_property
    def _single_panels(self) -> list[tuple[slice, int, NDArray]]:
        return [(classes, height, p.astype(np.float32)) for classes, height, p in self._panels]

    @cached_property
    def norm(self) -> float:
        """The largest Frobenius norm of a class's map from `columns` to whitened coordinates."""
        shifts = self.inverses @ self.means[:, :, None]
        squares = sum(np.einsum("kij,kij->k", part, part) for part in (shifts, self.inverses))
        return float(np.sqrt(np.max(squares)))

    def distances(self, rows: Floats) -> Floats:
        return self.squared_lengths(self.columns(rows, np.float64)).T

    def columns(self, rows: Floats, dtype: type) -> NDArray:
        """Return the rows as columns below a row of ones, (p + 1, n)."""
        columns: NDArray = np.empty((rows.shape[1] + 1, len(rows)), dtype, order="F")
        columns[0], columns[1:] = 1, rows.T
        return columns

    def squared_lengths(self, columns: NDArray) -> NDArray:
        """Return the distances as (K, n), in the precision of `columns`."""
        count = columns.shape[1]
        lengths = np.zeros((len(self.means), count), columns.dtype)
        panels = self._panels if columns.dtype == np.float64 else self._single_panels
        for classes, height, panel in panels:
            whitened = panel @ columns[: panel.shape[1]]
            whitened = whitened.reshape(len(panel) // height, height, count)
            lengths[classes] += np.einsum("kpn,kpn->kn", whitened, whitened)
        return lengths

    def condition_numbers(self) -> Floats:
        factors = (lapack.dtrtri(inverse, lower=1)[0] for inverse in self.inverses)
        return np.array([condition_number(factor) for factor in factors])


@dataclass(frozen=True)
class RowSpaceMetric:
    """Σₖ⁻¹ = D − (C A D)ᵀ(C A D), with D = diag(scales[k])², C = corrections[k] and A = axes."""

    means: Floats
    scales: Floats
    axes: Floats
    corrections: Floats
    conditions: Floats

    @property
    def width(self) -> int:
        return max(self.means.shape)

    def distances(self, rows: Floats) -> Floats:
        distances = np.empty((len(self.means), len(rows)))
        for k, (mean, scale) in enumerate(zip(self.means, self.scales, strict=True)):
            gaps = rows - mean
            weighed = gaps * scale**2
            explained = weighed @ self.axes.T @ self.corrections[k].T
            distances[k] = np.einsum("np,np->n", gaps, weighed) - (explained**2).sum(axis=1)
        return distances.T.clip(0)

    def condition_numbers(self) -> Floats:
        return self.conditions


Metric: TypeAlias = DiagonalMetric | FullMetric | RowSpaceMetric
