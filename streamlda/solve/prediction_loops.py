"""The inner loops of a prediction, compiled by Numba on first use and cached on disk."""

import math
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamlda.stats.kernel.buffers import aligned_zeros
from streamlda.stats.kernel.column_views import Columns, readable
from streamlda.stats.kernel.simd import (
    LANES,
    PANEL,
    TILE,
    address,
    call,
    compiled,
    load_as,
    prefetch,
    read,
    repeated,
    routine,
    store,
    tile,
)
from streamlda.stats.moments import Floats

# Added to a number, this rounds it to a whole k, and leaves the exponent of 2ᵏ in the low bits.
_ROUNDER = 1.5 * 2.0**52 + 1023
# log 2 in two parts, of which the first times k is exact.
_LOG_2 = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_TAYLOR = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
# The rows of a table that are centred at a time.
RUN = 8 * PANEL


@partial(compiled, fastmath={"contract"})
def exponentiate(values: Floats, limit: float) -> None:
    """Replace each value by its exp, once it is clipped to ±`limit`, which is at most 700.

    It is right to the last bit or two. Without AVX-512, NumPy's takes one float64 at a time.
    """
    for at in range(len(values)):
        x = values[at]
        x = -limit if x < -limit else x
        x = limit if x > limit else x
        shifted = np.float64(x * (1 / math.log(2)) + _ROUNDER)
        k = shifted - _ROUNDER
        rest, series = x - k * _LOG_2[0] - k * _LOG_2[1], 0.0
        for coefficient in _TAYLOR:
            series = series * rest + coefficient
        values[at] = series * np.int64(shifted.view(np.int64) << 52).view(np.float64)


def projected(X: Columns, centre: Floats, matrix: Floats) -> Floats:
    """Return (X − centre) @ matrix, column by column, for at least `RUN` contiguous rows."""
    (count, width), arrays = X.shape, readable(X).filled()
    assert count >= RUN
    weights = np.zeros((width, -(-matrix.shape[1] // TILE), TILE))
    weights.reshape(width, -1)[:, : matrix.shape[1]] = matrix
    sources = np.array([(a.ctypes.data, _centring_routine(a.dtype).address) for a in arrays])
    run, result = aligned_zeros(RUN // PANEL, width, PANEL), np.empty((matrix.shape[1], count))
    _project(sources, np.array(centre, float), weights, run, result)
    return result.T


@cache
def _centring_routine(dtype: np.dtype) -> Any:
    """Return the routine that centres `RUN` numbers of a type, and deals them out to panels."""
    kind, size = dtype.type, dtype.itemsize

    def centre(column: int, first: int, mean: int, out: int, panel_bytes: int) -> None:
        at, origin = column + size * first, repeated(read(mean, np.float64))
        for _ in range(RUN // PANEL):
            for v in range(3):
                prefetch(at + size * (RUN + LANES * v))
                store(out + 8 * LANES * v, load_as(at + size * LANES * v, kind) - origin)
            at, out = at + size * PANEL, out + panel_bytes

    return routine(centre, dtype.name)


@compiled
def _project(
    sources: NDArray, centre: Floats, weights: Floats, run: Floats, result: Floats
) -> None:
    for wanted in range(0, result.shape[1], RUN):
        # The last run overlaps the one before it, and so is whole too.
        first = min(wanted, result.shape[1] - RUN)
        for j in range(len(sources)):
            places = address(centre, (j,)), address(run, (0, j, 0)), run.strides[0]
            call(sources[j, 1], (sources[j, 0], first, *places))
        for t in range(weights.shape[1]):
            for panel in range(len(run)):
                a, b, k = address(weights, (0, t, 0)), address(run, (panel, 0, 0)), t * TILE
                for sums in tile(a, weights.strides[0], b, len(sources), 3):
                    if k < len(result):
                        out = address(result, (k, first + panel * PANEL))
                        store(out, sums[0])
                        store(out + 8 * LANES, sums[1])
                        store(out + 16 * LANES, sums[2])
                    k += 1


def whitened_lengths(maps: Floats, rows: Floats) -> Floats:
    """Return ‖Mₖ [1, x]‖² as (K, n), where each Mₖ is lower triangular but for its first column.

    `maps` is (K, tiles, p + 1, TILE): each Mₖ transposed, TILE of its rows at a time.
    """
    panels = -(-len(rows) // PANEL)
    lengths = np.empty((len(maps), panels * PANEL))
    columns = aligned_zeros(min(max(panels, 1), 16), rows.shape[1] + 1, PANEL)
    _add_up_squares(maps, np.ascontiguousarray(rows), columns, lengths)
    return lengths[:, : len(rows)]


@compiled
def _add_up_squares(maps: Floats, rows: Floats, columns: Floats, lengths: Floats) -> None:
    size = rows.shape[1]
    for first in range(0, len(rows), len(columns) * PANEL):
        count = min(len(columns) * PANEL, len(rows) - first)
        for r in range(np.uint64(count)):
            (panel, lane), row = divmod(r, np.uint64(PANEL)), np.uint64(first) + r
            columns[panel, 0, lane] = 1
            for j in range(size):
                columns[panel, j + 1, lane] = rows[row, j]
        for k in range(len(maps)):
            for start in range(0, count, PANEL):
                s0 = s1 = s2 = repeated(0.0)
                b = address(columns, (start // PANEL, 0, 0))
                for t in range(maps.shape[1]):
                    a, depth = address(maps, (k, t, 0, 0)), min(TILE * (t + 1), size) + 1
                    for w0, w1, w2 in tile(a, 8 * TILE, b, depth, 3):
                        s0, s1, s2 = s0 + w0 * w0, s1 + w1 * w1, s2 + w2 * w2
                out = address(lengths, (k, first + start))
                store(out, s0)
                store(out + 8 * LANES, s1)
                store(out + 16 * LANES, s2)
